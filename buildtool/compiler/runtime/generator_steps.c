/* Calls the package's generating entries. frontend/generation/steps.py declares their inputs. */
#include <string.h>

#include "generator.h"

enum { DRAW_WORDS = sizeof(bt_draw) / sizeof(int32_t) };

static buildtool_tensor tensor_of(const bt_tensor_spec *spec, void *data, int64_t *shape) {
    return (buildtool_tensor){
        data, {BUILDTOOL_CPU, 0}, spec->rank, {spec->dtype_code, spec->dtype_bits, 1}, shape, NULL, 0};
}

/* What a step may take. An entry's own inputs are some of these, with their names. */
typedef struct {
    const char *name;
    void *data;
    int64_t shape[2];
    int is_on_device;
} step_input;

static buildtool_device device_of(const buildtool_generator *generator) {
    return (buildtool_device){bt_device_type, generator->context->model->options.device};
}

static void pick_inputs(const buildtool_generator *generator, const bt_entry *entry, step_input *offered, size_t count,
                        buildtool_tensor *inputs) {
    for (int32_t i = 0; i < entry->input_count; i++)
        for (step_input *each = offered; each < offered + count; each++) {
            if (strcmp(each->name, entry->inputs[i].name)) continue;
            inputs[i] = tensor_of(&entry->inputs[i], each->data, each->shape);
            if (!each->is_on_device) break;
            inputs[i].device = device_of(generator);
            each->shape[1] = entry->inputs[i].max_shape[1];
        }
}

/* A table's width takes few values, since a GPU records a graph for each. */
static int64_t width_for(int32_t tokens, int32_t most_pages) {
    int64_t width = 4;
    while (width * bt_the_generation.page_tokens < tokens) width *= 2;
    return width < most_pages ? width : most_pages;
}

static void fill_row(int64_t *row, int64_t width, const int64_t *pages, int32_t count) {
    for (int64_t at = 0; at < width; at++) row[at] = at < count ? pages[at] : 0;
}

static void fill_tables(buildtool_generator *g, int32_t count, int32_t tokens, int64_t *width, int64_t *encoder_width) {
    int32_t longest = 0, longest_encoded = 0;
    for (int32_t i = 0; i < count; i++) {
        if (g->members[i]->length > longest) longest = g->members[i]->length;
        if (g->members[i]->encoder_length > longest_encoded) longest_encoded = g->members[i]->encoder_length;
    }
    *width = width_for(longest + tokens, bt_the_generation.table_pages);
    *encoder_width = width_for(longest_encoded, bt_the_generation.encoder_pages);
    for (int32_t i = 0; i < count; i++) {
        const buildtool_sequence *member = g->members[i];
        g->starts[i] = member->length;
        g->encoder_lengths[i] = member->encoder_length;
        fill_row(g->table + i * *width, *width, member->pages, member->page_count);
        fill_row(g->encoder_table + i * *encoder_width, *encoder_width, member->encoder_pages,
                 member->encoder_page_count);
    }
}

