// ONNX Runtime's depthwise convolutions over tokens, which carry the last few from run to run.
#include "ops/contrib/history.h"
#include "ops/contrib/ragged.h"
#include "ops/restated.h"

// ---- In a batch ----

static void refuse_extensions(tn_lowering *op) {
    static const struct {
        const char *name;
        int64_t usual;
    } extensions[] = {{"ndim", 1},
                      {"input_channels", 0},
                      {"state_length", 0},
                      {"input_channel_offset", 0},
                      {"state_channels_last", -1},
                      {"state_update_capacity", 0}};
    for (int i = 0; i < TN_COUNT(extensions); i++) {
        int64_t value = integer_attribute(op, extensions[i].name, extensions[i].usual);
        if (value != extensions[i].usual)
            unsupported(op, "Tenon does not run %s with %s=%lld", op->node->type,
                        extensions[i].name, (long long)value);
    }
}

// From [batch, length, ...] to [batch, channels, length].
static tn_value *channels_first(tn_value *x) {
    tn_dim channels = tn_span(x->ir, x->shape, 2, x->shape.rank);
    return tn_move_axis(tn_reshape(x, TN_DIMS(x->shape.at[0], x->shape.at[1], channels)), 1, 2);
}

// And back, with the channels in the axes that `like` has them in.
static tn_value *channels_last(tn_value *x, const tn_value *like) {
    int last = x->shape.rank - 1;
    x = tn_move_axis(x, last - 1, last);
    return tn_reshape(x, tn_dims_join(tn_dims_range(x->shape, 0, last),
                                      tn_dims_range(like->shape, 2, like->shape.rank)));
}

// The states after the last tokens, oldest first. One that is older than this run is zeros.
static tn_value *last_states(tn_lowering *op, tn_value *past, tn_value *x, tn_dims state) {
    tn_dim window = tn_state_window(op);
    tn_dims shape = tn_dims_insert(state, 0, window), at = tn_axes(shape);
    tn_expr *zero = tn_number(op->ir, x->type, 0);
    past = tn_map(x->type, state, past ? load_stretched(op, past, state) : zero);
    tn_value *whole = tn_concat((tn_value *[]){past, x}, 2, 2);
    tn_dim taken = tn_plus(tn_add(tn_subtract(x->shape.at[2], window), at.at[0]), 1);
    tn_expr *sample = tn_load(whole, TN_DIMS(at.at[1], at.at[2], tn_add(taken, at.at[3])));
    return tn_map(x->type, shape, tn_choose(tn_less(size(op, 0), taken), sample, zero));
}

static void lower_causal_conv(tn_lowering *op) {
    refuse_extensions(op);
    bool is_last = integer_attribute(op, "channels_last", 0);
    tn_value *given = float_input(op, 0, 3, is_last ? TN_MAX_RANK - 1 : 3), *x = given;
    tn_value *past = tn_newest_state(op, 3, x->shape.rank);
    if (is_last) x = channels_first(x);
    if (is_last && past) past = channels_first(past);
    tn_lowering *standard =
        restate(op, "CausalConvWithState", x, input(op, 1), optional_input(op, 2), past);
    standard->outputs = TN_NEW(op->ir->arena, tn_datum, 2);
    standard->output_count = 2;
    tn_value *y = lowered(standard), *state = standard->outputs[1].value;
    if (!tn_is(tn_state_window(op), 0)) state = last_states(op, past, x, state->shape);
    output(op, 0, is_last ? channels_last(y, given) : y);
    output(op, 1, is_last ? channels_last(state, given) : state);
}

// ---- End to end ----

