// Matmuls of one input with several fixed weights, such as attention's three projections, become
// one wide matmul, and its readers take their columns by stride. Where convolutions can read so
// too, products with one activation merge along with it, as the branches of a detector's head do.
#include <string.h>

#include "passes/codes.h"

// Such a map, as the squares of an RMS norm, ends up in the kernel that reduces it.
static bool is_only_reduced(const tn_pass *pass, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    const tn_node *reader = readers.count == 1 ? readers.items[0] : NULL;
    return reader && reader->primitive == TN_MAP_NODE && reader->body->op == TN_REDUCE;
}

// Whether everything that reads the product could be its epilogue, which merging would prevent.
static bool feeds_an_epilogue(const tn_pass *pass, const tn_value *product) {
    tn_nodes readers = tn_readers(pass, product);
    tn_expr *only = NULL;
    for (int r = 0; r < readers.count; r++) {
        const tn_node *reader = readers.items[r];
        if (!reader || reader->primitive != TN_MAP_NODE || reader->body->holds & TN_HAS_REDUCE ||
            tn_is_transparent(reader->outputs.items[0]) ||
            is_only_reduced(pass, reader->outputs.items[0]) ||
            tn_volume(pass->ir, reader->outputs.items[0]->shape) !=
                tn_volume(pass->ir, product->shape))
            return false;
        tn_exprs loads = tn_loads(reader->body);
        for (int i = 0; i < loads.count; i++) {
            if (loads.items[i]->value != product) continue;
            if (only && only != loads.items[i]) return false;
            only = loads.items[i];
        }
    }
    return true;
}

static bool has_mergeable_weights(const tn_pass *pass, const tn_node *node) {
    const tn_value *product = node->outputs.items[0];
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    return !product->fixed && (pass->narrow == TN_FLOAT32 || !tn_stays_float32(pass, product)) &&
           (node->primitive == TN_CONV_NODE || tn_is(product->shape.at[0], 1)) &&
           tn_is_multiple(product->shape.at[product->shape.rank - 1], pass->target->alignment) &&
           !tn_pointer_get(&pass->replacements, product);
}

static bool can_merge(const tn_pass *pass, const tn_node *node) {
    return node && node->primitive == TN_MATMUL_NODE && !tn_multiplies_codes(node) &&
           has_mergeable_weights(pass, node) && !feeds_an_epilogue(pass, node->outputs.items[0]);
}

// One product with the columns of all, whose first operands are one value.
static tn_value *merged_product(tn_ir *ir, tn_nodes siblings) {
    const tn_node *first = siblings.items[0];
    tn_dims shape = first->outputs.items[0]->shape;
    int last = shape.rank - 1;
    tn_values weights = {0}, biases = {0};
    bool biased = false;
    for (int i = 0; i < siblings.count; i++) {
        const tn_node *sibling = siblings.items[i];
        tn_dims columns = TN_DIMS(sibling->outputs.items[0]->shape.at[last]);
        biased |= sibling->inputs.count > 2;
        TN_PUSH(ir->arena, weights, sibling->inputs.items[1]);
        TN_PUSH(ir->arena, biases,
                sibling->inputs.count > 2
                    ? sibling->inputs.items[2]
                    : tn_map(TN_FLOAT32, columns, tn_number(ir, TN_FLOAT32, 0)));
    }
    int axis = first->primitive == TN_CONV_NODE ? 0 : 2;
    tn_value *joined = tn_concat(weights.items, weights.count, axis);
    tn_value *bias = biased ? tn_concat(biases.items, biases.count, 0) : NULL;
    tn_node *merged = tn_clone_node(ir, first);
    merged->inputs.items[1] = joined;
    merged->inputs.count = 2;
    if (bias) TN_PUSH(ir->arena, merged->inputs, bias);
    return tn_new_output(ir, merged, first->outputs.items[0]->type,
                         tn_dims_set(shape, last, joined->shape.at[axis]));
}

// Replaces each sibling's result by its columns of `merged`.
static void share_out(tn_pass *pass, tn_value *merged, tn_nodes siblings, tn_values results) {
    int last = merged->shape.rank - 1;
    tn_dim start = tn_size(pass->ir, 0);
    for (int i = 0; i < siblings.count; i++) {
        tn_dim columns = siblings.items[i]->outputs.items[0]->shape.at[last];
        tn_value *own = tn_slice(merged, last, start, columns);
        tn_replace_value(pass, results.items[i], tn_reshape(own, results.items[i]->shape));
        start = tn_add(start, columns);
    }
}

// TN_UNDEFINED if they are not quantised.
static tn_type type_of_codes(const tn_node *product) {
    tn_codes codes;
    return tn_read_weights(product->inputs.items[1], &codes) ? codes.type : TN_UNDEFINED;
}

static bool has_fractional_zeros(const tn_node *product) {
    tn_codes codes;
    return tn_read_weights(product->inputs.items[1], &codes) && codes.offset;
}

void tn_merge_sibling_matmuls(tn_pass *pass, tn_node *node) {
    if (!can_merge(pass, node)) return;
    tn_nodes readers = tn_readers(pass, node->inputs.items[0]), siblings = {0};
    tn_values products = {0};
    for (int i = 0; i < readers.count; i++) {
        tn_node *sibling = readers.items[i];
        if (!can_merge(pass, sibling) || sibling->block != node->block ||
            sibling->inputs.items[0] != node->inputs.items[0] ||
            type_of_codes(sibling) != type_of_codes(node) ||
            has_fractional_zeros(sibling) != has_fractional_zeros(node) ||
            tn_may_take_fixed_point(pass, sibling) != tn_may_take_fixed_point(pass, node))
            continue;
        TN_PUSH(pass->ir->arena, siblings, sibling);
        TN_PUSH(pass->ir->arena, products, sibling->outputs.items[0]);
    }
    if (siblings.count < 2) return;
    tn_value *merged = merged_product(pass->ir, siblings);
    if (type_of_codes(merged->producer) == type_of_codes(node))
        share_out(pass, merged, siblings, products);
}

