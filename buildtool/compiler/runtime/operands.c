/* Checks a call's tensors against the signature, and decides which of them kernels can use in place. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

/* Only a message needs to know whether a tensor is an input or an output. */
#define REFUSE(role, spec, reason, ...) \
    bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s '%s' " reason, role, (spec)->name, ##__VA_ARGS__)

static buildtool_status refuse_rank(const char *role, const bt_tensor_spec *spec, int32_t rank,
                                    buildtool_error *error) {
    char shape[256] = "";
    for (int32_t axis = 0; axis < spec->rank; axis++) {
        size_t used = strlen(shape);
        snprintf(shape + used, sizeof shape - used, "%s%s", axis ? ", " : "", spec->shape_text[axis]);
    }
    return REFUSE(role, spec, "has rank %d, but must have rank %d: [%s]", rank, spec->rank, shape);
}

static buildtool_status check_type(const char *role, const bt_tensor_spec *spec, const buildtool_tensor *tensor,
                                   buildtool_error *error) {
    if (tensor->dtype.code != spec->dtype_code || tensor->dtype.bits != spec->dtype_bits)
        return REFUSE(role, spec, "has dtype %s, but must have dtype %s",
                      bt_dtype_name(tensor->dtype.code, tensor->dtype.bits),
                      bt_dtype_name(spec->dtype_code, spec->dtype_bits));
    if (tensor->dtype.lanes != 1) return REFUSE(role, spec, "has dtype.lanes %d, but must have 1", tensor->dtype.lanes);
    if (tensor->ndim != spec->rank) return refuse_rank(role, spec, tensor->ndim, error);
    if (spec->rank && !tensor->shape) return REFUSE(role, spec, "has a NULL shape");
    return BUILDTOOL_OK;
}

#define REFUSE_EXTENT(reason, ...) \
    REFUSE("input", spec, "has size %" PRId64 " on axis %d" reason, extent, axis, __VA_ARGS__)

static buildtool_status bind_extent(buildtool_context *context, int32_t input, int32_t axis, int64_t extent,
                                    buildtool_error *error) {
    const bt_tensor_spec *spec = &context->entry->inputs[input];
    const bt_extent *rule = &spec->extents[axis];
    if (rule->dim < 0)
        return extent == rule->offset ? BUILDTOOL_OK : REFUSE_EXTENT(", but must have size %" PRId64, rule->offset);

    if (rule->factor_count) return BUILDTOOL_OK; /* checked once all dims are bound */

    const bt_dim *dim = &bt_the_program.dims[rule->dim];
    const char *text = spec->shape_text[axis];
    if (extent < 0 || extent < rule->scale * dim->min + rule->offset || extent > rule->scale * dim->max + rule->offset)
        return REFUSE_EXTENT(" (%s), but %s must be from %" PRId64 " to %" PRId64, text, dim->name, dim->min, dim->max);
    if ((extent - rule->offset) % rule->scale) return REFUSE_EXTENT(", which is not %s for any %s", text, dim->name);
    int64_t size = (extent - rule->offset) / rule->scale;
    if (dim->multiple_of > 1 && size % dim->multiple_of)
        return REFUSE_EXTENT(" (%s), but %s must be a multiple of %" PRId64, text, dim->name, dim->multiple_of);

    int64_t *bound = &context->frame.sizes[rule->dim];
    int32_t *bound_by = &context->bound_by[rule->dim];
    if (*bound_by < 0) {
        *bound = size;
        *bound_by = input;
    } else if (*bound != size) {
        return REFUSE_EXTENT(" (%s), but %s is %" PRId64 " in input '%s'", text, dim->name, *bound,
                             context->entry->inputs[*bound_by].name);
    }
    return BUILDTOOL_OK;
}

static buildtool_status check_product(const int64_t *sizes, const bt_tensor_spec *spec, int32_t axis, int64_t extent,
                                      buildtool_error *error) {
    const bt_extent *rule = &spec->extents[axis];
    if (!rule->factor_count) return BUILDTOOL_OK;
    int64_t product = rule->scale * sizes[rule->dim];
    for (int32_t i = 0; i < rule->factor_count; i++) product *= sizes[rule->factors[i]];
    if (extent == product + rule->offset) return BUILDTOOL_OK;
    return REFUSE_EXTENT(", but %s is %" PRId64, spec->shape_text[axis], product + rule->offset);
}

