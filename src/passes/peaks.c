// Takes the maximum of dequantised integers among their codes, and dequantises that alone. Each
// operation in between keeps the order of its operands, so the result has the same bits.
#include <math.h>

#include "passes/pass.h"

enum { MOST_LINKS = 16 };

// The operations between a load of codes and what is reduced, outermost first.
typedef struct chain {
    tn_expr *links[MOST_LINKS];
    int count;
    tn_type type; // of the codes
} chain;

static bool keeps_order(tn_expr *x) {
    if (x->op == TN_NARROW) return tn_is_float(x->type) && tn_type_bits((tn_type)x->detail) == 16;
    if (x->op == TN_CAST)
        return tn_is_integer(x->args[0]->type) && (x->type == TN_INT32 || x->type == TN_FLOAT32);
    if ((x->op != TN_ADD && x->op != TN_SUBTRACT && x->op != TN_MULTIPLY) ||
        x->args[1]->op != TN_CONSTANT)
        return false;
    tn_expr *other = x->args[1];
    if (x->type == TN_INT32) return x->op != TN_MULTIPLY && other->low > -256 && other->high < 256;
    return x->type == TN_FLOAT32 && isfinite(other->constant.real) &&
           (x->op != TN_MULTIPLY || other->constant.real > 0);
}

// The load of 8-bit integers at the chain's end; or NULL.
static tn_expr *follow(tn_expr *x, chain *c) {
    for (int steps = 0; steps < MOST_LINKS; steps++) {
        if (x->op == TN_LOAD && (x->value->type == TN_INT8 || x->value->type == TN_UINT8)) return x;
        if (x->op == TN_LOAD && tn_is_map(x->value) && !x->value->pinned) {
            x = tn_inline(x->value, tn_load_index(x));
        } else if (keeps_order(x)) {
            c->links[c->count++] = x;
            x = x->args[0];
        } else {
            break;
        }
    }
    return NULL;
}

// x with int32 codes in the place of their values, and `none` for padding; or NULL.
static tn_expr *among_codes(tn_expr *x, tn_expr *none, chain *c) {
    if (x->op == TN_REDUCE) {
        tn_expr *body = x->detail == TN_MAX ? among_codes(x->args[1], none, c) : NULL;
        return body ? tn_reduce(TN_MAX, x->args[0], body) : NULL;
    }
    bool padded = x->op == TN_CHOOSE && tn_is(x->args[2], -INFINITY);
    tn_expr *load = follow(padded ? x->args[1] : x, c);
    if (!load) return NULL;
    c->type = load->value->type;
    return padded ? tn_choose(x->args[0], tn_cast(load, TN_INT32), none) : tn_cast(load, TN_INT32);
}

static tn_expr *dequantized(const chain *c, tn_expr *x) {
    for (int i = c->count - 1; i >= 0; i--) {
        tn_expr *link = c->links[i];
        x = link->op == TN_CAST     ? tn_cast(x, link->type)
            : link->op == TN_NARROW ? tn_narrow(x, (tn_type)link->detail, link->saturate)
                                    : tn_binary(link->op, x, link->args[1]);
    }
    return x;
}

// Whether the middle of every window is on the image.
static bool is_never_empty(tn_expr *x) {
    if (x->op != TN_REDUCE) return x->op != TN_CHOOSE && x->op != TN_CONSTANT;
    tn_dim axis = x->args[0];
    int64_t taps;
    return tn_known(axis->args[0], &taps) && taps > 0 &&
           is_never_empty(tn_replace_axis(x->args[1], axis, tn_size(x->ir, (taps - 1) / 2)));
}

void tn_pool_codes(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE ||
        node->body->type != TN_FLOAT32)
        return;
    tn_value *output = node->outputs.items[0];
    tn_expr *none = tn_identity(pass->ir, TN_MAX, TN_INT32);
    chain c = {0};
    tn_expr *body = output->pinned ? NULL : among_codes(node->body, none, &c);
    if (!body) return;
    tn_dims at = tn_axes(output->shape);
    tn_value *peaks = tn_map(TN_INT32, output->shape, body);
    tn_expr *x;
    if (is_never_empty(body)) {
        peaks = tn_map(c.type, output->shape, tn_cast(tn_load(peaks, at), c.type));
        x = dequantized(&c, tn_load(peaks, at));
    } else {
        // A window that holds only padding gives the code below the least.
        peaks->high = tn_integer_max(c.type);
        none = tn_integer(pass->ir, TN_INT32, tn_integer_min(c.type) - 1);
        tn_expr *peak =
            tn_load(tn_map(TN_INT32, output->shape, tn_max(tn_load(peaks, at), none)), at);
        x = dequantized(&c, peak);
        x = tn_select(tn_equal(peak, none), tn_like(x, -INFINITY), x);
    }
    tn_replace_value(pass, output, tn_map(output->type, output->shape, x));
}
