// Fusion is decided from the last node to the first, so that a value's turn comes when all of its
// uses are known: in which kernels, at which indices, and how often. A map is inlined if that
// repeats little or no work, and its own loads then become uses in the same kernel. Otherwise it
// roots a kernel.
//
// A kernel is a nest of loops over its axes, and computes each expression in the outermost loop
// that it can. So a row's mean, inlined into a map over rows and columns, is still computed once a
// row. A kernel may take one outer axis last, and its rows are then upright.
#include "schedule/fusion.h"

#include "ir/tensor.h"
#include "schedule/upright.h"

enum {
    SHORT_REDUCE = 32,     // up to this long, one thread does a reduce alone
    ONE_BLOCKS_ROW = 8192, // up to this long, a row is too little work to share out
    MOST_MEMBERS = 200,    // maps in a kernel
    MOST_BUFFERS = 48,     // that it reads
    MOST_HEIGHT = TN_MAX_FORMULA_DEPTH / 4, // of its expression
};

// A use, by its place among its value's.
typedef struct use_place {
    const tn_value *value;
    int place;
} use_place;

typedef struct kernel {
    const tn_node *root;
    tn_value *output;
    tn_dims domain, index; // squeezed, and as the root's own index
    int row_depth;         // how many outer axes its shared reduces depend on; -1 if it has none
    int upright;           // as a step's; the domain then has that axis last
    bool reduces;
    int members, buffers;
    TN_VECTOR(use_place) uses; // these are few, where a value's may be very many
} kernel;

// A loop, inside those of lower depth.
typedef struct loop {
    const struct loop *outer;
    int axis;
    double extent;
    bool reduces;
    bool ragged; // it or one around it has an extent that is loaded, and so a mere guess here
} loop;

typedef struct use {
    kernel *kernel;
    tn_expr *load; // over the kernel's axes
    const loop *loops;
    int floor;  // how many loops it cannot be hoisted out of, since it is behind a condition
    int height; // of the bodies that it is reached through, summed
    uint64_t held_axes; // those that its conditions allow only one place along
} use;

typedef struct usage {
    TN_VECTOR(use) uses;
    bool stored;           // something other than a kernel's expression reads it
    double reduced_length; // of a reduce that takes its elements as terms; else 0
} usage;

typedef struct planner {
    tn_ir *ir;
    const tn_target *target;
    usage *usages;
    tn_fate *fates;
    bool *stays_level; // by value id: its kernel's rows are not to be upright
    TN_VECTOR(kernel *) upright;
} planner;

tn_dims tn_squeezed(tn_dims shape, tn_dims *index) {
    tn_dims domain = {0};
    *index = shape;
    for (int k = 0; k < shape.rank; k++) {
        index->at[k] = tn_axis(domain.rank, shape.at[k]);
        if (!tn_is(shape.at[k], 1)) domain.at[domain.rank++] = shape.at[k];
    }
    return domain;
}

// ---- Finding uses ----

static const loop *open_loop(tn_ir *ir, const loop *outer, int axis, tn_dim extent, bool reduces) {
    int64_t hint = tn_hint(extent);
    loop opened = {outer, axis, hint > 1 ? (double)hint : 1, reduces,
                   !tn_is_symbolic(extent) || (outer && outer->ragged)};
    return TN_COPY(ir->arena, loop, &opened, 1);
}

static int depth_of(tn_expr *x, int floor) {
    return tn_axis_depth(x) > floor ? tn_axis_depth(x) : floor;
}

// The loops that stay around something of this depth.
static const loop *loops_to(const loop *loops, int depth) {
    while (loops && loops->axis >= depth) loops = loops->outer;
    return loops;
}

// The places along an axis that the conditions so far allow, as a concatenation's narrow it down.
typedef struct stretch {
    tn_dim axis;
    int64_t first, end;
} stretch;

typedef struct search {
    planner *planner;
    use place;
    stretch allowed;
} search;

// Of two uses by one load, the one that is less free to be hoisted counts. But what the kernel
// computes in an outer loop whatever happens is at hand behind its conditions too.
static bool stands_for(const use *a, const use *b) {
    int most = a->floor > b->floor ? a->floor : b->floor;
    bool at_hand = (!a->floor || !b->floor) && tn_axis_depth(a->load) < most;
    return at_hand ? !a->floor : a->floor > b->floor;
}

