/* Fused attention with an online softmax, as in FlashAttention, for the operands that -DBT_TILES names.
 * A task takes a block of queries of one head through the keys, a block at a time. */
#include "heads.h"

enum { LEAST_TASK_WORK = 1 << 16 };
/* Split-KV, for the few rows of a decoding step: the keys that earn a task, and the room for their results. */
enum { SPLIT_KEYS = 256, MOST_SPLITS = 16, PARTIAL_FLOATS = 1 << 13 };

typedef struct {
    const bt_attention *attention;
    int64_t block_rows, block_keys, row_blocks, words, width; /* the last two pad the depth and the columns */
    int64_t splits;
    float *partials; /* for each head, split and row: its sums, its largest score and its total */
} plan;

typedef struct {
    float *keys, *values; /* packed as panels */
    float *queries, *scores, *probabilities, *sums, *largest, *total;
} workspace;

static int64_t carve(const plan *p, float *memory, workspace *w) {
    const int64_t rows = bt_round_up(p->block_rows, BT_PANEL);
    float **const parts[] = {&w->keys, &w->values, &w->queries, &w->scores, &w->probabilities, &w->sums, &w->largest, &w->total};
    const int64_t sizes[] = {p->block_keys * p->words, p->block_keys * p->width, TILE_ROWS * p->words,
                             TILE_ROWS * p->block_keys, TILE_ROWS * p->block_keys, rows * p->width, rows, rows};
    return carve_parts(memory, parts, sizes, sizeof sizes / sizeof *sizes);
}

/* Turns one row's scores into unnormalised probabilities. Returns what the row's earlier sums must be multiplied by. */
BT_INLINE vfloat weigh(float *scores, int64_t count, float *probabilities, float *largest, float *total) {
    const int64_t last = (count - 1) / BT_LANES * BT_LANES;
    vfloat top = v_where(v_first(count - last), v_load_float32(scores + last, BT_LANES), v_splat(-INFINITY));
    v_store_float32(scores + last, top, BT_LANES);
    for (int64_t key = 0; key < last; key += BT_LANES) top = v_larger(v_load_float32(scores + key, BT_LANES), top);
    const float before = *largest, found = v_across_larger(top);
    *largest = found > before ? found : before;
    /* A NaN may be missed above, but it still reaches the total. */
    const vfloat shift = v_splat(*largest == -INFINITY ? 0 : *largest), carried = v_exp_of_negative(before - shift);
    vfloat sum = v_splat(0);
    for (int64_t key = 0; key <= last; key += BT_LANES) {
        const vfloat share = v_exp_of_negative(v_load_float32(scores + key, BT_LANES) - shift);
        sum += share;
#ifdef BT_TILES_pairs
        v_store_bfloat16((bfloat16 *)probabilities + key, share, BT_LANES);
#else
        v_store_float32(probabilities + key, share, BT_LANES);
#endif
    }
#ifdef ON_AMX
    if ((last + BT_LANES) % STEP_KEYS) v_store_bfloat16((bfloat16 *)probabilities + last + BT_LANES, v_splat(0), BT_LANES);
#endif
    *total = *total * carried[0] + v_across_add(sum);
    return carried;
}

BT_INLINE void scale(float *row, int64_t width, vfloat factor) {
    for (int64_t at = 0; at < width; at += BT_LANES) {
        v_store_float32(row + at, v_load_float32(row + at, BT_LANES) * factor, BT_LANES);
    }
}

/* Takes a tile of queries, `row` rows into the task's block, through the packed keys. */
static void attend_tile(const plan *p, const workspace *w, const bt_head *head, bt_block scores, int64_t row, bool adds) {
    const bt_attention *a = p->attention;
    const int64_t steps = a->depth / PER_WORD;
    for (int64_t r = 0; r < scores.rows; r++) {
        const char *query = head->query + (scores.first_row + r) * head->query_bytes;
        for (int64_t step = 0; step < steps; step += BT_LANES) {
            __builtin_prefetch(query + TILE_ROWS * head->query_bytes + step * WORD_BYTES);
            v_store_float32(w->queries + r * p->words + step, load_words(query + step * WORD_BYTES, lanes_left(steps - step)), BT_LANES);
        }
    }
    multiply(w->queries, p->words, scores.rows, scores.columns,
             (bt_microkernel_job){.steps = steps, .right = (const char *)w->keys, .panel_bytes = p->words * BT_PANEL * 4,
                           .sums = w->scores, .sums_stride = p->block_keys});
    a->score(a->arguments, &scores);
    for (int64_t r = 0; r < scores.rows; r++) {
        const vfloat carried = weigh(w->scores + r * p->block_keys, scores.columns, w->probabilities + r * p->block_keys,
                                     w->largest + row + r, w->total + row + r);
        if (adds) scale(w->sums + (row + r) * p->width, p->width, carried);
    }
    multiply(w->probabilities, p->block_keys, scores.rows, p->width,
             (bt_microkernel_job){.steps = bt_ceil_div(scores.columns, PER_WORD), .right = (const char *)w->values,
                           .panel_bytes = p->block_keys * BT_PANEL * 4, .sums = w->sums + row * p->width,
                           .sums_stride = p->width, .adds = adds});
}

