/* Register tiles: a few rows of the left operand times a few panels of the right. */
#ifndef BT_TILES_H
#define BT_TILES_H

#include <stddef.h>
#include <stdint.h>

#define BT_PANEL 16 /* columns; a panel holds them side by side for each step of the depth */

#if BT_LANES == 16
#define BT_MOST_ROWS 8
#define BT_MOST_PANELS 4
#define BT_ROWS_FOR(panels) ((panels) == 4 ? 6 : 8)
#else
#define BT_MOST_ROWS (BT_LANES == 8 ? 6 : 2)
#define BT_MOST_PANELS 1
#define BT_ROWS_FOR(panels) BT_MOST_ROWS
#endif

/* A step is one element of the depth, or two where bfloat16 pairs are multiplied: four bytes of a row either way. */
typedef struct {
    const void *const *rows; /* for each tap, where each row starts */
    int64_t tap_stride;      /* in pointers */
    int64_t taps, first_step, steps;
    const char *right;
    int64_t panel_bytes;
    float *sums;
    int64_t sums_stride;
    int adds; /* to what `sums` holds */
    const char *prefetch; /* walks on by `prefetch_bytes` each step, bringing what a later tile needs into the cache */
    int64_t prefetch_bytes;
} bt_tile_job;

typedef void (*bt_tile)(const bt_tile_job *job);

typedef struct {
    int32_t depth_per_step, step_bytes; /* the latter in one panel */
    bt_tile tiles[BT_MOST_ROWS][BT_MOST_PANELS];
} bt_tile_set;

/* By the right operand's dtype. The left is float32, except that pairs take bfloat16. */
extern const bt_tile_set bt_tiles_float32, bt_tiles_bfloat16, bt_tiles_float16, bt_tiles_pairs;

#endif
