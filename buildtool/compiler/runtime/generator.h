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

/* One block on the model's device, which grows as pages are needed. */
typedef struct {
    char *data;
    size_t page_bytes;
    int64_t capacity, limit; /* in pages */
    int32_t *references;     /* for each page, the sequences that hold it */
    int64_t *unused, unused_count;
} bt_kv_cache;

typedef struct bt_request bt_request;

struct buildtool_sequence {
    buildtool_generator *generator;
    bt_request *request; /* from `sequence_start` until its end has been delivered */
    int32_t length, page_count;
    int64_t pages[];
};

/* Gives the sequence pages of its own for `count` more tokens, or fails and changes nothing that it holds. */
buildtool_status bt_reserve_pages(buildtool_sequence *sequence, int32_t count, buildtool_error *error);
void bt_share_pages(buildtool_sequence *copy, const buildtool_sequence *sequence);
/* Also releases the pages that were reserved beyond `length`. */
void bt_truncate(buildtool_sequence *sequence, int32_t length);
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

/* ---- generator.c ---- */

struct buildtool_generator {
    buildtool_context *context;
    bt_kv_cache cache;
    bt_request *requests;   /* that have not ended, oldest first */
    _Atomic int references; /* the caller's, and one for each sequence */
    pid_t process;
    /* Threads take turns in the order of their arrival, so that one which keeps stepping cannot shut the others out. */
    pthread_mutex_t lock;
    pthread_cond_t turn_ended;
    uint64_t next_ticket, serving;
    /* Room for one step. */
    int64_t *tokens, *starts, *table;
    buildtool_sequence **members;
    bt_draw *draws;
    int32_t *chosen;
    float *logits, *device_logits; /* the second where the steps sample for themselves */
    bt_candidate *candidates;
};

buildtool_status bt_take_turn(buildtool_generator *generator, buildtool_error *error);
/* Returns `status`. */
buildtool_status bt_end_turn(buildtool_generator *generator, buildtool_status status);
/* Whether the sequence is free to take these tokens. */
buildtool_status bt_check_tokens(const buildtool_sequence *sequence, const int32_t *tokens, int32_t count,
                                 buildtool_error *error);

/* ---- generator_steps.c. The sequences have reserved their pages, and grow only if the step succeeds. ---- */

/* Each leaves its rows in `logits`, in host memory. If that is NULL, it makes the generator's `draws` from them, and
 * leaves the tokens in `chosen`. */

/* Adds up to a chunk of tokens, with a row after each of the last `rows`. */
buildtool_status bt_prefill(buildtool_sequence *sequence, const int32_t *tokens, int32_t count, int32_t rows,
                            float *logits, buildtool_error *error);
/* Adds the generator's first `count` tokens to as many of its `members`. */
buildtool_status bt_decode(buildtool_generator *generator, int32_t count, float *logits, buildtool_error *error);

/* ---- requests.c ---- */

void bt_drop_request(buildtool_sequence *sequence);

#endif
