// Tensors put aside for later. The first few megabytes stay in memory, and the rest go to a file
// under $TMPDIR that has no name, and so goes away with the arena or the process.
#pragma once

#include "debug/held.h"

typedef struct tn_spool {
    tn_arena *arena;
    size_t in_memory;
    int file; // -1 until it is needed
    int64_t file_size;
} tn_spool;

typedef struct tn_spooled {
    tn_tensor tensor; // its data is NULL if it is in the file
    int64_t offset;
} tn_spooled;

tn_spool *tn_new_spool(tn_arena *arena);

tn_spooled tn_spool_tensor(tn_spool *spool, const tn_tensor *tensor);

// The tensor, with its data in `arena` unless the spool has it in memory.
tn_tensor tn_unspool(const tn_spool *spool, const tn_spooled *spooled, tn_arena *arena);
