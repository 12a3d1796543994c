/* FFTs by Cooley and Tukey's decimation in time, with a row in each lane. */
#include "routines.h"
#include "vector_access.h"

enum { MOST_RADIX = 13, MOST_STAGES = 12, POINT = 2 * BT_FOURIER_ROWS /* floats */ };

typedef struct {
    vfloat real, imaginary;
} vcomplex;

typedef struct {
    const float *parts[2], *turns;
    float *spectra;
    int64_t rows, length;
    int radices[MOST_STAGES + 1];
    int16_t places[BT_LONGEST_FOURIER]; /* of each input, so that the stages can work in place */
} fourier_job;

BT_INLINE vcomplex load(const float *at) { return (vcomplex){v_load_float32(at, BT_LANES), v_load_float32(at + BT_FOURIER_ROWS, BT_LANES)}; }
BT_INLINE void store(float *at, vcomplex x) { v_store_float32(at, x.real, BT_LANES), v_store_float32(at + BT_FOURIER_ROWS, x.imaginary, BT_LANES); }
BT_INLINE vcomplex add(vcomplex a, vcomplex b) { return (vcomplex){a.real + b.real, a.imaginary + b.imaginary}; }
BT_INLINE vcomplex subtract(vcomplex a, vcomplex b) { return (vcomplex){a.real - b.real, a.imaginary - b.imaginary}; }
BT_INLINE vcomplex times_i(vcomplex a) { return (vcomplex){-a.imaginary, a.real}; }

BT_INLINE vcomplex add_scaled(vcomplex sum, vcomplex x, float factor) {
    return (vcomplex){v_fma(x.real, v_splat(factor), sum.real), v_fma(x.imaginary, v_splat(factor), sum.imaginary)};
}

BT_INLINE vcomplex turned(vcomplex x, const float *turn) {
    return add_scaled((vcomplex){x.real * turn[0], x.imaginary * turn[0]}, times_i(x), turn[1]);
}

/* Joins `radix` transforms of `count` points each, which lie one after another. */
BT_INLINE void butterflies(const fourier_job *job, float *points, int64_t count, int radix) {
    const int64_t apart = count * POINT, step = 2 * (job->length / radix / count), root = 2 * (job->length / radix);
    const float *turns = job->turns;
    for (int64_t at = 0; at < count; at++, points += POINT) {
        vcomplex x[MOST_RADIX], sums[MOST_RADIX], differences[MOST_RADIX];
#pragma GCC unroll 5
        for (int each = 0; each < radix; each++) {
            x[each] = load(points + each * apart);
            if (each && at) x[each] = turned(x[each], turns + each * at * step);
        }
        if (radix == 2) {
            store(points, add(x[0], x[1])), store(points + apart, subtract(x[0], x[1]));
        } else if (radix == 4) {
            const vcomplex even = add(x[0], x[2]), odd = add(x[1], x[3]);
            const vcomplex near = subtract(x[0], x[2]), far = times_i(subtract(x[1], x[3]));
            store(points, add(even, odd)), store(points + apart, add_scaled(near, far, turns[root + 1]));
            store(points + 2 * apart, subtract(even, odd)), store(points + 3 * apart, add_scaled(near, far, -turns[root + 1]));
        } else { /* an odd radix: opposite terms share their cosines */
            vcomplex total = x[0];
#pragma GCC unroll 2
            for (int each = 1; each <= radix / 2; each++) {
                total = add(total, sums[each] = add(x[each], x[radix - each]));
                differences[each] = times_i(subtract(x[each], x[radix - each]));
            }
            store(points, total);
#pragma GCC unroll 2
            for (int term = 1; term <= radix / 2; term++) {
                vcomplex cosines = x[0], sines = {0};
#pragma GCC unroll 2
                for (int each = 1; each <= radix / 2; each++) {
                    const float *turn = turns + term * each % radix * root;
                    cosines = add_scaled(cosines, sums[each], turn[0]), sines = add_scaled(sines, differences[each], turn[1]);
                }
                store(points + term * apart, add(cosines, sines)), store(points + (radix - term) * apart, subtract(cosines, sines));
            }
        }
    }
}

/* Depth first, so that the short transforms stay in the L1 cache. */
static void transform(const fourier_job *job, float *points, int64_t length, const int *radices) {
    const int64_t count = length / *radices;
    for (int each = 0; count > 1 && each < *radices; each++) transform(job, points + each * count * POINT, count, radices + 1);
    switch (*radices) {
    case 2: return butterflies(job, points, count, 2);
    case 3: return butterflies(job, points, count, 3);
    case 4: return butterflies(job, points, count, 4);
    case 5: return butterflies(job, points, count, 5);
    default: return butterflies(job, points, count, *radices);
    }
}

static void transform_block(const void *untyped, int64_t block, void *scratch) {
    const fourier_job *job = untyped;
    const int64_t first = block * BT_FOURIER_ROWS, length = job->length;
    for (int64_t row = first; row < bt_min(first + BT_FOURIER_ROWS, job->rows); row += BT_LANES) {
        float *points = job->spectra + block * length * POINT + row - first;
        for (int64_t start = 0; start < length; start += BT_LANES) {
            const int columns = bt_min(length - start, BT_LANES), rows = bt_min(job->rows - row, BT_LANES);
            vfloat squares[2][BT_LANES];
            for (int part = 0; part < 2 && job->parts[part]; part++)
                v_load_transposed_float32(squares[part], job->parts[part] + row * length + start, length, rows, columns);
            for (int at = 0; at < columns; at++)
                store(points + job->places[start + at] * POINT, (vcomplex){squares[0][at], job->parts[1] ? squares[1][at] : v_splat(0)});
        }
        transform(job, points, length, job->radices);
    }
}

/* Digit reversal. */
static void place(int16_t *places, int64_t step, int64_t first, int64_t length, const int *radices) {
    if (length == 1) *places = first;
    for (int each = 0; length > 1 && each < *radices; each++)
        place(places + each * step, step * *radices, first + each * (length / *radices), length / *radices, radices + 1);
}

void bt_fourier_complex(bt_frame *frame, const float *turns, const float *real, const float *imaginary, float *spectra, int64_t rows,
                        int64_t length) {
    fourier_job job = {{real, imaginary}, turns, spectra, rows, length};
    int stages = 0;
    for (int64_t left = length, factor = 2; left > 1; left /= job.radices[stages++]) {
        while (left % factor) factor++;
        job.radices[stages] = left % 4 ? factor : 4;
    }
    place(job.places, 1, 0, length, job.radices);
    bt_parallel(frame, transform_block, &job, bt_ceil_div(rows, BT_FOURIER_ROWS));
}

void bt_fourier_real(bt_frame *frame, const float *turns, const float *real, float *spectra, int64_t rows, int64_t length) {
    bt_fourier_complex(frame, turns, real, NULL, spectra, rows, length);
}
