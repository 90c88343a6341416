// A long reduce with few results would leave most of the device idle. It becomes two: many partial
// results, and then their combination. Two reduces of the same elements, such as a minimum and a
// maximum, share the first. A deep product of two activations is split in the same way.
#include <math.h>

#include "passes/codes.h"

static const tn_node *find_twin(const tn_pass *pass, const tn_node *node) {
    const tn_value *value = node->outputs.items[0];
    tn_exprs loads = tn_loads(node->body);
    tn_nodes readers = loads.count ? tn_readers(pass, loads.items[0]->value) : (tn_nodes){0};
    for (int i = 0; i < readers.count && value->shape.rank + 2 <= TN_MAX_RANK; i++) {
        const tn_node *other = readers.items[i];
        if (!other || other == node || other->primitive != TN_MAP_NODE ||
            other->block != node->block || other->body->op != TN_REDUCE ||
            other->body->args[0] != node->body->args[0] ||
            other->body->args[1] != node->body->args[1])
            continue;
        const tn_value *result = other->outputs.items[0];
        if (!result->pinned && tn_same_dims(result->shape, value->shape) &&
            !tn_pointer_get(&pass->replacements, result))
            return other;
    }
    return NULL;
}

// The reduce over one part, for a map of the parts and then the value's axes. NULL if it folds.
static tn_expr *over_a_part(const tn_node *node, tn_dims shape) {
    enum { GRAIN = 8 };
    tn_dim extent = node->body->args[0]->args[0];
    tn_dim length = tn_times(tn_ceil_quotient(extent, tn_times(shape.at[0], GRAIN)), GRAIN);
    tn_dims at = tn_axes(shape);
    tn_expr *whole = tn_substitute(node->body, tn_dims_remove(at, 0));
    if (whole->op != TN_REDUCE) return NULL;
    tn_op combine = (tn_op)node->body->detail;
    tn_dim step = tn_fresh_axis(length), position = tn_add(tn_multiply(at.at[0], length), step);
    tn_expr *term = tn_choose(tn_less(position, extent),
                              tn_replace_axis(whole->args[1], whole->args[0], position),
                              tn_identity(extent->ir, combine, node->body->type));
    return tn_reduce(combine, step, term);
}

// `place` is what follows the value's own index in the partial results.
static void combine_parts(tn_pass *pass, const tn_node *node, tn_value *partial, tn_dims place) {
    tn_value *value = node->outputs.items[0];
    tn_dim part = tn_fresh_axis(partial->shape.at[0]);
    tn_dims index = tn_dims_join(tn_dims_insert(tn_axes(value->shape), 0, part), place);
    tn_expr *total = tn_reduce((tn_op)node->body->detail, part, tn_load(partial, index));
    tn_replace_value(pass, value, tn_map(value->type, value->shape, total));
}

// Whether neighbouring results have neighbouring terms, as in a pool of channels-last data.
static bool runs_down_columns(const tn_node *node) {
    tn_exprs loads = tn_loads(node->body);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (load->op != TN_LOAD || !(load->axes & node->body->args[0]->axes)) continue;
        tn_dim offset = tn_flatten(load->ir, tn_load_index(load), load->value->shape);
        tn_dims at = tn_axes(node->outputs.items[0]->shape);
        for (int k = 0; k < at.rank; k++) {
            tn_dim stride = at.at[k]->axes ? tn_stride(offset, at.at[k]) : NULL;
            if (stride && tn_is(stride, 1)) return true;
        }
        break;
    }
    return false;
}

typedef struct search {
    const tn_pass *pass;
    const tn_node *reduce;
    tn_table seen;
    int budget;
} search;

static bool meets_another_reduce(search *s, const tn_value *value);

static bool reads_what_another_reduces(search *s, const tn_node *map) {
    tn_exprs loads = tn_loads(map->body);
    for (int i = 0; i < loads.count; i++)
        if (meets_another_reduce(s, loads.items[i]->value)) return true;
    return false;
}

