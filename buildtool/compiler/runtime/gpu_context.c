/* A GPU package's context: its stream, its memory, and the steps of a call. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

/* Memory or weights that a caller's graph may still use. */
struct bt_retired {
    struct bt_retired *next;
    char *data;
    bt_weights *weights;
};

static buildtool_status retire(bt_queue *queue, char *data, bt_weights *weights, buildtool_error *error) {
    struct bt_retired *retired = malloc(sizeof *retired);
    if (!retired) return bt_no_memory(error, "the context");
    *retired = (struct bt_retired){queue->retired, data, weights};
    queue->retired = retired;
    return BUILDTOOL_OK;
}

/* Waits for the work that has been queued. */
static buildtool_status drain(bt_queue *queue, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    bt_cu_stream stream = queue->busy_stream;
    queue->busy_stream = NULL;
    if (stream) BT_CU("finish the run on the GPU", synchronise(stream));
    return BUILDTOOL_OK;
}

static buildtool_status reserve(bt_queue *queue, bt_block *block, size_t bytes, const char *purpose,
                                buildtool_error *error) {
    if (block->data && bytes <= block->bytes) return BUILDTOOL_OK;
    if (block->data && queue->captured) {
        BT_TRY(retire(queue, block->data, NULL, error));
    } else if (block->data) {
        BT_TRY(drain(queue, error));
        bt_free_on_gpu(queue->gpu, block->data);
    }
    /* Reallocating invalidates the CUDA graphs, so grow geometrically. */
    size_t exact = bt_round_up(bytes ? bytes : 1, BT_BLOCK_ALIGNMENT), roomy = block->bytes + block->bytes / 4;
    *block = (bt_block){NULL, 0};
    if (roomy > exact && !bt_allocate_on_gpu(queue->gpu, roomy, purpose, &block->data, NULL)) {
        block->bytes = roomy;
        return BUILDTOOL_OK;
    }
    BT_TRY(bt_allocate_on_gpu(queue->gpu, exact, purpose, &block->data, error));
    block->bytes = exact;
    return BUILDTOOL_OK;
}

/* Moves on to the model's current weights. */
static buildtool_status hold_weights(bt_queue *queue, buildtool_error *error) {
    buildtool_model *model = queue->context->model;
    bt_weights *current = bt_acquire_weights(model), *old = queue->weights;
    if (old && old != current) {
        buildtool_status status = queue->captured ? retire(queue, NULL, old, error) : drain(queue, error);
        if (status) {
            bt_release_weights(model, current);
            return status;
        }
        if (queue->captured) old = NULL;
    }
    queue->weights = current;
    queue->context->frame.weights = current->base;
    bt_release_weights(model, old);
    return BUILDTOOL_OK;
}

/* Waits, and releases the weights, so that an idle context does not keep old ones in memory after an update. */
static buildtool_status settle(bt_queue *queue, buildtool_error *error) {
    buildtool_status status = drain(queue, error);
    if (!queue->captured) {
        bt_release_weights(queue->context->model, queue->weights);
        queue->weights = NULL;
    }
    return status;
}

static buildtool_status finish(bt_queue *queue, buildtool_error *error) {
    BT_TRY(settle(queue, error));
    return bt_collect_flags(&queue->context->frame, error);
}

static buildtool_status attach(bt_queue *queue, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_context *context = queue->context;
    bt_cu_stream stream;
    BT_CU("create a stream", create_stream(&stream, BT_CU_STREAM_DEFAULT));
    queue->own_stream = stream;
    bt_cu_event event;
    BT_CU("create an event", create_event(&event, BT_CU_EVENT_DISABLE_TIMING));
    queue->handover = event;

    size_t flag_bytes = ((size_t)bt_the_program.check_count + 1) * sizeof *context->frame.flags;
    void *flags;
    BT_TRY(bt_allocate_mapped(gpu, flag_bytes, &flags, error));
    context->frame.flags = memset(flags, 0, flag_bytes);

    /* The kernels' scratch lasts as long as the state does, so one block holds both. */
    size_t scratch_bytes = bt_the_program.gpu_scratch_bytes, lasting_bytes = scratch_bytes + bt_the_program.state_bytes;
    if (!lasting_bytes) return BUILDTOOL_OK;
    BT_TRY(reserve(queue, &context->state, lasting_bytes, "the state", error));
    context->frame.gpu_scratch = context->state.data;
    context->frame.state = (char *)context->state.data + scratch_bytes;
    if (!scratch_bytes) return BUILDTOOL_OK;
    BT_CU("clear the scratch memory", fill(bt_address(context->state.data), 0, scratch_bytes, stream));
    BT_CU("clear the scratch memory", synchronise(stream));
    return BUILDTOOL_OK;
}

