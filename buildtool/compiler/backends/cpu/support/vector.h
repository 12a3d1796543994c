/* Vectors of BT_LANES floats. Every function has a portable form, and a faster one where the target offers it. */
#ifndef BT_VECTOR_H
#define BT_VECTOR_H

#include "scalar.h"

#if BT_LANES > 4
#include <immintrin.h>
#elif defined(BT_NEON)
#include <arm_neon.h>
#endif

typedef float vfloat __attribute__((vector_size(4 * BT_LANES)));
typedef int32_t vint __attribute__((vector_size(4 * BT_LANES)));
typedef uint32_t vbits __attribute__((vector_size(4 * BT_LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * BT_LANES)));
typedef double vdouble __attribute__((vector_size(8 * BT_LANES)));
typedef vint vmask; /* all ones or all zeros in each lane */

#define BT_EACH_LANE(lane) for (int lane = 0; lane < BT_LANES; lane++)

#if BT_LANES == 16
#define BT_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define BT_ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define BT_ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define BT_X86(name) _mm512_##name
#elif BT_LANES == 8
#define BT_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define BT_ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define BT_ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define BT_X86(name) _mm256_##name
#else
#define BT_LANE_NUMBERS 0, 1, 2, 3
#define BT_ZIP_LOW 0, 4, 1, 5
#define BT_ZIP_HIGH 2, 6, 3, 7
#endif

BT_INLINE vfloat v_splat(float x) { return x - (vfloat){0}; }
BT_INLINE vmask v_all(bool x) { return (vmask){0} - (int32_t)x; }
BT_INLINE vmask v_first(int64_t count) { return (vint){BT_LANE_NUMBERS} < (int32_t)bt_clamp(count, BT_LANES + 1); }
BT_INLINE vfloat v_where(vmask mask, vfloat a, vfloat b) { return (vfloat)((mask & (vint)a) | (~mask & (vint)b)); }
BT_INLINE vfloat v_abs(vfloat x) { return (vfloat)((vbits)x & 0x7fffffff); }
BT_INLINE vfloat v_copysign(vfloat x, vfloat sign) { return (vfloat)((vbits)v_abs(x) | ((vbits)sign & 0x80000000)); }

#ifdef BT_X86
BT_INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c) { return BT_X86(fmadd_ps)(a, b, c); }
BT_INLINE vfloat v_sqrt(vfloat x) { return BT_X86(sqrt_ps)(x); }
/* These two give `b` unless `a` beats it, so only a NaN in `b` comes through. */
BT_INLINE vfloat v_larger(vfloat a, vfloat b) { return BT_X86(max_ps)(a, b); }
BT_INLINE vfloat v_smaller(vfloat a, vfloat b) { return BT_X86(min_ps)(a, b); }
#else
#ifdef BT_NEON
BT_INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
#else
BT_INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c) { return a * b + c; }
#endif
BT_INLINE vfloat v_larger(vfloat a, vfloat b) { return v_where(a > b, a, b); }
BT_INLINE vfloat v_smaller(vfloat a, vfloat b) { return v_where(a < b, a, b); }
BT_INLINE vfloat v_sqrt(vfloat x) {
    BT_EACH_LANE(lane) x[lane] = sqrtf(x[lane]);
    return x;
}
#endif

#if BT_LANES == 16
BT_INLINE vfloat v_max(vfloat a, vfloat b) { return _mm512_mask_max_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a); }
BT_INLINE vfloat v_min(vfloat a, vfloat b) { return _mm512_mask_min_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a); }
#else
BT_INLINE vfloat v_max(vfloat a, vfloat b) { return v_where(b != b, b, v_larger(b, a)); }
BT_INLINE vfloat v_min(vfloat a, vfloat b) { return v_where(b != b, b, v_smaller(b, a)); }
#endif

