// Convolutions. The primitive has two or three dimensions and its channels last; the views that
// adapt ONNX's order cancel between one convolution and the next.
#include "ops/interpolation.h"
#include "ops/window.h"

static tn_value *channels_last(tn_value *x) {
    return tn_move_axis(x, 1, x->shape.rank - 1);
}

// Weights [K, T, ..., C] as [K, ..., T * C].
static tn_value *stacked_taps(tn_value *weights) {
    int last = weights->shape.rank - 1;
    tn_value *moved = tn_move_axis(weights, 1, last - 1);
    return tn_reshape(moved,
                      tn_dims_append(tn_dims_range(moved->shape, 0, last - 1),
                                     tn_span(weights->ir, moved->shape, last - 1, last + 1)));
}

// x [..., A, B, C] as [..., A * B, C].
static tn_value *with_joined_sides(tn_value *x) {
    int side = x->shape.rank - 3;
    return tn_reshape(x, tn_dims_set(tn_dims_remove(x->shape, side), side,
                                     tn_span(x->ir, x->shape, side, side + 2)));
}

// Whether each output along a spatial axis sees just the input at its own place.
static bool is_pointwise_along(const tn_value *x, const tn_sliding *sliding, int axis) {
    return tn_is(sliding->kernel.at[axis], 1) && sliding->strides[axis] == 1 &&
           tn_is(sliding->before.at[axis], 0) && sliding->size.at[axis] == x->shape.at[axis + 1];
}

static void check_operands(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias,
                           int64_t groups) {
    if (x->shape.rank < 3 || weights->shape.rank != x->shape.rank || x->type != weights->type)
        fail(op, "%s's weights, %s %s, do not go with its input, %s %s", op->node->type,
             tn_type_name(weights->type), shape_text(weights), tn_type_name(x->type),
             shape_text(x));
    if (groups < 1 ||
        !tn_require(tn_equal(x->shape.at[1], tn_times(weights->shape.at[1], groups))) ||
        !tn_require(tn_equal(tn_remainder(weights->shape.at[0], size(op, groups)), size(op, 0))))
        fail(op, "%s's weights %s, in %lld group(s), do not fit the channels of its input %s",
             op->node->type, shape_text(weights), (long long)groups, shape_text(x));
    if (bias && bias->shape.rank != 1)
        fail(op, "%s's bias has shape %s, not one dimension", op->node->type, shape_text(bias));
    if (bias) require_equal(op, bias, 0, weights, 0);
}

static tn_dims settled_kernel(tn_lowering *op, tn_value *weights) {
    tn_dims kernel = tn_dims_range(weights->shape, 2, weights->shape.rank);
    for (int k = 0; k < kernel.rank; k++) {
        kernel.at[k] = size(op, tn_settle(kernel.at[k]));
        if (tn_is(kernel.at[k], 0))
            fail(op, "%s's weights %s are empty", op->node->type, shape_text(weights));
    }
    return kernel;
}

// Kernels are made for the weights' count of channels. Where x's depends on data, a check will tell
// that it is the same, but its strides would still be unknown.
static tn_value *with_settled_channels(tn_value *x, tn_dim channels) {
    int last = x->shape.rank - 1;
    if (x->shape.at[last] == channels || !(x->shape.at[last]->holds & TN_HAS_LATE_SYMBOL)) return x;
    tn_dims shape = tn_dims_set(x->shape, last, channels);
    return tn_map(x->type, shape, tn_load_padded(x, tn_axes(shape), tn_number(x->ir, x->type, 0)));
}

