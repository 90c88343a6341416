#include "backend/cuda/crosswise.h"

#include <math.h>

#include "backend/cuda/draft.h"
#include "ir/tensor.h"

enum { WARP = 32, BLOCK = 256, MOST_LANES = 8 };
enum { ROWS_BLOCK = 128, MOST_ROW_BYTES = 352 }; // which stay within 48 KB

// x for lanes that may pass the end of their axis, where they repeat its last place.
static tn_expr *padded(tn_expr *x, tn_dim axis, int width, tn_dim *longer) {
    tn_dim extent = axis->args[0];
    *longer = tn_axis(axis->detail, tn_times(tn_pieces(extent, width), width));
    return *longer == axis ? x : tn_replace_axis(x, axis, tn_min(*longer, tn_plus(extent, -1)));
}

static tn_expr *at_column(const tn_step *step, int64_t column) {
    tn_dim axis = tn_axes(step->domain).at[step->domain.rank - 1];
    return tn_replace_axis(step->body, axis, tn_size(axis->ir, column));
}

// ---- Choosing ----

int tn_most_crosswise_lanes(const tn_gpu *gpu, const tn_step *step) {
    enum { LEAST_THREADS = 1024, MOST_COST = 1 << 14 };
    int64_t lanes = tn_hint(tn_volume(step->body->ir, step->domain)) /
                    ((int64_t)gpu->multiprocessors * LEAST_THREADS);
    if (lanes < 2 || step->outputs.items[0]->fixed || tn_cost(step->body) > MOST_COST) return 0;
    return lanes < MOST_LANES ? (int)lanes : MOST_LANES;
}

static double crosswise_cycles(const tn_step *step, tn_deal deal) {
    enum { MOST_LOADS = 64 }; // more take so many registers that few threads fit
    tn_dim extent = deal.lanes->args[0];
    tn_expr *body = padded(step->body, deal.lanes, deal.width, &deal.lanes);
    double waste = (double)deal.lanes->args[0]->high / (double)extent->high;
    tn_effort effort = tn_effort_of(body, deal);
    return tn_step_cycles(step, effort, deal.width) * waste * fmax(effort.loads / MOST_LOADS, 1);
}

static bool find_choice_of_column(void *state, tn_expr *x) {
    tn_dim *column = state;
    if (*column && x->op == TN_CHOOSE && x->args[0]->axes == (*column)->axes) *column = NULL;
    return *column && x->axes & (*column)->axes;
}

// Infinite unless the rows are short, and made of parts.
static double short_rows_cycles(const tn_gpu *gpu, const tn_step *step) {
    enum { LEAST_ROWS = 256, MOST_COST = 2048, STAGING = 2 };
    int last = step->domain.rank - 1, bytes = tn_type_bits(step->outputs.items[0]->storage) / 8;
    tn_dims at = tn_axes(step->domain);
    int64_t columns;
    if (!last || step->byproduct || !tn_known(step->domain.at[last], &columns) ||
        columns * (bytes < 4 ? 4 : bytes) > MOST_ROW_BYTES ||
        tn_hint(tn_span(step->body->ir, step->domain, 0, last)) <
            (int64_t)gpu->multiprocessors * LEAST_ROWS)
        return INFINITY;
    tn_dim unless_chosen = at.at[last];
    tn_visit(step->body, find_choice_of_column, &unless_chosen);
    if (unless_chosen) return INFINITY;
    tn_effort all = {.cache = STAGING, .arithmetic = STAGING};
    for (int column = 0; column < columns; column++) {
        tn_effort own =
            tn_effort_of(at_column(step, column), (tn_deal){at.at[last - 1], at.at[last - 1], 1});
        all.cache += own.cache / (double)columns;
        all.arithmetic += own.arithmetic / (double)columns;
    }
    if (all.arithmetic * (double)columns > MOST_COST) return INFINITY;
    return tn_step_cycles(step, all, (int)columns);
}

typedef struct entry {
    tn_deal deal;
    double cycles;
} entry;

typedef struct contest {
    tn_arena *arena;
    TN_VECTOR(entry) entries; // the cheapest first
} contest;

