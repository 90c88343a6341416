// A comparison of the position with a bound, as in a concatenation, a padding or a window, and its
// quotient by a size, as in a reshape, each stay the same for long stretches. A run ends wherever
// one of them changes, so that within it they are those of its first lane, and loads are plain
// again.
#include "backend/cpu/runs.h"

enum {
    // An axis number above any that an expression uses. The reduces that read it are numbered on
    // from there, and must stay below the printer's own axes.
    FIRST = 32,
    SHORT_RUN = 8,        // a stretch that is shorter does not fill a vector
    LANES_FOR_A_TAP = 64, // with fewer, masks cost less than the runs at a window's borders
    MOST_EDGES = 64,
};

typedef struct cutting {
    tn_dim axis, first;
    uint64_t steady; // the axes that are bound outside the loop
    tn_exprs taps;   // those of the reduces within it
    int width;
    int alignment;    // divides the length of every run
    tn_exprs lengths; // from `first` to where something changes
    bool ragged;      // some reduce has an extent for each lane
    tn_table done;
} cutting;

static void add_edge(cutting *c, tn_dim length, tn_dim place) {
    while (c->alignment > 1 && !tn_is_multiple(place, c->alignment)) c->alignment /= 2;
    for (int i = 0; i < c->lengths.count; i++)
        if (c->lengths.items[i] == length) return;
    TN_PUSH(length->ir->arena, c->lengths, length);
}

// Whether x can be worked out before the run, and moves by `stride` with each lane.
static bool moves_by(const cutting *c, tn_dim x, int64_t stride) {
    if (x->holds & (TN_HAS_LOAD | TN_HAS_REDUCE | TN_HAS_CHECK) ||
        x->axes & ~(c->steady | TN_AXIS_BIT(c->axis->detail)))
        return false;
    tn_dim own = tn_stride(x, c->axis);
    return own && tn_is(own, (double)stride);
}

// x with the lanes' own axis at 0, and so at some multiple of the alignment from any run's start.
static tn_dim at_start(const cutting *c, tn_dim x) {
    return tn_replace_axis(x, c->axis, tn_like(x, 0));
}

// Takes a window's tap out of x, by its two ends: for the least x and the greatest.
static void find_ends(const cutting *c, tn_dim x, tn_dim ends[2]) {
    ends[0] = ends[1] = x;
    for (int i = 0; i < c->taps.count; i++) {
        tn_dim tap = c->taps.items[i], stride = x->axes & tap->axes ? tn_stride(x, tap) : NULL;
        if (!stride || !tn_known(stride, NULL) || !tn_known(tap->args[0], NULL)) continue;
        for (int end = 0; end < 2; end++)
            ends[end] = tn_replace_axis(
                x, tap, end == (stride->low > 0) ? tn_plus(tap->args[0], -1) : tn_like(x, 0));
    }
}

// Where a window is partly outside, each lane is a run.
static tn_expr *cut_at_comparison(cutting *c, tn_expr *x) {
    tn_dim excess = tn_plus(tn_subtract(x->args[0], x->args[1]), x->op == TN_LESS ? 0 : -1);
    tn_dim stride = tn_stride(excess, c->axis), ends[2];
    int64_t step;
    if (!stride || !tn_known(stride, &step) || !step || step < -SHORT_RUN || step > SHORT_RUN)
        return x;
    // Something that rises with the lanes, and for which the answer changes as it reaches 0.
    find_ends(c, step > 0 ? excess : tn_plus(tn_times(excess, -1), -1), ends);
    step = step > 0 ? step : -step;
    if (!moves_by(c, ends[0], step) ||
        tn_hint(tn_subtract(ends[1], ends[0])) >
            tn_hint(c->axis->args[0]) / (step == 1 ? LANES_FOR_A_TAP : SHORT_RUN))
        return x;
    tn_dim least = tn_replace_axis(ends[0], c->axis, c->first),
           most = tn_replace_axis(ends[1], c->axis, c->first);
    tn_dim zero = tn_like(most, 0), one = tn_like(most, 1), whole = tn_like(most, c->width);
    if (least != most) whole = tn_select(tn_less(least, zero), one, whole);
    add_edge(c,
             tn_select(tn_less(most, zero),
                       tn_ceil_quotient(tn_times(most, -1), tn_like(most, (double)step)), whole),
             least == most && step == 1 ? at_start(c, ends[0]) : one);
    return tn_replace_axis(x, c->axis, c->first);
}

