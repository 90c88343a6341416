// A thread pool that wakes in microseconds and sleeps when idle.
#pragma once

#include "base/arena.h"

// The cores this process may use, by its affinity mask and its cgroup's quota.
int tn_available_cores(void);

typedef struct tn_pool tn_pool;

// A pool of `threads`, the caller's included, which lives as long as the arena. Its threads start
// when first needed.
tn_pool *tn_pool_create(tn_arena *arena, int threads);
int tn_pool_size(const tn_pool *pool);

// Calls `task` once for each index below `count`, in any order, and returns when all are done.
// Tasks running at once in one call have different `worker`s, below tn_pool_size. A task must not
// raise. If the pool is busy with another caller's work, the caller does its own alone. An index
// goes to the worker `index % tn_pool_size` unless another is idle first.
typedef void tn_task(void *argument, int64_t index, int worker);
void tn_parallel(tn_pool *pool, int64_t count, tn_task *task, void *argument);

// Seconds on a clock that never goes back.
double tn_seconds(void);
