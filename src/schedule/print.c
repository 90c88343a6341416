// Plans, for people.
#include "schedule/plan.h"

double tn_step_operations(const tn_step *step, const int64_t *symbols) {
    if (!step->depth) return 0;
    double operations = 2 * (double)tn_evaluate_size(step->depth, symbols);
    operations *= 1 + step->node->relative[0] + step->node->relative[1];
    if (step->width) operations += 2 * (double)tn_evaluate_size(step->width, symbols);
    for (int k = 0; k < step->domain.rank; k++)
        operations *= (double)tn_evaluate_size(step->domain.at[k], symbols);
    return operations;
}

const char *tn_step_nodes(tn_arena *arena, const tn_step *step) {
    tn_text text = {.arena = arena};
    for (int i = 0; i < step->origins.count; i++)
        tn_print(&text, "%s%s", i ? ", " : "", step->origins.items[i]->name);
    return tn_text_string(&text);
}

static const char *reason_to_wait(const tn_step *step) {
    switch (step->primitive) {
    case TN_READ_NODE: return "waits for the device: the host needs a size or a condition from it";
    case TN_DECIDE_NODE: return "the rest of the plan holds only for certain values of data";
    case TN_CALL_NODE:
        return step->node->call.fill[TN_DEVICE_MEMORY]
                   ? "a plugin, which queues its own work on a GPU"
                   : "waits for the device: this runs on the host";
    default: return NULL;
    }
}

static const char *attended_type(const tn_step *step, int side) {
    return tn_type_name(step->node->caches[side].bits == 4 ? TN_UINT4
                                                           : step->views[1 + side].value->storage);
}

static void print_operand_types(tn_text *text, const tn_step *step) {
#define X(kind, bits, zero_bits, name) name,
    static const char *const kinds[] = {TN_PACKED_KINDS(X)};
#undef X
    const tn_node *node = step->node;
    tn_print(text, "from %s ", tn_type_name(step->views[0].value->storage));
    if (node->packing.group)
        tn_print(text, "x %s in groups of %d ", kinds[node->packing.kind], node->packing.group);
    else if (tn_scores_codes(node) || tn_reads_stored_caches(node))
        tn_print(text, "x %s, values in %s ", attended_type(step, 0), attended_type(step, 1));
    else if (tn_multiplies_codes(node))
        tn_print(text, "x %s ", tn_type_name(step->views[1].value->storage));
    const char *which = node->caches[0].bits && node->caches[1].bits ? "queries " : "";
    if (node->fallback) tn_print(text, "(%swidened: %s) ", which, node->fallback);
}

static void print_plan(tn_text *text, const tn_plan *plan, int indent) {
    for (int s = 0; s < plan->steps.count; s++) {
        const tn_step *step = plan->steps.items[s];
        tn_print(text, "%*s%4d  %-9s ", indent, "", s, tn_primitive_name(step->primitive));
        for (int i = 0; i < step->outputs.count; i++) {
            tn_print(text, "%s", tn_type_name(step->outputs.items[i]->storage));
            tn_print_dims(text, step->outputs.items[i]->shape);
            tn_print(text, " ");
        }
        for (int i = 0; i < step->node->symbols.count; i++)
            tn_print(text, "%s ", step->node->symbols.items[i]->name);
        if (step->depth) print_operand_types(text, step);
        if (step->label) tn_print(text, "by %s ", step->label);
        if (step->fork_end) tn_print(text, "in lane %d ", step->lane);
        if (step->shortcut) tn_print(text, "(only the new rows, of a cache that is in place) ");
        if (reason_to_wait(step)) tn_print(text, "(%s) ", reason_to_wait(step));
        tn_print(text, " %s\n", tn_step_nodes(text->arena, step));
        for (int i = 0; i < 2 && step->plans[i]; i++) {
            if (i) tn_print(text, "%*s      else\n", indent, "");
            print_plan(text, step->plans[i], indent + 6);
        }
    }
}

void tn_print_program(tn_text *text, const tn_program *program) {
    tn_print(text, "  %d steps once, to prepare the weights; %d in each run:\n",
             program->prepare.steps.count, program->main.steps.count);
    print_plan(text, &program->main, 2);
}
