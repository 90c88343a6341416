// Indices as polynomials. A SUM holds monomials in the order of their ids, each with a factor, and
// a constant; a PRODUCT holds atoms in the same order. With one form for each polynomial, equality
// is a comparison of pointers, and terms cancel by themselves.
#include "ir/internal.h"

typedef TN_VECTOR(tn_term) terms;

int tn_term_count(tn_dim x) {
    if (x->op != TN_SUM && x->op != TN_CONSTANT) return 1;
    return x->count + (x->constant.integer != 0);
}

tn_term tn_term_at(tn_dim x, int position) {
    if (x->op != TN_SUM && x->op != TN_CONSTANT) return (tn_term){1, x};
    if (position == x->count) return (tn_term){x->constant.integer, NULL};
    return (tn_term){x->factors[position], x->args[position]};
}

int tn_atom_count(tn_dim monomial) {
    return !monomial ? 0 : monomial->op == TN_PRODUCT ? monomial->count : 1;
}

tn_dim tn_atom_at(tn_dim monomial, int position) {
    return monomial->op == TN_PRODUCT ? monomial->args[position] : monomial;
}

static int order_of(tn_term term) {
    return term.monomial ? term.monomial->id : INT32_MAX;
}

static void add_term(tn_ir *ir, terms *sum, tn_term term) {
    if (term.monomial && term.monomial->op == TN_CONSTANT)
        term =
            (tn_term){tn_saturating_multiply(term.factor, term.monomial->constant.integer), NULL};
    int place = sum->count;
    while (place > 0 && order_of(sum->items[place - 1]) > order_of(term)) place--;
    if (place > 0 && sum->items[place - 1].monomial == term.monomial) {
        sum->items[place - 1].factor = tn_saturating_add(sum->items[place - 1].factor, term.factor);
        return;
    }
    TN_PUSH(ir->arena, *sum, term);
    for (int i = sum->count - 1; i > place; i--) sum->items[i] = sum->items[i - 1];
    sum->items[place] = term;
}

static tn_dim from_terms(tn_ir *ir, const terms *sum) {
    tn_expr *few_args[16];
    int64_t few_factors[16];
    bool few = sum->count <= TN_COUNT(few_args);
    tn_expr **args = few ? few_args : TN_NEW(ir->arena, tn_expr *, sum->count);
    int64_t *factors = few ? few_factors : TN_NEW(ir->arena, int64_t, sum->count);
    struct tn_expr draft = {.op = TN_SUM, .type = TN_INDEX, .args = args, .factors = factors};
    for (int i = 0; i < sum->count; i++) {
        tn_term term = sum->items[i];
        if (!term.monomial) {
            draft.constant.integer = term.factor;
        } else if (term.factor) {
            args[draft.count] = term.monomial;
            factors[draft.count++] = term.factor;
        }
    }
    if (draft.count == 0) return tn_size(ir, draft.constant.integer);
    if (draft.count == 1 && factors[0] == 1 && draft.constant.integer == 0) return args[0];
    return tn_intern(ir, draft);
}

static tn_dim term_value(tn_ir *ir, tn_term term) {
    return from_terms(ir, &(terms){&term, 1, 1});
}

tn_dim tn_add_scaled(tn_dim a, int64_t factor, tn_dim b) {
    tn_term room[16];
    terms sum = {room, 0, TN_COUNT(room)};
    for (int i = 0; i < tn_term_count(a); i++) add_term(a->ir, &sum, tn_term_at(a, i));
    for (int i = 0; i < tn_term_count(b); i++) {
        tn_term term = tn_term_at(b, i);
        term.factor = tn_saturating_multiply(term.factor, factor);
        add_term(a->ir, &sum, term);
    }
    return from_terms(a->ir, &sum);
}

static tn_dim from_atoms(const tn_exprs *atoms) {
    if (atoms->count <= 1) return atoms->count ? atoms->items[0] : NULL;
    return tn_make(TN_PRODUCT, TN_INDEX, atoms->count, atoms->items);
}

static tn_dim multiply_monomials(tn_dim a, tn_dim b) {
    if (!a || !b) return a ? a : b;
    tn_expr *room[16];
    tn_exprs atoms = {room, 0, TN_COUNT(room)};
    int i = 0, j = 0, in_a = tn_atom_count(a), in_b = tn_atom_count(b);
    while (i < in_a || j < in_b) {
        bool from_a = j == in_b || (i < in_a && tn_atom_at(a, i)->id < tn_atom_at(b, j)->id);
        TN_PUSH(a->ir->arena, atoms, from_a ? tn_atom_at(a, i++) : tn_atom_at(b, j++));
    }
    return from_atoms(&atoms);
}

static tn_term multiply_terms(tn_term a, tn_term b) {
    return (tn_term){tn_saturating_multiply(a.factor, b.factor),
                     multiply_monomials(a.monomial, b.monomial)};
}

