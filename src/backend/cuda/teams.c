// A team of threads for each row of a map.
#include "backend/cuda/teams.h"

#include "ir/tensor.h"

enum { WARP = 32, BLOCK = 256, MOST_HELD = 128 }; // the last in registers, for one thread
enum { LONGEST_SHARE = 64 }; // of a thread's elements in a row, for a sweep that is unrolled

// One sweep along a row: some reduces, the final store, or a fetch for those.
typedef struct sweep {
    tn_dim axis, extent;
    tn_exprs reduces, bodies; // one body for each, or the store's
    int width;
    int rounds;    // how many vectors each thread takes; 0 if that is unknown or too many to unroll
    tn_exprs made; // what it computes for every lane
    tn_holdings keep; // what later sweeps want of that
    tn_holdings held; // what it gets from earlier ones
} sweep;

typedef struct team {
    tn_printer *p;
    int size;     // in threads
    tn_dim apart; // the elements of an upright row, in the output; else NULL
    int turns;    // how many rows it takes, one after another
    bool has_few_rows, holds_weights;
    TN_VECTOR(sweep) sweeps; // the reduces, and the store
    sweep weights;           // fetched before the kernel's wait
    sweep inputs;            // of all its turns, fetched together
    int registers;           // held so far
} team;

static sweep *last_sweep(const team *t) {
    return &t->sweeps.items[t->sweeps.count - 1];
}

// Of the least block that holds it.
static int threads_of(const team *t) {
    return t->apart ? WARP * t->size : t->size;
}

// A vector must not straddle the runs that a load makes along the sweep's axis.
static bool fit_to_runs(void *state, tn_expr *x) {
    sweep *s = state;
    if (x->op != TN_LOAD_AT) return x->holds & TN_HAS_LOAD;
    tn_dim offset = x->args[0];
    for (int i = 0; offset->op == TN_SUM && i < offset->count; i++) {
        tn_dim term = offset->args[i];
        if (offset->factors[i] != 1 || term->op != TN_REMAINDER || term->args[0] != s->axis)
            continue;
        while (s->width > 2 && !tn_is_multiple(term->args[1], s->width)) s->width /= 2;
    }
    return false;
}

static sweep new_sweep(const team *t, const tn_step *step, tn_dim axis, tn_dim extent,
                       tn_expr *body) {
    sweep s = {.axis = axis, .extent = extent, .width = tn_vector_width(step, extent)};
    TN_PUSH(body->ir->arena, s.bodies, body);
    tn_visit(body, fit_to_runs, &s);
    if (t->apart) s.width = 1;
    return s;
}

static bool find_own_reduce(void *state, tn_expr *x) {
    const sweep **s = state;
    for (int i = 0; *s && i < (*s)->reduces.count; i++)
        if ((*s)->reduces.items[i] == x) *s = NULL;
    return *s && x->holds & TN_HAS_REDUCE;
}

// A reduce shares the sweep before it, unless it needs one of that sweep's totals.
static void add_reduce(team *t, const tn_step *step, tn_expr *x) {
    tn_arena *arena = x->ir->arena;
    sweep own = new_sweep(t, step, x->args[0], x->args[0]->args[0], x->args[1]);
    const sweep *shared = t->sweeps.count ? last_sweep(t) : NULL;
    tn_visit(x->args[1], find_own_reduce, &shared);
    if (shared && shared->axis == own.axis && shared->width == own.width)
        TN_PUSH(arena, last_sweep(t)->bodies, x->args[1]);
    else
        TN_PUSH(arena, t->sweeps, own);
    TN_PUSH(arena, last_sweep(t)->reduces, x);
}

