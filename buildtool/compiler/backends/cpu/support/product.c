/* Cuts a product into blocks that fit the caches, and the blocks into register tiles.
 * Every sum runs through the depth in order, so neither the configuration nor the thread count changes a bit. */
#include "kernel.h"

enum { TASKS_PER_THREAD = 4, LEAST_TASK_WORK = 1 << 17, MOST_BLOCK_ROWS = 1024 };
#define SUMS_BYTES (MOST_BLOCK_ROWS * BT_MOST_PANELS * BT_PANEL * sizeof(float))
#define MOST_STARTS ((int64_t)((BT_THREAD_SCRATCH - SUMS_BYTES) / sizeof(void *)))

typedef struct {
    const bt_product *product;
    int64_t tile_rows, tile_panels;
    int64_t row_tiles, column_tiles, row_blocks, column_blocks;
    int64_t panels, panel_bytes, steps;
    int64_t block_taps, block_steps;
    int down_first;
} plan;

typedef struct {
    int64_t group, first_row, rows, first_panel, end_panel;
} block;

static block block_of(const plan *p, int64_t task) {
    int64_t per_group = p->row_blocks * p->column_blocks, within = task % per_group;
    int64_t down = p->down_first ? within % p->row_blocks : within / p->column_blocks;
    int64_t across = p->down_first ? within / p->row_blocks : within % p->column_blocks;
    int64_t first_row = down * p->row_tiles / p->row_blocks * p->tile_rows;
    int64_t end_row = bt_min((down + 1) * p->row_tiles / p->row_blocks * p->tile_rows, p->product->rows);
    return (block){task / per_group, first_row, end_row - first_row,
                   across * p->column_tiles / p->column_blocks * p->tile_panels,
                   bt_min((across + 1) * p->column_tiles / p->column_blocks * p->tile_panels, p->panels)};
}

static const char *panel_at(const plan *p, int64_t group, int64_t panel) {
    return p->product->right + (group * p->panels + panel) * p->panel_bytes;
}

/* Runs every row of a block against one stretch of the depth, while the next stretch, at `later`, is fetched. */
static void sweep(const plan *p, const block *b, bt_tile_job job, int64_t panel, const char *later, bool last) {
    const bt_product *product = p->product;
    const int64_t panels = bt_min(p->tile_panels, b->end_panel - panel), width = p->tile_panels * BT_PANEL;
    const int64_t tiles = bt_ceil_div(b->rows, p->tile_rows), step_bytes = product->tiles->step_bytes;
    /* The tiles take turns over the panels, and each fetches its share of one. */
    const int64_t shares = bt_min(bt_max(tiles / p->tile_panels, 1), step_bytes);
    const int64_t stretch_steps = p->block_taps * p->block_steps;
    const void *const *const starts = job.rows;
    float *const sums = job.sums;
    const bool in_one_go = last && !job.adds;
    int64_t row = 0, turn = 0, share = 0;

    job.prefetch_bytes = bt_ceil_div(step_bytes, shares);
    for (int64_t tile = 0; tile < tiles; tile++) {
        /* The last two tiles split their rows evenly, since a thin tile is slow. */
        const int64_t left = b->rows - row, rows = tile == tiles - 2 ? (left + 1) / 2 : bt_min(p->tile_rows, left);
        const int64_t ahead = bt_min(share * job.prefetch_bytes, step_bytes - job.prefetch_bytes) * stretch_steps;
        job.prefetch = (const char *)((uintptr_t)later + turn * p->panel_bytes + ahead);
        job.rows = starts + row;
        job.sums = in_one_go ? sums : sums + row * width;
        product->tiles->tiles[rows - 1][panels - 1](&job);
        if (last) {
            const int64_t column = panel * BT_PANEL, columns = bt_min(panels * BT_PANEL, product->columns - column);
            product->finish(product->arguments,
                            &(bt_block){b->group, 0, b->first_row + row, rows, column, columns, job.sums, width});
        }
        row += rows;
        if (++turn == p->tile_panels) turn = 0, share++;
    }
}

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_product *product = p->product;
    const block b = block_of(p, task), next = block_of(p, task + 1);
    const void **starts = (const void **)((char *)scratch + SUMS_BYTES);
    bt_tile_job job = {.tap_stride = b.rows, .panel_bytes = p->panel_bytes, .sums = scratch,
                       .sums_stride = p->tile_panels * BT_PANEL};

    product->locate(product->arguments, b.group, b.first_row, b.rows, starts);
    for (int64_t panel = b.first_panel; panel < b.end_panel; panel += p->tile_panels) {
        const char *following = panel + p->tile_panels < b.end_panel ? panel_at(p, b.group, panel + p->tile_panels)
                                : panel_at(p, bt_min(next.group, product->groups - 1), next.first_panel);
        job.right = panel_at(p, b.group, panel);
        for (int64_t tap = 0; tap < product->taps; tap += p->block_taps) {
            for (int64_t step = 0; step < p->steps; step += p->block_steps) {
                job.rows = starts + tap * b.rows;
                job.taps = bt_min(p->block_taps, product->taps - tap);
                job.first_step = step;
                job.steps = bt_min(p->block_steps, p->steps - step);
                job.adds = tap || step;
                const char *end = job.right + job.taps * job.steps * product->tiles->step_bytes;
                const bool last = tap + job.taps == product->taps && step + job.steps == p->steps;
                sweep(p, &b, job, panel, last ? following : end, last);
                job.right = end;
            }
        }
    }
}

