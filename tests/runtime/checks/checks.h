/* Checks of the toy package through its public header, linked into one program so that sanitizers see all of it. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "toy.h"

#define EXPECT(condition)                                                   \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                        \
        }                                                                   \
    } while (0)

#ifdef TOY_GPU
#include "../stand_in_driver.h"
#define DEVICE BUILDTOOL_CUDA
extern stand_in_state *driver;
#else
#define DEVICE BUILDTOOL_CPU
#endif

#define MAX_BATCH 256

enum { FORWARD, ACCUMULATE, DOUBLE_IN_PLACE, POSITIVES, NEGATE, ENTRY_COUNT };

/* Two archives, whose `scale` is 2 and 5. */
extern const char *weights, *other_weights;

/* A call of `forward`, with its tensors. */
typedef struct {
    _Alignas(16) float x[4 * MAX_BATCH], y[4 * MAX_BATCH + 4];
    int64_t ids[MAX_BATCH], shape[2], output_shape[2];
    buildtool_tensor inputs[2], output;
    buildtool_call call;
} forward_call;

void prepare_forward(forward_call *forward, int64_t batch);
/* The scale that explains every element of the output, or 0 if none does. */
int scale_seen(const forward_call *forward);
void plug_in_driver(void);
uint64_t next_random(uint64_t *state);

/* wrappers.c stands between the runtime and the allocator. */
extern _Atomic long allocations, live_allocations, allocations_until_failure;

void check_api(long unused);
void check_allocation_failures(long unused);
void check_threads(long calls);
void check_cycles(long cycles);
void check_pool(long jobs);
void check_fork(long unused);
void check_fuzzing(long cases);
