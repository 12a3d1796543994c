/* What the runtime's own files share. A function that returns a status has written `error` when it fails. */
#ifndef BT_RUNTIME_H
#define BT_RUNTIME_H

#include <stdatomic.h>

#include "api_types.h"
#include "program.h"

/* exports.c forwards each of a package's symbols to one of these. */
#define BT_API(name) bt_##name##_impl
#include "api_functions.h"
#undef BT_API

extern const char bt_package_name[], bt_package_version[];

/* ---- support.c ---- */

#define BT_TRY(call)                         \
    do {                                     \
        buildtool_status bt_status = (call); \
        if (bt_status) return bt_status;     \
    } while (0)

/* Where a field ends: the least `size` of a struct that has it. */
#define BT_END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

__attribute__((format(printf, 3, 4), cold)) buildtool_status bt_fail(buildtool_error *error, buildtool_status status,
                                                                     const char *format, ...);
buildtool_status bt_no_memory(buildtool_error *error, const char *purpose);

double bt_seconds_now(void);

/* Copies a caller's sized struct into ours, which may be older or newer than it. NULL gives the defaults. */
buildtool_status bt_copy_in(void *ours, size_t size, const void *theirs, size_t least, const char *what,
                            buildtool_error *error);
buildtool_status bt_copy_out(void *theirs, const void *ours, size_t size, size_t least, buildtool_error *error);

/* Memory that only grows, and forgets its contents when it does. */
typedef struct {
    char *data;
    size_t bytes;
} bt_block;

buildtool_status bt_reserve_host(bt_block *block, size_t bytes, const char *purpose, buildtool_error *error);
void bt_release_host(bt_block *block);

static inline size_t bt_round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

/* ---- cpu_features.c ---- */

buildtool_status bt_check_cpu(buildtool_error *error);

/* ---- describe.c ---- */

buildtool_status bt_entry_at(int32_t index, const bt_entry **entry, buildtool_error *error);
const char *bt_dtype_name(uint8_t code, uint8_t bits);

/* ---- archive.c ---- */

/* Maps all `archive_bytes` of an archive that fits this program. */
buildtool_status bt_map_archive(const char *path, int check_data, const char **mapping, buildtool_error *error);
buildtool_status bt_check_archive(const char *path, const char *content, uint64_t bytes, int check_data,
                                  buildtool_error *error);

/* The weights as the kernels read them: the archive, or what was folded from it. */
static inline uint64_t bt_weights_start(void) {
    return bt_the_program.fold ? bt_the_program.folded_data_offset : bt_the_program.archive_data_offset;
}
static inline uint64_t bt_weights_end(void) {
    return bt_the_program.fold ? bt_the_program.folded_bytes : bt_the_program.archive_bytes;
}
void bt_unmap_weights(const char *mapping);

/* ---- folding.c ---- */

/* Replaces a mapped archive with the weights folded from it. The archive is unmapped even on failure. */
buildtool_status bt_fold_weights(const char **mapping, int threads, buildtool_error *error);

/* ---- model.c ---- */

/* One version of a model's weights. It outlives an update for as long as a run uses it. */
typedef struct {
    _Atomic int references;
    const char *base; /* see bt_frame.weights */
} bt_weights;

struct buildtool_model {
    _Atomic int references; /* the caller's, and one for each context and buffer */
    buildtool_model_options options;
    bt_weights *weights;
    struct bt_gpu *gpu;
};

bt_weights *bt_acquire_weights(buildtool_model *model);
void bt_release_weights(buildtool_model *model, bt_weights *weights);
void bt_release_model(buildtool_model *model);

/* ---- operands.c ---- */

/* One of a call's tensors, once it has been checked. */
typedef struct {
    const buildtool_tensor *tensor;
    char *data;           /* its first element */
    size_t bytes;         /* that it would take if it were dense */
    uintptr_t low, high;  /* the addresses it spans */
    int dense, on_host;
    int staged;           /* kernels cannot use it where it is, so they get a copy */
    size_t staged_offset; /* of that copy */
} bt_operand;

