/* Chooses a token from a row of logits: temperature, then top-k, then top-p, in the order that transformers uses. */
#include <math.h>
#include <stdlib.h>

#include "generator.h"

enum { LANES = 16 }; /* independent maxima, which the compiler can keep in vectors */

/* NaN if any of them is. */
static float largest_of(const float *logits, int32_t count) {
    float tops[LANES], top = -INFINITY;
    int32_t unordered[LANES] = {0}, at = 0, has_nan = 0;
    for (int lane = 0; lane < LANES; lane++) tops[lane] = -INFINITY;
    for (; at + LANES <= count; at += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            const float logit = logits[at + lane];
            tops[lane] = logit > tops[lane] ? logit : tops[lane];
            unordered[lane] |= logit != logit;
        }
    for (; at < count; at++) top = fmaxf(top, logits[at]), has_nan |= isnan(logits[at]);
    for (int lane = 0; lane < LANES; lane++) top = fmaxf(top, tops[lane]), has_nan |= unordered[lane];
    return has_nan ? NAN : top;
}

/* Keeps the `k` largest so far in a min-heap. */
static float kth_largest(const float *logits, int32_t count, int32_t k, bt_candidate *heap) {
    for (int32_t i = 0; i < k; i++) heap[i].weight = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        if (logits[i] <= heap[0].weight) continue;
        int32_t at = 0;
        for (int32_t child; (child = 2 * at + 1) < k; at = child) {
            child += child + 1 < k && heap[child + 1].weight < heap[child].weight;
            if (heap[child].weight >= logits[i]) break;
            heap[at] = heap[child];
        }
        heap[at].weight = logits[i];
    }
    return heap[0].weight;
}

static int heaviest_first(const void *first, const void *second) {
    const bt_candidate *a = first, *b = second;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight) : a->token - b->token;
}

/* Keeps the fewest candidates that hold `share` of the `total`, and updates it. */
static int32_t nucleus(bt_candidate *candidates, int32_t count, double share, double *total) {
    /* Those below this weigh less than the rest of the share all together, so they need no sorting. */
    const double lightest = (1 - share) * *total / count, wanted = share * *total;
    int32_t heavy = 0, kept = 0;
    for (int32_t i = 0; i < count; i++)
        if (candidates[i].weight >= lightest) candidates[heavy++] = candidates[i];
    qsort(candidates, (size_t)heavy, sizeof *candidates, heaviest_first);
    for (*total = 0; kept < heavy && *total < wanted;) *total += candidates[kept++].weight;
    return kept;
}

/* SplitMix64's finaliser. */
static uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

bt_draw bt_draw_for(const buildtool_request *request, int32_t position) {
    const uint64_t random = mixed(mixed(request->seed) + 0x9e3779b97f4a7c15 * ((uint64_t)position + 1));
    return (bt_draw){request->temperature, request->top_p, request->top_k, 0, random};
}

int32_t bt_sample(const float *logits, int32_t count, const bt_draw *draw, bt_candidate *room) {
    const float top = largest_of(logits, count);
    if (!isfinite(top)) return -1;
    if (draw->temperature == 0) {
        int32_t token = 0;
        while (logits[token] != top) token++;
        return token;
    }
    const float least = draw->top_k && draw->top_k < count ? kth_largest(logits, count, draw->top_k, room) : -INFINITY;
    int32_t kept = 0, chosen = 0;
    double total = 0;
    for (int32_t token = 0; token < count; token++) {
        const float weight = logits[token] >= least ? expf((logits[token] - top) / draw->temperature) : 0;
        if (weight > 0) room[kept++] = (bt_candidate){weight, token}, total += weight;
    }
    if (draw->top_p > 0 && draw->top_p < 1) kept = nucleus(room, kept, draw->top_p, &total);
    double left = (double)(draw->random >> 11) * 0x1p-53 * total;
    while (chosen < kept - 1 && (left -= room[chosen].weight) >= 0) chosen++;
    return room[chosen].token;
}
