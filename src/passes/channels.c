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

static bool can_pad(const tn_value *x) {
    return x->shape.rank > 1 && !x->fixed && tn_known(channels_of(x), NULL) &&
           channels_of(x)->low > 1;
}

static bool is_codes(const tn_value *x) {
    return tn_type_bits(x->type) == 8 && x->type != TN_BOOL;
}

static tn_dims wide_shape(const tn_value *x, int64_t width) {
    return tn_dims_set(x->shape, channel_axis(x), tn_size(x->ir, width));
}

// Fusion repeats a bare dequantiser in each reader, and each of those clears the padding itself.
static bool needs_no_zeros(const tn_pass *pass, const tn_value *x) {
    tn_exprs loads = tn_is_map(x) ? tn_loads(x->producer->body) : (tn_exprs){0};
    if (loads.count != 1 || !is_codes(loads.items[0]->value) || is_codes(x)) return false;
    tn_nodes readers = tn_readers(pass, x);
    for (int r = 0; r < readers.count; r++) {
        const tn_node *reader = readers.items[r];
        if (!reader || reader->primitive != TN_MAP_NODE ||
            tn_is_transparent(reader->outputs.items[0]))
            return false;
    }
    return true;
}

// `body` is over x's wide shape. The pass's table has the true count of each wide value's channels.
static void replace_by_slice(tn_pass *pass, tn_value *x, int64_t width, tn_expr *body) {
    tn_dims shape = wide_shape(x, width);
    tn_expr *is_real = tn_less(tn_axes(shape).at[channel_axis(x)], channels_of(x));
    if (!needs_no_zeros(pass, x)) body = tn_select(is_real, body, tn_like(body, 0));
    tn_value *wide = tn_map(x->type, shape, body);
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

static bool can_widen(const tn_pass *pass, const tn_node *node) {
    if (!node || !tn_is_product_node(node) || node->packing.group) return false;
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    const tn_value *result = node->outputs.items[0];
    bool of_floats = tn_is_float(result->type) && tn_is_tiled(pass->target, result->storage) &&
                     node->inputs.items[0]->type == result->type;
    if (result->fixed || !(of_floats || tn_multiplies_codes(node))) return false;
    return node->primitive == TN_MATMUL_NODE
               ? tn_is(result->shape.at[0], 1)
               : node->window.groups == 1 || (of_floats && tn_is_depthwise(node));
}

// A product of codes has had its operand padded already. For such a map, the load of its `count`
// true channels; else NULL.
static tn_expr *padded_load(const tn_node *node, tn_dim count) {
    const tn_value *map = node->outputs.items[0];
    tn_expr *body = node->body;
    bool pads = is_codes(map) && can_pad(map) && !map->pinned && body->op == TN_CHOOSE &&
                body->args[0] == tn_less(tn_axes(map->shape).at[channel_axis(map)], count) &&
                body->args[1]->op == TN_LOAD && body->args[1]->value->type == map->type &&
                tn_is(body->args[2], 0) && keeps_channel(body->args[1], map);
    return pads ? body->args[1] : NULL;
}

static bool follows(const tn_node *reader, const tn_value *x) {
    const tn_value *y = reader->outputs.items[0];
    if (y->pinned || !can_pad(y) || channels_of(y) != channels_of(x) ||
        !(tn_is_float(y->type) || is_codes(y)))
        return false;
    tn_exprs loads = tn_loads(reader->body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value == x && keeps_channel(loads.items[i], y)) return true;
    return false;
}

static bool reduces_channels(const tn_node *reader, const tn_value *x) {
    if (!reader || reader->primitive != TN_MAP_NODE || reader->body->op != TN_REDUCE) return false;
    tn_exprs loads = tn_loads(reader->body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value == x &&
            loads.items[i]->args[channel_axis(x)] == reader->body->args[0])
            return true;
    return false;
}

// The most channels that a product wants of x, directly or through maps. Behind a softmax or a
// norm, a product of codes does not count: the quantiser's step is there in any case.
static int64_t search_width(const tn_pass *pass, const tn_value *x, bool for_codes, int *budget) {
    tn_nodes readers = tn_readers(pass, x);
    int64_t count = channels_of(x)->low, most = count, alignment = pass->target->alignment;
    for (int r = 0; r < readers.count && r < MOST_READERS; r++)
        for_codes &= !reduces_channels(readers.items[r], x);
    for (int r = 0; r < readers.count && --*budget > 0; r++) {
        const tn_node *reader = readers.items[r];
        int64_t width = count;
        if (can_widen(pass, reader) && !tn_multiplies_codes(reader)) {
            width = (count + alignment - 1) / alignment * alignment;
        } else if (reader && reader->primitive == TN_MAP_NODE) {
            tn_expr *load = for_codes ? padded_load(reader, channels_of(x)) : NULL;
            int64_t padded = load ? channels_of(reader->outputs.items[0])->low : 0;
            if (load && load->value == x && padded - count < pass->target->code_alignment &&
                padded % pass->target->code_alignment == 0)
                width = padded;
            else if (follows(reader, x))
                width = search_width(pass, reader->outputs.items[0], for_codes, budget);
        }
        if (width > most) most = width;
    }
    return most;
}

// 0 if no product wants more than it has.
static int64_t wanted_width(const tn_pass *pass, const tn_value *x) {
    int budget = MOST_READERS;
    int64_t width = search_width(pass, x, true, &budget);
    return width > channels_of(x)->low ? width : 0;
}

static bool ends_in_channels(const tn_value *x) {
    return can_pad(x) && channel_axis(x) == x->shape.rank - 1;
}

// The operand with its zeros, if it is a slice of a wide value. Else NULL.
static tn_value *wide_operand(tn_pass *pass, tn_value *x) {
    if (!ends_in_channels(x) || !tn_is_transparent(x) || !loads_wide(pass, x->producer->body, x))
        return NULL;
    tn_expr *load = x->producer->body;
    tn_dims shape = wide_shape(x, channels_of(load->value)->low), at = tn_axes(shape);
    tn_dims index = tn_dims_set(tn_load_index(load), channel_axis(load->value), at.at[at.rank - 1]);
    return tn_map(x->type, shape, tn_load(load->value, index));
}

static void widen_product(tn_pass *pass, tn_node *node) {
    tn_value *result = node->outputs.items[0], *operand = wide_operand(pass, node->inputs.items[0]);
    bool is_conv = node->primitive == TN_CONV_NODE, depthwise = is_conv && node->window.groups > 1;
    int64_t width = operand ? channels_of(operand)->low : 0;
    if (operand && !depthwise) {
        node->inputs.items[0] = operand;
        node->inputs.items[1] =
            tn_padded_to_multiple(node->inputs.items[1], is_conv ? 3 : 1, width);
    }
    if (!depthwise) width = ends_in_channels(result) ? wanted_width(pass, result) : 0;
    if (!width) return;
    tn_dims shape = wide_shape(result, width);
    tn_value *in[3] = {depthwise ? operand : node->inputs.items[0]};
    for (int i = 1; i < node->inputs.count; i++)
        in[i] = tn_padded_to_multiple(node->inputs.items[i], i == 1 && !is_conv ? 2 : 0, width);
    tn_node *wide = tn_clone_node(pass->ir, node);
    for (int i = 0; i < node->inputs.count; i++) wide->inputs.items[i] = in[i];
    if (depthwise) wide->window.groups = tn_hint(shape.at[3]);
    // Even a filter of zeros makes NaN of an infinity.
    tn_value *sums = tn_new_output(pass->ir, wide, result->type, shape);
    sums->storage = result->storage;
    replace_by_slice(pass, result, width, tn_load(sums, tn_axes(shape)));
}

// ---- Maps ----

typedef struct widening {
    tn_pass *pass;
    const tn_value *map;
    int64_t width;
    tn_dim channel, within; // among the wide ones; and the nearest of the map's own
} widening;

static tn_expr *unclamp(void *state, tn_expr *x) {
    const widening *w = state;
    if (x->op != TN_LOAD || !is_wide_for(w->pass, x->value, w->map)) return x;
    int axis = channel_axis(x->value);
    if (x->args[axis] != w->within || channels_of(x->value)->low < w->width) return x;
    return tn_load(x->value, tn_dims_set(tn_load_index(x), axis, w->channel));
}

static void widen_map(tn_pass *pass, const tn_node *node) {
    tn_value *map = node->outputs.items[0];
    if (!can_pad(map) || !(tn_is_float(map->type) || is_codes(map)) || map->pinned ||
        tn_is_transparent(map))
        return;
    tn_exprs loads = tn_loads(node->body);
    int64_t largest = 0, width = 0;
    for (int i = 0; i < loads.count; i++) {
        int64_t size = tn_hint(tn_volume(pass->ir, loads.items[i]->value->shape));
        if (!loads_wide(pass, loads.items[i], map) || size <= largest) continue;
        largest = size;
        width = channels_of(loads.items[i]->value)->low;
    }
    // Codes, and a map that spreads a few wide values over many places, are padded only if that is
    // of use.
    bool spreads = tn_hint(tn_volume(pass->ir, map->shape)) > largest;
    if (!largest || ((spreads || is_codes(map)) && wanted_width(pass, map) != width)) return;
    tn_dims at = tn_axes(wide_shape(map, width));
    tn_dim channel = at.at[channel_axis(map)];
    widening w = {pass, map, width, channel, tn_min(channel, tn_plus(channels_of(map), -1))};
    tn_expr *body =
        tn_rewrite(tn_substitute(node->body, tn_dims_set(at, channel_axis(map), w.within)),
                   TN_HAS_LOAD, unclamp, &w);
    replace_by_slice(pass, map, width, body);
}

// Padding a slice of a wide value gives that value.
static bool drop_padding(tn_pass *pass, const tn_node *node) {
    if (node->body->op != TN_CHOOSE || node->body->args[1]->op != TN_LOAD) return false;
    tn_value *map = node->outputs.items[0], *source = node->body->args[1]->value;
    tn_dim count = tn_pointer_get(tn_pass_table(pass), source);
    tn_expr *load = count ? padded_load(node, count) : NULL;
    if (!load || channels_of(source) != channels_of(map)) return false;
    tn_replace_value(pass, map, tn_map(map->type, map->shape, load));
    return true;
}

void tn_widen_channels(tn_pass *pass, tn_node *node) {
    if (can_widen(pass, node)) widen_product(pass, node);
    if (node->primitive == TN_MAP_NODE && !drop_padding(pass, node)) widen_map(pass, node);
}
