/* GEMM microkernels. Each keeps a tile in registers: a few rows of the left operand times a few panels of the right. */
#ifndef BT_MICROKERNELS_H
#define BT_MICROKERNELS_H

#include <stddef.h>
#include <stdint.h>

#define BT_PANEL 16 /* columns; a panel holds them side by side for each step of the depth */

#if BT_LANES == 16
#define BT_MOST_ROWS 8
#define BT_MOST_PANELS 4
#define BT_ROWS_FOR(panels) ((panels) == 4 ? 6 : 8)
#else
#if BT_LANES == 8 || defined(BT_NEON)
#define BT_MOST_ROWS 6
#else
#define BT_MOST_ROWS 2
#endif
#define BT_MOST_PANELS 1
#define BT_ROWS_FOR(panels) BT_MOST_ROWS
#endif

/* A GEMV, or a GEMM of so few rows, only streams its weights, which goes fastest from two panels at once. */
#define BT_THIN_ROWS (BT_LANES == 8 ? 2 : 0)
#define BT_WIDEST_TILE (BT_THIN_ROWS ? 2 : BT_MOST_PANELS)

/* A step is four bytes of a row: one float32, or as many narrower elements as are multiplied together. */
typedef struct {
    const void *const *rows; /* for each tap, where each row starts */
    int64_t tap_stride;      /* in pointers */
    int64_t taps, first_step, steps;
    const char *right;
    int64_t panel_bytes;
    float *sums;
    int64_t sums_stride;
    int adds;             /* to what `sums` holds */
    const char *prefetch; /* walks on by `prefetch_bytes` each step, bringing what a later tile needs into the cache */
    int64_t prefetch_bytes;
    float *widened; /* room for the job's part of `right`, in float32 */
} bt_microkernel_job;

typedef void (*bt_microkernel)(const bt_microkernel_job *job);

typedef struct {
    int32_t depth_per_step, step_bytes; /* the latter in one panel */
    bt_microkernel tiles[BT_MOST_ROWS][BT_WIDEST_TILE];
    bt_microkernel narrow[BT_MOST_ROWS]; /* optional, for a GEMM of one panel. These cannot add to earlier sums */
    /* Optional, by panels, for tiles of full height. The first also fills `widened`, and the second reads that instead. */
    bt_microkernel widening[BT_MOST_PANELS], widened[BT_MOST_PANELS];
} bt_microkernel_set;

/* The first three multiply float32 rows by weights of that dtype. `pairs` is bfloat16 on both sides, `words` is int16
 * by int8, and `bytes` is uint8 by int8, or on Arm int8 by int8. */
extern const bt_microkernel_set bt_tiles_float32, bt_tiles_bfloat16, bt_tiles_float16, bt_tiles_pairs, bt_tiles_words,
    bt_tiles_bytes;

#endif