static tn_value *convolve(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias,
                          tn_sliding sliding, int64_t groups) {
    int rank = x->shape.rank - 2;
    tn_dims shape =
        tn_dims_append(tn_dims_insert(sliding.size, 0, x->shape.at[0]), weights->shape.at[0]);

    x = with_settled_channels(channels_last(x), tn_times(weights->shape.at[1], groups));
    weights = channels_last(weights);
    for (; rank > 2 && is_pointwise_along(x, &sliding, rank - 2) &&
           is_pointwise_along(x, &sliding, rank - 1);
         rank--) {
        x = with_joined_sides(x);
        weights = with_joined_sides(weights);
        sliding.size.at[rank - 2] = x->shape.at[rank - 1];
    }
    tn_slicing slicing = {0};
    for (int k = 0; k < rank - 2; k++) {
        slicing = (tn_slicing){sliding.kernel.at[k]->constant.integer,
                               sliding.strides[k],
                               sliding.dilations[k],
                               sliding.before.at[k],
                               x->shape.at[0],
                               x->shape.at[1],
                               sliding.size.at[k]};
        weights = stacked_taps(weights);
        // Stacking repeats the input only where windows overlap.
        if (k < rank - 3 || slicing.taps <= slicing.stride)
            x = tn_stacked_slices(x, slicing, groups);
    }
    if (rank == 1) {
        x = tn_reshape(x, tn_dims_insert(x->shape, 1, size(op, 1)));
        weights = tn_reshape(weights, tn_dims_insert(weights->shape, 1, size(op, 1)));
    }
    tn_window window = {{1, 1, 0}, {1, 1, 0}, {1, 1, 0}, groups};
    tn_dims padding = TN_DIMS(size(op, 0), size(op, 0)), extent = TN_DIMS(size(op, 1), size(op, 1));
    for (int to = 1, from = rank - 1; to >= 0 && from >= 0; to--, from--) {
        window.size[to] = sliding.kernel.at[from]->constant.integer;
        window.stride[to] = sliding.strides[from];
        window.dilation[to] = sliding.dilations[from];
        padding.at[to] = sliding.before.at[from];
        extent.at[to] = sliding.size.at[from];
    }
    tn_value *y = x->shape.rank > 4
                      ? tn_sliced_conv(x, weights, bias, window, padding, extent, slicing)
                      : tn_conv(x, weights, bias, window, padding, extent);
    return tn_move_axis(tn_reshape(y, shape), shape.rank - 1, 1);
}

tn_value *tn_convolve(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias) {
    int64_t groups = integer_attribute(op, "group", 1);
    check_operands(op, x, weights, bias, groups);
    return convolve(op, x, weights, bias, tn_read_window(op, x, settled_kernel(op, weights)),
                    groups);
}

static void lower_conv(tn_lowering *op) {
    output(op, 0, tn_convolve(op, input(op, 0), input(op, 1), optional_input(op, 2)));
}

// ---- Transposed ----

// Here `before` is what is cut from the front of the full result.
static tn_sliding read_transposed_window(tn_lowering *op, tn_value *x, tn_dims kernel) {
    int rank = kernel.rank;
    tn_auto_pad mode = tn_read_auto_pad(op);
    const int64_t *pads = counted_attribute(op, "pads", 2 * rank, 0);
    const int64_t *extra = counted_attribute(op, "output_padding", rank, 0);
    tn_integers wanted = integers_attribute(op, "output_shape");
    if (wanted.count > 0 && wanted.count != rank && wanted.count != rank + 2)
        fail(op, "ConvTranspose's output_shape has %d entries, not %d", wanted.count, rank);
    tn_sliding window = {kernel,
                         tn_positive_attribute(op, "strides", rank),
                         tn_positive_attribute(op, "dilations", rank),
                         kernel,
                         kernel,
                         kernel};
    for (int k = 0; k < rank; k++) {
        tn_dim extent = x->shape.at[2 + k], zero = size(op, 0);
        tn_dim reach = tn_plus(tn_times(tn_plus(kernel.at[k], -1), window.dilations[k]), 1);
        tn_dim full =
            tn_plus(tn_add(tn_times(tn_plus(extent, -1), window.strides[k]), reach), extra[k]);
        if (wanted.count > 0 || mode == TN_SAME_UPPER || mode == TN_SAME_LOWER) {
            window.size.at[k] = wanted.count > 0 ? size(op, wanted.at[wanted.count - rank + k])
                                                 : tn_times(extent, window.strides[k]);
            tn_dim total = tn_max(tn_subtract(full, window.size.at[k]), zero);
            window.before.at[k] = tn_quotient(tn_plus(total, mode != TN_SAME_UPPER), size(op, 2));
        } else {
            window.before.at[k] = mode == TN_VALID ? zero : size(op, pads[k]);
            tn_dim after = mode == TN_VALID ? zero : size(op, pads[rank + k]);
            window.size.at[k] = tn_subtract(full, tn_add(window.before.at[k], after));
        }
    }
    window.size = checked_shape(op, window.size.at, rank);
    return window;
}

