/* A cache-blocked GEMM over packed panels. Its rows are pointers, so it also runs convolutions without im2col, as
 * XNNPACK's indirect GEMM (IGEMM) does.
 * Every sum runs in an order that the sizes alone decide, so neither the configuration nor the thread count changes a bit. */
#include "blocks.h"

enum { MOST_BLOCK_ROWS = 1024, FEWEST_NARROW_STEPS = 8, FEWEST_WIDENED_TILES = 5, WIDENED_BYTES = 256 << 10 };
#define SUMS_BYTES (MOST_BLOCK_ROWS * BT_MOST_PANELS * BT_PANEL * sizeof(float))
#define MOST_STARTS ((int64_t)((BT_THREAD_SCRATCH - SUMS_BYTES - WIDENED_BYTES) / sizeof(void *)))

typedef struct {
    bt_grid grid;
    const bt_microkernel_set *set;
    int64_t steps, stretch_taps, stretch_steps;
    bool is_narrow;
    bool widens_once; /* 16-bit weights, since widening takes the multipliers' ports */
} plan;

/* Runs every row of a block against one stretch of the depth, while the next stretch, at `later`, is fetched. */
static void sweep(const plan *p, const bt_cell *cell, bt_microkernel_job job, int64_t panel, const char *later, bool last) {
    const bt_grid *g = &p->grid;
    const int64_t panels = bt_min(g->tile_panels, cell->end_panel - panel), step_bytes = p->set->step_bytes;
    const int64_t tiles = bt_ceil_div(cell->rows, g->tile_rows);
    /* The tiles take turns over the panels, and each fetches its share of one. */
    const int64_t shares = bt_min(bt_max(tiles / g->tile_panels, 1), step_bytes);
    const void *const *const starts = job.rows;
    float *const sums = job.sums;
    const bool in_one_go = last && !job.adds;
    const bool widens_once = p->widens_once && tiles >= FEWEST_WIDENED_TILES && g->tile_rows == BT_ROWS_FOR(panels);
    int64_t row = 0, turn = 0, share = 0;

    job.prefetch_bytes = bt_ceil_div(step_bytes, shares);
    for (int64_t tile = 0; tile < tiles; tile++) {
        /* The last two tiles split their rows evenly, since a thin tile is slow. */
        const int64_t left = cell->rows - row, rows = tile == tiles - 2 ? (left + 1) / 2 : bt_min(g->tile_rows, left);
        const int64_t ahead = bt_min(share * job.prefetch_bytes, step_bytes - job.prefetch_bytes);
        job.prefetch = (const char *)((uintptr_t)later + turn * g->panel_bytes + ahead * p->stretch_taps * p->stretch_steps);
        job.rows = starts + row;
        job.sums = in_one_go ? sums : sums + row * job.sums_stride;
        if (last) bt_prefetch_tile(g, cell, row, rows, panel);
        if (widens_once && rows == g->tile_rows) (tile ? p->set->widened : p->set->widening)[panels - 1](&job);
        else (p->is_narrow ? p->set->narrow[rows - 1] : p->set->tiles[rows - 1][panels - 1])(&job);
        if (last) bt_finish_tile(g, cell, row, rows, panel, job.sums);
        row += rows;
        if (++turn == g->tile_panels) turn = 0, share++;
    }
}

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_grid *g = &p->grid;
    const bt_gemm *gemm = g->gemm;
    const bt_cell cell = bt_cell_of(g, task);
    if (cell.rows <= 0) return;
    const void **starts = (const void **)((char *)scratch + SUMS_BYTES + WIDENED_BYTES);
    bt_microkernel_job job = {
        .tap_stride = cell.rows, .panel_bytes = g->panel_bytes, .sums = scratch, .sums_stride = g->tile_panels * BT_PANEL,
        .widened = (float *)((char *)scratch + SUMS_BYTES)};

    gemm->locate(gemm->arguments, cell.group, cell.first_row, cell.rows, starts);
    for (int64_t panel = cell.first_panel; panel < cell.end_panel; panel += g->tile_panels) {
        job.right = bt_panel_at(g, cell.matrix, panel);
        for (int64_t tap = 0; tap < gemm->taps; tap += p->stretch_taps) {
            for (int64_t step = 0; step < p->steps; step += p->stretch_steps) {
                job.rows = starts + tap * cell.rows;
                job.taps = bt_min(p->stretch_taps, gemm->taps - tap);
                job.first_step = step;
                job.steps = bt_min(p->stretch_steps, p->steps - step);
                job.adds = tap || step;
                const char *end = job.right + job.taps * job.steps * p->set->step_bytes;
                const bool last = tap + job.taps == gemm->taps && step + job.steps == p->steps;
                sweep(p, &cell, job, panel, last ? bt_panel_after(g, task, &cell, panel) : end, last);
                job.right = end;
            }
        }
    }
}

void bt_run_gemm(bt_frame *frame, const bt_gemm *gemm, const bt_microkernel_set *set, const int32_t *configuration) {
    if (!gemm->groups || !gemm->rows || !gemm->columns) return;
    const int64_t taps = gemm->taps, most_rows = bt_min(MOST_BLOCK_ROWS, MOST_STARTS / taps);
    const int64_t steps = gemm->depth / set->depth_per_step;
    const bool is_narrow = set->narrow[0] && gemm->columns <= BT_PANEL && steps >= FEWEST_NARROW_STEPS;
    const int64_t panels = is_narrow ? 1 : configuration[0], rows = gemm->describe ? gemm->typical_rows : gemm->rows;
    const bool is_thin = rows <= BT_THIN_ROWS;
    const bool widens_once = set->widened[0] && !is_narrow && rows >= FEWEST_WIDENED_TILES * BT_ROWS_FOR(panels);
    const int64_t longest = widens_once ? WIDENED_BYTES / (panels * BT_PANEL * (int64_t)sizeof(float)) : INT64_MAX;
    const int64_t stretch = is_narrow ? taps * steps : bt_min(configuration[3] / set->depth_per_step, longest);
    plan p = {
        .grid = {.gemm = gemm,
                 .tile_rows = bt_min(is_thin ? BT_THIN_ROWS : BT_ROWS_FOR(panels), most_rows),
                 .tile_panels = is_thin ? BT_WIDEST_TILE : panels,
                 .panel_bytes = taps * steps * set->step_bytes},
        .set = set,
        .is_narrow = is_narrow,
        .widens_once = widens_once,
        .steps = steps,
        .stretch_taps = bt_ceil_div(taps, bt_ceil_div(taps, bt_max(stretch / steps, 1))),
        .stretch_steps = bt_ceil_div(steps, bt_ceil_div(steps, stretch)),
    };
    bt_cut(&p.grid, most_rows, configuration, bt_thread_count(frame));
    bt_parallel(frame, run_task, &p, bt_tasks_of(&p.grid));
}
