// The constructors of expressions. Each folds constants and applies the identities that hold
// exactly. Integer arithmetic on sizes is lifted to TN_INDEX, which is how a tensor that carries a
// shape stays a polynomial through Shape, Gather, Mul and Concat.
#include <math.h>

#include "ir/internal.h"

tn_type tn_compute_type(tn_type type) {
    int bits = tn_type_bits(type);
    if (tn_is_float(type)) return bits < 32 ? TN_FLOAT32 : type;
    if (tn_is_integer(type) && bits < 8) return tn_integer_min(type) < 0 ? TN_INT8 : TN_UINT8;
    return type;
}

// ---- Leaves ----

tn_expr *tn_constant(tn_ir *ir, tn_type type, tn_scalar value) {
    struct tn_expr draft = {.op = TN_CONSTANT, .type = tn_compute_type(type), .constant = value};
    if (type == TN_INDEX || tn_type_bits(type) <= 64) draft.constant.raw[1] = 0;
    if (draft.type == TN_FLOAT32) draft.constant.real = (float)value.real;
    return tn_intern(ir, draft);
}

tn_expr *tn_number(tn_ir *ir, tn_type type, double value) {
    tn_type stored = type == TN_INDEX ? TN_INT64 : tn_compute_type(type);
    if (!tn_is_float(stored) && !tn_has_range(stored)) return tn_constant(ir, type, (tn_scalar){0});
    return tn_constant(ir, type,
                       tn_cast_scalar(TN_FLOAT64, (tn_scalar){.real = value}, stored, false));
}

tn_expr *tn_integer(tn_ir *ir, tn_type type, int64_t value) {
    tn_scalar scalar = {.integer = value};
    if (type != TN_INDEX) scalar = tn_cast_scalar(TN_INT64, scalar, tn_compute_type(type), false);
    return tn_constant(ir, type, scalar);
}

tn_expr *tn_like(tn_expr *other, double value) {
    return tn_number(other->ir, other->type, value);
}

tn_expr *tn_boolean(tn_ir *ir, bool value) {
    return tn_integer(ir, TN_BOOL, value);
}

tn_dim tn_size(tn_ir *ir, int64_t value) {
    return tn_integer(ir, TN_INDEX, value);
}

bool tn_known(tn_expr *x, int64_t *value) {
    if (x->op != TN_CONSTANT || !tn_has_range(x->type)) return false;
    if (value) *value = x->constant.integer;
    return true;
}

bool tn_is(tn_expr *x, double value) {
    if (x->op != TN_CONSTANT) return false;
    if (tn_is_float(x->type)) return x->constant.real == value;
    return tn_has_range(x->type) && (double)x->constant.integer == value &&
           (x->type != TN_UINT64 || value >= 0);
}

tn_dim tn_axis(int number, tn_dim extent) {
    if (tn_is(extent, 1)) return tn_size(extent->ir, 0);
    TN_ASSERT(number < 63 && extent->type == TN_INDEX);
    return tn_intern(
        extent->ir,
        (struct tn_expr){
            .op = TN_AXIS, .type = TN_INDEX, .count = 1, .args = &extent, .detail = number});
}

tn_dim tn_fresh_axis(tn_dim extent) {
    enum { FIRST = 24, COUNT = 24 }; // above any map's axes, and far more than one lowering nests
    tn_ir *ir = extent->ir;
    ir->fresh_axis = (ir->fresh_axis + 1) % COUNT;
    return tn_axis(FIRST + ir->fresh_axis, extent);
}

tn_dims tn_axes(tn_dims shape) {
    for (int k = 0; k < shape.rank; k++) shape.at[k] = tn_axis(k, shape.at[k]);
    return shape;
}

tn_expr *tn_given(tn_ir *ir, tn_type type) {
    return tn_intern(ir, (struct tn_expr){.op = TN_GIVEN, .type = type});
}

tn_expr *tn_numbered_given(tn_ir *ir, int number) {
    return tn_intern(ir, (struct tn_expr){.op = TN_GIVEN, .type = TN_FLOAT32, .detail = number});
}