// A channel's sample at a place in a sequence. The state holds those before the first.
static tn_expr *sample_at(tn_lowering *op, tn_ragged r, tn_dim sequence, tn_dim place,
                          tn_dim channel) {
    tn_value *x = input(op, 0), *past = input(op, 4);
    tn_expr *zero = tn_number(op->ir, x->type, 0);
    tn_dim token = tn_add(tn_first_token(r, sequence), place);
    tn_dims earlier = TN_DIMS(sequence, channel, tn_add(past->shape.at[2], place));
    return tn_choose(tn_less(place, size(op, 0)), tn_load_padded(past, earlier, zero),
                     tn_load_padded(x, TN_DIMS(token, channel), zero));
}

static tn_value *captured_tokens(tn_lowering *op, tn_ragged r, tn_dim capacity) {
    tn_value *first = tn_pad_sequences(r, input(op, 0), capacity);
    if (tn_is(capacity, 0)) return first;
    tn_dims at = tn_axes(first->shape);
    tn_expr *count = tn_load(tn_counts_input(op, 5, r.batch), TN_DIMS(at.at[0]));
    tn_expr *is_wanted = tn_less(at.at[1], tn_clamped_index(count, capacity));
    return tn_map(first->type, first->shape,
                  tn_select(is_wanted, element(first), tn_like(element(first), 0)));
}

static void lower_ragged_conv(tn_lowering *op) {
    if (optional_input(op, 6) || optional_input(op, 7))
        unsupported(op, "Tenon does not run %s with kernel_delta", op->node->type);
    tn_value *x = float_input(op, 0, 2, 2), *weights = float_input(op, 1, 3, 3);
    tn_value *past = float_input(op, 4, 3, 3);
    tn_dim capacity = tn_capture_capacity(op, 5);
    int64_t dilation = integer_attribute(op, "dilation", 1), taps = tn_settle(weights->shape.at[2]);
    if (dilation < 1 || dilation > INT32_MAX || taps < 1 || taps > INT32_MAX ||
        !tn_require(tn_equal(weights->shape.at[1], size(op, 1))))
        fail(op, "%s needs a positive dilation and weights [channels, 1, taps]", op->node->type);
    require_equal(op, x, 1, weights, 0);
    require_equal(op, x, 1, past, 1);
    tn_ragged r = tn_read_ragged(op, 2, x->shape.at[0]);
    tn_dim history = size(op, (taps - 1) * dilation);
    tn_demand(tn_and(tn_equal(past->shape.at[0], r.batch), tn_equal(past->shape.at[2], history)),
              "%s needs a state of %s samples for each of %s sequences, and has %s", op->node->type,
              tn_dim_text(history), tn_dim_text(r.batch), shape_text(past));

    tn_dims at = tn_axes(x->shape), own = tn_token_place(r, at.at[0]);
    tn_dim tap = tn_fresh_axis(size(op, taps));
    tn_dim place = tn_add(tn_subtract(own.at[1], history), tn_times(tap, dilation));
    tn_expr *y = tn_reduce(TN_ADD, tap,
                           tn_multiply(sample_at(op, r, own.at[0], place, at.at[1]),
                                       tn_load(weights, TN_DIMS(at.at[1], size(op, 0), tap))));
    if (optional_input(op, 3)) y = tn_add(y, load_stretched(op, input(op, 3), x->shape));
    if (choice_attribute(op, "activation", (const char *[]){"none", "silu", "swish", NULL}))
        y = tn_multiply(y, tn_sigmoid(y));
    output(op, 0, tn_map(x->type, x->shape, y));

    tn_dims state = TN_DIMS(r.batch, x->shape.at[1], history);
    at = tn_axes(state);
    place = tn_add(tn_subtract(tn_token_count(r, at.at[0]), history), at.at[2]);
    output(op, 1, tn_map(x->type, state, sample_at(op, r, at.at[0], place, at.at[1])));
    if (wants_output(op, 2)) output(op, 2, captured_tokens(op, r, capacity));
}

const tn_operator tn_causal_convolutions_operators[] = {
    {"com.microsoft/CausalConvWithState", lower_causal_conv, 0},
    {"com.microsoft/VarlenCausalConvWithState", lower_ragged_conv, 0},
    {0},
};
