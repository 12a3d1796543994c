/* Multiplies floats by int4 or int8 weights in integers: each block of 32 inputs is first rounded to 8 bits, as in
 * llama.cpp. A row's result depends on no other row, nor on the configuration or the threads. */
#include "weight_only.h"

#if BT_LANES == 4 && defined(__SSSE3__)
#include <tmmintrin.h>
#endif

enum { TILE_ROWS = BT_LANES == 16 ? 6 : BT_LANES == 8 ? 4 : 2, PREFETCH_BYTES = 2048 };

#ifdef __AMX_INT8__
#include "amx.h"
enum { BAND_ROWS = LINES };
#else
enum { BAND_ROWS = TILE_ROWS };
#endif

/* One block of one row. A band's rows alternate, so that one pointer walks them all. */
typedef struct {
    int32_t steps[BLOCK / 4];
    float scale, sum; /* of the steps */
} input_block;

typedef struct {
    vfloat scales[VECTORS], zeros[VECTORS];
} column_block;

typedef int16_t vshort __attribute__((vector_size(4 * BT_LANES)));

/* `multiply_add` adds the products of four weights and four signed inputs to each lane, in a form that `total`
 * completes. Where it takes 8-bit weights as signed, `SIGNED` is what that has subtracted from them. */
#if defined(__AVX512VNNI__)
enum { SIGNED = 0 };
BT_INLINE vint multiply_add(vint weights, vint inputs, vint sums) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#define total(sums) (sums)

#elif defined(__ARM_FEATURE_DOTPROD)
enum { SIGNED = BITS == 8 ? 128 : 0 };
#define multiply_add(weights, inputs, sums) (vint) vdotq_s32((int32x4_t)(sums), (int8x16_t)(weights), (int8x16_t)(inputs))
#define total(sums) (sums)

#elif defined(__SSSE3__)
enum { SIGNED = BITS == 8 ? 128 : 0 };
#if BT_LANES == 16
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#define with_sign(x, sign) _mm512_mask_sub_epi8((__m512i)(x), _mm512_movepi8_mask((__m512i)(sign)), (__m512i){0}, (__m512i)(x))
#elif BT_LANES == 8
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#define with_sign(x, sign) X86(sign_epi8, x, sign)
#else
#define X86(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
#define with_sign(x, sign) X86(sign_epi8, x, sign)
#endif
BT_INLINE vint pairs_summed(vint x) { return (vint)X86(madd_epi16, x, (vshort){0} + 1); }
/* A whole block of nibbles fits sums of 16 bits. Bytes would saturate, unless their signs move to the inputs. */
BT_INLINE vint multiply_add(vint weights, vint inputs, vint sums) {
    if (BITS == 4) sums = (vint)X86(add_epi16, sums, X86(maddubs_epi16, weights, inputs));
    else sums += pairs_summed((vint)X86(maddubs_epi16, with_sign(weights, weights), with_sign(inputs, weights)));
    __asm__("" : "+v"(sums)); /* or gcc regroups the additions, and runs out of registers */
    return sums;
}
#define total(sums) (BITS == 4 ? pairs_summed(sums) : (sums))

#else
enum { SIGNED = BITS == 8 ? 128 : 0 };
BT_INLINE vint pairs_summed(vshort x) { return ((vint)x >> 16) + ((vint)((vbits)x << 16) >> 16); }
BT_INLINE vshort low_bytes(vint x) { return (vshort)((vbits)x << 8) >> 8; }
BT_INLINE vint multiply_add(vint weights, vint inputs, vint sums) {
    return sums + pairs_summed(low_bytes(weights) * low_bytes(inputs) + ((vshort)weights >> 8) * ((vshort)inputs >> 8));
}
#define total(sums) (sums)
#endif

