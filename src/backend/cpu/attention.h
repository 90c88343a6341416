// Float32 attention that never holds more than a small block of scores. It neither allocates nor
// raises.
#pragma once

#include "backend/cpu/matmul.h"

// Maps a block of raw scores, in place, to what the softmax takes.
typedef void tn_score_map(const void *arguments, int64_t batch, int64_t first_query,
                          int64_t queries, int64_t first_key, int64_t keys, float *block,
                          int64_t stride);

// As in ir/spans.h. The keys outside it have no weight, whatever the score map gives.
typedef int64_t tn_span_of_query(const void *arguments, int64_t batch, int64_t query);

// output[queries, width] = softmax(score(q[queries, depth] x k[keys, depth]')) x v[keys, width].
typedef struct tn_cpu_attention {
    int64_t batches, queries, keys, depth, width;
    tn_matrices q, k, v, output;
    // Each has a NULL base, or a row for each distance: row key - query + queries - 1 times the
    // query (the first) or the key (the second) is added to the raw score. With the second, k has a
    // column stride of 1.
    tn_matrices tables[2];
    const tn_loose_float
        *sinks; // NULL, or a further score for each row, by its batch modulo their count
    int64_t sink_count;
    tn_score_map *score;    // or NULL
    tn_span_of_query *span; // or NULL, as it is with tables
    bool zero_masked_rows;  // a row of scores that is wholly -inf gives zeros, not NaN
    const void *arguments;  // for the callbacks
} tn_cpu_attention;

// The scratch that each worker needs.
size_t tn_attention_scratch_size(int64_t depth, int64_t width, bool tables);

void tn_run_attention(const tn_workers *workers, const tn_cpu_attention *attention);
