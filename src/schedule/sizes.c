// What is known of a step's sizes when a run starts.
#include "schedule/plan.h"

static unsigned holds_of(tn_expr *x) {
    return x ? x->holds : 0;
}

static unsigned view_holds(const tn_view *view) {
    return holds_of(view->offset) | holds_of(view->strides[0]) | holds_of(view->strides[1]);
}

bool tn_has_late_shape(const tn_value *value) {
    for (int k = 0; k < value->shape.rank; k++)
        if (value->shape.at[k]->holds & TN_HAS_LATE_SYMBOL) return true;
    return false;
}

static bool any_is_late(tn_values values) {
    for (int i = 0; i < values.count; i++)
        if (tn_has_late_shape(values.items[i])) return true;
    return false;
}

bool tn_has_late_sizes(const tn_step *step) {
    if (any_is_late(step->outputs) || any_is_late(step->reads)) return true;
    unsigned holds = holds_of(step->body) | holds_of(step->offset) | holds_of(step->depth) |
                     holds_of(step->width);
    for (int i = 0; i < step->domain.rank; i++) holds |= step->domain.at[i]->holds;
    for (int i = 0; i < TN_COUNT(step->views); i++) holds |= view_holds(&step->views[i]);
    for (int i = 0; i < step->parts.count; i++) holds |= view_holds(&step->parts.items[i].view);
    for (int i = 0; step->node && i < step->node->sizes.count; i++)
        holds |= holds_of(step->node->sizes.items[i]);
    for (int i = 0; i < step->members.count; i++)
        if (tn_has_late_sizes(step->members.items[i])) return true;
    return holds & TN_HAS_LATE_SYMBOL;
}

bool tn_is_settled(const tn_program *program, const tn_step *step) {
    if (!tn_runs_on_device(step->primitive)) return false;
    for (int i = 0; i < step->outputs.count; i++)
        if (program->buffers.items[step->outputs.items[i]->buffer].home == TN_HOME_LATE)
            return false;
    return !tn_has_late_sizes(step);
}
