// Tensor cores read whole chunks of channels, so any other count of them would be copied and padded
// before each product. Instead, the product that makes them gets further filters of zeros, and the
// maps between the two keep those channels at zero. Whatever else reads such a value takes a slice.
#include "passes/pass.h"

enum { MOST_READERS = 32 }; // that a search for the next product looks at

// The last that is longer than 1, since a pooled image may keep its two sides after its channels.
static int channel_axis(const tn_value *x) {
    int axis = x->shape.rank - 1;
    while (axis > 0 && tn_is(x->shape.at[axis], 1)) axis--;
    return axis;
}

static tn_dim channels_of(const tn_value *x) {
    return x->shape.at[channel_axis(x)];
}

static bool is_ragged(const tn_pass *pass, const tn_value *x) {
    return x->shape.rank > 1 && !x->fixed && tn_is_float(x->type) &&
           tn_known(channels_of(x), NULL) && channels_of(x)->low > 1 &&
           !tn_is_multiple(channels_of(x), pass->target->alignment);
}

static tn_dims wide_shape(const tn_pass *pass, const tn_value *x) {
    tn_dim chunks = tn_ceil_quotient(channels_of(x), tn_size(pass->ir, pass->target->alignment));
    return tn_dims_set(x->shape, channel_axis(x), tn_times(chunks, pass->target->alignment));
}

// `body` is over x's wide shape. The pass's table has the true count of each wide value's channels.
static void replace_by_slice(tn_pass *pass, tn_value *x, tn_expr *body) {
    tn_dims shape = wide_shape(pass, x);
    tn_expr *is_real = tn_less(tn_axes(shape).at[channel_axis(x)], channels_of(x));
    tn_value *wide = tn_map(x->type, shape, tn_select(is_real, body, tn_like(body, 0)));
    wide->storage = x->storage;
    wide->origin = x->origin;
    tn_pointer_set(tn_pass_table(pass), wide, channels_of(x));
    tn_replace_value(pass, x,
                     tn_slice(wide, channel_axis(x), tn_size(pass->ir, 0), channels_of(x)));
}

// Whether a map's load takes each channel from the same one of its value.
static bool keeps_channel(tn_expr *load, const tn_value *map) {
    tn_dim channel = tn_axes(map->shape).at[channel_axis(map)];
    int own = channel_axis(load->value);
    for (int k = 0; k < load->count; k++)
        if (k == own ? load->args[k] != channel : load->args[k]->axes & channel->axes) return false;
    return load->count;
}

static bool is_wide_for(tn_pass *pass, const tn_value *x, const tn_value *map) {
    return tn_pointer_get(tn_pass_table(pass), x) == channels_of(map);
}

static bool loads_wide(tn_pass *pass, tn_expr *load, const tn_value *map) {
    return load->op == TN_LOAD && is_wide_for(pass, load->value, map) && keeps_channel(load, map);
}

// ---- Products ----

static bool can_widen(const tn_node *node) {
    if (!node || (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) ||
        node->group)
        return false;
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    const tn_value *result = node->outputs.items[0];
    return tn_is_float(result->type) && tn_type_bits(result->storage) == 16 && !result->fixed &&
           node->inputs.items[0]->type == result->type &&
           (node->primitive == TN_MATMUL_NODE ? tn_is(result->shape.at[0], 1)
                                              : node->window.groups == 1 || tn_is_depthwise(node));
}

// Whether a product reads its channels, directly or through maps.
static bool feeds_a_product(const tn_pass *pass, const tn_value *x, int *budget) {
    tn_nodes readers = tn_readers(pass, x);
    for (int r = 0; r < readers.count && --*budget > 0; r++) {
        const tn_node *reader = readers.items[r];
        if (can_widen(reader)) return true;
        if (!reader || reader->primitive != TN_MAP_NODE) continue;
        const tn_value *y = reader->outputs.items[0];
        if (y->pinned || !is_ragged(pass, y) || channels_of(y) != channels_of(x)) continue;
        tn_exprs loads = tn_loads(reader->body);
        bool follows = false;
        for (int i = 0; i < loads.count; i++)
            follows |= loads.items[i]->value == x && keeps_channel(loads.items[i], y);
        if (follows && feeds_a_product(pass, y, budget)) return true;
    }
    return false;
}

