// A loop's body is lowered several times, each under weaker or sharper assumptions about what it
// carries, until they hold for its results as well:
//
//   - a list that changes its length becomes one of the run's own;
//   - a size stays as it is, or else grows by a fixed step, or else is a symbol of the loop;
//   - a value that never changes, or that counts, is computed from the iteration's number.
//
// Then a value that is only appended to becomes a piece. If nothing but sums and the like is left,
// and the count is known, the iterations run as one more axis. Otherwise the loop is a LOOP node.
// Where no assumptions hold, as when a rank changes, one iteration is inlined and it starts again.
#include "ops/loop.h"

#include "ops/branch.h"
#include "ops/recurrence.h"

typedef enum role { CARRIED, INVARIANT, COUNTER, APPENDED, CUT } role;

// One value of what the loop carries.
typedef struct part {
    role role;
    int datum; // which it belongs to
    tn_value *initial;
    tn_dims steps; // what each of its sizes gains in an iteration; NULL where that varies
    tn_dim step;   // COUNTER: what it gains itself
    // From the latest attempt.
    tn_value *parameter, *next;
    int piece, axis;  // APPENDED; and CUT, which is for a list whose elements differ along the axis
    tn_value *places; // CUT
    tn_op combine;    // if it accumulates
} part;

typedef struct builder {
    tn_loop *loop;
    tn_ir *ir;
    int64_t inlined;  // iterations, so far
    tn_values *early; // for each piece, what those gave
    tn_datum *forms;
    TN_VECTOR(part) parts;

    // The latest attempt.
    tn_node *node;
    tn_dim number, done;
    tn_iteration iteration;
    tn_widening outcome;
    tn_dim count; // NULL if only running tells
    tn_values pieces;
} builder;

static tn_iteration run_body(builder *b, tn_dim number, const tn_datum *carried) {
    tn_iteration iteration = {tn_plus(number, b->inlined), carried,
                              TN_NEW(b->ir->arena, tn_datum, b->loop->carried_count),
                              TN_NEW(b->ir->arena, tn_value *, b->loop->piece_count),
                              tn_boolean(b->ir, true)};
    // Taps tell by the origin which iteration a value belongs to.
    const tn_origin *whole = b->ir->origin;
    if (whole) {
        tn_origin *own = TN_COPY(b->ir->arena, tn_origin, whole, 1);
        own->iteration = b->inlined;
        own->is_inlined = tn_known(number, NULL);
        b->ir->origin = own;
    }
    b->loop->body(b->loop, &iteration);
    b->ir->origin = whole;
    return iteration;
}

static tn_dim on_host(tn_expr *x) {
    return tn_is_symbolic(x) ? tn_cast(x, TN_INDEX) : size_from(x);
}

// ---- One attempt ----

static void start_parts(builder *b) {
    b->parts.count = 0;
    for (int i = 0; i < b->loop->carried_count; i++) {
        tn_values values = {0};
        tn_take_apart(b->ir, &b->forms[i], &b->loop->carried[i], &values);
        for (int j = 0; j < values.count; j++) {
            part p = {.datum = i, .initial = values.items[j]};
            p.steps = tn_part_sizes(p.initial);
            for (int k = 0; k < p.steps.rank; k++) p.steps.at[k] = tn_size(b->ir, 0);
            TN_PUSH(b->ir->arena, b->parts, p);
        }
    }
}

// A counter or an invariant after so many iterations.
static tn_value *counted(const part *p, tn_dim iterations) {
    if (p->role == INVARIANT) return p->initial;
    tn_type type = p->initial->type;
    tn_expr *gain = tn_multiply(tn_cast(p->step, type), tn_cast(iterations, type));
    return tn_map(type, p->initial->shape, tn_add(element(p->initial), gain));
}

static const tn_value *form_of(const builder *b, const part *p) {
    return p->initial->sequence ? b->forms[p->datum].value : p->initial;
}

static tn_value *new_parameter(builder *b, const part *p) {
    tn_dims sizes = tn_part_sizes(p->initial);
    for (int k = 0; k < sizes.rank; k++)
        sizes.at[k] = p->steps.at[k] ? tn_add(sizes.at[k], tn_multiply(p->steps.at[k], b->number))
                                     : tn_new_symbol(b->node, b->ir, 0, NULL);
    tn_value *parameter = tn_new_part(NULL, form_of(b, p), sizes);
    TN_PUSH(b->ir->arena, b->node->blocks[0]->parameters, parameter);
    return parameter;
}