static void add_use(planner *p, use found) {
    const tn_value *value = found.load->value;
    usage *u = &p->usages[value->id];
    kernel *k = found.kernel;
    bool new_buffer = true;
    for (int i = 0; i < k->uses.count; i++) {
        if (k->uses.items[i].value != value) continue;
        use *known = &u->uses.items[k->uses.items[i].place];
        new_buffer = false;
        if (known->load != found.load) continue;
        int height = found.height > known->height ? found.height : known->height;
        uint64_t held_axes = found.held_axes & known->held_axes;
        if (stands_for(&found, known)) *known = found;
        known->held_axes = held_axes;
        known->height = height;
        return;
    }
    k->buffers += new_buffer;
    TN_PUSH(p->ir->arena, k->uses, (use_place){value, u->uses.count});
    TN_PUSH(p->ir->arena, u->uses, found);
}

// The axis's bit, if one side of a choice is taken at only one place along it. Else 0.
static uint64_t held_axis(tn_expr *condition, int side) {
    if (condition->op != TN_LESS || condition->args[0]->op != TN_AXIS ||
        !tn_is_symbolic(condition->args[1]))
        return 0;
    tn_dim axis = condition->args[0], end = condition->args[1];
    if (!tn_is_symbolic(axis->args[0])) return 0;
    return (side == 1 ? end : tn_subtract(axis->args[0], end))->high <= 1 ? axis->axes : 0;
}

static stretch narrowed(stretch allowed, tn_expr *condition, int side) {
    int64_t limit;
    if (condition->op != TN_LESS || condition->args[0]->op != TN_AXIS ||
        !tn_known(condition->args[1], &limit))
        return allowed;
    if (allowed.axis != condition->args[0])
        allowed = (stretch){condition->args[0], 0, condition->args[0]->args[0]->high};
    if (side == 1 && limit < allowed.end) allowed.end = limit;
    if (side == 2 && limit > allowed.first) allowed.first = limit;
    return allowed;
}

// The axis's bit, for a part amid a stack, unless neighbours would take many different sides.
static uint64_t held_amid(const kernel *k, stretch allowed) {
    enum { FEW_SIDES = 8, LEAST_RUN = 16 };
    if (!allowed.axis || allowed.end - allowed.first > 1) return 0;
    int next = allowed.axis->detail + 1;
    bool is_calm = allowed.axis->args[0]->high <= FEW_SIDES ||
                   (next < k->domain.rank && tn_hint(tn_span(allowed.axis->ir, k->domain, next,
                                                             k->domain.rank)) >= LEAST_RUN);
    return is_calm ? allowed.axis->axes : 0;
}

static bool find_use(void *state, tn_expr *x) {
    const search *s = state;
    search inner = *s;
    if (x->op == TN_LOAD) {
        inner.place.load = x;
        add_use(s->planner, inner.place);
    } else if (x->op == TN_CHOOSE) {
        tn_visit(x->args[0], find_use, state);
        inner.place.floor = depth_of(x, s->place.floor);
        for (int side = 1; side <= 2; side++) {
            inner.allowed = narrowed(s->allowed, x->args[0], side);
            inner.place.held_axes = s->place.held_axes | held_axis(x->args[0], side) |
                                    held_amid(s->place.kernel, inner.allowed);
            tn_visit(x->args[side], find_use, &inner);
        }
        return false;
    } else if (x->op == TN_REDUCE) {
        tn_dim axis = x->args[0];
        tn_visit(axis->args[0], find_use, state);
        const loop *outer = loops_to(s->place.loops, depth_of(x, s->place.floor));
        inner.place.loops = open_loop(x->ir, outer, axis->detail, axis->args[0], true);
        tn_visit(x->args[1], find_use, &inner);
        return false;
    }
    return x->holds & TN_HAS_LOAD;
}

static void find_uses(planner *p, use place, tn_expr *x) {
    tn_visit(x, find_use, &(search){.planner = p, .place = place});
}

// ---- Deciding ----