// The window of the ordinary convolution that computes every phase of a transposed one.
static tn_sliding phase_window(tn_lowering *op, tn_value *x, const tn_sliding *transposed) {
    int rank = transposed->kernel.rank;
    int64_t *strides = TN_NEW(op->ir->arena, int64_t, rank),
            *dilations = TN_NEW(op->ir->arena, int64_t, rank);
    tn_sliding window = *transposed;
    for (int k = 0; k < rank; k++) {
        tn_dim stride = size(op, transposed->strides[k]), cut = transposed->before.at[k];
        tn_dim back = tn_quotient(
            tn_times(tn_plus(window.kernel.at[k], -1), transposed->dilations[k]), stride);
        strides[k] = 1;
        dilations[k] = tn_is(stride, 1) ? transposed->dilations[k] : 1;
        window.kernel.at[k] = tn_plus(tn_quotient(back, size(op, dilations[k])), 1);
        window.before.at[k] = tn_max(tn_subtract(back, tn_quotient(cut, stride)), size(op, 0));
        // Padded alike on both sides where that is enough, which is the form that libraries take.
        tn_dim skipped = tn_subtract(back, window.before.at[k]);
        tn_dim needed =
            tn_subtract(tn_ceil_quotient(tn_add(transposed->size.at[k], cut), stride), skipped);
        window.size.at[k] =
            tn_max(needed, tn_subtract(tn_add(x->shape.at[2 + k], window.before.at[k]), skipped));
    }
    window.strides = strides;
    window.dilations = dilations;
    return window;
}

// Weights [C, M / groups, kernel...] as those of the convolution with that window, whose output
// channels are `channels`: [groups, phases, M / groups].
static tn_value *phase_weights(tn_value *weights, const tn_sliding *transposed,
                               const tn_sliding *window, tn_dims channels, tn_dims phases) {
    tn_ir *ir = weights->ir;
    tn_dim width = tn_quotient(weights->shape.at[0], channels.at[0]);
    tn_dims shape = tn_dims_join(TN_DIMS(tn_volume(ir, channels), width), window->kernel);
    tn_dims at = tn_axes(shape), channel = tn_unflatten(at.at[0], channels);
    tn_dims phase = tn_unflatten(channel.at[1], phases);
    tn_dims index = TN_DIMS(tn_add(tn_multiply(channel.at[0], width), at.at[1]), channel.at[2]);
    tn_expr *present = tn_boolean(ir, true);
    for (int k = 0; k < phases.rank; k++) {
        tn_dim back = tn_times(tn_subtract(tn_plus(window->kernel.at[k], -1), at.at[2 + k]),
                               window->dilations[k]);
        tn_dim offset = tn_add(phase.at[k], tn_multiply(back, phases.at[k]));
        tn_dim dilation = tn_size(ir, transposed->dilations[k]);
        index = tn_dims_append(index, tn_quotient(offset, dilation));
        present = tn_and(present, tn_equal(tn_remainder(offset, dilation), tn_size(ir, 0)));
    }
    tn_expr *zero = tn_number(ir, weights->type, 0);
    return tn_map(weights->type, shape,
                  tn_select(present, tn_load_padded(weights, index, zero), zero));
}

