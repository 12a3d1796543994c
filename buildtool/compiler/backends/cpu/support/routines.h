/* Kernels that no formula can express. Their tensors are dense. */
#ifndef BT_ROUTINES_H
#define BT_ROUTINES_H

#include "program.h"

/* Gives each row's items of rank `first` to `first + count - 1`, in order. A row's items all differ.
 * Each of `tasks` tasks takes `2 * length` items of `workspace`. */
void bt_sort(bt_frame *frame, const int64_t *items, int64_t *sorted, int64_t *workspace, int64_t rows, int64_t length,
             int64_t first, int64_t count, int64_t tasks);

/* Inclusive scans along the middle dimension of [outer, length, inner]. Floats are accumulated in double, as in eager. */
#define BT_SCANS_OF(X, dtype, element, wide)                                                                           \
    X(add, dtype, element, wide) X(mul, dtype, element, wide) X(max, dtype, element, element) X(min, dtype, element, element)
#define BT_SCANS(X)                                                                                                    \
    BT_SCANS_OF(X, float32, float, double) BT_SCANS_OF(X, float64, double, double)                                     \
    BT_SCANS_OF(X, int32, int32_t, int32_t) BT_SCANS_OF(X, int64, int64_t, int64_t)                                    \
    X(logaddexp, float32, float, double) X(logaddexp, float64, double, double)
#define BT_DECLARE_SCAN(op, dtype, element, wide)                                                                      \
    void bt_scan_##op##_##dtype(bt_frame *frame, const element *x, element *y, int64_t outer, int64_t length, int64_t inner);
BT_SCANS(BT_DECLARE_SCAN)

/* The positions of the marks, which are 0 or 1. Their number goes to `positions[length]`. */
void bt_scan_marks(bt_frame *frame, const int32_t *marks, int32_t *positions, int64_t length);

/* Transforms each row, whose length has no prime factor over 13. `turns` is [length, 2]: the roots of unity, in the
 * direction wanted. `spectra` is [blocks of rows, length, 2, BT_FOURIER_ROWS]. */
enum { BT_FOURIER_ROWS = 16, BT_LONGEST_FOURIER = 4096 };
void bt_fourier_real(bt_frame *frame, const float *turns, const float *real, float *spectra, int64_t rows, int64_t length);
void bt_fourier_complex(bt_frame *frame, const float *turns, const float *real, const float *imaginary, float *spectra, int64_t rows,
                        int64_t length);

/* LU with partial pivoting of the first `columns`. A result has one more row, with the pivots. */
void bt_matrices_eliminate(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t rows, int64_t width, int64_t columns);
void bt_matrices_substitute(bt_frame *frame, const double *sides, const double *triangles, double *results, int64_t batch, int64_t rows,
                            int64_t width, int64_t is_upper, int64_t is_unit);
/* For symmetric matrices. A result's rows are the eigenvectors, then the eigenvalues, and `count + 1` of workspace. */
void bt_matrices_diagonalise(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t count);
/* Rotates pairs of rows until they are orthogonal to so many bits. A result is those rows, the rotation, and a spare row. */
void bt_matrices_orthogonalise(bt_frame *frame, const double *a, double *results, int64_t batch, int64_t count, int64_t length, int64_t bits);

#endif