/* Pages lie far apart, so the hardware cannot guess the next. */
static void pack_pages(const plan *p, const workspace *w, int64_t batch, int64_t head, int64_t first_key, int64_t count,
                       int64_t end) {
    const bt_attention *a = p->attention;
    for (int64_t key = 0; key < count; key += a->page_keys) {
        const int64_t at = first_key + key, keys = bt_min(a->page_keys, count - key);
        const bt_head page = a->locate(a->arguments, batch, head, at / a->page_keys);
        const int64_t later = bt_min(at + 2 * a->page_keys, end - 1) / a->page_keys;
        const int64_t ahead = a->locate(a->arguments, batch, head, later).key - page.key;
        pack_keys(page.key, page.key_bytes, keys, a->depth / PER_WORD, w->keys + key * p->words, ahead);
        pack_values(page.value, page.value_bytes, keys, a->columns, p->block_keys, w->values + key / PER_WORD * BT_PANEL, ahead);
    }
}

static void finish_block(const plan *p, const workspace *w, int64_t batch, int64_t head, int64_t first_row, int64_t rows) {
    const bt_attention *a = p->attention;
    for (int64_t row = 0; row < rows; row++) {
        float *sums = w->sums + row * p->width;
        if (a->sink) w->total[row] += expf(a->sink(a->arguments, batch, head, first_row + row) - w->largest[row]);
        if (a->variant == BT_STATISTICS) sums[0] = w->largest[row], sums[1] = w->total[row];
        else if (w->total[row] == 0 && (a->variant == BT_ZEROS || !a->keys)) memset(sums, 0, p->width * sizeof *sums);
        else scale(sums, p->width, v_splat(1 / w->total[row]));
    }
    a->epilogue(a->arguments, &(bt_block){batch, head, first_row, rows, 0, a->columns, w->sums, p->width});
}

static workspace partial(const plan *p, int64_t number) {
    const int64_t rows = p->attention->rows;
    float *sums = p->partials + number * rows * (p->width + 2);
    return (workspace){.sums = sums, .largest = sums + rows * p->width, .total = sums + rows * (p->width + 1)};
}

/* Adds a head's later splits to its first, in order. */
static void join_splits(const plan *p, int64_t head) {
    const bt_attention *a = p->attention;
    const workspace first = partial(p, head * p->splits);
    for (int64_t split = 1; split < p->splits; split++) {
        const workspace other = partial(p, head * p->splits + split);
        for (int64_t row = 0; row < a->rows; row++) {
            if (other.total[row] == 0) continue;
            const float largest = fmaxf(first.largest[row], other.largest[row]);
            const float kept = expf(first.largest[row] - largest), added = expf(other.largest[row] - largest);
            for (int64_t at = row * p->width; at < (row + 1) * p->width; at++)
                first.sums[at] = first.sums[at] * kept + other.sums[at] * added;
            first.total[row] = first.total[row] * kept + other.total[row] * added;
            first.largest[row] = largest;
        }
    }
    finish_block(p, &first, head / a->heads, head % a->heads, 0, a->rows);
}

