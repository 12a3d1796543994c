/* Generators and sequences: their lifetime, and the turns that threads take with them. */
#include "generator.h"

#include <stdlib.h>
#include <unistd.h>

buildtool_status bt_describe_generation_impl(buildtool_generation_info *info, buildtool_error *error) {
    const bt_generation *g = &bt_the_generation;
    buildtool_generation_info ours = {
        .max_length = g->max_length,
        .max_sequences = g->max_sequences,
        .vocabulary = g->vocabulary,
        .page_tokens = g->page_tokens,
        .stop_count = g->stop_count,
        .stop = g->stop,
        .first_entry = g->first_entry,
        .first_dim = g->first_dim,
        .is_recurrent = g->state_bytes > 0,
        .encoder_entry = g->encode_entry,
        .start_token = g->start_token,
        .max_encoder_length = g->max_encoder_length,
    };
    return bt_copy_out(info, &ours, sizeof ours, BT_END_OF(buildtool_generation_info, max_encoder_length), error);
}

buildtool_status bt_take_turn(buildtool_generator *generator, buildtool_error *error) {
    if (generator->process != getpid())
        return bt_fail(error, BUILDTOOL_BUSY,
                       "this generator and its sequences belong to the process that forked this one");
    pthread_mutex_lock(&generator->lock);
    for (const uint64_t ticket = generator->next_ticket++; generator->serving != ticket;)
        pthread_cond_wait(&generator->turn_ended, &generator->lock);
    pthread_mutex_unlock(&generator->lock);
    return BUILDTOOL_OK;
}

buildtool_status bt_end_turn(buildtool_generator *generator, buildtool_status status) {
    pthread_mutex_lock(&generator->lock);
    generator->serving++;
    pthread_cond_broadcast(&generator->turn_ended);
    pthread_mutex_unlock(&generator->lock);
    return status;
}

static void destroy(buildtool_generator *generator) {
    bt_free_kv_cache(generator);
    if (generator->device_logits) bt_device_free(generator->context->model, generator->device_logits);
    if (generator->chosen) bt_device_free_mapped(generator->context->model, generator->chosen);
    bt_context_destroy_impl(generator->context, NULL);
    pthread_mutex_destroy(&generator->lock);
    pthread_cond_destroy(&generator->turn_ended);
    free(generator->tokens);
    free(generator->starts);
    free(generator->table);
    free(generator->encoder_table);
    free(generator->encoder_lengths);
    free(generator->slots);
    free(generator->rules);
    free(generator->members);
    free(generator->draws);
    free(generator->logits);
    free(generator->candidates);
    free(generator);
}

static buildtool_status allocate_step(buildtool_generator *g, buildtool_error *error) {
    const bt_generation *limits = &bt_the_generation;
    const size_t sequences = (size_t)limits->max_sequences, vocabulary = (size_t)limits->vocabulary;
    g->tokens = calloc(sequences + (size_t)limits->chunk + (size_t)limits->most_logits, sizeof *g->tokens);
    g->starts = calloc(sequences, sizeof *g->starts);
    g->table = calloc(sequences * (size_t)limits->table_pages, sizeof *g->table);
    g->encoder_table = calloc(sequences * (size_t)limits->encoder_pages + 1, sizeof *g->encoder_table);
    g->encoder_lengths = calloc(sequences, sizeof *g->encoder_lengths);
    g->slots = calloc(2 * sequences, sizeof *g->slots);
    g->rules = calloc(sequences + (size_t)limits->most_logits, sizeof *g->rules);
    g->members = calloc(sequences, sizeof *g->members);
    g->draws = calloc(sequences + (size_t)limits->most_logits, sizeof *g->draws);
    g->logits = calloc(sequences * vocabulary, sizeof *g->logits);
    g->candidates = calloc(vocabulary, sizeof *g->candidates);
    if (!(g->tokens && g->starts && g->table && g->members && g->draws && g->logits && g->candidates &&
          g->encoder_table && g->encoder_lengths && g->slots && g->rules))
        return bt_no_memory(error, "the generator");
    void *chosen, *logits;
    const size_t chosen_bytes = (sequences + (size_t)limits->most_logits) * sizeof *g->chosen;
    BT_TRY(bt_device_allocate_mapped(g->context->model, chosen_bytes, &chosen, error));
    g->chosen = chosen;
    if (bt_device_type == BUILDTOOL_CPU) return BUILDTOOL_OK;
    BT_TRY(bt_device_allocate(g->context->model, sequences * vocabulary * sizeof(float), &logits, error));
    g->device_logits = logits;
    return BUILDTOOL_OK;
}

buildtool_status bt_generator_create_impl(buildtool_model *model, const buildtool_generator_options *given,
                                          buildtool_generator **result, buildtool_error *error) {
    if (!result) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "generator is NULL");
    *result = NULL;
    buildtool_generator_options options;
    BT_TRY(bt_copy_in(&options, sizeof options, given, BT_END_OF(buildtool_generator_options, cache_tokens),
                      "the generator options", error));
    if (options.cache_tokens < 0) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "cache_tokens is negative");
    const int64_t most = bt_the_generation.most_pages;
    const int64_t pages = options.cache_tokens ? (options.cache_tokens - 1) / bt_the_generation.page_tokens + 1 : most;

    buildtool_generator *generator = malloc(sizeof *generator);
    if (!generator) return bt_no_memory(error, "the generator");
    *generator = (buildtool_generator){
        .cache = {.page_bytes = bt_the_generation.page_bytes, .limit = pages < most ? pages : most},
        .state = {.page_bytes = bt_the_generation.state_bytes, .limit = bt_the_generation.most_slots},
        .references = 1,
        .process = getpid(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .turn_ended = PTHREAD_COND_INITIALIZER,
    };
    const buildtool_context_options for_context = {.size = sizeof for_context, .threads = options.threads};
    buildtool_status status = bt_context_create_impl(model, &for_context, &generator->context, error);
    if (!status) status = allocate_step(generator, error);
    if (status)
        destroy(generator);
    else
        *result = generator;
    return status;
}

