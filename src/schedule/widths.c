// Index arithmetic is 32 bits wide in each step whose sizes are all well below 2^31: by their
// ranges, or by a guard on the inputs where the sizes at hand are.
#include "schedule/steps.h"

// Half of what fits, which leaves room for the sums on the way to an offset.
#define LIMIT ((int64_t)1 << 30)

typedef struct survey {
    tn_exprs needed; // the guards that would make the step narrow
    bool wide;
} survey;

static void note_at_most(survey *s, tn_dim x) {
    if (x->high <= LIMIT) return;
    tn_dim bound = tn_upper_bound(x);
    if (!bound || tn_hint(bound) > LIMIT)
        s->wide = true;
    else
        TN_PUSH(x->ir->arena, s->needed, tn_less_equal(bound, tn_size(x->ir, LIMIT)));
}

static void note_size(survey *s, tn_dim x) {
    note_at_most(s, x);
    if (x->low < -LIMIT) note_at_most(s, tn_times(x, -1));
}

// An offset is within what it loads from. But an index that is divided, compared or made a number
// may be a place in a far larger tensor that is never stored, such as a Range.
static void note_operand(survey *s, tn_expr *x) {
    if (x->op != TN_SUM && x->op != TN_PRODUCT) return;
    bool from_data = x->holds & TN_HAS_LOAD && !(x->holds & TN_HAS_CHECK);
    if (!from_data && tn_upper_bound(x)) note_at_most(s, x);
}

static bool note_indices(void *state, tn_expr *x) {
    survey *s = state;
    if (tn_is_symbolic(x)) {
        if (x->type == TN_INDEX) note_size(s, x);
        return false;
    }
    // A size that a parallel loop takes from data may be any integer.
    s->wide |= x->op == TN_CAST && x->type == TN_INDEX && x->low < INT32_MIN;
    for (int i = 0; x->op == TN_SUM && i <= x->count; i++)
        note_size(s, tn_size(x->ir, i < x->count ? x->factors[i] : x->constant.integer));
    for (int i = 0; x->op != TN_SUM && x->op != TN_LOAD_AT && i < x->count; i++)
        note_operand(s, x->args[i]);
    return true;
}

static void note_values(survey *s, const tn_values *values) {
    for (int i = 0; i < values->count; i++)
        note_at_most(s, tn_volume(values->items[i]->ir, values->items[i]->shape));
}

// Attention may copy these.
static void note_caches(survey *s, const tn_step *step) {
    for (int side = 0; side < 2; side++) {
        if (!step->node->caches[side].bits) continue;
        tn_dim rows = tn_multiply(tn_distinct_heads(step, side), step->domain.at[2]);
        note_at_most(s, tn_multiply(rows, side ? step->width : step->depth));
    }
}

void tn_choose_index_widths(tn_program *program, const tn_target *target) {
    tn_ir *ir = program->ir;
    tn_table guarded = {.arena = ir->arena};
    for (int i = 0; i < program->device_steps.count; i++) {
        tn_step *step = program->device_steps.items[i];
        survey s = {.wide = !target->prefers_narrow_indices};
        if (!s.wide) {
            note_values(&s, &step->reads);
            note_values(&s, &step->outputs);
            if (step->primitive != TN_ATTENTION_NODE) note_at_most(&s, tn_volume(ir, step->domain));
            note_caches(&s, step);
            if (step->body) tn_visit(step->body, note_indices, &s);
            if (step->byproduct) tn_visit(step->byproduct, note_indices, &s);
            if (step->offset) tn_visit(step->offset, note_indices, &s);
        }
        step->wide = s.wide;
        for (int g = 0; !s.wide && g < s.needed.count; g++) {
            tn_expr *guard = s.needed.items[g];
            if (tn_is(guard, 1) || tn_pointer_get(&guarded, guard)) continue;
            tn_pointer_set(&guarded, guard, guard);
            TN_PUSH(ir->arena, ir->guards, guard);
        }
    }
}