BT_INLINE void tile(const input_block *inputs, const strip *s, const column_block *columns, int64_t blocks, float *out, const int rows) {
    vfloat results[TILE_ROWS][VECTORS];
    EACH(row, rows) EACH(v, VECTORS) results[row][v] = v_splat(0);
    for (int64_t block = 0; block < blocks; block++, inputs += BAND_ROWS) {
        vint sums[TILE_ROWS][VECTORS];
        EACH(row, rows) EACH(v, VECTORS) sums[row][v] = (vint){0};
        EACH(word, BITS) {
            const int64_t at = block * BLOCK_BYTES + word * 4 * BT_PANEL;
            EACH(panel, PANELS) __builtin_prefetch(s->words[panel * PER_PANEL] + at + PREFETCH_BYTES);
            EACH(nibble, 8 / BITS) {
                vint weights[VECTORS];
                EACH(v, VECTORS) {
                    weights[v] = words_at(s->words[v] + at);
                    weights[v] = BITS == 4 ? weights[v] >> 4 * nibble & 0x0f0f0f0f : weights[v] ^ (int32_t)(SIGNED * 0x01010101u);
                }
                EACH(row, rows) {
                    const vint four = inputs[row].steps[word * (8 / BITS) + nibble] + (vint){0};
                    EACH(v, VECTORS) sums[row][v] = multiply_add(weights[v], four, sums[row][v]);
                }
            }
        }
        EACH(row, rows) EACH(v, VECTORS) {
            const vfloat whole = __builtin_convertvector(total(sums[row][v]), vfloat);
            const vfloat centred = v_fma(columns[block].zeros[v], v_splat(inputs[row].sum), whole);
            results[row][v] = v_fma(centred, columns[block].scales[v] * inputs[row].scale, results[row][v]);
        }
    }
    EACH(row, rows) EACH(v, VECTORS) v_store_float32(out + row * WIDTH + v * BT_LANES, results[row][v], BT_LANES);
}

/* The largest magnitude is found among the bits, where a NaN wins, and so reaches the results through the scale. */
BT_INLINE void round_block(const float *from, input_block *to) {
    enum { COUNT = BLOCK / BT_LANES };
    vfloat x[COUNT], sums = v_splat(0);
    vint sizes = {0};
    EACH(v, COUNT) {
        const vint size = (vint)v_abs(x[v] = v_load_float32(from + v * BT_LANES, BT_LANES));
        sizes = (vint)v_where(size > sizes, (vfloat)size, (vfloat)sizes);
    }
    _Pragma("GCC unroll 4") for (int left = BT_LANES; left > 1; left /= 2) {
        const vint low = __builtin_shufflevector(sizes, sizes, BT_ZIP_LOW), high = __builtin_shufflevector(sizes, sizes, BT_ZIP_HIGH);
        sizes = (vint)v_where(low > high, (vfloat)low, (vfloat)high);
    }
    const vfloat largest = v_larger(v_splat(1e-30f), (vfloat)sizes), inverse = 127 / largest;
    EACH(v, COUNT) sums += x[v] = x[v] * inverse + 0x1.8p23f - 0x1.8p23f;
#if BT_LANES == 8
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    const vint bytes = (vint)_mm256_packs_epi16(low, high);
    v_store_float32((float *)to->steps, (vfloat)__builtin_shufflevector(bytes, bytes, 0, 4, 1, 5, 2, 6, 3, 7), BT_LANES);
#else
    EACH(v, COUNT) v_store_int8((int8_t *)to->steps + v * BT_LANES, x[v], BT_LANES);
#endif
    to->scale = largest[0] * (1.0f / 127);
    to->sum = v_across_add(sums);
}

static void round_row(const float *from, int64_t depth, input_block *to) {
    for (; depth >= BLOCK; depth -= BLOCK, from += BLOCK, to += BAND_ROWS) round_block(from, to);
    if (depth) {
        float padded[BLOCK] = {0};
        round_block(memcpy(padded, from, depth * sizeof *from), to);
    }
}

