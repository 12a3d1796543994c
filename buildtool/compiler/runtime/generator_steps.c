/* Calls the package's two generating entries. frontend/generation/steps.py declares their inputs. */
#include <string.h>

#include "generator.h"

enum { TOKENS, STARTS, TABLE, CACHE, WANTED, INPUTS };
enum { DRAW_WORDS = sizeof(bt_draw) / sizeof(int32_t) };

static buildtool_tensor tensor_of(const bt_tensor_spec *spec, void *data, int64_t *shape) {
    return (buildtool_tensor){
        data, {BUILDTOOL_CPU, 0}, spec->rank, {spec->dtype_code, spec->dtype_bits, 1}, shape, NULL, 0};
}

/* Returns the table's width. It takes few values, since a GPU records a graph for each. */
static int64_t fill_table(buildtool_generator *generator, int32_t count, int32_t tokens) {
    int64_t width = 4;
    for (int32_t i = 0; i < count; i++)
        while (width * bt_the_generation.page_tokens < generator->members[i]->length + tokens) width *= 2;
    if (width > bt_the_generation.table_pages) width = bt_the_generation.table_pages;
    for (int32_t i = 0; i < count; i++) {
        const buildtool_sequence *member = generator->members[i];
        generator->starts[i] = member->length;
        for (int64_t at = 0; at < width; at++)
            generator->table[i * width + at] = at < member->page_count ? member->pages[at] : 0;
    }
    return width;
}

static void sample_on_host(buildtool_generator *generator, int32_t rows) {
    /* A head may be wider than the embedding, and such a token could not be fed back. */
    const int32_t width = bt_the_generation.vocabulary, limit = bt_the_generation.token_limit;
    for (int32_t row = 0; row < rows; row++)
        generator->chosen[row] = bt_sample(generator->logits + (size_t)row * (size_t)width, width < limit ? width : limit,
                                           &generator->draws[row], generator->candidates);
}

static buildtool_status run_step(buildtool_generator *generator, int32_t count, int32_t tokens, int32_t rows,
                                 float *logits, buildtool_error *error) {
    const int32_t number = tokens > 1   ? bt_the_generation.prefill_entry
                           : count == 1 ? bt_the_generation.decode_one_entry
                                        : bt_the_generation.decode_entry;
    const bt_entry *entry = &bt_the_program.entries[number];
    int64_t *wanted = generator->tokens + count * tokens;
    for (int32_t row = 0; tokens > 1 && row < rows; row++) wanted[row] = tokens - rows + row;

    void *data[INPUTS] = {generator->tokens, generator->starts, generator->table, generator->cache.data, wanted};
    int64_t shapes[INPUTS][2] = {{count, tokens},
                                 {count},
                                 {count, fill_table(generator, count, tokens)},
                                 {generator->cache.capacity, entry->inputs[CACHE].max_shape[1]},
                                 {rows}};
    /* A GPU's steps have one more input and one more output, last of all, with which they sample. */
    const int32_t samples = generator->device_logits != NULL, own = entry->input_count - samples;
    const buildtool_device device = {bt_device_type, generator->context->model->options.device};
    buildtool_tensor inputs[INPUTS + 1], outputs[2];
    for (int32_t i = 0; i < own; i++) inputs[i] = tensor_of(&entry->inputs[i], data[i], shapes[i]);
    inputs[CACHE].device = device;
    int64_t logits_shape[] = {rows, bt_the_generation.vocabulary}, draws_shape[] = {rows, DRAW_WORDS};
    outputs[0] = tensor_of(entry->outputs, logits ? logits : generator->logits, logits_shape);
    if (samples) {
        if (logits) memset(generator->draws, 0, (size_t)rows * sizeof(bt_draw));
        else outputs[0].data = generator->device_logits, outputs[0].device = device;
        inputs[own] = tensor_of(&entry->inputs[own], generator->draws, draws_shape);
        outputs[1] = tensor_of(&entry->outputs[1], generator->chosen, draws_shape);
    }

    const buildtool_call call = {.size = sizeof call,
                                 .entry = number,
                                 .inputs = inputs,
                                 .input_count = entry->input_count,
                                 .outputs = outputs,
                                 .output_count = entry->output_count};
    BT_TRY(bt_run_impl(generator->context, &call, error));
    if (!logits && !samples) sample_on_host(generator, rows);
    for (int32_t i = 0; i < count; i++) generator->members[i]->length += tokens;
    return BUILDTOOL_OK;
}

buildtool_status bt_prefill(buildtool_sequence *sequence, const int32_t *tokens, int32_t count, int32_t rows,
                            float *logits, buildtool_error *error) {
    buildtool_generator *generator = sequence->generator;
    generator->members[0] = sequence;
    for (int32_t i = 0; i < count; i++) generator->tokens[i] = tokens[i];
    return run_step(generator, 1, count, rows, logits, error);
}