buildtool_status bt_bind_sizes(buildtool_context *context, const buildtool_call *call, buildtool_error *error) {
    BT_TRY(bt_entry_at(call->entry, &context->entry, error));
    const bt_entry *entry = context->entry;
    if (call->input_count != entry->input_count || call->output_count != entry->output_count)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s has %d inputs and %d outputs, but the call has %d and %d",
                       entry->name, entry->input_count, entry->output_count, call->input_count, call->output_count);
    if ((call->input_count && !call->inputs) || (call->output_count && !call->outputs))
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the call's inputs or outputs are NULL");

    /* A size that this entry does not use still gets a fixed value, so that equal calls have equal sizes. */
    int64_t *sizes = context->frame.sizes;
    memset(sizes, 0, (size_t)bt_the_program.size_count * sizeof *sizes);
    for (int32_t dim = 0; dim < bt_the_program.dim_count; dim++) {
        sizes[dim] = bt_the_program.dims[dim].min;
        context->bound_by[dim] = -1;
    }
    for (int32_t i = 0; i < entry->input_count; i++) {
        const buildtool_tensor *input = &call->inputs[i];
        BT_TRY(check_type("input", &entry->inputs[i], input, error));
        for (int32_t axis = 0; axis < input->ndim; axis++)
            BT_TRY(bind_extent(context, i, axis, input->shape[axis], error));
    }
    for (int32_t i = 0; i < entry->input_count; i++)
        for (int32_t axis = 0; axis < call->inputs[i].ndim; axis++)
            BT_TRY(check_product(sizes, &entry->inputs[i], axis, call->inputs[i].shape[axis], error));
    entry->bound_sizes(sizes);
    entry->output_extents(sizes, context->extents);
    return BUILDTOOL_OK;
}

static buildtool_status check_device(const buildtool_context *context, const char *role, const bt_tensor_spec *spec,
                                     bt_operand *operand, buildtool_error *error) {
    buildtool_device device = operand->tensor->device;
    const int32_t type = device.device_type;
    operand->on_host = type == BUILDTOOL_CPU || type == BUILDTOOL_CUDA_HOST || type == BUILDTOOL_ROCM_HOST;
    if (operand->on_host) return BUILDTOOL_OK;
    if (type != BUILDTOOL_CUDA && type != BUILDTOOL_CUDA_MANAGED && type != BUILDTOOL_ROCM)
        return REFUSE(role, spec, "has device type %d, which is neither the host (1), CUDA (2) nor ROCm (10)", type);
    if (bt_device_type != (type == BUILDTOOL_ROCM ? BUILDTOOL_ROCM : BUILDTOOL_CUDA))
        return REFUSE(role, spec, "is on %s GPU, but this package was built for %s",
                      bt_device_type == BUILDTOOL_CPU ? "a" : "another maker's", bt_the_program.target);
    if (type != BUILDTOOL_CUDA_MANAGED && device.device_id != context->model->options.device)
        return REFUSE(role, spec, "is on GPU %d, but the model is on GPU %d", device.device_id,
                      context->model->options.device);
    return BUILDTOOL_OK;
}

/* Works out an operand's length, density and span. Returns 0 if they overflow. */
static int measure(bt_operand *operand, int *repeats) {
    const buildtool_tensor *tensor = operand->tensor;
    int64_t element = tensor->dtype.bits / 8, count = 1, below = 0, above = element, bytes;
    int overflow = 0;
    operand->dense = 1;
    for (int32_t axis = tensor->ndim - 1; axis >= 0; axis--) {
        int64_t extent = tensor->shape[axis], stride = tensor->strides ? tensor->strides[axis] : count, reach;
        if (extent > 1) {
            operand->dense &= stride == count;
            *repeats |= stride == 0;
            overflow |= __builtin_mul_overflow(stride, extent - 1, &reach);
            overflow |= __builtin_mul_overflow(reach, element, &reach);
            int64_t *side = reach < 0 ? &below : &above;
            overflow |= __builtin_add_overflow(*side, reach, side);
        }
        overflow |= __builtin_mul_overflow(count, extent, &count);
    }
    overflow |= __builtin_mul_overflow(count, element, &bytes);
    uintptr_t first = (uintptr_t)tensor->data + tensor->byte_offset;
    operand->data = (char *)first;
    operand->bytes = (size_t)bytes;
    if (!count) {
        operand->dense = 1;
        operand->low = operand->high = 0;
        *repeats = 0;
        return 1;
    }
    operand->low = first + (uintptr_t)below;
    operand->high = first + (uintptr_t)above;
    return !overflow && operand->low <= first && first < operand->high;
}

static buildtool_status bind_operand(const buildtool_context *context, const char *role, const bt_tensor_spec *spec,
                                     const buildtool_tensor *tensor, bt_operand *operand, buildtool_error *error) {
    operand->tensor = tensor;
    BT_TRY(check_device(context, role, spec, operand, error));
    int repeats = 0, fits = measure(operand, &repeats);
    if (operand->bytes && !tensor->data) return REFUSE(role, spec, "has NULL data");
    if (!fits) return REFUSE(role, spec, "has strides that reach outside the address space");
    if (spec->written && repeats)
        return REFUSE(role, spec, "is changed in place, so it cannot be a broadcast view; pass a copy");

    int gpu = bt_device_type != BUILDTOOL_CPU;
    uintptr_t alignment = gpu ? BT_GPU_ALIGNMENT : spec->dtype_bits / 8u;
    /* An empty tensor is staged only so that kernels never see a null pointer. */
    operand->staged =
        !operand->dense || !operand->bytes || (uintptr_t)operand->data & (alignment - 1) || (gpu && operand->on_host);
    return BUILDTOOL_OK;
}

