// Whole input files, and output files that appear whole or not at all.
#pragma once

#include "pool.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct bytes {
    const uint8_t *data;
    size_t size;
} bytes;

bool read_file(pool *memory, const char *path, bytes *contents);

bool path_exists(const char *path);
bool is_folder(const char *path);
bool is_same_file(const char *first, const char *second);
bool is_same_folder(const char *first, const char *second);

// Fails if `path` plainly cannot be written, so that the user hears before a long build.
bool check_writable(pool *memory, const char *path);

typedef struct output_file {
    FILE *stream;
    const char *path;
    const char *temporary; // NULL for a device or a pipe, which is written directly
} output_file;

// Each file that is created must be committed or abandoned. A commit reports any failed write.
bool create_file(pool *memory, const char *path, output_file *file);
bool commit_file(output_file *file);
void abandon_file(output_file *file);
