// The later step may lie past the reduce's end, which is often where the next one begins. So the
// indices are read wherever they would lie, kept within their tensor, and are not checked.
#include "backend/source/prefetch.h"

enum { STEPS_AHEAD = 16, CACHE_LINE = 64 };

static bool find_choice(void *found, tn_expr *x) {
    if (x->op == TN_CHOOSE) *(uint64_t *)found |= x->args[0]->axes;
    return true;
}

typedef struct prefetching {
    tn_printer *p;
    const tn_lanes *lanes;
    tn_dim step;
} prefetching;

// What does not move with the steps is left alone, since it has been evaluated as it is.
static tn_expr *safe_if_moving(void *state, tn_expr *x) {
    const prefetching *f = state;
    if (!(x->axes & TN_AXIS_BIT(f->step->detail))) return x;
    if (x->op == TN_CHECKED) return tn_cast(x->args[0], TN_INDEX);
    if (x->op != TN_LOAD_AT) return x;
    tn_dim last = tn_plus(tn_volume(x->ir, x->value->shape), -1);
    return tn_load_at(x->value, tn_clamp(x->args[0], tn_like(last, 0), last));
}

static bool prefetch(void *state, tn_expr *x) {
    const prefetching *f = state;
    tn_printer *p = f->p;
    if (x->op != TN_LOAD_AT) return x->op != TN_REDUCE && x->op != TN_CHOOSE;
    tn_dim offset = x->args[0], stride = tn_stride(offset, f->lanes->axis);
    int bytes = tn_type_bits(x->value->storage) / 8;
    // A later step might choose to read a tensor that is empty.
    uint64_t choosing = 0;
    tn_visit(offset, find_choice, &choosing);
    if (choosing & TN_AXIS_BIT(f->step->detail) || !(offset->holds & TN_HAS_CHECK) ||
        offset->holds & TN_HAS_REDUCE || !(offset->axes & TN_AXIS_BIT(f->step->detail)) || !bytes ||
        !stride || !tn_is(stride, 1))
        return false;
    offset = tn_replace_axis(offset, f->lanes->axis, tn_like(offset, 0));
    offset = tn_rewrite(tn_replace_axis(offset, f->step, tn_plus(f->step, STEPS_AHEAD)), 0,
                        safe_if_moving, state);
    const char *start = tn_emit(p, offset);
    // Every line, since not all processors fetch the rest of a row from its first few.
    for (int line = 0; line * CACHE_LINE < f->lanes->width * bytes; line++)
        tn_line(p, "__builtin_prefetch((const char *)(%s + %s + %s) + %d, 0, 3);",
                tn_buffer_name(p, x->value), start, f->lanes->first, line * CACHE_LINE);
    return false;
}

void tn_prefetch_gathers(tn_printer *p, const tn_lanes *lanes, tn_expr *reduce) {
    if (reduce->args[0]->op == TN_AXIS)
        tn_visit(reduce->args[1], prefetch, &(prefetching){p, lanes, reduce->args[0]});
}
