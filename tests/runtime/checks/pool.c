/* The thread pool alone. */
#include "checks.h"

#ifndef TOY_GPU
#include <fenv.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pool.h"

#define THREADS 5
#define MOST_TASKS 300

/* Plain memory, so that ThreadSanitizer checks the ordering that the pool promises. */
static int runs[MOST_TASKS];

static void count_run(const void *arguments, int64_t task, void *scratch) {
    EXPECT((uintptr_t)scratch % BT_BLOCK_ALIGNMENT == 0);
    memset(scratch, (int)task, 1000);
    if (task % 7 == 3) sched_yield();
    runs[task] += *(const int *)arguments;
    EXPECT(((unsigned char *)scratch)[999] == (unsigned char)task);
}

static void check_each_task_runs_once(bt_frame *frame, long jobs) {
    uint64_t random = 1;
    for (int job = 1; job <= jobs; job++) {
        int count = (int)(next_random(&random) % (job % 8 ? 12 : MOST_TASKS));
        memset(runs, 0, sizeof runs);
        bt_parallel(frame, count_run, &job, count);
        for (int task = 0; task < MOST_TASKS; task++) EXPECT(runs[task] == (task < count ? job : 0));
    }
}

static _Atomic int arrived;

/* Ends only if every thread takes a task. */
static void meet(const void *expected, int64_t task, void *scratch) {
    (void)task, (void)scratch;
    for (arrived++; arrived < THREADS;) sched_yield();
    volatile float one = 1, three = 3;
    EXPECT(one / three == *(const float *)expected);
}

static void check_all_threads_round_as_the_caller_does(bt_frame *frame, int rounding) {
    usleep(20000); /* long enough for the workers to fall asleep */
    fesetround(rounding);
    volatile float one = 1, three = 3, third = one / three;
    arrived = 0;
    bt_parallel(frame, meet, (const void *)&third, THREADS);
    fesetround(FE_TONEAREST);
}

void check_pool(long jobs) {
    bt_pool *pool = bt_pool_create(THREADS, 1000);
    bt_frame frame = bt_pool_frame(pool);
    EXPECT(bt_thread_count(&frame) == THREADS);
    check_each_task_runs_once(&frame, jobs);
    check_all_threads_round_as_the_caller_does(&frame, FE_DOWNWARD);
    check_all_threads_round_as_the_caller_does(&frame, FE_TONEAREST);
    bt_pool_destroy(pool);
    printf("%ld jobs\n", jobs);
}

void check_fork(long unused) {
    (void)unused;
    bt_pool *used = bt_pool_create(THREADS, 1000), *unused_by_child = bt_pool_create(THREADS, 0);
    bt_frame frame = bt_pool_frame(used);
    check_each_task_runs_once(&frame, 10);
    usleep(20000);
    pid_t child = fork();
    check_all_threads_round_as_the_caller_does(&frame, FE_TONEAREST);
    check_each_task_runs_once(&frame, 50);
    bt_pool_destroy(used);
    bt_pool_destroy(unused_by_child);
    if (!child) _exit(0);
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}
#endif
