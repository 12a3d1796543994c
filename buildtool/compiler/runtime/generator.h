/* What the generator's files share. Except in the API's own functions, the caller holds the generator's turn. */
#ifndef BT_GENERATOR_H
#define BT_GENERATOR_H

#include <pthread.h>
#include <sys/types.h>

#include "runtime.h"

#define BT_API(name) bt_##name##_impl
#include "api_generation.h"
#undef BT_API

/* ---- kv_cache.c ---- */

/* One block on the model's device, which grows as it is needed. Its pages hold keys and values, or recurrent state. */
typedef struct {
    char *data;
    size_t page_bytes;
    int64_t capacity, limit; /* in pages */
    int32_t *references;     /* for each page, the sequences and marks that hold it */
    int64_t *unused, unused_count;
} bt_page_pool;

typedef struct bt_request bt_request;

struct buildtool_sequence {
    buildtool_generator *generator;
    bt_request *request; /* from `sequence_start` until its end has been delivered */
    int32_t length, page_count;
    int64_t slot; /* its recurrent state, or -1. A step never writes to it, but moves on to a new one */
    int32_t encoder_length, encoder_page_count;
    int64_t *encoder_pages; /* they follow `pages` */
    int64_t pages[];
};

/* A point to which a sequence can go back, although its state has moved on. */
typedef struct {
    int32_t length;
    int64_t slot;
} bt_mark;

/* Gives the sequence pages of its own for `count` more tokens, or fails and changes nothing that it holds. */
buildtool_status bt_reserve_pages(buildtool_sequence *sequence, int32_t count, buildtool_error *error);
buildtool_status bt_reserve_encoder_pages(buildtool_sequence *sequence, int32_t length, buildtool_error *error);
void bt_release_encoder_pages(buildtool_sequence *sequence);
/* Fills the generator's `slots` for a step of its first `count` members: each one's own, and then a new one. */
buildtool_status bt_reserve_slots(buildtool_generator *generator, int32_t count, buildtool_error *error);
void bt_settle_slots(buildtool_generator *generator, int32_t count, int step_succeeded);
void bt_share_pages(buildtool_sequence *copy, const buildtool_sequence *sequence);
/* Also releases the pages that were reserved beyond `length`. With recurrent state, that is 0 or the present one. */
void bt_truncate(buildtool_sequence *sequence, int32_t length);
/* Each mark is ended once. */
bt_mark bt_set_mark(buildtool_sequence *sequence);
void bt_end_mark(buildtool_sequence *sequence, bt_mark mark, int goes_back);
void bt_free_kv_cache(buildtool_generator *generator);

/* ---- sampling.c ---- */

typedef struct {
    float weight;
    int32_t token;
} bt_candidate;

/* How to choose one token. backends/gpu/device/sampling.py reads these too. Zeros are greedy. */
typedef struct {
    float temperature, top_p;
    int32_t top_k, unused;
    uint64_t random;
} bt_draw;

bt_draw bt_draw_for(const buildtool_request *request, int32_t position);
/* -1 if the logits hold a NaN or are all masked. `room` takes a candidate for each. */
int32_t bt_sample(const float *logits, int32_t count, const bt_draw *draw, bt_candidate *room);

/* The bits of a row's `rules`, by which a step applies the model's suppressed and forced tokens. */
enum { BT_SAMPLED = 1, BT_FIRST_NEW_TOKEN = 2, BT_SECOND_TOKEN = 4, BT_LAST_TOKEN = 8 };

/* ---- generator.c ---- */

struct buildtool_generator {
    buildtool_context *context;
    bt_page_pool cache, state;
    bt_request *requests;   /* that have not ended, oldest first */
    _Atomic int references; /* the caller's, and one for each sequence */
    pid_t process;
    /* Threads take turns in the order of their arrival, so that one which keeps stepping cannot shut the others out. */
    pthread_mutex_t lock;
    pthread_cond_t turn_ended;
    uint64_t next_ticket, serving;
    /* Room for one step. */
    int64_t *tokens, *starts, *table, *encoder_table, *encoder_lengths, *slots, *rules;
    buildtool_sequence **members;
    bt_draw *draws;
    int32_t *chosen; /* mapped, which saves a GPU's step a download */
    float *logits, *device_logits; /* the second where the steps sample for themselves */
    bt_candidate *candidates;
};

buildtool_status bt_take_turn(buildtool_generator *generator, buildtool_error *error);
/* Returns `status`. */
buildtool_status bt_end_turn(buildtool_generator *generator, buildtool_status status);
/* Whether the sequence is free to take these tokens, after `leading` of ours. */
buildtool_status bt_check_tokens(const buildtool_sequence *sequence, const int32_t *tokens, int32_t count,
                                 int32_t leading, buildtool_error *error);

/* ---- generator_steps.c. The sequences have reserved their pages, and grow only if the step succeeds. ---- */

/* Each leaves its rows in `logits`, in host memory. If that is NULL, it makes the generator's `draws` from them, under
 * its `rules`, and leaves the tokens in `chosen`. */

/* Adds up to a chunk of tokens, with a row after each of the last `rows`. */
buildtool_status bt_prefill(buildtool_sequence *sequence, const int32_t *tokens, int32_t count, int32_t rows,
                            float *logits, buildtool_error *error);
/* Adds the generator's first `count` tokens to as many of its `members`. */
buildtool_status bt_decode(buildtool_generator *generator, int32_t count, float *logits, buildtool_error *error);
buildtool_status bt_encode(buildtool_sequence *sequence, const buildtool_tensor *input, buildtool_error *error);

/* ---- requests.c ---- */

void bt_drop_request(buildtool_sequence *sequence);

#endif
