// A lowering's access to its node's inputs, outputs and attributes, with the checks that all share.
#include "ops/lowering.h"

#include <string.h>

// ---- Inputs and outputs ----

const tn_datum *input_datum(tn_lowering *op, int position) {
    if (position >= op->input_count || !op->inputs[position])
        fail(op, "%s needs input %d, which is missing", op->node->type, position);
    return op->inputs[position];
}

tn_value *input(tn_lowering *op, int position) {
    tn_value *value = input_datum(op, position)->value;
    if (!value || value->sequence)
        fail(op, "%s needs a tensor for input %d, and '%s' is a sequence or an empty optional",
             op->node->type, position, op->node->inputs.items[position]);
    return value;
}

tn_value *optional_input(tn_lowering *op, int position) {
    return position < op->input_count && op->inputs[position] ? input(op, position) : NULL;
}

tn_value *input_of_rank(tn_lowering *op, int position, int least, int most) {
    tn_value *x = input(op, position);
    if (x->shape.rank < least || x->shape.rank > most)
        fail(op, "%s needs input %d to have %s%d dimensions, and its shape is %s", op->node->type,
             position,
             least == most           ? ""
             : x->shape.rank < least ? "at least "
                                     : "at most ",
             x->shape.rank < least ? least : most, shape_text(x));
    return x;
}

tn_value *float_input(tn_lowering *op, int position, int least, int most) {
    tn_value *x = input_of_rank(op, position, least, most);
    if (!tn_is_float(x->type))
        fail(op, "%s needs floats, not %s, for input %d", op->node->type, tn_type_name(x->type),
             position);
    return x;
}

bool wants_output(const tn_lowering *op, int position) {
    return position < op->output_count && *op->node->outputs.items[position];
}

void output(tn_lowering *op, int position, tn_value *value) {
    if (position < op->output_count) op->outputs[position] = (tn_datum){.value = value};
}

tn_expr *operand(tn_lowering *op, int position) {
    for (int i = 0; !op->has_shape && i < op->input_count; i++)
        if (op->inputs[i]) op->shape = broadcast_or_fail(op, op->shape, input(op, i)->shape);
    op->has_shape = true;
    return tn_load_broadcast(input(op, position), op->shape);
}

void result(tn_lowering *op, tn_expr *body) {
    output(op, 0, tn_map(body->type == TN_BOOL ? TN_BOOL : input(op, 0)->type, op->shape, body));
}

// ---- Attributes ----

const tn_onnx_attribute *attribute(const tn_lowering *op, const char *name) {
    for (int i = 0; i < op->node->attributes.count; i++)
        if (!strcmp(op->node->attributes.items[i].name, name))
            return &op->node->attributes.items[i];
    return NULL;
}

const tn_onnx_attribute *required_attribute(const tn_lowering *op, const char *name, int kind) {
    const tn_onnx_attribute *found = attribute(op, name);
    if (!found) fail(op, "%s needs the attribute '%s'", op->node->type, name);
    bool is_list = kind >= TN_ATTRIBUTE_FLOATS && kind <= TN_ATTRIBUTE_STRINGS;
    if (found->kind != kind || (!is_list && found->count != 1))
        fail(op, "%s's attribute '%s' is of the wrong kind", op->node->type, name);
    return found;
}

int64_t integer_attribute(const tn_lowering *op, const char *name, int64_t fallback) {
    return attribute(op, name) ? required_attribute(op, name, TN_ATTRIBUTE_INT)->integers[0]
                               : fallback;
}

double float_attribute(const tn_lowering *op, const char *name, double fallback) {
    return attribute(op, name) ? required_attribute(op, name, TN_ATTRIBUTE_FLOAT)->floats[0]
                               : fallback;
}

const char *string_attribute(const tn_lowering *op, const char *name, const char *fallback) {
    if (!attribute(op, name)) return fallback;
    return required_attribute(op, name, TN_ATTRIBUTE_STRING)->strings[0].bytes;
}

tn_type type_attribute(const tn_lowering *op, const char *name, tn_type fallback) {
    int64_t type = integer_attribute(op, name, 0);
    if (!type) type = fallback;
    if (type < 0 || type >= TN_INDEX || !tn_type_bits((tn_type)type))
        fail(op, "%s's attribute '%s' is %lld, which is no element type", op->node->type, name,
             (long long)type);
    return (tn_type)type;
}

int choice_attribute(const tn_lowering *op, const char *name, const char *const *choices) {
    const char *given = string_attribute(op, name, choices[0]);
    tn_text known = {.arena = op->ir->arena};
    for (int i = 0; choices[i]; i++) {
        if (!strcmp(given, choices[i])) return i;
        tn_print(&known, "%s%s", i ? ", " : "", choices[i]);
    }
    fail(op, "%s's attribute '%s' is '%s', not one of: %s", op->node->type, name, given,
         known.bytes);
}

tn_integers integers_attribute(const tn_lowering *op, const char *name) {
    if (!attribute(op, name)) return (tn_integers){-1, NULL};
    const tn_onnx_attribute *found = required_attribute(op, name, TN_ATTRIBUTE_INTS);
    return (tn_integers){found->count, found->integers};
}

