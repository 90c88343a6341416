// The forms that a sequence takes, and how tensors, sequences and optionals pass through regions.
#pragma once

#include "ops/lowering.h"

static inline bool tn_is_sequence(const tn_datum *x) {
    return x->is_list || x->stack || x->whole || (x->value && x->value->sequence);
}

tn_dim tn_sequence_length(tn_ir *ir, const tn_datum *x);

// The element of a stack, and a tensor as a stack of one.
tn_value *tn_stack_element(tn_value *stack, tn_dim position);
tn_value *tn_stack_of_one(tn_value *x);

static inline tn_datum tn_cut(tn_value *whole, int axis, tn_value *places) {
    return (tn_datum){.whole = whole, .places = places, .axis = axis};
}

// The element at a position that is in range.
tn_value *tn_sequence_element(tn_ir *ir, const tn_datum *x, tn_dim position);

// Inserts a tensor in one of the run's lists, or erases one if `added` is NULL.
tn_value *tn_edit_list(tn_value *list, const tn_value *like, tn_dim position, tn_value *added);

// A sequence as a stack; NULL unless it is one, or a list of tensors that all have one shape.
tn_value *tn_as_stack(const tn_datum *x);

// A sequence as a list, by a guard or a decision on its length if need be.
tn_values tn_as_list(tn_ir *ir, const tn_datum *x);

// Makes `form`, a sequence, one of the run's own lists that could also hold `other`'s elements. Its
// value only describes them, in no dimension that varies in `region`, which may be NULL. False if
// their ranks or types differ.
bool tn_describe_elements(tn_ir *ir, tn_datum *form, const tn_datum *other, const tn_node *region);

// A sequence as one of the run's own lists. `like` describes its elements.
tn_value *tn_as_run_time_list(tn_ir *ir, const tn_datum *x, const tn_value *like);

// x in a form that the runtime delivers, which a stack or a cut tensor is not.
tn_datum tn_as_output(tn_ir *ir, const tn_datum *x);

// ---- Through regions ----

typedef enum tn_widening { TN_UNCHANGED, TN_WIDENED, TN_INCOMPATIBLE } tn_widening;

// Changes `form` so that its parts could be `other`'s as well, but for their sizes.
tn_widening tn_widen(tn_ir *ir, tn_datum *form, const tn_datum *other, const tn_node *region);

// Appends the values that x consists of when it has that form; and the reverse, which advances.
void tn_take_apart(tn_ir *ir, const tn_datum *form, const tn_datum *x, tn_values *parts);
tn_datum tn_put_together(tn_ir *ir, const tn_datum *form, tn_value *const **parts);

// What may differ between parts of one form: a tensor's shape, or a list's length.
static inline tn_dims tn_part_sizes(const tn_value *part) {
    return part->sequence ? TN_DIMS(part->length) : part->shape;
}

// A value of the same form with other sizes: the node's next output, or a parameter if it is NULL.
tn_value *tn_new_part(tn_node *node, const tn_value *like, tn_dims sizes);