// A product's result is, with or without an epilogue.
static bool is_stored_anyway(const tn_value *value) {
    tn_exprs loads = tn_is_map(value) ? tn_loads(value->producer->body) : (tn_exprs){0};
    for (int i = 0; i < loads.count; i++)
        if (tn_is_product_node(loads.items[i]->value->producer) &&
            tn_loads_in_place(value, loads.items[i]))
            return true;
    return !tn_is_map(value);
}

// Whether maps connect the value to a second reduce of the same extent, or may do.
static bool meets_another_reduce(search *s, const tn_value *value) {
    if (value->fixed || tn_pointer_get(&s->seen, value)) return false;
    // Over this many terms, sharing a step gains less than sharing the work out.
    enum { LONG = 8192 };
    if (tn_hint(s->reduce->body->args[0]->args[0]) >= LONG && is_stored_anyway(value)) return false;
    if (--s->budget < 0) return true;
    tn_pointer_set(&s->seen, value, value);
    tn_nodes readers = tn_readers(s->pass, value);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || reader == s->reduce || reader->primitive != TN_MAP_NODE) continue;
        if (reader->body->op == TN_REDUCE
                ? reader->body->args[0]->args[0] == s->reduce->body->args[0]->args[0]
                : meets_another_reduce(s, reader->outputs.items[0]))
            return true;
    }
    return tn_is_map(value) && !value->pinned && value->producer->body->op != TN_REDUCE &&
           reads_what_another_reduces(s, value->producer);
}

// Two reduces may share a step, and the work on their terms. Once split, they would have to store
// those terms.
static bool stands_alone(const tn_pass *pass, const tn_node *node) {
    enum { MOST_VALUES = 64 };
    search s = {pass, node, {.arena = pass->ir->arena}, MOST_VALUES};
    return !reads_what_another_reduces(&s, node);
}

// Columns share their threads, so more of them still count as few, and shorter parts pay. An open
// extent gets more parts as it grows. It may well be long if nothing else varies, as in a sum over
// a graph's nodes.
static tn_dim count_parts(const tn_pass *pass, const tn_node *node, tn_dim results) {
    enum { FEWEST_PARTS = 4, LEAST_PART = 8192, LEAST_PART_OF_COLUMNS = 512, UNBOUNDED = 1 << 24 };
    tn_dim extent = node->body->args[0]->args[0], one = tn_like(extent, 1);
    bool may_be_long = extent->high >= UNBOUNDED && !(extent->holds & TN_HAS_LATE_SYMBOL) &&
                       tn_is_float(node->body->type) && tn_known(results, NULL) &&
                       results->low > 0 && node->block == pass->ir->main;
    if (!may_be_long && tn_hint(extent) < (int64_t)FEWEST_PARTS * LEAST_PART_OF_COLUMNS) return one;
    bool is_alone = stands_alone(pass, node), columns = is_alone && runs_down_columns(node);
    int64_t least = columns ? LEAST_PART_OF_COLUMNS : LEAST_PART, most = 1;
    while (tn_hint(results) < (pass->target->parallelism / (columns ? 128 : 256) + 16) / most)
        most *= 2;
    int64_t parts = 1;
    while (parts < most && 2 * parts * least <= tn_hint(extent)) parts *= 2;
    if ((may_be_long && is_alone ? most : parts) < FEWEST_PARTS) return one;
    if (tn_known(extent, NULL)) return tn_like(extent, (double)parts);
    return tn_clamp(tn_quotient(extent, tn_like(extent, (double)least)), one,
                    tn_like(extent, (double)most));
}