// The outputs whose positions are equal modulo the stride, a phase, meet the same taps of the
// kernel. So one ordinary convolution computes them all, with output channels for each phase, and
// no zero is ever put between the inputs.
static void lower_conv_transpose(tn_lowering *op) {
    tn_ir *ir = op->ir;
    tn_value *x = input_of_rank(op, 0, 3, TN_MAX_RANK), *bias = optional_input(op, 2);
    tn_value *weights = input_of_rank(op, 1, x->shape.rank, x->shape.rank);
    int64_t groups = integer_attribute(op, "group", 1);
    require_equal(op, x, 1, weights, 0);
    if (groups < 1) fail(op, "ConvTranspose has %lld groups", (long long)groups);
    tn_sliding transposed = read_transposed_window(op, x, settled_kernel(op, weights));
    tn_sliding window = phase_window(op, x, &transposed);
    tn_dims phases = transposed.kernel;
    for (int k = 0; k < phases.rank; k++) phases.at[k] = size(op, transposed.strides[k]);
    tn_dims channels = TN_DIMS(size(op, groups), tn_volume(ir, phases), weights->shape.at[1]);
    tn_dims shape =
        tn_dims_join(TN_DIMS(x->shape.at[0], tn_times(channels.at[2], groups)), transposed.size);

    if (bias) {
        tn_demand(tn_equal(input_of_rank(op, 2, 1, 1)->shape.at[0], shape.at[1]),
                  "ConvTranspose's bias %s does not fit its output %s", shape_text(bias),
                  tn_shape_text(ir, shape));
        bias = tn_expand(tn_reshape(bias, tn_dims_set(channels, 1, size(op, 1))), channels);
        bias = tn_reshape(bias, TN_DIMS(tn_volume(ir, channels)));
    }
    weights = phase_weights(weights, &transposed, &window, channels, phases);
    check_operands(op, x, weights, bias, groups);
    tn_value *y = convolve(op, x, weights, bias, window, groups);

    tn_dims index = tn_axes(shape), phase = phases;
    for (int k = 0; k < phases.rank; k++) {
        tn_dim position = tn_add(index.at[2 + k], transposed.before.at[k]);
        tn_dim back = tn_times(tn_plus(window.kernel.at[k], -1), window.dilations[k]);
        phase.at[k] = tn_remainder(position, phases.at[k]);
        index.at[2 + k] =
            tn_add(tn_quotient(position, phases.at[k]), tn_subtract(window.before.at[k], back));
    }
    tn_dims channel = tn_unflatten(index.at[1], tn_dims_remove(channels, 1));
    index.at[1] =
        tn_flatten(ir, tn_dims_insert(channel, 1, tn_flatten(ir, phase, phases)), channels);
    output(op, 0, tn_map(x->type, shape, tn_load(y, index)));
}

// ---- Deformable ----

// An input with `each` channels for every offset group and tap, at every output position.
static tn_value *per_tap(tn_lowering *op, int position, tn_value *x, const tn_sliding *window,
                         tn_dim each) {
    tn_value *given = input_of_rank(op, position, x->shape.rank, x->shape.rank);
    tn_dims shape =
        tn_dims_join(TN_DIMS(x->shape.at[0], tn_multiply(each, tn_volume(op->ir, window->kernel))),
                     window->size);
    for (int k = 0; k < shape.rank; k++)
        tn_demand(tn_equal(given->shape.at[k], shape.at[k]),
                  "DeformConv's input %d has shape %s, not %s", position, shape_text(given),
                  tn_shape_text(op->ir, shape));
    return given;
}

// What each tap sees, as [groups, N, output positions, taps, C / groups].
static tn_value *deformed_samples(tn_lowering *op, tn_value *x, const tn_sliding *window,
                                  int64_t groups) {
    tn_ir *ir = op->ir;
    int rank = window->kernel.rank;
    int64_t count = integer_attribute(op, "offset_group", 1);
    tn_dim fields = size(op, count), channels = x->shape.at[1],
           area = tn_volume(ir, window->kernel);
    if (count < 1 || !tn_require(tn_equal(tn_remainder(channels, fields), size(op, 0))))
        fail(op, "DeformConv cannot split %s into %lld offset groups", shape_text(x),
             (long long)count);
    tn_demand(tn_less(size(op, 0), tn_span(ir, x->shape, 2, rank + 2)),
              "DeformConv samples an input of shape %s, which is empty", shape_text(x));
    tn_value *offsets = per_tap(op, 2, x, window, tn_times(fields, rank));

    tn_dims shape = TN_DIMS(size(op, groups), x->shape.at[0], tn_volume(ir, window->size), area,
                            tn_quotient(channels, size(op, groups)));
    tn_dims at = tn_axes(shape), place = tn_unflatten(at.at[2], window->size);
    tn_dim channel = tn_add(tn_multiply(at.at[0], shape.at[4]), at.at[4]);
    tn_dim field = tn_quotient(channel, tn_max(tn_quotient(channels, fields), size(op, 1)));
    tn_dim tap = tn_add(tn_multiply(field, area), at.at[3]);
    tn_dims regular = tn_window_position(window, place, tn_unflatten(at.at[3], window->kernel));
    tn_taps taps[TN_MAX_RANK];
    for (int k = 0; k < rank; k++) {
        tn_expr *offset = tn_load(
            offsets, tn_dims_join(TN_DIMS(at.at[1], tn_plus(tn_times(tap, rank), k)), place));
        tn_expr *position = tn_add(tn_cast(regular.at[k], offset->type), offset);
        taps[k] = tn_pad_with_zeros(tn_linear_taps(2 + k, position), x->shape.at[2 + k]);
    }
    tn_expr *sample =
        tn_interpolate(tn_stored_along(x, 1, TN_ARRANGED_OPERAND),
                       tn_dims_join(TN_DIMS(at.at[1], channel), place), taps, rank, TN_ADD);
    if (optional_input(op, 4))
        sample = tn_multiply(sample, tn_load(per_tap(op, 4, x, window, fields),
                                             tn_dims_join(TN_DIMS(at.at[1], tap), place)));
    return tn_pinned_copy(tn_map(x->type, shape, sample), x->type);
}

