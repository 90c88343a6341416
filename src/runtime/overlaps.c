// Outputs whose memory is an input's. A run gives the results that it would if they were apart.
#include "runtime/execute.h"

static bool have_one_shape(const tn_execution *e, const tn_value *a, const tn_value *b) {
    for (int k = 0; k < a->shape.rank && a->shape.rank == b->shape.rank; k++)
        if (tn_size_in(e->frame, a->shape.at[k]) != tn_size_in(e->frame, b->shape.at[k]))
            return false;
    return a->shape.rank == b->shape.rank;
}

static bool may_lie_on(const tn_execution *e, const tn_buffer *output, int input) {
    for (int i = 0; i < output->underlays.count; i++) {
        tn_underlay underlay = output->underlays.items[i];
        if (underlay.input->buffer == input)
            return have_one_shape(e, underlay.input, underlay.output);
    }
    return false;
}

static bool overlap(tn_region a, tn_region b) {
    return (uintptr_t)a.data < (uintptr_t)b.data + b.size &&
           (uintptr_t)b.data < (uintptr_t)a.data + a.size && a.size && b.size;
}

bool tn_holds_an_input(const tn_execution *e, tn_region region) {
    for (int i = 0; i < e->context->read_regions.count; i++)
        if (overlap(region, e->context->read_regions.items[i])) return true;
    return false;
}

bool tn_would_spoil_an_input(const tn_execution *e, const tn_value *result, tn_region region) {
    const tn_buffer *output = &e->program->buffers.items[result->buffer];
    for (int i = 0; i < e->context->read_regions.count; i++) {
        tn_region read = e->context->read_regions.items[i];
        if (!overlap(region, read)) continue;
        int input = e->program->ir->main->parameters.items[i]->buffer;
        if (e->program->buffers.items[input].last_place >= output->first_place &&
            !(read.data == region.data && may_lie_on(e, output, input)))
            return true;
    }
    return false;
}

static bool is_in_place(const tn_execution *e, const tn_step *step) {
    if (step->primitive != TN_SCATTER_NODE) return true;
    const tn_value *cache = step->inputs.items[0], *output = step->outputs.items[0];
    return e->frame->buffers[cache->buffer] == e->frame->buffers[output->buffer] &&
           have_one_shape(e, cache, output);
}

bool tn_may_take_shortcut(const tn_execution *e, const tn_step *shortcut) {
    for (int m = 0; m < shortcut->members.count; m++)
        if (!is_in_place(e, shortcut->members.items[m])) return false;
    return is_in_place(e, shortcut);
}