static void choose_team_size(team *t, const tn_gpu *gpu, const tn_step *step, int64_t rows) {
    enum { SHORT_ROW = 64 }; // in bytes
    int64_t vectors = 1, elements = 1;
    bool may_grow = false;
    for (int i = 0; i < t->sweeps.count; i++) {
        const sweep *s = &t->sweeps.items[i];
        may_grow |= !tn_known(s->extent, NULL);
        if (tn_hint(s->extent) <= elements) continue;
        elements = tn_hint(s->extent);
        vectors = elements / s->width;
    }
    for (t->size = 1; t->size < WARP && t->size < vectors;) t->size *= 2;
    // With many short rows, starting the blocks would take longer than their work. But a small team
    // stores a longer row of narrow vectors in many scraps.
    int64_t stored = tn_hint(last_sweep(t)->extent);
    bool scatters = vectors * 8 > elements &&
                    stored > SHORT_ROW * 8 / tn_type_bits(step->outputs.items[0]->storage);
    while (!may_grow && t->size > (scatters ? 8 : 4) && 2 * elements <= 24 * t->size &&
           rows >= (int64_t)gpu->multiprocessors * BLOCK / t->size)
        t->size /= 2;
    // A larger team costs a barrier for each reduce, and is worth it once a thread has much to do.
    int64_t share = rows < 4 * (int64_t)gpu->multiprocessors ? 24 : 32;
    // A row that is too long to hold is read again, and with fewer at a time the caches have it.
    bool rereads = t->sweeps.count > 2 && elements > 3 * (int64_t)LONGEST_SHARE * BLOCK / 2;
    while (t->size < 1024 && elements > share * t->size &&
           (t->size < BLOCK || rereads || rows < 2 * (int64_t)gpu->multiprocessors))
        t->size *= 2;
}

// Its threads are in different warps, so one alone needs no barrier.
static void choose_upright_size(team *t, const tn_gpu *gpu, int64_t rows, int64_t length) {
    int64_t share = length <= 32 ? 32 : 16;
    while (share > 4 && rows * tn_divide_up(length, share) < (int64_t)gpu->multiprocessors * 512)
        share /= 2;
    for (t->size = 1; t->size < WARP && length > share * t->size;) t->size *= 2;
}

static void count_rounds(const team *t, sweep *s) {
    int64_t stride = (int64_t)t->size * s->width;
    if (s->extent->high <= LONGEST_SHARE * (int64_t)t->size)
        s->rounds = (int)((s->extent->high + stride - 1) / stride);
}

// A load whose address is known when the kernel starts.
static bool is_plain_load(tn_expr *x) {
    return x->op == TN_LOAD_AT && !(x->args[0]->holds & (TN_HAS_LOAD | TN_HAS_CHECK));
}

// One that is the same in every row, as a norm's scale is.
static bool is_column_weight(tn_expr *x, tn_dim column) {
    return is_plain_load(x) && x->value->fixed && x->axes == column->axes;
}

// Weights have left L2 by the time that a run comes round to them again, so loading them after the
// reduces would leave a team waiting on memory. Held from the start, they can also serve two rows.
static void plan_fetches(team *t, const tn_gpu *gpu, int64_t rows) {
    enum { MOST_SHARE = 32, MOST_INPUTS = 3 };
    const sweep *store = last_sweep(t);
    tn_exprs loads = tn_loads(store->bodies.items[0]);
    int weights = 0, inputs = 0;
    bool is_wide = false; // some element takes two registers
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (!(load->axes & store->axis->axes)) continue;
        is_wide |= tn_type_bits(load->type) > 32;
        weights += is_column_weight(load, store->axis);
        inputs += !is_column_weight(load, store->axis);
    }
    t->has_few_rows = rows <= (int64_t)gpu->multiprocessors * 128 / t->size;
    t->holds_weights = weights && !is_wide && !t->apart && t->size <= BLOCK &&
                       store->extent->high <= (int64_t)MOST_SHARE * t->size;
    bool has_many_rows =
        rows / gpu->multiprocessors >= 8 && rows / gpu->multiprocessors >= 896 / t->size;
    t->turns = t->holds_weights && has_many_rows && inputs <= MOST_INPUTS ? 2 : 1;
    // So that neighbours load neighbouring float32 weights.
    bool narrows = t->holds_weights && !t->has_few_rows && t->size >= WARP / 2;
    for (sweep *s = t->sweeps.items; s < t->sweeps.items + t->sweeps.count; s++) {
        if (narrows && s->width > 4) s->width = 4;
        count_rounds(t, s);
    }
    t->weights = t->inputs = *store;
}

