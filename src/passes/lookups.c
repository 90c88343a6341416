// Has a gather from a table of quantised weights, such as embeddings, take their codes and decode
// those. Otherwise the prepare plan would decode the whole table, and hold it wide.
#include "passes/pass.h"

enum {
    FEWEST_ELEMENTS = 1 << 16, // a smaller table saves too little
    MOST_COST = 32,            // of decoding one element
    MOST_MAPS = 8,             // between the codes and the table
};

typedef struct decoding {
    const tn_value *table;
    int budget;
} decoding;

static double elements_of(const tn_value *x) {
    return (double)tn_hint(tn_volume(x->ir, x->shape));
}

static double bits_of(const tn_value *x) {
    return elements_of(x) * tn_type_bits(x->type);
}

static tn_expr *look_into_wide(void *state, tn_expr *x) {
    decoding *d = state;
    if (x->op != TN_LOAD || !x->value->fixed || !tn_is_map(x->value) || x->value->pinned ||
        x->value->producer->body->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) ||
        bits_of(x->value) < bits_of(d->table) || d->budget-- <= 0)
        return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, look_into_wide, d);
}

// The table's element, over its axes, from narrower ones that take much less room. Else NULL.
static tn_expr *decoded_element(tn_value *table) {
    tn_expr *x =
        look_into_wide(&(decoding){table, MOST_MAPS}, tn_load(table, tn_axes(table->shape)));
    tn_exprs loads = tn_loads(x);
    double bits = 0;
    bool has_codes = false;
    for (int i = 0; i < loads.count; i++) {
        const tn_value *source = loads.items[i]->value;
        bits += bits_of(source);
        has_codes |= tn_type_bits(source->type) < tn_type_bits(table->type);
    }
    return has_codes && bits <= 0.75 * bits_of(table) && tn_cost(x) <= MOST_COST ? x : NULL;
}

// A gather that takes more than the table holds would decode its elements many times over.
static tn_expr *gather_codes(void *gathered, tn_expr *x) {
    if (x->op != TN_LOAD || !(x->holds & TN_HAS_CHECK)) return x;
    tn_value *table = x->value;
    if (!table->fixed || !tn_is_map(table) || !tn_is_float(table->type) ||
        elements_of(table) < FEWEST_ELEMENTS || elements_of(gathered) > elements_of(table))
        return x;
    tn_expr *element = decoded_element(table);
    if (element) element = tn_substitute(element, tn_load_index(x));
    return element && element->holds & TN_HAS_CHECK ? element : x;
}

void tn_look_up_codes(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || !pass->target->fuses) return;
    tn_value *value = node->outputs.items[0];
    if (!value->fixed) node->body = tn_rewrite(node->body, TN_HAS_CHECK, gather_codes, value);
}