BT_INLINE bool v_is_any(vmask mask) {
#if BT_LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif BT_LANES == 8
    return _mm256_movemask_ps((vfloat)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

BT_INLINE vfloat v_rint(vfloat x) {
#if BT_LANES == 16
    return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC);
#elif BT_LANES == 8
    return _mm256_round_ps(x, _MM_FROUND_NO_EXC);
#else
    return v_where(v_abs(x) < 0x1p23f, v_copysign(v_abs(x) + 0x1p23f - 0x1p23f, x), x);
#endif
}

BT_INLINE vfloat v_floor(vfloat x) { return v_where(v_rint(x) > x, v_rint(x) - 1.0f, v_rint(x)); }
BT_INLINE vfloat v_ceil(vfloat x) { return -v_floor(-x); }
BT_INLINE vfloat v_trunc(vfloat x) { return v_copysign(v_floor(v_abs(x)), x); }
BT_INLINE vfloat v_add(vfloat a, vfloat b) { return a + b; }
BT_INLINE vfloat v_mul(vfloat a, vfloat b) { return a * b; }

/* Combines all the lanes, in a fixed order. */
#define BT_ACROSS(name, combine) BT_ACROSS_OF(float, vfloat, name, combine)
#define BT_ACROSS_OF(element, vector, name, combine)                                                                   \
    BT_INLINE element name(vector x) {                                                                                 \
        _Pragma("GCC unroll 4") for (int left = BT_LANES; left > 1; left /= 2) x =                                     \
            combine(__builtin_shufflevector(x, x, BT_ZIP_LOW), __builtin_shufflevector(x, x, BT_ZIP_HIGH));            \
        return x[0];                                                                                                   \
    }
BT_ACROSS(v_across_add, v_add)
BT_ACROSS(v_across_mul, v_mul)
BT_ACROSS(v_across_max, v_max)
BT_ACROSS(v_across_min, v_min)
BT_ACROSS(v_across_larger, v_larger)

/* A long sum moves into doubles every so often, so that its error does not grow with its length. */
enum { BT_CARRY_EVERY = 32 };

BT_INLINE void v_carry(double wide[BT_LANES], vfloat *recent) {
    float lanes[BT_LANES];
    memcpy(lanes, recent, sizeof lanes);
    BT_EACH_LANE(lane) wide[lane] += lanes[lane];
    *recent = v_splat(0);
}

BT_INLINE vfloat v_carried(double wide[BT_LANES], vfloat recent) {
    float lanes[BT_LANES];
    v_carry(wide, &recent);
    BT_EACH_LANE(lane) lanes[lane] = wide[lane];
    return memcpy(&recent, lanes, sizeof lanes), recent;
}

/* Zipping the two halves of a square, once for each bit of its side, transposes it. */
BT_INLINE void v_transpose(vfloat rows[BT_LANES]) {
#pragma GCC unroll 4
    for (int left = BT_LANES; left > 1; left /= 2) {
        vfloat zipped[BT_LANES];
#pragma GCC unroll 8
        for (int row = 0; row < BT_LANES / 2; row++) {
            zipped[2 * row] = __builtin_shufflevector(rows[row], rows[row + BT_LANES / 2], BT_ZIP_LOW);
            zipped[2 * row + 1] = __builtin_shufflevector(rows[row], rows[row + BT_LANES / 2], BT_ZIP_HIGH);
        }
#pragma GCC unroll 16
        BT_EACH_LANE(row) rows[row] = zipped[row];
    }
}

/* ---- Memory. Only the first `count` lanes are touched, and the others load as zero. ---- */

#if BT_LANES == 16
#define BT_FIRST(count) ((__mmask16)_bzhi_u32(0xffff, count))
#define BT_LOAD_PART(vector, from, count, bits) vector = (__typeof__(vector))BT_LOAD_##bits(BT_FIRST(count), from)
#define BT_STORE_PART(to, vector, count, bits) BT_STORE_##bits(to, BT_FIRST(count), vector)
#define BT_LOAD_32 _mm512_maskz_loadu_ps
#define BT_LOAD_16 _mm256_maskz_loadu_epi16
#define BT_STORE_32 _mm512_mask_storeu_ps
#define BT_STORE_16(to, mask, vector) _mm256_mask_storeu_epi16(to, mask, (__m256i)vector)
#else
#define BT_LOAD_PART(vector, from, count, bits) BT_EACH_LANE(lane) vector[lane] = lane < count ? from[lane] : 0
#define BT_STORE_PART(to, vector, count, bits) BT_EACH_LANE(lane) if (lane < count) to[lane] = vector[lane]
#endif

#define BT_MOVES(name, vector, element, bits)                                                                          \
    BT_INLINE vector v_load_##name(const element *from, int count) {                                                   \
        vector whole, part = {0};                                                                                      \
        if (count == BT_LANES) return memcpy(&whole, from, sizeof whole), whole;                                       \
        BT_LOAD_PART(part, from, count, bits);                                                                         \
        return part;                                                                                                   \
    }                                                                                                                  \
    BT_INLINE void v_store_##name(element *to, vector x, int count) {                                                  \
        if (count == BT_LANES) memcpy(to, &x, sizeof x);                                                               \
        else BT_STORE_PART(to, x, count, bits);                                                                        \
    }
BT_MOVES(float32, vfloat, float, 32)
BT_MOVES(halves, vhalf, uint16_t, 16)

