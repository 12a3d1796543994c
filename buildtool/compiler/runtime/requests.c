/* Continuous batching: requests join and leave between steps, and whichever thread needs a token runs one. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generator.h"

struct bt_request {
    bt_request *later;
    buildtool_sequence *sequence;
    buildtool_request asked; /* its arrays are the copies in `memory` */
    bt_mark before;
    int32_t prefilled, produced, delivered;
    int has_ended;
    buildtool_status status;
    buildtool_error error;
    int32_t *tokens; /* the new ones */
    int32_t memory[];
};

static void leave_queue(bt_request *request, int goes_back) {
    bt_end_mark(request->sequence, request->before, goes_back);
    bt_request **link = &request->sequence->generator->requests;
    while (*link != request) link = &(*link)->later;
    *link = request->later;
}

void bt_drop_request(buildtool_sequence *sequence) {
    if (sequence->request && !sequence->request->has_ended) leave_queue(sequence->request, 0);
    free(sequence->request);
    sequence->request = NULL;
}

/* A failed request gives its pages back at once, so that a full cache does not fail the others too. */
static void end(bt_request *request, buildtool_status status) {
    leave_queue(request, status || request->asked.forgets);
    request->has_ended = 1;
    request->status = status;
}

static void take_token(bt_request *request, int32_t token) {
    const buildtool_request *asked = &request->asked;
    const int32_t length = request->sequence->length;
    if (token < 0) {
        end(request,
            bt_fail(&request->error, BUILDTOOL_CHECK_FAILED, "the logits after %d tokens are NaN or infinite", length));
        return;
    }
    request->tokens[request->produced++] = token;
    int stops = request->produced == asked->max_new_tokens;
    for (int32_t i = 0; i < asked->stop_count; i++) stops |= token == asked->stop[i];
    if (stops || (length == bt_the_generation.max_length && !asked->max_new_tokens))
        end(request, BUILDTOOL_OK);
    else if (length == bt_the_generation.max_length)
        end(request, bt_fail(&request->error, BUILDTOOL_BAD_ARGUMENT,
                             "the sequence reached max_length, which is %d, after %d of its %d new tokens", length,
                             request->produced, asked->max_new_tokens));
}

/* Says how a row of the next step chooses the token that follows `count` more. Inside a prompt, none is wanted. */
static void plan_draw(const bt_request *request, int32_t count, int32_t row) {
    buildtool_generator *generator = request->sequence->generator;
    const buildtool_request *asked = &request->asked;
    const int32_t length = request->sequence->length + count;
    const int is_last =
        asked->max_new_tokens ? request->produced + 1 == asked->max_new_tokens : length == bt_the_generation.max_length;
    generator->draws[row] = request->prefilled + count < asked->token_count ? (bt_draw){0} : bt_draw_for(asked, length);
    generator->rules[row] = BT_SAMPLED | (request->produced ? 0 : BT_FIRST_NEW_TOKEN) |
                            (length == 1 ? BT_SECOND_TOKEN : 0) | (is_last ? BT_LAST_TOKEN : 0);
}

static int awaits_prefill(const bt_request *request) {
    return request->asked.token_count - request->prefilled >= bt_the_generation.fewest_tokens;
}

/* Returns how many tokens it took. */
static int32_t prefill_chunk(bt_request *request) {
    buildtool_sequence *sequence = request->sequence;
    const int32_t left = request->asked.token_count - request->prefilled;
    const int32_t count = left < bt_the_generation.chunk ? left : bt_the_generation.chunk;
    plan_draw(request, count, 0);
    buildtool_status status = request->prefilled ? BUILDTOOL_OK : bt_reserve_pages(sequence, left, &request->error);
    if (!status)
        status = bt_prefill(sequence, request->asked.tokens + request->prefilled, count, 1, NULL, &request->error);
    request->prefilled += count;
    if (status)
        end(request, status);
    else if (count == left)
        take_token(request, sequence->generator->chosen[0]);
    return count;
}

/* About a chunk of prompts, so that a long one does not hold up the sequences that are decoding. */
static void prefill_some(buildtool_generator *generator) {
    int32_t admitted = 0, budget = bt_the_generation.chunk;
    for (bt_request *request = generator->requests, *later; request && budget > 0; request = later) {
        later = request->later;
        if (awaits_prefill(request)) budget -= prefill_chunk(request);
        if (!request->has_ended && ++admitted == bt_the_generation.max_sequences) return;
    }
}

/* What is left of a prompt takes part too, if it is too short for a prefill. */
static void decode_all(buildtool_generator *generator) {
    int32_t count = 0;
    for (bt_request *request = generator->requests, *later; request; request = later) {
        later = request->later;
        const int32_t left = request->asked.token_count - request->prefilled;
        if (awaits_prefill(request) || count == bt_the_generation.max_sequences) continue;
        const buildtool_status status =
            left && request->prefilled ? BUILDTOOL_OK
                                       : bt_reserve_pages(request->sequence, left ? left : 1, &request->error);
        if (status) {
            end(request, status);
        } else {
            generator->tokens[count] =
                left ? request->asked.tokens[request->prefilled] : request->tokens[request->produced - 1];
            plan_draw(request, 1, count);
            generator->members[count++] = request->sequence;
        }
    }
    buildtool_error error;
    const buildtool_status status = count ? bt_decode(generator, count, NULL, &error) : BUILDTOOL_OK;
    for (int32_t i = 0; i < count; i++) {
        bt_request *request = generator->members[i]->request;
        if (status)
            end(request, bt_fail(&request->error, status, "%s", error.message));
        else if (request->produced || ++request->prefilled == request->asked.token_count)
            take_token(request, generator->chosen[i]);
    }
}