static int overlap(const bt_operand *a, const bt_operand *b) { return a->low < b->high && b->low < a->high; }

static buildtool_status bind_output(buildtool_context *context, const buildtool_call *call, int32_t index,
                                    const int64_t *extents, buildtool_error *error) {
    const bt_tensor_spec *spec = &context->entry->outputs[index];
    const buildtool_tensor *tensor = &call->outputs[index];
    BT_TRY(check_type("output", spec, tensor, error));
    for (int32_t axis = 0; axis < spec->rank; axis++)
        if (tensor->shape[axis] != extents[axis])
            return REFUSE("output", spec, "has size %" PRId64 " on axis %d, but these inputs need size %" PRId64,
                          tensor->shape[axis], axis, extents[axis]);
    bt_operand *outputs = context->operands + call->input_count, *operand = &outputs[index];
    BT_TRY(bind_operand(context, "output", spec, tensor, operand, error));
    if (!operand->dense) return REFUSE("output", spec, "must be dense and row-major");

    /* Kernels may write an output before they have finished reading the inputs. */
    for (int32_t i = 0; i < call->input_count; i++) operand->staged |= overlap(operand, &context->operands[i]);
    for (int32_t i = 0; i < index; i++)
        if (overlap(operand, &outputs[i]))
            return REFUSE("output", spec, "overlaps output '%s'", context->entry->outputs[i].name);
    return BUILDTOOL_OK;
}

/* The model was compiled as if its inputs were distinct, which matters once it changes one. */
static buildtool_status check_written_input(const buildtool_context *context, int32_t index, buildtool_error *error) {
    const bt_entry *entry = context->entry;
    const bt_operand *written = &context->operands[index];
    for (int32_t i = 0; i < entry->input_count; i++) {
        const bt_operand *other = &context->operands[i];
        /* Strided views may interleave without sharing an element. */
        int certain = (written->dense && other->dense) || written->data == other->data;
        if (i != index && overlap(written, other) && certain)
            return REFUSE("input", &entry->inputs[index], "is changed in place, so it cannot overlap input '%s'",
                          entry->inputs[i].name);
    }
    return BUILDTOOL_OK;
}

buildtool_status bt_bind_operands(buildtool_context *context, const buildtool_call *call, buildtool_error *error) {
    const bt_entry *entry = context->entry;
    for (int32_t i = 0; i < entry->input_count; i++)
        BT_TRY(bind_operand(context, "input", &entry->inputs[i], &call->inputs[i], &context->operands[i], error));
    for (int32_t i = 0; i < entry->input_count; i++)
        if (entry->inputs[i].written) BT_TRY(check_written_input(context, i, error));
    const int64_t *extents = context->extents;
    for (int32_t i = 0; i < entry->output_count; extents += entry->outputs[i++].rank)
        BT_TRY(bind_output(context, call, i, extents, error));

    context->staged_bytes = 0;
    for (int32_t i = 0; i < entry->input_count + entry->output_count; i++) {
        bt_operand *operand = &context->operands[i];
        if (!operand->staged) continue;
        operand->staged_offset = context->staged_bytes;
        size_t room = bt_round_up(operand->bytes ? operand->bytes : 1, BT_BLOCK_ALIGNMENT);
        if (__builtin_add_overflow(context->staged_bytes, room, &context->staged_bytes))
            return bt_no_memory(error, "copies of the inputs");
    }
    return BUILDTOOL_OK;
}

void bt_point_at_operands(buildtool_context *context) {
    const bt_entry *entry = context->entry;
    for (int32_t i = 0; i < entry->input_count + entry->output_count; i++) {
        const bt_operand *operand = &context->operands[i];
        context->pointers[i] = operand->staged ? context->staging.data + operand->staged_offset : operand->data;
    }
    context->frame.inputs = context->pointers;
    context->frame.outputs = context->pointers + entry->input_count;
}

void bt_settle_outputs(buildtool_context *context) {
    const bt_entry *entry = context->entry;
    if (!entry->depends_on_data) return;
    entry->output_extents(context->frame.sizes, context->extents);
    const int64_t *extent = context->extents;
    for (int32_t i = 0; i < entry->output_count; i++) {
        bt_operand *operand = &context->operands[entry->input_count + i];
        operand->bytes = operand->tensor->dtype.bits / 8u;
        for (int32_t axis = 0; axis < operand->tensor->ndim; axis++) {
            operand->tensor->shape[axis] = *extent;
            operand->bytes *= (size_t)*extent++;
        }
    }
}