static bool revise_steps(const builder *b, part *p) {
    tn_dims before = tn_part_sizes(p->parameter), after = tn_part_sizes(p->next);
    bool changed = false;
    for (int k = 0; k < before.rank; k++) {
        tn_dim step = tn_subtract(after.at[k], before.at[k]);
        if (!p->steps.at[k] || step == p->steps.at[k]) continue;
        bool grows = tn_is(p->steps.at[k], 0) && step->low >= 0 && !tn_varies_in(b->node, step);
        p->steps.at[k] = grows ? step : NULL;
        changed = true;
    }
    return changed;
}

// The next values, the pieces and the condition.
static tn_datum *one_way(void *argument) {
    builder *b = argument;
    int carried = b->loop->carried_count, pieces = b->loop->piece_count;
    b->iteration = run_body(b, b->number, b->iteration.carried);
    tn_datum *results = TN_NEW(b->ir->arena, tn_datum, carried + pieces + 1);
    for (int i = 0; i < carried; i++) results[i] = b->iteration.next[i];
    for (int i = 0; i < pieces; i++) results[carried + i].value = b->iteration.pieces[i];
    results[carried + pieces].value = tn_map(TN_BOOL, (tn_dims){0}, b->iteration.goes_on);
    return results;
}

static void fill_block(void *argument) {
    builder *b = argument;
    tn_ir *ir = b->ir;
    int count = b->loop->carried_count;
    tn_value **parameters = TN_NEW(ir->arena, tn_value *, b->parts.count);
    for (int i = 0; i < b->parts.count; i++) {
        part *p = &b->parts.items[i];
        parameters[i] = p->parameter =
            p->role == CARRIED ? new_parameter(b, p) : counted(p, b->number);
    }
    tn_value *const *cursor = parameters;
    tn_datum *carried = TN_NEW(ir->arena, tn_datum, count);
    for (int i = 0; i < count; i++) carried[i] = tn_put_together(ir, &b->forms[i], &cursor);
    b->iteration.carried = carried;
    tn_datum *results = tn_lower_each_way(ir, count + b->loop->piece_count + 1, one_way, b);
    b->iteration.next = results;
    for (int i = 0; i < b->loop->piece_count; i++)
        b->iteration.pieces[i] = results[count + i].value;
    b->iteration.goes_on = element(results[count + b->loop->piece_count].value);

    b->outcome = TN_UNCHANGED;
    for (int i = 0; i < count; i++) {
        tn_widening outcome = tn_widen(ir, &b->forms[i], &b->iteration.next[i], b->node);
        if (outcome > b->outcome) b->outcome = outcome;
    }
    if (b->outcome != TN_UNCHANGED) return;
    tn_values next = {0};
    for (int i = 0; i < count; i++) tn_take_apart(ir, &b->forms[i], &b->iteration.next[i], &next);
    for (int i = 0; i < next.count; i++) b->parts.items[i].next = next.items[i];
}

// The number is never a constant, even for one iteration at most: nothing that uses it may be
// hoisted, as there may be none.
static bool attempt(builder *b) {
    tn_ir *ir = b->ir;
    tn_dim limit = b->loop->limit;
    b->node = tn_new_region(ir, TN_LOOP_NODE);
    b->number = tn_new_symbol(b->node, ir, 0, limit && limit->high > 1 ? tn_plus(limit, -1) : NULL);
    b->done = tn_new_symbol(b->node, ir, 0, limit);
    tn_new_symbol(b->node, ir, 0, NULL);
    return tn_try_block(ir, b->node->blocks[0], fill_block, b) && b->outcome != TN_INCOMPATIBLE;
}

static bool find_roles(builder *b) {
    bool found = false;
    tn_hoist_invariants(b->ir, b->node);
    for (int i = 0; i < b->parts.count; i++) {
        part *p = &b->parts.items[i];
        if (p->role != CARRIED) continue;
        p->step = tn_counter_step(b->node, p->parameter, p->next);
        p->role = p->next == p->parameter ? INVARIANT : p->step ? COUNTER : CARRIED;
        found |= p->role != CARRIED;
    }
    return found;
}

static bool settle_assumptions(builder *b) {
    b->forms = TN_COPY(b->ir->arena, tn_datum, b->loop->carried, b->loop->carried_count);
    start_parts(b);
    while (attempt(b)) {
        bool changed = b->outcome == TN_WIDENED;
        if (changed) start_parts(b);
        for (int i = 0; b->outcome == TN_UNCHANGED && i < b->parts.count; i++)
            changed |= b->parts.items[i].role == CARRIED && revise_steps(b, &b->parts.items[i]);
        if (!changed && (b->ir->unoptimized || !find_roles(b))) return true;
    }
    return false;
}

