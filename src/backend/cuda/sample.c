#include "backend/cuda/sample.h"

#include <math.h>

// Contents repeat with a period of eight times a prime: whole bytes, and out of step with any row.
enum { PERIOD = 8 * 4093, RUNS = 16, RUN_BYTES = 4096 };

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

static tn_scalar invent_element(const tn_value *value, tn_type type, double scale,
                                uint64_t random) {
    if (tn_is_float(type)) return (tn_scalar){.real = scale * ((double)random * 0x1p-31 - 1)};
    tn_scalar element = {.raw = {0}};
    uint64_t span = (uint64_t)value->high - (uint64_t)value->low;
    if (type == TN_BOOL)
        element.integer = (int64_t)(random >> 31);
    else if (tn_is_integer(type) && span < INT32_MAX)
        element.integer = value->low + (int64_t)(random % (span + 1));
    else if (tn_is_integer(type) && (value->low > 0 || value->high < 0))
        element.integer = value->low > 0 ? value->low : value->high;
    return element;
}

void tn_invent_contents(tn_arena *arena, tn_queue *queue, const tn_step *step,
                        const tn_value *value, const int64_t *symbols, char *memory, size_t bytes) {
    // Small weights keep a product's sums near 1, where a wrong bias or residual shows.
    bool weights = tn_is_product(step) && value == step->views[1].value;
    double scale = weights ? 3 / sqrt((double)tn_evaluate_size(step->depth, symbols) + 1) : 1;
    // The bits of a small float32 serve for a word of 4-bit codes as well as for their scale.
    tn_type type = value->storage;
    if (weights && step->node->group) {
        type = TN_FLOAT32;
        scale /= 8;
    }
    size_t filled = tn_type_bytes(value->storage, PERIOD);
    char *pattern = TN_NEW(arena, char, filled);
    uint64_t state = tn_hash_integer((tn_hash){0}, value->id).low;
    for (int i = 0; i < PERIOD && tn_type_bytes(value->storage, i) <= bytes; i++)
        tn_write_element(type, pattern, i, invent_element(value, type, scale, next_random(&state)));
    if (filled > bytes) filled = bytes;
    tn_cuda_copy(queue, memory, TN_DEVICE_MEMORY, pattern, TN_HOST_MEMORY, filled);
    for (; filled < bytes; filled *= 2)
        tn_cuda_copy(queue, memory + filled, TN_DEVICE_MEMORY, memory, TN_DEVICE_MEMORY,
                     filled < bytes - filled ? filled : bytes - filled);
}

tn_sample tn_take_sample(tn_arena *arena, tn_queue *queue, tn_type type, const char *memory,
                         size_t bytes) {
    size_t taken = (size_t)RUNS * RUN_BYTES, element = tn_type_bytes(type, 1);
    if (taken > bytes) taken = bytes;
    char *copy = TN_NEW(arena, char, taken);
    if (taken == bytes) tn_cuda_copy(queue, copy, TN_HOST_MEMORY, memory, TN_DEVICE_MEMORY, bytes);
    for (size_t run = 0; taken < bytes && run < RUNS; run++) {
        size_t start = (bytes - RUN_BYTES) / element * run / (RUNS - 1) * element;
        tn_cuda_copy(queue, copy + run * RUN_BYTES, TN_HOST_MEMORY, memory + start,
                     TN_DEVICE_MEMORY, RUN_BYTES);
    }
    tn_sample sample = {type, (int)(taken * 8 / (size_t)tn_type_bits(type)), NULL};
    sample.elements = TN_NEW(arena, float, sample.count);
    for (int i = 0; i < sample.count; i++) {
        tn_scalar x = tn_read_element(type, copy, i);
        sample.elements[i] = tn_is_float(type) ? (float)x.real : (float)x.integer;
    }
    return sample;
}

double tn_sample_distance(tn_sample a, tn_sample b) {
    double difference = 0, size = 0;
    int mismatches = 0;
    for (int i = 0; i < a.count; i++) {
        double x = a.elements[i], y = b.elements[i];
        mismatches += !isfinite(x) != !isfinite(y);
        if (!isfinite(x) || !isfinite(y)) continue;
        difference += (x - y) * (x - y);
        size += (x * x + y * y) / 2;
    }
    // Rounding can take the odd element over an edge, such as a square root's zero.
    if (mismatches > a.count / 2000) return INFINITY;
    return difference > 0 ? sqrt(difference / size) : 0;
}

double tn_sample_tolerance(tn_type type) {
    return tn_is_float(type) && tn_type_bits(type) >= 16 ? 0.015 : 0.15;
}
