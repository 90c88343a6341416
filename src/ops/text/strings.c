// Operators on strings, which run on the host.
#include <string.h>

#include "ops/host.h"
#include "ops/text/regex.h"
#include "ops/text/unicode.h"

// ---- Pairs ----

// The result of a function of both inputs, broadcast to one shape.
static void lower_pairs(tn_lowering *op, tn_call call, tn_type type) {
    tn_value *a = string_input(op, 0), *b = string_input(op, 1);
    tn_dims shape = broadcast_or_fail(op, a->shape, b->shape);
    tn_node *node =
        host_call(op, call, 2, (tn_value *[]){tn_expand(a, shape), tn_expand(b, shape)});
    output(op, 0, tn_new_output(op->ir, node, type, shape));
}

static void concatenate(const void *state, tn_arena *arena, const tn_tensor *inputs,
                        tn_tensor *output) {
    (void)state;
    const tn_string *a = inputs[0].data, *b = inputs[1].data;
    tn_string *joined = make_output(arena, output, TN_STRING, inputs->rank, inputs->shape);
    for (int64_t i = 0, count = count_of(inputs); i < count; i++) {
        char *bytes = TN_NEW(arena, char, a[i].length + b[i].length + 1);
        if (a[i].length) memcpy(bytes, a[i].bytes, a[i].length);
        if (b[i].length) memcpy(bytes + a[i].length, b[i].bytes, b[i].length);
        joined[i] = (tn_string){bytes, a[i].length + b[i].length};
    }
}

static void compare(const void *state, tn_arena *arena, const tn_tensor *inputs,
                    tn_tensor *output) {
    (void)state;
    const tn_string *a = inputs[0].data, *b = inputs[1].data;
    bool *same = make_output(arena, output, TN_BOOL, inputs->rank, inputs->shape);
    for (int64_t i = 0, count = count_of(inputs); i < count; i++)
        same[i] = a[i].length == b[i].length &&
                  (!a[i].length || !memcmp(a[i].bytes, b[i].bytes, a[i].length));
}

static void lower_concat(tn_lowering *op) {
    lower_pairs(op, (tn_call){.run = concatenate}, TN_STRING);
}

void tn_lower_equal_strings(tn_lowering *op) {
    lower_pairs(op, (tn_call){.run = compare}, TN_BOOL);
}

// ---- StringSplit ----

typedef struct splitting {
    tn_string delimiter; // empty for runs of white space
    int64_t most;        // splits; negative for no limit
} splitting;

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

// Returns how many parts there are, and stores them if `parts` is not NULL.
static int64_t split_words(tn_string text, int64_t most, tn_string *parts) {
    while (text.length && is_space(text.bytes[text.length - 1])) text.length--;
    int64_t count = 0;
    for (size_t at = 0; at < text.length; count++) {
        while (is_space(text.bytes[at])) at++;
        size_t start = at;
        while (at < text.length && (count == most || !is_space(text.bytes[at]))) at++;
        if (parts) parts[count] = (tn_string){text.bytes + start, at - start};
    }
    return count;
}

static int64_t split(const splitting *s, tn_string text, tn_string *parts) {
    if (!s->delimiter.length || !text.length) return split_words(text, s->most, parts);
    for (int64_t count = 0;; count++) {
        const char *end = count == s->most ? NULL
                                           : memmem(text.bytes, text.length, s->delimiter.bytes,
                                                    s->delimiter.length);
        size_t length = end ? (size_t)(end - text.bytes) : text.length;
        if (parts) parts[count] = (tn_string){text.bytes, length};
        if (!end) return count + 1;
        length += s->delimiter.length;
        text = (tn_string){text.bytes + length, text.length - length};
    }
}

static void split_all(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *outputs) {
    const tn_string *strings = x->data;
    int64_t *counts = make_output(arena, &outputs[1], TN_INT64, x->rank, x->shape);
    int64_t count = count_of(x), width = 0, shape[TN_MAX_RANK];
    for (int64_t i = 0; i < count; i++) {
        counts[i] = split(state, strings[i], NULL);
        if (counts[i] > width) width = counts[i];
    }
    for (int k = 0; k <= x->rank; k++) shape[k] = k < x->rank ? x->shape[k] : width;
    tn_string *parts = make_output(arena, &outputs[0], TN_STRING, x->rank + 1, shape);
    for (int64_t i = 0; i < count; i++) split(state, strings[i], parts + i * width);
}

