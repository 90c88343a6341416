// A team of threads for each vector of a map's columns.
#include "backend/cuda/teams.h"
#include "ir/tensor.h"

enum { WARP = 32, MOST_THREADS = 512 };

// A block's threads stand in a grid: neighbours take neighbouring vectors, and a team is a column.
typedef struct grid {
    int across, down;
} grid;

// A reduce, and the array that holds a thread's total for each lane.
typedef struct sum {
    tn_held held;
    const char *totals;
} sum;

static grid choose_grid(const tn_gpu *gpu, int64_t items, tn_exprs reduces) {
    enum { LEAST_SHARE = 4, SECTOR = 2, LINE = 8 }; // the last two in vectors
    int64_t longest = 1;
    for (int i = 0; i < reduces.count; i++) {
        int64_t extent = tn_hint(reduces.items[i]->args[0]->args[0]);
        if (extent > longest) longest = extent;
    }
    grid g = {SECTOR, 4};
    while (g.across * g.down < MOST_THREADS && 2 * (int64_t)g.down * LEAST_SHARE <= longest &&
           items * g.down < (int64_t)gpu->multiprocessors * 512)
        g.down *= 2;
    while (g.across * g.down < 128 || (g.across < LINE && g.across * g.down < MOST_THREADS &&
                                       items >= 2 * (int64_t)g.across * gpu->multiprocessors))
        g.across *= 2;
    return g;
}

static void open_each_lane(tn_printer *p, int width) {
    tn_open(p, "_Pragma(\"unroll\") for (int lane = 0; lane < %d; lane++)", width);
}

// A short sweep spends its time waiting, so a thread fetches a batch of terms at once. This is how
// many; or 0 for a long sweep or one of several reduces, where batches cost too many registers.
static int batch_size(grid g, tn_dim extent, tn_expr **terms, int count) {
    enum { LIGHT = 32, MOST_BATCHES = 2 };
    int64_t most = tn_cost(terms[0]) <= LIGHT ? 8 : 4;
    int64_t turns = (tn_hint(extent) + g.down - 1) / g.down, batches = (turns + most - 1) / most;
    if (count > 1 || batches < 1 || batches > MOST_BATCHES) return 0;
    return (int)((turns + batches - 1) / batches);
}

// Past the end, `k` is the last again and `within` is false, so that no load hangs on a branch.
static void open_batches(tn_printer *p, grid g, int batch, const char *k, const char *extent) {
    tn_open(p, "_Pragma(\"unroll 1\") for (tn_index start = 0; start < %s; start += %d)", extent,
            batch * g.down);
    tn_open(p, "_Pragma(\"unroll\") for (int turn = 0; turn < %d; turn++)", batch);
    tn_line(p, "const tn_index ahead = turn * %d + member;", g.down);
    tn_line(p, "const bool within = ahead < %s - start;", extent);
    tn_line(p, "const tn_index %s = within ? start + ahead : %s - 1;", k, extent);
}

static const char *term_if_within(tn_printer *p, const tn_expr *reduce, tn_expr *term) {
    const char *name = tn_new_name(p, "term"), *value = tn_emit(p, term);
    tn_line(p, "const %s %s = within ? %s : %s;", tn_c_type(reduce->type), name, value,
            tn_emit(p, tn_identity(p->ir, (tn_op)reduce->detail, reduce->type)));
    return name;
}

// One loop for `count` reduces along one axis. Each thread's total for a lane is left in `sums`.
static void print_column_sweep(tn_printer *p, grid g, tn_lanes lanes, sum *sums, int count) {
    tn_arena *arena = p->ir->arena;
    tn_expr **terms = TN_NEW(arena, tn_expr *, count);
    for (int i = 0; i < count; i++) {
        tn_expr *x = sums[i].held.expr;
        const char *name = sums[i].totals = tn_new_name(p, "totals");
        const char *identity = tn_emit(p, tn_identity(p->ir, (tn_op)x->detail, x->type));
        terms[i] = x->args[1];
        sums[i].held.text = tn_format(arena, "%s[lane]", name);
        tn_line(p, "%s %s[%d];", tn_c_type(x->type), name, lanes.width);
        open_each_lane(p, lanes.width);
        tn_line(p, "%s = %s;", sums[i].held.text, identity);
        tn_close(p);
    }
    tn_dim axis = sums[0].held.expr->args[0];
    const char *k = tn_new_name(p, "k"), *extent = tn_emit(p, axis->args[0]);
    int batch = batch_size(g, axis->args[0], terms, count);
    if (batch)
        open_batches(p, g, batch, k, extent);
    else
        tn_open(p, "_Pragma(\"unroll 4\") for (tn_index %s = member; %s < %s; %s += %d)", k, k,
                extent, k, g.down);
    tn_bind(p, axis, k);
    tn_open_lanes(p, lanes, terms, count);
    for (int i = 0; i < count; i++) {
        const tn_expr *x = sums[i].held.expr;
        const char *total = sums[i].held.text;
        const char *term = batch ? term_if_within(p, x, terms[i]) : tn_emit(p, terms[i]);
        tn_line(p, "%s = %s;", total, tn_combine_text(p, (tn_op)x->detail, x->type, total, term));
    }
    tn_close(p);
    tn_close(p);
    if (batch) tn_close(p);
}

