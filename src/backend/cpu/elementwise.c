// A unit of work is a row where the step has reduces to share, and otherwise a piece of one row.
// Units are counted like an odometer, so that only a task's first needs divisions.
#include "backend/cpu/elementwise.h"

#include "backend/cpu/runs.h"
#include "backend/source/rows.h"
#include "ir/tensor.h"

enum {
    LONG_PIECE = 2048,
    ACROSS_PIECE = 256, // so many cache lines stay near while the next rows read them too
    PLAIN_WIDTH = 256,
    GATHERING_WIDTH = 128,
    FOLDED_LANES = 8, // that the prelude combines
    SHORT_ROW = 256,
};

static void print_term(tn_printer *p, const tn_expr *x, const char *total, tn_expr *term) {
    tn_line(p, "%s = %s;", total,
            tn_combine_text(p, (tn_op)x->detail, x->type, total, tn_emit(p, term)));
}

// Takes the terms past the last whole run as a run that overlaps it, since compilers would go
// through them one by one.
static void print_last_run(tn_printer *p, tn_expr *x, int width, const char *total) {
    tn_dim axis = x->args[0], lane = tn_axis(axis->detail, tn_size(p->ir, width));
    int64_t extent = axis->args[0]->low;
    tn_expr *term = tn_select(tn_less(lane, tn_size(p->ir, width - extent % width)),
                              tn_identity(p->ir, (tn_op)x->detail, x->type),
                              tn_replace_axis(x->args[1], axis, tn_plus(lane, extent - width)));
    tn_open(p, "%s", "");
    tn_open_lanes(p, (tn_lanes){.axis = lane, .first = "0", .width = width}, &term, 1);
    print_term(p, x, total, term);
    tn_close(p);
    tn_close(p);
}

// Each lane keeps a total of its own, and those are then combined by halves.
static void print_reduce(tn_printer *p, tn_expr *x, int vector_lanes) {
    tn_arena *arena = p->ir->arena;
    tn_op combine = (tn_op)x->detail;
    tn_dim axis = x->args[0], extent = axis->args[0];
    int width = 2 * vector_lanes;
    while (width > 1 && width / 2 >= extent->high) width /= 2;
    bool overlaps = tn_known(extent, NULL) && extent->low > FOLDED_LANES &&
                    extent->low < SHORT_ROW && extent->low % width && x->type == TN_FLOAT32 &&
                    !(x->args[1]->holds & TN_HAS_REDUCE) && !tn_chooses(x->args[1]);
    if (overlaps && width > extent->low) width /= 2;
    tn_hoist(p, x->args[1], TN_AXIS_BIT(axis->detail));
    const char *totals = tn_new_name(p, "totals");
    const char *total = tn_format(arena, "%s[lane]", totals);
    tn_line(p, "%s %s[%d];", tn_c_type(x->type), totals, width);
    tn_line(p, "for (int lane = 0; lane < %d; lane++) %s = %s;", width, total,
            tn_emit(p, tn_identity(p->ir, combine, x->type)));
    if (overlaps) {
        extent = tn_size(p->ir, extent->low / width * width);
        axis = tn_axis(axis->detail, extent);
    }
    tn_expr *term = tn_replace_axis(x->args[1], x->args[0], axis);
    tn_runs runs = {axis, "0",    tn_emit(p, extent),    width, vector_lanes,
                    1,    {term}, .vector = vector_lanes};
    tn_open_runs(p, &runs);
    print_term(p, x, total, runs.exprs[0]);
    tn_close(p);
    tn_close(p);
    if (overlaps) print_last_run(p, x, width, total);
    bool folds = x->type == TN_FLOAT32 && width >= FOLDED_LANES &&
                 (combine == TN_ADD || combine == TN_MAX || combine == TN_MIN);
    for (int half = width / 2; half >= (folds ? FOLDED_LANES : 1); half /= 2)
        tn_line(p, "for (int lane = 0; lane < %d; lane++) %s = %s;", half, total,
                tn_combine_text(p, combine, x->type, total,
                                tn_format(arena, "%s[lane + %d]", totals, half)));
    const char *result = tn_new_name(p, "total");
    if (folds)
        tn_line(p, "const float %s = tn_fold_%s(%s);", result, tn_op_name(combine), totals);
    else
        tn_line(p, "const %s %s = %s[0];", tn_c_type(x->type), result, totals);
    tn_bind(p, x, result);
}

// ---- The shape of the loops ----

typedef struct period_search {
    uint64_t column;
    int64_t period;
} period_search;

