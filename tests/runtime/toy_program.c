/* A program written by hand, with an entry for each thing that the runtime has to handle. toy.py builds it.
 *
 * With -DTOY_GPU its kernels go through the driver, and the stand-in driver hands them back to `toy_on_launch`. */
#include <string.h>

#include "program.h"

#ifndef TOY_BIAS
#define TOY_BIAS 0
#endif
#ifndef TOY_FEATURE
#define TOY_FEATURE NULL
#endif

enum { BATCH, SEQ, WIDTH, KEPT, SIZE_COUNT };

enum { BAD_INDEX, SEVEN_KEPT };

enum { LOOK_UP, SCALE, ADD, ACCUMULATE, DOUBLE, KEEP, NEGATE, GATHER, KERNEL_COUNT };

typedef union {
    int64_t number;
    float *floats;
    int64_t *integers;
    int32_t *flags;
    uint16_t *halves;
    const void *any;
} word;

static void gather(const word *a, int64_t block) {
    const word *extents = a + 4, *strides = extents + BT_GATHER_RANK;
    int64_t element = a[3].number;
    for (int64_t byte = block * BT_GATHER_BLOCK; byte < (block + 1) * BT_GATHER_BLOCK && byte < a[2].number * element;
         byte++) {
        int64_t rest = byte / element, offset = byte % element;
        for (int axis = BT_GATHER_RANK - 1; axis >= 0; rest /= extents[axis--].number)
            offset += rest % extents[axis].number * strides[axis].number;
        ((char *)a[1].any)[byte] = ((const char *)a[0].any)[offset];
    }
}

static void compute(int kernel, const word *a, int64_t block) {
    switch (kernel) {
    case LOOK_UP: /* destination, table, ids, flags */
        if ((uint64_t)a[2].integers[block] >= 10)
            __atomic_store_n(&a[3].flags[BAD_INDEX], 1, __ATOMIC_RELAXED);
        else
            memcpy(a[0].floats + 4 * block, a[1].floats + 4 * a[2].integers[block], 16);
        break;
    case SCALE:
        for (int i = 0; i < 4; i++) a[0].floats[4 * block + i] *= a[1].floats[i];
        break;
    case ADD: /* backwards, so that an output on top of a shifted input would go wrong */
        for (int64_t i = 4 * block + 3; i >= 4 * block; i--)
            a[0].floats[i] = a[1].floats[i] + a[2].floats[i] + TOY_BIAS;
        break;
    case ACCUMULATE: a[0].floats[block] = a[1].floats[block] += a[2].floats[block]; break;
    case DOUBLE:
        *a[0].floats = 0;
        for (int64_t i = 0; i < a[2].number; i++) *a[0].floats += a[1].floats[i] *= 2;
        break;
    case KEEP:
        *a[3].integers = 0;
        for (int64_t i = 0; i < a[2].number; i++)
            if (a[1].floats[i] > 0) a[0].floats[(*a[3].integers)++] = a[1].floats[i];
        break;
    case NEGATE: a[0].halves[block] = a[1].halves[block] ^ 0x8000; break;
    default: gather(a, block);
    }
}

#ifdef TOY_GPU
#define GATHER_ARGUMENTS (4 + 2 * BT_GATHER_RANK + 2)
static const uint8_t eights[GATHER_ARGUMENTS] = {8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8};
static const uint8_t with_map[] = {8, 8, 8, 8, 128};
static const unsigned char image[] = "no code";
static const bt_gpu_kernel kernels[] = {
    {"look_up", image, 128, 0, 4, eights, 1}, {"scale", image, 128, 100 * 1024, 5, with_map, 1},
    {"add", image, 128, 0, 4, eights, 1},     {"accumulate", image, 32, 0, 4, eights, 0},
    {"double", image, 32, 0, 4, eights, 0},   {"keep", image, 32, 0, 4, eights, 0},
    {"negate", image, 32, 0, 4, eights, 0},   {"gather", image, 128, 0, GATHER_ARGUMENTS, eights, 0},
};

static int kernel_named(const char *name) {
    int kernel = 0;
    while (strcmp(kernels[kernel].name, name)) kernel++;
    return kernel;
}

__attribute__((visibility("default"))) int toy_argument_bytes(const char *name, int *sizes) {
    const bt_gpu_kernel *kernel = &kernels[kernel_named(name)];
    for (int i = 0; i < kernel->argument_count; i++) sizes[i] = kernel->argument_bytes[i];
    return kernel->argument_count;
}