static void widen_groups(const plan *p, const strip *s, column_block *to) {
    const bt_weight_groups groups = *p->groups;
    for (int64_t block = 0, at = 0, left = groups.size; block < p->blocks; block++) {
        __builtin_prefetch((const char *)groups.scales + 2 * (s->first_group[0] + at + PANELS * p->group_count * BT_PANEL));
        EACH(v, VECTORS) {
            to[block].scales[v] = scales_at(&groups, s->first_group[v] + at);
            to[block].zeros[v] = (float)SIGNED - zeros_at(&groups, s->first_group[v] + at);
        }
        if (!(left -= BLOCK)) left = groups.size, at += BT_PANEL;
    }
}

#ifdef __AMX_INT8__
enum { BYTES_OF_STEPS = BLOCK * BT_PANEL, RING = 4, UNPACKED_BYTES = BITS == 4 ? PANELS * BYTES_OF_STEPS : 0 };

/* Each block has scales of its own, so an instruction takes just one: half of its usual depth. */
static void configure_for_blocks(void) {
    static const bt_amx_shapes shapes = {1, {0}, {64, 64, 64, 64, BLOCK, BLOCK, 64, 64}, {16, 16, 16, 16, 16, 16, BLOCK / 4, BLOCK / 4}};
    _tile_loadconfig(&shapes);
}

/* The panel's steps as bytes. */
static const char *unpacked(const char *words, int64_t blocks, vint *to) {
    if (BITS == 8) return words;
    for (int64_t line = 0; line < blocks * BITS; line++) {
        const vint both = words_at(words + line * LINE_BYTES);
        __builtin_prefetch(words + line * LINE_BYTES + PREFETCH_BYTES);
        to[2 * line] = both & 0x0f0f0f0f;
        to[2 * line + 1] = both >> 4 & 0x0f0f0f0f;
    }
    return (const char *)to;
}

/* A band times one panel, with the same bits as `tile` gives. A block is loaded, multiplied, stored and scaled at
 * different turns, so that no instruction waits for the one before. */
static void amx_tile(const input_block *inputs, const char *steps, const column_block *columns, int panel, int64_t blocks, float *out) {
    enum { STORING = 3, SCALING = 6 }; /* turns after loading */
    vint ring[RING][LINES];
    vfloat results[LINES];
    EACH(row, LINES) results[row] = v_splat(0);
    BT_MEMORY_BARRIER();
    for (int64_t turn = 0; turn < blocks + SCALING; turn++) {
#define TURN(own, left, right, last, last_left, last_right, stored)                                                    \
    if (turn % RING == own) {                                                                                          \
        if (turn >= 1 && turn < blocks + 1) _tile_dpbsud(last, last_left, last_right);                                 \
        if (turn >= STORING && turn < blocks + STORING) _tile_stored(stored, ring[stored], LINE_BYTES);                \
        if (turn < blocks) {                                                                                           \
            _tile_loadd(left, inputs + turn * BAND_ROWS, sizeof *inputs);                                              \
            _tile_loadd(right, steps + turn * BYTES_OF_STEPS, LINE_BYTES);                                             \
            _tile_zero(own);                                                                                           \
        }                                                                                                              \
    }
        TURN(0, 4, 6, 3, 5, 7, 1) TURN(1, 5, 7, 0, 4, 6, 2) TURN(2, 4, 6, 1, 5, 7, 3) TURN(3, 5, 7, 2, 4, 6, 0)
        __asm__ volatile("" : "+m"(ring));
        const int64_t block = turn - SCALING;
        if (block < 0) continue;
        const input_block *own = inputs + block * BAND_ROWS;
        const vfloat zeros = columns[block].zeros[panel], scales = columns[block].scales[panel];
        EACH(row, LINES) {
            const vfloat centred = v_fma(zeros, v_splat(own[row].sum), __builtin_convertvector(ring[block % RING][row], vfloat));
            results[row] = v_fma(centred, scales * own[row].scale, results[row]);
        }
    }
    EACH(row, LINES) v_store_float32(out + row * WIDTH + panel * BT_PANEL, results[row], BT_LANES);
}