const int64_t *counted_attribute(const tn_lowering *op, const char *name, int count,
                                 int64_t fallback) {
    tn_integers given = integers_attribute(op, name);
    if (given.count > 0 && given.count != count)
        fail(op, "%s's attribute '%s' has %d entries, not %d", op->node->type, name, given.count,
             count);
    int64_t *values = TN_NEW(op->ir->arena, int64_t, count);
    for (int i = 0; i < count; i++) values[i] = given.count > 0 ? given.at[i] : fallback;
    return values;
}

tn_integers integers_argument(tn_lowering *op, int position, const char *name) {
    tn_value *x = optional_input(op, position);
    if (!x) return integers_attribute(op, name);
    if (!tn_is_integer(x->type))
        fail(op, "%s's %s are %s, not integers", op->node->type, name, tn_type_name(x->type));
    int count;
    const tn_scalar *elements = tn_settle_elements(x, &count);
    int64_t *values = TN_NEW(op->ir->arena, int64_t, count);
    for (int i = 0; i < count; i++) values[i] = elements[i].integer;
    return (tn_integers){count, values};
}

tn_dim *sizes_argument(tn_lowering *op, int position, const char *name, int *count) {
    tn_value *x = optional_input(op, position);
    if (x) return tn_sizes_of(x, count);
    tn_integers given = integers_attribute(op, name);
    *count = given.count < 0 ? 0 : given.count;
    tn_dim *sizes = TN_NEW(op->ir->arena, tn_dim, *count);
    for (int i = 0; i < *count; i++) sizes[i] = size(op, given.at[i]);
    return given.count < 0 ? NULL : sizes;
}

tn_dim size_from(tn_expr *x) {
    return tn_sizes_of(tn_map(TN_INT64, (tn_dims){0}, tn_cast(x, TN_INT64)), NULL)[0];
}

// ---- Checks ----

int checked_axis(const tn_lowering *op, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank)
        fail(op, "%s's axis %lld is out of range for %d dimensions", op->node->type,
             (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

int axis_attribute(const tn_lowering *op, int64_t fallback, int rank) {
    return checked_axis(op, integer_attribute(op, "axis", fallback), rank);
}

static void check_rank(const tn_lowering *op, int rank) {
    if (rank > TN_MAX_RANK)
        tn_refuse(op->ir, "%s makes a tensor of %d dimensions; the limit is %d", op->node->type,
                  rank, TN_MAX_RANK);
}

uint64_t axis_mask(const tn_lowering *op, tn_integers axes, int rank) {
    check_rank(op, rank);
    uint64_t mask = 0;
    for (int i = 0; i < axes.count; i++) {
        uint64_t bit = TN_AXIS_BIT(checked_axis(op, axes.at[i], rank));
        if (mask & bit) fail(op, "%s names axis %lld twice", op->node->type, (long long)axes.at[i]);
        mask |= bit;
    }
    return mask;
}

tn_dims checked_shape(tn_lowering *op, const tn_dim *sizes, int count) {
    check_rank(op, count);
    tn_dims shape = {.rank = count};
    for (int k = 0; k < count; k++) {
        tn_demand(tn_less_equal(size(op, 0), sizes[k]), "%s would give a dimension of %s",
                  op->node->type, tn_dim_text(sizes[k]));
        // The maximum changes nothing once the requirement holds, but shows it in the range.
        shape.at[k] =
            sizes[k]->holds & TN_HAS_LATE_SYMBOL ? tn_max(sizes[k], size(op, 0)) : sizes[k];
    }
    return shape;
}

void require_equal(tn_lowering *op, tn_value *a, int a_axis, tn_value *b, int b_axis) {
    tn_dim left = a->shape.at[a_axis], right = b->shape.at[b_axis];
    tn_expr *equal = tn_equal(left, right);
    // Until a run says otherwise an input is taken not to be empty, and that is a guess too.
    if (tn_is(equal, 0) && (tn_is(left, 0) || tn_is(right, 0)) &&
        (left->holds | right->holds) & TN_HAS_INPUT_SYMBOL)
        op->ir->assumptions->guessed |= !op->ir->assumptions->real;
    tn_demand(equal, "%s needs dimension %d of %s to equal dimension %d of %s", op->node->type,
              a_axis, shape_text(a), b_axis, shape_text(b));
}

tn_dims broadcast_or_fail(tn_lowering *op, tn_dims a, tn_dims b) {
    tn_dims shape;
    if (!tn_broadcast_shapes(a, b, &shape))
        fail(op, "%s cannot broadcast %s with %s", op->node->type, tn_shape_text(op->ir, a),
             tn_shape_text(op->ir, b));
    return shape;
}

tn_expr *load_stretched(tn_lowering *op, tn_value *x, tn_dims whole) {
    int skipped = whole.rank - x->shape.rank;
    bool fits = skipped >= 0;
    for (int k = 0; fits && k < x->shape.rank; k++) {
        tn_dim both = tn_broadcast_dims(x->shape.at[k], whole.at[skipped + k]);
        fits = both && tn_require(tn_equal(both, whole.at[skipped + k]));
    }
    if (!fits)
        fail(op, "%s cannot broadcast %s to %s", op->node->type, shape_text(x),
             tn_shape_text(op->ir, whole));
    return tn_load_broadcast(x, whole);
}
