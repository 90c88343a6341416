// Prints a matmul template's parameters and functions for one tiling, and describes its launch.
#include "backend/cuda/codes.h"
#include "backend/cuda/draft.h"
#include "backend/cuda/matmul.h"
#include "ir/tensor.h"

enum {
    COSTLY_EPILOGUE = 12, // instructions: beyond this, its code is not repeated for every result
    STRIPE = 8,
    SLAB_CHUNK = 8, // results, that a thread reads back from a slab for their byproducts
};

typedef struct writer {
    const tn_gpu *gpu;
    const tn_product *product;
    const tn_tiling *tiling;
    tn_printer *printer;
    tn_kernel kernel;
} writer;

static void define(writer *w, const char *name, int64_t value) {
    tn_print(&w->printer->text, "#define TN_%s %lld\n", name, (long long)value);
}

static void define_size(writer *w, const char *name, tn_dim size) {
    const char *text = tn_symbolic_text(w->printer, size);
    tn_print(&w->printer->text, "#define TN_%s ((tn_index)%s)\n", name, text);
}

static void define_pointer(writer *w, const char *name, int slot) {
    tn_print(&w->printer->text, "#define TN_%s args->slot[%d].pointer\n", name, slot);
}

static void define_value(writer *w, const char *name, const tn_value *value) {
    define_pointer(w, name, tn_value_slot(w->printer, value));
}

static tn_dim size(const writer *w, int64_t value) {
    return tn_size(w->product->ir, value);
}

static void print_gates(tn_printer *p, tn_expr *const gates[2], int lanes) {
    const char *factors[2];
    tn_open(p, "_Pragma(\"unroll\") for (int lane = 0; lane < %d; lane += 2)", lanes);
    for (int side = 0; side < 2; side++) {
        tn_bind(p, tn_given(p->ir, TN_FLOAT32), side ? "values[lane + 1]" : "values[lane]");
        factors[side] = tn_emit(p, gates[side]);
    }
    tn_line(p, "values[lane] = %s * %s;", factors[0], factors[1]);
    tn_close(p);
}

// The residual, if the template fetches it, enters the epilogue as given bits.
static void print_epilogue(writer *w, int lanes, tn_expr *residual) {
    const tn_step *step = w->product->step;
    tn_printer *p = w->printer;
    bool wide = w->product->output_bytes == 4;
    tn_print(&p->text, "typedef unsigned %s tn_residual;\n", wide ? "int" : "short");
    tn_begin_function(p, "TN_DEVICE void tn_epilogue(const tn_arguments *args, tn_index batch, "
                         "tn_index row, tn_index column, float *values, "
                         "const tn_residual *residual)");
    tn_type output = step->outputs.items[0]->storage;
    if (w->product->gated) print_gates(p, step->node->gates, lanes);
    if (step->body) {
        tn_expr *bits = tn_given(p->ir, wide ? TN_UINT32 : TN_UINT16), *body = step->body;
        if (w->product->quantized) body = tn_code_epilogue(body, output, w->product->exact);
        if (w->product->quantized && !w->product->exact) body = tn_with_tiny_bytes(body, output);
        if (residual && tn_type_bits(output) == 8)
            body = tn_with_given_bytes(p, body, residual);
        else if (residual)
            body = tn_replace(body, residual, tn_decode(bits, residual->value->storage));
        if (w->product->quantized) body = tn_with_quick_rounding(body);
        tn_dims axes = tn_axes(step->domain);
        tn_bind(p, axes.at[0], "batch");
        tn_bind(p, axes.at[1], "row");
        tn_type sums = tn_sum_type(step->node);
        tn_bind(p, tn_given(p->ir, sums),
                sums == TN_INT32 ? "((int)tn_float_to_float32(values[lane]))" : "values[lane]");
        tn_bind(p, bits, "residual[lane]");
        tn_open_lanes(p, (tn_lanes){.axis = axes.at[2], .first = "column", .width = lanes}, &body,
                      1);
        tn_line(p, "values[lane] = %s(%s);", output == TN_INT32 ? "tn_float32_to_float" : "",
                tn_emit(p, body));
        tn_close(p);
    }
    tn_end_function(p);
}