buildtool_status bt_device_attach(buildtool_context *context, buildtool_error *error) {
    bt_queue *queue = context->frame.backend = calloc(1, sizeof *queue);
    if (!queue) return bt_no_memory(error, "the context");
    queue->gpu = context->model->gpu;
    queue->context = context;
    context->frame.multiprocessors = queue->gpu->multiprocessors;
    bt_caller caller;
    BT_TRY(bt_enter_gpu(queue->gpu, &caller, error));
    return bt_leave_gpu(queue->gpu, &caller, attach(queue, error));
}

void bt_device_detach(buildtool_context *context) {
    bt_queue *queue = context->frame.backend;
    if (!queue) return;
    const bt_gpu *gpu = queue->gpu;
    /* If the driver has failed these calls do too, but the host's memory must still be freed. */
    bt_caller caller;
    bt_enter_gpu(gpu, &caller, NULL);
    drain(queue, NULL);
    bt_drop_graphs(queue);
    for (struct bt_retired *retired; (retired = queue->retired); free(retired)) {
        queue->retired = retired->next;
        bt_free_on_gpu(gpu, retired->data);
        bt_release_weights(context->model, retired->weights);
    }
    bt_release_weights(context->model, queue->weights);
    bt_free_on_gpu(gpu, context->arena.data);
    bt_free_on_gpu(gpu, context->state.data);
    bt_free_on_gpu(gpu, context->staging.data);
    if (context->frame.flags) gpu->cu.free_pinned(context->frame.flags);
    if (queue->handover) gpu->cu.destroy_event(queue->handover);
    if (queue->own_stream) gpu->cu.destroy_stream(queue->own_stream);
    bt_leave_gpu(gpu, &caller, BUILDTOOL_OK);
    free(queue->host_staging.data);
    free(queue);
}

static buildtool_status load_state(bt_queue *queue, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    const bt_program *program = &bt_the_program;
    const bt_frame *frame = &queue->context->frame;
    BT_TRY(drain(queue, error));
    BT_TRY(hold_weights(queue, error));
    bt_cu_stream stream = queue->busy_stream = queue->own_stream;
    BT_CU("reset the state", fill(bt_address(frame->state), 0, program->state_bytes, stream));
    for (int32_t i = 0; i < program->state_tensor_count; i++) {
        const bt_state_tensor *tensor = &program->state_tensors[i];
        if (tensor->bytes)
            BT_CU("reset the state", copy(bt_address(frame->state) + tensor->state_offset,
                                          bt_address(frame->weights) + tensor->archive_offset, tensor->bytes, stream));
    }
    if (program->seed_end)
        BT_CU("reset the state", upload(bt_address(frame->state) + program->seed_end - 8, &queue->context->options.seed, 8, stream));
    return settle(queue, error);
}

buildtool_status bt_device_load_state(buildtool_context *context, buildtool_error *error) {
    if (!bt_the_program.state_bytes) return BUILDTOOL_OK;
    bt_queue *queue = context->frame.backend;
    bt_caller caller;
    BT_TRY(bt_enter_gpu(queue->gpu, &caller, error));
    return bt_leave_gpu(queue->gpu, &caller, load_state(queue, error));
}

static buildtool_status copy_now(bt_queue *queue, void *to, const void *from, size_t bytes, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    BT_TRY(drain(queue, error));
    BT_CU("copy on the GPU", copy(bt_address(to), bt_address(from), bytes, queue->busy_stream = queue->own_stream));
    return drain(queue, error);
}

buildtool_status bt_device_copy(buildtool_context *context, void *to, const void *from, size_t bytes,
                                buildtool_error *error) {
    bt_queue *queue = context->frame.backend;
    bt_caller caller;
    BT_TRY(bt_enter_gpu(queue->gpu, &caller, error));
    return bt_leave_gpu(queue->gpu, &caller, copy_now(queue, to, from, bytes, error));
}

