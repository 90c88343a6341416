#include "ops/assignment.h"

enum { MOST_MAPS = 24, LEAST_SHARE = 2, MARGIN = 16, LONGEST_CHAIN = 8 };

// ---- Indices ----

// The element at `position`, or -1 for one that no formula is sought for.
static int64_t entry_at(const tn_value *table, int64_t position) {
    int64_t entry = tn_read_element(table->type, table->data, position).integer;
    return entry < 0 || entry > INT32_MAX ? -1 : entry;
}

// Of the part of a constant that a load can reach.
typedef struct lattice {
    const tn_value *table;
    int64_t counts[TN_MAX_RANK], strides[TN_MAX_RANK], steps[TN_MAX_RANK];
} lattice;

static bool goes_evenly(const lattice *l, int axis, int64_t position, int64_t expected) {
    if (expected < 0 || expected > INT32_MAX) return false;
    if (axis == l->table->shape.rank) return entry_at(l->table, position) == expected;
    for (int64_t i = 0; i < l->counts[axis]; i++)
        if (!goes_evenly(l, axis + 1, position + i * l->strides[axis],
                         expected + i * l->steps[axis]))
            return false;
    return true;
}

static tn_expr *table_by_formula(tn_expr *load) {
    lattice l = {.table = load->value};
    int64_t origin = 0, stride = 1, place;
    for (int k = load->count - 1; k >= 0; k--) {
        int64_t extent = load->value->shape.at[k]->constant.integer;
        bool is_held = tn_known(load->args[k], &place);
        if (is_held && (place < 0 || place >= extent)) return load;
        origin += is_held ? place * stride : 0;
        l.counts[k] = is_held ? 1 : extent;
        l.strides[k] = stride;
        stride *= extent;
    }
    int64_t first = entry_at(l.table, origin);
    tn_dim formula = tn_size(load->ir, first);
    for (int k = 0; k < load->count; k++) {
        if (l.counts[k] > 1) l.steps[k] = entry_at(l.table, origin + l.strides[k]) - first;
        formula = tn_add(formula, tn_times(load->args[k], l.steps[k]));
    }
    return goes_evenly(&l, 0, origin, first) ? tn_cast(formula, load->type) : load;
}

static tn_expr *without_load(void *state, tn_expr *x) {
    int *budget = state;
    if (x->op != TN_LOAD || !tn_is_integer(x->value->type) || x->holds & TN_HAS_CHECK ||
        --*budget < 0)
        return x;
    if (x->value->constant) return table_by_formula(x);
    if (!tn_is_map(x->value) || x->value->producer->body->holds & TN_HAS_REDUCE) return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, without_load, budget);
}

tn_expr *tn_index_by_formula(tn_expr *index) {
    if (index->ir->unoptimized) return index;
    tn_expr *formula = tn_rewrite(index, TN_HAS_LOAD, without_load, &(int){MOST_MAPS});
    return formula->holds & (TN_HAS_LOAD | TN_HAS_CHECK) ? index : formula;
}

// ---- Slices ----

// Finds the update's place for each of the base's, and whether there is one. NULL if the index is
// no slice.
static tn_expr *invert(tn_dims shape, tn_dims domain, tn_dims index, tn_dims *inverse) {
    tn_ir *ir = index.at[0]->ir;
    tn_dims at = tn_axes(shape), own = tn_axes(domain);
    tn_expr *inside = tn_boolean(ir, true);
    *inverse = (tn_dims){.rank = domain.rank};
    for (int k = 0; k < shape.rank; k++) {
        if (tn_is_symbolic(index.at[k])) {
            inside = tn_and(inside, tn_equal(at.at[k], index.at[k]));
            continue;
        }
        int axis = tn_axis_depth(index.at[k]) - 1;
        tn_dim stride = axis < 0 || inverse->at[axis] ? NULL : tn_stride(index.at[k], own.at[axis]);
        int64_t step;
        if (!stride || !tn_known(stride, &step) || step < 1) return NULL;
        tn_dim start = tn_subtract(index.at[k], tn_times(own.at[axis], step));
        if (!tn_is_symbolic(start)) return NULL;
        tn_dim distance = tn_subtract(at.at[k], start);
        inverse->at[axis] = tn_quotient(distance, stride);
        inside = tn_and(inside, tn_and(tn_inside(distance, tn_times(domain.at[axis], step)),
                                       tn_equal(tn_remainder(distance, stride), tn_size(ir, 0))));
    }
    for (int axis = 0; axis < domain.rank; axis++)
        if (!inverse->at[axis] && !tn_is(domain.at[axis], 1)) return NULL;
    return inside;
}

// However great the open sizes turn out.
static bool is_large_share(const tn_value *base, tn_dims domain, tn_dims index) {
    for (int k = 0; k < index.rank; k++) {
        int axis = tn_axis_depth(index.at[k]) - 1;
        tn_dim extent = base->shape.at[k], taken = axis < 0 ? tn_like(extent, 1) : domain.at[axis];
        tn_expr *covers = tn_less_equal(extent, tn_plus(tn_times(taken, LEAST_SHARE), MARGIN));
        if (!(tn_known(extent, NULL) && tn_known(taken, NULL)) && !tn_is(covers, 1)) return false;
    }
    return tn_hint(tn_volume(base->ir, domain)) >=
           tn_hint(tn_volume(base->ir, base->shape)) / LEAST_SHARE;
}

// A scatter changes a stored value where it lies, but a map's kernel can take a few slices along.
static bool is_written_anyway(const tn_value *base) {
    for (int chain = 0; chain < LONGEST_CHAIN;) {
        if (!tn_is_map(base) || base->producer->block != base->ir->block) return false;
        tn_expr *body = base->producer->body;
        bool assigns = body->op == TN_CHOOSE && body->args[2]->op == TN_LOAD;
        if (!assigns && !(body->op == TN_LOAD && tn_is_transparent(base))) return true;
        base = assigns ? body->args[2]->value : body->value;
        chain += assigns;
    }
    return false;
}

// As a map, its elements are still known without a run.
static bool may_be_a_shape(const tn_value *base) {
    return base->elements ||
           (base->constant && tn_volume(base->ir, base->shape)->high <= TN_MAX_RANK);
}

tn_value *tn_assign_slice(tn_value *base, tn_dims domain, tn_dims index, tn_expr *update) {
    if (base->ir->unoptimized || !index.rank) return NULL;
    tn_dims inverse;
    tn_expr *inside = invert(base->shape, domain, index, &inverse);
    if (!inside ||
        !(may_be_a_shape(base) || is_large_share(base, domain, index) || is_written_anyway(base)))
        return NULL;
    return tn_map(
        base->type, base->shape,
        tn_choose(inside, tn_substitute(update, inverse), tn_load(base, tn_axes(base->shape))));
}