// tn_write_byproduct takes `lanes` results, which are all within the output.
static void print_byproduct(writer *w, int lanes) {
    const tn_step *step = w->product->step;
    tn_printer *p = w->printer;
    const tn_value *output = step->outputs.items[1];
    tn_expr *body = step->byproduct;
    tn_dims domain = tn_dims_set(step->domain, 2, step->byproduct_width), axes = tn_axes(domain);
    w->kernel.writes_byproduct = true;
    define(w, "BYPRODUCT", 1);
    tn_begin_function(p, "TN_DEVICE void tn_write_byproduct(const tn_arguments *args, tn_index "
                         "batch, tn_index row, tn_index column, const float *values)");
    const char *width = tn_emit(p, step->byproduct_width);
    const char *type =
        tn_format(p->ir->arena, "tn_vector<%s, %d>", tn_c_storage(output->storage), lanes);
    tn_line(p, "const tn_index first = column - %lld;", (long long)step->byproduct_start);
    if (step->byproduct_width != step->domain.at[2])
        tn_line(p, "if (first < 0 || first >= %s) return;", width);
    tn_bind(p, axes.at[0], "batch");
    tn_bind(p, axes.at[1], "row");
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), "values[lane]");
    tn_line(p, "%s result;", type);
    tn_open_lanes(p, (tn_lanes){.axis = axes.at[2], .first = "first", .width = lanes}, &body, 1);
    tn_line(p, "result.at[lane] = %s;", tn_emit_stored(p, output, body));
    tn_close(p);
    tn_line(p, "*(%s *)(%s + (batch * TN_M + row) * %s + first) = result;", type,
            tn_buffer_name(p, output), width);
    tn_end_function(p);
}

// A template calls tn_warm before its wait, to bring the bias and the epilogue's other small fixed
// values into L2. Since the last run, weights have pushed them out.
static void print_warming(writer *w) {
    enum { MOST_BYTES = 1 << 16 };
    const tn_step *step = w->product->step;
    tn_printer *p = w->printer;
    tn_begin_function(p, "TN_DEVICE void tn_warm(const tn_arguments *args)");
    for (int i = 2; i < step->reads.count && !step->outputs.items[0]->fixed; i++) {
        const tn_value *value = step->reads.items[i];
        int64_t bytes;
        if (value->fixed && tn_known(tn_stored_bytes(value), &bytes) && bytes <= MOST_BYTES)
            tn_line(p, "tn_prefetch_small(%s, %d);", tn_buffer_name(p, value), (int)bytes);
    }
    tn_end_function(p);
}

static void print_conv(writer *w, const tn_conv_geometry *conv) {
    define(w, "CHANNELS", conv->channels);
    define(w, "PIXEL", w->product->step->parts.count ? 1 : tn_hint(conv->strides[0]));
    define(w, "GROUP_FILTERS", w->product->group_filters);
    define(w, "SLICED", conv->axes > 2);
    for (int i = 0; i < 3; i++) {
        tn_arena *arena = w->product->ir->arena;
        char axis = "HWD"[i];
        define(w, tn_format(arena, "TAPS_%c", axis), conv->window.size[i]);
        define(w, tn_format(arena, "STRIDE_%c", axis), conv->window.stride[i]);
        define(w, tn_format(arena, "DILATION_%c", axis), conv->window.dilation[i]);
        define_size(w, tn_format(arena, "IN_%c", axis), conv->in[i]);
        define_size(w, tn_format(arena, "OUT_%c", axis), conv->out[i]);
        define_size(w, tn_format(arena, "PAD_%c", axis), conv->padding[i]);
    }
}

// TN_LEFT_PARTS, and what matmul.cuh looks a piece up in.
static void print_parts(writer *w) {
    const tn_step *step = w->product->step;
    define(w, "LEFT_PARTS", step->parts.count);
    if (!step->parts.count) return;
    const char *list = "";
    int halves = w->product->of_floats ? 2 : 1;
    for (int i = 0; i < step->parts.count; i++) {
        const tn_left_part *part = &step->parts.items[i];
        list = tn_format(w->product->ir->arena, "%s X(%d, %lld, %lld, %d, %s, %s)", list, i,
                         (long long)part->start * halves, (long long)part->width * halves,
                         tn_value_slot(w->printer, part->view.value),
                         tn_symbolic_text(w->printer, tn_times(part->view.offset, halves)),
                         tn_symbolic_text(w->printer, tn_times(part->view.strides[0], halves)));
    }
    tn_print(&w->printer->text, "#define TN_EACH_PART(X)%s\n", list);
}