static bool keep_for(team *t, sweep *earlier, sweep *later, tn_expr *x) {
    // Sweeps of different widths deal a row's elements to different threads.
    if (earlier->width != later->width) return false;
    tn_arena *arena = x->ir->arena;
    int place = 0;
    while (place < earlier->keep.count && earlier->keep.items[place].expr != x) place++;
    if (place == earlier->keep.count) {
        // Inputs are dead before most of the rest is alive.
        bool by_turn = earlier == &t->inputs;
        int registers = by_turn ? 0 : earlier->rounds * earlier->width;
        if (t->registers + registers > (threads_of(t) > BLOCK ? MOST_HELD / 4 : MOST_HELD))
            return false;
        t->registers += registers;
        const char *name = tn_new_name(t->p, "held");
        tn_line(t->p, "%s %s%s[%d][%d];", tn_c_type(x->type), name,
                by_turn ? tn_format(arena, "[%d]", t->turns) : "", earlier->rounds, earlier->width);
        const char *text = tn_format(arena, "%s%s[round][lane]", name, by_turn ? "[turn]" : "");
        TN_PUSH(arena, earlier->keep, (tn_held){x, text});
    }
    TN_PUSH(arena, later->held, earlier->keep.items[place]);
    return true;
}

typedef struct sharing {
    team *t;
    sweep *later;
} sharing;

static bool has_made(const sweep *s, tn_expr *x) {
    for (int i = 0; i < s->made.count; i++)
        if (s->made.items[i] == x) return true;
    return false;
}

static bool share_node(void *state, tn_expr *x) {
    const sharing *s = state;
    team *t = s->t;
    sweep *later = s->later;
    if (!(x->axes & later->axis->axes) || !(x->holds & TN_HAS_LOAD) || x->type == TN_INDEX)
        return false;
    for (sweep *earlier = t->sweeps.items; earlier < later; earlier++)
        if (earlier->axis == later->axis && has_made(earlier, x) && keep_for(t, earlier, later, x))
            return false;
    bool can_fetch = is_plain_load(x) && later->axis == t->weights.axis;
    bool is_weight = t->has_few_rows ? can_fetch && x->value->fixed
                                     : t->holds_weights && is_column_weight(x, later->axis);
    if (can_fetch && is_weight && keep_for(t, &t->weights, later, x)) return false;
    TN_PUSH(x->ir->arena, later->made, x);
    if (can_fetch && t->turns > 1 && keep_for(t, &t->inputs, later, x)) return false;
    return x->op != TN_REDUCE && x->op != TN_CHOOSE;
}

static void share(team *t, sweep *s, tn_expr *x) {
    if (s->rounds && s->axis->op == TN_AXIS) tn_visit(x, share_node, &(sharing){t, s});
}

