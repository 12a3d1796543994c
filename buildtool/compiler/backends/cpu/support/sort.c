/* Sorting and selection of distinct 64-bit items: quickselect for the ranks that are wanted, and then an LSD radix sort. */
#include "routines.h"
#include "scalar.h"

enum { FEW = 128, SMALL_DIGIT = 8, LARGE_DIGIT = 11, LONG = 1 << 12 };

typedef struct {
    const int64_t *items;
    int64_t *sorted, *workspace;
    int64_t rows, length, first, count, tasks;
} sort_job;

/* Counts what lies below each item, which takes no branch. */
static void sort_few(const int64_t *restrict items, int64_t *restrict sorted, int64_t count) {
    enum { GROUP = 8 };
    int64_t padded[FEW];
    for (int64_t at = 0; at < bt_round_up(count, GROUP); at++) padded[at] = at < count ? items[at] : INT64_MAX;
    for (int64_t first = 0; first < count; first += GROUP) {
        int64_t ranks[GROUP] = {0};
        for (int64_t other = 0; other < count; other++)
            for (int each = 0; each < GROUP; each++) ranks[each] += padded[other] < padded[first + each];
        for (int each = 0; each < bt_min(count - first, GROUP); each++) sorted[ranks[each]] = padded[first + each];
    }
}

/* Neither `items` nor `sorted` is `spare`. Bits on which all agree are skipped, and so are low halves that are in order. */
static void radix_sort(const int64_t *items, int64_t *sorted, int64_t *spare, int64_t count) {
    uint64_t varying = 0, falls = 0;
    for (int64_t at = 1; at < count; at++) varying |= items[at] ^ items[0], falls |= (uint32_t)items[at] < (uint32_t)items[at - 1];
    if (!falls) varying &= ~(uint64_t)UINT32_MAX;
    const int bits = count < LONG ? SMALL_DIGIT : LARGE_DIGIT;
    const uint64_t mask = (1u << bits) - 1, sign = 1ull << 63;
    int shifts[64 / SMALL_DIGIT], passes = 0;
    for (; varying; passes++) shifts[passes] = __builtin_ctzll(varying), varying &= ~(mask << shifts[passes]);
    if (!passes) memcpy(sorted, items, count * sizeof *items);
    for (int pass = 0; pass < passes; pass++) {
        const int shift = shifts[pass];
        int64_t *to = (passes - pass) % 2 ? sorted : spare;
        /* The two halves have counters of their own, so that a run of equal digits is not one long dependency. */
        const int64_t half = count / 2;
        uint32_t starts[2][1 << LARGE_DIGIT], total = 0;
        for (int side = 0; side < 2; side++) memset(starts[side], 0, sizeof total << bits);
#define START(side, at) starts[side][(items[at] ^ sign) >> shift & mask]
        for (int64_t at = 0; at < half; at++) START(0, at)++, START(1, half + at)++;
        if (count % 2) START(1, count - 1)++;
        for (uint64_t digit = 0; digit <= mask; digit++) {
            const uint32_t early = starts[0][digit], late = starts[1][digit];
            starts[0][digit] = total, starts[1][digit] = total + early, total += early + late;
        }
        for (int64_t at = 0; at < half; at++) to[START(0, at)++] = items[at], to[START(1, half + at)++] = items[half + at];
        if (count % 2) to[START(1, count - 1)] = items[count - 1];
        items = to;
    }
}

/* The item of this rank. Pivots come from a fixed pseudo-random sequence, so no natural order is slow. */
static int64_t select_item(const int64_t *items, int64_t length, int64_t rank, int64_t *workspace) {
    int64_t *halves[] = {workspace, workspace + length};
    for (uint64_t random = 1, turn = 0;; turn++) {
        int64_t three[3];
        for (int each = 0; each < 3; each++) {
            random = random * 6364136223846793005u + 1442695040888963407u;
            three[each] = items[(random >> 32) * length >> 32];
        }
        const int64_t pivot = bt_max(bt_min(three[0], three[1]), bt_min(bt_max(three[0], three[1]), three[2]));
        int64_t *parted = halves[turn % 2], below = 0, above = length;
        for (int64_t at = 0; at < length; at++) {
            const int64_t item = parted[below] = parted[above - 1] = items[at];
            below += item < pivot, above -= item > pivot;
        }
        if (rank >= below && rank < above) return pivot;
        if (rank < below) items = parted, length = below;
        else items = parted + above, length -= above, rank -= above;
    }
}

static void sort_rows(const void *untyped, int64_t task, void *scratch) {
    const sort_job job = *(const sort_job *)untyped;
    int64_t *workspace = job.workspace + task * 2 * job.length;
    for (int64_t row = job.rows * task / job.tasks; row < job.rows * (task + 1) / job.tasks; row++) {
        const int64_t *items = job.items + row * job.length, last = job.first + job.count - 1;
        int64_t *sorted = job.sorted + row * job.count;
        if (job.count < job.length) {
            const int64_t high = select_item(items, job.length, last, workspace);
            if (job.count == 1) {
                *sorted = high;
                continue;
            }
            const int64_t low = job.first ? select_item(items, job.length, job.first, workspace) : INT64_MIN;
            for (int64_t at = 0, kept = 0; at < job.length; at++) workspace[kept] = items[at], kept += (items[at] >= low) & (items[at] <= high);
            items = workspace;
        }
        if (job.count <= (BT_LANES == 16 ? FEW : FEW / 2)) sort_few(items, sorted, job.count);
        else radix_sort(items, sorted, workspace + job.length, job.count);
    }
}

void bt_sort(bt_frame *frame, const int64_t *items, int64_t *sorted, int64_t *workspace, int64_t rows, int64_t length,
             int64_t first, int64_t count, int64_t tasks) {
    const sort_job job = {items, sorted, workspace, rows, length, first, count, bt_min(tasks, 4 * bt_thread_count(frame))};
    if (rows && count && first + count <= length) bt_parallel(frame, sort_rows, &job, job.tasks);
}