// ---- Carrying less ----

static void find_count(builder *b) {
    tn_ir *ir = b->ir;
    tn_dim limit = b->loop->limit;
    tn_dim trips = tn_trip_count(b->node, b->number, b->iteration.goes_on, limit);
    b->count = trips ? on_host(tn_choose(b->loop->goes_on, trips, tn_size(ir, 0))) : NULL;
    if (b->count && limit && !tn_is_symbolic(trips)) b->count = tn_min(b->count, limit);
    ir->block = b->node->blocks[0];
    TN_PUSH(ir->arena, ir->block->sizes, b->number);
    TN_PUSH(ir->arena, ir->block->sizes, b->done);
    TN_PUSH(ir->arena, ir->block->sizes, b->count ? tn_size(ir, 1) : on_host(b->iteration.goes_on));
    ir->block = ir->block->parent;
}

// Sets the block's results to what is still carried and the pieces, and tells what they need.
static tn_liveness set_results(builder *b, bool prune) {
    tn_ir *ir = b->ir;
    tn_block *block = b->node->blocks[0];
    block->results = (tn_values){0};
    block->sizes.count = TN_LOOP_CONDITION + 1;
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        if (p->role != CARRIED) continue;
        TN_PUSH(ir->arena, block->results, p->next);
        for (int k = 0; k < p->steps.rank; k++)
            if (!p->steps.at[k]) TN_PUSH(ir->arena, block->sizes, tn_part_sizes(p->next).at[k]);
    }
    for (int i = 0; i < b->pieces.count; i++)
        TN_PUSH(ir->arena, block->results, b->pieces.items[i]);
    return tn_find_live(ir, block, prune);
}

static bool is_read(const part *p, tn_liveness live) {
    tn_dims sizes = tn_part_sizes(p->parameter);
    for (int k = 0; k < sizes.rank; k++)
        if (!p->steps.at[k] && sizes.at[k]->symbol->liveness == live) return true;
    return p->parameter->liveness == live;
}

static bool has_even_shape(const builder *b, const tn_value *x, int first) {
    for (int k = first; k < x->shape.rank; k++)
        if (tn_varies_in(b->node, x->shape.at[k])) return false;
    return true;
}

// Whether a list, with such an element added any number of times, is a stack.
static bool stays_a_stack(const builder *b, const tn_datum *list, const tn_value *added) {
    if (!has_even_shape(b, added, 0) || added->shape.rank == TN_MAX_RANK) return false;
    for (int i = 0; i < list->items.count; i++)
        if (!tn_same_dims(list->items.items[i]->shape, added->shape)) return false;
    return list->is_list ||
           (list->stack && tn_same_dims(tn_dims_remove(list->stack->shape, 0), added->shape));
}

// What a list gains in an iteration, as a piece of a stack or of a tensor that is cut; or NULL.
static tn_value *list_piece(const builder *b, part *p, tn_value *added, role as) {
    const tn_datum *list = &b->loop->carried[p->datum];
    tn_dim gain = tn_subtract(p->next->length, p->parameter->length);
    if (as == APPENDED)
        return stays_a_stack(b, list, added) && gain->low >= 0 && gain->high <= 1
                   ? tn_slice(tn_stack_of_one(added), 0, tn_size(b->ir, 0), gain)
                   : NULL;
    if (!list->is_list || list->items.count || !tn_is(gain, 1) || has_even_shape(b, added, 0))
        return NULL;
    for (p->axis = 0; !tn_varies_in(b->node, added->shape.at[p->axis]);) p->axis++;
    return tn_move_axis(added, p->axis, 0);
}

static void find_appends(builder *b, role as) {
    b->ir->block = b->node->blocks[0];
    for (int i = 0; i < b->parts.count; i++) {
        part *p = &b->parts.items[i];
        if (p->role != CARRIED || (as == CUT && !p->initial->sequence)) continue;
        tn_value *piece = tn_appended_part(b->node, p->parameter, p->next, &p->axis);
        if (piece && p->initial->sequence) piece = list_piece(b, p, piece, as);
        if (!piece) continue;
        p->role = as;
        p->piece = b->pieces.count;
        TN_PUSH(b->ir->arena, b->pieces, piece);
        if (!is_read(p, set_results(b, false))) continue;
        p->role = CARRIED;
        b->pieces.count--;
    }
    b->ir->block = b->ir->block->parent;
}