buildtool_status bt_generator_destroy_impl(buildtool_generator *generator, buildtool_error *error) {
    (void)error;
    if (generator && !--generator->references && generator->process == getpid()) destroy(generator);
    return BUILDTOOL_OK;
}

/* ---- Sequences ---- */

static buildtool_status require_idle(const buildtool_sequence *sequence, buildtool_error *error) {
    if (!sequence->request) return BUILDTOOL_OK;
    return bt_fail(error, BUILDTOOL_BUSY, "the sequence has a request; read it to its end, or truncate the sequence");
}

buildtool_status bt_check_tokens(const buildtool_sequence *sequence, const int32_t *tokens, int32_t count,
                                 int32_t leading, buildtool_error *error) {
    BT_TRY(require_idle(sequence, error));
    if (bt_the_generation.encode_entry >= 0 && !sequence->encoder_length)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the model is an encoder-decoder; call sequence_encode first");
    if (count < !leading || (count && !tokens))
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "there are no tokens; give at least one");
    if (count > bt_the_generation.max_length - sequence->length - leading)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT,
                       "the sequence would be too long: it has %d tokens and gets %d, and max_length is %d",
                       sequence->length + leading, count, bt_the_generation.max_length);
    for (int32_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= bt_the_generation.token_limit)
            return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "token %d is %d, outside the vocabulary's 0..%d", i,
                           tokens[i], bt_the_generation.token_limit - 1);
        if (tokens[i] == bt_the_generation.refused_token)
            return bt_fail(error, BUILDTOOL_BAD_ARGUMENT,
                           "token %d is %d, which is padding to this model and has no position; leave it out", i,
                           tokens[i]);
    }
    return BUILDTOOL_OK;
}

buildtool_status bt_sequence_create_impl(buildtool_generator *generator, buildtool_sequence **result,
                                         buildtool_error *error) {
    if (result) *result = NULL;
    if (!generator || !result)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s is NULL", generator ? "sequence" : "generator");
    const size_t pages = (size_t)bt_the_generation.table_pages + (size_t)bt_the_generation.encoder_pages;
    *result = calloc(1, sizeof **result + pages * sizeof(int64_t));
    if (!*result) return bt_no_memory(error, "the sequence");
    (*result)->generator = generator;
    (*result)->slot = -1;
    (*result)->encoder_pages = (*result)->pages + bt_the_generation.table_pages;
    generator->references++;
    return BUILDTOOL_OK;
}

static buildtool_status take_turn_for(buildtool_sequence *sequence, buildtool_error *error) {
    return sequence ? bt_take_turn(sequence->generator, error)
                    : bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "sequence is NULL");
}

buildtool_status bt_sequence_encode_impl(buildtool_sequence *sequence, const buildtool_tensor *input,
                                         buildtool_error *error) {
    if (bt_the_generation.encode_entry < 0) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the model has no encoder");
    if (!input) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "input is NULL");
    BT_TRY(take_turn_for(sequence, error));
    return bt_end_turn(sequence->generator,
                       sequence->encoder_length
                           ? bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the sequence has its encoder's input already")
                           : bt_encode(sequence, input, error));
}

buildtool_status bt_sequence_fork_impl(buildtool_sequence *sequence, buildtool_sequence **copy,
                                       buildtool_error *error) {
    if (copy) *copy = NULL;
    BT_TRY(take_turn_for(sequence, error));
    buildtool_status status = require_idle(sequence, error);
    if (!status) status = bt_sequence_create_impl(sequence->generator, copy, error);
    if (!status) bt_share_pages(*copy, sequence);
    return bt_end_turn(sequence->generator, status);
}

buildtool_status bt_sequence_length_impl(buildtool_sequence *sequence, int32_t *length, buildtool_error *error) {
    if (!length) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "length is NULL");
    BT_TRY(take_turn_for(sequence, error));
    *length = sequence->length;
    return bt_end_turn(sequence->generator, BUILDTOOL_OK);
}

buildtool_status bt_sequence_truncate_impl(buildtool_sequence *sequence, int32_t length, buildtool_error *error) {
    BT_TRY(take_turn_for(sequence, error));
    if (length < 0 || length > sequence->length)
        return bt_end_turn(sequence->generator,
                           bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "cannot keep %d tokens of a sequence that has %d",
                                   length, sequence->length));
    if (bt_the_generation.state_bytes && length && length < sequence->length)
        return bt_end_turn(sequence->generator,
                           bt_fail(error, BUILDTOOL_BAD_ARGUMENT,
                                   "cannot keep %d of %d tokens, since the model's recurrent layers cannot go back; "
                                   "fork the sequence where you may want to return, or truncate it to 0",
                                   length, sequence->length));
    bt_drop_request(sequence);
    bt_truncate(sequence, length);
    return bt_end_turn(sequence->generator, BUILDTOOL_OK);
}

buildtool_status bt_sequence_destroy_impl(buildtool_sequence *sequence, buildtool_error *error) {
    if (!sequence || bt_take_turn(sequence->generator, NULL))
        return BUILDTOOL_OK; /* after a fork, it is the parent's */
    buildtool_generator *generator = sequence->generator;
    bt_drop_request(sequence);
    bt_truncate(sequence, 0);
    bt_release_encoder_pages(sequence);
    free(sequence);
    bt_end_turn(generator, BUILDTOOL_OK);
    return bt_generator_destroy_impl(generator, error);
}
