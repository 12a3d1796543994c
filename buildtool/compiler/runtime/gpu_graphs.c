/* A context's CUDA graphs: one for each entry and set of sizes, patched when the caller's pointers change.
 *
 * Graphs are built node by node. Capturing a stream would give the same graph, but while a capture lasts, a device-wide
 * synchronisation in any other thread of the application fails and spoils it. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

#define CAPACITY 64
#define REMEMBERED_MISSES 64

typedef struct {
    bt_cu_node handle;
    int32_t number, kernel;
    size_t arguments_at; /* in the graph's `arguments` */
} node;

typedef struct {
    const bt_entry *entry;
    uint64_t hash, last_used;
    int64_t *sizes;
    void **pointers; /* the operands that the nodes now point at */
    bt_cu_graph handle;
    bt_cu_executable executable;
    node *nodes;
    size_t node_count, nodes_room;
    char *arguments; /* each node's, as the driver last saw them */
    size_t argument_bytes, arguments_room;
} graph;

struct bt_graphs {
    const char *arena, *weights; /* that all of these graphs point into */
    graph slots[CAPACITY];       /* a free one has no entry */
    uint64_t clock, misses[REMEMBERED_MISSES];
    graph *open;      /* being recorded or patched */
    size_t next_node; /* where patching has got to */
};

static void drop(const bt_gpu *gpu, graph *dropped) {
    /* The driver keeps a graph that is still running until it ends. */
    if (dropped->executable) gpu->cu.destroy_executable(dropped->executable);
    if (dropped->handle) gpu->cu.destroy_graph(dropped->handle);
    free(dropped->sizes);
    free(dropped->pointers);
    free(dropped->nodes);
    free(dropped->arguments);
    memset(dropped, 0, sizeof *dropped);
}

void bt_drop_graphs(bt_queue *queue) {
    for (int i = 0; queue->graphs && i < CAPACITY; i++) drop(queue->gpu, &queue->graphs->slots[i]);
    free(queue->graphs);
    queue->graphs = NULL;
}

static bt_cu_kernel_node node_parameters(const bt_gpu *gpu, const bt_launch *launch) {
    const bt_gpu_kernel *kernel = &bt_the_program.gpu_kernels[launch->kernel];
    return (bt_cu_kernel_node){
        .function = gpu->kernels[launch->kernel].function,
        .grid = {launch->blocks, 1, 1},
        .block = {kernel->threads, 1, 1},
        .shared_bytes = kernel->shared_bytes,
        .arguments = launch->arguments,
    };
}

/* Copies a launch's arguments to `saved`, and says whether they differ from what was there. */
static int save_arguments(char *saved, const bt_launch *launch) {
    const bt_gpu_kernel *kernel = &bt_the_program.gpu_kernels[launch->kernel];
    int changed = 0;
    for (int32_t i = 0; i < kernel->argument_count; saved += kernel->argument_bytes[i++]) {
        changed |= memcmp(saved, launch->arguments[i], kernel->argument_bytes[i]) != 0;
        memcpy(saved, launch->arguments[i], kernel->argument_bytes[i]);
    }
    return changed;
}

/* NULL if there is no memory, and `data` is then still valid. */
static void *with_room(void *data, size_t *room, size_t needed) {
    if (data && needed <= *room) return data;
    char *grown = realloc(data, 2 * needed + 1);
    if (!grown) return NULL;
    memset(grown + *room, 0, 2 * needed + 1 - *room);
    *room = 2 * needed + 1;
    return grown;
}

buildtool_status bt_record_launch(bt_queue *queue, const bt_launch *launch) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    graph *open = queue->graphs->open;
    const bt_gpu_kernel *kernel = &bt_the_program.gpu_kernels[launch->kernel];
    size_t arguments_end = open->argument_bytes;
    for (int32_t i = 0; i < kernel->argument_count; i++) arguments_end += kernel->argument_bytes[i];

    node *nodes = with_room(open->nodes, &open->nodes_room, (open->node_count + 1) * sizeof *nodes);
    if (!nodes) return bt_no_memory(error, "a graph");
    open->nodes = nodes;
    char *arguments = with_room(open->arguments, &open->arguments_room, arguments_end);
    if (!arguments) return bt_no_memory(error, "a graph");
    open->arguments = arguments;

    node *added = &nodes[open->node_count];
    *added = (node){NULL, launch->number, launch->kernel, open->argument_bytes};
    const bt_cu_node *previous = open->node_count ? &added[-1].handle : NULL;
    int pdl = launch->pdl && previous && gpu->cu.add_edges, waits = previous && !pdl;
    bt_cu_kernel_node parameters = node_parameters(gpu, launch);
    BT_CU("add a kernel to a graph",
          add_node(&added->handle, open->handle, waits ? previous : NULL, (size_t)waits, &parameters));
    if (pdl) {
        bt_cu_edge edge = {.from_port = BT_CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                           .type = BT_CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
        BT_CU("add a PDL edge to a graph", add_edges(open->handle, previous, &added->handle, &edge, 1));
    }
    save_arguments(arguments + added->arguments_at, launch);
    open->argument_bytes = arguments_end;
    open->node_count++;
    return BUILDTOOL_OK;
}