// As PTX has them.
static const char *operand_types(const writer *w) {
    const tn_view *views = w->product->step->views;
    return tn_format(w->product->ir->arena, "%s.%s", tn_ptx_type(views[0].value->storage),
                     tn_ptx_type(views[1].value->storage));
}

static void print_common(writer *w, int most_lanes, tn_expr *residual) {
    const tn_product *product = w->product;
    const tn_step *step = product->step;
    const tn_tiling *t = w->tiling;
    const tn_value *output = step->outputs.items[0];
    int lanes = most_lanes;
    while (lanes > 1 && !tn_is_multiple(tn_tiled_columns(product), lanes)) lanes /= 2;

    define_size(w, "BATCH", product->batch);
    define_size(w, "M", product->m);
    define_size(w, "N", product->n);
    define(w, "BATCHED", !tn_is(product->batch, 1));
    define(w, "CONV", product->is_conv);
    define(w, "BFLOAT", step->views[0].value->storage == TN_BFLOAT16);
    define(w, "FLOATS", product->of_floats);
    define(w, "STRICT", product->strict);
    define(w, "A_M_MAJOR", product->a_m_major);
    define(w, "B_N_MAJOR", product->b_n_major);
    define(w, "B_FIXED", step->views[1].value->fixed);
    define(w, "TILE_M", t->m);
    define(w, "TILE_N", t->n);
    define(w, "STAGES", t->stages);
    define(w, "WHOLE_ROWS", tn_is_multiple(product->m, (int64_t)t->m * t->share_b));
    define(w, "WHOLE_COLUMNS",
           tn_is_multiple(tn_tiled_columns(product), (int64_t)t->n * t->share_a));
    define(w, "LANES", lanes);
    define(w, "COSTLY_EPILOGUE", product->epilogue_cost > COSTLY_EPILOGUE);
    define(w, "OUTPUT_BFLOAT", output->storage == TN_BFLOAT16);
    define(w, "OUTPUT_BYTES", product->output_bytes);
    define(w, "GATED", product->gated);
    define(w, "OUTPUT_SIGNED", output->storage == TN_INT8);
    define(w, "OUTPUT_FLOAT8", output->storage == TN_FLOAT8_E4M3FN);
    define(w, "INTEGERS", tn_is_integer(step->views[0].value->storage));
    if (product->of_codes)
        tn_print(&w->printer->text, "#define TN_CODE_TYPES \"%s\"\n", operand_types(w));
    define_value(w, "OUTPUT", output);
    if (step->bias) define_value(w, "BIAS", step->bias);
    if (residual) define_value(w, "RESIDUAL", residual->value);
    for (int i = 0; i < 2; i++)
        tn_print_index_function(w->printer, i ? "tn_b_offset" : "tn_a_offset", product->offsets[i]);
    tn_print(&w->printer->text, "#include \"codes.cuh\"\n");
    print_parts(w);
    print_warming(w);
    print_epilogue(w, lanes, residual);
    if (step->byproduct) print_byproduct(w, t->slots ? SLAB_CHUNK : lanes);
}

// The blocks that cover the output, in whole clusters.
static tn_dim tiles_of(const writer *w) {
    const tn_tiling *t = w->tiling;
    tn_dim down = tn_ceil_quotient(w->product->m, size(w, (int64_t)t->m * t->share_b));
    tn_dim across =
        tn_ceil_quotient(tn_tiled_columns(w->product), size(w, (int64_t)t->n * t->share_a));
    if (w->product->group_filters) across = tn_times(across, w->product->conv.window.groups);
    return tn_times(tn_multiply(w->product->batch, tn_multiply(down, across)),
                    (int64_t)t->share_a * t->share_b);
}

