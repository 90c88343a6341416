// Quotients and remainders of indices. A reshape splits an offset with them and the next load joins
// it again, so the rules here are what make a chain of views cost nothing.
#include "ir/internal.h"

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a < 0 ? -a : a;
}

static bool is_below(tn_dim x, tn_dim limit) {
    return tn_proves_at_most(tn_size(x->ir, 0), x) && tn_proves_less(x, limit);
}

// Splits x into whole * divisor + rest, with a constant term brought below a constant divisor.
static tn_dim split(tn_dim x, tn_dim divisor, tn_dim *rest) {
    tn_dim whole = tn_divide_terms(x, divisor, rest);
    int64_t size;
    if (!tn_known(divisor, &size) || (*rest)->op != TN_SUM) return whole;
    int64_t carry = tn_floor_divide((*rest)->constant.integer, size);
    *rest = tn_add_scaled(*rest, -carry, divisor);
    return tn_plus(whole, carry);
}

// The greatest factor of `divisor` that is plain to see in `term`.
static tn_dim shared_factor(tn_term term, tn_dim divisor) {
    int64_t number = term.factor == INT64_MIN ? 1 : term.factor;
    for (int i = 0; i < tn_term_count(divisor); i++)
        number = common_divisor(tn_term_at(divisor, i).factor, number);
    tn_dim factor = tn_size(divisor->ir, number);
    for (int i = 0; i < tn_atom_count(term.monomial); i++) {
        tn_dim atom = tn_atom_at(term.monomial, i);
        if (atom->axes || atom->low < 0) continue;
        tn_dim larger = tn_multiply_indices(factor, atom);
        if (tn_exact_quotient(divisor, larger)) factor = larger;
    }
    return factor;
}

// x = unit * high + low, where 0 <= low < unit and the divisor is unit * count.
typedef struct digits {
    tn_dim unit, count, high, low;
} digits;

static bool find_digits(tn_dim x, tn_dim divisor, digits *found) {
    for (int i = 0; i < tn_term_count(x); i++) {
        tn_term term = tn_term_at(x, i);
        if (!term.monomial) continue;
        found->unit = shared_factor(term, divisor);
        if (tn_is(found->unit, 1) || found->unit == divisor) continue;
        found->high = split(x, found->unit, &found->low);
        found->count = tn_exact_quotient(divisor, found->unit);
        if (found->count && is_below(found->low, found->unit)) return true;
    }
    return false;
}

// The axis that x / divisor is, if x runs along it by a stride that is just short of the divisor or
// just past it. That is how a pad and a reshape shift each row of a matrix by its own number.
static tn_dim skewed_axis(tn_dim x, tn_dim divisor) {
    for (int i = 0; x->op == TN_SUM && x->count > 1 && !divisor->axes && i < x->count; i++) {
        tn_dim axis = x->args[i];
        if (axis->op != TN_AXIS) continue;
        tn_dim stride = tn_stride(x, axis);
        if (!stride || stride->axes || tn_is(stride, 1)) continue;
        tn_dim skew = tn_subtract(divisor, stride);
        if ((tn_is(skew, 1) || tn_is(skew, -1)) &&
            is_below(tn_subtract(x, tn_multiply(divisor, axis)), divisor))
            return axis;
    }
    return NULL;
}

static tn_dim reduced_quotient(tn_dim x, tn_dim divisor) {
    int64_t a, b;
    if (tn_known(x, &a) && tn_known(divisor, &b)) return tn_size(x->ir, tn_floor_divide(a, b));
    if (is_below(x, divisor)) return tn_size(x->ir, 0);
    digits parts;
    if (find_digits(x, divisor, &parts)) return tn_quotient(parts.high, parts.count);
    tn_dim row = skewed_axis(x, divisor);
    if (row) return row;
    if (x->op == TN_QUOTIENT) return tn_quotient(x->args[0], tn_multiply(x->args[1], divisor));
    if (x->op == TN_REMAINDER) {
        tn_dim count = tn_exact_quotient(x->args[1], divisor);
        if (count) return tn_remainder(tn_quotient(x->args[0], divisor), count);
    }
    // (y / a + c) / b is (y + c * a) / (a * b), which keeps a chain of strided windows one
    // division.
    if (x->op == TN_SUM && x->count == 1 && x->factors[0] == 1 && x->args[0]->op == TN_QUOTIENT) {
        tn_dim inner = x->args[0];
        return tn_quotient(tn_add_scaled(inner->args[0], x->constant.integer, inner->args[1]),
                           tn_multiply(inner->args[1], divisor));
    }
    return tn_make(TN_QUOTIENT, TN_INDEX, 2, (tn_expr *[]){x, divisor});
}

tn_dim tn_quotient(tn_dim x, tn_dim divisor) {
    if (divisor->high <= 0) return tn_size(x->ir, 0);
    tn_dim rest, whole = split(x, divisor, &rest);
    return tn_add(whole, reduced_quotient(rest, divisor));
}

