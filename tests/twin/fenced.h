// Memory that shows its misuse. It starts as TWIN_POISON, which is NaN in every float type, and
// lies between pages that cannot be touched.
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { TWIN_POISON = 0xff };

typedef struct twin_fenced {
    unsigned char *start; // NULL if there was no memory
    size_t bytes;
    unsigned char *pages;
    size_t page_bytes;
} twin_fenced;

twin_fenced twin_allocate(size_t bytes, size_t alignment);

// Returns false if something wrote between the memory and its fences.
bool twin_release(twin_fenced memory);
