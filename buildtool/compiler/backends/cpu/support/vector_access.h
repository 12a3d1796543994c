/* Vectors of integers; and loads and stores whose lanes are masked or scattered. Lanes that a mask leaves out load as zero. */
#ifndef BT_VECTOR_ACCESS_H
#define BT_VECTOR_ACCESS_H

#include "vector.h"

#define BT_LANE_VECTOR ((vint){BT_LANE_NUMBERS})

/* ---- Integers of 32 bits ---- */

BT_INLINE vint v_int(int32_t x) { return x + (vint){0}; }
BT_INLINE vint v_int_min(vint a, vint b) { return (vint)v_where(a < b, (vfloat)a, (vfloat)b); }
BT_INLINE vint v_int_max(vint a, vint b) { return (vint)v_where(a > b, (vfloat)a, (vfloat)b); }
BT_INLINE vint v_int_add(vint a, vint b) { return a + b; }
BT_INLINE vint v_int_mul(vint a, vint b) { return a * b; }
BT_INLINE vint v_int_shift_right(vint a, vint b) { return a >> v_int_min(b & INT32_MAX | (b < 0) & 31, v_int(31)); }
#if BT_LANES == 16
BT_INLINE int32_t v_int_across_add(vint x) { return _mm512_reduce_add_epi32((__m512i)x); }
#else
BT_ACROSS_OF(int32_t, vint, v_int_across_add, v_int_add)
#endif
BT_ACROSS_OF(int32_t, vint, v_int_across_mul, v_int_mul)
BT_ACROSS_OF(int32_t, vint, v_int_across_max, v_int_max)
BT_ACROSS_OF(int32_t, vint, v_int_across_min, v_int_min)

BT_INLINE vint v_to_int32(vfloat x) { return __builtin_convertvector(v_where(v_abs(x) < 0x1p31f, x, v_splat(-0x1p31f)), vint); }

/* For a positive divisor. The half keeps the inverse's rounding from crossing a whole number. */
BT_INLINE vint v_int_div(vint a, int32_t b) {
    const vint sign = a >> 31, size = a ^ sign;
    if (__builtin_constant_p(b)) return (vint)((vbits)size / (uint32_t)b) ^ sign;
    return __builtin_convertvector((__builtin_convertvector(size, vdouble) + 0.5) * (1.0 / b), vint) ^ sign;
}

BT_INLINE vint v_int_mod(vint a, int32_t b) { return a - v_int_div(a, b) * b; }

/* As bt_clamp(bt_to_int64(x), extent) does. */
BT_INLINE vint v_int_clamp_float(vfloat x, int32_t extent) {
    x = v_where((x > 0.0f) & (x < 0x1p63f), v_smaller(v_splat(0x1.fffffep30f), x), v_splat(0));
    return v_int_min(__builtin_convertvector(x, vint), v_int(extent - 1));
}

/* The place may lie beyond the buffer, where a pointer may not. */
BT_INLINE void bt_prefetch_after(const void *place, int64_t bytes) { __builtin_prefetch((const void *)((uintptr_t)place + bytes)); }

/* ---- Contiguous lanes under a mask ---- */

#if BT_LANES == 16
#define BT_MASK(mask) _mm512_movepi32_mask((__m512i)(mask))
BT_INLINE vfloat v_load_float32_where(const float *from, vmask mask) { return _mm512_maskz_loadu_ps(BT_MASK(mask), from); }
BT_INLINE vhalf v_load_halves_where(const uint16_t *from, vmask mask) { return (vhalf)BT_LOAD_16(BT_MASK(mask), from); }
BT_INLINE void v_store_float32_where(float *to, vfloat x, vmask mask) { BT_STORE_32(to, BT_MASK(mask), x); }
#else
#define BT_LOAD_WHERE(name, vector, element)                                                                           \
    BT_INLINE vector v_load_##name##_where(const element *from, vmask mask) {                                          \
        vector part = {0};                                                                                             \
        if (!v_is_any(~mask)) return v_load_##name(from, BT_LANES);                                                    \
        if (v_is_any(mask)) BT_EACH_LANE(lane) part[lane] = mask[lane] ? from[lane] : 0;                               \
        return part;                                                                                                   \
    }