buildtool_status bt_decode(buildtool_generator *generator, int32_t count, float *logits, buildtool_error *error) {
    return run_step(generator, count, 1, count, logits, error);
}

/* ---- Appending given tokens ---- */

static buildtool_status append_in_chunks(const buildtool_addition *addition, buildtool_error *error) {
    const int has_rows = addition->logits && addition->all_logits;
    const int32_t chunk = has_rows ? bt_the_generation.most_logits : bt_the_generation.chunk;
    for (int32_t done = 0; done < addition->token_count; done += chunk) {
        const int32_t left = addition->token_count - done, count = left < chunk ? left : chunk;
        float *logits = has_rows ? addition->logits + (size_t)done * (size_t)bt_the_generation.vocabulary
                        : count == left ? addition->logits
                                        : NULL;
        addition->sequence->generator->draws[0] = (bt_draw){0};
        BT_TRY(bt_prefill(addition->sequence, addition->tokens + done, count, has_rows ? count : 1, logits, error));
    }
    return BUILDTOOL_OK;
}

/* The caller's array has the stride of the caller's own header. */
static buildtool_addition *addition_at(buildtool_addition *additions, int32_t index) {
    return (buildtool_addition *)((char *)additions + (size_t)index * additions->size);
}

static buildtool_status check_additions(buildtool_addition *additions, int32_t count, buildtool_error *error) {
    if (!additions) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "additions is NULL");
    for (int32_t i = 0; i < count; i++) {
        buildtool_addition copy;
        BT_TRY(bt_copy_in(&copy, sizeof copy, addition_at(additions, i), sizeof copy, "an addition", error));
        if (!copy.sequence) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the sequence of addition %d is NULL", i);
        if (copy.sequence->generator != additions->sequence->generator)
            return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the sequences belong to different generators");
        for (int32_t earlier = 0; earlier < i; earlier++)
            if (addition_at(additions, earlier)->sequence == copy.sequence)
                return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "additions %d and %d have the same sequence", earlier, i);
    }
    return BUILDTOOL_OK;
}

static int awaits_decoding(const buildtool_addition *addition) {
    return !addition->status && addition->token_count == 1;
}

/* One shared step, for as many of the additions from `*next` on as it takes. */
static buildtool_status decode_some(buildtool_addition *additions, int32_t count, int32_t *next,
                                    buildtool_error *error) {
    buildtool_generator *generator = additions->sequence->generator;
    const int32_t first = *next;
    int32_t members = 0;
    for (; *next < count && members < bt_the_generation.max_sequences; ++*next) {
        const buildtool_addition *addition = addition_at(additions, *next);
        if (!awaits_decoding(addition)) continue;
        generator->tokens[members] = addition->tokens[0];
        generator->members[members++] = addition->sequence;
    }
    const buildtool_status status = members ? bt_decode(generator, members, generator->logits, error) : BUILDTOOL_OK;
    const size_t width = (size_t)bt_the_generation.vocabulary;
    const float *row = generator->logits;
    for (int32_t i = first; i < *next; i++) {
        buildtool_addition *addition = addition_at(additions, i);
        if (!awaits_decoding(addition)) continue;
        if ((addition->status = status))
            bt_truncate(addition->sequence, addition->sequence->length);
        else if (addition->logits)
            memcpy(addition->logits, row, width * sizeof *row);
        row += width;
    }
    return status;
}

static buildtool_status begin_addition(const buildtool_addition *addition, buildtool_error *error) {
    const int32_t before = addition->sequence->length;
    BT_TRY(bt_check_tokens(addition->sequence, addition->tokens, addition->token_count, error));
    BT_TRY(bt_reserve_pages(addition->sequence, addition->token_count, error));
    const buildtool_status status = addition->token_count > 1 ? append_in_chunks(addition, error) : BUILDTOOL_OK;
    if (status) bt_truncate(addition->sequence, before);
    return status;
}

buildtool_status bt_append_impl(buildtool_addition *additions, int32_t count, buildtool_error *error) {
    if (count <= 0) return count ? bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "count is %d", count) : BUILDTOOL_OK;
    BT_TRY(check_additions(additions, count, error));
    buildtool_generator *generator = additions->sequence->generator;
    BT_TRY(bt_take_turn(generator, error));
    buildtool_status first = BUILDTOOL_OK;
    for (int32_t i = 0; i < count; i++) {
        buildtool_addition *addition = addition_at(additions, i);
        addition->status = begin_addition(addition, first ? NULL : error);
        if (!first) first = addition->status;
    }
    for (int32_t next = 0; next < count;) {
        const buildtool_status status = decode_some(additions, count, &next, first ? NULL : error);
        if (!first) first = status;
    }
    return bt_end_turn(generator, first);
}