// Opens the loop over this thread's vectors, with `first` as each one's position.
static tn_lanes open_sweep(const team *t, const sweep *s) {
    tn_printer *p = t->p;
    const char *extent = tn_emit(p, s->extent);
    int stride = t->size * s->width;
    if (s->rounds) {
        tn_open(p, "_Pragma(\"unroll\") for (int round = 0; round < %d; round++)", s->rounds);
        tn_line(p, "const tn_index first = round * %d + member * %d;", stride, s->width);
        if (!tn_is(s->extent, (double)s->rounds * stride))
            tn_line(p, "if (first >= %s) continue;", extent);
    } else {
        // Single elements must be under way in greater numbers.
        bool is_thin = s->width == 1 && tn_is_symbolic(s->extent) &&
                       tn_hint(s->extent) >= 16 * (int64_t)stride;
        for (int i = 0; i < s->bodies.count; i++)
            is_thin &= !(s->bodies.items[i]->holds & TN_HAS_CHECK);
        tn_open(
            p, "_Pragma(\"unroll %d\") for (tn_index first = member * %d; first < %s; first += %d)",
            is_thin ? 12 : 4, s->width, extent, stride);
    }
    return (tn_lanes){.axis = s->axis, .first = "first", .width = s->width, .held = s->held};
}

static void print_keeps(tn_printer *p, const sweep *s) {
    for (int i = 0; i < s->keep.count; i++)
        tn_line(p, "%s = %s;", s->keep.items[i].text, tn_emit(p, s->keep.items[i].expr));
}

static void print_fetch(const team *t, const sweep *s) {
    if (!s->keep.count) return;
    tn_expr **loads = TN_NEW(t->p->ir->arena, tn_expr *, s->keep.count);
    for (int i = 0; i < s->keep.count; i++) loads[i] = s->keep.items[i].expr;
    tn_open_lanes(t->p, open_sweep(t, s), loads, s->keep.count);
    print_keeps(t->p, s);
    tn_close(t->p);
    tn_close(t->p);
}

// Reduces take the two halves of shared memory in turn.
static void print_upright_exchange(const team *t, tn_expr *x, const char *total, int number) {
    tn_printer *p = t->p;
    const char *type = tn_c_type(x->type), *partial = tn_new_name(p, "partial");
    tn_line(p, "%s *const %s = (%s *)(tn_shared() + %d * blockDim.x) + threadIdx.x - member * %d;",
            type, partial, type, number % 2 * 8, WARP);
    tn_line(p, "%s[member * %d] = %s;", partial, WARP, total);
    tn_line(p, "tn_barrier();");
    tn_line(p, "%s = %s[0];", total, partial);
    tn_open(p, "_Pragma(\"unroll\") for (int other = 1; other < %d; other++)", t->size);
    tn_line(p, "const %s next = %s[other * %d];", type, partial, WARP);
    tn_line(p, "%s = %s;", total, tn_combine_text(p, (tn_op)x->detail, x->type, total, "next"));
    tn_close(p);
}

// Each reduce has its own part of shared memory in each turn.
static void print_level_exchange(const team *t, tn_expr *x, const char *total, int number) {
    tn_printer *p = t->p;
    tn_print_exchange(p, x, total, t->size < WARP ? t->size : WARP, 1);
    if (t->size <= WARP) return;
    const char *partial = tn_format(p->ir->arena, "((%s *)(tn_shared() + (%d + turn) * %d))",
                                    tn_c_type(x->type), number * t->turns, WARP * 8);
    tn_line(p, "if (member %% %d == 0) %s[member / %d] = %s;", WARP, partial, WARP, total);
    tn_line(p, "tn_barrier();");
    tn_line(p, "%s = %s[member %% %d];", total, partial, t->size / WARP);
    tn_print_exchange(p, x, total, t->size / WARP, 1);
}

