// A GPU's copy engine takes as long over a pixel of 16 bytes as over one of 128. So a convolution
// with few channels takes several neighbouring pixels as one, in its input and in its output alike,
// and a matmul of codes does so with short rows. No data moves; the weights grow, by zeros, and
// tensor cores have the time for those. With floats, it also fills the 16 channels and the several
// filters that one product has in any case, but a NaN then spreads over the pixels that are joined.
#include <math.h>

#include "passes/codes.h"

enum { WIDEST = 256 }; // output channels, beyond which the zeros cost more than the copies

// Such a value is read where it lies, unless it is joined.
static bool is_slice(tn_value *x) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    tn_view view;
    return load->op == TN_LOAD &&
           tn_volume(x->ir, load->value->shape) != tn_volume(x->ir, x->shape) &&
           (x->shape.rank == 4 ? tn_find_pixels : tn_find_view)(x, &view);
}

static tn_value *repeated_bias(tn_value *bias, tn_dim count) {
    tn_dims shape = TN_DIMS(count, bias->shape.at[0]);
    return tn_pinned_copy(tn_reshape(tn_expand(bias, shape), TN_DIMS(tn_volume(bias->ir, shape))),
                          bias->type);
}

// ---- Convolutions ----

static bool can_join(tn_value *const *in, const tn_window *window, tn_dim left) {
    return tn_known(in[0]->shape.at[3], NULL) && tn_known(in[1]->shape.at[0], NULL) &&
           in[1]->fixed && window->stride[1] == 1 && window->dilation[1] == 1 &&
           window->size[1] > 1 && tn_known(left, NULL) && left->low >= 0 &&
           left->low < window->size[1] && !is_slice(in[0]);
}

static int64_t joined_taps(int64_t taps, int64_t left, int64_t count) {
    return (left + count - 1) / count + (count + taps - 2 - left) / count + 1;
}

// The output's rows grow to whole runs of `count`.
static void join_pixels(int64_t count, tn_value *in[3], tn_window *window, tn_exprs *padding,
                        tn_dims *output) {
    tn_ir *ir = in[0]->ir;
    int64_t left = padding->items[1]->low, joined_left = (left + count - 1) / count;
    window->size[1] = joined_taps(window->size[1], left, count);
    tn_dim pixels = tn_size(ir, count);

    tn_value *x = tn_padded_to_multiple(in[0], 2, count);
    tn_dims image = x->shape, kernel = in[1]->shape;
    image.at[2] = tn_quotient(image.at[2], pixels);
    image.at[3] = tn_times(image.at[3], count);
    in[0] = tn_reshape(x, image);

    // Output pixel j of a run meets input pixel i of run s by the tap that is their distance.
    tn_dims shape = TN_DIMS(pixels, kernel.at[0], kernel.at[1], tn_size(ir, window->size[1]),
                            pixels, kernel.at[3]);
    tn_dims at = tn_axes(shape);
    tn_dim tap = tn_plus(tn_add(tn_times(at.at[3], count), tn_subtract(at.at[4], at.at[0])),
                         left - joined_left * count);
    tn_value *spread = tn_map(in[1]->type, shape,
                              tn_load_padded(in[1], TN_DIMS(at.at[1], at.at[2], tap, at.at[5]),
                                             tn_number(ir, in[1]->type, 0)));
    tn_dim filters = tn_times(kernel.at[0], count);
    in[1] = tn_reshape(spread, TN_DIMS(filters, shape.at[2], shape.at[3], image.at[3]));
    if (in[2]) in[2] = repeated_bias(in[2], pixels);

    tn_exprs joined = {0};
    TN_PUSH(ir->arena, joined, padding->items[0]);
    TN_PUSH(ir->arena, joined, tn_size(ir, joined_left));
    *padding = joined;
    output->at[2] = tn_ceil_quotient(output->at[2], pixels);
    output->at[3] = filters;
}

void tn_join_pixels(int run, tn_value *in[3], tn_window *window, tn_exprs *padding,
                    tn_dims *output) {
    if (!can_join(in, window, padding->items[1])) return;
    int64_t channels = in[0]->shape.at[3]->low, filters = in[1]->shape.at[0]->low, count = 1;
    while (2 * count * channels <= run && 2 * count * filters <= WIDEST &&
           tn_is_multiple(output->at[2], 2 * count))
        count *= 2;
    if (count > 1) join_pixels(count, in, window, padding, output);
}

// ---- Of floats ----

// About how many cycles a multiprocessor takes over 64 pixels, in runs of `count`. A product takes
// 16 channels, and waits for its pixels if it has few filters. Where the weights do not stay in
// shared memory, pixels are fetched for each tap.
static double cycles_in_runs(const tn_node *conv, int64_t count) {
    enum { FETCH = 256, CYCLES_PER_CHANNEL = 8, MOST_PRODUCTS = 400, MOST_WEIGHTS = 1 << 16 };
    tn_dims kernel = conv->inputs.items[1]->shape;
    double run = (double)count, channels = (double)kernel.at[3]->low * run;
    double filters = 8 * ceil((double)kernel.at[0]->low * run / 8), padded = 8 * ceil(channels / 8);
    double taps = (double)conv->window.size[0] *
                  (double)joined_taps(conv->window.size[1], conv->sizes.items[1]->low, count);
    double products = taps * ceil(channels / 16);
    double work = products * fmax(filters / 2, 16 + filters / 4);
    if (products > MOST_PRODUCTS || products * 16 * filters > MOST_WEIGHTS)
        work = fmax(work, taps * ceil(channels / 64) * ceil(filters / WIDEST) * FETCH);
    bool is_copied =
        padded > channels || !tn_is_multiple(conv->inputs.items[0]->shape.at[2], count);
    double copied = is_copied ? channels + padded : 0;
    if (!tn_is_multiple(conv->outputs.items[0]->shape.at[2], count)) copied += 2 * filters;
    double traffic = fmax(FETCH, CYCLES_PER_CHANNEL * (padded + filters));
    return (fmax(work, traffic) + CYCLES_PER_CHANNEL * copied) / run;
}

