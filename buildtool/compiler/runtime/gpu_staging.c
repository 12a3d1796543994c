/* Copies for the operands that kernels cannot use in place: those on the host, strided or misaligned. */
#include <string.h>

#include "gpu.h"

#define GATHER_ARGUMENTS (4 + 2 * BT_GATHER_RANK)
#define MOST_HIDDEN_ARGUMENTS 8
#define MOST_JOINED_BYTES (32 * 1024)

static int copy_piece_in(void *state, char *piece, char *dense, size_t bytes) {
    const bt_queue *queue = state;
    return (int)queue->gpu->cu.copy(bt_address(dense), bt_address(piece), bytes, queue->stream);
}

static int copy_piece_out(void *state, char *piece, char *dense, size_t bytes) {
    return copy_piece_in(state, dense, piece, bytes);
}

static buildtool_status copy_pieces(bt_queue *queue, const bt_operand *operand, char *dense, bt_visitor copy) {
    bt_cu_result result = (bt_cu_result)bt_visit_pieces(operand, dense, copy, queue);
    return bt_cu_check(queue->gpu, result, "copy a tensor on the GPU", queue->error);
}

static buildtool_status gather(bt_queue *queue, const bt_operand *operand, char *dense) {
    int32_t kernel = bt_the_program.gpu_gather_kernel;
    bt_view view;
    bt_view_of(operand->tensor, &view);
    size_t blocks = (operand->bytes + BT_GATHER_BLOCK - 1) / BT_GATHER_BLOCK;
    if (kernel < 0 || view.rank > BT_GATHER_RANK || blocks > INT32_MAX)
        return copy_pieces(queue, operand, dense, copy_piece_in);

    int64_t values[GATHER_ARGUMENTS + MOST_HIDDEN_ARGUMENTS] = {
        (int64_t)bt_address(operand->data), (int64_t)bt_address(dense), (int64_t)operand->bytes / view.element_bytes,
        view.element_bytes};
    int64_t *extents = values + 4, *strides = extents + BT_GATHER_RANK;
    for (int i = 0, axis = view.rank - BT_GATHER_RANK; i < BT_GATHER_RANK; i++, axis++) {
        extents[i] = axis < 0 ? 1 : view.extents[axis];
        strides[i] = axis < 0 ? 0 : view.strides[axis];
    }
    void *arguments[GATHER_ARGUMENTS + MOST_HIDDEN_ARGUMENTS];
    for (int i = 0; i < GATHER_ARGUMENTS + MOST_HIDDEN_ARGUMENTS; i++) arguments[i] = &values[i];
    return bt_launch_now(queue, &(bt_launch){-1, kernel, (unsigned)blocks, arguments, 0});
}

/* Where a tensor in host memory has its dense copy there. */
static buildtool_status host_copy_of(bt_queue *queue, const bt_operand *operand, char **copy) {
    BT_TRY(bt_reserve_host(&queue->host_staging, queue->context->staged_bytes, "copies of the inputs", queue->error));
    *copy = queue->host_staging.data + operand->staged_offset;
    return BUILDTOOL_OK;
}

static buildtool_status stage(bt_queue *queue, const bt_operand *operand, char *dense) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    if (!operand->on_host)
        return operand->dense ? copy_pieces(queue, operand, dense, copy_piece_in) : gather(queue, operand, dense);
    char *source = operand->data;
    if (!operand->dense) {
        BT_TRY(host_copy_of(queue, operand, &source));
        bt_pack(operand, source);
    }
    BT_CU("copy an input to the GPU", upload(bt_address(dense), source, operand->bytes, queue->stream));
    return BUILDTOOL_OK;
}

static buildtool_status unstage(bt_queue *queue, const bt_operand *operand, char *dense) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    if (!operand->on_host) return copy_pieces(queue, operand, dense, copy_piece_out);
    char *destination = operand->data;
    if (!operand->dense) BT_TRY(host_copy_of(queue, operand, &destination));
    BT_CU("copy a result from the GPU", download(destination, bt_address(dense), operand->bytes, queue->stream));
    if (!operand->dense) {
        BT_CU("finish the run on the GPU", synchronise(queue->stream));
        bt_unpack(operand, destination);
    }
    return BUILDTOOL_OK;
}

/* Each upload costs microseconds, so small inputs at the start of the staging memory go in one. */
static buildtool_status stage_together(bt_queue *queue, int32_t *done) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    const buildtool_context *context = queue->context;
    size_t bytes = 0;
    for (*done = 0; *done < context->entry->input_count; ++*done) {
        const bt_operand *operand = &context->operands[*done];
        if (!operand->staged || !operand->bytes) continue;
        if (!operand->on_host || operand->staged_offset + operand->bytes > MOST_JOINED_BYTES) break;
        char *copy;
        BT_TRY(host_copy_of(queue, operand, &copy));
        if (operand->dense) memcpy(copy, operand->data, operand->bytes);
        else bt_pack(operand, copy);
        bytes = operand->staged_offset + operand->bytes;
    }
    const bt_cu_address start = bt_address(context->staging.data);
    if (bytes) BT_CU("copy an input to the GPU", upload(start, queue->host_staging.data, bytes, queue->stream));
    return BUILDTOOL_OK;
}

buildtool_status bt_stage_inputs(bt_queue *queue) {
    const buildtool_context *context = queue->context;
    int32_t done;
    BT_TRY(stage_together(queue, &done));
    for (int32_t i = done; i < context->entry->input_count; i++) {
        const bt_operand *operand = &context->operands[i];
        if (operand->staged && operand->bytes) BT_TRY(stage(queue, operand, context->pointers[i]));
    }
    return BUILDTOOL_OK;
}

buildtool_status bt_unstage_results(bt_queue *queue) {
    const buildtool_context *context = queue->context;
    const bt_entry *entry = context->entry;
    for (int32_t i = 0; i < entry->input_count + entry->output_count; i++) {
        const bt_operand *operand = &context->operands[i];
        if (operand->staged && operand->bytes && (i >= entry->input_count || entry->inputs[i].written))
            BT_TRY(unstage(queue, operand, context->pointers[i]));
    }
    return BUILDTOOL_OK;
}
