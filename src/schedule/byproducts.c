// A value that several steps read is stored. Where one of those is a map that takes each element at
// its own place, the maker's step gets that map as a second output: a norm its quantiser, or a
// convolution the activation that a skip connection passes by. Or a map that is stored joins the
// reduces that read it: a sum its norm, or a mean its variance. Either way, the reader gets the
// value as it is stored, rounded.
#include "ir/tensor.h"
#include "schedule/steps.h"

enum {
    FARTHEST = 16,      // steps by which a reader moves up
    LONGEST_ROW = 8192, // that a kernel still holds between its sweeps
    MOST_COST = 64,     // of the map that joins the other's kernel
    MOST_EPILOGUE = 16, // the same for a product's, which has few warps to do it with
    MOST_READS = 48,
};

static bool is_float_storage(const tn_step *step) {
    tn_type storage = step->outputs.items[0]->storage;
    return storage == TN_FLOAT32 || storage == TN_FLOAT16 || storage == TN_BFLOAT16;
}

static bool can_follow(const tn_step *step) {
    if (step->primitive != TN_MAP_NODE || step->tables || step->body->holds & TN_HAS_CHECK)
        return false;
    tn_type storage = step->outputs.items[0]->storage;
    return is_float_storage(step) || storage == TN_INT8 || storage == TN_UINT8 ||
           storage == TN_FLOAT8_E4M3FN || storage == TN_FLOAT8_E5M2;
}

// Of products, those that the target's own tiles compute, and store in 16 bits.
static bool can_lead(const tn_step *step) {
    const tn_node *node = step->node;
    bool is_tiled = tn_is_product_node(node) && !node->panel && !node->packing.group &&
                    !tn_is_gated(node) && tn_type_bits(step->views[0].value->storage) <= 16 &&
                    tn_type_bits(step->outputs.items[0]->storage) == 16;
    return (step->primitive == TN_MAP_NODE || is_tiled) && !step->byproduct &&
           is_float_storage(step);
}

static tn_dim position_in(tn_dims domain) {
    return tn_flatten(domain.at[0]->ir, tn_axes(domain), domain);
}

// The reader's load of the maker's output, if it has only one. Else NULL.
static tn_expr *find_link(const tn_step *maker, const tn_step *reader) {
    tn_exprs loads = tn_loads(reader->body);
    tn_expr *link = NULL;
    for (int i = 0; i < loads.count; i++) {
        if (loads.items[i]->value->buffer != maker->outputs.items[0]->buffer) continue;
        if (link) return NULL;
        link = loads.items[i];
    }
    return link && link->type == TN_FLOAT32 ? link : NULL;
}

// Whether x suits a kernel whose threads take vectors along the last axis of its domain.
static bool is_light(tn_expr *x, tn_dims domain) {
    tn_dim column = tn_axes(domain).at[domain.rank - 1];
    if (x->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) || tn_cost(x) > MOST_COST) return false;
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) {
        tn_dim offset = loads.items[i]->args[0];
        if (offset->holds & TN_HAS_LOAD) return false;
        if (!(offset->axes & column->axes)) continue;
        tn_dim stride = tn_stride(offset, column);
        if (!stride || !tn_is(stride, 1)) return false;
    }
    return true;
}

// `x`, which is over the axes of `from`, over those of `to`.
static tn_expr *moved(tn_expr *x, tn_dims from, tn_dims to) {
    return tn_substitute(x, tn_unflatten(position_in(to), from));
}

static tn_expr *as_stored(const tn_step *step, tn_expr *body) {
    return tn_narrow(body, step->outputs.items[0]->storage, false);
}

// The reader over another domain, with `element` for its link. NULL if it would slow a kernel.
static tn_expr *applied(const tn_step *reader, tn_expr *link, tn_dims domain, tn_expr *element) {
    if (reader->body->holds & TN_HAS_REDUCE) return NULL;
    tn_expr *given = tn_given(link->ir, link->type);
    tn_expr *function = moved(tn_replace(reader->body, link, given), reader->domain, domain);
    if (!is_light(function, domain) || tn_divisions(function)) return NULL;
    return tn_replace(function, given, element);
}