buildtool_status bt_patch_launch(bt_queue *queue, const bt_launch *launch) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    struct bt_graphs *graphs = queue->graphs;
    graph *open = graphs->open;
    /* Patches come in the order of the recording, with gaps. */
    while (graphs->next_node < open->node_count) {
        const node *candidate = &open->nodes[graphs->next_node++];
        if (candidate->number != launch->number || candidate->kernel != launch->kernel) continue;
        if (save_arguments(open->arguments + candidate->arguments_at, launch)) {
            bt_cu_kernel_node parameters = node_parameters(gpu, launch);
            BT_CU("update a graph", update_node(open->executable, candidate->handle, &parameters));
        }
        return BUILDTOOL_OK;
    }
    return bt_fail(error, BUILDTOOL_UNSUPPORTED,
                   "launch %d was patched but never recorded, which is a fault in buildtool", launch->number);
}

static size_t size_bytes(void) { return (size_t)bt_the_program.size_count * sizeof(int64_t); }

static size_t pointer_bytes(const bt_entry *entry) {
    return (size_t)(entry->input_count + entry->output_count) * sizeof(void *);
}

static buildtool_status record(bt_queue *queue, graph *fresh, uint64_t hash) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    const buildtool_context *context = queue->context;
    fresh->entry = context->entry;
    fresh->hash = hash;
    fresh->sizes = malloc(size_bytes() + 1);
    fresh->pointers = malloc(pointer_bytes(context->entry) + 1);
    if (!fresh->sizes || !fresh->pointers) return bt_no_memory(error, "a graph");
    memcpy(fresh->sizes, context->frame.sizes, size_bytes());

    bt_cu_graph handle;
    BT_CU("create a graph", create_graph(&handle, 0));
    fresh->handle = handle;
    BT_TRY(bt_issue_launches(queue, BT_RECORDING));
    bt_cu_executable executable = NULL;
    if (fresh->node_count) BT_CU("instantiate a graph", instantiate(&executable, handle, 0));
    fresh->executable = executable;
    return BUILDTOOL_OK;
}

static uint64_t hash_of(const buildtool_context *context) {
    uint64_t hash = (uintptr_t)context->entry;
    for (int32_t i = 0; i < bt_the_program.size_count; i++)
        hash = (hash ^ hash >> 29 ^ (uint64_t)context->frame.sizes[i]) * UINT64_C(0x9e3779b97f4a7c15);
    return hash;
}

/* The current call's graph, or else the least recently used slot. */
static graph *find(struct bt_graphs *graphs, const buildtool_context *context, uint64_t hash, int *found) {
    graph *oldest = graphs->slots;
    for (graph *slot = graphs->slots; slot < graphs->slots + CAPACITY; slot++) {
        *found = slot->entry == context->entry && slot->hash == hash &&
                 !memcmp(slot->sizes, context->frame.sizes, size_bytes());
        if (*found) return slot;
        if (slot->last_used < oldest->last_used) oldest = slot;
    }
    return oldest;
}

/* Recording costs more than launching, so once the cache is full it admits only sizes that recur soon. */
static int missed_recently(struct bt_graphs *graphs, uint64_t hash) {
    uint64_t *remembered = &graphs->misses[(hash >> 32) % REMEMBERED_MISSES];
    int again = *remembered == hash;
    *remembered = hash;
    return again;
}

buildtool_status bt_replay(bt_queue *queue) {
    const bt_gpu *gpu = queue->gpu;
    buildtool_error *error = queue->error;
    const buildtool_context *context = queue->context;
    const bt_frame *frame = &context->frame;
    if (queue->graphs && (queue->graphs->arena != frame->arena || queue->graphs->weights != frame->weights))
        bt_drop_graphs(queue);
    if (!queue->graphs && !(queue->graphs = calloc(1, sizeof *queue->graphs))) return bt_no_memory(error, "the graphs");
    struct bt_graphs *graphs = queue->graphs;
    graphs->arena = frame->arena;
    graphs->weights = frame->weights;

    int found = 0;
    uint64_t hash = hash_of(context);
    graph *slot = graphs->open = find(graphs, context, hash, &found);
    buildtool_status status = BUILDTOOL_OK;
    if (!found) {
        if (slot->entry && !missed_recently(graphs, hash)) return bt_issue_launches(queue, BT_LAUNCHING);
        drop(gpu, slot);
        status = record(queue, slot, hash);
    } else if (memcmp(slot->pointers, context->pointers, pointer_bytes(context->entry))) {
        graphs->next_node = 0;
        status = bt_issue_launches(queue, BT_PATCHING);
    }
    if (status) {
        drop(gpu, slot);
        return status;
    }
    memcpy(slot->pointers, context->pointers, pointer_bytes(context->entry));
    slot->last_used = ++graphs->clock;
    if (slot->executable) BT_CU("launch a graph", launch_graph(slot->executable, queue->stream));
    return context->entry->depends_on_data ? bt_issue_launches(queue, BT_RESUMING) : BUILDTOOL_OK;
}
