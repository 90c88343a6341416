// Attention's score, taken apart for the kernels in templates/attention*.cuh.
//
// What the score loads (masks, biases) does not depend on q.k. Those parts are its terms, which a
// kernel fetches apart from the rest: early, and in whatever order suits their addresses.
#pragma once

#include "backend/source/printer.h"

enum { TN_MOST_TERMS = 4 };

// What a warp's lanes run along when they fetch a term, as numbered in attention_scores.cuh.
typedef enum tn_term_order { TN_IN_PLACE, TN_ALONG_KEYS, TN_ALONG_ROWS } tn_term_order;

typedef struct tn_score {
    tn_dims domain;
    tn_expr *body;
    double scale; // a positive factor that was taken out of the body
    int term_count;
    tn_expr *terms[TN_MOST_TERMS];
    tn_term_order orders[TN_MOST_TERMS];
    int tile_terms; // how many of them differ from row to row and from key to key
    bool gathers;   // some have an order other than TN_IN_PLACE
} tn_score;

// With `reorders`, gathers are terms of their own, each with the order that suits it.
tn_score tn_split_score(const tn_step *step, bool reorders);

// Prints the constants TERMS, TERM_ORDERS (two bits each), LANES and EXPONENT_SCALE, and
//   void term(args, int which, batch, row, group, column, float *values): LANES values, or one
//     ALONG_KEYS, from key 32 * group + column
//   float score(args, batch, row, column, float product, const float *terms)
void tn_print_score(tn_printer *p, const tn_score *score, int most_lanes);