static void enter(contest *c, tn_deal deal, double cycles) {
    if (!isfinite(cycles)) return;
    int place = c->entries.count;
    TN_PUSH(c->arena, c->entries, (entry){0});
    for (; place && cycles < c->entries.items[place - 1].cycles; place--)
        c->entries.items[place] = c->entries.items[place - 1];
    c->entries.items[place] = (entry){deal, cycles};
}

// An axis of open size may turn out to be 1 long, and leave most lanes idle.
static void enter_crosswise(contest *c, const tn_step *step, int most_lanes) {
    enum { LEAST_COLUMNS = 16 };
    tn_dims at = tn_axes(step->domain);
    tn_dim column = at.at[at.rank - 1];
    if (tn_hint(column->args[0]) < LEAST_COLUMNS) return;
    for (int k = at.rank - 2; k >= 0; k--) {
        if (!tn_known(step->domain.at[k], NULL)) continue;
        for (int width = 2; width <= most_lanes && width <= step->domain.at[k]->high; width++) {
            if (width & (width - 1) && !tn_is_multiple(step->domain.at[k], width)) continue;
            tn_deal deal = {column, at.at[k], width};
            enter(c, deal, crosswise_cycles(step, deal));
        }
    }
}

static void enter_all(contest *c, const tn_gpu *gpu, const tn_step *step, const tn_rows *usual_rows,
                      tn_deal usual) {
    const double head_start = 0.85;
    int most_lanes = tn_most_crosswise_lanes(gpu, step);
    if (most_lanes < 2) return;
    tn_effort effort = tn_effort_of(usual_rows->body, usual);
    enter(c, usual, tn_step_cycles(step, effort, usual.width) * head_start);
    if (!c->entries.count) return;
    // In a row of a vector or two, a thread has little to choose between as it is.
    tn_dim columns = step->domain.at[step->domain.rank - 1];
    if (columns->high > 2 * (int64_t)usual.width || !tn_is_multiple(columns, usual.width))
        enter(c, (tn_deal){0}, short_rows_cycles(gpu, step));
    if (effort.is_regular) return;
    for (tn_deal narrower = usual; narrower.width /= 2;)
        enter(c, narrower,
              tn_step_cycles(step, tn_effort_of(usual_rows->body, narrower), narrower.width));
    enter_crosswise(c, step, most_lanes);
}

tn_deals tn_likely_deals(const tn_gpu *gpu, const tn_step *step, const tn_rows *usual_rows,
                         tn_deal usual) {
    enum { MOST_OTHERS = 3 };
    const double hopeless = 1.3;
    contest c = {.arena = step->body->ir->arena};
    enter_all(&c, gpu, step, usual_rows, usual);
    if (!c.entries.count) enter(&c, usual, 0);
    tn_deals deals = {0};
    for (int i = 0, others = 0; i < c.entries.count; i++) {
        entry e = c.entries.items[i];
        bool is_usual = e.deal.lanes == usual.lanes && e.deal.width == usual.width;
        if (is_usual || (e.cycles < hopeless * c.entries.items[0].cycles && others++ < MOST_OTHERS))
            TN_PUSH(c.arena, deals, e.deal);
    }
    return deals;
}

// ---- Kernels ----

