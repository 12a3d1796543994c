/* Chooses the scale of each block of 32 weights. Lanes never meet but in one fixed order, and nothing is contracted,
 * so every builder finds the same bits. */
#include <stdint.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#define EACH(v) _Pragma("GCC unroll 8") for (int v = 0; v < VECTORS; v++)

enum { BLOCK = 32, LANES = 4, VECTORS = BLOCK / LANES };
typedef float vfloat __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));

static inline float sum_of(vfloat x) { return (x[0] + x[1]) + (x[2] + x[3]); }
static inline vfloat choose(vint mask, vfloat a, vfloat b) { return (vfloat)((mask & (vint)a) | (~mask & (vint)b)); }

/* The element of the largest magnitude, with its sign. */
static inline float peak_of(const vfloat *x) {
    vfloat low = x[0], high = x[0];
    EACH(v) low = choose(x[v] < low, x[v], low), high = choose(x[v] > high, x[v], high);
    float least = low[0], most = high[0];
    for (int lane = 1; lane < LANES; lane++) least = low[lane] < least ? low[lane] : least, most = high[lane] > most ? high[lane] : most;
    return most >= -least ? most : least;
}

/* Tries several spacings, fits each by least squares, and keeps the one with the least weighted error. The sign of the
 * scale puts the peak on the side that has one more step. */
static inline float scale_for_nibbles(const vfloat *x, const vfloat *importance, float peak) {
    static const float peak_steps[] = {7.0f, 7.5f, 8.0f, 8.5f, 9.0f};
    float best = -0.125f, best_gain = 0;
    vfloat unit[VECTORS];
    EACH(v) unit[v] = x[v] * (1 / peak);
    _Pragma("GCC unroll 5") for (int trial = 0; trial < 5; trial++) {
        vfloat along = {0}, square = {0};
        EACH(v) {
            vfloat step = unit[v] * -peak_steps[trial] + 0x1.8p23f - 0x1.8p23f;
            step += (vfloat)((step < -8) & (vint)(1.0f + (vfloat){0}));
            step = choose(step > 7, 7 + (vfloat){0}, step);
            const vfloat weighted = step * importance[v];
            along += weighted * unit[v], square += weighted * step;
        }
        const float fitted = sum_of(along) / sum_of(square), gain = fitted * sum_of(along);
        if (gain > best_gain) best = fitted, best_gain = gain;
    }
    return best * peak;
}

/* `depth` is whole blocks. A weight is divided by its column's scale. `scales` are bfloat16. */
EXPORTED void bt_choose_scales(const float *weights, int64_t rows, int64_t depth, const float *columns,
                               const float *importance, int64_t bits, uint16_t *scales) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t at = 0; at < depth; at += BLOCK, weights += BLOCK) {
            vfloat x[VECTORS];
            EACH(v) x[v] = ((const vfloat *)weights)[v] / ((const vfloat *)(columns + at))[v];
            const float peak = peak_of(x);
            const int is_empty = peak < 1e-30f && peak > -1e-30f;
            const float scale = is_empty ? 1e-30f : bits == 4 ? scale_for_nibbles(x, (const vfloat *)(importance + at), peak) : peak / -127.5f;
            uint32_t word;
            memcpy(&word, &scale, sizeof word);
            *scales++ = (word + 0x7fff + (word >> 16 & 1)) >> 16;
        }
    }
}

/* Adds each weight's square, as a share of its row's, to the sum of its column. */
EXPORTED void bt_add_column_shares(const float *weights, int64_t rows, int64_t depth, float *sums) {
    for (int64_t row = 0; row < rows; row++, weights += depth) {
        const vfloat *x = (const vfloat *)weights;
        vfloat squares = {0};
        for (int64_t v = 0; v < depth / LANES; v++) squares += x[v] * x[v];
        const float share = 1 / (sum_of(squares) + 1e-30f);
        for (int64_t v = 0; v < depth / LANES; v++) ((vfloat *)sums)[v] += x[v] * x[v] * share;
    }
}