static tn_expr *cut_at_division(cutting *c, tn_expr *x) {
    tn_dim dividend = x->args[0], divisor = x->args[1];
    if (!tn_is_symbolic(divisor) || divisor->low < 1 || tn_hint(divisor) < SHORT_RUN ||
        !moves_by(c, dividend, 1))
        return x;
    tn_dim now = tn_replace_axis(dividend, c->axis, c->first), rest = tn_remainder(now, divisor);
    add_edge(c, tn_subtract(divisor, rest), divisor);
    add_edge(c, tn_subtract(divisor, rest), at_start(c, dividend));
    return x->op == TN_QUOTIENT ? tn_quotient(now, divisor)
                                : tn_add(rest, tn_subtract(c->axis, c->first));
}

// What does not move with the lanes stays as it is: a reduce that is done is known by its address.
static tn_expr *cut(cutting *c, tn_expr *x) {
    if (!(x->axes & TN_AXIS_BIT(c->axis->detail)) || x->op == TN_AXIS) return x;
    tn_expr *result = tn_pointer_get(&c->done, x);
    if (result) return result;
    tn_expr **args = TN_NEW(x->ir->arena, tn_expr *, x->count);
    for (int i = 0; i < x->count; i++) args[i] = cut(c, x->args[i]);
    result = tn_with_args(x, args);
    tn_op op = result->op;
    if (result->axes & TN_AXIS_BIT(c->axis->detail) && c->lengths.count < MOST_EDGES) {
        if (op == TN_QUOTIENT || op == TN_REMAINDER)
            result = cut_at_division(c, result);
        else if ((op == TN_LESS || op == TN_LESS_EQUAL) && result->args[0]->type == TN_INDEX)
            result = cut_at_comparison(c, result);
    }
    tn_pointer_set(&c->done, x, result);
    return result;
}

static bool note_reduce(void *state, tn_expr *x) {
    cutting *c = state;
    if (!(x->axes & TN_AXIS_BIT(c->axis->detail)) || !(x->holds & TN_HAS_REDUCE)) return false;
    if (x->op != TN_REDUCE) return true;
    c->steady &= ~TN_AXIS_BIT(x->args[0]->detail);
    TN_PUSH(x->ir->arena, c->taps, x->args[0]);
    c->ragged |= (x->args[0]->args[0]->axes & TN_AXIS_BIT(c->axis->detail)) != 0;
    return true;
}

static void find_edges(cutting *c, tn_runs *runs) {
    if (c->axis->op != TN_AXIS) return;
    c->first = tn_axis(FIRST, c->axis->args[0]);
    c->steady = ~TN_GIVEN_BIT;
    for (int i = 0; i < runs->count; i++) tn_visit(runs->exprs[i], note_reduce, c);
    for (int i = 0; i < runs->count && !c->ragged; i++) runs->exprs[i] = cut(c, runs->exprs[i]);
}

void tn_open_runs(tn_printer *p, tn_runs *runs) {
    tn_ir *ir = p->ir;
    tn_dim extent = runs->axis->op == TN_AXIS ? runs->axis->args[0] : tn_size(ir, 1);
    int width = runs->width;
    while (width > 1 && width / 2 >= extent->high) width /= 2;
    cutting c = {.axis = runs->axis, .width = width, .alignment = width, .done.arena = ir->arena};
    while (c.alignment > 1 && !tn_is_multiple(extent, c.alignment)) c.alignment /= 2;
    find_edges(&c, runs);
    if (c.alignment >= runs->least || (c.lengths.count && c.alignment >= 2 * SHORT_RUN))
        width = c.alignment;

    const char *first = tn_new_name(p, "first"), *count = tn_new_name(p, "count");
    tn_open(p, "for (tn_index %s = %s, %s = %d; %s < %s; %s += %s)", first, runs->begin, count,
            width, first, runs->end, first, count);
    if (c.lengths.count) tn_bind(p, c.first, first);
    tn_lanes lanes = {.axis = runs->axis, .first = first, .width = width};
    if (c.alignment < width) {
        tn_line(p, "%s = %s - %s < %d ? %s - %s : %d;", count, runs->end, first, width, runs->end,
                first, width);
        for (int i = 0; i < c.lengths.count; i++) {
            const char *length = tn_emit(p, c.lengths.items[i]);
            tn_line(p, "if (%s < %s) %s = %s;", length, count, count, length);
        }
        // Told what divides the count, the compiler leaves out the loops for a remainder.
        lanes.count = tn_format(ir->arena, "((int)%s & -%d)", count, c.alignment);
    }
    runs->stages = (tn_stages){.lanes = lanes, .whole = c.alignment >= 2 * runs->vector};
    tn_open_stages(p, &runs->stages, runs->exprs, runs->count, runs->output);
}
