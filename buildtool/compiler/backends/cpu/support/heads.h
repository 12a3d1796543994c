/* Matmuls of one head's rows, which attention and its backward pass share. -DBT_TILES names the operands' dtype. */
#ifndef BT_HEADS_H
#define BT_HEADS_H

#include "kernel.h"

#ifdef BT_TILES_float32
#define ELEMENT_BYTES 4
#else
#define ELEMENT_BYTES 2
#endif

/* A word is what a tile takes in one step: a float, or a pair of bfloat16. */
#ifdef BT_TILES_pairs
#define TILES bt_tiles_pairs
#define PER_WORD 2
#define load_words(from, count) v_load_float32((const float *)(from), count)
#else
#define TILES bt_tiles_float32
#define PER_WORD 1
#define load_words(from, count) BT_JOIN(v_load_, BT_TILES)((const void *)(from), count)
#endif

/* A matmul takes its depth in multiples of STEP_KEYS, where that depth runs over keys. */
#if defined(BT_TILES_pairs) && defined(__AMX_BF16__)
#define ON_AMX
#include "amx.h"
enum { TILE_ROWS = SIDE, STEP_KEYS = LINES * PER_WORD };
#else
enum { TILE_ROWS = BT_ROWS_FOR(BT_MOST_PANELS), STEP_KEYS = PER_WORD };
#endif

enum { WORD_BYTES = PER_WORD * ELEMENT_BYTES };

/* Lays parts of these sizes one after another in `memory`, if there is any, and returns the bytes that they need. */
static int64_t carve_parts(float *memory, float **const *parts, const int64_t *sizes, size_t count) {
    int64_t used = 0;
    for (size_t part = 0; part < count; used += sizes[part++]) {
        if (memory) *parts[part] = memory + used;
    }
    return used * (int64_t)sizeof(float);
}

static int lanes_left(int64_t count) { return (int)bt_clamp(count, BT_LANES + 1); }

/* This and the next prefetch what lies `ahead` bytes on, unless that is zero. */
BT_INLINE void pack_keys(const char *keys, int64_t stride, int64_t count, int64_t steps, float *packed, int64_t ahead) {
    const int64_t words = bt_round_up(steps, BT_PANEL);
    for (int64_t key = 0; key < bt_round_up(count, BT_PANEL); key += BT_LANES) {
        float *panel = packed + key / BT_PANEL * words * BT_PANEL + key % BT_PANEL;
        for (int64_t step = 0; step < steps; step += BT_LANES) {
            vfloat square[BT_LANES];
            const int lanes = lanes_left(steps - step);
            /* Past the end the last key repeats; its scores are never read. */
#pragma GCC unroll 16
            BT_EACH_LANE(row) {
                const char *from = keys + bt_min(key + row, count - 1) * stride + step * WORD_BYTES;
                square[row] = load_words(from, lanes);
                if (ahead) __builtin_prefetch(from + ahead, 0, 2);
            }
            v_transpose(square);
#pragma GCC unroll 16
            BT_EACH_LANE(row) v_store_float32(panel + (step + row) * BT_PANEL, square[row], BT_LANES);
        }
    }
}

/* Each panel has room for `room` keys. */
BT_INLINE void pack_values(const char *values, int64_t stride, int64_t count, int64_t columns, int64_t room,
                           float *packed, int64_t ahead) {
    for (int64_t key = 0; key < bt_round_up(count, STEP_KEYS); key += PER_WORD) {
        for (int64_t column = 0; column < bt_round_up(columns, BT_PANEL); column += BT_LANES) {
            const char *from = values + key * stride + column * ELEMENT_BYTES;
            const int lanes = lanes_left(columns - column);
            if (ahead) __builtin_prefetch(values + key * stride + column * WORD_BYTES + ahead, 0, 2);
#ifdef BT_TILES_pairs
            const vbits even = (vbits)v_load_bfloat16((const bfloat16 *)from, key < count ? lanes : 0);
            const vbits odd = (vbits)v_load_bfloat16((const bfloat16 *)(from + stride), key + 1 < count ? lanes : 0);
            const vfloat words = (vfloat)(even >> 16 | odd);
#else
            const vfloat words = load_words(from, lanes);
#endif
            float *panel = packed + column / BT_PANEL * room * BT_PANEL + column % BT_PANEL;
            v_store_float32(panel + key / PER_WORD * BT_PANEL, words, BT_LANES);
        }
    }
}

#ifdef ON_AMX
/* Works on whole registers, so `left` and the sums need room for a multiple of 16 rows, and zeros must pad the depth. */
static void multiply(const float *left, int64_t left_stride, int64_t rows, int64_t columns, bt_microkernel_job job) {
    const int64_t left_bytes = left_stride * sizeof(float), sums_bytes = job.sums_stride * sizeof(float);
    const bool tall = rows > LINES;
    BT_MEMORY_BARRIER();
    for (int64_t column = 0; column < columns; column += SIDE, job.right += 2 * job.panel_bytes) {
        const bool wide = column + LINES < columns;
        float *upper = job.sums + column, *lower = upper + LINES * job.sums_stride;
        if (job.adds) {
            _tile_loadd(0, upper, sums_bytes);
            if (wide) _tile_loadd(1, upper + LINES, sums_bytes);
            if (tall) _tile_loadd(2, lower, sums_bytes);
            if (tall && wide) _tile_loadd(3, lower + LINES, sums_bytes);
        } else {
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
        }
        for (int64_t step = 0; step < job.steps; step += LINES) {
            _tile_loadd(4, left + step, left_bytes);
            _tile_loadd(6, job.right + step * LINE_BYTES, LINE_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            if (wide) _tile_loadd(7, job.right + job.panel_bytes + step * LINE_BYTES, LINE_BYTES);
            if (wide) _tile_dpbf16ps(1, 4, 7);
            if (tall) _tile_loadd(5, left + LINES * left_stride + step, left_bytes);
            if (tall) _tile_dpbf16ps(2, 5, 6);
            if (tall && wide) _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, upper, sums_bytes);
        if (wide) _tile_stored(1, upper + LINES, sums_bytes);
        if (tall) _tile_stored(2, lower, sums_bytes);
        if (tall && wide) _tile_stored(3, lower + LINES, sums_bytes);
    }
    BT_MEMORY_BARRIER();
}
#else
static void multiply(const float *left, int64_t left_stride, int64_t rows, int64_t columns, bt_microkernel_job job) {
    const void *starts[TILE_ROWS];
    for (int64_t row = 0; row < rows; row++) starts[row] = left + row * left_stride;
    job.rows = starts;
    job.taps = 1;
    job.prefetch = job.right;
    for (int64_t panels = bt_ceil_div(columns, BT_PANEL); panels > 0; panels -= BT_MOST_PANELS) {
        TILES.tiles[rows - 1][bt_min(panels, BT_MOST_PANELS) - 1](&job);
        job.right += BT_MOST_PANELS * job.panel_bytes;
        job.sums += BT_MOST_PANELS * BT_PANEL;
    }
}
#endif

#endif
