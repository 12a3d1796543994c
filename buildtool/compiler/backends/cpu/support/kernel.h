/* All that a generated kernel includes: the maths, and the drivers that call back into it. */
#ifndef BT_KERNEL_H
#define BT_KERNEL_H

#include "program.h"
#include "microkernels.h"
#include "routines.h"
#include "vector_access.h"
#include "vector_libm.h"

/* A block of float32 results, on its way to an epilogue or to attention's mask. */
typedef struct {
    int64_t outer, inner; /* a GEMM's group; attention's batch and head */
    int64_t first_row, rows, first_column, columns;
    float *values;
    int64_t stride;
} bt_block;

typedef void (*bt_block_function)(const void *arguments, const bt_block *block);

typedef struct {
    int64_t rows, matrix;
} bt_group;

typedef struct {
    const void *arguments;
    int64_t groups, rows, columns, taps, depth;
    const char *right;
    /* Sets `starts[tap * rows + row]` for a block of rows. */
    void (*locate)(const void *arguments, int64_t group, int64_t first_row, int64_t rows, const void **starts);
    bt_block_function epilogue;
    bt_block_function prefetch; /* of what the epilogue will read and write */
    /* The rest is only for a grouped GEMM, whose groups have up to `rows` rows and choose their matrices. */
    bt_group (*describe)(const void *arguments, int64_t group);
    int64_t typical_rows;
} bt_gemm;

/* `configuration` is the tile's panels, then a block's rows, columns and depth, and whether tasks walk down first. */
void bt_run_gemm(bt_frame *frame, const bt_gemm *gemm, const bt_microkernel_set *set, const int32_t *configuration);

/* On AMX, which takes the whole depth at once. In its place, `configuration` says whether to copy even plain rows. */
void bt_run_amx_gemm_pairs(bt_frame *frame, const bt_gemm *gemm, const int32_t *configuration);
void bt_run_amx_gemm_bytes(bt_frame *frame, const bt_gemm *gemm, const int32_t *configuration);

typedef enum { BT_GROUP_uint8, BT_GROUP_float16, BT_GROUP_bfloat16, BT_GROUP_float32 } bt_group_dtype;

/* The scales and zero points of weights in small numbers, whose steps are the GEMM's `right`. `zeros` may be null. */
typedef struct {
    int64_t size; /* of a group, along the depth */
    const void *scales;
    bt_group_dtype scale_dtype;
    const void *zeros;
    bt_group_dtype zero_dtype;
} bt_weight_groups;

/* Both take rows of float32. The integer ones round them to 8 bits. `configuration` is a block's rows. */
typedef void bt_weight_only_gemm(bt_frame *frame, const bt_gemm *gemm, const bt_weight_groups *groups, const int32_t *configuration);
bt_weight_only_gemm bt_run_integer_gemm_int4, bt_run_integer_gemm_int8;
bt_weight_only_gemm bt_run_decoding_gemm_int4, bt_run_decoding_gemm_int8, bt_run_decoding_gemm_fp8;

/* Asks for the lines to be owned, since a store that misses holds up all that follow it. */
BT_INLINE void bt_prefetch_run(const void *start, int64_t bytes, bool is_written) {
    for (uintptr_t line = (uintptr_t)start & ~(uintptr_t)63; line < (uintptr_t)start + bytes; line += 64) {
        if (!is_written) __builtin_prefetch((const void *)line);
#ifdef __x86_64__
        else __asm__("prefetchw (%0)" : : "r"(line));
#else
        else __builtin_prefetch((const void *)line, 1);
#endif
    }
}

/* Integer tiles leave their sums as they are. */
BT_INLINE void bt_convert_sums(float *sums) {
    v_store_float32(sums, __builtin_convertvector((vint)v_load_float32(sums, BT_LANES), vfloat), BT_LANES);
}

typedef struct {
    const char *query, *key, *value;
    int64_t query_bytes, key_bytes, value_bytes; /* from one position to the next */
} bt_head;

typedef struct {
    const void *arguments;
    int64_t batches, heads, rows, keys, depth, columns;
    enum { BT_PLAIN, BT_ZEROS, BT_STATISTICS } variant;
    /* For a paged KV cache, `key` and `value` are those of one page. */
    bt_head (*locate)(const void *arguments, int64_t batch, int64_t head, int64_t page);
    int64_t (*keys_end)(const void *arguments, int64_t batch, int64_t row);
    bt_block_function score, epilogue;
    /* The rest is only for a paged KV cache, and `sink` is optional there. */
    int64_t page_keys;
    int64_t (*keys_start)(const void *arguments, int64_t batch, int64_t row);
    float (*sink)(const void *arguments, int64_t batch, int64_t head, int64_t row);
} bt_attention;

/* By the operands' dtype; pairs is bfloat16 multiplied as such. `configuration` is a block's rows and keys. */
void bt_attend_float32(bt_frame *frame, const bt_attention *attention, const int32_t *configuration);
void bt_attend_bfloat16(bt_frame *frame, const bt_attention *attention, const int32_t *configuration);
void bt_attend_float16(bt_frame *frame, const bt_attention *attention, const int32_t *configuration);
void bt_attend_pairs(bt_frame *frame, const bt_attention *attention, const int32_t *configuration);

typedef struct {
    const char *start;
    int64_t bytes; /* from one row to the next */
} bt_rows;

typedef struct {
    const void *arguments;
    int64_t groups, folds, rows, keys, columns, depths[2];
    int pairs, has_values;
    /* Sets each pair's two operands, and then the values. */
    void (*locate)(const void *arguments, int64_t group, int64_t fold, bt_rows *operands);
    /* `weigh` gets each row's second dot product half a stride after its first, and leaves the weights in the first. */
    bt_block_function weigh, epilogue;
    int64_t before, after; /* only the keys from row - before up to row + after have weights */
} bt_attention_backward;

void bt_run_attention_backward(bt_frame *frame, const bt_attention_backward *job);

#endif
