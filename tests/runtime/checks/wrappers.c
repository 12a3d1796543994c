/* The linker's --wrap sends the runtime's requests here, to be counted or refused. */
#include "checks.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

_Atomic long allocations, live_allocations, allocations_until_failure;

/* Relaxed, so that counting does not order threads and hide their races. */
#define ADD(counter, amount) atomic_fetch_add_explicit(&counter, amount, memory_order_relaxed)

static int refused(void) {
    ADD(allocations, 1);
    return atomic_load_explicit(&allocations_until_failure, memory_order_relaxed) &&
           ADD(allocations_until_failure, -1) == 1;
}

static void *counted(void *memory) {
    ADD(live_allocations, memory != NULL);
    return memory;
}

#define WRAP(result, name, ...)        \
    result __real_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t bytes) { return refused() ? NULL : counted(__real_malloc(bytes)); }

WRAP(void *, calloc, size_t count, size_t bytes) { return refused() ? NULL : counted(__real_calloc(count, bytes)); }

WRAP(void *, realloc, void *old, size_t bytes) {
    if (refused()) return NULL;
    ADD(live_allocations, old == NULL);
    return __real_realloc(old, bytes);
}

WRAP(int, posix_memalign, void **memory, size_t alignment, size_t bytes) {
    if (refused() || __real_posix_memalign(memory, alignment, bytes)) return ENOMEM;
    return !counted(*memory);
}

WRAP(void, free, void *memory) {
    ADD(live_allocations, -(memory != NULL));
    __real_free(memory);
}

WRAP(void *, mmap, void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (refused()) return errno = ENOMEM, MAP_FAILED;
    return counted(__real_mmap(at, bytes, protection, flags, file, offset));
}

WRAP(int, munmap, void *at, size_t bytes) { return ADD(live_allocations, -1), __real_munmap(at, bytes); }

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    return refused() ? EAGAIN : __real_pthread_create(thread, attributes, run, argument);
}

/* The pool starts no more threads than there are cores, so claim eight on any machine. */
WRAP(int, sched_getaffinity, pid_t process, size_t bytes, cpu_set_t *set) {
    (void)process;
    CPU_ZERO_S(bytes, set);
    for (int core = 0; core < 8; core++) CPU_SET_S(core, bytes, set);
    return 0;
}