// A longer run must gain much, and leave every multiprocessor some.
static int64_t best_run(const tn_pass *pass, const tn_node *conv) {
    enum { LONGEST_RUN = 64, MOST_FILTERS = 4096, RUNS_AT_ONCE = 16 };
    tn_dims output = conv->outputs.items[0]->shape;
    tn_dim pixels = tn_span(pass->ir, output, 0, 3);
    int64_t best = 1, most = output.at[2]->high / 2;
    if (tn_known(output.at[2], NULL))
        most = (int64_t)fmin((double)most, (double)tn_hint(pixels) * RUNS_AT_ONCE /
                                               (double)pass->target->parallelism);
    double least = cycles_in_runs(conv, 1) / 1.6;
    for (int64_t count = 2;
         count <= LONGEST_RUN && count <= most && output.at[3]->low <= MOST_FILTERS / count;
         count *= 2) {
        if (cycles_in_runs(conv, count) > least) continue;
        best = count;
        least = cycles_in_runs(conv, count) / 1.2;
    }
    return best;
}

void tn_widen_thin_windows(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node)) return;
    tn_value *y = node->outputs.items[0], **given = node->inputs.items;
    tn_value *in[3] = {given[0], given[1], node->inputs.count > 2 ? given[2] : NULL};
    tn_window window = node->window;
    tn_type storage = tn_working_type(pass, pass->target->conv_types, y->type);
    tn_codes codes;
    if (!(pass->target->joining_types & TN_TYPE_BIT(storage)) || window.groups > 1 ||
        window.stride[0] > 1 || y->fixed || in[1]->shape.at[3]->low < 1 ||
        !can_join(in, &window, node->sizes.items[1]) || tn_read_codes(in[1], &codes))
        return;
    int64_t count = best_run(pass, node);
    if (count == 1) return;
    tn_exprs padding = node->sizes;
    tn_dims shape = y->shape;
    join_pixels(count, in, &window, &padding, &shape);
    tn_value *runs =
        tn_conv(in[0], in[1], in[2], window, TN_DIMS(padding.items[0], padding.items[1]),
                tn_dims_range(shape, 1, 3));
    runs = tn_reshape(runs, tn_dims_set(y->shape, 2, tn_times(shape.at[2], count)));
    tn_replace_value(pass, y, tn_slice(runs, 2, tn_size(pass->ir, 0), y->shape.at[2]));
}

// ---- Matmuls ----

static int64_t rows_to_join(const tn_target *target, tn_value *const *in) {
    enum { MANY_ROWS = 8192, FEW_ROWS = 64, THIN = 160, SHORT = 512 };
    tn_dim rows = in[0]->shape.at[1];
    int64_t depth, width, count = 1, alignment = target->code_alignment;
    // Among floats, a zero weight would spread a NaN to the next row.
    if (!target->code_run || !tn_is_integer(in[0]->type) || !tn_is(in[0]->shape.at[0], 1) ||
        !in[1]->fixed || !tn_known(in[1]->shape.at[1], &depth) || !depth ||
        !tn_known(in[1]->shape.at[2], &width) || tn_hint(rows) < FEW_ROWS || is_slice(in[0]))
        return 1;
    while (tn_hint(rows) >= MANY_ROWS && 2 * count * depth <= target->code_run &&
           2 * count * width <= WIDEST && tn_is_multiple(rows, 2 * count))
        count *= 2;
    bool aligns = (depth % alignment && 2 * depth % alignment == 0) ||
                  (width % alignment && 2 * width % alignment == 0);
    bool is_thin = (depth <= THIN || width <= THIN) && depth <= SHORT && width <= SHORT;
    return count == 1 && aligns && is_thin && tn_is_multiple(rows, 2) ? 2 : count;
}

void tn_join_rows(const tn_target *target, tn_value *in[3], tn_dims *output) {
    tn_ir *ir = in[0]->ir;
    tn_dim count = tn_size(ir, rows_to_join(target, in)), one = tn_size(ir, 1);
    if (count == one) return;
    tn_dims shape = TN_DIMS(count, in[1]->shape.at[1], count, in[1]->shape.at[2]);
    tn_dims at = tn_axes(shape);
    tn_expr *weight = tn_load(in[1], TN_DIMS(tn_size(ir, 0), at.at[1], at.at[3]));
    tn_value *spread = tn_map(in[1]->type, shape,
                              tn_select(tn_equal(at.at[0], at.at[2]), weight, tn_like(weight, 0)));
    tn_dim rows = tn_quotient(output->at[1], count), depth = tn_span(ir, shape, 0, 2);
    *output = TN_DIMS(one, rows, tn_span(ir, shape, 2, 4));
    in[0] = tn_reshape(in[0], TN_DIMS(one, rows, depth));
    in[1] = tn_reshape(spread, TN_DIMS(one, depth, output->at[2]));
    if (in[2]) in[2] = repeated_bias(in[2], count);
}
