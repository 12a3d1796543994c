/* Runs a GEMM's blocks on AMX, 32 rows by 32 columns at a time. -DBT_TILES=pairs or bytes chooses the operands. */
#include "amx.h"

#include "blocks.h"

#ifdef BT_TILES_pairs
#define MULTIPLY_ADD _tile_dpbf16ps
enum { ELEMENT_BYTES = 2 };
#else
#define MULTIPLY_ADD _tile_dpbusd
enum { ELEMENT_BYTES = 1 };
#endif

/* Sixteen rows of one tap, as a register loads them. */
typedef struct {
    const char *start;
    int64_t row_bytes, chunk_bytes;
} row_tile;

typedef struct {
    bt_grid grid;
    int64_t row_bytes, chunks; /* of one tap; a chunk is one register's worth */
    bool copies_all;
} plan;

/* Rows that lie evenly apart are read where they are. Others are copied to `*spare`, padded with zeros. */
static row_tile row_tile_of(const plan *p, const char *const *starts, int64_t rows, char **spare) {
    bool even = !p->copies_all && rows >= LINES && p->row_bytes % LINE_BYTES == 0;
    const int64_t apart = even ? (intptr_t)starts[1] - (intptr_t)starts[0] : 0;
    for (int row = 2; even && row < LINES; row++) even = (intptr_t)starts[row] - (intptr_t)starts[row - 1] == apart;
    if (even) return (row_tile){starts[0], apart, LINE_BYTES};

    char *copy = *spare;
    *spare += p->chunks * REGISTER_BYTES;
    for (int64_t row = 0; row < bt_min(rows, LINES); row++) {
        for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
            const __mmask64 real = _bzhi_u64(UINT64_MAX, bt_min(p->row_bytes - chunk * LINE_BYTES, LINE_BYTES));
            const __m512i line = _mm512_maskz_loadu_epi8(real, starts[row] + chunk * LINE_BYTES);
            _mm512_store_si512(copy + chunk * REGISTER_BYTES + row * LINE_BYTES, line);
        }
    }
    return (row_tile){copy, LINE_BYTES, REGISTER_BYTES};
}

/* `later` walks on by `fetched` lines for each chunk, in both of the panels that come next.
 * Rows are streamed, so that they leave the L1 cache to the panels. */
BT_INLINE void tile(const plan *p, const row_tile *row_tiles, int64_t tap_stride, const char *right, float *sums,
                    uintptr_t later, int64_t fetched, const bool tall, const bool wide) {
    const int64_t panel_bytes = p->grid.panel_bytes, chunks = p->chunks;
    _tile_zero(0);
    if (wide) _tile_zero(1);
    if (tall) _tile_zero(2);
    if (tall && wide) _tile_zero(3);
    for (int64_t tap = 0; tap < p->grid.gemm->taps; tap++, row_tiles += tap_stride) {
        const row_tile upper = row_tiles[0], lower = row_tiles[tall];
        for (int64_t chunk = 0; chunk < chunks; chunk++, right += REGISTER_BYTES) {
            _tile_stream_loadd(4, upper.start + chunk * upper.chunk_bytes, upper.row_bytes);
            _tile_loadd(6, right, LINE_BYTES);
            MULTIPLY_ADD(0, 4, 6);
            if (wide) _tile_loadd(7, right + panel_bytes, LINE_BYTES);
            if (wide) MULTIPLY_ADD(1, 4, 7);
            if (tall) _tile_stream_loadd(5, lower.start + chunk * lower.chunk_bytes, lower.row_bytes);
            if (tall) MULTIPLY_ADD(2, 5, 6);
            if (tall && wide) MULTIPLY_ADD(3, 5, 7);
            for (int64_t line = 0; line < fetched; line++, later += LINE_BYTES) {
                __builtin_prefetch((const void *)later, 0, 2);
                __builtin_prefetch((const void *)(later + panel_bytes), 0, 2);
            }
        }
    }
    _tile_stored(0, sums, SIDE * sizeof *sums);
    if (wide) _tile_stored(1, sums + LINES, SIDE * sizeof *sums);
    if (tall) _tile_stored(2, sums + LINES * SIDE, SIDE * sizeof *sums);
    if (tall && wide) _tile_stored(3, sums + LINES * SIDE + LINES, SIDE * sizeof *sums);
}

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_grid *g = &p->grid;
    const bt_gemm *gemm = g->gemm;
    const bt_cell cell = bt_cell_of(g, task);
    if (cell.rows <= 0) return;
    const int64_t taps = gemm->taps, per_tap = bt_ceil_div(cell.rows, LINES), tiles = bt_ceil_div(cell.rows, SIDE);
    float *sums = scratch;
    const char **starts = (const char **)(sums + SIDE * SIDE);
    row_tile *row_tiles = (row_tile *)(starts + taps * cell.rows);
    char *spare = (char *)bt_round_up((intptr_t)(row_tiles + taps * per_tap), LINE_BYTES);

    gemm->locate(gemm->arguments, cell.group, cell.first_row, cell.rows, (const void **)starts);
    for (int64_t at = 0; at < per_tap; at++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            row_tiles[tap * per_tap + at] = row_tile_of(p, starts + tap * cell.rows + at * LINES, cell.rows - at * LINES, &spare);
        }
    }
    BT_MEMORY_BARRIER();
    bt_configure_amx();
    const int64_t fetched = bt_ceil_div(LINES, tiles);
    for (int64_t panel = cell.first_panel; panel < cell.end_panel; panel += 2) {
        const char *right = bt_panel_at(g, cell.matrix, panel);
        const uintptr_t following = (uintptr_t)bt_panel_after(g, task, &cell, panel);
        for (int64_t row = 0; row < cell.rows; row += SIDE) {
            const bool tall = cell.rows - row > LINES, wide = panel + 1 < cell.end_panel;
            const uintptr_t later = following + bt_min(row / SIDE * fetched, LINES - fetched) * (g->panel_bytes / LINES);
            const row_tile *own = row_tiles + row / LINES;
            bt_prefetch_tile(g, &cell, row, bt_min(SIDE, cell.rows - row), panel);
            if (tall && wide) tile(p, own, per_tap, right, sums, later, fetched, true, true);
            else tile(p, own, per_tap, right, sums, later, fetched, tall, wide);
            BT_MEMORY_BARRIER();
            bt_finish_tile(g, &cell, row, bt_min(SIDE, cell.rows - row), panel, sums);
        }
    }
    _tile_release();
}

void BT_JOIN(bt_run_amx_gemm_, BT_TILES)(bt_frame *frame, const bt_gemm *gemm, const int32_t *configuration) {
    if (!gemm->groups || !gemm->rows || !gemm->columns) return;
    const int64_t row_bytes = gemm->depth * ELEMENT_BYTES, chunks = bt_ceil_div(row_bytes, LINE_BYTES);
    plan p = {{.gemm = gemm, .tile_rows = SIDE, .tile_panels = 2}, row_bytes, chunks, configuration[3]};
    p.grid.panel_bytes = gemm->taps * chunks * REGISTER_BYTES;
    const int64_t scratch_per_row = gemm->taps * (chunks * LINE_BYTES + sizeof(void *) + 2);
    bt_cut(&p.grid, (BT_THREAD_SCRATCH - 2 * SIDE * SIDE * sizeof(float)) / scratch_per_row, configuration, bt_thread_count(frame));
    bt_parallel(frame, run_task, &p, bt_tasks_of(&p.grid));
}
