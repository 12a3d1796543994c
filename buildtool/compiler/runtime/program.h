/* The boundary between generated code and the hand-written runtime.
 *
 * Generated code defines `bt_the_program` and calls only the functions declared here. */
#ifndef BT_PROGRAM_H
#define BT_PROGRAM_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Kernels may assume this alignment of every tensor in a GPU's memory. CPU kernels need only an element's own. */
#define BT_GPU_ALIGNMENT 16
/* Of the arena, the state and each thread's scratch. */
#define BT_BLOCK_ALIGNMENT 256

typedef struct {
    const char *name;
    int64_t min, max, multiple_of;
} bt_dim;

/* `scale * sizes[dim] + offset`, or `offset` alone where `dim` is -1. `scale` is positive.
 * Any further `factors` are dims that multiply the first. Each dim of such a product is given alone by another axis. */
typedef struct {
    int32_t dim;
    int64_t scale, offset;
    int32_t factor_count, factors[3];
} bt_extent;

typedef struct {
    const char *name;
    uint8_t dtype_code, dtype_bits; /* as in DLPack */
    uint8_t written;                /* an input that the model changes in place */
    int32_t rank;
    const char *const *shape_text; /* each extent for people: "batch", "4*seq", "768" */
    const int64_t *max_shape;
    const bt_extent *extents; /* inputs only */
} bt_tensor_spec;

/* What one call works on. Tensors are dense and row-major, and in a GPU package they are in the device's memory. */
typedef struct {
    int64_t *sizes; /* `size_count` of them: the dims first, then the unbacked sizes, computed from data */
    void *const *inputs;
    void *const *outputs;
    const char *weights; /* where byte 0 of the archive would be */
    char *state;
    char *arena;
    void *gpu_scratch; /* `gpu_scratch_bytes`, zeroed once when the context is created */
    int64_t multiprocessors; /* GPU: the device's, which size a persistent kernel's grid */
    int32_t *flags; /* `check_count` words, zero until a check fails */
    int patching;   /* GPU: only the launches that touch an input or an output are wanted */
    int profiling;  /* CPU: call bt_launch_finished after each launch */
    void *backend;  /* the runtime's own */
    _Atomic int cancelled;
} bt_frame;

typedef struct {
    const char *name;
    int32_t input_count, output_count;
    const bt_tensor_spec *inputs, *outputs;
    int32_t launch_count;
    const char *const *launch_names;
    /* The host reads device data during the run, so a CUDA graph cannot hold all of it. */
    int depends_on_data;
    /* Given the dims, sets each size that depends on data to its upper bound. */
    void (*bound_sizes)(int64_t *sizes);
    /* Every output's extents, one after another: upper bounds before the run, and exact after it. */
    void (*output_extents)(const int64_t *sizes, int64_t *extents);
    int64_t (*arena_bytes)(const int64_t *sizes);
    /* Returns 0; or the negative result of a runtime function; or 1 + the number of a check that failed on the host. */
    int (*run)(bt_frame *frame);
    int replays_start; /* the launches before its first read are worth a graph */
} bt_entry;

/* Bytes of the archive that a context copies into its state when it is created or reset. */
typedef struct {
    uint64_t archive_offset, state_offset, bytes;
} bt_state_tensor;

typedef struct {
    const char *name;
    uint64_t offset, bytes; /* from the start of the file */
} bt_weight;

typedef struct {
    const char *name;
    const unsigned char *image;
    uint32_t threads, shared_bytes;
    int32_t argument_count;
    const uint8_t *argument_bytes;
    /* The kernel waits for its predecessor itself, so it may start early (programmatic dependent launch). */
    int uses_pdl;
} bt_gpu_kernel;