static bool find_period(void *state, tn_expr *x) {
    period_search *s = state;
    int64_t divisor;
    if ((x->op == TN_QUOTIENT || x->op == TN_REMAINDER) && x->axes & s->column &&
        tn_known(x->args[1], &divisor) && divisor <= TN_MOST_RUN_EXPRS)
        s->period = divisor;
    return x->axes & s->column;
}

// Has each lane make a few neighbouring elements, if the columns are too few to be lanes, or take
// turns as in a shuffle of channels. Returns how many, with their expressions in `exprs`.
static int interleave(tn_rows *rows, tn_expr **exprs) {
    enum { CHEAP = 48, BEARABLE = 600, MANY = 16 };
    tn_ir *ir = rows->body->ir;
    int rank = rows->outer.rank;
    int64_t period;
    tn_dim column = tn_axis(rank, rows->columns);
    exprs[0] = rows->body;
    if (tn_known(rows->columns, &period) && period <= TN_MOST_RUN_EXPRS) {
        if (!rank || period < 1 || rows->reduces.count || period * tn_cost(rows->body) > BEARABLE)
            return 1;
        for (int i = 0; i < period; i++)
            exprs[i] = tn_replace_axis(rows->body, column, tn_size(ir, i));
        rows->columns = rows->outer.at[--rows->outer.rank];
        return (int)period;
    }
    period_search s = {TN_AXIS_BIT(rank), 1};
    tn_visit(rows->body, find_period, &s);
    if (s.period < 2 || rows->body->holds & TN_HAS_REDUCE || tn_cost(rows->body) > CHEAP ||
        !tn_is_multiple(rows->columns, s.period) || tn_hint(rows->columns) < MANY * s.period)
        return 1;
    rows->columns = tn_quotient(rows->columns, tn_size(ir, s.period));
    for (int i = 0; i < s.period; i++)
        exprs[i] = tn_replace_axis(rows->body, column,
                                   tn_plus(tn_times(tn_axis(rank, rows->columns), s.period), i));
    return (int)s.period;
}

static int joint_cost(tn_expr *const *exprs, int count) {
    tn_expr *all = exprs[0];
    for (int i = 1; i < count; i++) all = tn_select(tn_given(all->ir, TN_BOOL), exprs[i], all);
    return tn_cost(all);
}

// Finds a short outer axis whose places share most of their work, as the states of a recurrent cell
// do, and has each lane make them all. Returns -1 if there is none.
static int unroll_shared(const tn_rows *rows, tn_runs *runs) {
    enum { WORTH_SHARING = 24 };
    if (runs->count > 1 || rows->body->holds & TN_HAS_REDUCE || tn_cost(rows->body) < WORTH_SHARING)
        return -1;
    for (int k = 0; k < rows->outer.rank; k++) {
        int64_t places;
        if (!tn_known(rows->outer.at[k], &places) || places < 2 || places > TN_MOST_RUN_EXPRS)
            continue;
        tn_expr *exprs[TN_MOST_RUN_EXPRS];
        int apart = 0;
        for (int i = 0; i < places; i++) {
            exprs[i] =
                tn_replace_axis(rows->body, tn_axes(rows->outer).at[k], tn_size(rows->body->ir, i));
            apart += tn_cost(exprs[i]);
        }
        if (4 * joint_cost(exprs, (int)places) > 3 * apart) continue;
        for (runs->count = 0; runs->count < places; runs->count++)
            runs->exprs[runs->count] = exprs[runs->count];
        return k;
    }
    return -1;
}

// The outer axis along which a load is contiguous, if it strides along the columns; else the rank.
static int transposed_axis(const tn_rows *rows, tn_expr *body) {
    int rank = rows->outer.rank;
    tn_exprs loads = tn_loads(body);
    for (int i = 0; i < loads.count; i++) {
        tn_dim offset = loads.items[i]->args[0],
               across = tn_stride(offset, tn_axis(rank, rows->columns));
        for (int k = rank - 1; k >= 0 && across && tn_hint(across) >= 16; k--) {
            tn_dim along = tn_stride(offset, tn_axes(rows->outer).at[k]);
            if (along && tn_is(along, 1)) return k;
        }
    }
    return rank;
}

static bool gathers_rows(tn_expr *body) {
    tn_exprs loads = tn_loads(body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->args[0]->holds & TN_HAS_CHECK) return true;
    return false;
}

