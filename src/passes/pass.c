#include "passes/pass.h"

// ---- Readers ----

static void add_reader(tn_pass *pass, const tn_value *value, tn_node *reader) {
    while (pass->readers.count <= value->id) TN_PUSH(pass->ir->arena, pass->readers, (tn_nodes){0});
    TN_PUSH(pass->ir->arena, pass->readers.items[value->id], reader);
}

static void find_readers(tn_pass *pass, const tn_block *block) {
    for (int i = 0; i < block->nodes.count; i++) {
        tn_node *node = block->nodes.items[i];
        tn_values reads = tn_node_reads(pass->ir, node);
        for (int r = 0; r < reads.count; r++) add_reader(pass, reads.items[r], node);
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            find_readers(pass, node->blocks[b]);
    }
    for (int i = 0; i < block->results.count; i++) add_reader(pass, block->results.items[i], NULL);
}

tn_nodes tn_readers(const tn_pass *pass, const tn_value *value) {
    return value->id < pass->readers.count ? pass->readers.items[value->id] : (tn_nodes){0};
}

bool tn_keeps_within(tn_dim size, int64_t most) {
    if (size->high <= most) return true;
    tn_ir *ir = size->ir;
    tn_dim bound = tn_upper_bound(size);
    if (!bound || tn_hint(bound) > most) return false;
    tn_expr *guard = tn_less_equal(bound, tn_size(ir, most));
    for (int i = 0; i < ir->guards.count; i++)
        if (ir->guards.items[i] == guard) return true;
    TN_PUSH(ir->arena, ir->guards, guard);
    return true;
}

void tn_inherit_readers(tn_pass *pass, const tn_value *heir, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    for (int i = 0; i < readers.count; i++) add_reader(pass, heir, readers.items[i]);
}

bool tn_reads_value(tn_expr *x, const tn_value *value) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value == value) return true;
    return false;
}

// ---- Replacing ----

void tn_replace_value(tn_pass *pass, tn_value *old, tn_value *replacement) {
    TN_ASSERT(tn_same_dims(old->shape, replacement->shape) && old->type == replacement->type);
    if (!*replacement->name) replacement->name = old->name;
    if (replacement == old) return;
    tn_pointer_set(&pass->replacements, old, replacement);
    old->successor = replacement;
}

static tn_value *current(const tn_pass *pass, tn_value *value) {
    tn_value *replacement = tn_pointer_get(&pass->replacements, value);
    return replacement ? replacement : value;
}

static tn_expr *reload(void *pass, tn_expr *x) {
    if (x->op != TN_LOAD) return x;
    tn_value *value = current(pass, x->value);
    return value != x->value || tn_is_transparent(value) ? tn_load(value, tn_load_index(x)) : x;
}

static void update_values(const tn_pass *pass, tn_values *values) {
    for (int i = 0; i < values->count; i++) values->items[i] = current(pass, values->items[i]);
}

static void apply_to_block(tn_pass *pass, tn_block *block, tn_node_visitor *visit) {
    tn_ir *ir = pass->ir;
    tn_nodes nodes = block->nodes;
    block->nodes = (tn_nodes){0};
    for (int i = 0; i < nodes.count; i++) {
        tn_node *node = nodes.items[i];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            apply_to_block(pass, node->blocks[b], visit);
        ir->block = block;
        ir->origin = node->origin;
        update_values(pass, &node->inputs);
        if (pass->replacements.count) {
            if (node->body) node->body = tn_rewrite(node->body, TN_HAS_LOAD, reload, pass);
            if (node->offset) node->offset = tn_rewrite(node->offset, TN_HAS_LOAD, reload, pass);
        }
        visit(pass, node);
        TN_PUSH(ir->arena, block->nodes, node);
    }
    update_values(pass, &block->results);
}

void tn_apply_pass(tn_pass *pass, tn_node_visitor *visit) {
    tn_ir *ir = pass->ir;
    int values_before = ir->values.count;
    pass->replacements = ir->maps = (tn_table){.arena = ir->arena};
    for (int i = 0; i < pass->readers.count; i++) pass->readers.items[i].count = 0;
    find_readers(pass, ir->main);
    apply_to_block(pass, ir->main, visit);
    ir->block = ir->main;
    ir->origin = NULL;
    pass->state = NULL;
    if (ir->values.count > values_before || pass->replacements.count) tn_remove_dead_nodes(ir);
}

tn_table *tn_pass_table(tn_pass *pass) {
    tn_arena *arena = pass->ir->arena;
    if (!pass->state) pass->state = TN_COPY(arena, tn_table, &(tn_table){.arena = arena}, 1);
    return pass->state;
}

tn_node *tn_clone_node(tn_ir *ir, const tn_node *node) {
    tn_node *clone = tn_new_node(ir, node->primitive, node->inputs.count, node->inputs.items);
    tn_values inputs = clone->inputs;
    *clone = *node;
    clone->block = ir->block;
    clone->inputs = inputs;
    clone->outputs = (tn_values){0};
    return clone;
}

tn_type tn_narrow_type(const tn_pass *pass, const tn_origin *origin) {
    return origin && pass->ir->float32_origins[origin->id] ? TN_FLOAT32 : pass->narrow;
}

bool tn_stays_float32(const tn_pass *pass, const tn_value *value) {
    if (!value->producer) return tn_pointer_get(&pass->kept_weights, value);
    const tn_origin *origins[] = {value->origin, value->producer->origin};
    for (int i = 0; i < TN_COUNT(origins); i++)
        if (origins[i] &&
            (pass->ir->float32_origins[origins[i]->id] || pass->float32_results[origins[i]->id]))
            return true;
    return false;
}

tn_type tn_working_type(const tn_pass *pass, uint32_t types, tn_type type) {
    if (type == TN_FLOAT32) type = tn_narrow_type(pass, pass->ir->origin);
    if (tn_is_float(type) && !(types & TN_TYPE_BIT(type))) type = tn_compute_type(type);
    return types & TN_TYPE_BIT(type) ? type : TN_UNDEFINED;
}