// ---- As one more axis ----

static tn_value *accumulated(const part *p, tn_value *terms) {
    tn_dim iteration = tn_fresh_axis(terms->shape.at[0]);
    tn_dims at = tn_dims_insert(tn_axes(p->initial->shape), 0, iteration);
    tn_expr *total = tn_reduce(p->combine, iteration, tn_load(terms, at));
    tn_value *totals = tn_map(terms->type, p->initial->shape, total);
    return tn_map(terms->type, totals->shape,
                  tn_binary(p->combine, element(p->initial), element(totals)));
}

// The block with a term for each value that is still carried; false if one does not accumulate.
static bool make_independent(builder *b, tn_block *block) {
    tn_ir *ir = b->ir;
    for (int i = 0; i < block->nodes.count; i++)
        if (block->nodes.items[i]->blocks[0]) return false;
    block->results = block->parameters = (tn_values){0};
    block->sizes.count = 0;
    for (int i = 0; i < b->parts.count; i++) {
        part *p = &b->parts.items[i];
        if (p->role != CARRIED) continue;
        tn_value *term = tn_accumulated_term(b->node, p->parameter, p->next, &p->combine);
        if (!term) return false;
        TN_PUSH(ir->arena, block->parameters, p->parameter);
        TN_PUSH(ir->arena, block->results, term);
    }
    for (int i = 0; i < b->pieces.count; i++)
        TN_PUSH(ir->arena, block->results, b->pieces.items[i]);
    return true;
}

// Gives the values that are still carried and then the joined pieces, as a LOOP node would.
static tn_value **in_parallel(builder *b) {
    tn_ir *ir = b->ir;
    tn_block *block = ir->block = b->node->blocks[0], before = *block;
    block->nodes.items = TN_COPY(ir->arena, tn_node *, before.nodes.items, before.nodes.count);
    block->nodes.capacity = before.nodes.count;
    bool independent = make_independent(b, block);
    ir->block = block->parent;
    if (independent) tn_find_live(ir, block, true);
    const tn_gathered *results = independent ? tn_run_in_parallel(ir, b->node, b->count) : NULL;
    int terms = block->parameters.count, made = 0;
    *block = before;
    if (!results) return NULL;
    tn_value **outputs = TN_NEW(ir->arena, tn_value *, terms + b->pieces.count);
    for (int i = 0; i < terms + b->pieces.count; i++) outputs[i] = results[i].value;
    for (int i = 0; i < b->parts.count; i++) {
        part *p = &b->parts.items[i];
        if (p->role == CUT) p->places = results[terms + p->piece].places;
        if (p->role != CARRIED) continue;
        outputs[made] = accumulated(p, outputs[made]);
        made++;
    }
    return outputs;
}

// A kernel cannot be cancelled, and a loop that only sums has no output whose size would limit it.
// An inner loop is left to run as an axis, without which the outer one could not.
static bool may_be_endless(const builder *b) {
    const double most_terms = 0x1p32;
    if (b->pieces.count || b->ir->block != b->ir->main) return false;
    tn_dim bound = tn_upper_bound(b->count);
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        if (p->role != CARRIED || p->initial->sequence) continue;
        double width = (double)tn_hint(tn_volume(b->ir, p->initial->shape));
        if (!bound || (double)tn_hint(bound) > most_terms ||
            (double)tn_hint(b->count) * width > most_terms)
            return true;
    }
    return false;
}

// A list of uneven elements is worth cutting from one tensor only if that frees the iterations.
static tn_value **try_in_parallel(builder *b) {
    int pieces = b->pieces.count;
    find_appends(b, CUT);
    tn_value **outputs = may_be_endless(b) ? NULL : in_parallel(b);
    if (outputs) return outputs;
    b->pieces.count = pieces;
    for (int i = 0; i < b->parts.count; i++)
        if (b->parts.items[i].role == CUT) b->parts.items[i].role = CARRIED;
    return NULL;
}

// ---- As a node ----

static tn_dim carry_size(builder *b, tn_dim symbol, tn_dim initial, tn_dim next) {
    TN_PUSH(b->ir->arena, b->node->symbols, symbol->symbol);
    TN_PUSH(b->ir->arena, b->node->sizes, initial);
    TN_PUSH(b->ir->arena, b->node->blocks[0]->sizes, next);
    return symbol;
}

static tn_dim new_size(builder *b) {
    tn_dim symbol = tn_new_symbol(b->node, b->ir, 0, NULL);
    b->node->symbols.count--;
    return symbol;
}

