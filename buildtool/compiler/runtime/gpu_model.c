/* A GPU package's model: its kernels and its weights. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"

#define SHARED_BYTES_WITHOUT_OPT_IN (48 * 1024)

buildtool_status bt_allocate_on_gpu(const bt_gpu *gpu, size_t bytes, const char *purpose, char **data,
                                    buildtool_error *error) {
    bt_cu_address address;
    bt_cu_result result = gpu->cu.allocate(&address, bytes);
    if (result == BT_CUDA_ERROR_OUT_OF_MEMORY)
        return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY, "the GPU is out of memory for %s (%zu bytes)", purpose, bytes);
    BT_TRY(bt_cu_check(gpu, result, "allocate GPU memory", error));
    *data = (char *)(uintptr_t)address;
    return BUILDTOOL_OK;
}

void bt_free_on_gpu(const bt_gpu *gpu, const char *data) {
    if (data) gpu->cu.free(bt_address(data));
}

static buildtool_status load_kernel(bt_gpu *gpu, int32_t index, buildtool_error *error) {
    const bt_gpu_kernel *kernel = &bt_the_program.gpu_kernels[index];
    if (kernel->shared_bytes > (uint32_t)gpu->shared_limit)
        return bt_fail(error, BUILDTOOL_UNSUPPORTED,
                       "kernel %s needs %u bytes of shared memory, but this GPU has %d; build for sm_%d", kernel->name,
                       kernel->shared_bytes, gpu->shared_limit, gpu->capability);
    char action[256];
    snprintf(action, sizeof action, "load kernel %s, for %s", kernel->name, bt_the_program.target);
    bt_cu_module module;
    BT_CU(action, load_module(&module, kernel->image));
    gpu->kernels[index].module = module;
    BT_CU(action, get_function(&gpu->kernels[index].function, module, kernel->name));
    /* The limit covers static shared memory too, of which Triton may use a little. */
    if (kernel->shared_bytes > SHARED_BYTES_WITHOUT_OPT_IN / 2 && gpu->cu.set_function_attribute)
        BT_CU(action, set_function_attribute(gpu->kernels[index].function,
                                             BT_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                             (int)kernel->shared_bytes));
    return BUILDTOOL_OK;
}

static buildtool_status load_kernels(bt_gpu *gpu, buildtool_error *error) {
    for (int32_t i = 0; i < bt_the_program.gpu_kernel_count; i++) BT_TRY(load_kernel(gpu, i, error));
    return BUILDTOOL_OK;
}

buildtool_status bt_device_open(buildtool_model *model, buildtool_error *error) {
    bt_gpu *gpu = model->gpu = calloc(1, sizeof *gpu + (size_t)bt_the_program.gpu_kernel_count * sizeof *gpu->kernels);
    if (!gpu) return bt_no_memory(error, "the model");
    BT_TRY(bt_connect(gpu, model->options.device, error));
    bt_caller caller;
    BT_TRY(bt_enter_gpu(gpu, &caller, error));
    return bt_leave_gpu(gpu, &caller, load_kernels(gpu, error));
}

void bt_device_close(buildtool_model *model) {
    bt_gpu *gpu = model->gpu;
    if (!gpu) return;
    bt_caller caller;
    if (gpu->connected && !bt_enter_gpu(gpu, &caller, NULL)) {
        for (int32_t i = 0; i < bt_the_program.gpu_kernel_count; i++)
            if (gpu->kernels[i].module) gpu->cu.unload_module(gpu->kernels[i].module);
        bt_leave_gpu(gpu, &caller, BUILDTOOL_OK);
    }
    bt_disconnect(gpu);
    free(gpu);
}

buildtool_status bt_device_allocate(buildtool_model *model, size_t bytes, void **data, buildtool_error *error) {
    bt_caller caller;
    char *memory = NULL;
    BT_TRY(bt_enter_gpu(model->gpu, &caller, error));
    buildtool_status status = bt_allocate_on_gpu(model->gpu, bytes, "a buffer", &memory, error);
    *data = memory;
    return bt_leave_gpu(model->gpu, &caller, status);
}

void bt_device_free(buildtool_model *model, void *data) {
    bt_caller caller;
    if (bt_enter_gpu(model->gpu, &caller, NULL)) return;
    bt_free_on_gpu(model->gpu, data);
    bt_leave_gpu(model->gpu, &caller, BUILDTOOL_OK);
}

buildtool_status bt_allocate_mapped(const bt_gpu *gpu, size_t bytes, void **data, buildtool_error *error) {
    BT_CU("allocate pinned memory", allocate_pinned(data, bytes, BT_CU_MEMHOSTALLOC_DEVICEMAP));
    return BUILDTOOL_OK;
}

buildtool_status bt_device_allocate_mapped(buildtool_model *model, size_t bytes, void **data, buildtool_error *error) {
    bt_caller caller;
    BT_TRY(bt_enter_gpu(model->gpu, &caller, error));
    return bt_leave_gpu(model->gpu, &caller, bt_allocate_mapped(model->gpu, bytes, data, error));
}

void bt_device_free_mapped(buildtool_model *model, void *data) {
    bt_caller caller;
    if (bt_enter_gpu(model->gpu, &caller, NULL)) return;
    model->gpu->cu.free_pinned(data);
    bt_leave_gpu(model->gpu, &caller, BUILDTOOL_OK);
}

/* On a stream of its own, so that an update does not hold up the runs under way. */
static buildtool_status upload(const bt_gpu *gpu, char *to, const char *from, size_t bytes, buildtool_error *error) {
    bt_cu_stream stream;
    BT_CU("create a stream", create_stream(&stream, BT_CU_STREAM_NON_BLOCKING));
    bt_cu_result result = gpu->cu.upload(bt_address(to), from, bytes, stream);
    if (!result) result = gpu->cu.synchronise(stream);
    gpu->cu.destroy_stream(stream);
    return bt_cu_check(gpu, result, "copy the weights to the GPU", error);
}

static buildtool_status place_weights(const bt_gpu *gpu, const char *mapping, const char **base,
                                      buildtool_error *error) {
    uint64_t header = bt_weights_start();
    size_t bytes = bt_weights_end() - header;
    char *data;
    BT_TRY(bt_allocate_on_gpu(gpu, bt_round_up(bytes + 1, BT_BLOCK_ALIGNMENT), "the weights", &data, error));
    buildtool_status status = bytes ? upload(gpu, data, mapping + header, bytes, error) : BUILDTOOL_OK;
    if (status)
        bt_free_on_gpu(gpu, data);
    else
        *base = (const char *)((uintptr_t)data - header);
    return status;
}

buildtool_status bt_device_place_weights(buildtool_model *model, const char *mapping, const char **base,
                                         buildtool_error *error) {
    bt_caller caller;
    buildtool_status status = bt_enter_gpu(model->gpu, &caller, error);
    if (!status) status = place_weights(model->gpu, mapping, base, error);
    bt_unmap_weights(mapping);
    return bt_leave_gpu(model->gpu, &caller, status);
}

void bt_device_drop_weights(buildtool_model *model, const char *base) {
    bt_device_free(model, (void *)((uintptr_t)base + bt_weights_start()));
}
