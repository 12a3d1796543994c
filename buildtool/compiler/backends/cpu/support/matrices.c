/* Factorisations of one row-major matrix at a time, in double and unblocked. The methods are in Golub and Van Loan. */
#include <float.h>

#include "routines.h"
#include "scalar.h"

enum { LANES = BT_LANES / 2, TASK_WORK = 1 << 14, MOST_SWEEPS = 60 };
typedef double doubles __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
#define AT(pointer) (*(doubles *)(pointer))

typedef struct job job;
struct job {
    void (*run)(const job *, const double *a, const double *b, double *result);
    const double *a, *b;
    double *results;
    int64_t batch, rows, columns, result_size, options[2], step;
};

static void run_task(const void *untyped, int64_t task, void *scratch) {
    const job *j = untyped;
    for (int64_t at = task * j->step; at < bt_min((task + 1) * j->step, j->batch); at++)
        j->run(j, j->a + at * j->rows * j->columns, j->b ? j->b + at * j->rows * j->rows : NULL, j->results + at * j->result_size);
}

static void run(bt_frame *frame, job j) {
    j.step = bt_ceil_div(TASK_WORK, bt_max(j.result_size * j.rows, 1));
    bt_parallel(frame, run_task, &j, bt_ceil_div(j.batch, j.step));
}

BT_INLINE void add_scaled(double *y, const double *x, double factor, int64_t count) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) AT(y + at) += AT(x + at) * factor;
    for (; at < count; at++) y[at] += x[at] * factor;
}

BT_INLINE double dot(const double *x, const double *y, int64_t count) {
    doubles sums = {0};
    double sum = 0;
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) sums += AT(x + at) * AT(y + at);
    for (; at < count; at++) sum += x[at] * y[at];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

/* x becomes c x - s y, and y becomes s x + c y. */
BT_INLINE void rotate(double *x, double *y, double c, double s, int64_t count) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        const doubles old = AT(x + at);
        AT(x + at) = old * c - AT(y + at) * s, AT(y + at) = old * s + AT(y + at) * c;
    }
    for (; at < count; at++) {
        const double old = x[at];
        x[at] = old * c - y[at] * s, y[at] = old * s + y[at] * c;
    }
}

static void identity(double *a, int64_t count) {
    memset(a, 0, count * count * sizeof *a);
    for (int64_t at = 0; at < count; at++) a[at * (count + 1)] = 1;
}

static void eliminate(const job *j, const double *first, const double *unused, double *a) {
    const int64_t rows = j->rows, width = j->columns;
    memcpy(a, first, rows * width * sizeof *a);
    for (int64_t k = 0; k < bt_min(rows, j->options[0]); k++) {
        double *top = a + k * width;
        int64_t pivot = k;
        for (int64_t row = k + 1; row < rows; row++) pivot = fabs(a[row * width + k]) > fabs(a[pivot * width + k]) ? row : pivot;
        a[rows * width + k] = pivot;
        for (int64_t at = 0; pivot != k && at < width; at++) {
            const double old = top[at];
            top[at] = a[pivot * width + at], a[pivot * width + at] = old;
        }
        for (double *row = top + width; row < a + rows * width; row += width) {
            if (top[k] != 0) row[k] /= top[k];
            add_scaled(row + k + 1, top + k + 1, -row[k], width - k - 1);
        }
    }
}

static void substitute(const job *j, const double *sides, const double *triangle, double *x) {
    const int64_t rows = j->rows, width = j->columns, is_upper = j->options[0];
    memcpy(x, sides, rows * width * sizeof *x);
    for (int64_t turn = 0; turn < rows; turn++) {
        const int64_t k = is_upper ? rows - 1 - turn : turn;
        for (int64_t at = 0; !j->options[1] && at < width; at++) x[k * width + at] /= triangle[k * (rows + 1)];
        for (int64_t row = is_upper ? 0 : k + 1; row < (is_upper ? k : rows); row++)
            add_scaled(x + row * width, x + k * width, -triangle[row * rows + k], width);
    }
}

