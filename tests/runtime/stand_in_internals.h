/* What stand_in_driver.c and stand_in_work.c share. */
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in_driver.h"

#undef cuEventElapsedTime

typedef enum { MEMORY, PINNED, MODULE, STREAM, EVENT, GRAPH, EXECUTABLE } kind;
typedef struct operation operation;

/* Every handle is one of these. A function is its module. */
typedef struct object {
    struct object *next;
    kind kind;
    char *data;
    size_t bytes;                                /* memory */
    char name[256];                              /* module */
    int shared_limit, argument_count;            /* module */
    int argument_bytes[STAND_IN_MOST_ARGUMENTS]; /* module */
    struct object *graph;                        /* a stream's capture, or an executable's origin */
    operation *nodes;                            /* graph, executable */
    long time;                                   /* event: 0 until reached, and -1 if it does no timing */
} object;

struct operation {
    operation *next, *origin, *after;

    enum { KERNEL, COPY, FILL, RECORD, HOST } what;

    object *subject;
    char *to;
    const char *from;
    size_t count; /* of bytes or blocks */
    int value;
    CUhostFn host_function;
    _Alignas(16) char arguments[4096];
};

#pragma GCC visibility push(hidden)
extern int captures;
extern __thread CUstreamCaptureMode capture_mode;

int in_context(void);
CUresult violation(const char *function, const char *rule);
int count_call(const char *name);
void unlock(int *unused);
void *create(kind kind);
object *find(const void *handle, kind kind);
CUresult destroy(const void *handle, kind kind);
int is_stream(CUstream stream);
object *capture_of(CUstream stream);
operation *append(operation **list, const operation *added);
CUresult submit(CUstream stream, const operation *work);
size_t slot_bytes(int bytes);
CUresult flush(void);
#pragma GCC visibility pop

#define REQUIRE(rule) \
    if (!(rule)) return violation(__func__, #rule)
#define ENTER __attribute__((cleanup(unlock), unused)) int held = count_call(__func__)
#define IN_CONTEXT \
    ENTER;         \
    REQUIRE(in_context())
#define MAY_FAIL \
    IN_CONTEXT;  \
    if (stand_in.fail_after && !--stand_in.fail_after) return CUDA_ERROR_OUT_OF_MEMORY
#define SAFE_IN_CAPTURE (!captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
