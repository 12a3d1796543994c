/* `constant_folding: load`: turns an archive of raw weights into the packed ones that the kernels read. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "pool.h"
#include "runtime.h"

buildtool_status bt_fold_weights(const char **mapping, int threads, buildtool_error *error) {
    const bt_program *program = &bt_the_program;
    char *folded = mmap(NULL, program->folded_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bt_pool *pool = folded == MAP_FAILED ? NULL : bt_pool_create(threads, 0);
    bt_block arena = {NULL, 0};
    buildtool_status status = pool ? bt_reserve_host(&arena, program->fold_arena_bytes, "folding the weights", error)
                                   : bt_no_memory(error, "folding the weights");
    if (!status) {
        madvise(folded, program->folded_bytes, MADV_HUGEPAGE);
        bt_frame frame = bt_pool_frame(pool);
        frame.weights = *mapping;
        frame.arena = arena.data;
        program->fold(&frame, folded);
        mprotect(folded, program->folded_bytes, PROT_READ);
    } else if (folded != MAP_FAILED) {
        munmap(folded, program->folded_bytes);
    }
    free(arena.data);
    bt_pool_destroy(pool);
    munmap((void *)*mapping, program->archive_bytes);
    *mapping = folded;
    return status;
}