buildtool_status bt_device_finish(buildtool_context *context, buildtool_error *error) {
    bt_queue *queue = context->frame.backend;
    bt_caller caller;
    BT_TRY(bt_enter_gpu(queue->gpu, &caller, error));
    return bt_leave_gpu(queue->gpu, &caller, finish(queue, error));
}

/* Why this call has to wait for the GPU, or NULL if it need not. */
static const char *reason_to_wait(const buildtool_context *context, const buildtool_call *call) {
    if (call->launch_seconds) return "it is being profiled";
    if (context->entry->depends_on_data) return "a size or a branch depends on data";
    for (int32_t i = 0; i < call->input_count + call->output_count; i++)
        if (context->operands[i].on_host && context->operands[i].bytes) return "a tensor is in host memory";
    return NULL;
}

static buildtool_status prepare_memory(bt_queue *queue, buildtool_error *error) {
    buildtool_context *context = queue->context;
    size_t arena_bytes = (size_t)context->entry->arena_bytes(context->frame.sizes);
    BT_TRY(reserve(queue, &context->arena, arena_bytes, "the workspace", error));
    context->frame.arena = context->arena.data;
    if (context->staged_bytes)
        BT_TRY(reserve(queue, &context->staging, context->staged_bytes, "copies of the inputs", error));
    bt_point_at_operands(context);
    return hold_weights(queue, error);
}

/* Runs share the arena and the state, so one on a new stream must come after those on the last. */
static buildtool_status switch_streams(bt_queue *queue, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    if (queue->busy_stream && queue->busy_stream != queue->stream) {
        BT_CU("order the run after the previous one", record_event(queue->handover, queue->busy_stream));
        BT_CU("order the run after the previous one", wait_for_event(queue->stream, queue->handover, 0));
    }
    queue->busy_stream = queue->stream;
    return BUILDTOOL_OK;
}

static buildtool_status enqueue(bt_queue *queue, const buildtool_call *call, int capturing) {
    const bt_entry *entry = queue->context->entry;
    BT_TRY(bt_stage_inputs(queue));
    if (call->launch_seconds)
        BT_TRY(bt_profile(queue, call->launch_seconds));
    else if (capturing || (entry->depends_on_data && !entry->replays_start) || !queue->gpu->cu.launch_graph)
        BT_TRY(bt_issue_launches(queue, BT_LAUNCHING));
    else
        BT_TRY(bt_replay(queue));
    bt_settle_outputs(queue->context);
    return bt_unstage_results(queue);
}

static buildtool_status execute(bt_queue *queue, const buildtool_call *call, buildtool_error *error) {
    const bt_gpu *gpu = queue->gpu;
    queue->stream = call->stream ? call->stream : queue->own_stream;
    queue->error = error;
    bt_cu_capture_status capture = BT_CU_STREAM_CAPTURE_STATUS_NONE;
    if (call->stream) BT_CU("use the stream", capture_status(queue->stream, &capture));
    int capturing = capture != BT_CU_STREAM_CAPTURE_STATUS_NONE;
    const char *must_wait = reason_to_wait(queue->context, call);
    if (capturing && must_wait)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "this run cannot be captured in a graph, because %s", must_wait);
    queue->captured |= capturing;

    BT_TRY(prepare_memory(queue, error));
    if (capturing) return enqueue(queue, call, 1);
    BT_TRY(switch_streams(queue, error));
    buildtool_status status = enqueue(queue, call, 0);
    if (!status) return must_wait || call->flags & BUILDTOOL_WAIT ? finish(queue, error) : BUILDTOOL_OK;

    /* The caller may free its tensors after a failure. A kernel's check comes first, since it may be why a later
     * check on the host failed. */
    int refused = status == BUILDTOOL_CHECK_FAILED;
    buildtool_status earlier = finish(queue, refused ? error : NULL);
    return refused && earlier ? earlier : status;
}

buildtool_status bt_device_execute(buildtool_context *context, const buildtool_call *call, buildtool_error *error) {
    bt_queue *queue = context->frame.backend;
    bt_caller caller;
    BT_TRY(bt_enter_gpu(queue->gpu, &caller, error));
    return bt_leave_gpu(queue->gpu, &caller, execute(queue, call, error));
}