// Returns the bytes of workspace that it needs.
static tn_dim print_mma(writer *w) {
    const tn_product *product = w->product;
    const tn_tiling *t = w->tiling;
    print_common(w, 8, NULL);
    if (product->is_conv)
        print_conv(w, &product->conv);
    else
        define_size(w, "A_STRIDE", product->step->parts.count ? size(w, 1) : product->a_stride);
    define_size(w, "B_STRIDE", product->b_stride);
    define_size(w, "K", product->k);
    define_value(w, "A", product->step->views[0].value);
    define_value(w, "B", product->step->views[1].value);
    tn_define_course(&w->kernel);
    define(w, "WHOLE_STEPS", tn_is_multiple(product->k, TN_PRODUCT_STEP));
    define(w, "WARPS_M", t->warps_m);
    define(w, "WARPS_N", t->warps_n);
    define(w, "SPLIT", t->split);
    define(w, "RESIDENT_BLOCKS", tn_tiling_resident_blocks(w->gpu, t));
    tn_dim tiles = w->kernel.grid[0] = tiles_of(w);
    if (t->split == 1) return NULL;

    w->kernel.workspace_slot = tn_spare_slot(w->printer);
    w->kernel.counters_slot = tn_spare_slot(w->printer);
    define_pointer(w, "WORKSPACE", w->kernel.workspace_slot);
    define_pointer(w, "COUNTERS", w->kernel.counters_slot);
    // Many tiles need no split, which bounds the workspace and the counters at any size.
    tn_dim most = size(w, 4 * w->gpu->multiprocessors / t->split + 1);
    w->kernel.grid[1] = tn_select(tn_less_equal(tiles, most), size(w, t->split), size(w, 1));
    return tn_times(tn_min(tiles, most), (int64_t)t->split * t->m * t->n * 4);
}

// ---- Hopper ----

tn_tensor_map tn_operand_map(const tn_product *product, tn_tensor_map map) {
    map.pairs = product->of_codes;
    if (!product->of_floats) return map;
    tn_dim two = tn_size(product->ir, 2);
    map.rounds = !product->strict;
    map.offset = tn_quotient(map.offset, two);
    map.sizes[0] = tn_quotient(map.sizes[0], two);
    map.box[0] /= 2;
    for (int i = 1; i < map.rank; i++) map.strides[i] = tn_quotient(map.strides[i], two);
    return map;
}

// The third dimension counts chunks of eight elements, from the value's start to its end.
static tn_tensor_map operand_map(const writer *w, int operand, tn_dim width, tn_dim lines,
                                 tn_dim stride, int box_lines) {
    const tn_view *view = &w->product->step->views[operand];
    int64_t offset;
    tn_dim chunks = tn_known(w->product->offsets[operand], &offset)
                        ? size(w, offset / 8 + 1)
                        : tn_ceil_quotient(tn_stored_bytes(view->value), size(w, 16));
    return (tn_tensor_map){.value = view->value,
                           .offset = size(w, 0),
                           .rank = 3,
                           .sizes = {width, lines, chunks},
                           .strides = {size(w, 1), stride, size(w, 8)},
                           .box = {TN_PRODUCT_STEP, box_lines, 1},
                           .swizzle_bytes = 128};
}

static void add_matmul_maps(writer *w, int rows, int columns) {
    const tn_product *p = w->product;
    w->kernel.maps[0] = p->a_m_major ? operand_map(w, 0, p->m, p->k, p->a_stride, TN_PRODUCT_STEP)
                                     : operand_map(w, 0, p->k, p->m, p->a_stride, rows);
    w->kernel.maps[1] = p->b_n_major ? operand_map(w, 1, p->n, p->k, p->b_stride, TN_PRODUCT_STEP)
                                     : operand_map(w, 1, p->k, p->n, p->b_stride, columns);
}

void tn_add_part_maps(const tn_product *product, tn_kernel *kernel) {
    const tn_step *step = product->step;
    if (!step->parts.count) return;
    const tn_tensor_map whole = kernel->maps[0];
    tn_print(&kernel->printer->text, "#define TN_PART_MAPS %d\n", kernel->map_count - 1);
    for (int i = 0; i < step->parts.count; i++) {
        const tn_left_part *part = &step->parts.items[i];
        tn_tensor_map *map = &kernel->maps[i ? kernel->map_count++ : 0];
        *map = whole;
        map->value = part->view.value;
        map->offset = part->view.offset;
        map->sizes[0] = tn_size(product->ir, part->width);
        map->strides[1] = part->view.strides[0];
        for (int k = 2; product->is_conv && k < map->rank; k++)
            map->strides[k] = tn_multiply(map->strides[k - 1], map->sizes[k - 1]);
    }
}

