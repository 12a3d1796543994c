/* Integer arithmetic that never traps, and the 16-bit floats. Host code for a GPU uses this too. */
#ifndef BT_SCALAR_H
#define BT_SCALAR_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define BT_INLINE static inline __attribute__((always_inline, unused))
#define BT_JOIN_EXPANDED(a, b) a##b
#define BT_JOIN(a, b) BT_JOIN_EXPANDED(a, b)

typedef uint16_t bfloat16;
typedef uint16_t float16;

BT_INLINE int64_t bt_min(int64_t a, int64_t b) { return a < b ? a : b; }
BT_INLINE int64_t bt_max(int64_t a, int64_t b) { return a > b ? a : b; }
BT_INLINE int64_t bt_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BT_INLINE int64_t bt_round_up(int64_t a, int64_t b) { return bt_ceil_div(a, b) * b; }
BT_INLINE int64_t bt_clamp(int64_t index, int64_t extent) { return bt_max(bt_min(index, extent - 1), 0); }
BT_INLINE double bt_ratio(int64_t a, int64_t b) { return (double)bt_max(bt_max(a, b), 1) / bt_max(bt_min(a, b), 1); }

/* For a positive divisor. */
BT_INLINE int64_t bt_floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
BT_INLINE int64_t bt_floor_mod(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }

BT_INLINE int64_t bt_quotient(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b; }
BT_INLINE int64_t bt_rest(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
BT_INLINE int64_t bt_shift_left(int64_t a, int64_t b) { return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0; }
BT_INLINE int64_t bt_shift_right(int64_t a, int64_t b) { return a >> ((uint64_t)b < 64 ? b : 63); }

/* C leaves a conversion out of range undefined. These give what x86 gives PyTorch. */
BT_INLINE int64_t bt_to_int64(double x) { return fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN; }
BT_INLINE int32_t bt_to_int32(double x) { return fabs(x) < 0x1p31 ? (int32_t)x : INT32_MIN; }

BT_INLINE uint32_t bt_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

BT_INLINE float bt_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Within an ulp. Unlike libm's it has no branch, so the C compiler vectorises it. */
BT_INLINE double bt_exp(double x) {
    const double rounder = 0x1.8p52, near = x < -750 ? -750 : x > 750 ? 750 : x;
    const double power = near * 1.4426950408889634 + rounder - rounder;
    const double rest = near - power * 0x1.62e42feep-1 - power * 0x1.a39ef35793c76p-33;
    double series = 0, factorial = 6227020800;
#pragma GCC unroll 12
    for (int term = 13; term > 1; factorial /= term--) series = series * rest + 1 / factorial;
    /* Two factors, since a power of two may be out of range where the result is not. */
    const double half = power * 0.5 + rounder - rounder;
    union { double real; uint64_t bits; } first = {half + (rounder + 1023)}, second = {power - half + (rounder + 1023)};
    first.bits <<= 52, second.bits <<= 52;
    return (1 + (rest + rest * rest * series)) * first.real * second.real;
}

BT_INLINE float bt_widen_bfloat16(bfloat16 x) { return bt_from_bits((uint32_t)x << 16); }

BT_INLINE bfloat16 bt_narrow_bfloat16(float x) {
    uint32_t bits = bt_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

BT_INLINE float bt_widen_float16(float16 x) {
    uint32_t magnitude = (uint32_t)(x & 0x7fff) << 13;
    /* The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way. */
    magnitude = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : bt_bits(bt_from_bits(magnitude) * 0x1p112f);
    return bt_from_bits(magnitude | (uint32_t)(x & 0x8000) << 16);
}

BT_INLINE float16 bt_narrow_float16(float x) {
    uint32_t sign = bt_bits(x) >> 16 & 0x8000, bits = bt_bits(x) & 0x7fffffff;
    if (bits >= 0x47800000) return sign | (bits > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Adding a half leaves a subnormal's digits, rounded, at the bottom of the sum. */
    if (bits < 0x38800000) return sign | (bt_bits(bt_from_bits(bits) + 0.5f) - bt_bits(0.5f));
    return sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
}

/* Four bits of exponent and three of fraction. A CPU only packs such weights for a GPU, and has clamped them. */
BT_INLINE uint8_t bt_narrow_float8(float x, int bias) {
    const float size = fabsf(x) * bt_from_bits((uint32_t)(127 + bias - 7) << 23);
    const uint32_t bits = bt_bits(size);
    /* Adding 2^14 leaves a subnormal's digits, rounded, at the bottom of the sum. */
    if (size < 0x1p-6f) return bt_bits(size + 0x1p14f) - bt_bits(0x1p14f);
    return (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

BT_INLINE float bt_widen_float8(uint8_t x, int bias) {
    return bt_from_bits((uint32_t)(x & 0x80) << 24 | (uint32_t)(x & 0x7f) << 20) * bt_from_bits((uint32_t)(254 - bias) << 23);
}

BT_INLINE uint8_t bt_narrow_float8_e4m3fn(float x) { return x != x ? 0x7f : bt_narrow_float8(x, 7) | (x < 0) << 7; }
BT_INLINE float bt_widen_float8_e4m3fn(uint8_t x) { return (x & 0x7f) == 0x7f ? NAN : bt_widen_float8(x, 7); }

/* This kind has no negative zero: those bits are its NaN. */
BT_INLINE uint8_t bt_narrow_float8_e4m3fnuz(float x) {
    const uint8_t size = bt_narrow_float8(x, 8);
    return x != x ? 0x80 : size | (size && x < 0) << 7;
}

BT_INLINE float bt_widen_float8_e4m3fnuz(uint8_t x) { return x == 0x80 ? NAN : bt_widen_float8(x, 8); }

#endif
