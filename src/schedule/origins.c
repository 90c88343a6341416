#include "schedule/origins.h"

#include "ir/region.h"
#include "schedule/steps.h"

struct tn_ancestry {
    tn_ir *ir;
    const tn_fate *fates;
    tn_liveness live;
    // By value id.
    tn_values *forebears; // the values that passes replaced by it, or by a view of it
    const tn_step **seen; // the last step that listed it
};

static const tn_value *heir_of(const tn_value *value) {
    for (;;) {
        if (value->successor)
            value = value->successor;
        else if (tn_is_transparent(value) && value->producer->body->op == TN_LOAD)
            value = value->producer->body->value;
        else
            return value;
    }
}

tn_ancestry *tn_trace_ancestry(tn_ir *ir, const tn_fate *fates) {
    tn_ancestry a = {ir, fates, tn_find_live(ir, ir->main, false),
                     TN_NEW(ir->arena, tn_values, ir->values.count),
                     TN_NEW(ir->arena, const tn_step *, ir->values.count)};
    for (int i = 0; i < ir->values.count; i++) {
        tn_value *value = ir->values.items[i];
        if (!value->successor || !value->producer) continue;
        tn_values *forebears = &a.forebears[heir_of(value)->id];
        TN_PUSH(ir->arena, *forebears, value);
    }
    return TN_COPY(ir->arena, tn_ancestry, &a, 1);
}

void tn_add_origin(tn_arena *arena, tn_step *step, const tn_origin *origin) {
    for (int i = 0; i < step->origins.count; i++)
        if (step->origins.items[i] == origin) return;
    if (origin) TN_PUSH(arena, step->origins, origin);
}

// A replaced value, after the work that fell away with it.
static void add_replaced(tn_ancestry *a, tn_step *step, const tn_value *value) {
    if (a->seen[value->id] == step) return;
    a->seen[value->id] = step;
    tn_values reads = tn_node_reads(a->ir, value->producer);
    for (int i = 0; i < reads.count; i++) {
        const tn_value *read = reads.items[i];
        if (read->producer && read->liveness != a->live && !read->successor &&
            read->fixed == value->fixed)
            add_replaced(a, step, read);
    }
    for (int i = 0; i < a->forebears[value->id].count; i++)
        add_replaced(a, step, a->forebears[value->id].items[i]);
    tn_add_origin(a->ir->arena, step, value->producer->border);
    if (!tn_is_transparent(value)) tn_add_origin(a->ir->arena, step, value->producer->origin);
}

void tn_list_origins(tn_ancestry *a, tn_step *step, const tn_node *node) {
    tn_exprs loads = node->body ? tn_loads(node->body) : (tn_exprs){0};
    for (int i = 0; i < loads.count; i++) {
        const tn_value *value = loads.items[i]->value;
        const tn_fate *fate = &a->fates[value->id];
        if (!(fate->inlined || fate->absorbed) || a->seen[value->id] == step) continue;
        a->seen[value->id] = step;
        tn_list_origins(a, step, value->producer);
    }
    const tn_value *output = node->outputs.count ? node->outputs.items[0] : NULL;
    for (int i = 0; output && i < a->forebears[output->id].count; i++)
        add_replaced(a, step, a->forebears[output->id].items[i]);
    tn_add_origin(a->ir->arena, step, node->border);
    tn_add_origin(a->ir->arena, step, node->origin);
    if (output) tn_add_origin(a->ir->arena, step, output->origin);
}
