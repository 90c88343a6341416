// A squeeze-and-excitation block scales each image's channels, and then mixes them. Where an image
// has many more pixels than there are filters, its own copy of the weights is scaled instead.
#include <math.h>

#include "passes/codes.h"

enum { PIXELS_FOR_A_FILTER = 4, FEWEST_PIXELS = 512 };

// The left operand is pixels times gains.
typedef struct excitation {
    tn_dims shape;         // images, pixels, channels
    tn_expr *pixel, *gain; // loads, over that shape's axes
} excitation;

typedef struct interval {
    double low, high;
} interval;

// As far as the usual spellings of a sigmoid and of a hard one show it.
static interval range_of(tn_expr *x, int depth) {
    interval any = {-INFINITY, INFINITY};
    if (!tn_is_float(x->type) || !depth--) return any;
    if (x->op == TN_CONSTANT) return (interval){x->constant.real, x->constant.real};
    if (x->op == TN_EXP) return (interval){0, INFINITY};
    if (x->op == TN_NARROW) return range_of(x->args[0], depth);
    if (x->op == TN_LOAD)
        return tn_is_map(x->value) ? range_of(x->value->producer->body, depth) : any;
    if (x->op < TN_ADD || x->op > TN_MAX) return any;
    interval a = range_of(x->args[0], depth), b = range_of(x->args[1], depth);
    switch (x->op) {
    case TN_ADD: return (interval){a.low + b.low, a.high + b.high};
    case TN_MIN: return (interval){fmin(a.low, b.low), fmin(a.high, b.high)};
    case TN_MAX: return (interval){fmax(a.low, b.low), fmax(a.high, b.high)};
    case TN_MULTIPLY: return a.low >= 0 && b.low >= 0 ? (interval){0, a.high * b.high} : any;
    case TN_DIVIDE: return a.low >= 0 && b.low > 0 ? (interval){0, a.high / b.low} : any;
    default: return any;
    }
}

// Any other gain may be far from the weights' size, where the image times it is not.
static bool is_gate(const tn_pass *pass, tn_expr *gain) {
    enum { DEEPEST = 8 };
    interval range = range_of(gain, DEEPEST);
    return range.low >= 0 && range.high > 0.5 && range.high < 1.01 &&
           !tn_stays_float32(pass, gain->value);
}

// Whether the rows that share a gain are runs of equal length.
static bool find_images(excitation *e, tn_expr *element, tn_dims operand, int side) {
    tn_ir *ir = element->ir;
    tn_expr *gain = element->args[side];
    if (gain->op != TN_LOAD || gain->value->fixed || element->args[1 - side]->op != TN_LOAD)
        return false;
    tn_dim images = tn_exact_quotient(tn_volume(ir, gain->value->shape), operand.at[2]);
    tn_dim pixels = images && images->high > 0 ? tn_exact_quotient(operand.at[1], images) : NULL;
    if (!pixels || tn_hint(pixels) < FEWEST_PIXELS) return false;
    e->shape = TN_DIMS(images, pixels, operand.at[2]);
    tn_dims at = tn_axes(e->shape);
    tn_dims index =
        TN_DIMS(tn_size(ir, 0), tn_add(tn_multiply(at.at[0], pixels), at.at[1]), at.at[2]);
    e->gain = tn_substitute(gain, index);
    e->pixel = tn_substitute(element->args[1 - side], index);
    return !(e->gain->axes & TN_AXIS_BIT(1)) && e->gain->op == TN_LOAD && e->pixel->op == TN_LOAD;
}

static bool recognize(const tn_pass *pass, tn_value *a, excitation *e) {
    tn_expr *load = tn_load(a, tn_axes(a->shape));
    const tn_value *scaled = load->op == TN_LOAD ? load->value : NULL;
    if (!scaled || !tn_is_map(scaled) || scaled->pinned || scaled->type != a->type ||
        scaled->producer->body->op != TN_MULTIPLY || tn_readers(pass, scaled).count != 1 ||
        tn_readers(pass, a).count != 1 || tn_stays_float32(pass, scaled))
        return false;
    tn_expr *element = tn_inline(load->value, tn_load_index(load));
    return element->op == TN_MULTIPLY &&
           (find_images(e, element, a->shape, 1) || find_images(e, element, a->shape, 0)) &&
           is_gate(pass, e->gain);
}

// Whether the pixels are stored in any case, as the matmul reads them.
static bool lie_ready(const tn_pass *pass, const excitation *e, const tn_value *pixels) {
    const tn_value *source = e->pixel->value;
    return source->producer && source->type == pixels->type && !source->fixed &&
           !tn_stays_float32(pass, source) && tn_readers(pass, source).count > 1 &&
           (pixels == source || tn_dense_source(pixels) == source);
}

void tn_excite_weights(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE) return;
    tn_value **in = node->inputs.items, *old = node->outputs.items[0];
    tn_type storage = tn_working_type(pass, pass->target->matmul_types, old->type);
    int alignment = pass->target->alignment;
    excitation e;
    tn_codes codes;
    // Ragged channels are better padded in weights that are fixed.
    if (!storage || tn_type_bits(storage) != 16 || !tn_is_tiled(pass->target, storage) ||
        !in[1]->fixed || !tn_is(old->shape.at[0], 1) || in[0]->type != old->type ||
        !tn_is_multiple(in[1]->shape.at[1], alignment) ||
        !tn_is_multiple(in[1]->shape.at[2], alignment) || !recognize(pass, in[0], &e) ||
        tn_hint(e.shape.at[1]) / PIXELS_FOR_A_FILTER < tn_hint(old->shape.at[2]) ||
        tn_read_weights(in[1], &codes))
        return;
    tn_value *pixels = tn_map(old->type, e.shape, e.pixel);
    if (!lie_ready(pass, &e, pixels)) return;

    tn_dims shape = tn_dims_set(e.shape, 1, old->shape.at[2]), at = tn_axes(shape);
    tn_expr *weight = tn_load(in[1], TN_DIMS(tn_size(pass->ir, 0), at.at[2], at.at[1]));
    tn_value *weights =
        tn_pinned_copy(tn_map(old->type, shape, tn_multiply(weight, e.gain)), storage);
    weights = tn_move_axis(weights, 1, 2);
    tn_node *clone = tn_clone_node(pass->ir, node);
    clone->inputs.items[0] = pixels;
    clone->inputs.items[1] = weights;
    tn_value *product =
        tn_new_output(pass->ir, clone, old->type, tn_dims_set(e.shape, 2, old->shape.at[2]));
    product->origin = old->origin;
    tn_replace_value(pass, old, tn_reshape(product, old->shape));
}
