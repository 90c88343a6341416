#include "ir/region.h"

#include "ir/guards.h"

tn_node *tn_new_region(tn_ir *ir, tn_primitive primitive) {
    tn_node *node = TN_NEW(ir->arena, tn_node, 1);
    *node = (tn_node){.primitive = primitive, .origin = ir->origin, .block = ir->block};
    for (int b = 0; b < (primitive == TN_IF_NODE ? 2 : 1); b++)
        node->blocks[b] = TN_COPY(ir->arena, tn_block, &(tn_block){.parent = ir->block}, 1);
    return node;
}

void tn_place_node(tn_ir *ir, tn_node *node) {
    node->block = ir->block;
    TN_PUSH(ir->arena, ir->block->nodes, node);
}

bool tn_try_block(tn_ir *ir, tn_block *block, void (*build)(void *), void *argument) {
    const tn_origin *origin = ir->origin;
    tn_way *way = ir->assumptions->way;
    ir->block = block;
    tn_status status = tn_protect(build, argument);
    ir->block = block->parent;
    ir->origin = origin;
    ir->assumptions->way = way;
    if (ir->assumptions->interruption == TN_NESTED_DECISION)
        ir->assumptions->interruption = TN_NOT_INTERRUPTED;
    else if (status != TN_INVALID_MODEL)
        tn_check(status);
    return status == TN_OK;
}

// ---- What a region defines ----

static bool holds_node(const tn_node *region, const tn_node *node) {
    for (const tn_block *block = node->block; block; block = block->parent)
        if (block == region->blocks[0] || block == region->blocks[1]) return true;
    return node == region;
}

bool tn_is_made_in(const tn_node *region, const tn_value *value) {
    const tn_values *parameters = &region->blocks[0]->parameters;
    for (int i = 0; !value->producer && i < parameters->count; i++)
        if (parameters->items[i] == value) return true;
    return value->producer && holds_node(region, value->producer);
}

typedef struct search {
    const tn_node *region;
    bool varies, checks;
} search;

static bool find_varying_size(void *state, tn_expr *x) {
    search *s = state;
    if (!(x->holds & TN_HAS_LATE_SYMBOL)) return false;
    s->varies |= x->op == TN_SYMBOL && holds_node(s->region, x->symbol->definer);
    return !s->varies;
}

bool tn_size_varies_in(const tn_node *region, tn_expr *x) {
    search s = {.region = region};
    tn_visit(x, find_varying_size, &s);
    return s.varies;
}

static bool find_varying(void *state, tn_expr *x) {
    search *s = state;
    if (x->op == TN_SYMBOL && x->symbol->definer)
        s->varies |= holds_node(s->region, x->symbol->definer);
    if (x->op == TN_LOAD) s->varies |= tn_is_made_in(s->region, x->value);
    return !s->varies && (x->axes || x->holds & (TN_HAS_LATE_SYMBOL | TN_HAS_LOAD));
}

static void search_expr(void *state, tn_expr *x) {
    ((search *)state)->checks |= x->holds & TN_HAS_CHECK;
    tn_visit(x, find_varying, state);
}

bool tn_varies_in(const tn_node *region, tn_expr *x) {
    search s = {.region = region};
    search_expr(&s, x);
    return s.varies;
}

// No index is in range for an extent of -1, which the runtime reports as sizes that do not fit.
tn_expr *tn_checked_condition(tn_expr *condition) {
    tn_ir *ir = condition->ir;
    tn_dim fault = tn_checked(tn_size(ir, 0), tn_size(ir, -1));
    return tn_choose(condition, tn_boolean(ir, true), tn_cast(tn_cast(fault, TN_FLOAT32), TN_BOOL));
}

// ---- Hoisting ----

