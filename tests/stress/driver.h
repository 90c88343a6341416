// NVIDIA's driver, or its twin, as a program that shares the GPU with Tenon uses it. Every function
// does nothing, or returns 0, for a trial on another device.
#pragma once

#include "stress.h"

// Makes the primary context current on this thread, for good. The main thread calls it first.
void enter_gpu(const trial *t);

void *create_stream(void);
void destroy_stream(void *stream);

// For the whole card, so other processes change it.
int64_t gpu_bytes_in_use(void);

// NULL if there is not that much.
void *take_gpu_memory(size_t bytes);
void give_gpu_memory(void *memory);
