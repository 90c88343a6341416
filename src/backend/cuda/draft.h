// A kernel that is a template, with the macros and functions that fit it to a step.
#pragma once

#include "backend/cuda/candidate.h"

// The text begins with TN_THREADS; TN_WORKSPACE, a pointer to bytes; and `tn_count`, which is the
// unsigned type as wide as tn_index.
tn_kernel tn_begin_draft(const tn_step *step, const char *name, int threads);

// A macro for a size, as a tn_count. One that is `passed` stays out of the text even if it is
// known, so that kernels which differ only in that are compiled once.
void tn_define_size(tn_kernel *kernel, const char *macro, tn_dim x);
void tn_define_passed_size(tn_kernel *kernel, const char *macro, tn_dim x);

// T NAME(const tn_arguments *args, tn_index at): x, with `axis` at `at`.
void tn_define_function(tn_kernel *kernel, const char *name, tn_dim axis, tn_expr *x);
// The same for a stored value's element, by its offset.
void tn_define_load(tn_kernel *kernel, const char *name, tn_value *value);
// void NAME(const tn_arguments *args, tn_index at, T x)
void tn_define_store(tn_kernel *kernel, const char *name, const tn_value *value);
// `tn_element` for the type, and tn_element tn_combine(tn_element a, tn_element b).
void tn_define_combine(tn_kernel *kernel, tn_op combine, tn_type type);

// TN_NEXT_WEIGHTS, for next_weights.cuh.
void tn_define_next_weights(tn_kernel *kernel);

// TN_IN_COURSE(i, count): which of `count` parts of the rows is the `i`th to be taken.
void tn_define_course(tn_kernel *kernel);

// After that, a macro for whether the course has one of the step's reads as spent.
void tn_define_spent(tn_kernel *kernel, const char *macro, const tn_step *step,
                     const tn_value *value);

// Includes the template and adds the kernel to the candidate, unless its grid is always empty.
void tn_finish_draft(tn_kernel *kernel, const char *template, tn_candidate *candidate);

// The least power of two that is at least x, or `most` if that is less.
tn_dim tn_power_of_two(tn_dim x, int most);

static inline tn_dim tn_pieces(tn_dim x, int64_t piece) {
    return tn_ceil_quotient(x, tn_size(x->ir, piece));
}

static inline tn_dim tn_only_if(tn_expr *condition, tn_dim x) {
    return tn_select(condition, x, tn_size(x->ir, 0));
}
