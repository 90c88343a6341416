// Symbolic bounds on indices, where numeric ranges are too coarse: i < S, or min(S, 512) <= S. A
// proof first replaces each axis by the end of its range that is worst, and then does the same to
// the atoms that are left, one at a time.
#include "ir/internal.h"

typedef enum unknowns { AXES, LATE_SYMBOLS } unknowns;

static bool varies(tn_dim x, unknowns kind) {
    return !tn_is_symbolic(x) || (kind == LATE_SYMBOLS && (x->holds & TN_HAS_LATE_SYMBOL));
}

static tn_dim numeric_end(tn_dim x, bool upper) {
    int64_t end = upper ? x->high : x->low;
    return end == INT64_MIN || end == INT64_MAX ? NULL : tn_size(x->ir, end);
}

// Coefficients saturate, and a proof must not rest on one that has, or that a sum could make to.
static bool is_huge(tn_dim x) {
    const int64_t limit = INT64_MAX / 2;
    for (int i = 0; i < tn_term_count(x); i++)
        if (tn_term_at(x, i).factor > limit || tn_term_at(x, i).factor < -limit) return true;
    return false;
}

// rest + slope * point, or NULL if that cannot be trusted.
static tn_dim value_at(tn_dim rest, tn_dim slope, tn_dim point) {
    if (!point || is_huge(rest)) return NULL;
    tn_dim product = tn_multiply(slope, point);
    return is_huge(product) ? NULL : tn_add(rest, product);
}

static tn_dim extreme(tn_dim x, bool upper, unknowns kind);

static tn_dim extreme_of_product(tn_dim x, bool upper, unknowns kind) {
    tn_dim product = tn_size(x->ir, 1);
    int varying = 0, negative = 0;
    for (int i = 0; i < x->count; i++) {
        tn_dim atom = x->args[i], end = extreme(atom, upper, kind);
        if (!end || (atom->low < 0 && !varies(atom, kind))) return NULL;
        varying += varies(atom, kind);
        negative += atom->low < 0 || (!upper && end->low < 0);
        product = tn_multiply(product, end);
        if (is_huge(product)) return NULL;
    }
    return negative && varying > 1 ? NULL : product;
}

// For a choice between two values; `either_bounds` if a bound on one alone holds for the result.
static tn_dim extreme_of_pair(tn_dim a, tn_dim b, bool either_bounds, bool upper, unknowns kind) {
    a = extreme(a, upper, kind);
    b = extreme(b, upper, kind);
    if (!a || !b) return either_bounds ? (a ? a : b) : NULL;
    return upper != either_bounds ? tn_max(a, b) : tn_min(a, b);
}

static tn_dim symbolic_end(tn_dim x, bool upper, unknowns kind) {
    tn_dim end = NULL;
    switch (x->op) {
    case TN_SUM:
        end = tn_size(x->ir, x->constant.integer);
        for (int i = 0; end && i < x->count; i++) {
            tn_dim part = extreme(x->args[i], upper == (x->factors[i] > 0), kind);
            end = value_at(end, tn_size(x->ir, x->factors[i]), part);
        }
        return end;
    case TN_PRODUCT: return extreme_of_product(x, upper, kind);
    case TN_AXIS:
    case TN_CHECKED:
    case TN_REMAINDER:
        return upper ? extreme(tn_plus(x->args[x->count - 1], -1), true, kind) : NULL;
    case TN_QUOTIENT:
        if (varies(x->args[1], kind))
            return upper && x->args[0]->low >= 0 ? extreme(x->args[0], true, kind) : NULL;
        end = extreme(x->args[0], upper, kind);
        return end ? tn_quotient(end, x->args[1]) : NULL;
    case TN_MIN:
    case TN_MAX:
        return extreme_of_pair(x->args[0], x->args[1], upper == (x->op == TN_MIN), upper, kind);
    case TN_SELECT:
    case TN_CHOOSE: return extreme_of_pair(x->args[1], x->args[2], false, upper, kind);
    case TN_SYMBOL: return upper && x->symbol->bound ? extreme(x->symbol->bound, true, kind) : NULL;
    default: return NULL;
    }
}