void tn_split_long_reduce(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE) return;
    tn_ir *ir = pass->ir;
    tn_value *value = node->outputs.items[0];
    tn_dim extent = node->body->args[0]->args[0];
    if (value->pinned || !tn_is_symbolic(extent) || value->shape.rank == TN_MAX_RANK ||
        tn_pointer_get(&pass->replacements, value))
        return;
    tn_dim results = tn_volume(ir, value->shape), parts = count_parts(pass, node, results);
    if (tn_is(parts, 1)) return;

    // The parts come first, so that results whose terms are neighbours in memory stay neighbours.
    tn_dims shape = tn_dims_insert(value->shape, 0, parts);
    tn_expr *body = over_a_part(node, shape);
    if (!body) return;
    // With more results, the pair's axis would come between neighbours.
    const tn_node *twin = tn_hint(results) == 1 ? find_twin(pass, node) : NULL;
    tn_expr *second = twin ? over_a_part(twin, shape) : NULL;
    if (second) {
        shape = tn_dims_append(shape, tn_size(ir, 2));
        body = tn_select(tn_equal(tn_axes(shape).at[shape.rank - 1], tn_size(ir, 0)), body, second);
    }
    tn_value *partial = tn_map(node->body->type, shape, body);
    partial->pinned = true;
    combine_parts(pass, node, partial, second ? TN_DIMS(tn_size(ir, 0)) : (tn_dims){0});
    if (second) combine_parts(pass, twin, partial, TN_DIMS(tn_size(ir, 1)));
}

// ---- Products ----

// A kernel shares a tile's depth among a few blocks by itself. With open rows or columns, the
// slabs' results could come to far more than the operands.
static int64_t count_slabs(const tn_pass *pass, const tn_value *product, int64_t depth) {
    enum { TILE = 64, FEW_BLOCKS = 8, LEAST_DEPTH = 512, ELEMENTS_OF_A_BLOCK = 1024 };
    double tiles = (double)tn_hint(product->shape.at[0]);
    for (int k = 1; k < 3; k++) tiles *= ceil((double)product->shape.at[k]->high / TILE);
    double blocks = (double)pass->target->parallelism / ELEMENTS_OF_A_BLOCK;
    if (tiles < 1 || 2 * tiles * FEW_BLOCKS > blocks) return 1;
    int64_t grain = depth % pass->target->alignment ? 1 : pass->target->alignment;
    for (int64_t slabs = (int64_t)(blocks / tiles); slabs > FEW_BLOCKS; slabs--)
        if (depth % (slabs * grain) == 0 && depth / slabs >= LEAST_DEPTH) return slabs;
    return 1;
}

void tn_split_deep_product(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2) return;
    tn_value *const *in = node->inputs.items, *product = node->outputs.items[0];
    tn_type storage = tn_working_type(pass, pass->target->matmul_types, product->type);
    int64_t depth;
    tn_codes codes;
    if (!pass->target->tiled_types || !storage || storage == TN_FLOAT64 || in[1]->fixed ||
        !tn_known(in[0]->shape.at[2], &depth) || tn_read_codes(in[1], &codes))
        return;
    tn_dim slabs = tn_size(pass->ir, count_slabs(pass, product, depth));
    if (tn_is(slabs, 1)) return;
    tn_value *sides[2];
    for (int side = 0; side < 2; side++) {
        int axis = 2 - side;
        tn_dims shape = in[side]->shape;
        shape = tn_dims_insert(tn_dims_set(shape, axis, tn_quotient(shape.at[axis], slabs)), axis,
                               slabs);
        sides[side] = tn_move_axis(tn_reshape(in[side], shape), axis, 1);
    }
    tn_value *partial = tn_matmul(sides[0], sides[1]);
    partial = tn_pinned_copy(
        tn_map(TN_FLOAT32, partial->shape, tn_load(partial, tn_axes(partial->shape))), TN_FLOAT32);
    tn_dim slab = tn_fresh_axis(slabs);
    tn_expr *term = tn_load(partial, tn_dims_insert(tn_axes(product->shape), 1, slab));
    tn_replace_value(pass, product,
                     tn_map(product->type, product->shape, tn_reduce(TN_ADD, slab, term)));
}