BT_LOAD_WHERE(halves, vhalf, uint16_t)
#if BT_LANES == 8
BT_INLINE vfloat v_load_float32_where(const float *from, vmask mask) { return _mm256_maskload_ps(from, (__m256i)mask); }
#else
BT_LOAD_WHERE(float32, vfloat, float)
#endif
BT_INLINE void v_store_float32_where(float *to, vfloat x, vmask mask) {
    if (!v_is_any(~mask)) v_store_float32(to, x, BT_LANES);
    else BT_EACH_LANE(lane) if (mask[lane]) to[lane] = x[lane];
}
#endif

BT_INLINE vfloat v_load_bfloat16_where(const bfloat16 *from, vmask mask) { return v_widen_bfloat16(v_load_halves_where(from, mask)); }
BT_INLINE vfloat v_load_float16_where(const float16 *from, vmask mask) { return v_widen_float16(v_load_halves_where(from, mask)); }

/* ---- Gathers. The caller has shown that the offsets fit in 31 bits. ---- */

BT_INLINE vfloat v_gather_float32(const float *from, vint offsets, vmask mask) {
#if BT_LANES == 16
    return _mm512_mask_i32gather_ps((vfloat){0}, BT_MASK(mask), (__m512i)offsets, from, 4);
#else
    vfloat gathered = {0};
    BT_EACH_LANE(lane) gathered[lane] = mask[lane] ? from[offsets[lane]] : 0;
    return gathered;
#endif
}

#define BT_GATHER_HALVES(name)                                                                                         \
    BT_INLINE vfloat v_gather_##name(const name *from, vint offsets, vmask mask) {                                     \
        vhalf gathered = {0};                                                                                          \
        BT_EACH_LANE(lane) gathered[lane] = mask[lane] ? from[offsets[lane]] : 0;                                      \
        return v_widen_##name(gathered);                                                                               \
    }
BT_GATHER_HALVES(bfloat16)
BT_GATHER_HALVES(float16)

/* Element `at` of two vectors side by side. */
BT_INLINE vfloat v_pick(vfloat first, vfloat second, vint at) {
#if BT_LANES == 16
    return _mm512_permutex2var_ps(first, (__m512i)at, second);
#elif BT_LANES == 8
    return v_where(at < 8, _mm256_permutevar8x32_ps(first, (__m256i)at), _mm256_permutevar8x32_ps(second, (__m256i)at));
#else
    vfloat picked = {0};
    BT_EACH_LANE(lane) picked[lane] = (at[lane] & BT_LANES ? second : first)[at[lane] & (BT_LANES - 1)];
    return picked;
#endif
}

/* Padding, flipping and resizing read neighbours, for which two loads and a shuffle are several times as fast as a
 * gather. They may read any element from `from + low` to before `from + high`. */
#define BT_GATHER_NEAR(name, element)                                                                                  \
    BT_INLINE vfloat v_gather_near_##name(const element *from, vint offsets, vmask mask, int64_t low, int64_t high) {  \
        const int64_t start = bt_min(offsets[0], offsets[BT_LANES - 1]);                                               \
        const vint at = offsets - (int32_t)start;                                                                      \
        if (start < low || start + 2 * BT_LANES > high || v_is_any(mask & ((vbits)at >= 2 * BT_LANES)))                \
            return v_gather_##name(from, offsets, mask);                                                               \
        const vfloat first = v_load_##name(from + start, BT_LANES), second = v_load_##name(from + start + BT_LANES, BT_LANES); \
        return (vfloat)(mask & (vint)v_pick(first, second, at));                                                       \
    }
BT_GATHER_NEAR(float32, float)
BT_GATHER_NEAR(bfloat16, bfloat16)
BT_GATHER_NEAR(float16, float16)

/* Reads `rows` rows of `columns` elements, `step` apart, and leaves a vector for each column. */
#define BT_LOAD_TRANSPOSED(name, element)                                                                              \
    static __attribute__((unused, noinline)) void v_load_transposed_##name(vfloat *to, const element *from, int64_t step, int rows, int columns) { \
        vfloat square[BT_LANES];                                                                                       \
        _Pragma("GCC unroll 16") BT_EACH_LANE(row) square[row] = v_load_##name(from + (row < rows ? row : 0) * step, columns); \
        v_transpose(square);                                                                                           \
        _Pragma("GCC unroll 16") BT_EACH_LANE(column) to[column] = square[column];                                     \
    }
BT_LOAD_TRANSPOSED(float32, float)
BT_LOAD_TRANSPOSED(bfloat16, bfloat16)
BT_LOAD_TRANSPOSED(float16, float16)

#endif