static double trips(const loop *loops, uint64_t skipped_axes) {
    double product = 1;
    for (; loops; loops = loops->outer)
        if (!(skipped_axes & TN_AXIS_BIT(loops->axis))) product *= loops->extent;
    return product;
}

static bool in_reduce(const loop *loops) {
    for (; loops; loops = loops->outer)
        if (loops->reduces) return true;
    return false;
}

static const loop *loops_around(const use *u) {
    return loops_to(u->loops, depth_of(u->load, u->floor));
}

// How many times over a use would compute the value.
static double repetition(const use *u) {
    const loop *loops = loops_around(u);
    // Ragged slices mostly cover what they are cut from once.
    if (loops && loops->ragged && tn_cost(u->load->value->producer->body) <= 8) return 1;
    // Behind a condition, as in a concatenation, most of the kernel's places are not the value's.
    if (u->floor && !in_reduce(loops) && !tn_divisions(u->load))
        return trips(loops, u->load->axes | u->held_axes);
    int64_t elements = tn_expected_elements(u->load->value);
    return trips(loops, 0) / (elements > 1 ? (double)elements : 1);
}

static bool add_longest(void *state, tn_expr *x) {
    int64_t *longest = state;
    if (x->op == TN_REDUCE && tn_hint(x->args[0]->args[0]) > *longest)
        *longest = tn_hint(x->args[0]->args[0]);
    return x->holds & TN_HAS_REDUCE;
}

static int64_t longest_reduce(tn_expr *x) {
    int64_t longest = 0;
    tn_visit(x, add_longest, &longest);
    return longest;
}

// Whether so few blocks, each with so many elements, would leave most of the device idle.
static bool starves(const planner *p, double blocks, double elements) {
    return elements > ONE_BLOCKS_ROW && blocks * 2048 < (double)p->target->parallelism + 8192;
}

// Whether a map that reduces can be computed at this use without starving the device, and if so
// makes the kernel one that does.
static bool take_reduce(const planner *p, const use *u, tn_expr *body) {
    kernel *k = u->kernel;
    if (k->root->primitive != TN_MAP_NODE || p->fates[k->output->id].product) return false;
    const loop *loops = loops_around(u);
    int depth = loops ? loops->axis + 1 : 0;
    int64_t length = longest_reduce(body);
    if (length > SHORT_REDUCE || (depth < k->domain.rank && !in_reduce(loops))) {
        if (u->floor || in_reduce(loops) || (k->row_depth >= 0 && k->row_depth != depth))
            return false;
        if (k->upright && (depth != k->domain.rank - 1 || body->op != TN_REDUCE ||
                           body->args[0]->args[0] != k->domain.at[depth]))
            return false;
        double columns = (double)tn_hint(tn_span(p->ir, k->domain, depth, k->domain.rank));
        if (starves(p, trips(loops, 0), columns)) return false;
        k->row_depth = depth;
        p->fates[k->output->id].upright = k->upright;
    }
    k->reduces = true;
    return true;
}

// Whether computing it again in each kernel costs less than storing it and loading it back.
static bool is_trivial(const tn_value *value) {
    tn_expr *body = value->producer->body;
    tn_exprs loads = tn_loads(body);
    if (body->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) || loads.count > 1) return false;
    if (!loads.count || !value->shape.rank) return tn_cost(body) <= 3;
    tn_type source = loads.items[0]->value->storage;
    bool dequantizes = (source == TN_INT8 || source == TN_UINT8) && tn_is_float(value->storage);
    return tn_cost(body) <= (dequantizes ? 5 : 3) &&
           tn_type_bits(source) <= tn_type_bits(value->storage);
}

// A kernel keeps what its reduces computed for the rest of the row, but not for another place in
// it. So what a condition reads there is computed again, which this much work is not worth.
static bool is_costly(tn_expr *body) {
    tn_exprs loads = tn_loads(body);
    for (int i = 0; i < loads.count; i++)
        for (int k = 0; k < loads.items[i]->count; k++)
            if (loads.items[i]->args[k]->holds & TN_HAS_LOAD) return true;
    return tn_cost(body) > 4;
}

