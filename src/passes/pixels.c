// A GPU's copy engine takes as long over a pixel of 16 bytes as over one of 128. So a convolution
// with few channels takes several neighbouring pixels as one, in its input and in its output alike,
// and a matmul of codes does so with short rows. No data moves; the weights grow, by zeros, and
// tensor cores have the time for those.
#include "passes/codes.h"

enum { WIDEST = 256 }; // output channels, beyond which the zeros cost more than the copies

// Such a value is read where it lies, unless it is joined.
static bool is_slice(tn_value *x) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    return load->op == TN_LOAD &&
           tn_volume(x->ir, load->value->shape) != tn_volume(x->ir, x->shape);
}

static tn_value *repeated_bias(tn_value *bias, tn_dim count) {
    tn_dims shape = TN_DIMS(count, bias->shape.at[0]);
    return tn_pinned_copy(tn_reshape(tn_expand(bias, shape), TN_DIMS(tn_volume(bias->ir, shape))),
                          bias->type);
}

// ---- Convolutions ----

static int64_t pixels_to_join(int run, tn_value *const *in, const tn_window *window, tn_dim width) {
    int64_t channels, filters, count = 1;
    if (!tn_known(in[0]->shape.at[3], &channels) || !tn_known(in[1]->shape.at[0], &filters) ||
        !in[1]->fixed || window->stride[1] != 1 || window->dilation[1] != 1 ||
        window->size[1] == 1 || is_slice(in[0]))
        return 1;
    while (2 * count * channels <= run && 2 * count * filters <= WIDEST &&
           tn_is_multiple(width, 2 * count))
        count *= 2;
    return count;
}

void tn_join_pixels(int run, tn_value *in[3], tn_window *window, tn_exprs *padding,
                    tn_dims *output) {
    tn_ir *ir = in[0]->ir;
    int64_t count = pixels_to_join(run, in, window, output->at[2]), left;
    if (count == 1 || !tn_known(padding->items[1], &left) || left < 0 || left >= window->size[1])
        return;
    int64_t joined_left = (left + count - 1) / count;
    window->size[1] = joined_left + (count + window->size[1] - 2 - left) / count + 1;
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
    output->at[2] = tn_quotient(output->at[2], pixels);
    output->at[3] = filters;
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