// The node, or its value if all of its arguments are constants.
static tn_expr *fold(struct tn_expr draft) {
    tn_ir *ir = draft.args[0]->ir;
    tn_scalar values[3];
    for (int i = 0; i < draft.count; i++) {
        if (draft.args[i]->op != TN_CONSTANT) return tn_intern(ir, draft);
        values[i] = draft.args[i]->constant;
    }
    return tn_constant(ir, draft.type, tn_apply(&draft, values));
}

static tn_expr *fold_op(tn_op op, tn_type type, int count, tn_expr *const *args) {
    return fold((struct tn_expr){.op = op, .type = type, .count = count, .args = args});
}

// ---- Arithmetic ----

// The index that an integer equals, if it is just an index or a constant in another type.
static tn_dim as_index(tn_expr *x) {
    if (x->type == TN_INDEX) return x;
    if (!tn_is_integer(x->type) || !tn_fits(x, TN_INT64)) return NULL;
    if (x->op == TN_CONSTANT) return tn_size(x->ir, x->constant.integer);
    bool lossless =
        x->op == TN_CAST && x->args[0]->type == TN_INDEX && tn_fits(x->args[0], x->type);
    return lossless ? x->args[0] : NULL;
}

// Whether a kernel can compute an index that stands for data without overflowing a narrow tn_index.
static bool is_safe_index(tn_dim x) {
    return tn_is_symbolic(x) || tn_fits(x, TN_INT32);
}

static bool is_comparison(tn_op op) {
    return op == TN_EQUAL || op == TN_LESS || op == TN_LESS_EQUAL;
}

static tn_expr *compare_indices(tn_op op, tn_dim a, tn_dim b) {
    bool no = op == TN_LESS ? tn_proves_at_most(b, a) : tn_proves_less(b, a);
    if (op == TN_EQUAL) no = no || tn_proves_less(a, b);
    bool yes = op == TN_EQUAL  ? a == b
               : op == TN_LESS ? tn_proves_less(a, b)
                               : tn_proves_at_most(a, b);
    if (yes || no) return tn_boolean(a->ir, yes);
    if (op == TN_EQUAL && a->id > b->id) return tn_make(op, TN_BOOL, 2, (tn_expr *[]){b, a});
    return tn_make(op, TN_BOOL, 2, (tn_expr *[]){a, b});
}

// NULL if indices have no such operation.
static tn_expr *index_binary(tn_op op, tn_dim a, tn_dim b) {
    switch (op) {
    case TN_ADD: return tn_add_scaled(a, 1, b);
    case TN_SUBTRACT: return tn_add_scaled(a, -1, b);
    case TN_MULTIPLY: return tn_multiply_indices(a, b);
    case TN_DIVIDE: return a->low >= 0 && b->low > 0 ? tn_quotient(a, b) : NULL;
    case TN_MODULO: return a->low >= 0 && b->low > 0 ? tn_remainder(a, b) : NULL;
    case TN_MIN:
    case TN_MAX:
        if (tn_proves_at_most(a, b)) return op == TN_MIN ? a : b;
        if (tn_proves_at_most(b, a)) return op == TN_MIN ? b : a;
        return tn_make(op, TN_INDEX, 2, a->id < b->id ? (tn_expr *[]){a, b} : (tn_expr *[]){b, a});
    default: return is_comparison(op) ? compare_indices(op, a, b) : NULL;
    }
}

static bool is_modest(tn_dim x) {
    const int64_t limit = (int64_t)1 << 40;
    for (int i = 0; i < tn_term_count(x); i++)
        if (tn_term_at(x, i).factor > limit || tn_term_at(x, i).factor < -limit) return false;
    return true;
}

// Integer arithmetic done on indices, where both operands are indices underneath. Else NULL.
static tn_expr *lifted_binary(tn_op op, tn_expr *a, tn_expr *b) {
    tn_dim left = as_index(a), right = as_index(b);
    if (!left || !right) return NULL;
    bool orders = is_comparison(op) || op == TN_MIN || op == TN_MAX;
    if (!orders && !(is_modest(left) && is_modest(right))) return NULL;
    if ((left->axes || right->axes) && !(tn_fits(left, TN_INT32) && tn_fits(right, TN_INT32)) &&
        !(orders && left->op != TN_CONSTANT && right->op != TN_CONSTANT))
        return NULL;
    tn_expr *result = index_binary(op, left, right);
    if (!result || result->type == TN_BOOL) return result;
    return is_safe_index(result) ? tn_cast(result, a->type) : NULL;
}