// ---- Of a product ----

// The reader takes all of its columns, or a run of whole chunks.
static bool join_product(tn_step *maker, const tn_step *reader, tn_expr *link, int alignment) {
    tn_ir *ir = link->ir;
    tn_dim rows = tn_span(ir, maker->domain, 0, 2), columns = maker->domain.at[2];
    tn_dim width = rows->high > 0 ? tn_exact_quotient(tn_volume(ir, reader->domain), rows) : NULL;
    if (!width || width->high < 1 || tn_cost(reader->body) > MOST_EPILOGUE) return false;
    tn_dims domain = tn_dims_set(maker->domain, 2, width);
    tn_dim start = tn_subtract(moved(link->args[0], reader->domain, domain),
                               tn_flatten(ir, tn_axes(domain), maker->domain));
    bool is_run = tn_known(start, NULL) && tn_known(width, NULL) && tn_known(columns, NULL) &&
                  start->low >= 0 && start->low + width->low <= columns->low &&
                  tn_is_multiple(start, alignment) && tn_is_multiple(width, alignment);
    if (!is_run && !(width == columns && tn_is(start, 0))) return false;
    // Anything else would be fetched while the tensor cores wait.
    for (int i = 0; i < reader->reads.count; i++)
        if (reader->reads.items[i] != link->value && !reader->reads.items[i]->fixed) return false;
    maker->byproduct = applied(reader, link, domain, as_stored(maker, tn_given(ir, TN_FLOAT32)));
    if (!maker->byproduct) return false;
    maker->byproduct_start = start->low;
    maker->byproduct_width = width;
    TN_PUSH(ir->arena, maker->outputs, reader->outputs.items[0]);
    return true;
}

// ---- Of a map ----

// Clears the axis if a reduce runs along another.
static bool find_other_reduce(void *state, tn_expr *x) {
    tn_dim *axis = state;
    if (x->op == TN_REDUCE && x->args[0] != *axis) *axis = NULL;
    return x->holds & TN_HAS_REDUCE;
}

static bool reduces_only_along(tn_expr *x, tn_dim axis) {
    tn_visit(x, find_other_reduce, &axis);
    return axis && x->holds & TN_HAS_REDUCE;
}

static bool find_first_axis(void *state, tn_expr *x) {
    tn_dim *axis = state;
    if (x->op == TN_REDUCE && !*axis) *axis = x->args[0];
    return x->holds & TN_HAS_REDUCE;
}

// Whether two maps sweep the same terms in turn, as for a mean and then a variance. A kernel does
// not share out a reduce that is behind a condition.
static bool sweep_alike(tn_expr *first, tn_expr *second) {
    tn_dim axis = NULL;
    bool shares_terms = false;
    tn_visit(first, find_first_axis, &axis);
    tn_exprs loads[] = {tn_loads(first), tn_loads(second)};
    for (int i = 0; i < loads[0].count; i++)
        for (int k = 0; k < loads[1].count; k++)
            shares_terms |= loads[0].items[i] == loads[1].items[k] &&
                            !loads[0].items[i]->value->fixed &&
                            loads[0].items[i]->axes & axis->axes;
    return shares_terms && !tn_chooses(second) && !(first->holds & TN_HAS_CHECK) &&
           reduces_only_along(first, axis) && reduces_only_along(second, axis);
}

// The maker as a byproduct of the reader's kernel, or NULL.
static tn_expr *before_reader(const tn_step *maker, const tn_step *reader) {
    tn_expr *element = moved(maker->body, maker->domain, reader->domain);
    int last = reader->domain.rank - 1;
    bool suits = element->holds & TN_HAS_REDUCE
                     ? maker->upright == reader->upright && sweep_alike(element, reader->body)
                     : reader->domain.at[last]->high <= LONGEST_ROW &&
                           reduces_only_along(reader->body, tn_axes(reader->domain).at[last]) &&
                           is_light(element, reader->domain);
    return suits ? as_stored(maker, element) : NULL;
}

static tn_expr *inline_link(void *state, tn_expr *x) {
    tn_expr *const *pair = state;
    return x == pair[0] ? pair[1] : x;
}

