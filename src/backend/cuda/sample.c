#include "backend/cuda/sample.h"

#include <math.h>
#include <string.h>

#include "ir/spans.h"
#include "ir/tensor.h"

// Contents repeat with a period of eight times a prime: whole bytes, and out of step with any row.
// Packed weights repeat after a prime number of groups.
enum { PERIOD = 8 * 4093, PERIOD_GROUPS = 61, RUNS = 16, RUN_BYTES = 4096 };

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

static tn_scalar invent_element(const tn_value *value, double scale, uint64_t random) {
    if (tn_is_float(value->storage))
        return (tn_scalar){.real = scale * ((double)random * 0x1p-31 - 1)};
    tn_scalar element = {.raw = {0}};
    uint64_t span = (uint64_t)value->high - (uint64_t)value->low;
    if (value->storage == TN_BOOL)
        element.integer = (int64_t)(random >> 31);
    else if (tn_is_integer(value->storage) && span < INT32_MAX)
        element.integer = value->low + (int64_t)(random % (span + 1));
    else if (tn_is_integer(value->storage) && (value->low > 0 || value->high < 0))
        element.integer = value->low > 0 ? value->low : value->high;
    return element;
}

// Whether the value is likely to say where a map loads, as a resize's taps do.
static bool is_table(const tn_step *step, const tn_value *value) {
    return step->primitive == TN_MAP_NODE && value->fixed && tn_is_integer(value->storage) &&
           (uint64_t)value->high - (uint64_t)value->low < INT32_MAX;
}

static bool goes_by_tables(const tn_step *step, const tn_expr *load) {
    tn_dim offset = load->args[0];
    tn_exprs sources = tn_loads(offset);
    for (int i = 0; i < sources.count; i++)
        if (!is_table(step, sources.items[i]->value)) return false;
    return !sources.count ||
           (offset->low >= 0 && offset->high < tn_volume(load->ir, load->value->shape)->low);
}

bool tn_can_invent_operands(const tn_step *map) {
    tn_exprs loads = tn_loads(map->body);
    for (int i = 0; i < loads.count; i++)
        if (!goes_by_tables(map, loads.items[i])) return false;
    return !(map->body->holds & TN_HAS_CHECK) && !tn_has_late_sizes(map);
}

static tn_scalar invent_table_entry(const tn_value *table, int index, int64_t count) {
    return (tn_scalar){.integer = table->low + (table->high - table->low + 1) * index / count};
}

static int words_in_group(const tn_node *node) {
    return (tn_code_words(&node->packing) + 1) * node->panel;
}

// The same codes, but for levels that 16 bits would round.
static uint32_t exact_levels(const float *levels, uint32_t codes) {
    uint32_t word = 0;
    for (int shift = 0; shift < 32; shift += 4) {
        uint32_t code = codes >> shift & 15;
        for (int tries = 0; tries < 16 && fmodf(levels[code], 0x1p-7F) != 0; tries++)
            code = (code + 1) % 16;
        word |= code << shift;
    }
    return word;
}

// A word of packed weights. A code and its scale have eight bits between them, so a kernel that
// rounds its weights to 16 bits loses nothing.
static tn_scalar invent_word(const tn_node *node, int index, double scale, uint64_t random) {
    tn_packed_kind kind = node->packing.kind;
    uint32_t bits = (uint32_t)random;
    if (index % words_in_group(node) < words_in_group(node) - node->panel) {
        if (kind == TN_PACKED_LEVELS) bits = exact_levels(node->packing.levels, bits);
        if (kind == TN_PACKED_FLOAT_BYTES) bits = (bits & 0x9f9f9f9f) | 0x20202020; // 1/8 to 2
        return (tn_scalar){.integer = bits};
    }
    int exponent =
        ilogb(scale) - (kind == TN_PACKED_LEVELS || kind == TN_PACKED_FLOAT_BYTES ? 0 : 7);
    float step = kind == TN_PACKED_NIBBLES ? ldexpf((float)(8 + (random >> 29)), exponent + 1)
                                           : ldexpf(1, exponent + (int)(random >> 31));
    memcpy(&bits, &step, sizeof(bits));
    return (tn_scalar){.integer = (int64_t)(bits | (random & tn_zero_mask(kind)))};
}

// Whether the value has each query's span, under a mask that is likely to be causal.
static bool has_causal_spans(const tn_step *step, const tn_value *value) {
    if (step->primitive != TN_ATTENTION_NODE || !step->node->triangular) return false;
    tn_expr *span = tn_parts_of_score(step->body, step->domain).span;
    tn_exprs loads = span ? tn_loads(span) : (tn_exprs){0};
    return loads.count == 1 && loads.items[0]->value->buffer == value->buffer &&
           value->storage == TN_INT64;
}

// Each query sees one key more than the last, and the last sees all.
static tn_scalar invent_span(int query, int queries, int64_t keys) {
    int64_t after = queries - 1 - query;
    return (tn_scalar){.integer = (after < keys ? after : keys - 1) << 32};
}

void tn_invent_contents(tn_arena *arena, tn_queue *queue, const tn_step *step,
                        const tn_value *value, const int64_t *symbols, char *memory, size_t bytes) {
    // Small weights keep a product's sums near 1, where a wrong bias or residual shows.
    bool weights = tn_is_product(step) && value == step->views[1].value;
    double scale = weights ? 3 / sqrt((double)tn_evaluate_size(step->depth, symbols) + 1) : 1;
    bool packed = weights && step->node->packing.group;
    int period = packed ? PERIOD_GROUPS * words_in_group(step->node) : PERIOD;
    int64_t queries =
        has_causal_spans(step, value) ? tn_evaluate_size(step->domain.at[1], symbols) : 0;
    int64_t keys = queries ? tn_evaluate_size(step->domain.at[2], symbols) : 0;
    bool spans = queries > 0 && queries < INT32_MAX && keys > 0;
    if (spans) period = (int)queries;
    int64_t entries =
        is_table(step, value) ? (int64_t)(bytes / tn_type_bytes(value->storage, 1)) : 0;
    if (entries > period && entries < INT32_MAX) period = (int)entries;
    size_t filled = tn_type_bytes(value->storage, period);
    char *pattern = TN_NEW(arena, char, filled);
    uint64_t state = tn_hash_integer((tn_hash){0}, value->id).low;
    for (int i = 0; i < period && tn_type_bytes(value->storage, i) <= bytes; i++) {
        uint64_t random = next_random(&state);
        tn_write_element(value->storage, pattern, i,
                         spans         ? invent_span(i, period, keys)
                         : packed      ? invent_word(step->node, i, scale, random)
                         : i < entries ? invent_table_entry(value, i, entries)
                                       : invent_element(value, scale, random));
    }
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