struct buildtool_context {
    bt_frame frame; /* first, so that a frame leads back to its context */
    buildtool_model *model;
    buildtool_context_options options;
    atomic_flag busy;
    /* These describe the current call, and have room for any entry's. The inputs come before the outputs. */
    const bt_entry *entry;
    bt_operand *operands;
    void **pointers;
    int64_t *extents;
    int32_t *bound_by; /* for each dim, the input that gave it its size */
    size_t staged_bytes;
    bt_block arena, state, staging; /* on the model's device */
    const buildtool_call *call; /* during a run */
    double next_poll;           /* when its `should_stop` is due; 0 until the first loop */
    /* CPU profiling */
    double *launch_seconds, last_launch_time;
};

/* Sets the context's entry, sizes and output extents from the inputs' shapes. */
buildtool_status bt_bind_sizes(buildtool_context *context, const buildtool_call *call, buildtool_error *error);
/* Then fills in the operands, and plans the staging area. */
buildtool_status bt_bind_operands(buildtool_context *context, const buildtool_call *call, buildtool_error *error);
/* Points the frame at each operand, or at its place in the staging area. */
void bt_point_at_operands(buildtool_context *context);
/* After a run, gives the outputs the shapes and lengths that data decided. */
void bt_settle_outputs(buildtool_context *context);

/* ---- context.c ---- */

buildtool_status bt_report_check(int32_t check, buildtool_error *error);
/* Reports the first check that a kernel flagged, and clears them all. */
buildtool_status bt_collect_flags(bt_frame *frame, buildtool_error *error);

/* ---- views.c ---- */

/* A tensor's axes, with those merged that can be. No axis has extent 1, so 64 are enough for any tensor. */
typedef struct {
    int rank;
    int64_t element_bytes, extents[64], strides[64]; /* the strides are in bytes */
} bt_view;

void bt_view_of(const buildtool_tensor *tensor, bt_view *view);

/* Calls `visit` for each contiguous piece of an operand, with that piece's place in a dense copy, until one fails. */
typedef int (*bt_visitor)(void *state, char *piece, char *dense, size_t bytes);
int bt_visit_pieces(const bt_operand *operand, char *dense, bt_visitor visit, void *state);

/* Between an operand in host memory and a dense copy. */
void bt_pack(const bt_operand *operand, char *dense);
void bt_unpack(const bt_operand *operand, char *dense);

/* ---- The device: cpu.c, or the gpu_ files. Closing and detaching also undo a part that failed. ---- */

extern const int32_t bt_device_type;

buildtool_status bt_device_open(buildtool_model *model, buildtool_error *error);
void bt_device_close(buildtool_model *model);
buildtool_status bt_device_allocate(buildtool_model *model, size_t bytes, void **data, buildtool_error *error);
void bt_device_free(buildtool_model *model, void *data);
/* Host memory that kernels reach at the same address. */
buildtool_status bt_device_allocate_mapped(buildtool_model *model, size_t bytes, void **data, buildtool_error *error);
void bt_device_free_mapped(buildtool_model *model, void *data);
/* Takes over the mapping, even when it fails. */
buildtool_status bt_device_place_weights(buildtool_model *model, const char *mapping, const char **base,
                                         buildtool_error *error);
void bt_device_drop_weights(buildtool_model *model, const char *base);

buildtool_status bt_device_attach(buildtool_context *context, buildtool_error *error);
void bt_device_detach(buildtool_context *context);
buildtool_status bt_device_load_state(buildtool_context *context, buildtool_error *error);
/* Within the device's memory. It returns when the copy is done. */
buildtool_status bt_device_copy(buildtool_context *context, void *to, const void *from, size_t bytes,
                                buildtool_error *error);
buildtool_status bt_device_execute(buildtool_context *context, const buildtool_call *call, buildtool_error *error);
buildtool_status bt_device_finish(buildtool_context *context, buildtool_error *error);

#endif
