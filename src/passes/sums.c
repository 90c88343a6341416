// The sums of a product of codes are float32, up to four times as wide as what is made of them.
// Fusion would as soon store the sums and carry the rest into a later kernel, so this pins the
// value that is best stored, which makes all before it the product's epilogue.
#include "passes/pass.h"

enum { MOST_MAPS = 24 }; // between two waists

// A value, and maps that are made of it in place.
typedef struct region {
    int count;
    tn_value *values[1 + MOST_MAPS];
} region;

static bool holds(const region *r, const tn_value *value) {
    for (int i = 0; i < r->count; i++)
        if (r->values[i] == value) return true;
    return false;
}

static bool holds_node(const region *r, const tn_node *node) {
    return node && node->outputs.count && holds(r, node->outputs.items[0]);
}

// The pass's table has the maps that are some product's epilogue already.
static bool can_join(tn_pass *pass, const region *r, const tn_node *reader) {
    const tn_value *first = r->values[0];
    if (!reader || reader->primitive != TN_MAP_NODE || holds_node(r, reader) ||
        reader->block != first->producer->block || reader->body->holds & TN_HAS_REDUCE)
        return false;
    const tn_value *y = reader->outputs.items[0];
    if (tn_is_transparent(y) || tn_pointer_get(tn_pass_table(pass), y) ||
        tn_volume(y->ir, first->shape) != tn_volume(y->ir, y->shape))
        return false;
    tn_exprs loads = tn_loads(reader->body);
    for (int i = 0; i < loads.count; i++)
        if (holds(r, loads.items[i]->value) && !tn_loads_in_place(y, loads.items[i])) return false;
    return true;
}

static bool grow(tn_pass *pass, region *r) {
    for (int i = 0; i < r->count && r->count <= MOST_MAPS; i++) {
        tn_nodes readers = tn_readers(pass, r->values[i]);
        for (int k = 0; k < readers.count && k < MOST_MAPS && !r->values[i]->pinned; k++) {
            if (!can_join(pass, r, readers.items[k])) continue;
            r->values[r->count++] = readers.items[k]->outputs.items[0];
            return true;
        }
    }
    return false;
}

// Its one value that is stored or read from outside, if there is only one. Else NULL.
static tn_value *only_exit(const tn_pass *pass, const region *r) {
    tn_value *found = NULL;
    for (int i = 0; i < r->count; i++) {
        tn_nodes readers = tn_readers(pass, r->values[i]);
        bool leaves = r->values[i]->pinned;
        for (int k = 0; k < readers.count && !leaves; k++)
            leaves = !holds_node(r, readers.items[k]);
        if (leaves && found) return NULL;
        if (leaves) found = r->values[i];
    }
    return found;
}

// The next value that all that is made of x passes through, as it does an activation's result.
static tn_value *next_waist(tn_pass *pass, tn_value *x) {
    region r = {1, {x}};
    while (grow(pass, &r)) {
        tn_value *waist = only_exit(pass, &r);
        if (!waist) continue;
        for (int i = 1; i < r.count; i++) tn_pointer_set(tn_pass_table(pass), r.values[i], waist);
        return waist;
    }
    return NULL;
}

// Whether something other than a map reads it, perhaps through a view.
static bool must_be_stored(const tn_pass *pass, const tn_value *x) {
    tn_nodes readers = tn_readers(pass, x);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || reader->primitive != TN_MAP_NODE) return true;
        const tn_value *y = reader->outputs.items[0];
        if (tn_is_transparent(y) && must_be_stored(pass, y)) return true;
    }
    return x->pinned;
}

void tn_pin_epilogues(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) return;
    tn_value *last = node->outputs.items[0], *before = NULL;
    if (last->type == node->inputs.items[0]->type) return;
    for (tn_value *next; (next = next_waist(pass, last)); last = next) before = last;
    // A map that reads a dequantised value can as well read its codes.
    if (before && tn_type_bits(before->storage) < tn_type_bits(last->storage) &&
        !must_be_stored(pass, last))
        last = before;
    if (tn_type_bits(last->storage) < 32) last->pinned = true;
}