static void add_piece_output(builder *b, tn_value *piece, tn_dim count) {
    tn_ir *ir = b->ir;
    tn_dims shape = piece->shape;
    tn_dim zero = tn_size(ir, 0);
    for (int k = 1; k < shape.rank; k++) {
        if (!tn_varies_in(b->node, shape.at[k])) continue;
        shape.at[k] = carry_size(b, new_size(b), zero, piece->shape.at[k]);
        ir->block = b->node->blocks[0];
        tn_node *check = tn_new_node(ir, TN_CHECK_NODE, 0, NULL);
        ir->block = ir->block->parent;
        check->message = "what each iteration adds to an output must keep its shape, but a "
                         "dimension of {1} follows one of {2}";
        TN_PUSH(ir->arena, check->sizes,
                tn_or(tn_equal(b->number, zero), tn_equal(shape.at[k], piece->shape.at[k])));
        TN_PUSH(ir->arena, check->sizes, piece->shape.at[k]);
        TN_PUSH(ir->arena, check->sizes, shape.at[k]);
    }
    tn_dim total = tn_varies_in(b->node, shape.at[0]) ? new_size(b) : NULL;
    shape.at[0] = total ? carry_size(b, total, zero, tn_add(total, shape.at[0]))
                        : tn_multiply(count, shape.at[0]);
    tn_new_output(ir, b->node, piece->type, shape);
}

static tn_value **as_node(builder *b, tn_dim count) {
    tn_ir *ir = b->ir;
    tn_node *node = b->node;
    tn_block *block = node->blocks[0];
    tn_dim limit = b->count ? b->count : b->loop->limit;
    TN_PUSH(ir->arena, node->sizes, limit ? limit : tn_size(ir, INT64_MAX));
    TN_PUSH(ir->arena, node->sizes, tn_size(ir, 0));
    TN_PUSH(ir->arena, node->sizes, b->count ? tn_size(ir, 1) : on_host(b->loop->goes_on));
    block->parameters.count = 0;
    node->symbols.count = block->sizes.count = node->sizes.count;
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        if (p->role != CARRIED) continue;
        tn_dims sizes = tn_part_sizes(p->initial);
        for (int k = 0; k < sizes.rank; k++)
            sizes.at[k] = p->steps.at[k] ? tn_add(sizes.at[k], tn_multiply(p->steps.at[k], count))
                                         : carry_size(b, tn_part_sizes(p->parameter).at[k],
                                                      sizes.at[k], tn_part_sizes(p->next).at[k]);
        TN_PUSH(ir->arena, node->inputs, p->initial);
        TN_PUSH(ir->arena, block->parameters, p->parameter);
        tn_new_part(node, form_of(b, p), sizes);
    }
    for (int i = 0; i < b->pieces.count; i++) add_piece_output(b, b->pieces.items[i], count);
    tn_place_node(ir, node);
    return node->outputs.items;
}

// ---- The whole ----

// A short loop is inlined, which also keeps the structure of its sequences known.
static bool is_worth_unrolling(const builder *b, int64_t *count) {
    enum { FEW = 8, FEW_WITH_LISTS = 64, FEW_NODES = 256 };
    if (!b->count || !tn_known(b->count, count) || *count < 1) return false;
    const tn_nodes *nodes = &b->node->blocks[0]->nodes;
    for (int i = 0; i < nodes->count; i++)
        if (nodes->items[i]->primitive == TN_SEQUENCE_NODE) return *count <= FEW_WITH_LISTS;
    return *count == 1 || (*count <= FEW && *count * nodes->count <= FEW_NODES);
}

static tn_value *appended(const builder *b, const part *p, tn_value *joined) {
    bool is_list = p->initial->sequence;
    tn_value *both[] = {is_list ? tn_as_stack(&b->loop->carried[p->datum]) : p->initial,
                        is_list ? joined : tn_move_axis(joined, 0, p->axis)};
    if (!both[0] || tn_is(both[0]->shape.at[is_list ? 0 : p->axis], 0)) return both[1];
    return tn_concat(both, 2, is_list ? 0 : p->axis);
}