static void lower_split(tn_lowering *op) {
    tn_value *x = string_input(op, 0);
    splitting *s = TN_NEW(op->ir->arena, splitting, 1);
    if (attribute(op, "delimiter"))
        s->delimiter = required_attribute(op, "delimiter", TN_ATTRIBUTE_STRING)->strings[0];
    s->most = integer_attribute(op, "maxsplit", -1);
    tn_node *node = host_call(op, (tn_call){.run = split_all, .state = s}, 1, &x);
    tn_dims shape = tn_dims_append(x->shape, tn_new_symbol(node, op->ir, 0, NULL));
    output(op, 0, tn_new_output(op->ir, node, TN_STRING, shape));
    output(op, 1, tn_new_output(op->ir, node, TN_INT64, x->shape));
}

// ---- StringNormalizer ----

typedef enum letter_case { AS_GIVEN, LOWER, UPPER } letter_case;

typedef struct normalizing {
    tn_table stopwords;
    letter_case compared, written;
} normalizing;

static tn_string in_case(tn_arena *arena, tn_string given, letter_case wanted) {
    if (wanted == AS_GIVEN && given.length) return given;
    tn_text text = {.arena = arena};
    while (given.length)
        tn_append_character(&text, tn_change_case(tn_take_character(&given), wanted == UPPER));
    return (tn_string){tn_text_string(&text), text.length};
}

// If no word is left, the output is one empty string.
static void normalize(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *output) {
    const normalizing *n = state;
    const tn_string *words = x->data;
    int64_t count = count_of(x), kept = 0;
    tn_string *results = TN_NEW(arena, tn_string, count + 1);
    for (int64_t i = 0; i < count; i++) {
        tn_string key = in_case(arena, words[i], n->compared);
        if (!tn_table_get(&n->stopwords, key.bytes, key.length))
            results[kept++] = in_case(arena, words[i], n->written);
    }
    const int64_t shape[] = {1, kept ? kept : 1};
    *output = (tn_tensor){TN_STRING, x->rank, TN_COPY(arena, int64_t, shape + 2 - x->rank, x->rank),
                          results, TN_HOST_MEMORY};
}

static void lower_normalizer(tn_lowering *op) {
    input_of_rank(op, 0, 1, 2);
    tn_value *x = string_input(op, 0);
    int last = x->shape.rank - 1;
    if (last && !tn_require(tn_equal(x->shape.at[0], size(op, 1))))
        fail(op, "StringNormalizer needs one row of strings, not %s", shape_text(x));
    tn_arena *arena = op->ir->arena;
    normalizing *n = TN_NEW(arena, normalizing, 1);
    n->stopwords.arena = arena;
    n->compared = integer_attribute(op, "is_case_sensitive", 0) ? AS_GIVEN : LOWER;
    n->written = (letter_case)choice_attribute(op, "case_change_action",
                                               (const char *[]){"NONE", "LOWER", "UPPER", NULL});
    const tn_onnx_attribute *stopwords = attribute(op, "stopwords");
    for (int i = 0; stopwords && i < stopwords->count; i++) {
        tn_string word = required_attribute(op, "stopwords", TN_ATTRIBUTE_STRINGS)->strings[i];
        word = in_case(arena, word, n->compared);
        tn_table_set(&n->stopwords, word.bytes, word.length, n);
    }
    tn_node *node = host_call(op, (tn_call){.run = normalize, .state = n}, 1, &x);
    tn_dim kept = tn_max(x->shape.at[last], size(op, 1));
    if (n->stopwords.count) kept = tn_new_symbol(node, op->ir, 1, kept);
    output(op, 0, tn_new_output(op->ir, node, TN_STRING, tn_dims_set(x->shape, last, kept)));
}

// ---- RegexFullMatch ----

static void match_all(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *output) {
    tn_regex_match(state, arena, x->data, count_of(x),
                   make_output(arena, output, TN_BOOL, x->rank, x->shape));
}

static void lower_full_match(tn_lowering *op) {
    tn_string pattern = {"", 0};
    if (attribute(op, "pattern"))
        pattern = required_attribute(op, "pattern", TN_ATTRIBUTE_STRING)->strings[0];
    tn_call call = {.run = match_all, .state = tn_regex_compile(op->ir, pattern)};
    output(op, 0, host_map(op, call, string_input(op, 0), TN_BOOL));
}

const tn_operator tn_strings_operators[] = {
    {"RegexFullMatch", lower_full_match, 0},
    {"StringConcat", lower_concat, 0},
    {"StringNormalizer", lower_normalizer, 0},
    {"StringSplit", lower_split, 0},
    {0},
};
