/* A libcuda.so.1 for machines without a GPU. stand_in_driver.py says how to use it.
 *
 * It is compiled against NVIDIA's cuda.h. "Device" memory is host memory. Work waits in one queue until something
 * synchronises, so a missing wait shows. Breaking one of the real driver's rules is an error, and is recorded. */
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in_driver.h"

#undef cuEventElapsedTime

stand_in_state stand_in = {.version = 12080, .capability = 90, .devices = 1, .memory_limit = SIZE_MAX};

typedef enum { MEMORY, PINNED, MODULE, STREAM, EVENT, GRAPH, EXECUTABLE } kind;
typedef struct operation operation;

/* Every handle is one of these. A function is its module. */
typedef struct object {
    struct object *next;
    kind kind;
    char *data;
    size_t bytes;                                 /* memory */
    char name[256];                               /* module */
    int shared_limit, argument_count;             /* module */
    int argument_bytes[STAND_IN_MOST_ARGUMENTS];  /* module */
    struct object *graph;                         /* a stream's capture, or an executable's origin */
    operation *nodes;                             /* graph, executable */
    long time;                                    /* event: 0 until reached, and -1 if it does no timing */
} object;

struct operation {
    operation *next, *origin, *after;
    enum { KERNEL, COPY, FILL, RECORD, HOST } what;
    object *subject;
    char *to;
    const char *from;
    size_t count; /* of bytes or blocks */
    int value;
    CUhostFn host_function;
    _Alignas(16) char arguments[4096];
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static object *objects;
static operation *queue;
static int initialised, retained, captures;
static long clock_ticks = 1;
static struct { const char *name; long count; } calls[64];
static char primary;
static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;

long stand_in_calls(const char *name) {
    for (int i = 0; calls[i].name; i++)
        if (!strcmp(calls[i].name, name)) return calls[i].count;
    return 0;
}

static CUresult violation(const char *function, const char *rule) {
    if (!*stand_in.violation) snprintf(stand_in.violation, sizeof stand_in.violation, "%s: %s", function, rule);
    return CUDA_ERROR_INVALID_VALUE;
}

static int count_call(const char *name) {
    pthread_mutex_lock(&lock);
    int i = 0;
    while (calls[i].name && calls[i].name != name) i++;
    calls[i].name = name;
    calls[i].count++;
    return 0;
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }

#define REQUIRE(rule) if (!(rule)) return violation(__func__, #rule)
#define ENTER __attribute__((cleanup(unlock), unused)) int held = count_call(__func__)
#define IN_CONTEXT ENTER; REQUIRE(retained && depth && stack[depth - 1] == (CUcontext)&primary)
#define MAY_FAIL IN_CONTEXT; if (stand_in.fail_after && !--stand_in.fail_after) return CUDA_ERROR_OUT_OF_MEMORY
#define SAFE_IN_CAPTURE (!captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)

static void *create(kind kind) {
    object *made = calloc(1, sizeof *made);
    made->kind = kind;
    made->next = objects;
    stand_in.live_objects++;
    return objects = made;
}

static object *find(const void *handle, kind kind) {
    for (object *o = objects; o; o = o->next)
        if (o->kind == kind && (kind <= PINNED ? (void *)o->data : (void *)o) == handle) return o;
    return NULL;
}

static CUresult destroy(const void *handle, kind kind) {
    object *found = find(handle, kind), **link = &objects;
    REQUIRE(found);
    while (*link != found) link = &(*link)->next;
    *link = found->next;
    for (operation *node; (node = found->nodes); free(node)) found->nodes = node->next;
    stand_in.memory_used -= found->bytes;
    stand_in.live_objects--;
    free(found->data);
    free(found);
    return CUDA_SUCCESS;
}

static int is_stream(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY || find(stream, STREAM); }
static object *capture_of(CUstream stream) { return find(stream, STREAM) ? ((object *)stream)->graph : NULL; }

static operation *append(operation **list, const operation *added) {
    while (*list) list = &(*list)->next;
    *list = memcpy(malloc(sizeof *added), added, sizeof *added);
    (*list)->next = NULL;
    return *list;
}

static CUresult submit(CUstream stream, const operation *work) {
    REQUIRE(is_stream(stream));
    stand_in.last_stream = stream;
    object *capture = capture_of(stream);
    append(capture ? &capture->nodes : &queue, work);
    return CUDA_SUCCESS;
}

static size_t slot_bytes(int bytes) { return ((size_t)bytes + 15) / 16 * 16; }

static CUresult perform(operation *work) {
    if (work->what == COPY) memcpy(work->to, work->from, work->count);
    if (work->what == FILL) memset(work->to, work->value, work->count);
    if (work->what == HOST) work->host_function(work->to);
    if (work->what == RECORD && find(work->subject, EVENT) && work->subject->time >= 0) work->subject->time = ++clock_ticks;
    if (work->what != KERNEL) return CUDA_SUCCESS;
    REQUIRE(find(work->subject, MODULE));
    void *pointers[STAND_IN_MOST_ARGUMENTS];
    char *slot = work->arguments;
    for (int i = 0; i < work->subject->argument_count; slot += slot_bytes(work->subject->argument_bytes[i++]))
        pointers[i] = slot;
    clock_ticks += (long)work->count; /* a block takes a microsecond, and so does an event */
    return stand_in.on_launch(work->subject->name, (int64_t)work->count, pointers) ? CUDA_ERROR_LAUNCH_FAILED : 0;
}

static CUresult flush(void) {
    /* A callback's garbage collector may come back in here. */
    static int flushing;
    if (flushing) return CUDA_SUCCESS;
    flushing = 1;
    CUresult result = CUDA_SUCCESS;
    for (operation *work; (work = queue); free(work)) {
        queue = work->next;
        if (!result) result = perform(work);
    }
    flushing = 0;
    return result;
}

/* ---- Devices and contexts ---- */

CUresult cuDriverGetVersion(int *version) { return *version = stand_in.version, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult result, const char **text) {
    *text = result == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
            : result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
            : result == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
                                                 : stand_in.violation;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { ENTER; REQUIRE(!flags); initialised = 1; return stand_in.devices ? 0 : CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGetCount(int *count) { ENTER; REQUIRE(initialised); *count = stand_in.devices; return 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = number; return number < stand_in.devices ? 0 : CUDA_ERROR_INVALID_DEVICE; }

static int shared_limit(void) { return (stand_in.capability == 80 ? 163 : stand_in.capability % 10 ? 99 : 227) * 1024; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER; REQUIRE(initialised && device < stand_in.devices);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = stand_in.capability / 10, 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = stand_in.capability % 10, 0;
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    return *value = shared_limit(), 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER; REQUIRE(initialised && device < stand_in.devices);
    retained++, stand_in.live_objects++;
    return *context = (CUcontext)&primary, 0;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ENTER; REQUIRE(retained && device >= 0); retained--, stand_in.live_objects--; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = depth ? stack[depth - 1] : NULL; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { ENTER; REQUIRE(context && depth < 16); stack[depth++] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { ENTER; REQUIRE(depth); *context = stack[--depth]; return 0; }

/* ---- Modules ---- */

CUresult cuModuleLoadData(CUmodule *module, const void *image) { MAY_FAIL; REQUIRE(image); *module = create(MODULE); return 0; }
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT; return destroy(module, MODULE); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    MAY_FAIL;
    object *module = find(handle, MODULE);
    REQUIRE(module && strlen(name) < sizeof module->name);
    strcpy(module->name, name);
    module->shared_limit = 48 * 1024;
    module->argument_count = stand_in.argument_bytes(name, module->argument_bytes);
    return *function = (CUfunction)module, module->argument_count < 0 ? CUDA_ERROR_NOT_FOUND : 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    MAY_FAIL;
    REQUIRE(find(function, MODULE) && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= shared_limit());
    return ((object *)function)->shared_limit = value, 0;
}

/* ---- Memory ---- */

static char *allocate(kind kind, size_t bytes) {
    object *block = create(kind);
    if (posix_memalign((void **)&block->data, 256, bytes)) abort();
    stand_in.memory_used += block->bytes = bytes;
    return memset(block->data, 0xff, bytes); /* NaN, or -1 */
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    MAY_FAIL; REQUIRE(bytes && SAFE_IN_CAPTURE);
    if (bytes > (size_t)1 << 36 || stand_in.memory_used + bytes > stand_in.memory_limit) return CUDA_ERROR_OUT_OF_MEMORY;
    return *address = (uintptr_t)allocate(MEMORY, bytes), 0;
}

/* Whether an address in one of the driver's blocks has that many bytes after it. Tests pass other memory too. */
static int fits(CUdeviceptr address, size_t bytes) {
    for (object *o = objects; o; o = o->next)
        if (address - (uintptr_t)o->data < o->bytes) return address + bytes <= (uintptr_t)o->data + o->bytes;
    return address != 0;
}

static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE(fits(to, bytes) && fits(from, bytes));
    return submit(stream, &(operation){.what = COPY, .to = (char *)to, .from = (char *)from, .count = bytes});
}

/* The real driver does not promise to wait for queued work before it frees, so this one does not wait. */
CUresult cuMemFree(CUdeviceptr address) { IN_CONTEXT; REQUIRE(SAFE_IN_CAPTURE); return destroy((void *)address, MEMORY); }
CUresult cuMemHostAlloc(void **data, size_t bytes, unsigned flags) { MAY_FAIL; REQUIRE(bytes && flags == CU_MEMHOSTALLOC_DEVICEMAP && SAFE_IN_CAPTURE); *data = allocate(PINNED, bytes); return 0; }
CUresult cuMemFreeHost(void *data) { IN_CONTEXT; REQUIRE(SAFE_IN_CAPTURE); return destroy(data, PINNED); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) { MAY_FAIL; return copy(to, (uintptr_t)from, bytes, stream); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) { MAY_FAIL; return copy((uintptr_t)to, from, bytes, stream); }
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { MAY_FAIL; return copy(to, from, bytes, stream); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    MAY_FAIL; REQUIRE(fits(to, bytes));
    return submit(stream, &(operation){.what = FILL, .to = (char *)to, .value = value, .count = bytes});
}

/* ---- Streams and events ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { MAY_FAIL; REQUIRE(flags <= CU_STREAM_NON_BLOCKING); *stream = create(STREAM); return 0; }
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; return destroy(stream, STREAM); }
CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; REQUIRE(is_stream(stream) && !capture_of(stream)); return flush(); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { MAY_FAIL; REQUIRE(is_stream(stream) && !capture_of(stream) && find(event, EVENT) && !flags); return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { MAY_FAIL; REQUIRE(is_stream(stream)); *status = capture_of(stream) != NULL; return 0; }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; return destroy(event, EVENT); }
CUresult cuEventRecord(CUevent event, CUstream stream) { MAY_FAIL; REQUIRE(find(event, EVENT)); return submit(stream, &(operation){.what = RECORD, .subject = (object *)event}); }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) { MAY_FAIL; return submit(stream, &(operation){.what = HOST, .host_function = function, .to = argument}); }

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
    IN_CONTEXT; REQUIRE(find(stream, STREAM) && !capture_of(stream) && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    captures++;
    return ((object *)stream)->graph = create(GRAPH), 0;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT; REQUIRE(capture_of(stream));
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

#define SHAPE(p) (unsigned[]){p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY, p->blockDimZ, p->sharedMemBytes}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    MAY_FAIL; REQUIRE(!extra);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && stand_in.capability >= 90);
        stand_in.early_launches += config->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    operation work = {0};
    return describe_launch(&work, function, SHAPE(config), arguments) ?: submit(config->hStream, &work);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { MAY_FAIL; REQUIRE(!flags); *graph = create(GRAPH); return 0; }
CUresult cuGraphDestroy(CUgraph graph) { IN_CONTEXT; return destroy(graph, GRAPH); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { IN_CONTEXT; return destroy(executable, EXECUTABLE); }

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *after, size_t count, const CUDA_KERNEL_NODE_PARAMS *p) {
    MAY_FAIL; REQUIRE(find(handle, GRAPH) && count <= 1 && !p->extra && !p->kern && !p->ctx);
    operation work = {.after = count ? (operation *)*after : NULL};
    CUresult result = describe_launch(&work, p->func, SHAPE(p), p->kernelParams);
    if (!result) *node = (CUgraphNode)append(&((object *)handle)->nodes, &work);
    return result;
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *edge, size_t count) {
    MAY_FAIL;
    CUgraphEdgeData programmatic = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    operation *second = (operation *)*to;
    REQUIRE(find(graph, GRAPH) && count == 1 && !second->after && !memcmp(edge, &programmatic, sizeof *edge) && stand_in.capability >= 90);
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
    MAY_FAIL; REQUIRE(find(handle, EXECUTABLE) && is_stream(stream) && !capture_of(stream));
    for (operation *node = ((object *)handle)->nodes; node; node = node->next) {
        stand_in.early_launches += node->what == KERNEL && node->value;
        submit(stream, node);
    }
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *base, const cuuint64_t *extents,
                                const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    MAY_FAIL;
    uint64_t element = dtype == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4, swizzle_bytes = swizzle ? 16u << swizzle : 0;
    REQUIRE((uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0 && rank == 2 && strides[0] % 16 == 0 && extents[0] && extents[1]);
    REQUIRE(box[0] - 1 < 256 && box[1] - 1 < 256 && box[0] * element % 16 == 0 && (!swizzle || box[0] * element <= swizzle_bytes));
    REQUIRE(steps[0] == 1 && steps[1] == 1 && !interleave && !fill && promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    uint64_t words[16] = {(uintptr_t)base, element, extents[1], extents[0], strides[0] / element, box[1], box[0], swizzle_bytes};
    return memcpy(map, words, sizeof words), 0;
}
