/* Multiplies floats by weights in small numbers without rounding either: it decodes a stretch of a panel at a time,
 * for the float32 microkernels. */
#include "weight_only.h"

enum { STRETCH = 256, TILE_ROWS = BT_ROWS_FOR(PANELS), STRETCH_FLOATS = STRETCH * BT_PANEL };

BT_INLINE vfloat decoded(vint words, int field, vfloat scales, vfloat zeros) {
    const vint steps = words >> field * BITS & ((1 << BITS) - 1);
#ifdef BT_TILES_fp8
    /* Subnormals come from a conversion, since some CPUs multiply them very slowly. */
    const vint size = steps & 0x7f;
    const vfloat magnitude = v_where(size < 8, __builtin_convertvector(size, vfloat) * 0x1p-9f, (vfloat)((size + (120 << 3)) << 20));
    (void)zeros;
    return v_copysign(magnitude, (vfloat)((vbits)steps << 24)) * scales;
#else
    return (__builtin_convertvector(steps, vfloat) - zeros) * scales;
#endif
}

static void decode_stretch(const plan *p, const strip *s, int64_t first, int64_t depth, float *to) {
    for (int64_t at = 0; at < depth; at += BLOCK) {
        const int64_t group = (first + at) / p->groups->size * BT_PANEL;
        for (int v = 0; v < VECTORS; v++) {
            const vfloat scales = scales_at(p->groups, s->first_group[v] + group), zeros = zeros_at(p->groups, s->first_group[v] + group);
            float *own = to + v / PER_PANEL * STRETCH_FLOATS + v % PER_PANEL * BT_LANES + at * BT_PANEL;
            EACH(word, BITS) {
                const vint words = words_at(s->words[v] + (first + at) / BLOCK * BLOCK_BYTES + word * 4 * BT_PANEL);
                EACH(field, 32 / BITS) {
                    const int element = word * (32 / BITS) + (BITS == 4 ? field % 2 * 4 + field / 2 : field);
                    v_store_float32(own + element * BT_PANEL, decoded(words, field, scales, zeros), BT_LANES);
                }
            }
        }
    }
}

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_gemm *gemm = p->grid.gemm;
    const bt_cell cell = bt_cell_of(&p->grid, task);
    if (cell.rows <= 0) return;
    float *weights = scratch, *sums = weights + PANELS * STRETCH_FLOATS;
    const void *starts[MOST_BLOCK_ROWS];
    bt_microkernel_job job = {.taps = 1, .right = (const char *)weights, .panel_bytes = sizeof(float) * STRETCH_FLOATS,
                              .sums_stride = WIDTH, .prefetch = (const char *)weights};

    gemm->locate(gemm->arguments, cell.group, cell.first_row, cell.rows, starts);
    for (int64_t panel = cell.first_panel; panel < cell.end_panel; panel += PANELS) {
        const strip s = strip_at(p, &cell, panel);
        for (job.first_step = 0; job.first_step < gemm->depth; job.first_step += STRETCH) {
            job.steps = bt_min(STRETCH, gemm->depth - job.first_step);
            job.adds = job.first_step > 0;
            decode_stretch(p, &s, job.first_step, job.steps, weights);
            for (int64_t row = 0; row < cell.rows; row += TILE_ROWS) {
                job.rows = starts + row;
                job.sums = sums + row * WIDTH;
                bt_tiles_float32.tiles[bt_min(TILE_ROWS, cell.rows - row) - 1][PANELS - 1](&job);
            }
        }
        bt_finish_tile(&p->grid, &cell, 0, cell.rows, panel, sums);
    }
}

void BT_JOIN(bt_run_decoding_gemm_, BT_TILES)(bt_frame *frame, const bt_gemm *gemm, const bt_weight_groups *groups,
                                             const int32_t *configuration) {
    if (!gemm->groups || !gemm->rows || !gemm->columns) return;
    const plan p = plan_of(gemm, groups, TILE_ROWS, MOST_BLOCK_ROWS, configuration, bt_thread_count(frame));
    bt_parallel(frame, run_task, &p, bt_tasks_of(&p.grid));
}
