/* One set of microkernels, which -DBT_TILES=name chooses along with -DBT_TILES_name. */
#include "microkernels.h"
#include "vector.h"

enum { PER_PANEL = BT_PANEL / BT_LANES };

/* Operands and sums all travel as vfloat, whatever their bits mean. */
#if defined(BT_TILES_pairs)
enum { DEPTH_PER_STEP = 2, STEP_BYTES = 64 };
#define load_right(from) v_load_float32((const float *)(from), BT_LANES)
#define multiply_add(a, b, sum) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))

#elif defined(BT_TILES_bytes)
enum { DEPTH_PER_STEP = 4, STEP_BYTES = 64 };
#define load_right(from) v_load_float32((const float *)(from), BT_LANES)
#ifdef BT_NEON
#define multiply_add(a, b, sum) (vfloat) vdotq_s32((int32x4_t)(sum), (int8x16_t)(a), (int8x16_t)(b))
#else
/* gcc 12 copies the sum around every call of the intrinsic. */
BT_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

#elif defined(BT_TILES_words)
enum { DEPTH_PER_STEP = 2, STEP_BYTES = 32 };
typedef int16_t vwords __attribute__((vector_size(4 * BT_LANES)));
BT_INLINE vfloat load_right(const char *from) {
#if BT_LANES == 16
    return (vfloat)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif BT_LANES == 8
    return (vfloat)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#else
    int8_t bytes __attribute__((vector_size(8)));
    memcpy(&bytes, from, sizeof bytes);
    return (vfloat) __builtin_convertvector(bytes, vwords);
#endif
}
BT_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat sum) {
#if BT_LANES == 16
    return (vfloat)((vint)sum + (vint)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif BT_LANES == 8
    return (vfloat)((vint)sum + (vint)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
    const vint both = (vint)((vwords)a * (vwords)b); /* each product of two bytes fits in its word */
    return (vfloat)((vint)sum + (both >> 16) + ((vint)((vbits)both << 16) >> 16));
#endif
}

#else
#ifdef BT_TILES_float32
enum { DEPTH_PER_STEP = 1, STEP_BYTES = 64 };
#else
enum { DEPTH_PER_STEP = 1, STEP_BYTES = 32 };
#define KEEPS_WIDENED (BT_LANES == 16) /* with AVX2 it was no faster */
#endif
#define load_right(from) BT_JOIN(v_load_, BT_TILES)((const void *)(from), BT_LANES)
#define multiply_add v_fma
#define HAS_NARROW_TILES (BT_LANES == 16)
#endif

#define EACH(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < (count); name++)

#if defined(BT_TILES_bfloat16) && BT_LANES == 8
/* Unpacking widens with half the instructions, but leaves a panel's middle quarters swapped, as its sums then are. */
BT_INLINE void load_panel(const char *from, vfloat *columns) {
    __m256i halves = _mm256_loadu_si256((const __m256i *)from);
    __asm__("" : "+x"(halves)); /* or gcc loads it twice */
    columns[0] = (vfloat)_mm256_unpacklo_epi16(_mm256_setzero_si256(), halves);
    columns[1] = (vfloat)_mm256_unpackhi_epi16(_mm256_setzero_si256(), halves);
}
BT_INLINE void reorder_panel(vfloat *sums) {
    const vfloat first = _mm256_permute2f128_ps(sums[0], sums[1], 0x20);
    sums[1] = _mm256_permute2f128_ps(sums[0], sums[1], 0x31);
    sums[0] = first;
}
#else
BT_INLINE void load_panel(const char *from, vfloat *columns) {
    EACH(v, PER_PANEL) columns[v] = load_right(from + v * (STEP_BYTES / PER_PANEL));
}
BT_INLINE void reorder_panel(vfloat *sums) { (void)sums; }
#endif

typedef enum { PLAIN, WIDENING, WIDENED } tile_kind;

/* Integer sums stay so between stretches of the depth; the epilogue converts them. */
BT_INLINE void tile(const bt_microkernel_job *job, const int rows, const int panels, const tile_kind kind) {
    const int vectors = panels * PER_PANEL;
    const int64_t steps = job->steps, panel_bytes = job->panel_bytes, prefetch_bytes = job->prefetch_bytes;
    const char *right = job->right, *prefetch = job->prefetch;
    float *widened = job->widened;
    vfloat sums[BT_MOST_ROWS][BT_WIDEST_TILE * PER_PANEL];

    if (job->adds) {
        EACH(row, rows) EACH(v, vectors) {
            sums[row][v] = v_load_float32(job->sums + row * job->sums_stride + v * BT_LANES, BT_LANES);
        }
        EACH(row, rows) EACH(panel, panels) reorder_panel(&sums[row][panel * PER_PANEL]);
    } else {
        EACH(row, rows) EACH(v, vectors) sums[row][v] = v_splat(0);
    }
    for (int64_t tap = 0; tap < job->taps; tap++) {
        /* Counting up to zero from the rows' ends needs no register for a limit. */
        const char *ends[BT_MOST_ROWS];
        EACH(row, rows) {
            ends[row] = (const char *)job->rows[tap * job->tap_stride + row] + 4 * (job->first_step + steps);
        }
        int64_t step = -4 * steps;
        do {
            vfloat columns[BT_WIDEST_TILE * PER_PANEL];
            if (kind == WIDENED) EACH(v, vectors) columns[v] = v_load_float32(widened + v * BT_LANES, BT_LANES);
            else EACH(panel, panels) load_panel(right + panel * panel_bytes, &columns[panel * PER_PANEL]);
            if (kind == WIDENING) EACH(v, vectors) v_store_float32(widened + v * BT_LANES, columns[v], BT_LANES);
            /* A thin tile is faster with the hardware's prefetcher alone. */
            if (panels <= BT_MOST_PANELS) __builtin_prefetch(prefetch, 0, 2);
            EACH(row, rows) {
                int32_t word;
                memcpy(&word, ends[row] + step, sizeof word);
                EACH(v, vectors) sums[row][v] = multiply_add((vfloat)(word + (vint){0}), columns[v], sums[row][v]);
            }
            right += STEP_BYTES;
            if (kind != PLAIN) widened += panels * BT_PANEL;
            prefetch += prefetch_bytes;
        } while (step += 4);
    }
    EACH(row, rows) EACH(panel, panels) reorder_panel(&sums[row][panel * PER_PANEL]);
    float *out = job->sums;
    const int64_t stride = job->sums_stride;
    EACH(row, rows) EACH(v, vectors) v_store_float32(out + row * stride + v * BT_LANES, sums[row][v], BT_LANES);
}

#if BT_MOST_PANELS == 4
#define NARROW(X, rows) X(rows, 1) X(rows, 2) X(rows, 3)
#define WIDE(X, rows) NARROW(X, rows) X(rows, 4)
#define SHAPES(X) WIDE(X, 1) WIDE(X, 2) WIDE(X, 3) WIDE(X, 4) WIDE(X, 5) WIDE(X, 6) NARROW(X, 7) NARROW(X, 8)
#elif BT_THIN_ROWS
#define SHAPES(X) X(1, 1) X(2, 1) X(3, 1) X(4, 1) X(5, 1) X(6, 1) X(1, 2) X(2, 2)
#elif BT_MOST_ROWS == 6
#define SHAPES(X) X(1, 1) X(2, 1) X(3, 1) X(4, 1) X(5, 1) X(6, 1)
#else
#define SHAPES(X) X(1, 1) X(2, 1)
#endif

#define DEFINE(rows, panels)                                                                                           \
    static void tile_##rows##_by_##panels(const bt_microkernel_job *job) { tile(job, rows, panels, PLAIN); }
#define LIST(rows, panels) [rows - 1][panels - 1] = tile_##rows##_by_##panels,

SHAPES(DEFINE)

#if KEEPS_WIDENED
#define WIDTHS(X) X(1) X(2) X(3) X(4)
#else
#define WIDTHS(X)
#endif
#define DEFINE_WIDENED(panels)                                                                                         \
    static void widening_##panels(const bt_microkernel_job *job) { tile(job, BT_ROWS_FOR(panels), panels, WIDENING); }  \
    static void widened_##panels(const bt_microkernel_job *job) { tile(job, BT_ROWS_FOR(panels), panels, WIDENED); }
#define LIST_WIDENED(panels) .widening[panels - 1] = widening_##panels, .widened[panels - 1] = widened_##panels,
WIDTHS(DEFINE_WIDENED)

#if HAS_NARROW_TILES
/* One panel would need a load for each multiply. So a row broadcasts two steps at once, which go to alternate lanes. */
BT_INLINE void multiply_two_steps(vfloat (*sums)[2], int rows, const char **starts, int64_t at, size_t bytes, vfloat first,
                                  vfloat second) {
    const vfloat low = _mm512_unpacklo_ps(first, second), high = _mm512_unpackhi_ps(first, second);
    EACH(row, rows) {
        int64_t pair = 0;
        memcpy(&pair, starts[row] + at, bytes);
        const vfloat both = (vfloat)_mm512_set1_epi64(pair);
        sums[row][0] = v_fma(both, low, sums[row][0]);
        sums[row][1] = v_fma(both, high, sums[row][1]);
    }
}

BT_INLINE void narrow_tile(const bt_microkernel_job *job, const int rows) {
    const int64_t end = 4 * (job->first_step + job->steps);
    const char *right = job->right;
    vfloat sums[BT_MOST_ROWS][2];

    EACH(row, rows) sums[row][0] = sums[row][1] = v_splat(0);
    for (int64_t tap = 0; tap < job->taps; tap++) {
        const char *starts[BT_MOST_ROWS];
        EACH(row, rows) starts[row] = job->rows[tap * job->tap_stride + row];
        int64_t at = 4 * job->first_step;
        for (; at + 8 <= end; at += 8, right += 2 * STEP_BYTES)
            multiply_two_steps(sums, rows, starts, at, 8, load_right(right), load_right(right + STEP_BYTES));
        if (at == end) continue;
        multiply_two_steps(sums, rows, starts, at, 4, load_right(right), v_splat(0));
        right += STEP_BYTES;
    }
    EACH(row, rows) {
        const vfloat even = _mm512_shuffle_ps(sums[row][0], sums[row][1], 0x88);
        const vfloat odd = _mm512_shuffle_ps(sums[row][0], sums[row][1], 0xdd);
        v_store_float32(job->sums + row * job->sums_stride, even + odd, BT_LANES);
    }
}

#define NARROW_SHAPES(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define DEFINE_NARROW(rows)                                                                                            \
    static void narrow_tile_##rows(const bt_microkernel_job *job) { narrow_tile(job, rows); }
#define LIST_NARROW(rows) narrow_tile_##rows,
NARROW_SHAPES(DEFINE_NARROW)
#else
#define NARROW_SHAPES(X) NULL
#endif

const bt_microkernel_set BT_JOIN(bt_tiles_, BT_TILES) = {
    .depth_per_step = DEPTH_PER_STEP, .step_bytes = STEP_BYTES, .tiles = {SHAPES(LIST)},
    .narrow = {NARROW_SHAPES(LIST_NARROW)}, WIDTHS(LIST_WIDENED)};