__attribute__((visibility("default"))) int toy_on_launch(const char *name, int64_t blocks, void **arguments) {
    int kernel = kernel_named(name);
    word words[GATHER_ARGUMENTS];
    for (int i = 0; i < kernels[kernel].argument_count; i++) memcpy(&words[i], arguments[i], 8);
    if (kernel != GATHER && (words[0].number | words[1].number) % BT_GPU_ALIGNMENT) return 1;
    for (int64_t block = 0; block < blocks; block++) compute(kernel, words, block);
    return 0;
}

static int launch(bt_frame *frame, int32_t number, int kernel, int64_t blocks, word *words) {
    if (frame->patching && kernel == SCALE) return 0;
    bt_tensor_map map;
    int result = kernel == SCALE ? bt_gpu_tensor_map(frame, &map, words[0].any, 4, blocks, 4, 4, 8, 64) : 0;
    void *arguments[] = {&words[0], &words[1], &words[2], &words[3], &map};
    return result ? result : bt_gpu_launch(frame, number, kernel, blocks, arguments);
}
#else
typedef struct {
    int kernel;
    const word *words;
} job;

static void task(const void *arguments, int64_t block, void *scratch) {
    const job *work = arguments;
    memset(scratch, 1, 512);
    compute(work->kernel, work->words, block);
}

static int launch(bt_frame *frame, int32_t number, int kernel, int64_t blocks, word *words) {
    bt_parallel(frame, task, &(job){kernel, words}, blocks);
    if (frame->profiling) bt_launch_finished(frame, number);
    return 0;
}
#endif

#define AT(pointer) \
    { .any = pointer }
#define TRY(call)                  \
    do {                           \
        int result = (call);       \
        if (result) return result; \
    } while (0)
#define LAUNCH(number, kernel, blocks, ...) TRY(launch(f, number, kernel, blocks, (word[4]){__VA_ARGS__}))

/* y = table[ids] * scale + x */
static int forward(bt_frame *f) {
    int64_t batch = f->sizes[BATCH];
    LAUNCH(0, LOOK_UP, batch, AT(f->arena), AT(f->weights + TOY_TABLE), AT(f->inputs[1]), AT(f->flags));
    LAUNCH(1, SCALE, batch, AT(f->arena), AT(f->weights + TOY_SCALE));
    LAUNCH(2, ADD, batch, AT(f->outputs[0]), AT(f->arena), AT(f->inputs[0]));
    return 0;
}

static int accumulate(bt_frame *f) {
    LAUNCH(0, ACCUMULATE, 4, AT(f->outputs[0]), AT(f->state + 256), AT(f->inputs[0]));
    return 0;
}

static int double_in_place(bt_frame *f) {
    LAUNCH(0, DOUBLE, 1, AT(f->outputs[0]), AT(f->inputs[0]), {f->sizes[BATCH] * (2 * f->sizes[SEQ] + 1)});
    return 0;
}

static int positives(bt_frame *f) {
    LAUNCH(0, KEEP, 1, AT(f->outputs[0]), AT(f->inputs[0]), {f->sizes[SEQ]}, AT(f->arena));
    TRY(bt_read(f, &f->sizes[KEPT], f->arena, 8));
    return f->sizes[KEPT] == 7 ? 1 + SEVEN_KEPT : 0;
}

static int negate(bt_frame *f) {
    LAUNCH(0, NEGATE, f->sizes[BATCH] * 3 * f->sizes[WIDTH], AT(f->outputs[0]), AT(f->inputs[0]));
    return 0;
}

static void bound(int64_t *sizes) { sizes[KEPT] = sizes[SEQ]; }

static int64_t arena_bytes(const int64_t *sizes) { return 16 * sizes[BATCH]; }

static void forward_extents(const int64_t *sizes, int64_t *e) { e[0] = sizes[BATCH], e[1] = 4; }

static void four(const int64_t *sizes, int64_t *e) { (void)sizes, e[0] = 4; }

static void scalar(const int64_t *sizes, int64_t *e) { (void)sizes, (void)e; }

static void kept(const int64_t *sizes, int64_t *e) { e[0] = sizes[KEPT]; }

static void negate_extents(const int64_t *sizes, int64_t *e) { e[0] = sizes[BATCH], e[1] = 3, e[2] = sizes[WIDTH]; }

