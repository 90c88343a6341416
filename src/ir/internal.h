// What the files of the expression layer share with one another.
#pragma once

#include "ir/graph.h"

// The one node that equals `draft`, whose derived fields are ignored. An integer whose range is a
// single value becomes that constant.
tn_expr *tn_intern(tn_ir *ir, struct tn_expr draft);
tn_expr *tn_make(tn_op op, tn_type type, int count, tn_expr *const *args);

// Sets the range of a node whose arguments have theirs.
void tn_derive_range(struct tn_expr *x);

static inline bool tn_has_range(tn_type type) {
    return type == TN_INDEX || type == TN_BOOL || tn_is_integer(type);
}

// Whether every value of x is one that `type` holds.
bool tn_fits(tn_expr *x, tn_type type);

int64_t tn_saturating_add(int64_t a, int64_t b);
int64_t tn_saturating_multiply(int64_t a, int64_t b);
int64_t tn_floor_divide(int64_t a, int64_t b); // 0 unless b is positive

// ---- Polynomials ----

// A factor times an atom or a PRODUCT of atoms; NULL stands for 1.
typedef struct tn_term {
    int64_t factor;
    tn_dim monomial;
} tn_term;

// The terms of any index. The constant term, if not zero, is the last.
int tn_term_count(tn_dim x);
tn_term tn_term_at(tn_dim x, int position);
int tn_atom_count(tn_dim monomial);
tn_dim tn_atom_at(tn_dim monomial, int position);

// a + factor * b, and a * b.
tn_dim tn_add_scaled(tn_dim a, int64_t factor, tn_dim b);
tn_dim tn_multiply_indices(tn_dim a, tn_dim b);

// Undoes splits into a quotient and a remainder, where both are there.
tn_dim tn_join_digits(tn_dim offset);

// Splits x into quotient * divisor + rest, moving as many terms as it can into the quotient.
tn_dim tn_divide_terms(tn_dim x, tn_dim divisor, tn_dim *rest);

// True only if it can be shown.
bool tn_proves_at_most(tn_dim a, tn_dim b);
bool tn_proves_less(tn_dim a, tn_dim b);

// ---- A map from expressions, for one walk ----

typedef struct tn_memo_entry {
    tn_expr *key;
    union {
        tn_expr *value;
        struct tn_memo_entry *next_spare;
    };
} tn_memo_entry;

// Start it zeroed, and do not move it.
typedef struct tn_memo {
    tn_memo_entry *entries;
    int count, capacity;
    tn_memo_entry first[32];
} tn_memo;

tn_expr *tn_memo_get(const tn_memo *memo, tn_expr *key);
void tn_memo_set(tn_memo *memo, tn_expr *key, tn_expr *value);

// Leaves its memory to later walks, and passes this walk's result through.
tn_expr *tn_end_memo(tn_memo *memo, tn_expr *result);
