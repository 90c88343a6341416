// What a kernel runs on, and how its work is shared out.
#pragma once

#include "backend/cpu/isa.h"
#include "base/threads.h"

typedef struct tn_workers {
    const tn_isa *isa;
    tn_pool *pool;
    char *scratch;                  // `scratch_size` bytes for each of the pool's workers
    size_t scratch_size;            // this and the address are multiples of 64
    const tn_matrix_unit *matrices; // or NULL
} tn_workers;

typedef struct tn_range {
    int64_t first, end;
} tn_range;

static inline void *tn_scratch_of(const tn_workers *workers, int worker) {
    return workers->scratch + (size_t)worker * workers->scratch_size;
}

// How many tasks to make of `units` equal pieces, which cost `work` multiply-adds in all.
int64_t tn_task_count(const tn_workers *workers, int64_t units, double work);

// The units of one of those tasks, which may be none.
tn_range tn_task_units(const tn_workers *workers, int64_t units, int64_t tasks, int64_t task);
