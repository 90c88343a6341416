// What every fuzz target defines, and what it may use. A target is linked with libFuzzer, or with
// replay.c.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// libFuzzer's own mutations of bytes.
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

// For a fault that the sanitizers cannot see.
#define EXPECT(condition)                                                                          \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition), abort()))