typedef struct {
    const char *target, *precision;
    const char *const *cpu_features; /* as /proc/cpuinfo spells them, ending with NULL */
    int32_t gpu_capability;          /* 90 for sm_90; 0 for a CPU or an AMD GPU */
    int32_t oldest_driver;           /* NVIDIA: that loads the kernels, as cuDriverGetVersion reports it */
    int32_t default_threads;         /* 0: every usable core */

    int32_t dim_count, size_count;
    const bt_dim *dims;
    int32_t entry_count;
    const bt_entry *entries;
    int32_t check_count;
    const char *const *check_messages;

    const char *archive_fingerprint; /* Layout.fingerprint */
    uint64_t archive_bytes, archive_data_offset;
    int32_t weight_count;
    const bt_weight *weights;
    uint64_t state_bytes;
    int32_t state_tensor_count;
    const bt_state_tensor *state_tensors;
    uint64_t seed_end; /* where the context's seed ends in the state; 0 if the model draws no random numbers */

    /* With `constant_folding: load` the archive holds raw weights, and this packs them into `folded`. That is laid out
     * as an archive would be, and takes its place in every frame. */
    void (*fold)(bt_frame *frame, char *folded);
    uint64_t folded_bytes, folded_data_offset, fold_arena_bytes;

    uint64_t thread_scratch_bytes; /* CPU */
    uint64_t gpu_scratch_bytes;
    int32_t gpu_kernel_count;
    const bt_gpu_kernel *gpu_kernels;
    /* The kernel that makes a strided tensor dense. Its arguments are (source, destination, element count, bytes per
     * element, BT_GATHER_RANK extents, BT_GATHER_RANK strides in bytes), all 64-bit, and then null pointers up to its
     * argument_count. A block copies BT_GATHER_BLOCK bytes. */
    int32_t gpu_gather_kernel;
} bt_program;

#define BT_GATHER_RANK 8
#define BT_GATHER_BLOCK 1024

extern const bt_program bt_the_program;

/* Only a package that generates text has one. */
typedef struct {
    int32_t first_entry, first_dim; /* its entries and dims come after the recipe's own */
    int32_t decode_entry, decode_one_entry;
    int32_t prefill_entry, encode_entry; /* or -1. Without a prefill, `chunk` is 1 */
    int32_t max_length, max_sequences;
    int32_t chunk, most_logits; /* of one prefill: its tokens, and those of them that get logits */
    int32_t fewest_tokens;      /* of one prefill. Fewer go through the decoding step, one by one */
    int32_t vocabulary, token_limit; /* the logits in a row, and the ids that have an embedding */
    int32_t page_tokens, table_pages;
    int64_t most_pages;
    uint64_t page_bytes;
    int64_t most_slots;
    uint64_t state_bytes; /* of one sequence's recurrent layers */
    int32_t encoder_pages, max_encoder_length;
    int32_t start_token, refused_token; /* or -1 */
    int32_t stop_count;
    const int32_t *stop;
} bt_generation;

extern const bt_generation bt_the_generation;

/* Copies `bytes` that a kernel wrote to the host, waiting for the kernel if need be. Negative on failure. */
int bt_read(bt_frame *frame, void *destination, const void *source, size_t bytes);

/* What a run returns once it has been cancelled. It checks before each launch, and calls bt_poll in each loop. */
#define BT_CANCELLED (-8)
static inline int bt_is_cancelled(bt_frame *frame) {
    return atomic_load_explicit(&frame->cancelled, memory_order_relaxed);
}

/* Also asks the caller, from time to time. Returns 0 or BT_CANCELLED. */
int bt_poll(bt_frame *frame);

/* Only a library that `buildtool debug` builds has one. Buffers, launches and sizes go by their numbers in the entry. */
typedef struct {
    void *(*place)(int32_t buffer, void *planned);
    void (*bound)(int32_t size, int64_t value);
    void (*launching)(int32_t launch);
    void (*launched)(int32_t launch);
} bt_debugger;

/* ---- CPU ---- */

typedef void (*bt_task)(const void *arguments, int64_t task, void *scratch);

/* Runs tasks 0 to `count - 1` and returns when all are done. Each thread starts on its own contiguous range and walks
 * it upwards, so a task may prefetch for the next; a thread that finishes helps the others. */
void bt_parallel(bt_frame *frame, bt_task run, const void *arguments, int64_t count);
int bt_thread_count(const bt_frame *frame);
void bt_launch_finished(bt_frame *frame, int32_t launch);

/* ---- GPU ---- */

/* Queues, records or patches launch number `launch`. An empty grid does nothing. Negative on failure. */
int bt_gpu_launch(bt_frame *frame, int32_t launch, int32_t kernel, int64_t blocks, void **arguments);

/* A tensor map for TMA, over a row-major matrix of elements of 1, 2 or 4 bytes, with the 128-byte swizzle
 * or the widest that a row of the box fills. */
typedef struct {
    _Alignas(64) uint64_t opaque[16];
} bt_tensor_map;

int bt_gpu_tensor_map(bt_frame *frame, bt_tensor_map *map, const void *base, int32_t element_bytes, int64_t rows,
                      int64_t columns, int64_t row_stride, int32_t box_rows, int32_t box_columns);

#endif