/* Householder reflections leave a tridiagonal matrix. `vectors` gathers them, and the two rows are spare until the end. */
static void tridiagonalise(double *a, double *vectors, double *diagonal, double *beside, int64_t n) {
    for (int64_t k = 0; k + 2 < n; k++) {
        const int64_t count = n - k - 1;
        double *v = a + k * n + k + 1, *rest = v + n, *w = diagonal + k + 1;
        const double tail = dot(v + 1, v + 1, count - 1), length = -copysign(sqrt(v[0] * v[0] + tail), v[0]);
        beside[k] = v[0];
        if (tail < DBL_MIN / DBL_EPSILON) continue;
        const double factor = 1 / (length * (length - v[0]));
        beside[k] = length, v[0] -= length;
        memset(w, 0, count * sizeof *w);
        for (int64_t row = 0; row < count; row++) add_scaled(w, rest + row * n, factor * v[row], count);
        add_scaled(w, v, -factor / 2 * dot(w, v, count), count);
        for (int64_t row = 0; row < count; row++) add_scaled(rest + row * n, w, -v[row], count), add_scaled(rest + row * n, v, -w[row], count);
        memset(diagonal, 0, n * sizeof *diagonal);
        for (int64_t row = 0; row < count; row++) add_scaled(diagonal, vectors + (k + 1 + row) * n, v[row], n);
        for (int64_t row = 0; row < count; row++) add_scaled(vectors + (k + 1 + row) * n, diagonal, -factor * v[row], n);
    }
    if (n > 1) beside[n - 2] = a[n * n - 2];
    for (int64_t k = 0; k < n; k++) diagonal[k] = a[k * (n + 1)];
}

/* The implicit symmetric QR algorithm, with Wilkinson's shift. */
static void diagonalise(const job *j, const double *first, const double *unused, double *vectors) {
    const int64_t n = j->rows;
    double *d = vectors + n * n, *e = d + n, *a = e + n;
    memcpy(a, first, n * n * sizeof *a);
    identity(vectors, n);
    tridiagonalise(a, vectors, d, e, n);
    for (int64_t last = n - 1, steps = 0; last > 0 && steps < MOST_SWEEPS * n;) {
        int64_t start = last;
        while (start && fabs(e[start - 1]) > DBL_EPSILON * (fabs(d[start - 1]) + fabs(d[start])) + 1e-150) start--;
        if (start == last) {
            last--;
            continue;
        }
        const double half = (d[last - 1] - d[last]) / 2, square = e[last - 1] * e[last - 1];
        double x = d[start] - d[last] + square / (half + copysign(sqrt(half * half + square), half)), bulge = e[start];
        for (int64_t k = start; k < last; k++) {
            const double length = sqrt(x * x + bulge * bulge), c = length ? x / length : 1, s = length ? -bulge / length : 0;
            const double gap = d[k] - d[k + 1], moved = s * (s * gap + 2 * c * e[k]);
            if (k > start) e[k - 1] = length;
            d[k] -= moved, d[k + 1] += moved;
            x = e[k] = c * s * gap + (c * c - s * s) * e[k];
            if (k + 1 < last) bulge = -s * e[k + 1], e[k + 1] *= c;
            rotate(vectors + k * n, vectors + (k + 1) * n, c, s, n);
        }
        steps++;
    }
}

/* One-sided Jacobi. The pairs of a round share no row, so the processor can overlap their square roots. */
static void orthogonalise(const job *j, const double *first, const double *unused, double *a) {
    const int64_t count = j->rows, length = j->columns;
    const double tolerance = ldexp(1, -2 * j->options[0]);
    double *rotations = a + count * length, *squares = rotations + count * count;
    memcpy(a, first, count * length * sizeof *a);
    identity(rotations, count);
    for (int64_t sweep = 0, turned = 1; turned && sweep < MOST_SWEEPS; sweep++) {
        for (int64_t row = turned = 0; row < count; row++) squares[row] = dot(a + row * length, a + row * length, length);
        for (int64_t sum = 1; sum < 2 * count - 2; sum++) {
            for (int64_t p = bt_max(sum - count + 1, 0), q = sum - p; p < q; p++, q--) {
                const double shared = dot(a + p * length, a + q * length, length), gap = squares[q] - squares[p];
                if (!(shared * shared > tolerance * fabs(squares[p] * squares[q]) + 1e-300)) continue;
                const double t = 2 * shared / (gap + copysign(sqrt(gap * gap + 4 * shared * shared), gap)), c = 1 / sqrt(1 + t * t);
                rotate(a + p * length, a + q * length, c, c * t, length);
                rotate(rotations + p * count, rotations + q * count, c, c * t, count);
                squares[p] -= t * shared, squares[q] += t * shared, turned = 1;
            }
        }
    }
}

void bt_matrices_eliminate(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t rows, int64_t width, int64_t columns) {
    run(frame, (job){eliminate, a, NULL, results, batch, rows, width, (rows + 1) * width, {columns}});
}

void bt_matrices_substitute(bt_frame *frame, const double *sides, const double *triangles, double *results, int64_t batch, int64_t rows,
                            int64_t width, int64_t is_upper, int64_t is_unit) {
    run(frame, (job){substitute, sides, triangles, results, batch, rows, width, rows * width, {is_upper, is_unit}});
}

void bt_matrices_diagonalise(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t count) {
    run(frame, (job){diagonalise, a, NULL, results, batch, count, count, (2 * count + 2) * count});
}

void bt_matrices_orthogonalise(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t count, int64_t length, int64_t bits) {
    run(frame, (job){orthogonalise, a, NULL, results, batch, count, length, count * (length + count + 1), {bits}});
}