static void deliver(builder *b, tn_value *const *outputs, tn_dim count) {
    tn_value **finals = TN_NEW(b->ir->arena, tn_value *, b->parts.count);
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        if (p->role < APPENDED) finals[i] = p->role == CARRIED ? *outputs++ : counted(p, count);
    }
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        if (p->role == APPENDED) finals[i] = appended(b, p, outputs[p->piece]);
    }
    tn_value *const *cursor = finals;
    for (int i = 0; i < b->loop->carried_count; i++)
        b->loop->carried[i] = tn_put_together(b->ir, &b->forms[i], &cursor);
    for (int i = 0; i < b->parts.count; i++) {
        const part *p = &b->parts.items[i];
        tn_datum *list = &b->loop->carried[p->datum];
        if (p->role == APPENDED && p->initial->sequence) *list = (tn_datum){.stack = finals[i]};
        if (p->role == CUT)
            *list = tn_cut(tn_move_axis(outputs[p->piece], 0, p->axis), p->axis, p->places);
    }
    for (int i = 0; i < b->loop->piece_count; i++) TN_PUSH(b->ir->arena, b->early[i], outputs[i]);
}

static void inline_iteration(builder *b) {
    tn_loop *loop = b->loop;
    tn_iteration iteration = run_body(b, tn_size(b->ir, 0), loop->carried);
    for (int i = 0; i < loop->carried_count; i++) loop->carried[i] = iteration.next[i];
    for (int i = 0; i < loop->piece_count; i++)
        TN_PUSH(b->ir->arena, b->early[i], iteration.pieces[i]);
    loop->goes_on = iteration.goes_on;
    if (loop->limit) loop->limit = tn_max(tn_plus(loop->limit, -1), tn_size(b->ir, 0));
    b->inlined++;
}

// Lowers all the iterations that are left, if some assumptions hold for them.
static bool lower_rest(builder *b) {
    if (!settle_assumptions(b)) return false;
    bool optimizes = !b->ir->unoptimized && !b->loop->literal;
    find_count(b);
    b->pieces = (tn_values){0};
    for (int i = 0; i < b->loop->piece_count; i++)
        TN_PUSH(b->ir->arena, b->pieces, b->iteration.pieces[i]);
    if (optimizes) find_appends(b, APPENDED);
    tn_dim count = b->count ? b->count : b->done;
    tn_value **outputs = optimizes && b->count ? try_in_parallel(b) : NULL;
    if (!outputs) set_results(b, true);
    int64_t unrolled;
    if (!outputs && optimizes && is_worth_unrolling(b, &unrolled))
        while (unrolled--) inline_iteration(b);
    else
        deliver(b, outputs ? outputs : as_node(b, count), count);
    return true;
}

// Where the sizes are only guesses, the guess is that it soon ends.
static bool runs_again(const builder *b) {
    const tn_loop *loop = b->loop;
    bool likely = b->inlined < 2;
    if (loop->limit && !tn_ask(tn_less(tn_like(loop->limit, 0), loop->limit), likely)) return false;
    return tn_ask(tn_cast(on_host(loop->goes_on), TN_BOOL), likely);
}

static tn_value *join_pieces(tn_lowering *op, tn_values pieces) {
    if (pieces.count < 2) return pieces.count ? pieces.items[0] : NULL;
    tn_value *first = pieces.items[0];
    for (int i = 1; i < pieces.count; i++) {
        tn_value *piece = pieces.items[i];
        if (piece->shape.rank != first->shape.rank)
            fail(op, "what each iteration adds to an output must keep its rank, but %s follows %s",
                 shape_text(piece), shape_text(first));
        // No pieces at all may have come to any shape.
        tn_expr *none = tn_equal(piece->shape.at[0], size(op, 0));
        for (int k = 1; k < first->shape.rank; k++)
            tn_demand(
                tn_or(none, tn_equal(piece->shape.at[k], first->shape.at[k])),
                "what each iteration adds to an output must keep its shape, but %s follows %s",
                shape_text(piece), shape_text(first));
    }
    return tn_concat(pieces.items, pieces.count, 0);
}

void tn_lower_loop(tn_loop *loop) {
    tn_ir *ir = loop->op->ir;
    builder b = {.loop = loop, .ir = ir, .early = TN_NEW(ir->arena, tn_values, loop->piece_count)};
    if (!loop->goes_on) loop->goes_on = tn_boolean(ir, true);
    // Exporters write "no limit" as the largest integer.
    if (loop->limit && loop->limit->low >= INT64_MAX / 2) loop->limit = NULL;
    while (!lower_rest(&b) && runs_again(&b)) inline_iteration(&b);
    loop->joined = TN_NEW(ir->arena, tn_value *, loop->piece_count);
    for (int i = 0; i < loop->piece_count; i++) loop->joined[i] = join_pieces(loop->op, b.early[i]);
}