// Whether the value comes, for at most this cost, of small values and the terms of a reduce of this
// length, as x - mean does.
static bool follows_terms(const planner *p, const tn_value *value, double length, int most) {
    enum { LEAST_BROADCAST = 8 };
    tn_expr *body = value->producer->body;
    if (body->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) || tn_cost(body) > most) return false;
    int64_t small = tn_expected_elements(value) / LEAST_BROADCAST;
    tn_exprs loads = tn_loads(body);
    const tn_value *source = NULL;
    for (int i = 0; i < loads.count; i++) {
        if (tn_expected_elements(loads.items[i]->value) <= small) continue;
        if (source || !tn_loads_in_place(value, loads.items[i])) return false;
        source = loads.items[i]->value;
    }
    if (!source || tn_type_bits(source->storage) > tn_type_bits(value->storage)) return false;
    return p->usages[source->id].reduced_length == length ||
           (tn_is_map(source) && !source->pinned &&
            follows_terms(p, source, length, most - tn_cost(body)));
}

// Where a norm's or a softmax's second reduce is a step of its own, so is its first, whose terms
// are then stored in any case. What the second shares with the result is made again from those.
static bool is_worth_recomputing(const planner *p, const tn_value *value) {
    const usage *u = &p->usages[value->id];
    if (!p->target->recomputed_cost || u->uses.count != 2) return false;
    const loop *result = loops_around(&u->uses.items[0]), *sweep = loops_around(&u->uses.items[1]);
    return result && !result->reduces && sweep && sweep->reduces &&
           follows_terms(p, value, sweep->extent, p->target->recomputed_cost);
}

// Whether the use transposes a large map that reads many elements for each of its own, all along
// its own rows. Those loads would lie far apart, where a stored result's are only one.
static bool crosses_its_loads(const planner *p, const use *u) {
    enum { MANY_LOADS = 4, LONG_SIDE = 32 };
    const tn_value *value = u->load->value;
    const tn_dims *domain = &u->kernel->domain;
    int last = value->shape.rank - 1, across = 0;
    while (last > 0 && tn_is(value->shape.at[last], 1)) last--;
    if (!p->target->upright_length || last < 1 || !domain->rank || u->kernel->upright ||
        u->kernel->root->primitive != TN_MAP_NODE || in_reduce(u->loops))
        return false;
    tn_dim column = tn_axes(*domain).at[domain->rank - 1];
    while (across < last && !(u->load->args[across]->axes & column->axes)) across++;
    if (across == last || u->load->args[last]->axes & column->axes ||
        tn_hint(domain->at[domain->rank - 1]) < LONG_SIDE ||
        tn_hint(value->shape.at[last]) < LONG_SIDE ||
        tn_expected_elements(value) < p->target->parallelism)
        return false;
    tn_exprs loads = tn_loads(value->producer->body);
    int64_t count = 0;
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (!load->value->fixed && load->axes & TN_AXIS_BIT(across) && load->count &&
            load->args[load->count - 1]->axes & TN_AXIS_BIT(last))
            count++;
    }
    return count >= MANY_LOADS || (count && longest_reduce(value->producer->body) >= MANY_LOADS);
}

static bool should_inline(const planner *p, const tn_value *value) {
    const usage *u = &p->usages[value->id];
    if (u->stored || value->pinned || !u->uses.count) return false;
    if (tn_is_transparent(value)) return true;
    tn_expr *body = value->producer->body;
    if (!p->target->fuses || tn_ends_a_chain(body)) return false;
    kernel *first = u->uses.items[0].kernel;
    double repeats = 0;
    bool one_kernel = true, behind_condition = false;
    for (int i = 0; i < u->uses.count; i++) {
        const kernel *k = u->uses.items[i].kernel;
        if (k->root->block != value->producer->block || k->output->fixed != value->fixed ||
            k->members >= MOST_MEMBERS || k->buffers >= MOST_BUFFERS ||
            u->uses.items[i].height > MOST_HEIGHT)
            return false;
        one_kernel &= k == first;
        behind_condition |= u->uses.items[i].floor > 0;
        repeats += repetition(&u->uses.items[i]);
    }
    if (is_trivial(value) && u->uses.count <= 32) return true;
    if (!one_kernel) return repeats < 2.1 && is_worth_recomputing(p, value);
    if (repeats > 0.5 && crosses_its_loads(p, &u->uses.items[0])) return false;
    if (body->holds & TN_HAS_REDUCE)
        return u->uses.count == 1 && repeats < 1.01 && take_reduce(p, &u->uses.items[0], body);
    if (first->reduces && behind_condition && is_costly(body)) return repeats < 1.01;
    // A border that is made of the edge repeats only a little, and so can afford costlier work.
    double most_cost = repeats < 1.5 ? 64 : 16;
    return repeats < 1.01 || (repeats < 3.01 && u->uses.count <= 4 && tn_cost(body) <= most_cost);
}