// Leaves the row's totals in every thread of the team. `number` counts the reduces so far.
static void print_reduces(const team *t, const sweep *s, int *number) {
    tn_printer *p = t->p;
    tn_expr *const *reduces = s->reduces.items;
    const char **totals = TN_NEW(p->ir->arena, const char *, s->reduces.count);
    for (int i = 0; i < s->reduces.count; i++) {
        totals[i] = tn_new_name(p, "total");
        tn_line(p, "%s %s = %s;", tn_c_type(reduces[i]->type), totals[i],
                tn_emit(p, tn_identity(p->ir, (tn_op)reduces[i]->detail, reduces[i]->type)));
        tn_hoist(p, s->bodies.items[i], TN_AXIS_BIT(s->axis->detail));
    }
    tn_open_lanes(p, open_sweep(t, s), s->bodies.items, s->bodies.count);
    for (int i = 0; i < s->reduces.count; i++)
        tn_line(p, "%s = %s;", totals[i],
                tn_combine_text(p, (tn_op)reduces[i]->detail, reduces[i]->type, totals[i],
                                tn_emit(p, s->bodies.items[i])));
    print_keeps(p, s);
    tn_close(p);
    tn_close(p);
    for (int i = 0; i < s->reduces.count; i++, ++*number) {
        if (t->size > 1)
            (t->apart ? print_upright_exchange : print_level_exchange)(t, reduces[i], totals[i],
                                                                       *number);
        tn_bind(p, reduces[i], totals[i]);
    }
}

// Threads past the last row repeat it, to take part in the shuffles, and store nothing.
static void open_turns(const team *t, const tn_rows *rows) {
    tn_printer *p = t->p;
    const char *count = tn_emit(p, tn_volume(p->ir, rows->outer));
    tn_open(p, "_Pragma(\"unroll\") for (int turn = 0; turn < %d; turn++)", t->turns);
    tn_line(p, "const tn_index wanted = top + turn, row = wanted < %s ? wanted : %s - 1;", count,
            count);
    tn_bind_row(p, rows->outer, "row");
}

static void print_turn(const team *t, const tn_step *step, const tn_rows *rows, bool has_spares) {
    tn_printer *p = t->p;
    int reduces = 0;
    for (const sweep *s = t->sweeps.items; s < last_sweep(t); s++) print_reduces(t, s, &reduces);
    if (has_spares) tn_line(p, "if (wanted != row) continue;");
    tn_hoist(p, rows->body, TN_AXIS_BIT(rows->outer.rank));
    const char *offset = tn_format(p->ir->arena, "row * %s + first", tn_emit(p, rows->columns));
    if (t->apart) {
        const char *apart = tn_emit(p, t->apart);
        tn_line(p, "const tn_index start = row + row / %s * (%s - 1) * %s;", apart,
                tn_emit(p, rows->columns), apart);
        offset = tn_format(p->ir->arena, "start + first * %s", apart);
    }
    tn_print_store(p, step, rows, open_sweep(t, last_sweep(t)), offset);
    tn_close(p);
}

static void add_sweeps(team *t, const tn_step *step, const tn_rows *rows) {
    for (int i = 0; i < rows->reduces.count; i++) add_reduce(t, step, rows->reduces.items[i]);
    tn_dim column = tn_axis(rows->outer.rank, rows->columns);
    TN_PUSH(t->p->ir->arena, t->sweeps, new_sweep(t, step, column, rows->columns, rows->body));
}

static void print_teams(const tn_map_site *site, tn_kernel *kernel, team *t, const tn_step *step,
                        const tn_rows *rows) {
    tn_printer *p = t->p;
    tn_dim count = tn_volume(p->ir, rows->outer);
    int block_rows = kernel->threads / t->size * t->turns;
    kernel->grid[0] = tn_ceil_quotient(count, tn_size(p->ir, block_rows));
    const sweep *first = t->sweeps.items;
    if (tn_is_symbolic(first->extent))
        kernel->block_cycles =
            tn_map_cycles(tn_times(first->extent, block_rows), first->bodies.items[0]);
    tn_begin_map_kernel(site, kernel, 1);
    if (t->apart) {
        tn_line(p, "const int member = threadIdx.x / %d %% %d;", WARP, t->size);
        tn_line(p,
                "const tn_index top = block * %d + (tn_index)(threadIdx.x / %d * %d + threadIdx.x "
                "%% %d);",
                block_rows, threads_of(t), WARP, WARP);
    } else {
        tn_line(p, "const int member = threadIdx.x %% %d;", t->size);
        tn_line(p, "const tn_index top = block * %d + (tn_index)(threadIdx.x / %d) * %d;",
                block_rows, t->size, t->turns);
    }
    for (sweep *s = t->sweeps.items; s < t->sweeps.items + t->sweeps.count; s++)
        for (int i = 0; i < s->bodies.count; i++) share(t, s, s->bodies.items[i]);
    if (rows->byproduct) share(t, last_sweep(t), rows->byproduct);

    // With several turns, the weights are the same in each.
    open_turns(t, rows);
    tn_open(p, "if (turn == 0)");
    print_fetch(t, &t->weights);
    tn_line(p, "tn_wait_for_previous();");
    tn_close(p);
    if (t->inputs.keep.count) {
        print_fetch(t, &t->inputs);
        tn_close(p);
        open_turns(t, rows);
    }
    print_turn(t, step, rows, !tn_is_multiple(count, block_rows));
    tn_close(p);
    tn_end_function(p);
}