static bool commutes(tn_op op) {
    return op == TN_ADD || op == TN_MULTIPLY || op == TN_MIN || op == TN_MAX || op == TN_AND ||
           op == TN_OR || op == TN_XOR || op == TN_EQUAL;
}

// With any constant operand of a commuting op on the right. NULL if no identity applies.
static tn_expr *by_identity(tn_op op, tn_expr *a, tn_expr *b) {
    bool exact = tn_has_range(a->type), logical = a->type == TN_BOOL;
    switch (op) {
    case TN_ADD:
    case TN_SUBTRACT:
    case TN_XOR: return tn_is(b, 0) ? a : NULL;
    case TN_MULTIPLY: return tn_is(b, 1) ? a : exact && tn_is(b, 0) ? b : NULL;
    case TN_DIVIDE: return tn_is(b, 1) ? a : NULL;
    case TN_AND: return a == b || (logical && tn_is(b, 1)) ? a : tn_is(b, 0) ? b : NULL;
    case TN_OR: return a == b || tn_is(b, 0) ? a : logical && tn_is(b, 1) ? b : NULL;
    case TN_MIN:
    case TN_MAX:
        if (a == b || tn_is(b, op == TN_MIN ? INFINITY : -INFINITY)) return a;
        if (!tn_fits(a, TN_INT64) || !tn_fits(b, TN_INT64)) return NULL;
        if (a->high <= b->low) return op == TN_MIN ? a : b;
        return b->high <= a->low ? (op == TN_MIN ? b : a) : NULL;
    case TN_EQUAL:
        if (exact && a == b) return tn_boolean(a->ir, true);
        if (a->op == TN_CAST && a->args[0]->type == TN_BOOL && (tn_is(b, 0) || tn_is(b, 1)))
            return tn_is(b, 0) ? tn_not(a->args[0]) : a->args[0];
        return NULL;
    default: return NULL;
    }
}

tn_expr *tn_binary(tn_op op, tn_expr *a, tn_expr *b) {
    if (a->type != b->type)
        tn_fail(a->ir, "cannot %s %s and %s: the types differ", tn_op_name(op),
                tn_type_name(a->type), tn_type_name(b->type));
    if (!tn_has_range(a->type) && !tn_is_float(a->type))
        tn_fail(a->ir, "cannot %s values of type %s", tn_op_name(op), tn_type_name(a->type));
    tn_type type = is_comparison(op) ? TN_BOOL : a->type;
    if (a->op == TN_CONSTANT && b->op == TN_CONSTANT) {
        // Indices saturate where integers would wrap.
        bool grows = op == TN_ADD || op == TN_SUBTRACT || op == TN_MULTIPLY;
        return grows && type == TN_INDEX ? index_binary(op, a, b)
                                         : fold_op(op, type, 2, (tn_expr *[]){a, b});
    }
    if (a->op == TN_CONSTANT && commutes(op)) return tn_binary(op, b, a);

    tn_expr *result = a->type == TN_INDEX ? index_binary(op, a, b) : by_identity(op, a, b);
    if (!result && a->type != TN_INDEX) result = lifted_binary(op, a, b);
    return result ? result : tn_make(op, type, 2, (tn_expr *[]){a, b});
}

tn_expr *tn_unary(tn_op op, tn_expr *x) {
    bool exact = tn_has_range(x->type);
    bool rounds = op == TN_FLOOR || op == TN_CEIL || op == TN_RINT;
    bool takes_integers = rounds || op == TN_NEGATE || op == TN_ABS || op == TN_NOT;
    if (exact ? !takes_integers : (!tn_is_float(x->type) || op == TN_NOT))
        tn_fail(x->ir, "cannot take the %s of a value of type %s", tn_op_name(op),
                tn_type_name(x->type));
    if (exact && (rounds || (op == TN_ABS && (x->low >= 0 || x->type == TN_UINT64)))) return x;
    if ((op == TN_NOT || op == TN_NEGATE) && x->op == op) return x->args[0];
    if (op == TN_NEGATE && as_index(x)) return tn_subtract(tn_like(x, 0), x);
    if (op == TN_ABS && x->type == TN_INDEX) return tn_max(x, tn_times(x, -1));
    if (op == TN_NOT && (x->op == TN_LESS || x->op == TN_LESS_EQUAL) &&
        tn_has_range(x->args[0]->type))
        return tn_binary(x->op == TN_LESS ? TN_LESS_EQUAL : TN_LESS, x->args[1], x->args[0]);
    return fold_op(op, x->type, 1, &x);
}

