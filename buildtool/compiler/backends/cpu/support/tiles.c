/* One set of tiles, chosen by -DBT_TILES=float32, bfloat16, float16 or pairs. */
#include "tiles.h"
#include "vector.h"

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

enum { STEP_BYTES_float32 = 64, STEP_BYTES_bfloat16 = 32, STEP_BYTES_float16 = 32, STEP_BYTES_pairs = 64 };
enum { STEP_BYTES = JOIN(STEP_BYTES_, BT_TILES), PER_PANEL = BT_PANEL / BT_LANES };
#define IS_PAIRS_pairs 1

#if JOIN(IS_PAIRS_, BT_TILES)
#define DEPTH_PER_STEP 2
#define load_right(from) v_load_float32((const float *)(from), BT_LANES)
#define multiply_add(a, b, sum) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define DEPTH_PER_STEP 1
#define load_right(from) JOIN(v_load_, BT_TILES)((const void *)(from), BT_LANES)
#define multiply_add v_fma
#endif

#define EACH(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < (count); name++)

BT_INLINE void tile(const bt_tile_job *job, const int rows, const int panels) {
    const int vectors = panels * PER_PANEL;
    const int64_t steps = job->steps, panel_bytes = job->panel_bytes, prefetch_bytes = job->prefetch_bytes;
    const char *right = job->right, *prefetch = job->prefetch;
    vfloat sums[BT_MOST_ROWS][BT_MOST_PANELS * PER_PANEL];

    if (job->adds) {
        EACH(row, rows) EACH(v, vectors) {
            sums[row][v] = v_load_float32(job->sums + row * job->sums_stride + v * BT_LANES, BT_LANES);
        }
    } else {
        EACH(row, rows) EACH(v, vectors) sums[row][v] = v_splat(0);
    }
    for (int64_t tap = 0; tap < job->taps; tap++) {
        /* Counting up to zero from the rows' ends needs no register for a limit. */
        const char *ends[BT_MOST_ROWS];
        EACH(row, rows) ends[row] = (const char *)job->rows[tap * job->tap_stride + row] + 4 * (job->first_step + steps);
        int64_t step = -4 * steps;
        do {
            vfloat columns[BT_MOST_PANELS * PER_PANEL];
            EACH(v, vectors) {
                columns[v] = load_right(right + v / PER_PANEL * panel_bytes + v % PER_PANEL * (STEP_BYTES / PER_PANEL));
            }
            __builtin_prefetch(prefetch, 0, 2);
            EACH(row, rows) {
                float element;
                memcpy(&element, ends[row] + step, sizeof element);
                EACH(v, vectors) sums[row][v] = multiply_add(v_splat(element), columns[v], sums[row][v]);
            }
            right += STEP_BYTES;
            prefetch += prefetch_bytes;
        } while (step += 4);
    }
    float *out = job->sums;
    const int64_t stride = job->sums_stride;
    EACH(row, rows) EACH(v, vectors) v_store_float32(out + row * stride + v * BT_LANES, sums[row][v], BT_LANES);
}

#if BT_LANES == 16
#define WIDE(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#define SHAPES(X) WIDE(X, 1) WIDE(X, 2) WIDE(X, 3) WIDE(X, 4) WIDE(X, 5) WIDE(X, 6) X(7, 1) X(7, 2) X(7, 3) X(8, 1) X(8, 2) X(8, 3)
#elif BT_LANES == 8
#define SHAPES(X) X(1, 1) X(2, 1) X(3, 1) X(4, 1) X(5, 1) X(6, 1)
#else
#define SHAPES(X) X(1, 1) X(2, 1)
#endif

#define DEFINE(rows, panels) static void tile_##rows##_by_##panels(const bt_tile_job *job) { tile(job, rows, panels); }
#define LIST(rows, panels) [rows - 1][panels - 1] = tile_##rows##_by_##panels,

SHAPES(DEFINE)
const bt_tile_set JOIN(bt_tiles_, BT_TILES) = {DEPTH_PER_STEP, STEP_BYTES, {SHAPES(LIST)}};
