// TfIdfVectorizer. Tokens become their places in the pool, the host counts the runs of those, and
// the device weighs the counts.
#include "ops/host.h"
#include "ops/lookup.h"

typedef struct vocabulary {
    tn_table columns; // from a run of int32 tokens to its int64 column, for each length in use
    int64_t shortest, longest, most_skipped;
    int64_t width;
} vocabulary;

static void count_row(const vocabulary *v, const int32_t *tokens, int64_t length, int32_t *run,
                      float *counts) {
    for (int64_t step = 1; step <= v->most_skipped + 1 && step <= length; step++) {
        for (int64_t start = 0; start < length; start++) {
            for (int64_t n = 1; n <= v->longest && start + (n - 1) * step < length; n++) {
                run[n - 1] = tokens[start + (n - 1) * step];
                const int64_t *column = tn_table_get(&v->columns, run, (size_t)n * sizeof *run);
                if (column && (n > 1 || step == 1)) counts[*column]++;
            }
        }
    }
}

static void count_rows(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *output) {
    const vocabulary *v = state;
    int64_t rows = x->shape[0], length = x->shape[1];
    float *counts = make_output(arena, output, TN_FLOAT32, 2, (int64_t[]){rows, v->width});
    int32_t *run = TN_NEW(arena, int32_t, length);
    for (int64_t row = 0; row < rows; row++)
        count_row(v, (const int32_t *)x->data + row * length, length, run, counts + row * v->width);
}

static vocabulary *read_vocabulary(tn_lowering *op, const tn_value *pool) {
    const tn_onnx_attribute *starts = required_attribute(op, "ngram_counts", TN_ATTRIBUTE_INTS);
    const tn_onnx_attribute *columns = required_attribute(op, "ngram_indexes", TN_ATTRIBUTE_INTS);
    vocabulary *v = TN_NEW(op->ir->arena, vocabulary, 1);
    *v = (vocabulary){{.arena = op->ir->arena},
                      integer_attribute(op, "min_gram_length", 0),
                      integer_attribute(op, "max_gram_length", 0),
                      integer_attribute(op, "max_skip_count", -1),
                      0};
    if (v->shortest < 1 || v->longest < v->shortest || v->most_skipped < 0)
        fail(op, "TfIdfVectorizer needs 1 <= min_gram_length <= max_gram_length, and a "
                 "max_skip_count of at least 0");
    if (v->longest > starts->count) v->longest = starts->count;
    if (v->most_skipped > INT32_MAX) v->most_skipped = INT32_MAX;
    for (int i = 0; i < columns->count; i++) {
        if (columns->integers[i] < 0 || columns->integers[i] >= INT32_MAX)
            fail(op, "TfIdfVectorizer's ngram_indexes hold %lld", (long long)columns->integers[i]);
        if (columns->integers[i] >= v->width) v->width = columns->integers[i] + 1;
    }

    const int32_t *tokens = tn_own_places(pool);
    int64_t total = list_length(pool), number = 0;
    for (int64_t n = 1; n <= v->longest; n++) {
        int64_t first = starts->integers[n - 1],
                end = n < starts->count ? starts->integers[n] : total;
        if (first < 0 || end < first || end > total || (end - first) % n ||
            number + (end - first) / n > columns->count)
            fail(op, "TfIdfVectorizer's ngram_counts do not fit its pool and its ngram_indexes");
        for (; first < end; first += n, number++)
            if (n >= v->shortest)
                tn_table_set(&v->columns, tokens + first, (size_t)n * sizeof *tokens,
                             &columns->integers[number]);
    }
    return v;
}

// The weights are given in the pool's order.
static tn_value *column_weights(tn_lowering *op, int64_t width) {
    const tn_onnx_attribute *given = required_attribute(op, "weights", TN_ATTRIBUTE_FLOATS);
    const int64_t *columns = counted_attribute(op, "ngram_indexes", given->count, 0);
    float *weights = TN_NEW(op->ir->arena, float, width);
    for (int i = 0; i < given->count && width; i++) weights[columns[i]] = given->floats[i];
    return new_list(op, TN_FLOAT32, width, weights);
}

static void lower_tf_idf(tn_lowering *op) {
    enum { TF, IDF, TFIDF };
    int mode = choice_attribute(op, "mode", (const char *[]){"TF", "IDF", "TFIDF", NULL});
    tn_value *x = input_of_rank(op, 0, 1, 2),
             *pool = REQUIRED_LIST(op, "pool_strings", "pool_int64s");
    const vocabulary *v = read_vocabulary(op, pool);
    int last = x->shape.rank - 1;
    tn_dims rows = TN_DIMS(tn_span(op->ir, x->shape, 0, last), x->shape.at[last]);
    tn_value *tokens = tn_reshape(tn_find_among(op, x, pool), rows);
    tn_node *node = host_call(op, (tn_call){.run = count_rows, .state = v}, 1, &tokens);
    tn_dims shape = tn_dims_set(rows, 1, size(op, v->width));
    tn_expr *count = element(tn_new_output(op->ir, node, TN_FLOAT32, shape));
    if (mode == IDF) count = tn_min(count, tn_like(count, 1));
    if (mode != TF && LIST(op, "weights"))
        count = tn_multiply(count, tn_load_broadcast(column_weights(op, v->width), shape));
    output(op, 0,
           tn_reshape(tn_map(TN_FLOAT32, shape, count), tn_dims_set(x->shape, last, shape.at[1])));
}

const tn_operator tn_ngrams_operators[] = {
    {"TfIdfVectorizer", lower_tf_idf, 0},
    {0},
};