#define TEXT(...) \
    (const char *const[]) { __VA_ARGS__ }
#define MAX(...) \
    (const int64_t[]) { __VA_ARGS__ }
#define RULE(DIM, SCALE, OFFSET) \
    { .dim = DIM, .scale = SCALE, .offset = OFFSET }
#define RULES(...) \
    (const bt_extent[]) { __VA_ARGS__ }
#define SPECS(...) \
    (const bt_tensor_spec[]) { __VA_ARGS__ }

static const bt_entry entries[] = {
    {"forward", 2, 1,
     SPECS({"x", 2, 32, 0, 2, TEXT("batch", "4"), MAX(256, 4), RULES(RULE(BATCH, 1, 0), RULE(-1, 1, 4))},
           {"ids", 0, 64, 0, 1, TEXT("batch"), MAX(256), RULES(RULE(BATCH, 1, 0))}),
     SPECS({"y", 2, 32, 0, 2, TEXT("batch", "4"), MAX(256, 4), NULL}), 3, TEXT("look_up", "scale", "add"), 0, bound,
     forward_extents, arena_bytes, forward, 0},
    {"accumulate", 1, 1, SPECS({"x", 2, 32, 0, 1, TEXT("4"), MAX(4), RULES(RULE(-1, 1, 4))}),
     SPECS({"total", 2, 32, 0, 1, TEXT("4"), MAX(4), NULL}), 1, TEXT("accumulate"), 0, bound, four, arena_bytes,
     accumulate, 0},
    {"double_in_place", 1, 1,
     SPECS({"x", 2, 32, 1, 2, TEXT("batch", "2*seq+1"), MAX(256, 201), RULES(RULE(BATCH, 1, 0), RULE(SEQ, 2, 1))}),
     SPECS({"sum", 2, 32, 0, 0, NULL, NULL, NULL}), 1, TEXT("double"), 0, bound, scalar, arena_bytes,
     double_in_place, 0},
    {"positives", 1, 1, SPECS({"x", 2, 32, 0, 1, TEXT("seq"), MAX(100), RULES(RULE(SEQ, 1, 0))}),
     SPECS({"kept", 2, 32, 0, 1, TEXT("u0"), MAX(100), NULL}), 1, TEXT("keep"), 1, bound, kept, arena_bytes,
     positives, 0},
    {"negate", 1, 1,
     SPECS({"x", 4, 16, 0, 3, TEXT("batch", "3", "width"), MAX(256, 3, 64),
            RULES(RULE(BATCH, 1, 0), RULE(-1, 1, 3), RULE(WIDTH, 1, 0))}),
     SPECS({"negated", 4, 16, 0, 3, TEXT("batch", "3", "width"), MAX(256, 3, 64), NULL}), 1, TEXT("negate"), 0, bound,
     negate_extents, arena_bytes, negate, 0},
};

const bt_program bt_the_program = {
    .precision = "fp32",
    .cpu_features = TEXT(TOY_FEATURE, NULL),
    .dim_count = 3,
    .size_count = SIZE_COUNT,
    .dims = (const bt_dim[]){{"batch", 1, 256, 1}, {"seq", 2, 100, 2}, {"width", 0, 64, 1}},
    .entries = entries,
    .check_count = 2,
    .check_messages = TEXT("input 'ids' has an index out of range", "the model asserts that kept != 7"),
    .archive_fingerprint = TOY_FINGERPRINT,
    .archive_bytes = TOY_FILE_BYTES,
    .archive_data_offset = TOY_DATA_OFFSET,
    .weight_count = 2,
    .weights = (const bt_weight[]){{"table", TOY_TABLE, 160}, {"scale", TOY_SCALE, 16}},
#ifdef TOY_STATELESS
    .entry_count = 1,
#else
    .entry_count = 5,
    .state_bytes = 512,
    .state_tensor_count = 1,
    .state_tensors = (const bt_state_tensor[]){{TOY_INITIAL, 256, 16}},
#endif
#ifdef TOY_GPU
    .target = "sm_90",
    .gpu_capability = TOY_GPU,
#ifdef TOY_OLDEST_DRIVER
    .oldest_driver = TOY_OLDEST_DRIVER,
#endif
    .gpu_kernel_count = KERNEL_COUNT,
    .gpu_kernels = kernels,
    .gpu_gather_kernel = GATHER,
#else
    .target = "x86-64-v2",
    .thread_scratch_bytes = 512,
#endif
};
