// A unit of work is a row where the step has reduces to share, and otherwise a run of one row's
// columns.
#include "backend/cpu/elementwise.h"

#include "backend/source/rows.h"

// Lanes for one pass of a loop `first` that steps by `width` up to `end`.
static tn_lanes open_run(tn_printer *p, tn_dim axis, const char *begin, const char *end, int width,
                         bool whole) {
    const char *first = tn_new_name(p, "first"), *count = NULL;
    tn_open(p, "for (tn_index %s = %s; %s < %s; %s += %d)", first, begin, first, end, first, width);
    if (!whole) {
        count = tn_new_name(p, "count");
        tn_line(p, "const int %s = %s - %s < %d ? (int)(%s - %s) : %d;", count, end, first, width,
                end, first, width);
    }
    return (tn_lanes){.axis = axis, .first = first, .width = width, .count = count};
}

// Each lane keeps a total of its own, and those are then combined by halves.
static void print_reduce(tn_printer *p, tn_expr *x, int vector_lanes) {
    tn_arena *arena = p->ir->arena;
    tn_op combine = (tn_op)x->detail;
    tn_dim axis = x->args[0], extent = axis->args[0];
    int width = 2 * vector_lanes;
    while (width > 1 && width / 2 >= extent->high) width /= 2;
    tn_hoist(p, x->args[1], TN_AXIS_BIT(axis->detail));
    const char *end = tn_emit(p, extent), *totals = tn_new_name(p, "totals");
    const char *total = tn_format(arena, "%s[lane]", totals);
    tn_line(p, "%s %s[%d];", tn_c_type(x->type), totals, width);
    tn_line(p, "for (int lane = 0; lane < %d; lane++) %s = %s;", width, total,
            tn_emit(p, tn_identity(p->ir, combine, x->type)));
    tn_open_lanes(p, open_run(p, axis, "0", end, width, tn_is_multiple(extent, width)), &x->args[1],
                  1);
    tn_line(p, "%s = %s;", total,
            tn_combine_text(p, combine, x->type, total, tn_emit(p, x->args[1])));
    tn_close(p);
    tn_close(p);
    for (int half = width / 2; half; half /= 2)
        tn_line(p, "for (int lane = 0; lane < %d; lane++) %s = %s;", half, total,
                tn_combine_text(p, combine, x->type, total,
                                tn_format(arena, "%s[lane + %d]", totals, half)));
    const char *result = tn_new_name(p, "total");
    tn_line(p, "const %s %s = %s[0];", tn_c_type(x->type), result, totals);
    tn_bind(p, x, result);
}

tn_dim tn_print_cpu_map(tn_printer *p, const char *name, const tn_step *step, int lanes) {
    enum { LONG_RUN = 2048 };
    tn_ir *ir = p->ir;
    const tn_value *output = step->outputs.items[0];
    tn_rows rows = tn_find_rows(step, 0);
    tn_dim column = tn_axis(rows.outer.rank, rows.columns);
    // What is held for each lane should stay in registers.
    bool holds_lanes = !rows.reduces.count && rows.body->holds & TN_HAS_REDUCE;
    int width = holds_lanes ? 4 * lanes : 256;
    while (width > lanes && !tn_is_multiple(rows.columns, width) &&
           tn_is_multiple(rows.columns, lanes) && (holds_lanes || rows.columns->high < width))
        width /= 2;
    tn_dim runs =
        rows.reduces.count ? tn_size(ir, 1) : tn_ceil_quotient(rows.columns, tn_size(ir, LONG_RUN));

    tn_begin_function(p, "void %s(const tn_arguments *args, int64_t first, int64_t end)", name);
    const char *columns = tn_emit(p, rows.columns), *run_count = tn_emit(p, runs);
    tn_open(p, "for (tn_index unit = first; unit < end; unit++)");
    tn_line(p, "const tn_index row = unit / %s, begin = unit %% %s * %d;", run_count, run_count,
            LONG_RUN);
    tn_line(p, "const tn_index stop = %s;",
            tn_is(runs, 1) ? columns
                           : tn_format(ir->arena, "begin + %d < %s ? begin + %d : %s", LONG_RUN,
                                       columns, LONG_RUN, columns));
    tn_bind_row(p, rows.outer, "row");
    for (int i = 0; i < rows.reduces.count; i++) print_reduce(p, rows.reduces.items[i], lanes);
    tn_hoist(p, rows.body, TN_AXIS_BIT(rows.outer.rank));

    tn_lanes run = open_run(p, column, "begin", "stop", width, tn_is_multiple(rows.columns, width));
    tn_open_lanes(p, run, &rows.body, 1);
    tn_line(p, "%s[row * %s + %s + lane] = %s;", tn_buffer_name(p, output), columns, run.first,
            tn_to_storage(p, output, tn_emit(p, rows.body)));
    for (int scope = 0; scope < 3; scope++) tn_close(p);
    tn_end_function(p);
    return tn_multiply(tn_volume(ir, rows.outer), runs);
}