static void add_conv_maps(writer *w, int rows, int columns) {
    const tn_product *product = w->product;
    const tn_conv_geometry *conv = &product->copied_conv;
    tn_dim channels = size(w, conv->channels);
    int64_t taps = tn_taps_of(conv);
    tn_tensor_map *image = &w->kernel.maps[0];
    *image = (tn_tensor_map){
        .value = product->step->views[0].value,
        .offset = product->offsets[0],
        .rank = conv->axes + 2,
        .sizes = {tn_times(channels, conv->window.groups), conv->in[1], conv->in[0], conv->in[2]},
        .strides = {size(w, 1), conv->strides[0], conv->strides[1], conv->strides[2],
                    tn_multiply(conv->strides[2], conv->in[2])},
        .box = {TN_PRODUCT_STEP, rows},
        .swizzle_bytes = 128,
        .im2col = true,
    };
    image->sizes[image->rank - 1] = conv->volumes;
    // The corners are where the first and last windows start, from the first and last pixels.
    for (int i = 0; i < conv->axes; i++) {
        int place = i < 2 ? 1 - i : 2;
        int64_t stride = conv->window.stride[i];
        tn_dim first = tn_times(conv->padding[i], -1);
        tn_dim last = tn_add(first, tn_times(tn_plus(conv->out[i], -1), stride));
        image->steps[1 + place] = (int)stride;
        image->lower_corner[place] = first;
        image->upper_corner[place] = tn_subtract(last, tn_plus(conv->in[i], -1));
    }
    w->kernel.maps[1] = (tn_tensor_map){.value = product->step->views[1].value,
                                        .offset = size(w, 0),
                                        .rank = 3,
                                        .sizes = {channels, product->n, size(w, taps)},
                                        .strides = {size(w, 1), product->k, channels},
                                        .box = {TN_PRODUCT_STEP, columns, 1},
                                        .swizzle_bytes = 128};
    print_conv(w, conv);
    define(w, "STEPS_PER_TAP", product->steps / taps);
}

// For a tensor that lies as the output does.
static void add_slab_map(writer *w, const tn_value *value) {
    const tn_product *p = w->product;
    bool pairs = p->output_bytes == 1 || p->gated;
    int columns = tn_tiling_slab_columns(p, w->tiling) >> pairs;
    tn_dim n = tn_quotient(p->n, size(w, 1 << pairs));
    w->kernel.maps[w->kernel.map_count++] =
        (tn_tensor_map){.value = value,
                        .offset = size(w, 0),
                        .rank = 3,
                        .pairs = pairs && !p->gated,
                        .sizes = {n, p->m, p->batch},
                        .strides = {size(w, 1), n, tn_multiply(p->m, n)},
                        .box = {columns, 16, 1},
                        .swizzle_bytes = p->output_bytes * columns << pairs};
}

static void print_wgmma_sums(tn_text *text, int sums, char constraint) {
    tn_print(text, ";\"\n#define TN_WGMMA_SUMS(x) ");
    for (int i = 0; i < sums; i++) tn_print(text, "%s\"+%c\"(x[%d])", i ? "," : "", constraint, i);
    tn_print(text, "\n");
}

static void print_wgmma(writer *w) {
    tn_text *text = &w->printer->text;
    tn_type type = w->product->step->views[0].value->storage;
    bool integers = tn_is_integer(type);
    int sums = w->tiling->n / 2;
    tn_print(text, "#define TN_WGMMA \"wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s {",
             w->tiling->n, 256 / tn_type_bits(type), integers ? "s32" : "f32", operand_types(w));
    for (int i = 0; i < sums; i++) tn_print(text, "%s%%%d", i ? "," : "", i);
    tn_print(text, "}, %%%d, %%%d, 1%s", sums, sums + 1, integers ? "" : ", 1, 1");
    if (tn_type_bits(type) == 16)
        tn_print(text, ", %d, %d", w->product->a_m_major, w->product->b_n_major);
    print_wgmma_sums(text, sums, integers ? 'r' : 'f');
}

// With its left operand in four registers.
static void print_wgmma_from_registers(writer *w, int columns) {
    tn_text *text = &w->printer->text;
    tn_type storage = w->product->step->views[0].value->storage;
    const char *type = tn_ptx_type(storage);
    int sums = columns / 2;
    tn_print(text, "#define TN_WGMMA \"wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {", columns,
             256 / tn_type_bits(storage), type, type);
    for (int i = 0; i < sums + 4; i++)
        tn_print(text, "%s%%%d", i == sums ? "}, {" : i ? "," : "", i);
    tn_print(text, "}, %%%d, 1, 1, 1%s", sums + 4, w->product->of_floats ? "" : ", 0");
    print_wgmma_sums(text, sums, 'f');
}

