/* Many threads on one model while its weights change, and many lives of a model. */
#include "checks.h"

#include <pthread.h>
#include <sched.h>

#define THREADS 8

static buildtool_model *model;
static buildtool_context *contested;
static long calls_each;
static _Atomic int callers_left;

static void *call_repeatedly(void *seed) {
    uint64_t random = (uintptr_t)seed;
    forward_call f;
    buildtool_context *context;
    EXPECT(!toy_context_create(model, NULL, &context, NULL));
    for (long i = 0; i < calls_each; i++) {
        prepare_forward(&f, 1 + (int64_t)(next_random(&random) % MAX_BATCH));
        f.output.byte_offset = next_random(&random) % 3 * 8;
        buildtool_status status = i % 16 ? BUILDTOOL_BUSY : toy_run(contested, &f.call, NULL);
        if (status == BUILDTOOL_BUSY) status = toy_run(context, &f.call, NULL);
        EXPECT(!status && scale_seen(&f));
    }
    EXPECT(!toy_context_destroy(context, NULL));
    callers_left--;
    return NULL;
}

void check_threads(long calls) {
    buildtool_model_options options = {.size = sizeof options, .threads = 2};
    EXPECT(!toy_model_open(weights, &options, &model, NULL) && !toy_context_create(model, NULL, &contested, NULL));
    calls_each = calls / THREADS;
    callers_left = THREADS;
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, call_repeatedly, (void *)i));
    long updates = 0, most_live = 0;
    for (; callers_left; sched_yield()) {
        EXPECT(!toy_model_update_weights(model, updates++ % 2 ? weights : other_weights, NULL));
        if (live_allocations > most_live) most_live = live_allocations;
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    EXPECT(!toy_context_destroy(contested, NULL) && !toy_model_close(model, NULL));
    /* Whatever the number of calls: a context has about a dozen, and four for each of its 64 graphs. */
    EXPECT(most_live < (THREADS + 1) * (DEVICE == BUILDTOOL_CUDA ? 280 : 20));
    printf("%ld calls, %ld weight updates, at most %ld live allocations\n", calls_each * THREADS, updates, most_live);
}

void check_cycles(long cycles) {
    static forward_call f;
    for (long i = 0; i < cycles; i++) {
        buildtool_context *context;
        EXPECT(!toy_model_open(weights, NULL, &model, NULL) && !toy_context_create(model, NULL, &context, NULL));
        prepare_forward(&f, 1 + i % MAX_BATCH);
        f.call.flags = 0;
        EXPECT(!toy_run(context, &f.call, NULL) && !toy_model_close(model, NULL) &&
               !toy_context_destroy(context, NULL));
        EXPECT(scale_seen(&f) == 2 && live_allocations == 0);
    }
    printf("%ld cycles\n", cycles);
}