/* Takes all the whole bands, and returns how many rows those are. */
static int64_t run_on_amx(const plan *p, const bt_cell *cell, int64_t panel, const strip *s, const column_block *columns,
                          const input_block *inputs) {
    const int64_t blocks = p->blocks, rows = cell->rows / BAND_ROWS * BAND_ROWS;
    vint *spare = (vint *)(inputs + bt_ceil_div(cell->rows, BAND_ROWS) * BAND_ROWS * blocks);
    const char *steps[PANELS];
    float out[BAND_ROWS * WIDTH];
    if (!rows) return 0;
    EACH(v, PANELS) steps[v] = unpacked(s->words[v], blocks, spare + v * blocks * BYTES_OF_STEPS / LINE_BYTES);
    for (int64_t row = 0; row < rows; row += BAND_ROWS) {
        bt_prefetch_tile(&p->grid, cell, row, BAND_ROWS, panel);
        for (int v = 0; v < PANELS; v++) amx_tile(inputs + row * blocks, steps[v], columns, v, blocks, out);
        bt_finish_tile(&p->grid, cell, row, BAND_ROWS, panel, out);
    }
    return rows;
}
#else
enum { UNPACKED_BYTES = 0 };
#endif

static void run_task(const void *arguments, int64_t task, void *scratch) {
    const plan *p = arguments;
    const bt_gemm *gemm = p->grid.gemm;
    const bt_cell cell = bt_cell_of(&p->grid, task);
    if (cell.rows <= 0) return;
    const int64_t blocks = p->blocks;
    column_block *columns = scratch;
    input_block *inputs = (input_block *)(columns + blocks);
    const void *starts[MOST_BLOCK_ROWS];
    float out[TILE_ROWS * WIDTH];

#define INPUTS_OF(row) (inputs + (row) / BAND_ROWS * BAND_ROWS * blocks + (row) % BAND_ROWS)
    gemm->locate(gemm->arguments, cell.group, cell.first_row, cell.rows, starts);
    for (int64_t row = 0; row < cell.rows; row++) round_row(starts[row], gemm->depth, INPUTS_OF(row));
#ifdef __AMX_INT8__
    if (cell.rows >= BAND_ROWS) configure_for_blocks();
#endif
    for (int64_t panel = cell.first_panel; panel < cell.end_panel; panel += PANELS) {
        const strip s = strip_at(p, &cell, panel);
        int64_t row = 0;
        widen_groups(p, &s, columns);
#ifdef __AMX_INT8__
        row = run_on_amx(p, &cell, panel, &s, columns, inputs);
#endif
        for (; row < cell.rows; row += TILE_ROWS) {
            const int64_t rows = bt_min(TILE_ROWS, cell.rows - row);
            bt_prefetch_tile(&p->grid, &cell, row, rows, panel);
#define WITH(count) if (count <= TILE_ROWS && rows == count) tile(INPUTS_OF(row), &s, columns, blocks, out, bt_min(count, TILE_ROWS));
            WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6)
            bt_finish_tile(&p->grid, &cell, row, rows, panel, out);
        }
    }
#ifdef __AMX_INT8__
    if (cell.rows >= BAND_ROWS) _tile_release();
#endif
}

void BT_JOIN(bt_run_integer_gemm_, BT_TILES)(bt_frame *frame, const bt_gemm *gemm, const bt_weight_groups *groups,
                                            const int32_t *configuration) {
    if (!gemm->groups || !gemm->rows || !gemm->columns) return;
    const int64_t for_rows = BT_THREAD_SCRATCH / bt_ceil_div(gemm->depth, BLOCK) - sizeof(column_block) - UNPACKED_BYTES;
    const int64_t most_rows = bt_min(for_rows / sizeof(input_block), MOST_BLOCK_ROWS);
    const plan p = plan_of(gemm, groups, BAND_ROWS, most_rows, configuration, bt_thread_count(frame));
    bt_parallel(frame, run_task, &p, bt_tasks_of(&p.grid));
}