static bool join_map(tn_step *maker, const tn_step *reader, tn_expr *link) {
    tn_ir *ir = link->ir;
    if (tn_volume(ir, maker->domain) != tn_volume(ir, reader->domain) ||
        link->args[0] != position_in(reader->domain))
        return false;
    tn_value *second = reader->outputs.items[0];
    maker->byproduct = applied(reader, link, maker->domain, as_stored(maker, maker->body));
    if (!maker->byproduct) {
        maker->byproduct = before_reader(maker, reader);
        if (!maker->byproduct) return false;
        maker->body = tn_rewrite(reader->body, TN_HAS_LOAD, inline_link,
                                 (tn_expr *[]){link, maker->byproduct});
        maker->domain = reader->domain;
        maker->upright = reader->upright;
        // The body is now the reader's, so the outputs trade places.
        maker->indexed_body = NULL;
        second = maker->outputs.items[0];
        maker->outputs.items[0] = reader->outputs.items[0];
    }
    TN_PUSH(ir->arena, maker->outputs, second);
    return true;
}

// ---- Plans ----

static bool reads(const tn_step *step, const tn_value *value) {
    for (int i = 0; i < step->reads.count; i++)
        if (step->reads.items[i] == value) return true;
    return false;
}

// Makes the maker do the reader's work too, if it can.
static bool absorb(const tn_target *target, tn_step *maker, const tn_step *reader) {
    // Only a step whose sizes are known when the run starts can be replayed.
    if (tn_has_late_sizes(reader) && !tn_has_late_sizes(maker)) return false;
    tn_expr *link = can_lead(maker) ? find_link(maker, reader) : NULL;
    if (!link || maker->reads.count + reader->reads.count > MOST_READS) return false;
    tn_arena *arena = link->ir->arena;
    // The list has been its node's too.
    maker->outputs = (tn_values){TN_COPY(arena, tn_value *, maker->outputs.items, 1), 1, 1};
    if (!(maker->primitive == TN_MAP_NODE ? join_map(maker, reader, link)
                                          : join_product(maker, reader, link, target->alignment)))
        return false;
    for (int i = 0; i < reader->reads.count; i++) {
        tn_value *value = reader->reads.items[i];
        if (value != link->value && !reads(maker, value)) TN_PUSH(arena, maker->reads, value);
    }
    for (int i = 0; i < reader->origins.count; i++)
        tn_add_origin(arena, maker, reader->origins.items[i]);
    return true;
}

// The last of the steps that makes something for the reader, if it can move up to there. Else NULL.
static tn_step *last_maker(tn_steps before, const tn_step *reader) {
    for (int s = before.count - 1; s >= 0 && s >= before.count - FARTHEST; s--) {
        if (!tn_runs_on_device(before.items[s]->primitive)) break;
        if (tn_feeds(before.items[s], reader)) return before.items[s];
    }
    return NULL;
}

static void join_in_plan(const tn_target *target, tn_plan *plan, tn_table *absorbed) {
    tn_steps old = plan->steps;
    plan->steps = (tn_steps){0};
    for (int s = 0; s < old.count; s++) {
        tn_step *step = old.items[s];
        for (int i = 0; i < TN_COUNT(step->plans) && step->plans[i]; i++)
            join_in_plan(target, step->plans[i], absorbed);
        tn_step *maker = can_follow(step) ? last_maker(plan->steps, step) : NULL;
        if (maker && absorb(target, maker, step))
            tn_pointer_set(absorbed, step, maker);
        else
            TN_PUSH(absorbed->arena, plan->steps, step);
    }
}

void tn_find_byproducts(tn_program *program, const tn_target *target) {
    if (!target->fuses || !target->byproducts) return;
    tn_table absorbed = {.arena = program->ir->arena};
    join_in_plan(target, &program->main, &absorbed);
    tn_steps *steps = &program->device_steps;
    int kept = 0;
    for (int i = 0; i < steps->count; i++)
        if (!tn_pointer_get(&absorbed, steps->items[i])) steps->items[kept++] = steps->items[i];
    steps->count = kept;
}