// One copy fetches `rows` of a, or `columns` of b.
static void print_hopper(writer *w, int rows, int columns) {
    const tn_tiling *t = w->tiling;
    print_common(w, t->form == TN_FORM_PERSISTENT && w->product->ragged ? 1 : 2,
                 w->product->residual);
    if (t->strict)
        print_wgmma_from_registers(w, t->n);
    else
        print_wgmma(w);
    tn_define_next_weights(&w->kernel);
    define(w, "STEPS", w->product->steps);
    (w->product->is_conv ? add_conv_maps : add_matmul_maps)(w, rows, columns);
    w->kernel.map_count = 2;
    for (int i = 0; i < 2; i++) w->kernel.maps[i] = tn_operand_map(w->product, w->kernel.maps[i]);
    // Where every step is partly zeros, only the slices of 16 that hold something are multiplied.
    int64_t run = w->product->is_conv ? w->product->copied_conv.channels : tn_hint(w->product->k);
    define(w, "SLICES", run < TN_PRODUCT_STEP ? (run + 15) / 16 : 4);
    int cluster = t->split * t->share_a * t->share_b;
    if (cluster > 1) {
        w->kernel.cluster[0] = cluster;
        w->kernel.cluster[1] = w->kernel.cluster[2] = 1;
    }
}

static void print_persistent(writer *w) {
    const tn_product *product = w->product;
    const tn_tiling *t = w->tiling;
    print_hopper(w, t->m / t->share_a, t->n / t->share_b);
    if (t->slots) add_slab_map(w, product->step->outputs.items[0]);
    if (product->residual) add_slab_map(w, product->residual->value);
    tn_add_part_maps(product, &w->kernel);
    tn_define_course(&w->kernel);
    tn_define_spent(&w->kernel, "TN_A_SPENT", product->step, product->step->views[0].value);
    if (product->residual)
        tn_define_spent(&w->kernel, "TN_RESIDUAL_SPENT", product->step, product->residual->value);
    define(w, "MAPS", w->kernel.map_count);
    define(w, "SHARE_A", t->share_a);
    define(w, "SHARE_B", t->share_b);
    define(w, "TEAMS", t->teams);
    define(w, "GROUPS", t->groups);
    define(w, "SLOTS", t->slots);
    define(w, "RAGGED", product->ragged);
    define(w, "WARP_BYTES", t->warp_bytes);
    define(w, "SLAB_COLUMNS", tn_tiling_slab_columns(product, t));
    define(w, "STRIPE", tn_hint(product->n) > (int64_t)4 * STRIPE * t->n ? STRIPE : 1);
    int cluster = t->share_a * t->share_b, clusters = w->gpu->multiprocessors / cluster;
    w->kernel.grid[0] = tn_min(tiles_of(w), size(w, (int64_t)(clusters ? clusters : 1) * cluster));
}

static void print_prompt(writer *w) {
    const tn_tiling *t = w->tiling;
    const tn_value *bias = w->product->step->bias;
    print_hopper(w, t->m, t->n);
    tn_add_part_maps(w->product, &w->kernel);
    w->kernel.paired_slot = tn_spare_slot(w->printer);
    tn_print(&w->printer->text, "#define TN_PAIRED args->slot[%d].integer\n",
             w->kernel.paired_slot);
    define(w, "A_STAGES", t->a_stages);
    define(w, "SPLIT", t->split);
    define(w, "BIAS_FIXED", bias && bias->fixed);
    define(w, "RESIDENT_BLOCKS", tn_tiling_resident_blocks(w->gpu, t));
    w->kernel.grid[0] = tn_times(tiles_of(w), t->split);
}

// One copy fetches these many lines of each of a tile's panels.
static tn_tensor_map packed_map(const writer *w, int lines) {
    const tn_value *weights = w->product->step->views[1].value;
    tn_dim width = size(w, TN_PACKED_PANEL), height = tn_span(weights->ir, weights->shape, 1, 3);
    return (tn_tensor_map){.value = weights,
                           .offset = size(w, 0),
                           .rank = 3,
                           .sizes = {width, height, weights->shape.at[0]},
                           .strides = {size(w, 1), width, tn_multiply(height, width)},
                           .box = {TN_PACKED_PANEL, lines, w->tiling->n / TN_PACKED_PANEL}};
}

