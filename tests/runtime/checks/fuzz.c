/* Feeds bytes to the archive reader and to a call's arguments: libFuzzer's, or else seeded random ones. */
#include "checks.h"

#include "runtime.h"

#define POOL_BYTES (1 << 22)

typedef struct {
    const uint8_t *next, *end;
} source;

static int64_t take(source *from, int bytes) {
    uint64_t value = 0;
    while (bytes-- && from->next < from->end) value = value << 8 | *from->next++;
    return (int64_t)value;
}

/* Usually the sensible value, so that calls get past the first checks. */
static int64_t usually(source *from, int64_t sensible) {
    static const int64_t extremes[] = {0, -1, 1, 2, 255, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
    int64_t choice = take(from, 1);
    return choice < 247 ? sensible : extremes[choice - 247];
}

static buildtool_model *model;
static buildtool_context *context;
static char *archive, *pool;
static long accepted;

static void fuzz_archive(source *from) {
    size_t whole = bt_the_program.archive_bytes,
           bytes = take(from, 1) < 200 ? whole : (size_t)take(from, 3) % (whole + 9);
    char *copy = calloc(bytes + !bytes, 1);
    memcpy(copy, archive, bytes < whole ? bytes : whole);
    for (int64_t edits = take(from, 1) % 4; edits-- && bytes;) {
        size_t reach = take(from, 1) < 160 && bytes > 256 ? 256 : bytes;
        size_t at = (size_t)take(from, 3) % reach;
        copy[at] = (char)take(from, 1);
    }
    buildtool_error error = {""};
    buildtool_status status = bt_check_archive("fuzzed", copy, bytes, 1, &error);
    int intact = bytes == whole && !memcmp(copy, archive, whole);
    EXPECT(intact ? !status : status == BUILDTOOL_BAD_ARCHIVE && *error.message);
    free(copy);
}

/* The runtime cannot know how large a caller's buffer is, so strides stay inside the pool or else overflow. */
static void fuzz_tensor(source *from, const buildtool_tensor_info *info, int64_t size, int input,
                        buildtool_tensor *tensor, int64_t *shape, int64_t *strides) {
    *tensor = (buildtool_tensor){
        .data = usually(from, 1) ? pool + POOL_BYTES / 2 : NULL,
        .device = {(int32_t)usually(from, take(from, 1) % 4 ? DEVICE : BUILDTOOL_CPU), (int32_t)usually(from, 0)},
        .ndim = (int32_t)usually(from, info->ndim),
        .dtype = {(uint8_t)usually(from, info->dtype.code), (uint8_t)usually(from, info->dtype.bits), 1},
        .shape = usually(from, 1) ? shape : NULL,
        .strides = take(from, 1) < (input ? 128 : 250) ? NULL : strides,
        .byte_offset = (uint64_t)take(from, 2),
    };
    for (int32_t axis = 0; axis < info->ndim; axis++) {
        const char *text = info->shape_text[axis];
        shape[axis] = usually(from, strchr(text, '*') ? 2 * size + 1 : atoi(text) ? atoi(text) : size);
        int64_t stride = take(from, 1);
        strides[axis] = stride == 255 ? INT64_MAX : stride == 254 ? INT64_MIN : stride - 100;
    }
}

static void fuzz_call(source *from) {
    buildtool_entry_info entry = {.size = sizeof entry};
    int32_t index = (int32_t)(take(from, 1) % ENTRY_COUNT);
    EXPECT(!toy_describe_entry(index, &entry, NULL));
    buildtool_tensor tensors[3];
    int64_t shapes[3][3], strides[3][3], size = take(from, 1) % 40;
    for (int32_t i = 0; i <= entry.input_count; i++) {
        buildtool_tensor_info info = {.size = sizeof info};
        int input = i < entry.input_count;
        EXPECT(!(input ? toy_describe_input(index, i, &info, NULL) : toy_describe_output(index, 0, &info, NULL)));
        fuzz_tensor(from, &info, size, input, &tensors[i], shapes[i], strides[i]);
    }
    double seconds[3];
    buildtool_call call = {
        .size = usually(from, 1) ? sizeof call : (uint32_t)take(from, 1) % sizeof call,
        .entry = take(from, 1) < 250 ? index : ENTRY_COUNT,
        .inputs = usually(from, 1) ? tensors : NULL,
        .outputs = usually(from, 1) ? tensors + entry.input_count : NULL,
        .input_count = (int32_t)usually(from, entry.input_count),
        .output_count = (int32_t)usually(from, 1),
        .flags = (uint64_t)usually(from, BUILDTOOL_WAIT),
        .launch_seconds = take(from, 1) < 250 ? NULL : seconds,
    };
    if (take(from, 1) % 2) toy_output_shapes(context, &call, NULL);
    buildtool_error error = {""};
    buildtool_status status = toy_run(context, &call, &error);
    EXPECT(!status || (*error.message && status != BUILDTOOL_DEVICE_FAILED));
    accepted += !status;
    toy_wait(context, NULL);

    static forward_call sound;
    prepare_forward(&sound, 3);
    EXPECT(!toy_run(context, &sound.call, NULL) && scale_seen(&sound) == 2);
}

static void set_up(void) {
    buildtool_model_options options = {.size = sizeof options, .threads = 1};
    EXPECT(!toy_model_open(weights, &options, &model, NULL) && !toy_context_create(model, NULL, &context, NULL));
    pool = calloc(POOL_BYTES, 1);
    archive = malloc(bt_the_program.archive_bytes);
    FILE *file = fopen(weights, "rb");
    EXPECT(file && fread(archive, bt_the_program.archive_bytes, 1, file) == 1 && !fclose(file));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    if (!model) {
        if (!weights) weights = getenv("TOY_WEIGHTS");
        plug_in_driver();
        set_up();
    }
    source from = {data, data + bytes};
    if (take(&from, 1) % 4)
        fuzz_call(&from);
    else
        fuzz_archive(&from);
    return 0;
}

void check_fuzzing(long cases) {
    uint64_t random = 1;
    for (long i = 0; i < cases; i++) {
        uint8_t data[128];
        for (size_t byte = 0; byte < sizeof data; byte++) data[byte] = (uint8_t)(next_random(&random) >> 16);
        LLVMFuzzerTestOneInput(data, sizeof data);
    }
    EXPECT(accepted > cases / 20 && accepted < cases * 3 / 4);
    EXPECT(!toy_context_destroy(context, NULL) && !toy_model_close(model, NULL));
    free(pool);
    free(archive);
    printf("%ld cases, %ld of them calls that ran\n", cases, accepted);
}
