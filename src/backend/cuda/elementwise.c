#include "backend/cuda/elementwise.h"

#include <math.h>

#include "ir/tensor.h"

enum { BLOCK = 256 };

// ---- A vector for each thread ----

// Bytes come no fewer than a word at a time.
static int least_width(tn_expr *body) {
    tn_exprs loads = tn_loads(body);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *value = loads.items[i]->value;
        if (!value->fixed && (value->storage == TN_INT8 || value->storage == TN_UINT8)) return 4;
    }
    return 2;
}

// Whether x chooses by the column between parts that do more than load.
static bool has_computed_parts(tn_expr *x, tn_dim column) {
    enum { LOAD_ALONE = 3 };
    while (x->op != TN_CHOOSE && x->count && x->op != TN_REDUCE && x->op != TN_LOAD_AT)
        x = x->args[0];
    return x->op == TN_CHOOSE && x->args[0]->axes == column->axes &&
           tn_cost(x->args[1]) > LOAD_ALONE && tn_cost(x->args[2]) > LOAD_ALONE;
}

// Names the vector that a thread takes. A warp runs the code of each part of a concatenation that
// it touches, which costs more than moving bytes does. There it takes one sector of each of 16 rows
// or 8, and so mostly one part.
static const char *print_place(tn_printer *p, const tn_step *step, const tn_rows *rows, int width) {
    enum { SECTOR = 32 };
    int64_t columns;
    if (tn_type_bits(step->outputs.items[0]->storage) != 8 || width < 8 ||
        !tn_known(rows->columns, &columns) || columns % SECTOR || columns > INT16_MAX ||
        !tn_is_multiple(tn_volume(p->ir, rows->outer), width) ||
        !has_computed_parts(rows->body, tn_axis(rows->outer.rank, rows->columns)))
        return "item";
    int near = SECTOR / width, vectors = (int)columns / width, band = (int)columns;
    tn_line(p, "const unsigned within = (%s)item %% %d;", p->wide ? "tn_index" : "unsigned", band);
    tn_line(p,
            "const tn_index place = item - within + within %% 32 / %d * %d + within / 32 * %d + "
            "within %% %d;",
            near, vectors, near, near);
    return "place";
}

// With an element or two for each thread, too few loads are under way to keep memory busy. So
// where rows are no whole vectors, several are taken as one. If even all of them are none, they
// have a tail.
static int widen_rows(const tn_gpu *gpu, const tn_step *step, tn_rows *rows) {
    enum { LEAST_BITS = 64, MOST_COST = 64, WAVE = 2048 };
    tn_ir *ir = rows->body->ir;
    int width = tn_vector_width(step, rows->columns),
        widest = tn_vector_width(step, tn_size(ir, 0));
    if (width * tn_type_bits(step->outputs.items[0]->storage) >= LEAST_BITS || widest < 4 * width ||
        rows->body->holds & TN_HAS_REDUCE || tn_cost(rows->body) > MOST_COST ||
        tn_hint(tn_volume(ir, step->domain)) / width < 2 * (int64_t)WAVE * gpu->multiprocessors)
        return width;
    int depth = rows->outer.rank;
    while (depth && !tn_is_multiple(tn_span(ir, step->domain, depth, step->domain.rank), widest))
        depth--;
    *rows = tn_rows_at(step, depth);
    return widest;
}

// The threads after the `vectors` take an element each.
static void print_tail(tn_printer *p, const tn_step *step, const tn_rows *rows, tn_dim vectors,
                       int width) {
    const char *count = tn_emit(p, vectors);
    tn_open(p, "if (item >= %s)", count);
    tn_line(p, "const tn_index first = item + %s * %d;", count, width - 1);
    tn_print_store(p, step, rows,
                   (tn_lanes){.axis = tn_axis(0, rows->columns), .first = "first", .width = 1},
                   "first");
    tn_line(p, "return;");
    tn_close(p);
}

int tn_pointwise_width(const tn_gpu *gpu, const tn_step *step, tn_rows *rows) {
    tn_dim elements = tn_volume(rows->body->ir, step->domain);
    int width = widen_rows(gpu, step, rows);
    if (tn_type_bits(step->outputs.items[0]->storage) == 8 && width == 8 &&
        tn_is_multiple(rows->columns, 16) &&
        tn_hint(elements) / 16 >= (int64_t)gpu->multiprocessors * 1024)
        width = 16;
    // Where each element is much work, more threads matter more than wide accesses.
    while (width > least_width(rows->body) && tn_cost(rows->body) > 64 &&
           tn_hint(elements) / width < (int64_t)gpu->multiprocessors * 512)
        width /= 2;
    return width;
}