static void attend_block(const plan *p, int64_t number, void *scratch) {
    const bt_attention *a = p->attention;
    const int64_t task = number / p->splits, split = number % p->splits;
    const int64_t batch = task / p->row_blocks / a->heads, head_number = task / p->row_blocks % a->heads;
    const int64_t first_row = task % p->row_blocks * p->block_rows, rows = bt_min(p->block_rows, a->rows - first_row);
    const int64_t all_end = bt_max(a->keys_end(a->arguments, batch, first_row + rows - 1), bt_min(a->keys, 1));
    const int64_t first_block = a->page_keys ? a->keys_start(a->arguments, batch, first_row) / p->block_keys : 0;
    const int64_t blocks = bt_ceil_div(all_end, p->block_keys) - first_block;
    const int64_t first_key = (first_block + split * blocks / p->splits) * p->block_keys;
    const int64_t keys_end = bt_min((first_block + (split + 1) * blocks / p->splits) * p->block_keys, all_end);
    const bt_head head = a->locate(a->arguments, batch, head_number, 0);
    workspace w;

    carve(p, scratch, &w);
    for (int64_t row = 0; row < rows; row++) w.largest[row] = -INFINITY, w.total[row] = 0;
    if (first_key >= keys_end) memset(w.sums, 0, rows * p->width * sizeof(float));
    for (int64_t key = first_key; key < keys_end; key += p->block_keys) {
        const int64_t count = bt_min(p->block_keys, keys_end - key);
        if (a->page_keys) {
            pack_pages(p, &w, batch, head_number, key, count, all_end);
        } else {
            const int64_t ahead = p->splits > 1 ? 2 * BT_PANEL : 0; /* keys: so few queries are bound by memory */
            pack_keys(head.key + key * head.key_bytes, head.key_bytes, count, a->depth / PER_WORD, w.keys, ahead * head.key_bytes);
            pack_values(head.value + key * head.value_bytes, head.value_bytes, count, a->columns, p->block_keys, w.values,
                        ahead * head.value_bytes);
        }
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            const int64_t tile_rows = bt_min(TILE_ROWS, rows - row);
            const int64_t seen = bt_max(a->keys_end(a->arguments, batch, first_row + row + tile_rows - 1), 1) - key;
            if (seen <= 0) continue;
            attend_tile(p, &w, &head, (bt_block){batch, head_number, first_row + row, tile_rows, key,
                                                 bt_min(seen, count), w.scores, p->block_keys}, row, key > first_key);
        }
    }
    if (p->splits == 1) return finish_block(p, &w, batch, head_number, first_row, rows);
    const workspace kept = partial(p, number);
    memcpy(kept.sums, w.sums, rows * p->width * sizeof(float));
    memcpy(kept.largest, w.largest, rows * sizeof(float));
    memcpy(kept.total, w.total, rows * sizeof(float));
}

typedef struct {
    plan plan;
    int64_t blocks, blocks_per_task;
} schedule;

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const schedule *s = arguments;
    const int64_t end = bt_min((task + 1) * s->blocks_per_task, s->blocks);
#ifdef ON_AMX
    bt_configure_amx();
#endif
    for (int64_t block = task * s->blocks_per_task; block < end; block++) attend_block(&s->plan, block, scratch);
#ifdef ON_AMX
    _tile_release();
#endif
}

void BT_JOIN(bt_attend_, BT_TILES)(bt_frame *frame, const bt_attention *a, const int32_t *configuration) {
    const int64_t heads = a->batches * a->heads, threads = bt_thread_count(frame);
    if (!heads || !a->rows || !a->columns) return;
    const int64_t unit = bt_max(a->page_keys, BT_PANEL);
    plan p = {a, configuration[0], bt_round_up(bt_min(configuration[1], a->keys + 1), unit), 0,
              bt_round_up(a->depth / PER_WORD, BT_PANEL), bt_round_up(a->columns, BT_PANEL), 1, NULL};
    /* The blocks of keys decide the order of the sums, so they must not depend on the threads. */
    const int64_t most_rows = p.block_rows;
    while (carve(&p, NULL, &(workspace){0}) > BT_THREAD_SCRATCH) {
        p.block_keys = bt_round_up(p.block_keys / 2, unit);
        p.block_rows = bt_round_up(p.block_rows / 2, TILE_ROWS);
    }
    const int64_t cuts = bt_max(bt_ceil_div(a->rows, bt_min(most_rows, p.block_rows)),
                                bt_min(bt_ceil_div(2 * threads - 1, heads), a->rows / (4 * TILE_ROWS)));
    p.block_rows = bt_min(bt_round_up(bt_ceil_div(a->rows, cuts), TILE_ROWS), p.block_rows);
    p.row_blocks = bt_ceil_div(a->rows, p.block_rows);
    /* One tile only, so that every split that has keys fills all its rows. */
    const int64_t room = (a->page_keys || a->keys >= 4 * SPLIT_KEYS) && a->rows <= TILE_ROWS ? PARTIAL_FLOATS / (heads * a->rows * (p.width + 2)) : 1;
    float partials[PARTIAL_FLOATS];
    p.partials = partials;
    p.splits = p.row_blocks == 1 ? bt_max(bt_min(bt_min(a->keys / SPLIT_KEYS, MOST_SPLITS), room), 1) : 1;
    const int64_t work = (p.block_rows + BT_LANES) * (a->keys / p.splits + 1) * (a->depth + a->columns);
    const schedule s = {p, heads * p.row_blocks * p.splits, bt_ceil_div(LEAST_TASK_WORK, work)};
    bt_parallel(frame, run_task, &s, bt_ceil_div(s.blocks, s.blocks_per_task));
    for (int64_t head = 0; p.splits > 1 && head < heads; head++) join_splits(&p, head);
}