static buildtool_status check_request(const buildtool_request *asked, buildtool_error *error) {
    if (!(asked->temperature >= 0 && isfinite(asked->temperature)))
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "temperature is %g, and must be 0 or more", asked->temperature);
    if (!(asked->top_p >= 0 && asked->top_p <= 1))
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "top_p is %g, and must lie in 0..1", asked->top_p);
    const char *negative = asked->top_k < 0            ? "top_k"
                           : asked->max_new_tokens < 0 ? "max_new_tokens"
                           : asked->stop_count < 0     ? "stop_count"
                                                       : NULL;
    return negative ? bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s is negative", negative) : BUILDTOOL_OK;
}

static buildtool_status start(buildtool_sequence *sequence, buildtool_request asked, buildtool_error *error) {
    const int32_t first = bt_the_generation.start_token;
    const int leads = first >= 0 && !sequence->length && !(asked.token_count > 0 && asked.tokens && *asked.tokens == first);
    BT_TRY(bt_check_tokens(sequence, asked.tokens, asked.token_count, leads, error));
    if (!asked.stop) asked.stop = bt_the_generation.stop, asked.stop_count = bt_the_generation.stop_count;
    const size_t prompt = (size_t)asked.token_count, stops = (size_t)asked.stop_count;
    const size_t room =
        (size_t)(bt_the_generation.max_length - sequence->length) + 1; /* for the prompt and what follows */
    bt_request *request = calloc(1, sizeof *request + (stops + room) * sizeof(int32_t));
    if (!request) return bt_no_memory(error, "the request");
    if (stops) memcpy(request->memory, asked.stop, stops * sizeof(int32_t));
    asked.stop = request->memory;
    request->memory[stops] = first;
    if (prompt) memcpy(request->memory + stops + leads, asked.tokens, prompt * sizeof(int32_t));
    asked.tokens = request->memory + stops;
    asked.token_count += leads;
    request->tokens = request->memory + stops + asked.token_count;
    request->asked = asked;
    request->sequence = sequence;
    request->before = bt_set_mark(sequence);

    bt_request **link = &sequence->generator->requests;
    while (*link) link = &(*link)->later;
    *link = sequence->request = request;
    return BUILDTOOL_OK;
}

buildtool_status bt_sequence_start_impl(buildtool_sequence *sequence, const buildtool_request *given,
                                        buildtool_error *error) {
    if (!sequence || !given)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s is NULL", sequence ? "request" : "sequence");
    buildtool_request asked;
    BT_TRY(bt_copy_in(&asked, sizeof asked, given, BT_END_OF(buildtool_request, forgets), "the request", error));
    BT_TRY(check_request(&asked, error));
    BT_TRY(bt_take_turn(sequence->generator, error));
    return bt_end_turn(sequence->generator, start(sequence, asked, error));
}

static int must_wait(const bt_request *request, int32_t least) {
    return request && request->produced - request->delivered < least && !request->has_ended;
}

static buildtool_status deliver(buildtool_sequence *sequence, int32_t room, int32_t *tokens, int32_t *count,
                                buildtool_error *error) {
    bt_request *request = sequence->request;
    if (!request) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the sequence has no request; start one");
    while (*count < room && request->delivered < request->produced)
        tokens[(*count)++] = request->tokens[request->delivered++];
    if (*count) return BUILDTOOL_OK;
    const buildtool_status status = request->status;
    if (status && error) *error = request->error;
    bt_drop_request(sequence);
    return status;
}

buildtool_status bt_sequence_read_impl(buildtool_sequence *sequence, int32_t least, int32_t room, int32_t *tokens,
                                       int32_t *count, buildtool_error *error) {
    if (count) *count = 0;
    if (!sequence || !tokens || !count)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s is NULL", !sequence ? "sequence" : count ? "tokens" : "count");
    if (least < 1 || least > room)
        return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "least is %d, and must lie in 1..room, which is %d", least, room);
    buildtool_generator *generator = sequence->generator;
    for (;;) { /* a turn for each step, so that others can join */
        BT_TRY(bt_take_turn(generator, error));
        if (must_wait(sequence->request, least)) prefill_some(generator);
        if (must_wait(sequence->request, least)) decode_all(generator);
        if (!must_wait(sequence->request, least))
            return bt_end_turn(generator, deliver(sequence, room, tokens, count, error));
        bt_end_turn(generator, BUILDTOOL_OK);
    }
}

buildtool_status bt_sequence_next_impl(buildtool_sequence *sequence, int32_t *token, buildtool_error *error) {
    if (!token) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "token is NULL");
    int32_t count;
    *token = -1;
    return bt_sequence_read_impl(sequence, 1, 1, token, &count, error);
}