static void lower_deform_conv(tn_lowering *op) {
    tn_ir *ir = op->ir;
    tn_value *x = input(op, 0), *weights = input(op, 1), *bias = optional_input(op, 3);
    int64_t groups = integer_attribute(op, "group", 1);
    check_operands(op, x, weights, bias, groups);
    tn_sliding window = tn_read_window(op, x, settled_kernel(op, weights));
    tn_value *samples = deformed_samples(op, x, &window, groups);
    tn_dim depth = tn_span(ir, samples->shape, 3, 5),
           width = tn_quotient(weights->shape.at[0], size(op, groups));
    tn_value *rows =
        tn_reshape(samples, TN_DIMS(size(op, groups), tn_span(ir, samples->shape, 1, 3), depth));
    tn_value *columns = tn_move_axis(
        tn_reshape(channels_last(weights), TN_DIMS(size(op, groups), width, depth)), 1, 2);
    tn_value *product = tn_matmul(rows, columns);

    tn_dims places = tn_dims_insert(window.size, 0, x->shape.at[0]);
    tn_dims shape = tn_dims_insert(places, 1, weights->shape.at[0]), at = tn_axes(shape);
    tn_dims channel = tn_unflatten(at.at[1], TN_DIMS(size(op, groups), width));
    tn_expr *y =
        tn_load(product, tn_dims_insert(channel, 1, tn_flatten(ir, tn_dims_remove(at, 1), places)));
    if (bias) y = tn_add(y, tn_load(bias, TN_DIMS(at.at[1])));
    output(op, 0, tn_map(x->type, shape, y));
}

// ---- Causal ----

// Each channel has a few taps of its own, so this is a reduce and not a matrix product.
static void lower_causal_conv(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 3, 3), *weights = input_of_rank(op, 1, 3, 3);
    require_equal(op, x, 1, weights, 0);
    int64_t dilation = integer_attribute(op, "dilation", 1);
    if (dilation < 1 || !tn_require(tn_equal(weights->shape.at[1], size(op, 1))))
        fail(op, "%s needs a positive dilation and weights [channels, 1, taps]", op->node->type);
    tn_dim taps = settled_kernel(op, weights).at[0],
           history = tn_times(tn_plus(taps, -1), dilation);
    tn_dims state = tn_dims_set(x->shape, 2, history);
    tn_expr *past = optional_input(op, 3) ? load_stretched(op, input(op, 3), state)
                                          : tn_number(op->ir, x->type, 0);
    tn_value *whole = tn_concat((tn_value *[]){tn_map(x->type, state, past), x}, 2, 2);

    tn_dims at = tn_axes(x->shape);
    tn_dim tap = tn_fresh_axis(taps);
    tn_expr *seen = tn_load(whole, tn_dims_set(at, 2, tn_add(at.at[2], tn_times(tap, dilation))));
    tn_expr *y = tn_reduce(
        TN_ADD, tap, tn_multiply(seen, tn_load(weights, TN_DIMS(at.at[1], size(op, 0), tap))));
    if (optional_input(op, 2)) {
        require_equal(op, input_of_rank(op, 2, 1, 1), 0, x, 1);
        y = tn_add(y, tn_load(input(op, 2), TN_DIMS(at.at[1])));
    }
    if (choice_attribute(op, "activation", (const char *[]){"none", "silu", "swish", NULL}))
        y = tn_multiply(y, tn_sigmoid(y));
    output(op, 0, tn_map(x->type, x->shape, y));
    output(op, 1, tn_slice(whole, 2, x->shape.at[2], history));
}

const tn_operator tn_convolution_operators[] = {
    {"CausalConvWithState", lower_causal_conv, 0},
    {"Conv", lower_conv, 0},
    {"ConvTranspose", lower_conv_transpose, 0},
    {"DeformConv", lower_deform_conv, 0},
    {0},
};
