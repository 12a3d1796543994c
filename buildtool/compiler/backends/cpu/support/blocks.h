/* Cuts a GEMM into blocks of whole tiles, one for each task. */
#ifndef BT_BLOCKS_H
#define BT_BLOCKS_H

#include "kernel.h"

typedef struct {
    const bt_gemm *gemm;
    int64_t tile_rows, tile_panels;
    int64_t row_tiles, column_tiles, row_blocks, column_blocks;
    int64_t panels, panel_bytes;
    int down_first;
} bt_grid;

typedef struct {
    int64_t group, matrix, first_row, rows, first_panel, end_panel; /* `rows` is not positive for an empty block */
} bt_cell;

BT_INLINE int64_t bt_tasks_of(const bt_grid *g) { return g->gemm->groups * g->row_blocks * g->column_blocks; }

/* Splits further until every thread has several tasks, and preferably the same number. */
BT_INLINE void bt_balance(bt_grid *g, int64_t threads) {
    enum { TASKS_PER_THREAD = 4, LEAST_TASK_WORK = 1 << 19 }; /* bytes of the right operand, times rows */
    const bt_gemm *gemm = g->gemm;
    const double work = (double)gemm->groups * bt_max(gemm->rows, 4) * g->panels * g->panel_bytes;
    const int64_t wanted = threads == 1 ? 1 : (int64_t)fmin(threads * TASKS_PER_THREAD, work / LEAST_TASK_WORK);
    for (;;) {
        const int64_t tasks = bt_tasks_of(g);
        if (tasks >= wanted && (tasks % threads == 0 || tasks >= 4 * wanted)) return;
        const bool can_across = g->column_blocks < g->column_tiles, can_down = g->row_blocks < g->row_tiles;
        const bool is_short = g->row_tiles * g->tile_rows < 32 * (g->row_blocks + 1);
        if (!can_across && (!can_down || (tasks >= threads && is_short))) return;
        /* A cut across rereads the left operand, and a cut down rereads the right: keep blocks squarish. */
        if (can_across && (!can_down || 4 * gemm->columns * g->row_blocks >= gemm->rows * g->column_blocks)) {
            g->column_blocks++;
        } else {
            g->row_blocks++;
        }
    }
}

/* Completes a grid whose gemm, tile and `panel_bytes` are set. */
BT_INLINE void bt_cut(bt_grid *g, int64_t most_rows, const int32_t *configuration, int64_t threads) {
    g->down_first = configuration[4];
    g->panels = bt_ceil_div(g->gemm->columns, BT_PANEL);
    g->row_tiles = bt_ceil_div(g->gemm->rows, g->tile_rows);
    g->column_tiles = bt_ceil_div(g->panels, g->tile_panels);
    g->row_blocks = bt_ceil_div(g->row_tiles, bt_max(bt_min(configuration[1], most_rows) / g->tile_rows, 1));
    g->column_blocks = bt_ceil_div(g->column_tiles, bt_max(configuration[2] / (g->tile_panels * BT_PANEL), 1));
    bt_balance(g, threads);
}

BT_INLINE bt_cell bt_cell_of(const bt_grid *g, int64_t task) {
    const int64_t per_group = g->row_blocks * g->column_blocks, within = task % per_group;
    const int64_t down = g->down_first ? within % g->row_blocks : within / g->column_blocks;
    const int64_t across = g->down_first ? within / g->row_blocks : within % g->column_blocks;
    const int64_t first_row = down * g->row_tiles / g->row_blocks * g->tile_rows;
    const bt_gemm *gemm = g->gemm;
    const int64_t number = task / per_group;
    const bt_group group = gemm->describe ? gemm->describe(gemm->arguments, number) : (bt_group){gemm->rows, number};
    const int64_t end_row = bt_min((down + 1) * g->row_tiles / g->row_blocks * g->tile_rows, group.rows);
    return (bt_cell){number, group.matrix, first_row, end_row - first_row,
                     across * g->column_tiles / g->column_blocks * g->tile_panels,
                     bt_min((across + 1) * g->column_tiles / g->column_blocks * g->tile_panels, g->panels)};
}

BT_INLINE const char *bt_panel_at(const bt_grid *g, int64_t matrix, int64_t panel) {
    return g->gemm->right + (matrix * g->panels + panel) * g->panel_bytes;
}

/* The panels that this thread will probably multiply by next. */
BT_INLINE const char *bt_panel_after(const bt_grid *g, int64_t task, const bt_cell *cell, int64_t panel) {
    if (panel + g->tile_panels < cell->end_panel) return bt_panel_at(g, cell->matrix, panel + g->tile_panels);
    const bt_cell next = bt_cell_of(g, bt_min(task + 1, bt_tasks_of(g) - 1));
    return next.rows > 0 ? bt_panel_at(g, next.matrix, next.first_panel) : bt_panel_at(g, cell->matrix, panel);
}

BT_INLINE bt_block bt_tile_at(const bt_grid *g, const bt_cell *cell, int64_t row, int64_t rows, int64_t panel, float *sums) {
    const int64_t width = g->tile_panels * BT_PANEL, column = panel * BT_PANEL;
    return (bt_block){cell->group, 0, cell->first_row + row, rows, column, bt_min(width, g->gemm->columns - column), sums, width};
}

BT_INLINE void bt_prefetch_tile(const bt_grid *g, const bt_cell *cell, int64_t row, int64_t rows, int64_t panel) {
    const bt_block block = bt_tile_at(g, cell, row, rows, panel, NULL);
    g->gemm->prefetch(g->gemm->arguments, &block);
}

BT_INLINE void bt_finish_tile(const bt_grid *g, const bt_cell *cell, int64_t row, int64_t rows, int64_t panel, float *sums) {
    const bt_block block = bt_tile_at(g, cell, row, rows, panel, sums);
    g->gemm->epilogue(g->gemm->arguments, &block);
}

#endif