// Opens the loop over units, with a counter for each extent, the last the fastest.
static void open_odometer(tn_printer *p, const tn_dim *extents, int count, const char **counters) {
    tn_text advance = {.arena = p->ir->arena};
    tn_line(p, "uint64_t rest = first;");
    for (int k = count - 1; k >= 0; k--) {
        counters[k] = "0";
        if (tn_is(extents[k], 1)) continue;
        const char *extent = tn_emit(p, extents[k]), *name = counters[k] = tn_new_name(p, "at");
        tn_line(p, "tn_index %s = 0;", name);
        tn_line(p, "if (rest) %s = rest %% %s, rest /= %s;", name, extent, extent);
        tn_print(&advance, "++%s < %s || (%s = 0) || ", name, extent, name);
    }
    tn_open(p, "for (tn_index unit = first; unit < end; unit++, %s0)", tn_text_string(&advance));
}

tn_dim tn_print_cpu_map(tn_printer *p, const char *name, const tn_step *step, int lanes) {
    tn_ir *ir = p->ir;
    const tn_value *output = step->outputs.items[0];
    tn_rows rows = tn_find_rows(step, 0);
    tn_runs runs = {.begin = "begin",
                    .end = "stop",
                    .width = PLAIN_WIDTH,
                    .least = PLAIN_WIDTH / 4,
                    .vector = lanes};
    runs.count = interleave(&rows, runs.exprs);
    int period = runs.count, unrolled = unroll_shared(&rows, &runs), rank = rows.outer.rank;
    runs.axis = tn_axis(rank, rows.columns);
    // What is held for each lane should stay in registers, or for rows from afar, near them.
    if (!rows.reduces.count && rows.body->holds & TN_HAS_REDUCE) {
        runs.width = gathers_rows(rows.body) ? GATHERING_WIDTH : 4 * lanes;
        runs.least = lanes;
    }
    int place = rows.reduces.count ? rank : transposed_axis(&rows, runs.exprs[0]);
    int piece = place < rank ? ACROSS_PIECE : LONG_PIECE;
    tn_dim pieces =
        rows.reduces.count ? tn_size(ir, 1) : tn_ceil_quotient(rows.columns, tn_size(ir, piece));
    tn_dims counted = unrolled < 0 ? rows.outer : tn_dims_set(rows.outer, unrolled, tn_size(ir, 1));
    tn_dim extents[TN_MAX_RANK + 1];
    const char *counters[TN_MAX_RANK + 1];
    for (int k = 0; k <= rank; k++) extents[k] = k == place ? pieces : counted.at[k - (k > place)];

    tn_begin_function(p, "void %s(const tn_arguments *args, int64_t first, int64_t end)", name);
    const char *columns = tn_emit(p, rows.columns);
    open_odometer(p, extents, rank + 1, counters);
    tn_dims at = tn_axes(rows.outer);
    for (int k = 0; k < rank; k++) tn_bind(p, at.at[k], counters[k + (k >= place)]);
    tn_line(p, "const tn_index begin = %s * %d;", counters[place], piece);
    tn_line(p, "const tn_index stop = %s;",
            tn_is(pieces, 1) ? columns
                             : tn_format(ir->arena, "begin + %d < %s ? begin + %d : %s", piece,
                                         columns, piece, columns));
    const char *starts[TN_MOST_RUN_EXPRS];
    for (int i = 0; i < runs.count; i++) {
        if (unrolled >= 0) at.at[unrolled] = tn_size(ir, i);
        tn_dim start = tn_times(tn_multiply(tn_flatten(ir, at, rows.outer), rows.columns), period);
        starts[i] = tn_format(ir->arena, "%s + %d", tn_emit(p, start), unrolled < 0 ? i : 0);
    }
    for (int i = 0; i < rows.reduces.count; i++) print_reduce(p, rows.reduces.items[i], lanes);
    for (int i = 0; i < runs.count; i++) tn_hoist(p, runs.exprs[i], TN_AXIS_BIT(rank));

    if (runs.count == 1) runs.output = output;
    tn_open_runs(p, &runs);
    const char *buffer = tn_buffer_name(p, output), *first = runs.stages.lanes.first;
    if (runs.output) {
        tn_close_stages(p, &runs.stages, runs.exprs[0], output,
                        tn_format(ir->arena, "%s + (%s + %s)", buffer, starts[0], first));
    } else {
        for (int i = 0; i < runs.count; i++)
            tn_line(p, "%s[%s + (%s + lane) * %d] = %s;", buffer, starts[i], first, period,
                    tn_to_storage(p, output, tn_emit(p, runs.exprs[i])));
        tn_close(p);
    }
    tn_close(p);
    tn_close(p);
    tn_end_function(p);
    return tn_multiply(tn_volume(ir, counted), pieces);
}