tn_kernel tn_pointwise_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                              int width) {
    const tn_gpu *gpu = site->gpu;
    tn_ir *ir = rows->body->ir;
    tn_dim elements = tn_volume(ir, step->domain);
    tn_dim items = tn_quotient(elements, tn_size(ir, width));
    tn_kernel kernel = tn_new_map_kernel(
        site, step, "pointwise",
        tn_hint(items) < (int64_t)gpu->multiprocessors * BLOCK ? BLOCK / 2 : BLOCK);
    tn_printer *p = kernel.printer;
    kernel.block_cycles = tn_map_cycles(tn_size(ir, (int64_t)kernel.threads * width), rows->body);
    tn_dim tail = tn_remainder(elements, tn_size(ir, width));
    tn_begin_items(site, &kernel, tn_add(items, tail), rows->body);
    if (!tn_is_multiple(rows->columns, width)) print_tail(p, step, rows, items, width);
    const char *place = print_place(p, step, rows, width);
    tn_print_store(p, step, rows, tn_bind_item(p, rows, place, items, width),
                   tn_format(ir->arena, "%s * %d", place, width));
    tn_end_function(p);
    return kernel;
}

// ---- The same, in tiles ----

enum { TILE_DOWN = 32 };

// About how far an offset moves with a step along an axis.
static double pace(tn_dim offset, tn_dim axis) {
    tn_dim here = tn_replace_axis(offset, axis, tn_size(axis->ir, 0));
    tn_dim next = tn_replace_axis(offset, axis, tn_size(axis->ir, 1));
    return fabs((double)tn_hint(next) - (double)tn_hint(here));
}

static bool find_unconditional_reduce(void *found, tn_expr *x) {
    *(bool *)found |= x->op == TN_REDUCE;
    return x->holds & TN_HAS_REDUCE && x->op != TN_CHOOSE;
}

// Short rows need no tiles, since a warp takes several in any case.
int tn_crossing_axis(const tn_step *step, const tn_rows *rows) {
    enum { FAR = 16, LONG_ROW = 64 };
    // A concatenation may have a reduce in one part and transpose another.
    bool reduces = false;
    tn_visit(rows->body, find_unconditional_reduce, &reduces);
    if (tn_hint(rows->columns) < LONG_ROW || reduces) return -1;
    tn_ir *ir = rows->body->ir;
    tn_dims at = tn_axes(step->domain);
    tn_exprs loads = tn_loads(rows->body);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        int64_t size = tn_hint(tn_volume(ir, load->value->shape));
        if (size < tn_hint(tn_volume(ir, step->domain)) / 4 ||
            pace(load->args[0], at.at[rows->outer.rank]) < FAR)
            continue;
        for (int k = 0; k < rows->outer.rank; k++)
            if (tn_hint(rows->outer.at[k]) >= TILE_DOWN / 2 && pace(load->args[0], at.at[k]) == 1)
                return k;
    }
    return -1;
}

tn_kernel tn_transposing_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                                int axis) {
    tn_ir *ir = rows->body->ir;
    int width = tn_vector_width(step, rows->columns), rank = rows->outer.rank;
    int near = width > 1 ? 4 : 8, stride = BLOCK / TILE_DOWN * width;
    int rounds = width < 4 ? 2 : 1; // or starting the blocks would take longer than their work
    tn_kernel kernel = tn_new_map_kernel(site, step, "transposing", BLOCK);
    tn_printer *p = kernel.printer;
    tn_dims tiles = step->domain, at = tn_axes(step->domain);
    tiles.at[axis] = tn_ceil_quotient(tiles.at[axis], tn_size(ir, TILE_DOWN));
    tiles.at[rank] = tn_ceil_quotient(tiles.at[rank], tn_size(ir, rounds * stride));
    kernel.grid[0] = tn_volume(ir, tiles);
    kernel.block_cycles =
        tn_map_cycles(tn_size(ir, (int64_t)TILE_DOWN * rounds * stride), rows->body);
    tn_begin_map_kernel(site, &kernel, 1);

    tn_dim block = tn_axis(58, kernel.grid[0]);
    tn_bind(p, block, "block");
    tn_dims tile = tn_unflatten(block, tiles);
    tn_line(p, "const int member = threadIdx.x / %d * %d + threadIdx.x %% %d;", near * TILE_DOWN,
            near, near);
    tn_line(p, "const tn_index along = %s * %d + (tn_index)(threadIdx.x / %d %% %d);",
            tn_emit(p, tile.at[axis]), TILE_DOWN, near, TILE_DOWN);
    tn_line(p, "const tn_index start = %s * %d + member * %d;", tn_emit(p, tile.at[rank]),
            rounds * stride, width);
    tn_line(p, "tn_wait_for_previous();");
    tn_line(p, "if (along >= %s) return;", tn_emit(p, rows->outer.at[axis]));
    for (int k = 0; k < rank; k++)
        tn_bind(p, at.at[k], k == axis ? "along" : tn_emit(p, tile.at[k]));
    tn_dim row = tn_flatten(ir, tn_axes(rows->outer), rows->outer);
    const char *offset = tn_emit(p, tn_multiply(row, rows->columns));
    tn_open(p, "_Pragma(\"unroll\") for (int round = 0; round < %d; round++)", rounds);
    tn_line(p, "const tn_index first = start + round * %d;", stride);
    tn_line(p, "if (first >= %s) return;", tn_emit(p, rows->columns));
    tn_print_store(p, step, rows, (tn_lanes){.axis = at.at[rank], .first = "first", .width = width},
                   tn_format(ir->arena, "%s + first", offset));
    tn_close(p);
    tn_end_function(p);
    return kernel;
}
