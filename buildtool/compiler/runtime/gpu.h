/* What the gpu_ files share. Unless it says otherwise, a function needs the model's CUDA context to be current. */
#ifndef BT_GPU_H
#define BT_GPU_H

#include "gpu_driver.h"
#include "runtime.h"

/* A model's GPU: the driver, the device and the loaded kernels. */
typedef struct bt_gpu {
    bt_cu_functions cu;
    void *library;
    int driver_version, device, capability, shared_limit, multiprocessors, connected;
    bt_cu_context context; /* CUDA */
    struct bt_hip *hip;
    struct {
        bt_cu_module module;
        bt_cu_function function;
    } kernels[];
} bt_gpu;

/* A graph ends where the host first reads the GPU's data, at which recording and patching become BT_PAUSED.
 * BT_RESUMING skips to there, and then becomes BT_LAUNCHING. */
typedef enum { BT_LAUNCHING, BT_TIMING, BT_RECORDING, BT_PATCHING, BT_PAUSED, BT_RESUMING } bt_launch_mode;

/* A context's work on the GPU. It is the frame's `backend`. */
typedef struct {
    bt_gpu *gpu;
    buildtool_context *context;
    bt_cu_stream own_stream;
    bt_cu_stream busy_stream; /* where the work that has not been waited for is, or NULL */
    bt_cu_event handover;     /* orders a run after one on another stream */
    bt_weights *weights;      /* held for as long as queued work may read them */
    bt_block host_staging;
    /* Once a caller has captured a run, its graph may replay at any time: what it points at is retired, not freed. */
    int captured;
    struct bt_retired *retired;
    struct bt_graphs *graphs;
    struct bt_timer *timer;
    /* The current call's. */
    bt_cu_stream stream;
    bt_launch_mode mode;
    int launched; /* whether it has queued one of the model's kernels yet */
    buildtool_error *error;
} bt_queue;

/* A kernel with its grid and arguments. */
typedef struct {
    int32_t number, kernel;
    unsigned blocks;
    void **arguments;
    int pdl; /* programmatic dependent launch: it may start before the previous kernel has ended */
} bt_launch;

/* ---- cuda_driver.c or hip_driver.c. HIP fills those of `cu` that it has an equivalent for. ---- */

/* Finds the driver and the device, and retains its primary context. Needs no current context. */
buildtool_status bt_connect(bt_gpu *gpu, int number, buildtool_error *error);
void bt_disconnect(bt_gpu *gpu);

/* `action` completes "cannot ...". */
buildtool_status bt_cu_failure(const bt_gpu *gpu, bt_cu_result result, const char *action, buildtool_error *error);

static inline buildtool_status bt_cu_check(const bt_gpu *gpu, bt_cu_result result, const char *action,
                                           buildtool_error *error) {
    return result ? bt_cu_failure(gpu, result, action, error) : BUILDTOOL_OK;
}

/* Calls a driver function, and returns from the caller if it fails. Uses the caller's `gpu` and `error`. */
#define BT_CU(action, call) BT_TRY(bt_cu_check(gpu, gpu->cu.call, action, error))

/* What the calling thread's driver state was. */
typedef struct {
    int pushed, relaxed, device;
    bt_cu_capture_mode capture_mode;
} bt_caller;

/* Makes the model's CUDA context current, and then the caller's again. `bt_leave_gpu` returns `status`. */
buildtool_status bt_enter_gpu(const bt_gpu *gpu, bt_caller *caller, buildtool_error *error);
buildtool_status bt_leave_gpu(const bt_gpu *gpu, bt_caller *caller, buildtool_status status);

int64_t bt_most_blocks(const bt_gpu_kernel *kernel);
bt_cu_result bt_start_kernel(const bt_gpu *gpu, const bt_launch *launch, bt_cu_stream stream);

/* ---- gpu_model.c ---- */

/* Host memory, which kernels reach at the host's own address for it. */
buildtool_status bt_allocate_mapped(const bt_gpu *gpu, size_t bytes, void **data, buildtool_error *error);
buildtool_status bt_allocate_on_gpu(const bt_gpu *gpu, size_t bytes, const char *purpose, char **data,
                                    buildtool_error *error);
void bt_free_on_gpu(const bt_gpu *gpu, const char *data);

static inline bt_cu_address bt_address(const void *pointer) { return (uintptr_t)pointer; }

/* ---- gpu_launch.c ---- */

buildtool_status bt_launch_now(bt_queue *queue, const bt_launch *launch);
/* Calls the entry's generated code, whose launches are then treated as `mode` says. */
buildtool_status bt_issue_launches(bt_queue *queue, bt_launch_mode mode);

/* ---- gpu_graphs.c ---- */

/* Queues the current call as a CUDA graph, which it records or patches first if need be. */
buildtool_status bt_replay(bt_queue *queue);
buildtool_status bt_record_launch(bt_queue *queue, const bt_launch *launch);
buildtool_status bt_patch_launch(bt_queue *queue, const bt_launch *launch);
void bt_drop_graphs(bt_queue *queue);

/* ---- gpu_timer.c ---- */

/* Runs the current call, and adds each launch's time to `seconds`. */
buildtool_status bt_profile(bt_queue *queue, double *seconds);
buildtool_status bt_time_launch(bt_queue *queue, const bt_launch *launch);
/* Lets the launches queued so far run, and waits for their times. */
buildtool_status bt_flush_timer(bt_queue *queue);

/* ---- gpu_staging.c ---- */

/* Queue the copies of staged operands: inputs on the way in; outputs and changed inputs on the way out. */
buildtool_status bt_stage_inputs(bt_queue *queue);
buildtool_status bt_unstage_results(bt_queue *queue);

#endif
