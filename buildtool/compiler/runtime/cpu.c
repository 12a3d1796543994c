/* The device layer of a CPU package: kernels read the mapped archive, and a run is over when it returns. */
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "runtime.h"

const int32_t bt_device_type = BUILDTOOL_CPU;

buildtool_status bt_device_open(buildtool_model *model, buildtool_error *error) {
    if (!model->options.device) return BUILDTOOL_OK;
    return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "device is %d, but this package was built for %s, a CPU",
                   model->options.device, bt_the_program.target);
}

void bt_device_close(buildtool_model *model) { (void)model; }

buildtool_status bt_device_allocate(buildtool_model *model, size_t bytes, void **data, buildtool_error *error) {
    (void)model;
    bt_block block = {NULL, 0};
    BT_TRY(bt_reserve_host(&block, bytes, "a buffer", error));
    *data = block.data;
    return BUILDTOOL_OK;
}

void bt_device_free(buildtool_model *model, void *data) {
    (void)model;
    free(data);
}

buildtool_status bt_device_allocate_mapped(buildtool_model *model, size_t bytes, void **data, buildtool_error *error) {
    return bt_device_allocate(model, bytes, data, error);
}

void bt_device_free_mapped(buildtool_model *model, void *data) { bt_device_free(model, data); }

buildtool_status bt_device_place_weights(buildtool_model *model, const char *mapping, const char **base,
                                         buildtool_error *error) {
    (void)model, (void)error;
    *base = mapping;
    return BUILDTOOL_OK;
}

void bt_device_drop_weights(buildtool_model *model, const char *base) {
    (void)model;
    bt_unmap_weights(base);
}

static int thread_count(const buildtool_context *context) {
    if (context->options.threads) return context->options.threads;
    if (context->model->options.threads) return context->model->options.threads;
    int usable = bt_usable_cores(), wanted = bt_the_program.default_threads;
    return wanted && wanted < usable ? wanted : usable;
}

buildtool_status bt_device_attach(buildtool_context *context, buildtool_error *error) {
    const bt_program *program = &bt_the_program;
    BT_TRY(bt_reserve_host(&context->state, program->state_bytes, "the state", error));
    context->frame.state = context->state.data;
    context->frame.flags = calloc((size_t)program->check_count + 1, sizeof *context->frame.flags);
    if (!context->frame.flags) return bt_no_memory(error, "the context");
    int threads = thread_count(context);
    context->frame.backend = bt_pool_create(threads, program->thread_scratch_bytes);
    if (!context->frame.backend)
        return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY, "out of memory or threads for a pool of %d", threads);
    return BUILDTOOL_OK;
}

void bt_device_detach(buildtool_context *context) {
    bt_pool_destroy(context->frame.backend);
    free(context->frame.flags);
    bt_release_host(&context->arena);
    bt_release_host(&context->state);
    bt_release_host(&context->staging);
}

buildtool_status bt_device_load_state(buildtool_context *context, buildtool_error *error) {
    (void)error;
    const bt_program *program = &bt_the_program;
    memset(context->state.data, 0, program->state_bytes);
    bt_weights *weights = bt_acquire_weights(context->model);
    for (int32_t i = 0; i < program->state_tensor_count; i++) {
        const bt_state_tensor *tensor = &program->state_tensors[i];
        memcpy(context->state.data + tensor->state_offset, weights->base + tensor->archive_offset, tensor->bytes);
    }
    bt_release_weights(context->model, weights);
    if (program->seed_end) memcpy(context->state.data + program->seed_end - 8, &context->options.seed, 8);
    return BUILDTOOL_OK;
}

buildtool_status bt_device_copy(buildtool_context *context, void *to, const void *from, size_t bytes,
                                buildtool_error *error) {
    (void)context, (void)error;
    memcpy(to, from, bytes);
    return BUILDTOOL_OK;
}

void bt_launch_finished(bt_frame *frame, int32_t launch) {
    if (!frame->profiling) return;
    buildtool_context *context = (buildtool_context *)frame;
    double now = bt_seconds_now();
    context->launch_seconds[launch] += now - context->last_launch_time;
    context->last_launch_time = now;
}

int bt_read(bt_frame *frame, void *destination, const void *source, size_t bytes) {
    (void)frame;
    memcpy(destination, source, bytes);
    return 0;
}

static buildtool_status run_kernels(buildtool_context *context, double *launch_seconds, buildtool_error *error) {
    bt_frame *frame = &context->frame;
    bt_weights *weights = bt_acquire_weights(context->model);
    frame->weights = weights->base;
    frame->arena = context->arena.data;
    frame->profiling = launch_seconds != NULL;
    context->launch_seconds = launch_seconds;
    if (launch_seconds) context->last_launch_time = bt_seconds_now();
    int result = context->entry->run(frame);
    bt_release_weights(context->model, weights);

    /* A kernel's failure comes first, since it may be why a later check on the host failed. */
    BT_TRY(bt_collect_flags(frame, error));
    return result > 0 ? bt_report_check(result - 1, error) : -result;
}

buildtool_status bt_device_execute(buildtool_context *context, const buildtool_call *call, buildtool_error *error) {
    const bt_entry *entry = context->entry;
    const bt_operand *operands = context->operands;
    BT_TRY(bt_reserve_host(&context->arena, (size_t)entry->arena_bytes(context->frame.sizes), "the workspace", error));
    BT_TRY(bt_reserve_host(&context->staging, context->staged_bytes, "copies of the inputs", error));
    bt_point_at_operands(context);
    for (int32_t i = 0; i < entry->input_count; i++)
        if (operands[i].staged) bt_pack(&operands[i], context->pointers[i]);

    BT_TRY(run_kernels(context, call->launch_seconds, error));

    bt_settle_outputs(context);
    for (int32_t i = 0; i < entry->input_count + entry->output_count; i++)
        if (operands[i].staged && (i >= entry->input_count || entry->inputs[i].written))
            bt_unpack(&operands[i], context->pointers[i]);
    return BUILDTOOL_OK;
}

buildtool_status bt_device_finish(buildtool_context *context, buildtool_error *error) {
    (void)context, (void)error;
    return BUILDTOOL_OK;
}