// ---- With their activations ----

enum { MOST_MAPS = 8 };

// A product and maps that are made of it alone, each as a function of the given.
typedef struct activation {
    int count;
    tn_value *values[1 + MOST_MAPS];
    tn_expr *functions[1 + MOST_MAPS];
} activation;

static int place_in(const activation *a, const tn_value *value) {
    int place = a->count - 1;
    while (place >= 0 && a->values[place] != value) place--;
    return place;
}

// The reader as a function of the given, or NULL if it is no such map.
static tn_expr *function_of(const tn_pass *pass, const activation *a, const tn_node *reader) {
    if (!reader || reader->primitive != TN_MAP_NODE || reader->body->holds & TN_HAS_REDUCE ||
        reader->block != a->values[0]->producer->block)
        return NULL;
    const tn_value *value = reader->outputs.items[0];
    if (value->pinned || value->type != a->values[0]->type || tn_is_transparent(value) ||
        tn_stays_float32(pass, value) ||
        tn_volume(pass->ir, value->shape) != tn_volume(pass->ir, a->values[0]->shape))
        return NULL;
    tn_expr *function = reader->body;
    tn_exprs loads = tn_loads(function);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        int place = place_in(a, load->value);
        if (place < 0 || !tn_loads_in_place(value, load)) return NULL;
        function = tn_replace(function, load, a->functions[place]);
    }
    return function->axes == TN_GIVEN_BIT && !function->holds ? function : NULL;
}

// Takes in the next map, if there is one.
static bool grow(const tn_pass *pass, activation *a) {
    for (int i = 0; i < a->count && a->count <= MOST_MAPS; i++) {
        tn_nodes readers = tn_readers(pass, a->values[i]);
        for (int r = 0; r < readers.count; r++) {
            tn_expr *function = function_of(pass, a, readers.items[r]);
            if (!function || place_in(a, readers.items[r]->outputs.items[0]) >= 0) continue;
            a->values[a->count] = readers.items[r]->outputs.items[0];
            a->functions[a->count++] = function;
            return true;
        }
    }
    return false;
}

// Whether only the last value is read from outside.
static bool is_closed(const tn_pass *pass, const activation *a) {
    for (int i = 0; i + 1 < a->count; i++) {
        tn_nodes readers = tn_readers(pass, a->values[i]);
        for (int r = 0; r < readers.count; r++)
            if (!readers.items[r] || !readers.items[r]->outputs.count ||
                place_in(a, readers.items[r]->outputs.items[0]) < 0)
                return false;
    }
    return true;
}

// The activated product and its function. NULL if the node cannot be merged, or its epilogue would
// go on beyond that.
static tn_value *activated(const tn_pass *pass, const tn_node *node, tn_expr **function) {
    if (!node || (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) ||
        node->packing.group || (node->primitive == TN_CONV_NODE && node->window.groups > 1) ||
        !has_mergeable_weights(pass, node))
        return NULL;
    tn_value *result = node->outputs.items[0];
    tn_type type = result->type == TN_FLOAT32 ? tn_narrow_type(pass, node->origin) : result->type;
    if (result->type != node->inputs.items[0]->type || !tn_is_tiled(pass->target, type))
        return NULL;
    *function = tn_given(pass->ir, TN_FLOAT32);
    activation a = {1, {result}, {*function}};
    while (grow(pass, &a)) {
        if (!is_closed(pass, &a)) continue;
        result = a.values[a.count - 1];
        *function = a.functions[a.count - 1];
    }
    bool taken = tn_pointer_get(&pass->replacements, result);
    return taken || feeds_an_epilogue(pass, result) ? NULL : result;
}

static bool reads_alike(const tn_node *a, const tn_node *b) {
    tn_dims rows = a->outputs.items[0]->shape;
    int last = rows.rank - 1;
    if (a->primitive != b->primitive || a->sizes.count != b->sizes.count) return false;
    for (int i = 0; i < a->sizes.count; i++)
        if (a->sizes.items[i] != b->sizes.items[i]) return false;
    return a->block == b->block && a->inputs.items[0] == b->inputs.items[0] &&
           !memcmp(&a->window, &b->window, sizeof(tn_window)) &&
           tn_same_dims(rows, tn_dims_set(b->outputs.items[0]->shape, last, rows.at[last]));
}

void tn_merge_activated_siblings(tn_pass *pass, tn_node *node) {
    tn_expr *function, *other;
    if (!pass->target->slices_channels || !activated(pass, node, &function)) return;
    tn_nodes readers = tn_readers(pass, node->inputs.items[0]), siblings = {0};
    tn_values results = {0};
    for (int i = 0; i < readers.count; i++) {
        tn_value *result = activated(pass, readers.items[i], &other);
        if (!result || other != function || !reads_alike(node, readers.items[i])) continue;
        TN_PUSH(pass->ir->arena, siblings, readers.items[i]);
        TN_PUSH(pass->ir->arena, results, result);
    }
    if (siblings.count < 2) return;
    tn_value *merged = merged_product(pass->ir, siblings);
    tn_expr *body = tn_replace(function, tn_given(pass->ir, TN_FLOAT32),
                               tn_load(merged, tn_axes(merged->shape)));
    share_out(pass, tn_map(merged->type, merged->shape, body), siblings, results);
}
