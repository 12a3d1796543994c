/* Errors, the clock, sized structs and host memory. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "runtime.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define LARGEST_STRUCT 4096

buildtool_status bt_fail(buildtool_error *error, buildtool_status status, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
    }
    return status;
}

buildtool_status bt_no_memory(buildtool_error *error, const char *purpose) {
    return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY, "out of memory for %s", purpose);
}

double bt_seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static buildtool_status read_size(const void *theirs, size_t least, const char *what, uint32_t *size,
                                  buildtool_error *error) {
    memcpy(size, theirs, sizeof *size);
    if (*size >= least && *size <= LARGEST_STRUCT) return BUILDTOOL_OK;
    return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "the `size` of %s is %u; set it to the struct's sizeof", what, *size);
}

buildtool_status bt_copy_in(void *ours, size_t size, const void *theirs, size_t least, const char *what,
                            buildtool_error *error) {
    memset(ours, 0, size);
    if (!theirs) return BUILDTOOL_OK;
    uint32_t their_size;
    BT_TRY(read_size(theirs, least, what, &their_size, error));
    for (size_t i = size; i < their_size; i++)
        if (((const char *)theirs)[i])
            return bt_fail(error, BUILDTOOL_UNSUPPORTED, "a field of %s is newer than this package; rebuild it", what);
    memcpy(ours, theirs, size < their_size ? size : their_size);
    return BUILDTOOL_OK;
}

buildtool_status bt_copy_out(void *theirs, const void *ours, size_t size, size_t least, buildtool_error *error) {
    if (!theirs) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "info is NULL");
    uint32_t their_size;
    BT_TRY(read_size(theirs, least, "the info", &their_size, error));
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, size < their_size ? size : their_size);
    memcpy(theirs, &their_size, sizeof their_size);
    return BUILDTOOL_OK;
}

/* malloc may keep a large block that is freed, once for each thread that had one. */
void bt_release_host(bt_block *block) {
    if (block->bytes >= HUGE_PAGE) madvise(block->data, block->bytes, MADV_DONTNEED);
    free(block->data);
    *block = (bt_block){NULL, 0};
}

buildtool_status bt_reserve_host(bt_block *block, size_t bytes, const char *purpose, buildtool_error *error) {
    if (block->data && bytes <= block->bytes) return BUILDTOOL_OK;
    bt_release_host(block);
    size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : BT_BLOCK_ALIGNMENT;
    size_t rounded = bt_round_up(bytes ? bytes : 1, alignment);
    void *data;
    if (rounded < bytes || posix_memalign(&data, alignment, rounded))
        return bt_fail(error, BUILDTOOL_OUT_OF_MEMORY, "out of memory for %s (%zu bytes)", purpose, bytes);
    if (alignment == HUGE_PAGE) madvise(data, rounded, MADV_HUGEPAGE);
    *block = (bt_block){data, rounded};
    return BUILDTOOL_OK;
}
