/* Runs and times single kernels for the builder. No package contains this. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pool.h"

#define EXPORTED __attribute__((visibility("default")))

typedef void (*kernel_function)(bt_frame *frame, const void *arguments, const int32_t *configuration);

extern void *const bt_bench_kernels[];

EXPORTED bt_pool *bt_bench_start(int threads) {
#ifdef __AMX_TILE__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return NULL;
#endif
    return bt_pool_create(threads, BT_THREAD_SCRATCH);
}

EXPORTED void bt_bench_stop(bt_pool *pool) { bt_pool_destroy(pool); }

/* Launches a kernel once for each set of arguments, and returns the seconds that took. */
EXPORTED double bt_bench_run(bt_pool *pool, int kernel, void *const *arguments, int count, const int32_t *configuration) {
    bt_frame frame = bt_pool_frame(pool);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int launch = 0; launch < count; launch++) {
        ((kernel_function)bt_bench_kernels[kernel])(&frame, arguments[launch], configuration);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
}
