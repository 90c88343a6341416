// The control flow of a walk: If, Loop, Scan and SequenceMap, as ONNX defines them. A node that is
// not well formed is left to the lowering, which says what is wrong with it.
#include "debug/nodes.h"
#include "debug/walk.h"

typedef TN_VECTOR(tn_held *) held_list;

typedef struct region {
    const tn_walker *walker;
    tn_walk_scope *scope;
    tn_arena *arena;
    const tn_onnx_node *node;
    const tn_onnx_graph *body;
    tn_held **arguments, **results; // of the body
    held_list *collected;           // for each of its results
    tn_held **outputs;
} region;

static tn_held *input_of(const region *r, int position) {
    const tn_named_value *found = tn_look_up(r->scope, tn_name_at(&r->node->inputs, position));
    return found ? found->value : NULL;
}

static const tn_tensor *tensor_of(const region *r, const tn_held *value) {
    if (!value || value->is_sequence || value->count != 1)
        tn_raise(TN_INVALID_MODEL, "%s node %s has no tensor where it needs one", r->node->type,
                 tn_node_label(r->node));
    return value->tensors;
}

static double number_of(const region *r, const tn_held *value) {
    const tn_tensor *tensor = tensor_of(r, value);
    return tn_count_of(tensor) ? tn_real_at(tensor, 0) : 0;
}

static tn_held *new_scalar(const region *r, tn_type type, int64_t integer) {
    tn_held *value = tn_new_held(r->walker->holder, type, 1, false);
    *value->tensors = tn_new_tensor(&value->arena, type, 0, NULL);
    tn_write_element(type, value->tensors->data, 0, (tn_scalar){.integer = integer});
    return value;
}

// ---- Slicing and stacking ----

static int64_t listed(const region *r, const char *attribute, int position) {
    const tn_onnx_attribute *list = tn_node_attribute(r->node, attribute);
    return list && list->integers && position < list->count ? list->integers[position] : 0;
}