static void print_unpacking(writer *w) {
    const tn_product *p = w->product;
    const tn_tiling *t = w->tiling;
    const tn_packing *packing = &p->step->node->packing;
    int bands = t->n / t->groups / 64;
    print_common(w, 2 * bands, NULL);
    print_wgmma_from_registers(w, t->m); // the weights are that
    tn_define_next_weights(&w->kernel);
    define(w, "STEPS", (int64_t)(p->steps + t->teams - 1) / t->teams * t->teams);
    define(w, "TEAMS", t->teams);
    define(w, "SLICES", TN_PRODUCT_STEP / 16);
    define(w, "GROUP", p->group);
    tn_define_packing(w->printer, p->step);
    define(w, "GROUPS", t->groups);
    // The most sums leave too few registers for two, and a batch has one scale.
    define(w, "BATCH_SLICES", bands * t->m > 256 || p->group < 32 ? 1 : 2);
    w->kernel.maps[0] = operand_map(w, 0, p->k, p->m, p->a_stride, t->m);
    w->kernel.maps[1] = packed_map(w, TN_PRODUCT_STEP / t->units / tn_codes_in_word(packing->kind));
    w->kernel.maps[2] = packed_map(w, 1);
    w->kernel.map_count = 3;
    w->kernel.grid[0] = tn_min(tiles_of(w), size(w, w->gpu->multiprocessors));
}

tn_kernel tn_begin_product(const tn_product *product, const tn_tiling *tiling, int lanes) {
    tn_printer *printer = tn_printer_create(product->ir, TN_DIALECT_CUDA, product->step->wide);
    writer w = {NULL, product, tiling, printer, .kernel = {.printer = printer}};
    print_common(&w, lanes, product->residual);
    return w.kernel;
}

tn_kernel tn_begin_wgmma_conv(const tn_gpu *gpu, const tn_product *product, const tn_tiling *tiling,
                              int lanes) {
    tn_printer *printer = tn_printer_create(product->ir, TN_DIALECT_CUDA, product->step->wide);
    writer w = {gpu, product, tiling, printer, .kernel = {.printer = printer}};
    print_common(&w, lanes, NULL);
    print_conv(&w, &product->conv);
    print_wgmma(&w);
    define_value(&w, "B", product->step->views[1].value);
    tn_define_next_weights(&w.kernel);
    tn_define_course(&w.kernel);
    return w.kernel;
}

void tn_name_operands(const tn_product *product, tn_kernel *kernel, tn_candidate *candidate) {
    if (!product->of_codes && !product->of_floats) return;
    const char *type =
        product->strict ? "3xtf32" : tn_ptx_type(product->step->views[0].value->storage);
    kernel->name = tn_format(product->ir->arena, "%s_%s", kernel->name, type);
    candidate->label = tn_format(product->ir->arena, "%s %s", candidate->label, type);
}

tn_candidate tn_tiled_candidate(const tn_gpu *gpu, const tn_product *product,
                                const tn_tiling *tiling) {
    static const char *const forms[] = {"mma", "persistent", "prompt", "unpacking"};
    tn_arena *arena = product->ir->arena;
    tn_printer *printer = tn_printer_create(product->ir, TN_DIALECT_CUDA, product->step->wide);
    writer w = {gpu, product, tiling, printer,
                .kernel = {
                    .name = tn_format(arena, "%s_%s_%dx%d", product->is_conv ? "conv" : "matmul",
                                      forms[tiling->form], tiling->m, tiling->n),
                    .printer = printer,
                    .threads = tn_tiling_threads(tiling),
                    .shared_bytes = tn_tiling_shared_bytes(tiling),
                }};
    tn_candidate candidate = {.label = tn_tiling_label(arena, tiling)};
    tn_name_operands(product, &w.kernel, &candidate);
    switch (tiling->form) {
    case TN_FORM_MMA: candidate.workspace = print_mma(&w); break;
    case TN_FORM_PERSISTENT: print_persistent(&w); break;
    case TN_FORM_PROMPT: print_prompt(&w); break;
    case TN_FORM_UNPACKING: print_unpacking(&w); break;
    }
    tn_print(&printer->text, "#include \"matmul_%s.cuh\"\n", forms[tiling->form]);
    TN_PUSH(arena, candidate.kernels, w.kernel);
    return candidate;
}