tn_dim tn_multiply_indices(tn_dim a, tn_dim b) {
    tn_term room[16];
    terms sum = {room, 0, TN_COUNT(room)};
    for (int i = 0; i < tn_term_count(a); i++)
        for (int j = 0; j < tn_term_count(b); j++)
            add_term(a->ir, &sum, multiply_terms(tn_term_at(a, i), tn_term_at(b, j)));
    return from_terms(a->ir, &sum);
}

static bool divide_term(tn_ir *ir, tn_term x, tn_term divisor, tn_term *quotient) {
    if (x.factor == INT64_MIN || x.factor % divisor.factor) return false;
    tn_expr *room[16];
    tn_exprs atoms = {room, 0, TN_COUNT(room)};
    int cancelled = 0, needed = tn_atom_count(divisor.monomial);
    for (int i = 0; i < tn_atom_count(x.monomial); i++) {
        tn_dim atom = tn_atom_at(x.monomial, i);
        if (cancelled < needed && atom == tn_atom_at(divisor.monomial, cancelled))
            cancelled++;
        else
            TN_PUSH(ir->arena, atoms, atom);
    }
    if (cancelled < needed) return false;
    *quotient = (tn_term){x.factor / divisor.factor, from_atoms(&atoms)};
    return true;
}

static tn_term leading_term(tn_dim x) {
    tn_term best = tn_term_at(x, 0);
    for (int i = 1; i < tn_term_count(x); i++)
        if (tn_atom_count(tn_term_at(x, i).monomial) > tn_atom_count(best.monomial))
            best = tn_term_at(x, i);
    return best;
}

static int variable_terms(tn_dim x) {
    return x->op == TN_SUM || x->op == TN_CONSTANT ? x->count : 1;
}

tn_dim tn_divide_terms(tn_dim x, tn_dim divisor, tn_dim *rest) {
    tn_ir *ir = x->ir;
    tn_dim quotient = tn_size(ir, 0);
    *rest = x;
    if (tn_term_count(divisor) == 0) return quotient;
    tn_term leading = leading_term(divisor), part;
    for (int i = 0; i < tn_term_count(*rest); i++) {
        if (!divide_term(ir, tn_term_at(*rest, i), leading, &part)) continue;
        tn_dim step = term_value(ir, part);
        tn_dim left = tn_add_scaled(*rest, -1, tn_multiply_indices(step, divisor));
        // A divisor of several terms may bring in new ones, which would be no progress.
        if (tn_term_count(divisor) > 1 && variable_terms(left) >= variable_terms(*rest)) continue;
        quotient = tn_add_scaled(quotient, 1, step);
        *rest = left;
        i = -1;
    }
    return quotient;
}

tn_dim tn_exact_quotient(tn_dim x, tn_dim divisor) {
    if (tn_term_count(divisor) == 0) return NULL;
    // Long division, each step cancelling a term of the highest degree.
    tn_ir *ir = x->ir;
    tn_dim quotient = tn_size(ir, 0);
    tn_term leading = leading_term(divisor), part;
    for (int steps = 0; steps < 256 && tn_term_count(x); steps++) {
        int degree = tn_atom_count(leading_term(x).monomial), i = 0;
        while (i < tn_term_count(x) && (tn_atom_count(tn_term_at(x, i).monomial) < degree ||
                                        !divide_term(ir, tn_term_at(x, i), leading, &part)))
            i++;
        if (i == tn_term_count(x)) return NULL;
        tn_dim step = term_value(ir, part);
        quotient = tn_add_scaled(quotient, 1, step);
        x = tn_add_scaled(x, -1, tn_multiply_indices(step, divisor));
    }
    return tn_term_count(x) ? NULL : quotient;
}

bool tn_is_multiple(tn_dim x, int64_t factor) {
    for (int i = 0; i < tn_term_count(x); i++)
        if (tn_term_at(x, i).factor % factor) return false;
    return true;
}

tn_dim tn_stride(tn_dim x, tn_dim axis) {
    if (axis->op != TN_AXIS) return tn_size(x->ir, 0);
    uint64_t bit = TN_AXIS_BIT(axis->detail);
    tn_dim rest, stride = tn_divide_terms(x, axis, &rest);
    return (stride->axes | rest->axes) & bit ? NULL : stride;
}

tn_dim tn_plus(tn_dim x, int64_t amount) {
    return tn_add_scaled(x, 1, tn_size(x->ir, amount));
}

tn_dim tn_times(tn_dim x, int64_t factor) {
    return tn_add_scaled(tn_size(x->ir, 0), factor, x);
}

tn_dim tn_span(tn_ir *ir, tn_dims shape, int first, int end) {
    tn_dim product = tn_size(ir, 1);
    for (int k = first; k < end; k++) product = tn_multiply_indices(product, shape.at[k]);
    return product;
}

tn_dim tn_volume(tn_ir *ir, tn_dims shape) {
    return tn_span(ir, shape, 0, shape.rank);
}
