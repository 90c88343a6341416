// What the generators of templates/attention*.cuh share: chiefly the score, taken apart.
//
// What the score loads (masks, biases) does not depend on q.k. Those parts are its terms, which a
// kernel fetches apart from the rest: early, and in whatever order suits their addresses.
#pragma once

#include "backend/cuda/candidate.h"
#include "ir/spans.h"

enum { TN_MOST_TERMS = 4 };

// What a warp's lanes run along when they fetch a term, as numbered in attention_scores.cuh.
typedef enum tn_term_order { TN_IN_PLACE, TN_ALONG_KEYS, TN_ALONG_ROWS } tn_term_order;

typedef struct tn_score {
    tn_dims domain;
    tn_expr *body;
    tn_expr *span, *plain; // as in ir/spans.h, with the body as the masked score
    double scale;          // a positive factor that was taken out of the body
    bool is_quantized;     // its weights are; and then that factor differs from layer to layer
    int term_count;
    tn_expr *terms[TN_MOST_TERMS];
    tn_term_order orders[TN_MOST_TERMS];
    int tile_terms; // how many of them differ from row to row and from key to key
    bool gathers;   // some have an order other than TN_IN_PLACE
} tn_score;

// With `reorders`, gathers are terms of their own, each with the order that suits it.
tn_score tn_split_score(const tn_step *step, bool reorders);

// A function of the given, with any quantisers in it spelled as an epilogue's are.
tn_expr *tn_with_quick_codes(tn_expr *x);

// The step's score in its parts, each spelled so.
tn_spanned tn_quick_parts(const tn_step *step);

// Prints the constants TERMS, TERM_ORDERS (two bits each), TERM_LANES (four) and EXPONENT_SCALE,
// and
//   void term(args, int which, batch, row, group, column, float *values): the term's lanes of
//     values, from key 32 * group + column. That is a multiple of them, and less than the keys
//   float score(args, batch, row, column, float product, const float *terms)
//   float plain_score(args, float product)
// and the span.
void tn_print_score(tn_printer *p, const tn_score *score, int most_lanes);

// Prints void NAME(args, batch, row, group, column, float *values), which replaces `lanes` givens
// by x. The key comes as a group of 32 and a column in it, so that what a group shares is loaded
// once.
void tn_print_by_groups(tn_printer *p, const char *name, tn_dims domain, tn_expr *x, int lanes);

// Takes a moderate positive factor out of a score, and returns it. It keeps the scores' order, so
// it can wait until the maximum is subtracted.
double tn_take_out_scale(tn_expr **score);

// Defines `name` as what turns a difference of scores into a power of two. Passed as an
// argument, it lets layers share a kernel, which is then up to a tenth slower than with a literal.
void tn_print_exponent_scale(tn_printer *p, const char *name, double scale, bool is_passed);

// Prints the constant SPANS, and long long span_of(args, batch, row), which is 0 if `span` is NULL.
void tn_print_span(tn_printer *p, tn_dims domain, tn_expr *span);

// Prints the operands' addresses, strides and offsets, and their sizes, with `heads` in a stack.
void tn_print_attention_operands(const tn_gpu *gpu, tn_printer *p, const tn_step *step, int heads);

static inline bool tn_attends_in_floats(const tn_step *step) {
    return tn_attention_storage(step) == TN_FLOAT32;
}

// A step that reads 16-bit copies in place of the caches, and the kernels that make those.
typedef struct tn_widened {
    tn_step *step;
    int count;
    const tn_value *copies[2];
    tn_kernel kernels[2];
} tn_widened;

tn_widened tn_widen_caches(const tn_gpu *gpu, const tn_step *step);

// Makes a candidate for the widened step, of one kernel, into one for the step itself.
void tn_lead_with_copies(const tn_widened *wide, tn_candidate *candidate);

// It offers none where the step or the GPU does not suit.
tn_generator tn_offer_attention_pipelines;