// Drops each inner remainder whose modulus, times its factor, is a multiple of the divisor.
static tn_dim without_inner_remainders(tn_dim x, tn_dim divisor) {
    for (int i = 0; i < tn_term_count(x); i++) {
        tn_term term = tn_term_at(x, i);
        if (!term.monomial || term.monomial->op != TN_REMAINDER) continue;
        if (tn_exact_quotient(tn_times(term.monomial->args[1], term.factor), divisor))
            return tn_add_scaled(x, term.factor,
                                 tn_subtract(term.monomial->args[0], term.monomial));
    }
    return x;
}

tn_dim tn_remainder(tn_dim x, tn_dim divisor) {
    if (divisor->high <= 0) return tn_size(x->ir, 0);
    split(x, divisor, &x);
    int64_t a, b;
    if (tn_known(x, &a) && tn_known(divisor, &b))
        return tn_size(x->ir, a % b + (a % b < 0 ? b : 0));
    if (is_below(x, divisor)) return x;
    digits parts;
    if (find_digits(x, divisor, &parts))
        return tn_add(tn_multiply(tn_remainder(parts.high, parts.count), parts.unit), parts.low);
    tn_dim row = skewed_axis(x, divisor);
    if (row) return tn_subtract(x, tn_multiply(divisor, row));
    tn_dim simpler = without_inner_remainders(x, divisor);
    if (simpler != x) return tn_remainder(simpler, divisor);
    return tn_make(TN_REMAINDER, TN_INDEX, 2, (tn_expr *[]){x, divisor});
}

tn_dim tn_ceil_quotient(tn_dim x, tn_dim divisor) {
    return tn_quotient(tn_plus(tn_add(x, divisor), -1), divisor);
}

static bool count_division(void *count, tn_expr *x) {
    *(int *)count += x->axes && (x->op == TN_QUOTIENT || x->op == TN_REMAINDER);
    return x->axes && x->op != TN_AXIS;
}

int tn_divisions(tn_expr *x) {
    int count = 0;
    tn_visit(x, count_division, &count);
    return count;
}

// Joins the remainder `low` in an offset with the digit above it, if that is there too:
// (y / d) * d + y % d is y, and (y / d % e) * d + y % d is y % (d * e).
static tn_dim join_digit(tn_dim offset, tn_dim low) {
    tn_dim y = low->args[0], d = low->args[1], above = tn_quotient(y, d);
    tn_dim others, weight = tn_divide_terms(offset, low, &others);
    tn_dim next_weight = tn_multiply(weight, d);
    int divisions = tn_divisions(offset);

    tn_dim joined =
        tn_add(tn_subtract(others, tn_multiply(next_weight, above)), tn_multiply(weight, y));
    if (tn_divisions(joined) < divisions) return joined;
    for (int i = 0; i < tn_term_count(others); i++) {
        tn_dim monomial = tn_term_at(others, i).monomial;
        for (int j = 0; j < tn_atom_count(monomial); j++) {
            tn_dim high = tn_atom_at(monomial, j);
            if (high->op != TN_REMAINDER || tn_remainder(above, high->args[1]) != high) continue;
            joined = tn_add(tn_subtract(others, tn_multiply(next_weight, high)),
                            tn_multiply(weight, tn_remainder(y, tn_multiply(d, high->args[1]))));
            if (tn_divisions(joined) < divisions) return joined;
        }
    }
    return offset;
}

tn_dim tn_join_digits(tn_dim offset) {
    for (int i = 0; i < tn_term_count(offset); i++) {
        tn_dim monomial = tn_term_at(offset, i).monomial;
        for (int j = 0; j < tn_atom_count(monomial); j++) {
            tn_dim atom = tn_atom_at(monomial, j);
            if (atom->op != TN_REMAINDER || !atom->axes) continue;
            tn_dim joined = join_digit(offset, atom);
            if (joined != offset) return tn_join_digits(joined);
        }
    }
    return offset;
}

tn_dim tn_flatten(tn_ir *ir, tn_dims index, tn_dims shape) {
    TN_ASSERT(index.rank == shape.rank);
    tn_dim offset = tn_size(ir, 0);
    for (int k = 0; k < shape.rank; k++)
        offset = tn_add(tn_multiply(offset, shape.at[k]), index.at[k]);
    return tn_join_digits(offset);
}

tn_dims tn_unflatten(tn_dim offset, tn_dims shape) {
    tn_dims index = {.rank = shape.rank};
    int first = 0;
    while (first < shape.rank && tn_is(shape.at[first], 1)) first++;
    for (int k = shape.rank - 1; k >= 0; k--) {
        // An offset in range needs no remainder for its leading digit.
        index.at[k] = k == first ? offset : tn_remainder(offset, shape.at[k]);
        offset = tn_quotient(offset, shape.at[k]);
    }
    return index;
}