static bool is_epilogue_storage(const tn_target *target, const tn_value *output, tn_type sums) {
    tn_type type = output->storage;
    if (type == TN_INT32) return output->type == type && sums == type;
    if (type == TN_INT8 || type == TN_UINT8) return output->type == type && target->code_types;
    if (type == TN_FLOAT8_E4M3FN) return target->code_types & TN_TYPE_BIT(type);
    return type == TN_FLOAT32 || type == TN_FLOAT16 || type == TN_BFLOAT16;
}

// Makes the one kernel that reads a product its epilogue, if that takes each element once, in
// place.
static void try_epilogue(planner *p, tn_value *product) {
    const usage *u = &p->usages[product->id];
    if (!p->target->fuses || u->stored || u->uses.count != 1 || tn_is_gated(product->producer))
        return;
    const use *only = &u->uses.items[0];
    const kernel *k = only->kernel;
    tn_fate *fate = &p->fates[k->output->id];
    if (k->root->primitive != TN_MAP_NODE || k->reduces || fate->product || only->floor ||
        k->root->block != product->producer->block || k->output->fixed != product->fixed ||
        only->load->type != tn_sum_type(product->producer) ||
        !is_epilogue_storage(p->target, k->output, only->load->type) ||
        tn_volume(p->ir, k->domain) != tn_volume(p->ir, product->shape) ||
        tn_flatten(p->ir, tn_load_index(only->load), product->shape) !=
            tn_flatten(p->ir, k->index, k->output->shape))
        return;
    fate->product = product;
    p->fates[product->id].absorbed = true;
}

// A copy that changes nothing needs no step. A view shares its source's memory; the source of an
// output is written straight to the output.
static bool try_alias(planner *p, tn_value *copy) {
    tn_value *source = tn_dense_source(copy);
    if (!source) return false;
    tn_fate *fate = &p->fates[source->id];
    if (tn_is_transparent(copy)) {
        p->fates[copy->id].alias = source;
    } else if (source->producer && tn_runs_on_device(source->producer->primitive) &&
               source->producer->block == copy->producer->block &&
               source->storage == copy->storage && source->fixed == copy->fixed && !fate->alias &&
               !tn_is_transparent(source)) {
        fate->alias = copy;
        p->fates[copy->id].alias = copy;
    } else {
        return false;
    }
    p->usages[source->id].stored = true;
    return true;
}

static void stand_rows_up(planner *p, kernel *k) {
    enum { BLOCKS_ROWS = 32 };
    if (k->root->primitive != TN_MAP_NODE || k->reduces || p->stays_level[k->output->id]) return;
    int axis = tn_upright_axis(p->target, tn_substitute(k->root->body, k->index), k->domain);
    if (axis < 0) return;
    double rows = (double)tn_hint(tn_volume(p->ir, tn_dims_remove(k->domain, axis)));
    if (starves(p, rows / BLOCKS_ROWS, (double)tn_hint(k->domain.at[axis]) * BLOCKS_ROWS)) return;
    tn_dims places;
    k->domain = tn_with_axis_last(k->domain, axis, &places);
    for (int i = 0; i < k->index.rank; i++) k->index.at[i] = tn_substitute(k->index.at[i], places);
    k->upright = k->domain.rank - 1 - axis;
    TN_PUSH(p->ir->arena, p->upright, k);
}

