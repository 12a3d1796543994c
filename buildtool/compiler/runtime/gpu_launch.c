/* The functions that a GPU package's generated code calls. On failure they return a negated status. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "gpu.h"

#define FIRST_CAPABILITY_WITH_PDL 90

buildtool_status bt_launch_now(bt_queue *queue, const bt_launch *launch) {
    const bt_gpu *gpu = queue->gpu;
    const bt_gpu_kernel *kernel = &bt_the_program.gpu_kernels[launch->kernel];
    bt_cu_result result = bt_start_kernel(gpu, launch, queue->stream);
    if (!result) return BUILDTOOL_OK;
    char action[256];
    snprintf(action, sizeof action, "launch kernel %s", kernel->name);
    return bt_cu_failure(gpu, result, action, queue->error);
}

buildtool_status bt_issue_launches(bt_queue *queue, bt_launch_mode mode) {
    bt_frame *frame = &queue->context->frame;
    queue->mode = mode;
    queue->launched = 0;
    frame->patching = mode == BT_PATCHING || mode == BT_RESUMING;
    int result = queue->context->entry->run(frame);
    if (queue->mode == BT_PAUSED) return BUILDTOOL_OK;
    return result > 0 ? bt_report_check(result - 1, queue->error) : -result;
}

int bt_gpu_launch(bt_frame *frame, int32_t number, int32_t kernel, int64_t blocks, void **arguments) {
    bt_queue *queue = frame->backend;
    if (blocks <= 0 || queue->mode == BT_RESUMING) return 0;
    const bt_gpu_kernel *spec = &bt_the_program.gpu_kernels[kernel];
    if (blocks > bt_most_blocks(spec))
        return -bt_fail(queue->error, BUILDTOOL_BAD_ARGUMENT,
                        "these sizes need %" PRId64 " blocks of kernel %s, which is more than a GPU can launch", blocks,
                        spec->name);
    /* What comes before a run's first kernel is not ours, and may still be writing the inputs. */
    int pdl = spec->uses_pdl && queue->launched && queue->gpu->capability >= FIRST_CAPABILITY_WITH_PDL;
    queue->launched = 1;
    bt_launch launch = {number, kernel, (unsigned)blocks, arguments, pdl && queue->mode != BT_TIMING};
    switch (queue->mode) {
    case BT_RECORDING: return -bt_record_launch(queue, &launch);
    case BT_PATCHING: return -bt_patch_launch(queue, &launch);
    case BT_TIMING: return -bt_time_launch(queue, &launch);
    default: return -bt_launch_now(queue, &launch);
    }
}

static buildtool_status read_back(bt_queue *queue, void *destination, const void *source, size_t bytes) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    const bt_entry *entry = queue->context->entry;
    if (queue->mode == BT_RECORDING || queue->mode == BT_PATCHING) {
        if (entry->replays_start) {
            queue->mode = BT_PAUSED;
            return BUILDTOOL_CANCELLED;
        }
        return bt_fail(error, BUILDTOOL_UNSUPPORTED, "entry %s reads the GPU's data without declaring it, which is a "
                       "fault in buildtool", entry->name);
    }
    if (queue->mode == BT_RESUMING) {
        queue->mode = BT_LAUNCHING;
        queue->context->frame.patching = 0;
    }
    if (queue->mode == BT_TIMING) BT_TRY(bt_flush_timer(queue));
    BT_CU("read from the GPU", download(destination, bt_address(source), bytes, queue->stream));
    BT_CU("read from the GPU", synchronise(queue->stream));
    return BUILDTOOL_OK;
}

int bt_read(bt_frame *frame, void *destination, const void *source, size_t bytes) {
    return bytes ? -read_back(frame->backend, destination, source, bytes) : 0;
}

int bt_gpu_tensor_map(bt_frame *frame, bt_tensor_map *map, const void *base, int32_t element_bytes, int64_t rows,
                      int64_t columns, int64_t row_stride, int32_t box_rows, int32_t box_columns) {
    const bt_queue *queue = frame->backend;
    const bt_gpu *gpu = queue->gpu;
    memset(map, 0, sizeof *map);
    if (rows <= 0 || columns <= 0) return 0; /* the driver refuses an empty matrix, and no kernel will read it */

    /* TMA loads a box that is wider than the swizzle in several parts, and the map describes one part. */
    int32_t inner_bytes = box_columns * element_bytes < 128 ? box_columns * element_bytes : 128;
    bt_cu_map_swizzle swizzle = inner_bytes == 128  ? BT_CU_TENSOR_MAP_SWIZZLE_128B
                                : inner_bytes == 64 ? BT_CU_TENSOR_MAP_SWIZZLE_64B
                                : inner_bytes == 32 ? BT_CU_TENSOR_MAP_SWIZZLE_32B
                                                    : BT_CU_TENSOR_MAP_SWIZZLE_NONE;
    bt_cu_map_dtype dtype = element_bytes == 1   ? BT_CU_TENSOR_MAP_DATA_TYPE_UINT8
                            : element_bytes == 2 ? BT_CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                 : BT_CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const uint64_t extents[] = {(uint64_t)columns, (uint64_t)rows};
    const uint64_t strides[] = {(uint64_t)(row_stride * element_bytes)};
    const uint32_t box[] = {(uint32_t)(inner_bytes / element_bytes), (uint32_t)box_rows}, steps[] = {1, 1};
    _Alignas(128) bt_tensor_map encoded; /* CUDA 13's header aligns the type so, though its manual asks for 64 */
    bt_cu_result result = gpu->cu.encode_tensor_map((bt_cu_tensor_map *)&encoded, dtype, 2, (void *)base, extents,
                                                    strides, box, steps, BT_CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                                    BT_CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                                    BT_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result) return -bt_cu_failure(gpu, result, "make a tensor map", queue->error);
    *map = encoded;

    /* These drivers set a bit that is wrong for a matrix under 128 KiB. Triton's own launcher clears it too. */
    int64_t span = ((rows - 1) * row_stride + columns - 1) * element_bytes + 1;
    if (gpu->driver_version <= BT_LAST_DRIVER_WITH_TENSOR_MAP_FAULT && span < 128 * 1024)
        map->opaque[1] &= ~(UINT64_C(1) << 21);
    return 0;
}
