// Made-up operands for timing a step, and samples of its output for telling whether routines agree.
#pragma once

#include "backend/cuda/device.h"

// Fills the `bytes` of device memory of a value that the step reads: floats and packed weights at
// random, and integers at random within their known range, or with 0 if they have none. A map's
// fixed tables rise evenly, and spans are those of a causal mask where that is likely.
void tn_invent_contents(tn_arena *arena, tn_queue *queue, const tn_step *step,
                        const tn_value *value, const int64_t *symbols, char *memory, size_t bytes);

// Whether a map with no members would load from such contents safely, and as it does in a real run
// if its tables are in order.
bool tn_can_invent_operands(const tn_step *map);

// Runs of elements from all over a value, its first and last among them.
typedef struct tn_sample {
    tn_type type;
    int count;
    float *elements;
} tn_sample;

// Waits for the queue.
tn_sample tn_take_sample(tn_arena *arena, tn_queue *queue, tn_type type, const char *memory,
                         size_t bytes);

// The relative L2 distance between two samples of one value; infinite if they are finite in
// different places.
double tn_sample_distance(tn_sample a, tn_sample b);

// The distance that rounding can explain.
double tn_sample_tolerance(tn_type type);
