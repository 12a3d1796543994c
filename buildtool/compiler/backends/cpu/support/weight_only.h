/* What the two GEMMs over weights in small numbers share. -DBT_TILES=int4, int8 or fp8 chooses the weights.
 * ir/weight_formats.py describes the layout. */
#ifndef BT_WEIGHT_ONLY_H
#define BT_WEIGHT_ONLY_H

#include "blocks.h"

#ifdef BT_TILES_int4
#define BITS 4
#else
#define BITS 8
#endif

enum {
    BLOCK = 32,                             /* elements of the depth */
    BLOCK_BYTES = BLOCK * BT_PANEL * BITS / 8, /* in one panel, which has a line of 64 bytes for each of its BITS words */
    PANELS = BT_LANES == 16 ? 2 : 1,        /* in a tile */
    WIDTH = PANELS * BT_PANEL,
    PER_PANEL = BT_PANEL / BT_LANES,
    VECTORS = PANELS * PER_PANEL,
    MOST_BLOCK_ROWS = 256,
};

#define EACH(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < (count); name++)

typedef struct {
    bt_grid grid;
    const bt_weight_groups *groups;
    int64_t blocks, group_count;
} plan;

/* A tile's columns. Where the last panel is missing, the one before stands in for it. */
typedef struct {
    const char *words[VECTORS];
    int64_t first_group[VECTORS]; /* in the scales and the zero points */
} strip;

BT_INLINE strip strip_at(const plan *p, const bt_cell *cell, int64_t panel) {
    strip s;
    EACH(v, VECTORS) {
        const int64_t own = bt_min(panel + v / PER_PANEL, p->grid.panels - 1), lane = v % PER_PANEL * BT_LANES;
        s.words[v] = bt_panel_at(&p->grid, cell->matrix, own) + 4 * lane;
        s.first_group[v] = (cell->matrix * p->grid.panels + own) * p->group_count * BT_PANEL + lane;
    }
    return s;
}

BT_INLINE vint words_at(const char *from) { return (vint)v_load_float32((const float *)from, BT_LANES); }

BT_INLINE vfloat floats_at(const void *from, bt_group_dtype dtype, int64_t at) {
    if (dtype == BT_GROUP_bfloat16) return v_load_bfloat16((const bfloat16 *)from + at, BT_LANES);
    if (dtype == BT_GROUP_float16) return v_load_float16((const float16 *)from + at, BT_LANES);
    if (dtype == BT_GROUP_float32) return v_load_float32((const float *)from + at, BT_LANES);
#if BT_LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)((const uint8_t *)from + at))));
#elif BT_LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)((const uint8_t *)from + at))));
#else
    vfloat wide;
    BT_EACH_LANE(lane) wide[lane] = ((const uint8_t *)from)[at + lane];
    return wide;
#endif
}

BT_INLINE vfloat scales_at(const bt_weight_groups *g, int64_t at) { return floats_at(g->scales, g->scale_dtype, at); }

BT_INLINE vfloat zeros_at(const bt_weight_groups *g, int64_t at) {
    return g->zeros ? floats_at(g->zeros, g->zero_dtype, at) : v_splat(1 << (BITS - 1));
}

/* Each task converts its own rows, so rows are cut first, and columns only to give every thread work.
 * `configuration` is a block's rows. */
BT_INLINE plan plan_of(const bt_gemm *gemm, const bt_weight_groups *groups, int64_t tile_rows, int64_t most_rows,
                       const int32_t *configuration, int64_t threads) {
    enum { TASKS_PER_THREAD = 4, LEAST_TASK_BYTES = 1 << 16 };
    plan p = {{.gemm = gemm, .tile_rows = tile_rows, .tile_panels = PANELS, .down_first = 1},
              groups, bt_ceil_div(gemm->depth, BLOCK), bt_ceil_div(gemm->depth, groups->size)};
    bt_grid *g = &p.grid;
    g->panel_bytes = p.blocks * BLOCK_BYTES;
    g->panels = bt_ceil_div(gemm->columns, BT_PANEL);
    g->row_tiles = bt_ceil_div(gemm->rows, tile_rows);
    g->column_tiles = bt_ceil_div(g->panels, PANELS);
    g->row_blocks = bt_ceil_div(g->row_tiles, bt_max(bt_min(configuration[0], most_rows) / tile_rows, 1));
    const int64_t down = gemm->describe ? 1 : gemm->groups * g->row_blocks; /* most groups of experts may be empty */
    const int64_t wanted = threads == 1 ? 1 : threads * (gemm->rows <= bt_min(tile_rows, 8) ? TASKS_PER_THREAD : 1);
    const int64_t worthwhile = g->panels * g->panel_bytes * bt_min(g->row_tiles, 4) / LEAST_TASK_BYTES;
    const int64_t most = bt_max(bt_min(g->column_tiles, worthwhile), 1);
    g->column_blocks = bt_min(bt_ceil_div(wanted, down), most);
    while (g->column_blocks < most && down * g->column_blocks % threads && down * g->column_blocks < TASKS_PER_THREAD * threads) {
        g->column_blocks++;
    }
    return p;
}

#endif
