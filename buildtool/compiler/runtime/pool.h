/* The threads behind `bt_parallel` and `bt_thread_count`. Needs only pool.c and cores.c. */
#ifndef BT_POOL_H
#define BT_POOL_H

#include "program.h"

typedef struct bt_pool bt_pool;

/* `threads` counts the caller, and 0 means every usable core. NULL if memory or threads ran out. */
bt_pool *bt_pool_create(int threads, size_t scratch_bytes);
void bt_pool_destroy(bt_pool *pool);

/* An otherwise empty frame that runs its tasks on the pool. One thread at a time may use it. */
bt_frame bt_pool_frame(bt_pool *pool);

/* The cores that this thread may be scheduled on; and no more of them than its cgroups' quotas can keep busy. */
int bt_allowed_cores(void);
int bt_usable_cores(void);

#endif
