/* The pages of the KV cache, and the slots of recurrent state. Forked sequences share both, and copy the last page when
 * they write to it. */
#include <inttypes.h>
#include <stdlib.h>

#include "generator.h"

enum { FEWEST_PAGES = 8, FEWEST_SLOTS = 2 };

static int32_t pages_for(int32_t tokens) {
    return (tokens + bt_the_generation.page_tokens - 1) / bt_the_generation.page_tokens;
}

static buildtool_status grow_to(buildtool_generator *generator, bt_page_pool *cache, int64_t capacity,
                                buildtool_error *error) {
    const char *name = cache == &generator->cache ? "the KV cache" : "the recurrent state";
    buildtool_model *model = generator->context->model;
    int32_t *references = realloc(cache->references, (size_t)capacity * sizeof *references);
    if (references) cache->references = references;
    int64_t *unused = realloc(cache->unused, (size_t)capacity * sizeof *unused);
    if (unused) cache->unused = unused;
    if (!references || !unused) return bt_no_memory(error, name);

    void *data;
    if (bt_device_allocate(model, (size_t)capacity * cache->page_bytes, &data, NULL)) return bt_no_memory(error, name);
    if (cache->data) {
        buildtool_status status =
            bt_device_copy(generator->context, data, cache->data, (size_t)cache->capacity * cache->page_bytes, error);
        bt_device_free(model, status ? data : cache->data);
        if (status) return status;
    }
    for (int64_t page = capacity - 1; page >= cache->capacity; page--) unused[cache->unused_count++] = page;
    cache->data = data;
    cache->capacity = capacity;
    return BUILDTOOL_OK;
}

static buildtool_status make_room(buildtool_generator *generator, bt_page_pool *cache, int64_t pages,
                                  buildtool_error *error) {
    const int64_t least = cache->capacity - cache->unused_count + pages, tokens = bt_the_generation.page_tokens;
    const int is_state = cache == &generator->state;
    if (least <= cache->capacity) return BUILDTOOL_OK;
    if (least > cache->limit && is_state)
        return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY, "all %" PRId64 " recurrent states are in use; close sequences",
                       cache->limit);
    if (least > cache->limit)
        return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY,
                       "the KV cache is full: this needs %" PRId64 " more page(s) of %" PRId64 " tokens, and %" PRId64
                       " of its %" PRId64 " are free; close sequences, or raise cache_tokens",
                       pages, tokens, cache->limit - (least - pages), cache->limit);
    int64_t roomy = cache->capacity ? 2 * cache->capacity : is_state ? FEWEST_SLOTS : FEWEST_PAGES;
    if (roomy > cache->limit) roomy = cache->limit;
    if (roomy > least && !grow_to(generator, cache, roomy, NULL)) return BUILDTOOL_OK;
    return grow_to(generator, cache, least, error);
}

static int64_t take_page(bt_page_pool *cache) {
    const int64_t page = cache->unused[--cache->unused_count];
    cache->references[page] = 1;
    return page;
}

static int64_t share_page(bt_page_pool *cache, int64_t page) {
    if (page >= 0) cache->references[page]++;
    return page;
}

static void release_page(bt_page_pool *cache, int64_t page) {
    if (page >= 0 && !--cache->references[page]) cache->unused[cache->unused_count++] = page;
}

buildtool_status bt_reserve_pages(buildtool_sequence *sequence, int32_t count, buildtool_error *error) {
    bt_page_pool *cache = &sequence->generator->cache;
    const int32_t needed = pages_for(sequence->length + count);
    int64_t *last = &sequence->pages[sequence->length / bt_the_generation.page_tokens];
    const int is_shared = sequence->length % bt_the_generation.page_tokens && cache->references[*last] > 1;
    BT_TRY(make_room(sequence->generator, cache, needed - sequence->page_count + is_shared, error));
    if (is_shared) {
        const int64_t own = take_page(cache);
        buildtool_status status =
            bt_device_copy(sequence->generator->context, cache->data + (size_t)own * cache->page_bytes,
                           cache->data + (size_t)*last * cache->page_bytes, cache->page_bytes, error);
        release_page(cache, status ? own : *last);
        if (status) return status;
        *last = own;
    }
    while (sequence->page_count < needed) sequence->pages[sequence->page_count++] = take_page(cache);
    return BUILDTOOL_OK;
}

