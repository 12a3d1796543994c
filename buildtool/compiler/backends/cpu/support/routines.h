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

#endif
