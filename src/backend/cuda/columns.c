// A team of threads for each vector of a map's columns.
#include "backend/cuda/teams.h"
#include "ir/tensor.h"

enum { WARP = 32 };

// A block's threads stand in a grid: neighbours take neighbouring vectors, and a team is a column.
typedef struct grid {
    int across, down;
} grid;

static grid choose_grid(const tn_gpu *gpu, int64_t items, tn_exprs reduces) {
    enum { LEAST_SHARE = 4, SECTOR = 2, LINE = 8 }; // the last two in vectors
    int64_t longest = 1;
    for (int i = 0; i < reduces.count; i++) {
        int64_t extent = tn_hint(reduces.items[i]->args[0]->args[0]);
        if (extent > longest) longest = extent;
    }
    grid g = {SECTOR, 4};
    while (g.across * g.down < 1024 && 2 * (int64_t)g.down * LEAST_SHARE <= longest &&
           items * g.down < (int64_t)gpu->multiprocessors * 512)
        g.down *= 2;
    while (g.across * g.down < 128 || (g.across < LINE && g.across * g.down < 1024 &&
                                       items >= 2 * (int64_t)g.across * gpu->multiprocessors))
        g.across *= 2;
    return g;
}

static void open_each_lane(tn_printer *p, int width) {
    tn_open(p, "_Pragma(\"unroll\") for (int lane = 0; lane < %d; lane++)", width);
}

// One loop for `count` reduces along one axis. Each thread's total for a lane is left in `totals`.
static void print_column_sweep(tn_printer *p, grid g, tn_lanes lanes, tn_held *totals, int count) {
    tn_arena *arena = p->ir->arena;
    tn_expr **terms = TN_NEW(arena, tn_expr *, count);
    for (int i = 0; i < count; i++) {
        tn_expr *x = totals[i].expr;
        const char *name = tn_new_name(p, "totals");
        const char *identity = tn_emit(p, tn_identity(p->ir, (tn_op)x->detail, x->type));
        terms[i] = x->args[1];
        totals[i].text = tn_format(arena, "%s[lane]", name);
        tn_line(p, "%s %s[%d];", tn_c_type(x->type), name, lanes.width);
        open_each_lane(p, lanes.width);
        tn_line(p, "%s = %s;", totals[i].text, identity);
        tn_close(p);
    }
    tn_dim axis = totals[0].expr->args[0];
    const char *k = tn_new_name(p, "k"), *extent = tn_emit(p, axis->args[0]);
    tn_open(p, "_Pragma(\"unroll 4\") for (tn_index %s = member; %s < %s; %s += %d)", k, k, extent,
            k, g.down);
    tn_bind(p, axis, k);
    tn_open_lanes(p, lanes, terms, count);
    for (int i = 0; i < count; i++) {
        const tn_expr *x = totals[i].expr;
        tn_line(
            p, "%s = %s;", totals[i].text,
            tn_combine_text(p, (tn_op)x->detail, x->type, totals[i].text, tn_emit(p, terms[i])));
    }
    tn_close(p);
    tn_close(p);
}

// Leaves the team's total in each of its threads.
static void print_column_exchange(tn_printer *p, grid g, tn_lanes lanes, tn_held held) {
    tn_arena *arena = p->ir->arena;
    tn_expr *x = held.expr;
    tn_op combine = (tn_op)x->detail;
    const char *type = tn_c_type(x->type), *total = held.text;
    const char *identity = tn_emit(p, tn_identity(p->ir, combine, x->type));
    // Each warp leaves a total for each of its vectors, and then each warp combines them all.
    int count = g.across * g.down / WARP * g.across;
    const char *partial = tn_format(arena, "((%s *)tn_shared() + lane * %d)", type, count);
    open_each_lane(p, lanes.width);
    tn_print_exchange(p, x, total, WARP, g.across);
    tn_line(p, "if (threadIdx.x %% %d < %d) %s[threadIdx.x / %d * %d + threadIdx.x %% %d] = %s;",
            WARP, g.across, partial, WARP, g.across, WARP, total);
    tn_close(p);
    tn_line(p, "tn_barrier();");
    open_each_lane(p, lanes.width);
    tn_line(p, "%s = %s;", total, identity);
    tn_open(p, "for (int at = threadIdx.x %% %d; at < %d; at += %d)", WARP, count, WARP);
    tn_line(p, "%s = %s;", total,
            tn_combine_text(p, combine, x->type, total, tn_format(arena, "%s[at]", partial)));
    tn_close(p);
    tn_print_exchange(p, x, total, WARP, g.across);
    tn_close(p);
}

// Whether a reduce can be taken in the same loop as the one before it.
static bool shares_sweep(const tn_expr *before, const tn_expr *x) {
    return x->args[0] == before->args[0] && !(x->args[1]->holds & TN_HAS_REDUCE);
}

tn_kernel tn_column_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                           tn_exprs reduces) {
    tn_ir *ir = rows->body->ir;
    int width = tn_vector_width(step, rows->columns);
    tn_dim items = tn_quotient(tn_volume(ir, step->domain), tn_size(ir, width));
    grid g = choose_grid(site->gpu, tn_hint(items), reduces);
    tn_kernel kernel = tn_new_map_kernel(site, step, "columns", g.across * g.down);
    tn_printer *p = kernel.printer;
    kernel.shared_bytes = kernel.threads / WARP * g.across * width * 8;
    kernel.grid[0] = tn_ceil_quotient(items, tn_size(ir, g.across));
    tn_expr *first = reduces.items[0];
    kernel.block_cycles =
        tn_map_cycles(tn_times(first->args[0]->args[0], (int64_t)g.across * width), first->args[1]);
    tn_begin_map_kernel(site, &kernel, 1);
    // Threads past the last vector repeat it, to take part in the shuffles, and store nothing.
    const char *count = tn_emit(p, items);
    tn_line(p, "const int member = threadIdx.x / %d;", g.across);
    tn_line(p, "const tn_index wanted = block * %d + (tn_index)(threadIdx.x %% %d);", g.across,
            g.across);
    tn_line(p, "const tn_index item = wanted < %s ? wanted : %s - 1;", count, count);
    tn_line(p, "tn_wait_for_previous();");
    tn_lanes lanes = tn_bind_item(p, rows, "item", items, width);
    tn_held *totals = TN_NEW(ir->arena, tn_held, reduces.count);
    for (int i = 0; i < reduces.count; i++) totals[i].expr = reduces.items[i];
    for (int i = 0, end = 0; i < reduces.count; i++) {
        if (i == end) {
            while (++end < reduces.count && shares_sweep(reduces.items[i], reduces.items[end])) {
            }
            print_column_sweep(p, g, lanes, totals + i, end - i);
        }
        if (i) tn_line(p, "tn_barrier();");
        print_column_exchange(p, g, lanes, totals[i]);
        TN_PUSH(ir->arena, lanes.held, totals[i]);
    }
    tn_line(p, "if (wanted != item || member) return;");
    tn_print_store(p, step->outputs.items[0], lanes, rows->body,
                   tn_format(ir->arena, "item * %d", width));
    tn_end_function(p);
    return kernel;
}