// Shared memory has a row for each lane, with each warp's total for each of its vectors.
static int warp_totals(grid g) {
    return g.across * g.down / WARP * g.across;
}

// The padding keeps a warp's lanes in different banks.
static int lane_pitch(grid g) {
    return warp_totals(g) + g.across;
}

static const char *shared_total(tn_printer *p, grid g, tn_type type, const char *lane,
                                const char *at) {
    return tn_format(p->ir->arena, "((%s *)tn_shared())[(%s) * %d + %s]", tn_c_type(type), lane,
                     lane_pitch(g), at);
}

// Two threads, `distance` apart, each take over half of the lanes that both still hold.
static void print_halving(tn_printer *p, tn_expr *x, const char *totals, int half, int distance) {
    const char *type = tn_c_type(x->type);
    open_each_lane(p, half);
    tn_line(p, "const %s low = %s[lane], high = %s[lane + %d];", type, totals, totals, half);
    tn_line(p, "const %s kept = threadIdx.x & %d ? high : low;", type, distance);
    tn_line(p, "const %s taken = tn_shuffle_xor(threadIdx.x & %d ? low : high, %d);", type,
            distance, distance);
    tn_line(p, "%s[lane] = %s;", totals,
            tn_combine_text(p, (tn_op)x->detail, x->type, "kept", "taken"));
    tn_close(p);
}

static void print_warp_totals(tn_printer *p, grid g, int width, const sum *s) {
    tn_arena *arena = p->ir->arena;
    int run = WARP; // of threads that hold the same lanes
    for (; width > 1 && run > g.across; width /= 2, run /= 2)
        print_halving(p, s->held.expr, s->totals, width / 2, run / 2);
    const char *lane = tn_format(arena, "threadIdx.x %% %d / %d * %d + lane", WARP, run, width);
    const char *at =
        tn_format(arena, "threadIdx.x / %d * %d + threadIdx.x %% %d", WARP, g.across, g.across);
    open_each_lane(p, width);
    tn_print_exchange(p, s->held.expr, s->held.text, run, g.across);
    tn_line(p, "if (threadIdx.x %% %d < %d) %s = %s;", run, g.across,
            shared_total(p, g, s->held.expr->type, lane, at), s->held.text);
    tn_close(p);
}

// Leaves the team's total in its threads of the first warp, or with `for_all` in all of them.
static void print_team_totals(tn_printer *p, grid g, int width, tn_held held, bool for_all) {
    tn_expr *x = held.expr;
    tn_op combine = (tn_op)x->detail;
    const char *identity = tn_emit(p, tn_identity(p->ir, combine, x->type));
    int run = warp_totals(g) < WARP ? warp_totals(g) : WARP;
    if (!for_all) tn_open(p, "if (threadIdx.x < %d)", WARP);
    open_each_lane(p, width);
    tn_line(p, "%s = %s;", held.text, identity);
    tn_open(p, "_Pragma(\"unroll\") for (int first = 0; first < %d; first += %d)", warp_totals(g),
            WARP);
    tn_line(p, "const int at = first + threadIdx.x %% %d;", run);
    tn_line(
        p, "%s = %s;", held.text,
        tn_combine_text(p, combine, x->type, held.text, shared_total(p, g, x->type, "lane", "at")));
    tn_close(p);
    tn_print_exchange(p, x, held.text, run, g.across);
    tn_close(p);
    if (!for_all) tn_close(p);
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
    kernel.shared_bytes = lane_pitch(g) * width * 8;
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
    sum *sums = TN_NEW(ir->arena, sum, reduces.count);
    for (int i = 0; i < reduces.count; i++) sums[i].held.expr = reduces.items[i];
    for (int i = 0, end = 0; i < reduces.count; i++) {
        if (i == end) {
            while (++end < reduces.count && shares_sweep(reduces.items[i], reduces.items[end])) {
            }
            print_column_sweep(p, g, lanes, sums + i, end - i);
        }
        if (i) tn_line(p, "tn_barrier();");
        print_warp_totals(p, g, width, &sums[i]);
        tn_line(p, "tn_barrier();");
        print_team_totals(p, g, width, sums[i].held, end < reduces.count);
        TN_PUSH(ir->arena, lanes.held, sums[i].held);
    }
    tn_line(p, "if (wanted != item || member) return;");
    tn_print_store(p, step, rows, lanes, tn_format(ir->arena, "item * %d", width));
    tn_end_function(p);
    return kernel;
}