/* Splits further until every thread has several tasks, and preferably the same number. */
static void balance(plan *p, int64_t threads) {
    const bt_product *product = p->product;
    const double work = (double)product->groups * bt_max(product->rows, 4) * product->columns * product->taps * p->steps;
    const int64_t wanted = threads == 1 ? 1 : (int64_t)fmin(threads * TASKS_PER_THREAD, work / LEAST_TASK_WORK);
    for (;;) {
        const int64_t tasks = product->groups * p->row_blocks * p->column_blocks;
        if (tasks >= wanted && (tasks % threads == 0 || tasks >= 4 * wanted)) return;
        const bool can_across = p->column_blocks < p->column_tiles, can_down = p->row_blocks < p->row_tiles;
        if (!can_across && (!can_down || (tasks >= threads && p->row_tiles < 4 * p->row_blocks))) return;
        /* A cut across rereads the left operand, and a cut down rereads the right: keep blocks squarish. */
        if (can_across && (!can_down || 4 * product->columns * p->row_blocks >= product->rows * p->column_blocks)) {
            p->column_blocks++;
        } else {
            p->row_blocks++;
        }
    }
}

void bt_multiply(bt_frame *frame, const bt_product *product, const int32_t *configuration) {
    if (!product->groups || !product->rows || !product->columns) return;
    plan p = {.product = product, .tile_panels = configuration[0], .down_first = configuration[4]};
    p.tile_rows = bt_max(bt_min(BT_ROWS_FOR(p.tile_panels), MOST_STARTS / product->taps), 1);
    p.panels = bt_ceil_div(product->columns, BT_PANEL);
    p.steps = product->depth / product->tiles->depth_per_step;
    p.panel_bytes = product->taps * p.steps * product->tiles->step_bytes;
    p.row_tiles = bt_ceil_div(product->rows, p.tile_rows);
    p.column_tiles = bt_ceil_div(p.panels, p.tile_panels);

    const int64_t block_rows = bt_min(bt_min(configuration[1], MOST_BLOCK_ROWS), MOST_STARTS / product->taps);
    p.row_blocks = bt_ceil_div(p.row_tiles, bt_max(block_rows / p.tile_rows, 1));
    p.column_blocks = bt_ceil_div(p.column_tiles, bt_max(configuration[2] / (p.tile_panels * BT_PANEL), 1));
    const int64_t stretch = configuration[3] / product->tiles->depth_per_step;
    p.block_steps = bt_ceil_div(p.steps, bt_ceil_div(p.steps, stretch));
    p.block_taps = bt_ceil_div(product->taps, bt_ceil_div(product->taps, bt_max(stretch / p.steps, 1)));
    balance(&p, bt_thread_count(frame));
    bt_parallel(frame, run_task, &p, product->groups * p.row_blocks * p.column_blocks);
}
