/* Fails each allocation of a model's life in turn, and then each call to the driver. */
#include "checks.h"

static int failures;

/* A step that fails must say why, and work when it is tried again. */
#define STEP(call)                                                                    \
    do {                                                                              \
        buildtool_error error = {""};                                                 \
        buildtool_status status = (call);                                             \
        if (!status) break;                                                           \
        failures++;                                                                   \
        EXPECT(status == BUILDTOOL_OUT_OF_MEMORY && strstr(error.message, "memory")); \
        EXPECT(!(call));                                                              \
    } while (0)

static void live_a_life(void) {
    static forward_call small, large;
    buildtool_model *model;
    buildtool_context *context;
    double seconds[3];
    void *buffer;
    STEP(toy_model_open(weights, &(buildtool_model_options){.size = sizeof(buildtool_model_options), .threads = 3},
                        &model, &error));
    STEP(toy_context_create(model, NULL, &context, &error));
    prepare_forward(&small, 2), prepare_forward(&large, 100);
    STEP(toy_run(context, &small.call, &error));
    EXPECT(scale_seen(&small) == 2);
    small.output.byte_offset = 16;
    STEP(toy_run(context, &small.call, &error));
    EXPECT(scale_seen(&small) == 2);

    STEP(toy_model_update_weights(model, other_weights, &error));
    static int64_t spaced[200];
    for (int i = 0; i < 100; i++) spaced[2 * i] = large.ids[i];
    large.inputs[1] =
        (buildtool_tensor){spaced, {BUILDTOOL_CPU, 0}, 1, {BUILDTOOL_INT, 64, 1}, large.shape, (int64_t[]){2}, 0};
    STEP(toy_run(context, &large.call, &error));
    EXPECT(scale_seen(&large) == 5);
    large.call.launch_seconds = seconds;
    STEP(toy_run(context, &large.call, &error));
    STEP(toy_context_reset(context, &error));
    STEP(toy_buffer_allocate(model, 64, &buffer, &error));
    EXPECT(!toy_buffer_free(model, buffer, NULL) && !toy_context_destroy(context, NULL) &&
           !toy_model_close(model, NULL));
    EXPECT(live_allocations == 0);
}

void check_allocation_failures(long unused) {
    (void)unused;
    for (long nth = 1; !allocations_until_failure; nth++) {
        allocations_until_failure = nth;
        failures = 0;
        live_a_life();
        EXPECT(allocations_until_failure ? nth > 15 : failures == 1);
    }
    allocations_until_failure = 0;
#ifdef TOY_GPU
    failures = 0;
    for (long nth = 1; !driver->fail_after; nth++) {
        driver->fail_after = nth;
        live_a_life();
        EXPECT(driver->live_objects == 0);
    }
    EXPECT(failures > 100);
#endif
}