BT_INLINE vfloat v_round_bfloat16(vfloat x) {
    vbits bits = (vbits)x;
    return v_where(x != x, v_splat(NAN), (vfloat)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

BT_INLINE vfloat v_widen_bfloat16(vhalf x) {
#if BT_LANES == 16
    return (vfloat)((vbits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif BT_LANES == 8
    return (vfloat)((vbits)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
    return (vfloat)(__builtin_convertvector(x, vbits) << 16);
#endif
}

BT_INLINE vhalf v_narrow_bfloat16(vfloat x) {
#ifdef __AVX512BF16__
    return (vhalf)_mm512_cvtneps_pbh(x); /* flushes subnormals, as the matmuls that read them would */
#else
    return __builtin_convertvector((vbits)v_round_bfloat16(x) >> 16, vhalf);
#endif
}

#if BT_LANES == 16
BT_INLINE vfloat v_widen_float16(vhalf x) { return _mm512_cvtph_ps((__m256i)x); }
BT_INLINE vhalf v_narrow_float16(vfloat x) { return (vhalf)_mm512_cvtps_ph(x, _MM_FROUND_NO_EXC); }
#elif BT_LANES == 8
BT_INLINE vfloat v_widen_float16(vhalf x) { return _mm256_cvtph_ps((__m128i)x); }
BT_INLINE vhalf v_narrow_float16(vfloat x) { return (vhalf)_mm256_cvtps_ph(x, _MM_FROUND_NO_EXC); }
#else
BT_INLINE vfloat v_widen_float16(vhalf x) {
    vbits bits = __builtin_convertvector(x, vbits), magnitude = (bits & 0x7fff) << 13;
    vfloat wide = v_where((vint)magnitude >= 0x0f800000, (vfloat)(magnitude | 0x7f800000), (vfloat)magnitude * 0x1p112f);
    return v_copysign(wide, (vfloat)(bits << 16));
}
BT_INLINE vhalf v_narrow_float16(vfloat x) {
    vhalf narrow = {0};
    BT_EACH_LANE(lane) narrow[lane] = bt_narrow_float16(x[lane]);
    return narrow;
}
#endif

BT_INLINE vfloat v_round_float16(vfloat x) { return v_widen_float16(v_narrow_float16(x)); }
BT_INLINE vfloat v_load_bfloat16(const bfloat16 *from, int count) { return v_widen_bfloat16(v_load_halves(from, count)); }
BT_INLINE vfloat v_load_float16(const float16 *from, int count) { return v_widen_float16(v_load_halves(from, count)); }
BT_INLINE void v_store_bfloat16(bfloat16 *to, vfloat x, int count) { v_store_halves(to, v_narrow_bfloat16(x), count); }
BT_INLINE void v_store_float16(float16 *to, vfloat x, int count) { v_store_halves(to, v_narrow_float16(x), count); }

/* For whole numbers that the type can hold; a NaN stores some number. */
#if BT_LANES == 16
#define BT_STORE_WHOLE(name, element, bits)                                                                            \
    BT_INLINE void v_store_##name(element *to, vfloat x, int count) {                                                  \
        BT_STORE_##bits(to, BT_FIRST(count), _mm512_cvtepi32_epi##bits(_mm512_cvttps_epi32(x)));                       \
    }
#define BT_STORE_8 _mm_mask_storeu_epi8
#else
#define BT_STORE_WHOLE(name, element, bits)                                                                            \
    BT_INLINE void v_store_##name(element *to, vfloat x, int count) {                                                  \
        typedef element narrow __attribute__((vector_size(BT_LANES * sizeof(element))));                               \
        narrow whole = __builtin_convertvector(__builtin_convertvector(v_where(x == x, x, v_splat(0)), vint), narrow); \
        if (count == BT_LANES) memcpy(to, &whole, sizeof whole);                                                       \
        else BT_STORE_PART(to, whole, count, bits);                                                                    \
    }
#endif
BT_STORE_WHOLE(int8, int8_t, 8)
BT_STORE_WHOLE(uint8, uint8_t, 8)
BT_STORE_WHOLE(int16, int16_t, 16)

#if BT_LANES == 16
#define BT_LOAD_8 _mm_maskz_loadu_epi8
#define BT_LOAD_WHOLE(name, element, sign, bits)                                                                       \
    BT_INLINE vint v_load_##name(const element *from, int count) {                                                     \
        return (vint)_mm512_cvtep##sign##bits##_epi32(BT_LOAD_##bits(BT_FIRST(count), from));                          \
    }
#else
#if BT_LANES == 8
#define BT_WIDEN(from, sign, bits) (vint) _mm256_cvtep##sign##bits##_epi32((bits == 8 ? _mm_loadu_si64(from) : _mm_loadu_si128((const __m128i *)from)))
#else
#define BT_WIDEN(from, sign, bits) (vint){from[0], from[1], from[2], from[3]}
#endif
#define BT_LOAD_WHOLE(name, element, sign, bits)                                                                       \
    BT_INLINE vint v_load_##name(const element *from, int count) {                                                     \
        vint part = {0};                                                                                               \
        if (count == BT_LANES) return BT_WIDEN(from, sign, bits);                                                      \
        BT_LOAD_PART(part, from, count, bits);                                                                         \
        return part;                                                                                                   \
    }
#endif
BT_LOAD_WHOLE(int8, int8_t, i, 8)
BT_LOAD_WHOLE(uint8, uint8_t, u, 8)
BT_LOAD_WHOLE(int16, int16_t, i, 16)

BT_INLINE vmask v_load_bool(const uint8_t *from, int count) { return v_load_uint8(from, count) != 0; }

#endif