static bool ends_ragged(const tn_pass *pass, const tn_value *x) {
    return is_ragged(pass, x) && channel_axis(x) == x->shape.rank - 1;
}

// The operand with its zeros, if it is a slice of a wide value. Else NULL.
static tn_value *wide_operand(tn_pass *pass, tn_value *x) {
    if (!ends_ragged(pass, x) || !tn_is_transparent(x) || !loads_wide(pass, x->producer->body, x))
        return NULL;
    tn_expr *load = x->producer->body;
    tn_dims shape = wide_shape(pass, x), at = tn_axes(shape);
    tn_dims index = tn_dims_set(tn_load_index(load), channel_axis(load->value), at.at[at.rank - 1]);
    return tn_map(x->type, shape, tn_load(load->value, index));
}

static void widen_product(tn_pass *pass, tn_node *node) {
    tn_value *result = node->outputs.items[0], *operand = wide_operand(pass, node->inputs.items[0]);
    bool is_conv = node->primitive == TN_CONV_NODE, depthwise = is_conv && node->window.groups > 1;
    int alignment = pass->target->alignment, budget = MOST_READERS;
    if (operand && !depthwise) {
        node->inputs.items[0] = operand;
        node->inputs.items[1] =
            tn_padded_to_multiple(node->inputs.items[1], is_conv ? 3 : 1, alignment);
    }
    if (depthwise ? !operand
                  : !ends_ragged(pass, result) || !feeds_a_product(pass, result, &budget))
        return;
    tn_dims shape = wide_shape(pass, result);
    tn_value *in[3] = {depthwise ? operand : node->inputs.items[0]};
    for (int i = 1; i < node->inputs.count; i++)
        in[i] = tn_padded_to_multiple(node->inputs.items[i], i == 1 && !is_conv ? 2 : 0, alignment);
    tn_node *wide = tn_clone_node(pass->ir, node);
    for (int i = 0; i < node->inputs.count; i++) wide->inputs.items[i] = in[i];
    if (depthwise) wide->window.groups = tn_hint(shape.at[3]);
    // Even a filter of zeros makes NaN of an infinity.
    tn_value *sums = tn_new_output(pass->ir, wide, result->type, shape);
    sums->storage = result->storage;
    replace_by_slice(pass, result, tn_load(sums, tn_axes(shape)));
}

// ---- Maps ----

typedef struct widening {
    tn_pass *pass;
    const tn_value *map;
    tn_dim channel, within; // among the wide ones; and the nearest of the map's own
} widening;

static tn_expr *unclamp(void *state, tn_expr *x) {
    const widening *w = state;
    if (x->op != TN_LOAD || !is_wide_for(w->pass, x->value, w->map)) return x;
    int axis = channel_axis(x->value);
    if (x->args[axis] != w->within) return x;
    return tn_load(x->value, tn_dims_set(tn_load_index(x), axis, w->channel));
}

static void widen_map(tn_pass *pass, const tn_node *node) {
    tn_value *map = node->outputs.items[0];
    if (!is_ragged(pass, map) || map->pinned || tn_is_transparent(map)) return;
    tn_exprs loads = tn_loads(node->body);
    int64_t largest = 0;
    for (int i = 0; i < loads.count; i++) {
        int64_t size = tn_hint(tn_volume(pass->ir, loads.items[i]->value->shape));
        if (loads_wide(pass, loads.items[i], map) && size > largest) largest = size;
    }
    // One that spreads a few wide values over many places is padded only if that is of use.
    int budget = MOST_READERS;
    bool spreads = tn_hint(tn_volume(pass->ir, map->shape)) > largest;
    if (!largest || (spreads && !feeds_a_product(pass, map, &budget))) return;
    tn_dims at = tn_axes(wide_shape(pass, map));
    tn_dim channel = at.at[channel_axis(map)];
    widening w = {pass, map, channel, tn_min(channel, tn_plus(channels_of(map), -1))};
    tn_expr *body =
        tn_rewrite(tn_substitute(node->body, tn_dims_set(at, channel_axis(map), w.within)),
                   TN_HAS_LOAD, unclamp, &w);
    replace_by_slice(pass, map, body);
}

void tn_widen_channels(tn_pass *pass, tn_node *node) {
    if (can_widen(node)) widen_product(pass, node);
    if (node->primitive == TN_MAP_NODE) widen_map(pass, node);
}