// A bound on x that is free of the unknowns, or NULL.
static tn_dim extreme(tn_dim x, bool upper, unknowns kind) {
    if (!varies(x, kind)) return x;
    // A deep expression is exponential as a tree, so its answers are kept: itself for none.
    enum { SHALLOW = 3 };
    tn_ir *ir = x->ir;
    if (!ir->extremes) ir->extremes = TN_NEW(ir->arena, tn_memo, 4);
    bool deep = x->op == TN_SYMBOL || x->height + x->formula_depth > SHALLOW;
    tn_memo *known = deep ? &ir->extremes[2 * kind + upper] : NULL;
    tn_dim end = known ? tn_memo_get(known, x) : NULL;
    if (end) return end == x ? NULL : end;
    end = symbolic_end(x, upper, kind);
    if (!end) end = numeric_end(x, upper);
    if (known) tn_memo_set(known, x, end ? end : x);
    return end;
}

tn_dim tn_upper_bound(tn_dim x) {
    return extreme(x, true, LATE_SYMBOLS);
}

static tn_dim newest_atom(tn_dim x) {
    tn_dim newest = NULL;
    for (int i = 0; i < tn_term_count(x); i++) {
        tn_dim monomial = tn_term_at(x, i).monomial;
        if (!monomial) continue;
        tn_dim atom = tn_atom_at(monomial, tn_atom_count(monomial) - 1);
        if (!newest || atom->id > newest->id) newest = atom;
    }
    return newest;
}

// x = rest + slope * atom, with the slope's sign known.
typedef struct line {
    tn_dim rest, slope;
    int depth;
} line;

static bool never_negative(tn_dim x, int depth);

static bool holds_at(line x, tn_dim point) {
    tn_dim value = value_at(x.rest, x.slope, point);
    return value && never_negative(value, x.depth - 1);
}

static bool never_negative(tn_dim x, int depth) {
    if (x->low >= 0) return true;
    if (x->high < 0 || depth == 0) return false;
    tn_dim atom = newest_atom(x);
    line form = {.depth = depth};
    form.slope = tn_divide_terms(x, atom, &form.rest);
    bool upper = !never_negative(form.slope, depth / 2);
    if (upper && !never_negative(tn_times(form.slope, -1), depth / 2)) return false;

    int64_t divisor;
    switch (atom->op) {
    case TN_MIN:
    case TN_MAX:
        if (upper == (atom->op == TN_MIN))
            return holds_at(form, atom->args[0]) || holds_at(form, atom->args[1]);
        return holds_at(form, atom->args[0]) && holds_at(form, atom->args[1]);
    case TN_SELECT: return holds_at(form, atom->args[1]) && holds_at(form, atom->args[2]);
    case TN_SYMBOL:
        if (upper && holds_at(form, atom->symbol->bound)) return true;
        break;
    case TN_QUOTIENT:
        // d * (y / d) lies from y - d + 1 to y, and x >= 0 if d * x > -d.
        if (tn_known(atom->args[1], &divisor)) {
            line times = {tn_plus(tn_times(form.rest, divisor), divisor - 1), form.slope, depth};
            if (holds_at(times, tn_plus(atom->args[0], upper ? 0 : 1 - divisor))) return true;
        }
        break;
    case TN_REMAINDER:
        if (upper && atom->args[1]->low > 0 && holds_at(form, tn_plus(atom->args[1], -1)))
            return true;
        break;
    default: break;
    }
    return holds_at(form, numeric_end(atom, upper));
}

// Whether b - a is at least `gap`, which is 0 or 1.
static bool proves_gap(tn_dim a, tn_dim b, int gap) {
    if (a->high < b->low || (!gap && (a == b || a->high == b->low))) return true;
    if (a->low > b->high || is_huge(a) || is_huge(b)) return false;
    tn_dim least = extreme(tn_plus(tn_subtract(b, a), -gap), false, AXES);
    return least && never_negative(least, 8);
}

bool tn_proves_at_most(tn_dim a, tn_dim b) {
    return proves_gap(a, b, 0);
}

bool tn_proves_less(tn_dim a, tn_dim b) {
    return proves_gap(a, b, 1);
}
