/* Scans, in one sequential pass over each line. */
#include "routines.h"
#include "scalar.h"

enum { TASK_ELEMENTS = 1 << 14, WIDTH = 256 /* neighbouring lines that advance together */, ABREAST = 4 };

typedef struct {
    const void *x;
    void *y;
    int64_t outer, length, inner, step;
} scan_job;

BT_INLINE double log_add(double a, double b) {
    const double larger = a > b ? a : b;
    return isinf(larger) && a == a ? larger : larger + log(1 + exp(-fabs(a - b)));
}

#define COMBINE_add(a, b) a + b
#define COMBINE_mul(a, b) a * b
#define COMBINE_max(a, b) (b > a || b != b ? b : a)
#define COMBINE_min(a, b) (b < a || b != b ? b : a)
#define COMBINE_logaddexp(a, b) log_add(a, b)

/* Rows advance a few abreast, since each step of one must wait for the step before. */
#define DEFINE_SCAN(op, dtype, element, wide)                                                                          \
    BT_INLINE void lines_##op##_##dtype(const element *restrict x, element *restrict y, int64_t length, int64_t step, \
                                        int64_t count, int64_t apart) {                                               \
        wide totals[WIDTH];                                                                                            \
        _Pragma("GCC unroll 4") for (int64_t line = 0; line < count; line++) totals[line] = y[line * apart] = x[line * apart]; \
        for (int64_t at = step; at < length * step; at += step) {                                                      \
            _Pragma("GCC unroll 4") for (int64_t line = 0; line < count; line++) {                                     \
                const wide before = totals[line], next = x[at + line * apart];                                         \
                y[at + line * apart] = totals[line] = COMBINE_##op(before, next);                                      \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    static void task_##op##_##dtype(const void *untyped, int64_t task, void *scratch) {                                \
        const scan_job job = *(const scan_job *)untyped;                                                               \
        const int64_t bands = bt_ceil_div(job.inner, WIDTH), end = bt_min((task + 1) * job.step, job.outer * bands);   \
        for (int64_t part = task * job.step; part < end; part++) {                                                     \
            const int64_t first = job.inner == 1 ? 0 : part % bands * WIDTH;                                           \
            const int64_t start = (job.inner == 1 ? part : part / bands) * job.length * job.inner + first;             \
            const element *x = (const element *)job.x + start;                                                         \
            element *y = (element *)job.y + start;                                                                     \
            if (job.inner > 1) lines_##op##_##dtype(x, y, job.length, job.inner, bt_min(job.inner - first, WIDTH), 1); \
            else if (part + ABREAST > end) lines_##op##_##dtype(x, y, job.length, 1, 1, 0);                            \
            else lines_##op##_##dtype(x, y, job.length, 1, ABREAST, job.length), part += ABREAST - 1;                  \
        }                                                                                                              \
    }                                                                                                                  \
    void bt_scan_##op##_##dtype(bt_frame *frame, const element *x, element *y, int64_t outer, int64_t length, int64_t inner) { \
        scan(frame, task_##op##_##dtype, (scan_job){x, y, outer, length, inner});                                      \
    }

static void scan(bt_frame *frame, bt_task run, scan_job job) {
    if (!job.outer || !job.length || !job.inner) return;
    const int64_t parts = job.outer * bt_ceil_div(job.inner, WIDTH);
    job.step = bt_ceil_div(TASK_ELEMENTS, job.length * bt_min(job.inner, WIDTH));
    if (job.inner == 1 && parts >= ABREAST * bt_thread_count(frame)) job.step = bt_round_up(job.step, ABREAST);
    bt_parallel(frame, run, &job, bt_ceil_div(parts, job.step));
}

BT_SCANS(DEFINE_SCAN)

void bt_scan_marks(bt_frame *frame, const int32_t *marks, int32_t *positions, int64_t length) {
    int32_t count = 0;
#pragma GCC unroll 4
    for (int32_t at = 0; at < length; count += marks[at++]) positions[count] = at; /* with no branch to mispredict */
    positions[length] = count;
}