static int checked_axis(const region *r, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank || rank > TN_MAX_RANK)
        tn_raise(TN_INVALID_MODEL, "node %s scans axis %lld of a tensor of rank %d",
                 tn_node_label(r->node), (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

static tn_held *new_like(const region *r, const tn_held *like, tn_type type, int count,
                         bool is_sequence) {
    tn_held *value = tn_new_held(r->walker->holder, type, count, is_sequence);
    value->declared = like->declared;
    value->random = like->random;
    value->fragile = like->fragile;
    return value;
}

static tn_held *slice(const region *r, const tn_held *value, int axis, int64_t position) {
    const tn_tensor *whole = value->tensors;
    int64_t shape[TN_MAX_RANK];
    for (int k = 0; k < whole->rank - 1; k++) shape[k] = whole->shape[k + (k >= axis)];
    tn_held *part = new_like(r, value, value->type, 1, false);
    *part->tensors = tn_new_tensor(&part->arena, value->type, whole->rank - 1, shape);
    int64_t inner = tn_element_count(whole->rank - 1 - axis, shape + axis);
    for (int64_t outer = tn_element_count(axis, shape); outer--;)
        tn_copy_elements(&part->arena, part->tensors, outer * inner, whole,
                         (outer * whole->shape[axis] + position) * inner, inner);
    return part;
}

static tn_type widest(const held_list *parts) {
    tn_type type = parts->items[0]->type;
    for (int i = 0; i < parts->count; i++)
        if (tn_type_bits(parts->items[i]->type) > tn_type_bits(type)) type = parts->items[i]->type;
    return type;
}

static tn_held *stack(const region *r, const held_list *parts, int64_t given_axis, bool reversed) {
    const tn_tensor *first = tensor_of(r, parts->items[0]);
    int axis = checked_axis(r, given_axis, first->rank + 1);
    int64_t shape[TN_MAX_RANK];
    for (int k = 0; k <= first->rank; k++)
        shape[k] = k == axis ? parts->count : first->shape[k - (k > axis)];
    tn_held *whole = new_like(r, parts->items[0], widest(parts), 1, false);
    *whole->tensors = tn_new_tensor(&whole->arena, whole->type, first->rank + 1, shape);
    int64_t inner = tn_element_count(first->rank - axis, shape + axis + 1);
    for (int i = 0; i < parts->count; i++) {
        const tn_tensor *part = tensor_of(r, parts->items[reversed ? parts->count - 1 - i : i]);
        if (!tn_same_shape(part, first))
            tn_raise(TN_INVALID_MODEL, "a scan output of node %s changes shape between iterations",
                     tn_node_label(r->node));
        for (int64_t outer = tn_element_count(axis, shape); outer--;)
            tn_copy_elements(&whole->arena, whole->tensors, (outer * parts->count + i) * inner,
                             part, outer * inner, inner);
    }
    return whole;
}

// ---- The operators ----

// Runs the body, dropping its arguments. Results from `first_collected` on are collected.
static void iterate(region *r, int64_t iteration, int first_collected) {
    tn_walk_subgraph(r->walker, r->scope, r->node, r->body, iteration, r->arguments, r->results);
    for (int i = 0; i < r->body->inputs.count; i++) tn_drop(r->arguments[i]);
    for (int i = first_collected; i < r->body->outputs.count; i++) {
        tensor_of(r, r->results[i]);
        TN_PUSH(r->arena, r->collected[i], r->results[i]);
    }
}

static bool walk_loop(region *r) {
    int carried = r->body->inputs.count - 2, count = r->body->outputs.count - 1;
    if (carried < 0 || count < carried || r->node->outputs.count > count) return false;
    double trips = input_of(r, 0) ? number_of(r, input_of(r, 0)) : (double)INT64_MAX;
    bool heeds = input_of(r, 1), going = !heeds || number_of(r, input_of(r, 1)) != 0;
    if (!going || trips < 1) return false;
    for (int i = 0; i < carried; i++) r->results[1 + i] = tn_retain(input_of(r, 2 + i));
    r->results[0] = heeds ? tn_retain(input_of(r, 1)) : new_scalar(r, TN_BOOL, true);
    for (int64_t trip = 0; going && (double)trip < trips; trip++) {
        r->arguments[0] = new_scalar(r, TN_INT64, trip);
        for (int i = 0; i <= carried; i++) r->arguments[1 + i] = r->results[i];
        iterate(r, trip, 1 + carried);
        going = number_of(r, r->results[0]) != 0 || (!heeds && input_of(r, 0));
    }
    for (int i = 0; i < r->node->outputs.count; i++)
        r->outputs[i] =
            i < carried ? tn_retain(r->results[1 + i]) : stack(r, &r->collected[1 + i], 0, false);
    for (int i = 0; i <= carried; i++) tn_drop(r->results[i]);
    return true;
}

static bool walk_scan(region *r) {
    int64_t scanned = tn_node_integer(r->node, "num_scan_inputs", 0);
    int count = r->node->inputs.count;
    // The first version has a batch axis, and an input more than its body.
    if (count != r->body->inputs.count || scanned < 1 || scanned > count ||
        r->body->outputs.count < count - scanned || r->node->outputs.count > r->body->outputs.count)
        return false;
    int states = count - (int)scanned, *axes = TN_NEW(r->arena, int, count);
    int64_t length = 0;
    for (int i = states; i < count; i++) {
        const tn_tensor *tensor = tensor_of(r, input_of(r, i));
        axes[i] = checked_axis(r, listed(r, "scan_input_axes", i - states), tensor->rank);
        if (!tensor->shape[axes[i]] || (length && length != tensor->shape[axes[i]])) return false;
        length = tensor->shape[axes[i]];
    }
    for (int i = 0; i < states; i++) r->results[i] = tn_retain(input_of(r, i));
    for (int64_t step = 0; step < length; step++) {
        for (int i = 0; i < count; i++) {
            bool backwards = i >= states && listed(r, "scan_input_directions", i - states);
            r->arguments[i] = i < states ? r->results[i]
                                         : slice(r, input_of(r, i), axes[i],
                                                 backwards ? length - 1 - step : step);
        }
        iterate(r, step, states);
    }
    for (int i = 0; i < r->node->outputs.count; i++)
        r->outputs[i] = i < states
                            ? tn_retain(r->results[i])
                            : stack(r, &r->collected[i], listed(r, "scan_output_axes", i - states),
                                    listed(r, "scan_output_directions", i - states));
    for (int i = 0; i < states; i++) tn_drop(r->results[i]);
    return true;
}

static bool walk_sequence_map(region *r) {
    int count = r->node->inputs.count;
    const tn_held *first = input_of(r, 0);
    if (!first || first->count < 1 || count != r->body->inputs.count ||
        r->node->outputs.count > r->body->outputs.count)
        return false;
    for (int i = 0; i < count; i++)
        if (!input_of(r, i) ||
            (input_of(r, i)->is_sequence && input_of(r, i)->count != first->count))
            return false;
    for (int item = 0; item < first->count; item++) {
        for (int i = 0; i < count; i++) {
            const tn_held *given = input_of(r, i);
            r->arguments[i] =
                tn_hold_view(r->walker->holder, &given->tensors[given->is_sequence ? item : 0]);
            r->arguments[i]->declared = given->declared;
            // A result may be the argument itself, and so must not borrow from the input.
            *r->arguments[i]->tensors =
                tn_copy_tensor(&r->arguments[i]->arena, r->arguments[i]->tensors, given->type);
        }
        iterate(r, item, 0);
    }
    for (int i = 0; i < r->node->outputs.count; i++) {
        const held_list *parts = &r->collected[i];
        tn_held *list = r->outputs[i] =
            new_like(r, parts->items[0], widest(parts), parts->count, true);
        for (int item = 0; item < parts->count; item++)
            list->tensors[item] =
                tn_copy_tensor(&list->arena, parts->items[item]->tensors, list->type);
    }
    return true;
}

static bool walk_if(region *r) {
    bool taken = number_of(r, input_of(r, 0)) != 0;
    const tn_onnx_graph *branch = tn_node_graph(r->node, taken ? "then_branch" : "else_branch");
    if (!branch || branch->inputs.count || branch->outputs.count != r->node->outputs.count)
        return false;
    tn_walk_subgraph(r->walker, r->scope, r->node, branch, -1, NULL, r->outputs);
    return true;
}

bool tn_walk_region(const tn_walker *walker, tn_walk_scope *scope, const tn_onnx_node *node,
                    tn_held **outputs) {
    region r = {.walker = walker,
                .scope = scope,
                .arena = &scope->arena,
                .node = node,
                .body = tn_node_graph(node, "body"),
                .outputs = outputs};
    if (tn_node_is(node, "If")) return walk_if(&r);
    if (!r.body || !tn_node_is(node, "Loop Scan SequenceMap")) return false;
    r.arguments = TN_NEW(r.arena, tn_held *, r.body->inputs.count);
    r.results = TN_NEW(r.arena, tn_held *, r.body->outputs.count);
    r.collected = TN_NEW(r.arena, held_list, r.body->outputs.count);
    bool walked = tn_node_is(node, "Loop")   ? walk_loop(&r)
                  : tn_node_is(node, "Scan") ? walk_scan(&r)
                                             : walk_sequence_map(&r);
    for (int i = 0; i < r.body->outputs.count; i++)
        for (int item = 0; item < r.collected[i].count; item++) tn_drop(r.collected[i].items[item]);
    return walked;
}