static void root_kernel(planner *p, const tn_node *node, tn_dims shape) {
    kernel *k = TN_NEW(p->ir->arena, kernel, 1);
    *k = (kernel){.root = node, .output = node->outputs.items[0], .row_depth = -1};
    k->domain = tn_squeezed(shape, &k->index);
    k->reduces = node->body->holds & TN_HAS_REDUCE;
    if (longest_reduce(node->body) > SHORT_REDUCE) k->row_depth = k->domain.rank;
    stand_rows_up(p, k);
    use place = {.kernel = k};
    for (int axis = 0; axis < k->domain.rank; axis++)
        place.loops = open_loop(p->ir, place.loops, axis, k->domain.at[axis], false);
    if (node->offset) find_uses(p, place, tn_substitute(node->offset, k->index));
    find_uses(p, place, tn_substitute(node->body, k->index));
}

static void plan_map(planner *p, const tn_node *node) {
    tn_value *value = node->outputs.items[0];
    const usage *u = &p->usages[value->id];
    if (should_inline(p, value)) {
        p->fates[value->id].inlined = true;
        for (int i = 0; i < u->uses.count; i++) {
            use place = u->uses.items[i];
            place.kernel->members++;
            place.height += node->body->height;
            find_uses(p, place, tn_inline(value, tn_load_index(place.load)));
        }
    } else if (!u->stored && !u->uses.count) {
        p->fates[value->id].inlined = true;
    } else if (p->fates[value->id].alias || !try_alias(p, value)) {
        root_kernel(p, node, value->shape);
    }
}

// Products and attention read most operands through strides, and so need only what those are views
// of.
static void store_inputs(planner *p, const tn_node *node) {
    for (int i = 0; i < node->inputs.count; i++) {
        tn_view view = {.value = node->inputs.items[i]};
        bool is_dense = i == 1 ? node->panel : !tn_is_left_input(i);
        if (node->primitive == TN_ATTENTION_NODE ||
            (node->primitive == TN_MATMUL_NODE && !is_dense))
            TN_ASSERT(tn_find_view(node->inputs.items[i], &view));
        else if (node->primitive == TN_CONV_NODE && tn_is_left_input(i))
            TN_ASSERT(tn_find_pixels(node->inputs.items[i], &view));
        p->usages[view.value->id].stored = true;
    }
}

static void plan_block(planner *p, const tn_block *block) {
    for (int i = 0; i < block->results.count; i++)
        p->usages[block->results.items[i]->id].stored = true;
    for (int i = block->nodes.count - 1; i >= 0; i--) {
        const tn_node *node = block->nodes.items[i];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            plan_block(p, node->blocks[b]);
        store_inputs(p, node);
        tn_value *const *in = node->inputs.items;
        if (node->primitive == TN_MAP_NODE)
            plan_map(p, node);
        else if (node->primitive == TN_MATMUL_NODE || node->primitive == TN_CONV_NODE)
            try_epilogue(p, node->outputs.items[0]);
        else if (node->primitive == TN_ATTENTION_NODE)
            root_kernel(p, node,
                        TN_DIMS(in[0]->shape.at[0], in[0]->shape.at[1], in[1]->shape.at[1]));
        else if (node->body)
            root_kernel(p, node, node->domain);
    }
}

static void mark_terms(planner *p, const tn_block *block) {
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            mark_terms(p, node->blocks[b]);
        if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE) continue;
        tn_exprs loads = tn_loads(node->body);
        for (int k = 0; k < loads.count; k++)
            p->usages[loads.items[k]->value->id].reduced_length =
                (double)tn_hint(node->body->args[0]->args[0]);
    }
}

// Rows are stood up before it is known whether their reduces will be fused. Where none was, all is
// decided once more without that.
tn_fate *tn_decide_fusion(tn_ir *ir, const tn_target *target) {
    bool *stays_level = TN_NEW(ir->arena, bool, ir->values.count);
    for (bool is_last = false;; is_last = true) {
        planner p = {ir, target, TN_NEW(ir->arena, usage, ir->values.count),
                     TN_NEW(ir->arena, tn_fate, ir->values.count), .stays_level = stays_level};
        if (target->recomputed_cost) mark_terms(&p, ir->main);
        plan_block(&p, ir->main);
        bool any_in_vain = false;
        for (int i = 0; i < p.upright.count; i++)
            if (p.upright.items[i]->row_depth < 0)
                any_in_vain = stays_level[p.upright.items[i]->output->id] = true;
        if (is_last || !any_in_vain) return p.fates;
    }
}