static buildtool_status run_entry(buildtool_generator *generator, int32_t number, const buildtool_tensor *inputs,
                                  buildtool_tensor *outputs, buildtool_error *error) {
    const buildtool_call call = {.size = sizeof call,
                                 .entry = number,
                                 .inputs = inputs,
                                 .input_count = bt_the_program.entries[number].input_count,
                                 .outputs = outputs,
                                 .output_count = bt_the_program.entries[number].output_count};
    return bt_run_impl(generator->context, &call, error);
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

    if (logits) {
        memset(generator->draws, 0, (size_t)rows * sizeof *generator->draws);
        memset(generator->rules, 0, (size_t)rows * sizeof *generator->rules);
    }
    int64_t width, encoder_width;
    fill_tables(generator, count, tokens, &width, &encoder_width);
    BT_TRY(bt_reserve_slots(generator, count, error));

    step_input offered[] = {
        {"tokens", generator->tokens, {count, tokens}, 0},
        {"starts", generator->starts, {count}, 0},
        {"table", generator->table, {count, width}, 0},
        {"cache", generator->cache.data, {generator->cache.capacity}, 1},
        {"wanted", wanted, {rows}, 0},
        {"draws", generator->draws, {rows, DRAW_WORDS}, 0},
        {"encoder_table", generator->encoder_table, {count, encoder_width}, 0},
        {"encoder_lengths", generator->encoder_lengths, {count}, 0},
        {"slots", generator->slots, {count, 2}, 0},
        {"state", generator->state.data, {generator->state.capacity}, 1},
        {"rules", generator->rules, {rows}, 0},
    };
    buildtool_tensor inputs[sizeof offered / sizeof *offered], outputs[2];
    pick_inputs(generator, entry, offered, sizeof offered / sizeof *offered, inputs);
    int64_t shape[] = {rows, bt_the_generation.vocabulary};
    outputs[0] = tensor_of(entry->outputs, logits ? logits : generator->logits, shape);
    const int samples = generator->device_logits != NULL; /* a GPU's steps do, and have one more output */
    if (samples) {
        outputs[1] = tensor_of(&entry->outputs[1], generator->chosen, shape);
        outputs[1].device = device_of(generator);
        if (!logits) outputs[0].data = generator->device_logits, outputs[0].device = device_of(generator);
    }

    const buildtool_status status = run_entry(generator, number, inputs, outputs, error);
    bt_settle_slots(generator, count, !status);
    if (status) return status;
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

/* Tokens give a key each, and any other input has a fixed shape. The run checks the rest. */
static buildtool_status count_keys(const bt_tensor_spec *spec, const buildtool_tensor *input, int32_t *keys,
                                   buildtool_error *error) {
    *keys = bt_the_generation.max_encoder_length;
    if (spec->dtype_code != BUILDTOOL_INT) return BUILDTOOL_OK;
    if (input->ndim != 2 || !input->shape)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s must have the shape [1, tokens]", spec->name);
    if (input->shape[1] < 1 || input->shape[1] > *keys)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s has %lld tokens, and must have from 1 to max_encoder_length, "
                       "which is %d", spec->name, (long long)input->shape[1], *keys);
    *keys = (int32_t)input->shape[1];
    return BUILDTOOL_OK;
}

buildtool_status bt_encode(buildtool_sequence *sequence, const buildtool_tensor *input, buildtool_error *error) {
    buildtool_generator *generator = sequence->generator;
    const bt_entry *entry = &bt_the_program.entries[bt_the_generation.encode_entry];
    int32_t keys;
    BT_TRY(count_keys(entry->inputs, input, &keys, error));
    BT_TRY(bt_reserve_encoder_pages(sequence, keys, error));
    step_input offered[] = {
        {"encoder_table", sequence->encoder_pages, {sequence->encoder_page_count}, 0},
        {"cache", generator->cache.data, {generator->cache.capacity}, 1},
    };
    buildtool_tensor inputs[3] = {*input};
    pick_inputs(generator, entry, offered, 2, inputs);
    int64_t stored, one = 1;
    buildtool_tensor output = tensor_of(entry->outputs, &stored, &one);
    buildtool_status status = run_entry(generator, bt_the_generation.encode_entry, inputs, &output, error);
    if (!status && stored != keys)
        status = bt_fail(error, BUILDTOOL_CHECK_FAILED, "the encoder gives %lld keys, not %d", (long long)stored, keys);
    if (status) bt_release_encoder_pages(sequence);
    return status;
}

/* ---- Appending given tokens ---- */

static buildtool_status append_in_chunks(const buildtool_addition *addition, buildtool_error *error) {
    const int has_rows = addition->logits && addition->all_logits;
    const int32_t chunk = has_rows ? bt_the_generation.most_logits : bt_the_generation.chunk;
    for (int32_t done = 0, count; done < addition->token_count; done += count) {
        const int32_t left = addition->token_count - done;
        count = left < bt_the_generation.fewest_tokens ? 1 : left < chunk ? left : chunk;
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
    BT_TRY(bt_check_tokens(addition->sequence, addition->tokens, addition->token_count, 0, error));
    BT_TRY(bt_reserve_pages(addition->sequence, addition->token_count, error));
    const bt_mark before = bt_set_mark(addition->sequence);
    const buildtool_status status = addition->token_count > 1 ? append_in_chunks(addition, error) : BUILDTOOL_OK;
    bt_end_mark(addition->sequence, before, status);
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