tn_expr *tn_with_care(tn_expr *x, tn_care care) {
    struct tn_expr draft = *x;
    draft.care = care;
    return tn_intern(x->ir, draft);
}

tn_expr *tn_not(tn_expr *x) {
    return tn_unary(TN_NOT, x);
}

tn_expr *tn_clamp(tn_expr *x, tn_expr *low, tn_expr *high) {
    return tn_min(tn_max(x, low), high);
}

tn_expr *tn_inside(tn_dim index, tn_dim extent) {
    return tn_and(tn_less_equal(tn_like(index, 0), index), tn_less(index, extent));
}

// ---- Conversions ----

static bool is_numeric(tn_type type) {
    return tn_has_range(type) || tn_is_float(type);
}

tn_expr *tn_cast(tn_expr *x, tn_type type) {
    type = tn_compute_type(type);
    if (x->type == type) return x;
    if (!is_numeric(x->type) || !is_numeric(type))
        tn_fail(x->ir, "cannot convert %s to %s", tn_type_name(x->type), tn_type_name(type));
    if (type == TN_BOOL) return tn_not(tn_equal(x, tn_like(x, 0)));
    if (x->op == TN_CAST) {
        tn_expr *source = x->args[0];
        bool widened = source->type == TN_FLOAT32 && x->type == TN_FLOAT64;
        if (widened || source->type == TN_BOOL || tn_fits(source, x->type))
            return tn_cast(source, type);
        // An exporter's int64(float(size)).
        bool small = source->low > -(1 << 24) && source->high < (1 << 24);
        if (small && tn_is_float(x->type) && tn_has_range(type)) return tn_cast(source, type);
    }
    if (type == TN_INDEX && x->op == TN_SELECT && tn_is_integer(x->type))
        return tn_select(x->args[0], tn_cast(x->args[1], type), tn_cast(x->args[2], type));
    return fold_op(TN_CAST, type, 1, &x);
}

static tn_expr *conversion(tn_op op, tn_expr *x, tn_type result, tn_type detail, bool saturate) {
    return fold((struct tn_expr){.op = op,
                                 .type = result,
                                 .count = 1,
                                 .args = &x,
                                 .detail = (int)detail,
                                 .saturate = saturate});
}

tn_expr *tn_narrow(tn_expr *x, tn_type type, bool saturate) {
    x = tn_cast(x, type);
    bool done = x->op == TN_NARROW && x->detail == (int)type && (x->saturate || !saturate);
    if (x->type == type || done || tn_fits(x, type)) return x;
    return conversion(TN_NARROW, x, x->type, type, saturate && tn_is_float(type));
}

tn_expr *tn_encode(tn_expr *x, tn_type type) {
    int bits = tn_type_bits(type);
    tn_type holder = bits <= 8    ? TN_UINT8
                     : bits == 16 ? TN_UINT16
                     : bits == 32 ? TN_UINT32
                                  : TN_UINT64;
    if (x->op == TN_DECODE && x->detail == (int)type && bits >= 8) return x->args[0];
    if (!tn_has_range(type)) return conversion(TN_ENCODE, x, holder, type, false);
    x = tn_cast(x, holder);
    return bits < 8 ? tn_and(x, tn_like(x, (1 << bits) - 1)) : x;
}

tn_expr *tn_decode(tn_expr *bits, tn_type type) {
    if (tn_has_range(type)) return tn_narrow(bits, type, false);
    if (bits->op == TN_ENCODE && bits->detail == (int)type)
        return tn_narrow(bits->args[0], type, false);
    return conversion(TN_DECODE, bits, tn_compute_type(type), type, false);
}