// A GPU starts only so many blocks in a microsecond, so where they are many, each must have a few
// kilobytes to read.
static int threads_for_short_rows(const team *t, const tn_gpu *gpu, int64_t rows, int threads) {
    enum { LEAST_ELEMENTS = 2048, MOST_THREADS = 512, MANY_BLOCKS = 32 };
    tn_dim extent = t->sweeps.items[0].extent;
    while (threads < MOST_THREADS &&
           extent->high < LEAST_ELEMENTS / (threads / t->size * t->turns) &&
           rows / (threads / t->size * t->turns) >= (int64_t)MANY_BLOCKS * gpu->multiprocessors)
        threads *= 2;
    return threads;
}

tn_kernel tn_row_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows) {
    tn_kernel kernel = tn_new_map_kernel(site, step, "rows", 128);
    int64_t count = tn_hint(tn_volume(rows->body->ir, rows->outer));
    team t = {.p = kernel.printer};
    add_sweeps(&t, step, rows);
    choose_team_size(&t, site->gpu, step, count);
    plan_fetches(&t, site->gpu, count);
    kernel.can_share = t.size <= WARP;
    if (t.size > WARP || (t.size == WARP && t.has_few_rows && !site->bundle))
        kernel.threads = t.size;
    else if (!site->bundle)
        kernel.threads = threads_for_short_rows(&t, site->gpu, count, kernel.threads);
    kernel.shared_bytes = t.size > WARP ? rows->reduces.count * t.turns * WARP * 8 : 0;
    print_teams(site, &kernel, &t, step, rows);
    return kernel;
}

tn_kernel tn_upright_kernel(const tn_map_site *site, const tn_step *step) {
    tn_ir *ir = step->body->ir;
    int axis = step->domain.rank - 1 - step->upright;
    tn_step turned = *step;
    tn_dims index;
    turned.domain = tn_with_axis_last(step->domain, axis, &index);
    turned.body = tn_substitute(step->body, index);
    if (step->byproduct) turned.byproduct = tn_substitute(step->byproduct, index);
    tn_rows rows = tn_shared_rows(&turned, turned.domain.rank - 1);

    tn_kernel kernel = tn_new_map_kernel(site, step, "upright", 128);
    int64_t count = tn_hint(tn_volume(ir, rows.outer));
    team t = {kernel.printer, .apart = tn_span(ir, step->domain, axis + 1, step->domain.rank)};
    add_sweeps(&t, step, &rows);
    choose_upright_size(&t, site->gpu, count, tn_hint(rows.columns));
    plan_fetches(&t, site->gpu, count);
    kernel.can_share = t.size == 1;
    if (threads_of(&t) > kernel.threads) kernel.threads = threads_of(&t);
    kernel.shared_bytes = t.size > 1 ? 2 * kernel.threads * 8 : 0;
    print_teams(site, &kernel, &t, step, &rows);
    return kernel;
}
