/* The stand-in driver's streams, events, kernels and graphs. */
#include "stand_in_internals.h"

/* ---- Streams and events ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    MAY_FAIL;
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING);
    *stream = create(STREAM);
    return 0;
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    return destroy(stream, STREAM);
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_stream(stream) && !capture_of(stream));
    return flush();
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    MAY_FAIL;
    REQUIRE(is_stream(stream) && !capture_of(stream) && find(event, EVENT) && !flags);
    return 0;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    MAY_FAIL;
    REQUIRE(is_stream(stream));
    *status = capture_of(stream) != NULL;
    return 0;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    return destroy(event, EVENT);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    MAY_FAIL;
    REQUIRE(find(event, EVENT));
    return submit(stream, &(operation){.what = RECORD, .subject = (object *)event});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    MAY_FAIL;
    return submit(stream, &(operation){.what = HOST, .host_function = function, .to = argument});
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    MAY_FAIL;
    *event = create(EVENT);
    return ((object *)*event)->time = flags & CU_EVENT_DISABLE_TIMING ? -1 : 0, 0;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent second) {
    MAY_FAIL;
    object *start = find(first, EVENT), *end = find(second, EVENT);
    REQUIRE(start && end && start->time > 0 && end->time > start->time);
    return *milliseconds = (float)(end->time - start->time) / 1000, 0;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    return *mode = before, 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    REQUIRE(find(stream, STREAM) && !capture_of(stream) && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    captures++;
    return ((object *)stream)->graph = create(GRAPH), 0;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    REQUIRE(capture_of(stream));
    captures--;
    *graph = (CUgraph)capture_of(stream);
    return ((object *)stream)->graph = NULL, 0;
}

/* ---- Kernels and graphs ---- */

static CUresult describe_launch(operation *work, CUfunction function, const unsigned *shape, void **arguments) {
    object *module = find(function, MODULE);
    const unsigned *grid = shape, *block = shape + 3, shared_bytes = shape[6];
    REQUIRE(module && grid[0] >= 1 && grid[0] <= INT32_MAX && grid[1] == 1 && grid[2] == 1);
    REQUIRE(block[0] >= 1 && block[0] <= 1024 && block[1] == 1 && block[2] == 1);
    REQUIRE(shared_bytes <= (unsigned)module->shared_limit);
    work->what = KERNEL, work->subject = module, work->count = grid[0];
    char *slot = work->arguments;
    for (int i = 0; i < module->argument_count; slot += slot_bytes(module->argument_bytes[i++])) {
        REQUIRE(arguments[i] && slot + module->argument_bytes[i] <= work->arguments + sizeof work->arguments);
        memcpy(slot, arguments[i], (size_t)module->argument_bytes[i]);
    }
    return CUDA_SUCCESS;
}

#define SHAPE(p) \
    (unsigned[]) { p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY, p->blockDimZ, p->sharedMemBytes }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    MAY_FAIL;
    REQUIRE(!extra);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                stand_in.capability >= 90);
        stand_in.early_launches += config->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    operation work = {0};
    return describe_launch(&work, function, SHAPE(config), arguments) ?: submit(config->hStream, &work);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    MAY_FAIL;
    REQUIRE(!flags);
    *graph = create(GRAPH);
    return 0;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    return destroy(graph, GRAPH);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT;
    return destroy(executable, EXECUTABLE);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *p) {
    MAY_FAIL;
    REQUIRE(find(handle, GRAPH) && count <= 1 && !p->extra && !p->kern && !p->ctx);
    operation work = {.after = count ? (operation *)*after : NULL};
    CUresult result = describe_launch(&work, p->func, SHAPE(p), p->kernelParams);
    if (!result) *node = (CUgraphNode)append(&((object *)handle)->nodes, &work);
    return result;
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    MAY_FAIL;
    CUgraphEdgeData programmatic = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                    .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    operation *second = (operation *)*to;
    REQUIRE(find(graph, GRAPH) && count == 1 && !second->after && !memcmp(edge, &programmatic, sizeof *edge) &&
            stand_in.capability >= 90);
    second->after = (operation *)*from;
    return second->value = 1, 0;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph handle, unsigned long long flags) {
    MAY_FAIL;
    object *graph = find(handle, GRAPH);
    REQUIRE(graph && !flags);
    /* Nodes run here in the order they were added, which is faithful only to a chain. Captured ones always are. */
    int built = 0;
    for (operation *node = graph->nodes; node; node = node->next) built |= node->after != NULL;
    for (operation *node = graph->nodes; built && node->next; node = node->next) REQUIRE(node->next->after == node);
    object *executable = create(EXECUTABLE);
    executable->graph = graph;
    for (operation *node = graph->nodes; node; node = node->next) append(&executable->nodes, node)->origin = node;
    return *result = (CUgraphExec)executable, 0;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode origin, const CUDA_KERNEL_NODE_PARAMS *p) {
    MAY_FAIL;
    object *executable = find(handle, EXECUTABLE);
    REQUIRE(executable && find(executable->graph, GRAPH));
    operation *node = executable->nodes;
    while (node && node->origin != (operation *)origin) node = node->next;
    REQUIRE(node && node->what == KERNEL);
    return describe_launch(node, p->func, SHAPE(p), p->kernelParams);
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
    MAY_FAIL;
    REQUIRE(find(handle, EXECUTABLE) && is_stream(stream) && !capture_of(stream));
    for (operation *node = ((object *)handle)->nodes; node; node = node->next) {
        stand_in.early_launches += node->what == KERNEL && node->value;
        submit(stream, node);
    }
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *base,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    MAY_FAIL;
    uint64_t element = 1u << dtype, swizzle_bytes = swizzle ? 16u << swizzle : 0;
    REQUIRE((uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0 && rank == 2 && strides[0] % 16 == 0 && extents[0] &&
            extents[1]);
    REQUIRE(box[0] - 1 < 256 && box[1] - 1 < 256 && box[0] * element % 16 == 0 &&
            (!swizzle || box[0] * element <= swizzle_bytes));
    REQUIRE(steps[0] == 1 && steps[1] == 1 && !interleave && !fill && promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    uint64_t words[16] = {(uintptr_t)base,      element, extents[1], extents[0],
                          strides[0] / element, box[1],  box[0],     swizzle_bytes};
    return memcpy(map, words, sizeof words), 0;
}