// ---- Choices ----

static tn_expr *choice(tn_op op, tn_expr *condition, tn_expr *yes, tn_expr *no) {
    if (condition->type != TN_BOOL)
        tn_fail(condition->ir, "a condition is %s, not bool", tn_type_name(condition->type));
    if (yes->type != no->type)
        tn_fail(condition->ir, "cannot choose between %s and %s: the types differ",
                tn_type_name(yes->type), tn_type_name(no->type));
    if (condition->op == TN_CONSTANT) return condition->constant.integer ? yes : no;
    if (yes == no) return yes;
    if (condition->op == TN_NOT) return choice(op, condition->args[0], no, yes);
    if (yes->type == TN_BOOL && tn_known(yes, NULL) && tn_known(no, NULL))
        return tn_is(yes, 1) ? condition : tn_not(condition);
    if (!((yes->holds | no->holds) & (TN_HAS_LOAD | TN_HAS_CHECK | TN_HAS_REDUCE))) op = TN_SELECT;
    if (yes->type != TN_INDEX && tn_is_symbolic(condition)) {
        tn_dim a = as_index(yes), b = as_index(no);
        if (a && b && tn_is_symbolic(a) && tn_is_symbolic(b))
            return tn_make(TN_CAST, yes->type, 1, (tn_expr *[]){choice(op, condition, a, b)});
    }
    return tn_make(op, yes->type, 3, (tn_expr *[]){condition, yes, no});
}

tn_expr *tn_select(tn_expr *condition, tn_expr *yes, tn_expr *no) {
    return choice(TN_SELECT, condition, yes, no);
}

tn_expr *tn_choose(tn_expr *condition, tn_expr *yes, tn_expr *no) {
    return choice(TN_CHOOSE, condition, yes, no);
}

tn_dim tn_checked(tn_expr *index, tn_dim extent) {
    tn_ir *ir = index->ir;
    if (!tn_has_range(index->type))
        tn_fail(ir, "an index is %s, not an integer", tn_type_name(index->type));
    if (tn_fits(index, TN_INT64)) {
        tn_dim x = tn_cast(index, TN_INDEX);
        if (tn_is(tn_inside(x, extent), 1)) return x;
        if (x->high < 0 && x->low > INT32_MIN && tn_is(tn_inside(tn_add(x, extent), extent), 1))
            return tn_add(x, extent);
    }
    return tn_intern(ir, (struct tn_expr){.op = TN_CHECKED,
                                          .type = TN_INDEX,
                                          .count = 2,
                                          .args = (tn_expr *[]){tn_cast(index, TN_INT64), extent},
                                          .origin = ir->origin});
}

// ---- Reduces ----

tn_expr *tn_identity(tn_ir *ir, tn_op combine, tn_type type) {
    return tn_constant(ir, type, tn_identity_value(combine, tn_compute_type(type)));
}

tn_expr *tn_reduce(tn_op combine, tn_dim axis, tn_expr *body) {
    if (body->type == TN_INDEX)
        return tn_cast(tn_reduce(combine, axis, tn_cast(body, TN_INT64)), TN_INDEX);
    if (!is_numeric(body->type)) tn_fail(body->ir, "cannot reduce %s", tn_type_name(body->type));
    if (axis->op != TN_AXIS) return body;
    tn_dim extent = axis->args[0];
    if (extent->high <= 0) return tn_identity(body->ir, combine, body->type);

    // The axis is numbered just past those that stay free, so that equal reduces are one node.
    uint64_t outer = (body->axes | extent->axes) & ~TN_AXIS_BIT(axis->detail) & ~TN_GIVEN_BIT;
    int number = outer ? 64 - __builtin_clzll(outer) : 0;
    if (number != axis->detail) {
        tn_dim renamed = tn_axis(number, extent);
        body = tn_replace_axis(body, axis, renamed);
        axis = renamed;
    }
    return tn_intern(body->ir, (struct tn_expr){.op = TN_REDUCE,
                                                .type = body->type,
                                                .count = 2,
                                                .args = (tn_expr *[]){axis, body},
                                                .detail = (int)combine});
}
