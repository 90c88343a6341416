// Zeros that a model puts around an image, as TensorFlow's exports and causal convolutions do,
// become the convolution's own padding. That spares a copy of the image. Taps that meet nothing but
// padding, as under a dilation that is wider than the image, are dropped.
#include "passes/pass.h"

// A GPU's copy engine takes only so much padding, and kernels are chosen by what is expected.
enum { WIDEST = 64, MOST_VARIATION = 8 };

// The part of an image that is not border, for the height and the width.
typedef struct interior {
    tn_dims axes;
    tn_dim start[2], end[2];
} interior;

// False if the condition is anything but limits on the two axes.
static bool narrow_to(interior *in, tn_expr *condition) {
    if (condition->op == TN_AND)
        return narrow_to(in, condition->args[0]) && narrow_to(in, condition->args[1]);
    if ((condition->op != TN_LESS && condition->op != TN_LESS_EQUAL) ||
        condition->args[0]->type != TN_INDEX)
        return false;
    // It holds where this is not negative.
    tn_dim slack =
        tn_plus(tn_subtract(condition->args[1], condition->args[0]), -(condition->op == TN_LESS));
    for (int k = 0; k < 2; k++) {
        tn_dim axis = in->axes.at[k + 1];
        if (axis->op != TN_AXIS) continue;
        tn_dim start = tn_subtract(axis, slack), last = tn_add(slack, axis);
        if (tn_is_symbolic(start))
            in->start[k] = tn_max(in->start[k], start);
        else if (tn_is_symbolic(last))
            in->end[k] = tn_min(in->end[k], tn_plus(last, 1));
        else
            continue;
        return true;
    }
    return false;
}

void tn_absorb_border(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node)) return;
    tn_ir *ir = pass->ir;
    tn_value *x = node->inputs.items[0];
    tn_dims shape = x->shape, at = tn_axes(shape);
    tn_expr *load = tn_load(x, at);
    if (load->op != TN_LOAD || !tn_is_map(load->value) || load->value->pinned ||
        load->value->type != x->type ||
        (pass->narrow != TN_FLOAT32 && tn_stays_float32(pass, load->value)))
        return;
    tn_expr *pixel = tn_inline(load->value, tn_load_index(load));
    interior in = {at, {tn_size(ir, 0), tn_size(ir, 0)}, {shape.at[1], shape.at[2]}};
    if (pixel->op != TN_CHOOSE || pixel->args[1]->op != TN_LOAD || !tn_is(pixel->args[2], 0) ||
        !narrow_to(&in, pixel->args[0]))
        return;

    tn_exprs padding = {0};
    for (int k = 0; k < 2; k++) {
        int64_t before, reach = (node->window.size[k] - 1) * node->window.dilation[k];
        TN_PUSH(ir->arena, padding, tn_add(node->sizes.items[k], in.start[k]));
        shape.at[k + 1] = tn_subtract(in.end[k], in.start[k]);
        tn_dim after = tn_subtract(x->shape.at[k + 1], in.end[k]);
        if (!tn_known(padding.items[k], &before) || before > reach || before > WIDEST ||
            after->high > WIDEST || after->low < after->high - MOST_VARIATION ||
            shape.at[k + 1]->low < 0)
            return;
    }
    tn_dims index = tn_axes(shape);
    for (int k = 0; k < 2; k++) index.at[k + 1] = tn_add(index.at[k + 1], in.start[k]);
    node->inputs.items[0] = tn_map(x->type, shape, tn_substitute(pixel->args[1], index));
    node->sizes = padding;
    node->border = load->value->producer->origin;
}

// The window's taps from the first that meets a pixel to the last, or up to the padding's end.
static bool find_live_taps(const tn_node *conv, int k, int64_t *first, int64_t *count) {
    int64_t before, pixels, places, dilation = conv->window.dilation[k];
    if (!tn_known(conv->sizes.items[k], &before) || before < 0 ||
        !tn_known(conv->inputs.items[0]->shape.at[k + 1], &pixels) || pixels < 1 ||
        !tn_known(conv->outputs.items[0]->shape.at[k + 1], &places) || places < 1)
        return false;
    int64_t never_passed = before - (places - 1) * conv->window.stride[k];
    int64_t last = (before + pixels - 1) / dilation;
    *first = never_passed > 0 ? (never_passed + dilation - 1) / dilation : 0;
    if (*first > before / dilation) *first = before / dilation;
    if (last >= conv->window.size[k]) last = conv->window.size[k] - 1;
    *count = last - *first + 1;
    return *count > 0 && *count < conv->window.size[k];
}

void tn_trim_window(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node) || !node->inputs.items[1]->fixed)
        return;
    tn_ir *ir = pass->ir;
    for (int k = 0; k < 2; k++) {
        int64_t first, count;
        if (!find_live_taps(node, k, &first, &count)) continue;
        node->inputs.items[1] =
            tn_slice(node->inputs.items[1], k + 1, tn_size(ir, first), tn_size(ir, count));
        node->sizes.items[k] = tn_plus(node->sizes.items[k], -first * node->window.dilation[k]);
        node->window.size[k] = count;
        if (count == 1) node->window.dilation[k] = 1;
    }
}
