// Chooses among the kernels for a map step. Most maps suit only one. Where a large one may suit
// several, estimates rank them, and the first few are candidates.
#include "backend/cuda/crosswise.h"
#include "backend/cuda/elementwise.h"
#include "backend/cuda/scatter.h"
#include "backend/cuda/teams.h"
#include "ir/tensor.h"

typedef struct form {
    enum { SCATTER, UPRIGHT, ROWS, COLUMNS, TRANSPOSING, POINTWISE, CROSSWISE, SHORT_ROWS } kind;
    tn_rows rows;
    int axis; // that a transposing kernel crosses
    tn_deal deal;
    const char *detail; // tells it from others of its kind; or NULL
} form;

typedef TN_VECTOR(form) forms;

// However many such columns there are, a thread alone reads one too slowly.
static bool is_long(tn_expr *reduce) {
    enum { LONG = 64 };
    return tn_hint(reduce->args[0]->args[0]) >= LONG;
}

// Whether all columns sweep the same memory, as in a search for each point's nearest neighbour.
static bool sweeps_alike(tn_exprs reduces, const tn_step *step) {
    enum { LEAST_COLUMNS = 64 };
    tn_dim column = tn_axes(step->domain).at[step->domain.rank - 1];
    for (int i = 0; i < reduces.count; i++) {
        tn_exprs loads = tn_loads(reduces.items[i]->args[1]);
        uint64_t both = column->axes | TN_AXIS_BIT(reduces.items[i]->args[0]->detail);
        for (int k = 0; k < loads.count; k++)
            if ((loads.items[k]->axes & both) == both) return false;
    }
    return reduces.count && column->op == TN_AXIS && column->args[0]->low >= LEAST_COLUMNS;
}

// Where there are few columns, a block for each fills more of the GPU.
static void add_search_form(const tn_gpu *gpu, const tn_step *step, forms *found) {
    enum { COLUMNS_IN_BLOCK = 16 };
    tn_ir *ir = step->body->ir;
    tn_rows columns = tn_rows_at(step, step->domain.rank - 1);
    if (tn_step_trips(step, NULL) < 0x1p22 || !sweeps_alike(tn_column_reduces(&columns), step))
        return;
    form rows = found->items[0];
    TN_PUSH(ir->arena, *found, (form){COLUMNS, .rows = columns});
    if (tn_hint(tn_volume(ir, step->domain)) < (int64_t)gpu->multiprocessors * COLUMNS_IN_BLOCK)
        return;
    found->items[0] = found->items[1];
    found->items[1] = rows;
}

static void add_forms_with_teams(const tn_gpu *gpu, const tn_step *step, forms *found) {
    tn_ir *ir = step->body->ir;
    int rank = step->domain.rank;
    tn_rows rows = tn_find_rows(step, 0);
    bool are_few = tn_hint(tn_volume(ir, step->domain)) <= (int64_t)gpu->multiprocessors * 1024;
    if (rows.reduces.count) {
        TN_PUSH(ir->arena, *found, (form){ROWS, .rows = rows});
        if (rank && rows.outer.rank == rank) add_search_form(gpu, step, found);
        return;
    }
    tn_exprs reduces = tn_column_reduces(&rows);
    if (reduces.count && (are_few || is_long(reduces.items[0]))) {
        TN_PUSH(ir->arena, *found, (form){COLUMNS, .rows = rows});
        return;
    }
    if (are_few) rows = tn_find_rows(step, (int64_t)gpu->multiprocessors * 32);
    if (rows.reduces.count) TN_PUSH(ir->arena, *found, (form){ROWS, .rows = rows});
}

static form crosswise_form(tn_deal deal) {
    tn_arena *arena = deal.lanes->ir->arena;
    return (form){CROSSWISE, .deal = deal,
                  .detail = tn_format(arena, "%d along axis %d", deal.width, deal.lanes->detail)};
}

