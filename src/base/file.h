// Mapped input files and atomic output files. All raise TN_IO_ERROR, naming the path.
#pragma once

#include "base/arena.h"

typedef struct tn_bytes {
    const uint8_t *data;
    size_t size;
} tn_bytes;

// Maps a whole regular file, read-only, for as long as the arena lives.
tn_bytes tn_map_file(tn_arena *arena, const char *path);

// Takes the whole pages of a part of a mapped file out of this process's resident memory. They are
// read again if touched. Only for memory from tn_map_file.
void tn_evict_mapped(const void *data, size_t size);

// An output file takes the place of `path` only when committed. Releasing the arena before that
// removes it, and leaves any old file whole.
typedef struct tn_output_file tn_output_file;
tn_output_file *tn_create_file(tn_arena *arena, const char *path);
void tn_write_file(tn_output_file *file, const void *data, size_t size);
// With `durable`, the data has reached the disk before it takes the old file's place.
void tn_commit_file(tn_output_file *file, bool durable);
// The part of committing that can run out of space, for files that must be committed together.
void tn_flush_file(tn_output_file *file, bool durable);
