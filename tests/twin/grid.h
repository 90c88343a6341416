// Runs a kernel's threads on the host. One launch runs at a time.
#pragma once

#include <stdbool.h>

#include "include/twin.h"

enum { TWIN_MOST_THREADS = 1024, TWIN_MOST_CLUSTER_BLOCKS = 8 };

typedef struct twin_launch {
    const twin_kernel *kernel;
    twin_dim3 grid, block, cluster;
    unsigned shared_bytes;
    bool overlaps; // with the previous kernel, by programmatic dependent launch
    bool has_carveout;
    const void *arguments;
} twin_launch;

// Returns false, having said why on standard error, if the kernel faults.
bool twin_run_grid(const twin_launch *launch);

// For the operations that kernels call.
extern twin_machine twin;

// Faults unless the bytes lie in the running block's shared memory, aligned to their size.
void twin_check_shared(const void *at, unsigned bytes);

// Puts the warp operations in `twin`.
void twin_install_operations(void);