// Tiles gain little where the columns make no wide vectors.
static void add_transposing_forms(const tn_gpu *gpu, const tn_step *step, tn_rows rows, int axis,
                                  forms *found) {
    enum { WIDE = 4, LANES = 8 };
    tn_arena *arena = step->body->ir->arena;
    tn_dims at = tn_axes(step->domain);
    TN_PUSH(arena, *found, (form){TRANSPOSING, rows, .axis = axis});
    if (tn_vector_width(step, rows.columns) < WIDE && tn_known(step->domain.at[axis], NULL) &&
        tn_most_crosswise_lanes(gpu, step) >= LANES)
        TN_PUSH(arena, *found, crosswise_form((tn_deal){at.at[at.rank - 1], at.at[axis], LANES}));
}

static void add_forms_without_teams(const tn_gpu *gpu, const tn_step *step, forms *found) {
    tn_arena *arena = step->body->ir->arena;
    tn_rows rows = tn_find_rows(step, 0);
    int axis = tn_crossing_axis(step, &rows);
    if (axis >= 0) {
        add_transposing_forms(gpu, step, rows, axis, found);
        return;
    }
    int width = tn_pointwise_width(gpu, step, &rows);
    tn_dim column = tn_axis(rows.outer.rank, rows.columns);
    tn_deals deals = tn_likely_deals(gpu, step, &rows, (tn_deal){column, column, width});
    for (int i = 0; i < deals.count; i++) {
        tn_deal deal = deals.items[i];
        form f = {deal.width ? POINTWISE : SHORT_ROWS, rows, .deal = deal};
        if (deal.lanes != deal.threads)
            f = crosswise_form(deal);
        else if (deal.width && deal.width != width)
            f.detail = tn_format(arena, "%d", deal.width);
        TN_PUSH(arena, *found, f);
    }
}

// The likeliest first.
static forms forms_of(const tn_gpu *gpu, const tn_step *step) {
    tn_arena *arena = step->body->ir->arena;
    forms found = {0};
    if (step->primitive == TN_SCATTER_NODE)
        TN_PUSH(arena, found, (form){.kind = SCATTER});
    else if (step->upright)
        TN_PUSH(arena, found, (form){.kind = UPRIGHT});
    else
        add_forms_with_teams(gpu, step, &found);
    if (!found.count) add_forms_without_teams(gpu, step, &found);
    TN_ASSERT(found.count);
    return found;
}

static tn_kernel kernel_of(const tn_map_site *site, const tn_step *step, const form *f) {
    switch (f->kind) {
    case SCATTER: return tn_scatter_kernel(site, step);
    case UPRIGHT: return tn_upright_kernel(site, step);
    case ROWS: return tn_row_kernel(site, step, &f->rows);
    case COLUMNS: return tn_column_kernel(site, step, &f->rows, tn_column_reduces(&f->rows));
    case TRANSPOSING: return tn_transposing_kernel(site, step, &f->rows, f->axis);
    case CROSSWISE: return tn_crosswise_kernel(site, step, f->deal);
    case SHORT_ROWS: return tn_short_rows_kernel(site, step);
    default: return tn_pointwise_kernel(site, step, &f->rows, f->deal.width);
    }
}

tn_kernel tn_map_kernel_at(const tn_map_site *site, const tn_step *step) {
    return kernel_of(site, step, forms_of(site->gpu, step).items);
}

tn_kernel tn_cuda_map_kernel(const tn_gpu *gpu, const tn_step *step) {
    return tn_map_kernel_at(&(tn_map_site){.gpu = gpu}, step);
}

void tn_cuda_map_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_arena *arena = step->body->ir->arena;
    forms found = forms_of(gpu, step);
    for (const form *f = found.items; f < found.items + found.count; f++) {
        tn_kernel kernel = kernel_of(&(tn_map_site){.gpu = gpu}, step, f);
        tn_candidate candidate = {.label = kernel.name};
        if (f->detail) candidate.label = tn_format(arena, "%s %s", kernel.name, f->detail);
        TN_PUSH(arena, candidate.kernels, kernel);
        TN_PUSH(arena, *candidates, candidate);
    }
}
