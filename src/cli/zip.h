// ZIP archives, as NumPy's .npz files use them: stored or deflated, with or without ZIP64.
#pragma once

#include "files.h"

typedef struct zip_member {
    const char *name;
    const char *comment; // to write, or NULL
    uint16_t flags, method;
    uint32_t checksum;
    uint64_t size, stored_size;
    uint64_t offset; // of its local header
    bool trusted;    // to read: its checksum has been seen to match
} zip_member;

typedef struct zip_directory {
    zip_member *members;
    int count;
} zip_directory;

bool is_zip(bytes file);
bool read_zip_directory(pool *memory, bytes file, zip_directory *directory);

// Verifies the member's checksum. The contents may point into `file`.
bool read_zip_member(pool *memory, bytes file, const zip_member *member, bytes *contents);

// Start with `memory` and `stream` set and the rest zero. A failed write shows in ferror(stream).
typedef struct zip_writer {
    pool *memory;
    FILE *stream;
    uint64_t offset;
    zip_directory directory;
} zip_writer;

// Adds a stored member, made of `count` parts. The name must outlive the writer.
bool write_zip_member(zip_writer *writer, const char *name, const bytes *parts, int count);
void finish_zip(zip_writer *writer);
