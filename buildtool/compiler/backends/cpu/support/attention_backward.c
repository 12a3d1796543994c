/* A step of attention's backward pass, in float32. A task takes a block of rows through the keys. */
#include "heads.h"

enum { BLOCK_ROWS = 12 * TILE_ROWS, BLOCK_KEYS = 128 };

typedef struct {
    const bt_attention_backward *job;
    int64_t block_rows, block_keys, row_blocks, key_blocks, words[2], width;
} plan;

typedef struct {
    float *keys[2], *values, *products, *sums;
} workspace;

static int64_t carve(const plan *p, float *memory, workspace *w) {
    float **const parts[] = {&w->keys[0], &w->keys[1], &w->values, &w->products, &w->sums};
    const int64_t sizes[] = {p->block_keys * p->words[0], p->block_keys * p->words[1], p->block_keys * p->width,
                             TILE_ROWS * 2 * p->block_keys, p->block_rows * bt_max(p->width, p->block_keys)};
    return carve_parts(memory, parts, sizes, sizeof sizes / sizeof *sizes);
}

/* Adds one block of keys to the sums of `rows`, which also says the fold. */
static void add_keys(const plan *p, const workspace *w, bt_block rows, int64_t key) {
    const bt_attention_backward *job = p->job;
    const int64_t packed = bt_min(p->block_keys, job->keys - key), stride = 2 * p->block_keys;
    if (key + packed <= rows.first_row - job->before || key >= rows.first_row + rows.rows - 1 + job->after) return;
    bt_rows operands[5];
    job->locate(job->arguments, rows.outer, rows.inner, operands);
    for (int pair = 0; pair < job->pairs; pair++) {
        const bt_rows keys = operands[2 * pair + 1];
        pack_keys(keys.start + key * keys.bytes, keys.bytes, packed, job->depths[pair], w->keys[pair], 0);
    }
    if (job->has_values) {
        const bt_rows values = operands[2 * job->pairs];
        pack_values(values.start + key * values.bytes, values.bytes, packed, job->columns, p->block_keys, w->values, 0);
    }
    for (int64_t row = 0; row < rows.rows; row += TILE_ROWS) {
        const int64_t height = bt_min(TILE_ROWS, rows.rows - row), first = rows.first_row + row;
        const int64_t count = bt_min(packed, first + height - 1 + job->after - key);
        if (count <= 0 || key + packed <= first - job->before) continue;
        for (int pair = 0; pair < job->pairs; pair++) {
            const bt_rows left = operands[2 * pair];
            multiply((const float *)(left.start + first * left.bytes), left.bytes / 4, height, count,
                     (bt_microkernel_job){.steps = job->depths[pair], .right = (const char *)w->keys[pair],
                                   .panel_bytes = p->words[pair] * BT_PANEL * 4,
                                   .sums = w->products + pair * p->block_keys, .sums_stride = stride});
        }
        job->weigh(job->arguments, &(bt_block){rows.outer, rows.inner, first, height, key, count, w->products, stride});
        float *sums = w->sums + row * rows.stride;
        if (job->has_values) {
            multiply(w->products, stride, height, p->width,
                     (bt_microkernel_job){.steps = count, .right = (const char *)w->values, .sums = sums, .adds = 1,
                                   .panel_bytes = p->block_keys * BT_PANEL * 4, .sums_stride = rows.stride});
            continue;
        }
        for (int64_t r = 0; r < height; r++) {
            for (int64_t at = 0; at < count; at += BT_LANES) {
                float *sum = sums + r * rows.stride + at;
                const vfloat weights = v_load_float32(w->products + r * stride + at, BT_LANES);
                v_store_float32(sum, v_load_float32(sum, BT_LANES) + weights, BT_LANES);
            }
        }
    }
}

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_attention_backward *job = p->job;
    const int64_t first_row = task / p->key_blocks % p->row_blocks * p->block_rows;
    const int64_t first_key = task % p->key_blocks * p->block_keys;
    const int64_t end_key = job->has_values ? job->keys : bt_min(first_key + p->block_keys, job->keys);
    workspace w;

    carve(p, scratch, &w);
    bt_block rows = {task / p->key_blocks / p->row_blocks, 0, first_row, bt_min(p->block_rows, job->rows - first_row),
                     first_key, job->has_values ? job->columns : end_key - first_key, w.sums,
                     job->has_values ? p->width : p->block_keys};
    memset(w.sums, 0, rows.rows * rows.stride * sizeof *w.sums);
    for (; rows.inner < job->folds; rows.inner++) {
        for (int64_t key = first_key; key < end_key; key += p->block_keys) add_keys(p, &w, rows, key);
    }
    job->epilogue(job->arguments, &rows);
}

void bt_run_attention_backward(bt_frame *frame, const bt_attention_backward *job) {
    plan p = {job, BLOCK_ROWS, BLOCK_KEYS, .width = job->has_values ? bt_round_up(job->columns, BT_PANEL) : 0};
    for (int pair = 0; pair < job->pairs; pair++) p.words[pair] = bt_round_up(job->depths[pair], BT_PANEL);
    while (carve(&p, NULL, &(workspace){0}) > BT_THREAD_SCRATCH && p.block_keys > BT_PANEL) {
        p.block_keys /= 2;
        p.block_rows /= 2;
    }
    p.row_blocks = bt_ceil_div(job->rows, p.block_rows);
    p.key_blocks = job->has_values ? 1 : bt_ceil_div(job->keys, p.block_keys);
    bt_parallel(frame, run_task, &p, job->groups * p.row_blocks * p.key_blocks);
}
