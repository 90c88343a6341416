// An .npz file of tensors to compare with, read one array at a time.
#pragma once

#include "zip.h"

#include <tenon/tenon.h>

// A zeroed one is closed. Close one even if opening it failed.
typedef struct saved_tensors {
    const char *path;
    bytes file;              // mapped
    zip_directory directory; // sorted by name
    pool latest;
} saved_tensors;

bool open_saved(pool *memory, const char *path, saved_tensors *saved);
void close_saved(saved_tensors *saved);

// Leaves `tensor` alone if there is no such array. It is valid until the next call.
bool read_saved(saved_tensors *saved, const char *name, tn_tensor *tensor);
