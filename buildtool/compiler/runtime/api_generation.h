/* ---- Text generation, in packages that were built with `generate:`. ---- */
#ifndef BUILDTOOL_GENERATION_TYPES_H
#define BUILDTOOL_GENERATION_TYPES_H

typedef struct buildtool_generator buildtool_generator;
typedef struct buildtool_sequence buildtool_sequence;

typedef struct buildtool_generation_info {
    uint32_t size;
    int32_t max_length, max_sequences;
    int32_t vocabulary;  /* logits in a row */
    int32_t page_tokens; /* the cache is given to sequences in pages of this many tokens */
    int32_t stop_count;
    const int32_t *stop; /* the model's own stop tokens */
    /* The entries and dims from these on are the generator's own, and may change between releases. */
    int32_t first_entry, first_dim;
    int32_t is_recurrent; /* a sequence can be truncated only to nothing */
    /* For an encoder-decoder; otherwise -1, -1 and 0. `describe_input` of that entry's input 0 is the encoder's. */
    int32_t encoder_entry, start_token, max_encoder_length;
} buildtool_generation_info;

typedef struct buildtool_generator_options {
    uint32_t size;
    int32_t threads;      /* CPU. Default: the model's */
    int64_t cache_tokens; /* the most that all sequences hold together, rounded up to pages. Default: no limit */
} buildtool_generator_options;

typedef struct buildtool_addition {
    uint32_t size;
    int32_t token_count;
    buildtool_sequence *sequence;
    const int32_t *tokens;
    float *logits;           /* host memory for the row that follows the last token, or NULL */
    int32_t all_logits;      /* `logits` takes a row for every token */
    buildtool_status status; /* receives this addition's own */
} buildtool_addition;

typedef struct buildtool_request {
    uint32_t size;
    int32_t token_count;
    /* The prompt, which is added to what the sequence holds. An encoder-decoder's empty sequence gets `start_token`
     * first, unless the prompt begins with it, and its prompt may be empty. */
    const int32_t *tokens;
    int32_t max_new_tokens; /* default: until the sequence is full */
    float temperature;      /* default: greedy */
    int32_t top_k;          /* default: all */
    float top_p;            /* default: all */
    uint64_t seed;          /* a token's draw depends only on this and on its position */
    const int32_t *stop;    /* tokens that end the request, and are delivered. NULL: the model's own */
    int32_t stop_count;
    int32_t forgets; /* once the request ends, the sequence is as before it, and its pages serve others */
} buildtool_request;

#endif

#ifdef __cplusplus
extern "C" {
#endif

buildtool_status BT_API(describe_generation)(buildtool_generation_info *info, buildtool_error *error);

/* A generator holds a context and the KV cache that its sequences share. Any number of threads may use it at once, each
 * with sequences of its own. It is freed once those have been too. `options` may be NULL.
 * Destroying a NULL generator or sequence does nothing. */
buildtool_status BT_API(generator_create)(
    buildtool_model *model, const buildtool_generator_options *options, buildtool_generator **generator,
    buildtool_error *error);
buildtool_status BT_API(generator_destroy)(buildtool_generator *generator, buildtool_error *error);

buildtool_status BT_API(sequence_create)(
    buildtool_generator *generator, buildtool_sequence **sequence, buildtool_error *error);
/* Runs an encoder-decoder's encoder, which a new sequence needs before any token. `input` has a batch of 1 and no
 * padding, such as int64 [1, tokens]. */
buildtool_status BT_API(sequence_encode)(
    buildtool_sequence *sequence, const buildtool_tensor *input, buildtool_error *error);
/* The copy shares the pages so far, and the encoder's. */
buildtool_status BT_API(sequence_fork)(buildtool_sequence *sequence, buildtool_sequence **copy, buildtool_error *error);
buildtool_status BT_API(sequence_length)(buildtool_sequence *sequence, int32_t *length, buildtool_error *error);
/* Keeps the first `length` tokens and what was encoded, and ends the sequence's request if it has one. */
buildtool_status BT_API(sequence_truncate)(buildtool_sequence *sequence, int32_t length, buildtool_error *error);
buildtool_status BT_API(sequence_destroy)(buildtool_sequence *sequence, buildtool_error *error);

/* Adds tokens to distinct sequences of one generator. Those that get a single token share steps. An addition that
 * fails leaves its sequence as it was and does not affect the others; the first failure is returned. */
buildtool_status BT_API(append)(buildtool_addition *additions, int32_t count, buildtool_error *error);

/* Queues a request and returns at once. All of a generator's requests share steps, up to `max_sequences` at a time. */
buildtool_status BT_API(sequence_start)(
    buildtool_sequence *sequence, const buildtool_request *request, buildtool_error *error);

/* Gives the request's next token, running steps until there is one, or -1 at its end. The sequence then holds the
 * prompt and every new token but the last. If the request fails, the tokens so far come before the error, and the
 * sequence is as before it. */
buildtool_status BT_API(sequence_next)(buildtool_sequence *sequence, int32_t *token, buildtool_error *error);

/* The same in bulk, for callers to whom a call is costly. It runs steps until `least` tokens are ready or the request
 * has ended, and gives those that are, up to `room`. `count` is 0 at the end. */
buildtool_status BT_API(sequence_read)(
    buildtool_sequence *sequence, int32_t least, int32_t room, int32_t *tokens, int32_t *count, buildtool_error *error);

#ifdef __cplusplus
}
#endif