// The loop may not run at all, so nothing that can fail moves, nor anything that a check protects.
void tn_hoist_invariants(tn_ir *ir, tn_node *loop) {
    tn_nodes *nodes = &loop->blocks[0]->nodes;
    int kept = 0;
    bool protected = false;
    for (int i = 0; i < nodes->count; i++) {
        tn_node *node = nodes->items[i];
        search s = {.region = loop};
        tn_visit_node(node, search_expr, &s);
        for (int j = 0; j < node->inputs.count; j++)
            s.varies |= tn_is_made_in(loop, node->inputs.items[j]);
        protected |= node->primitive == TN_CHECK_NODE && !s.varies;
        bool movable = tn_runs_on_device(node->primitive) || node->primitive == TN_READ_NODE;
        bool fixed = node->outputs.count && node->outputs.items[0]->fixed;
        if (fixed || (movable && !s.varies && !s.checks && !protected))
            tn_place_node(ir, node);
        else
            nodes->items[kept++] = node;
    }
    nodes->count = kept;
}

void tn_hoist_branch(tn_ir *ir, tn_block *branch, tn_expr *condition) {
    for (int i = 0; i < branch->nodes.count; i++) {
        tn_node *node = branch->nodes.items[i];
        const tn_value *value = node->outputs.items[0];
        // Readers rely on an integer's range.
        int64_t idle = value->low > 0 ? value->low : value->high < 0 ? value->high : 0;
        if (node->body && node->body->holds & TN_HAS_CHECK)
            node->body =
                tn_choose(condition, node->body,
                          idle ? tn_integer(ir, value->type, idle) : tn_like(node->body, 0));
        tn_place_node(ir, node);
    }
    branch->nodes.count = 0;
}

// ---- Liveness ----

static bool mark_leaf(void *state, tn_expr *x) {
    const tn_liveness *live = state;
    if (x->op == TN_SYMBOL) x->symbol->liveness = *live;
    if (x->op == TN_LOAD) x->value->liveness = *live;
    return x->holds & (TN_HAS_LATE_SYMBOL | TN_HAS_LOAD) || x->op == TN_AXIS;
}

static void mark_expr(void *live, tn_expr *x) {
    if (x->holds & (TN_HAS_LATE_SYMBOL | TN_HAS_LOAD)) tn_visit(x, mark_leaf, live);
}

static void mark_values(const tn_liveness *live, const tn_values *values) {
    for (int i = 0; i < values->count; i++) values->items[i]->liveness = *live;
}

static bool is_live(const tn_liveness *live, const tn_node *node) {
    for (int i = 0; i < node->outputs.count; i++)
        if (node->outputs.items[i]->liveness == *live) return true;
    for (int i = 0; i < node->symbols.count; i++)
        if (node->symbols.items[i]->liveness == *live) return true;
    return node->primitive == TN_CHECK_NODE || node->primitive == TN_DECIDE_NODE;
}

// A branch's results and a loop's pieces are made only for the outputs that they become.
static void drop_unread_outputs(const tn_liveness *live, tn_node *region) {
    int kept = region->inputs.count;
    for (int i = kept; i < region->outputs.count; i++) {
        if (region->outputs.items[i]->liveness != *live) continue;
        for (int b = 0; b < 2 && region->blocks[b]; b++)
            region->blocks[b]->results.items[kept] = region->blocks[b]->results.items[i];
        region->outputs.items[kept++] = region->outputs.items[i];
    }
    region->outputs.count = kept;
    for (int b = 0; b < 2 && region->blocks[b]; b++) region->blocks[b]->results.count = kept;
}

static void sweep(tn_liveness *live, tn_block *block, bool prune) {
    mark_values(live, &block->results);
    for (int i = 0; i < block->sizes.count; i++) mark_expr(live, block->sizes.items[i]);
    int first = block->nodes.count;
    for (int i = block->nodes.count - 1; i >= 0; i--) {
        tn_node *node = block->nodes.items[i];
        if (!is_live(live, node)) continue;
        if (prune) block->nodes.items[--first] = node;
        if (prune && node->blocks[0]) drop_unread_outputs(live, node);
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            sweep(live, node->blocks[b], prune);
        mark_values(live, &node->inputs);
        tn_visit_node(node, mark_expr, live);
    }
    if (!prune) return;
    block->nodes.count -= first;
    for (int i = 0; i < block->nodes.count; i++)
        block->nodes.items[i] = block->nodes.items[first + i];
}

tn_liveness tn_find_live(tn_ir *ir, tn_block *block, bool prune) {
    tn_liveness live = ++ir->liveness;
    sweep(&live, block, prune);
    return live;
}