tn_kernel tn_crosswise_kernel(const tn_map_site *site, const tn_step *step, tn_deal deal) {
    tn_ir *ir = step->body->ir;
    int axis = deal.lanes->detail, count = step->byproduct ? 2 : 1;
    tn_dim extent = deal.lanes->args[0], longer = NULL;
    tn_expr *bodies[] = {step->body, step->byproduct};
    for (int i = 0; i < count; i++) bodies[i] = padded(bodies[i], deal.lanes, deal.width, &longer);

    tn_dims groups = tn_dims_set(step->domain, axis, tn_pieces(extent, deal.width));
    tn_dim items = tn_volume(ir, groups), item = tn_axis(58, items);
    tn_kernel kernel = tn_new_map_kernel(site, step, "crosswise", BLOCK);
    tn_printer *p = kernel.printer;
    kernel.block_cycles =
        tn_map_cycles(tn_size(ir, (int64_t)kernel.threads * deal.width), bodies[0]);
    tn_begin_items(site, &kernel, items, step->body);
    tn_bind(p, item, "item");
    tn_dims first = tn_unflatten(item, groups), at = tn_axes(step->domain);
    first.at[axis] = tn_times(first.at[axis], deal.width);
    for (int k = 0; k < at.rank; k++)
        if (k != axis) tn_bind(p, at.at[k], tn_emit(p, first.at[k]));
    const char *start = tn_emit(p, tn_flatten(ir, first, step->domain));
    const char *apart = tn_emit(p, tn_span(ir, step->domain, axis + 1, at.rank));
    tn_lanes lanes = {.axis = longer, .first = tn_emit(p, first.at[axis]), .width = deal.width};

    // All loads come before the first store, which the compiler could not move them past.
    for (int i = 0; i < count; i++)
        tn_line(p, "%s results%d[%d];", tn_c_storage(step->outputs.items[i]->storage), i,
                deal.width);
    tn_open_lanes(p, lanes, bodies, count);
    for (int i = 0; i < count; i++)
        tn_line(p, "results%d[lane] = %s;", i,
                tn_emit_stored(p, step->outputs.items[i], bodies[i]));
    tn_close(p);
    tn_open(p, "_Pragma(\"unroll\") for (int lane = 0; lane < %d; lane++)", deal.width);
    if (longer != deal.lanes)
        tn_line(p, "if (%s + lane >= %s) break;", lanes.first, tn_emit(p, extent));
    for (int i = 0; i < count; i++)
        tn_line(p, "%s[%s + lane * %s] = results%d[lane];",
                tn_buffer_name(p, step->outputs.items[i]), start, apart, i);
    tn_close(p);
    tn_end_function(p);
    return kernel;
}

tn_kernel tn_short_rows_kernel(const tn_map_site *site, const tn_step *step) {
    tn_ir *ir = step->body->ir;
    const tn_value *output = step->outputs.items[0];
    tn_rows rows = tn_rows_at(step, step->domain.rank - 1);
    int columns = (int)rows.columns->high, pitch = columns | 1;
    const char *type = tn_c_storage(output->storage);
    tn_kernel kernel = tn_new_map_kernel(site, step, "short_rows", ROWS_BLOCK);
    tn_printer *p = kernel.printer;
    tn_dim count = tn_volume(ir, rows.outer);
    kernel.grid[0] = tn_pieces(count, ROWS_BLOCK);
    kernel.shared_bytes = ROWS_BLOCK * pitch * tn_type_bits(output->storage) / 8;
    tn_begin_map_kernel(site, &kernel, 4);
    tn_line(p, "const int member = threadIdx.x %% %d, warp = threadIdx.x / %d;", WARP, WARP);
    tn_line(p, "%s *const staged = (%s *)tn_shared() + warp * %d;", type, type, WARP * pitch);
    tn_line(p, "const tn_index top = block * %d + warp * %d, row = top + member;", ROWS_BLOCK,
            WARP);
    tn_line(p, "const tn_index left = %s - top;", tn_emit(p, count));
    tn_line(p, "tn_wait_for_previous();");
    tn_open(p, "if (member < left)");
    tn_bind_row(p, rows.outer, "row");
    for (int column = 0; column < columns; column++)
        tn_line(p, "staged[member * %d + %d] = %s;", pitch, column,
                tn_emit_stored(p, output, at_column(step, column)));
    tn_close(p);
    tn_line(p, "tn_warp_barrier();");
    tn_open(p, "_Pragma(\"unroll 8\") for (int round = 0; round < %d; round++)", columns);
    tn_line(p, "const int at = round * %d + member, down = at / %d;", WARP, columns);
    tn_line(p, "if (down < left) %s[top * %d + at] = staged[at + down * %d];",
            tn_buffer_name(p, output), columns, pitch - columns);
    tn_close(p);
    tn_end_function(p);
    return kernel;
}