buildtool_status bt_reserve_encoder_pages(buildtool_sequence *sequence, int32_t length, buildtool_error *error) {
    bt_page_pool *cache = &sequence->generator->cache;
    BT_TRY(make_room(sequence->generator, cache, pages_for(length), error));
    sequence->encoder_length = length;
    while (sequence->encoder_page_count < pages_for(length))
        sequence->encoder_pages[sequence->encoder_page_count++] = take_page(cache);
    return BUILDTOOL_OK;
}

void bt_release_encoder_pages(buildtool_sequence *sequence) {
    sequence->encoder_length = 0;
    while (sequence->encoder_page_count)
        release_page(&sequence->generator->cache, sequence->encoder_pages[--sequence->encoder_page_count]);
}

buildtool_status bt_reserve_slots(buildtool_generator *generator, int32_t count, buildtool_error *error) {
    if (!generator->state.page_bytes) return BUILDTOOL_OK;
    BT_TRY(make_room(generator, &generator->state, count, error));
    for (int32_t i = 0; i < count; i++) {
        const int64_t own = generator->members[i]->slot, next = take_page(&generator->state);
        generator->slots[2 * i] = own < 0 ? next : own; /* a step ignores an empty sequence's state */
        generator->slots[2 * i + 1] = next;
    }
    return BUILDTOOL_OK;
}

void bt_settle_slots(buildtool_generator *generator, int32_t count, int step_succeeded) {
    for (int32_t i = 0; generator->state.page_bytes && i < count; i++) {
        int64_t *own = &generator->members[i]->slot, next = generator->slots[2 * i + 1];
        release_page(&generator->state, step_succeeded ? *own : next);
        if (step_succeeded) *own = next;
    }
}

void bt_share_pages(buildtool_sequence *copy, const buildtool_sequence *sequence) {
    bt_page_pool *cache = &copy->generator->cache;
    copy->length = sequence->length;
    copy->page_count = sequence->page_count;
    for (int32_t i = 0; i < copy->page_count; i++) copy->pages[i] = share_page(cache, sequence->pages[i]);
    copy->slot = share_page(&copy->generator->state, sequence->slot);
    copy->encoder_length = sequence->encoder_length;
    copy->encoder_page_count = sequence->encoder_page_count;
    for (int32_t i = 0; i < copy->encoder_page_count; i++)
        copy->encoder_pages[i] = share_page(cache, sequence->encoder_pages[i]);
}

void bt_truncate(buildtool_sequence *sequence, int32_t length) {
    sequence->length = length;
    while (sequence->page_count > pages_for(length))
        release_page(&sequence->generator->cache, sequence->pages[--sequence->page_count]);
    if (length) return;
    release_page(&sequence->generator->state, sequence->slot);
    sequence->slot = -1;
}

bt_mark bt_set_mark(buildtool_sequence *sequence) {
    return (bt_mark){sequence->length, share_page(&sequence->generator->state, sequence->slot)};
}

void bt_end_mark(buildtool_sequence *sequence, bt_mark mark, int goes_back) {
    release_page(&sequence->generator->state, goes_back ? sequence->slot : mark.slot);
    if (!goes_back) return;
    sequence->slot = mark.slot;
    bt_truncate(sequence, mark.length);
}

static void free_pool(buildtool_generator *generator, bt_page_pool *cache) {
    if (cache->data) bt_device_free(generator->context->model, cache->data);
    free(cache->references);
    free(cache->unused);
}

void bt_free_kv_cache(buildtool_generator *generator) {
    free_pool(generator, &generator->cache);
    free_pool(generator, &generator->state);
}
