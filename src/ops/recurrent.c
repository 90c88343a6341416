// RNN, GRU and LSTM. The input's part of the gates is one matmul over all of time. The loop is left
// with a matmul and a map for each step, which serve both directions at once. A target that can
// hold the state's weights gets all the steps as one primitive instead.
#include "ops/recurrent.h"

#include <strings.h>

#include "ir/target.h"
#include "ops/loop.h"

enum { RNN_GATES = 1, GRU_GATES = 3, LSTM_GATES = 4 };

// ---- Activations ----

// X(kind, name, how many of alpha and beta it takes, and their defaults)
#define ACTIVATIONS(X)                                                                             \
    X(SIGMOID, "Sigmoid", 0, 0, 0)                                                                 \
    X(TANH, "Tanh", 0, 0, 0)                                                                       \
    X(RELU, "Relu", 0, 0, 0)                                                                       \
    X(AFFINE, "Affine", 2, 1, 0)                                                                   \
    X(LEAKY_RELU, "LeakyRelu", 1, 0.01, 0)                                                         \
    X(THRESHOLDED_RELU, "ThresholdedRelu", 1, 1, 0)                                                \
    X(SCALED_TANH, "ScaledTanh", 2, 1, 1)                                                          \
    X(HARD_SIGMOID, "HardSigmoid", 2, 0.2, 0.5)                                                    \
    X(ELU, "Elu", 1, 1, 0)                                                                         \
    X(SOFTSIGN, "Softsign", 0, 0, 0)                                                               \
    X(SOFTPLUS, "Softplus", 0, 0, 0)

typedef enum activation_kind {
#define X(kind, name, parameters, alpha, beta) kind,
    ACTIVATIONS(X)
#undef X
} activation_kind;

typedef struct activation {
    const char *name;
    activation_kind kind;
    int parameters;
    double alpha, beta;
} activation;

static const activation known_activations[] = {
#define X(kind, name, parameters, alpha, beta) {name, kind, parameters, alpha, beta},
    ACTIVATIONS(X)
#undef X
};

static tn_expr *apply(activation f, tn_expr *x) {
    tn_expr *zero = tn_like(x, 0), *one = tn_like(x, 1), *magnitude = tn_unary(TN_ABS, x);
    tn_expr *alpha = tn_like(x, f.alpha), *beta = tn_like(x, f.beta);
    switch (f.kind) {
    case SIGMOID: return tn_sigmoid(x);
    case TANH: return tn_unary(TN_TANH, x);
    case RELU: return tn_max(x, zero);
    case AFFINE: return tn_add(tn_multiply(alpha, x), beta);
    case LEAKY_RELU: return tn_select(tn_less(x, zero), tn_multiply(alpha, x), x);
    case THRESHOLDED_RELU: return tn_select(tn_less_equal(x, alpha), zero, x);
    case SCALED_TANH: return tn_multiply(alpha, tn_unary(TN_TANH, tn_multiply(beta, x)));
    case HARD_SIGMOID: return tn_clamp(tn_add(tn_multiply(alpha, x), beta), zero, one);
    case ELU: return tn_select(tn_less(x, zero), tn_multiply(alpha, tn_unary(TN_EXPM1, x)), x);
    case SOFTSIGN: return tn_divide(x, tn_add(one, magnitude));
    default:
        return tn_add(tn_max(x, zero),
                      tn_unary(TN_LOG1P, tn_unary(TN_EXP, tn_unary(TN_NEGATE, magnitude))));
    }
}

static activation find_activation(tn_lowering *op, const char *name) {
    for (int i = 0; i < TN_COUNT(known_activations); i++)
        if (!strcasecmp(name, known_activations[i].name)) return known_activations[i];
    fail(op, "%s's activation '%s' is unknown", op->node->type, name);
}

// Each activation that takes a parameter takes the next from the attribute's list.
static void take_parameter(tn_lowering *op, const char *name, int *used, double *parameter) {
    if (!attribute(op, name)) return;
    const tn_onnx_attribute *given = required_attribute(op, name, TN_ATTRIBUTE_FLOATS);
    if (*used < given->count) *parameter = given->floats[(*used)++];
}

// ---- One step ----

typedef struct cell {
    tn_lowering *op;
    int gates, directions;
    bool reversed;     // of a single direction
    bool resets_after; // a GRU's reset gate scales the state's product, and its bias with it
    tn_dim steps, batch, width;
    activation activations[2][3];
    tn_value *projected;  // [steps, batch, directions, gates * width], with the biases
    tn_value *recurrence; // [directions, width, gates * width]
    tn_value *bias, *lengths, *peepholes;
    tn_rounding *rounding;
} cell;

static void read_activations(cell *c) {
    tn_lowering *op = c->op;
    int each = c->gates == RNN_GATES ? 1 : c->gates - 1, alphas = 0, betas = 0;
    const tn_onnx_attribute *names = attribute(op, "activations");
    if (names) required_attribute(op, "activations", TN_ATTRIBUTE_STRINGS);
    if (names && names->count < each * c->directions)
        fail(op, "%s needs %d activations, and has %d", op->node->type, each * c->directions,
             names->count);
    for (int i = 0; i < each * c->directions; i++) {
        activation *f = &c->activations[i / each][i % each];
        *f = names ? find_activation(op, names->strings[i].bytes)
                   : known_activations[each > 1 && i % each == 0 ? SIGMOID : TANH];
        if (f->parameters > 0) take_parameter(op, "activation_alpha", &alphas, &f->alpha);
        if (f->parameters > 1) take_parameter(op, "activation_beta", &betas, &f->beta);
    }
}

// One element of a state.
typedef struct place {
    tn_dim direction, item, unit;
} place;

static tn_dims state_shape(const cell *c) {
    return TN_DIMS(size(c->op, c->directions), c->batch, c->width);
}

static place place_of(tn_dims at) {
    return (place){at.at[at.rank - 3], at.at[at.rank - 2], at.at[at.rank - 1]};
}

// The time that a step works on, which is also the step that works on a time.
static tn_dim time_of(const cell *c, tn_dim direction, tn_dim step) {
    tn_expr *backwards = tn_less(tn_like(direction, -c->reversed), direction);
    return tn_select(backwards, tn_subtract(tn_plus(c->steps, -1), step), step);
}

static tn_expr *is_within_length(const cell *c, tn_dim item, tn_dim time) {
    if (!c->lengths) return tn_boolean(time->ir, true);
    return tn_less(tn_cast(time, TN_INT64), tn_cast(tn_load(c->lengths, TN_DIMS(item)), TN_INT64));
}

static tn_dim column(const cell *c, place p, int gate) {
    return tn_add(tn_times(c->width, gate), p.unit);
}

// In a RECURRENCE, the state and its product are NULL: the primitive gives their elements.
static tn_expr *at_gate(const cell *c, tn_value *product, place p, int gate) {
    if (!product) return tn_numbered_given(c->op->ir, gate);
    return tn_load(product, TN_DIMS(p.direction, p.item, column(c, p, gate)));
}

static tn_expr *last_state(const cell *c, tn_value *state, tn_dim layer, place p) {
    if (state) return tn_load(state, TN_DIMS(layer, p.direction, p.item, p.unit));
    return tn_select(tn_equal(layer, size(c->op, 0)), tn_numbered_given(c->op->ir, c->gates),
                     tn_numbered_given(c->op->ir, c->gates + 1));
}

// A gate before its activation. `recurrent` is the state's part of it.
static tn_expr *gate_sum(const cell *c, tn_dim step, place p, int gate, tn_expr *recurrent) {
    tn_dims index = TN_DIMS(time_of(c, p.direction, step), p.item, p.direction, column(c, p, gate));
    return tn_add(tn_load(c->projected, index), recurrent);
}

static tn_expr *activated(const cell *c, int which, place p, tn_expr *x) {
    return tn_select(tn_equal(p.direction, tn_like(p.direction, 0)),
                     apply(c->activations[0][which], x),
                     apply(c->activations[c->directions - 1][which], x));
}

static tn_expr *clipped(const cell *c, tn_expr *x) {
    if (!attribute(c->op, "clip")) return x;
    double limit = float_attribute(c->op, "clip", 0);
    return tn_clamp(x, tn_like(x, -limit), tn_like(x, limit));
}

static tn_expr *plain_gate(const cell *c, tn_value *product, tn_dim step, place p, int gate) {
    tn_expr *sum = gate_sum(c, step, p, gate, at_gate(c, product, p, gate));
    return activated(c, 0, p, clipped(c, sum));
}

static tn_value *rounded_state(const cell *c, tn_value *h) {
    if (!c->rounding) return h;
    tn_value *parts[2];
    for (int i = 0; i < c->directions; i++)
        parts[i] = c->rounding(tn_slice(h, 0, size(c->op, i), size(c->op, 1)));
    return tn_concat(parts, c->directions, 0);
}

static tn_value *times_weights(const cell *c, tn_value *h, int first_gate, int gates) {
    return tn_matmul(rounded_state(c, h), tn_slice(c->recurrence, 2, tn_times(c->width, first_gate),
                                                   tn_times(c->width, gates)));
}

static tn_value *state_times_weights(const cell *c, tn_value *state, int gates) {
    return state ? times_weights(c, tn_stack_element(state, size(c->op, 0)), 0, gates) : NULL;
}

static tn_expr *gru_step(const cell *c, tn_value *state, tn_dim step, place p) {
    enum { UPDATE, RESET, CANDIDATE };
    tn_value *product = state_times_weights(c, state, c->resets_after ? 3 : 2);
    tn_expr *recurrent;
    if (c->resets_after) {
        recurrent = at_gate(c, product, p, CANDIDATE);
        tn_dims index = TN_DIMS(p.direction, column(c, p, GRU_GATES + CANDIDATE));
        if (c->bias) recurrent = tn_add(recurrent, tn_load(c->bias, index));
        recurrent = tn_multiply(plain_gate(c, product, step, p, RESET), recurrent);
    } else {
        tn_value *h = tn_stack_element(state, size(c->op, 0));
        tn_expr *reset = plain_gate(c, product, step, place_of(tn_axes(h->shape)), RESET);
        tn_value *kept = tn_map(h->type, h->shape, tn_multiply(reset, element(h)));
        recurrent = at_gate(c, times_weights(c, kept, CANDIDATE, 1), p, 0);
    }
    tn_expr *candidate = activated(c, 1, p, clipped(c, gate_sum(c, step, p, CANDIDATE, recurrent)));
    tn_expr *update = plain_gate(c, product, step, p, UPDATE);
    return tn_add(tn_multiply(tn_subtract(tn_like(update, 1), update), candidate),
                  tn_multiply(update, last_state(c, state, size(c->op, 0), p)));
}

static tn_expr *lstm_gate(const cell *c, tn_value *product, tn_dim step, place p, int gate,
                          tn_expr *memory) {
    tn_expr *sum = gate_sum(c, step, p, gate, at_gate(c, product, p, gate));
    if (c->peepholes && memory) {
        tn_expr *weight = tn_load(c->peepholes, TN_DIMS(p.direction, column(c, p, gate)));
        sum = tn_add(sum, tn_multiply(weight, memory));
    }
    return activated(c, !memory, p, clipped(c, sum));
}

// The new hidden state if `layer` is 0, and else the new memory.
static tn_expr *lstm_step(const cell *c, tn_value *state, tn_dim step, tn_dim layer, place p) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
    tn_value *product = state_times_weights(c, state, LSTM_GATES);
    tn_expr *old = last_state(c, state, size(c->op, 1), p);
    tn_expr *admitted = lstm_gate(c, product, step, p, INPUT, old);
    tn_expr *kept = integer_attribute(c->op, "input_forget", 0)
                        ? tn_subtract(tn_like(old, 1), admitted)
                        : lstm_gate(c, product, step, p, FORGET, old);
    tn_expr *memory =
        tn_add(tn_multiply(kept, old),
               tn_multiply(admitted, lstm_gate(c, product, step, p, CANDIDATE, NULL)));
    tn_expr *hidden =
        tn_multiply(lstm_gate(c, product, step, p, OUTPUT, memory), activated(c, 2, p, memory));
    return tn_select(tn_equal(layer, size(c->op, 0)), hidden, memory);
}

// The state is [layers, directions, batch, width]: the hidden state, and an LSTM's memory. Past an
// item's length it stays as it is.
static tn_expr *next_state(const cell *c, tn_value *state, tn_dim step, tn_dims at) {
    place p = place_of(at);
    tn_expr *next = c->gates == LSTM_GATES ? lstm_step(c, state, step, at.at[0], p)
                    : c->gates == GRU_GATES
                        ? gru_step(c, state, step, p)
                        : plain_gate(c, state_times_weights(c, state, RNN_GATES), step, p, 0);
    return tn_select(is_within_length(c, p.item, time_of(c, p.direction, step)), next,
                     last_state(c, state, at.at[0], p));
}

static void step_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_value *state = iteration->carried[0].value;
    tn_expr *next = next_state(loop->state, state, iteration->number, tn_axes(state->shape));
    iteration->next[0].value = tn_map(state->type, state->shape, next);
    iteration->pieces[0] = tn_stack_of_one(iteration->next[0].value);
}

// ---- The whole ----

// An input that may be left out, and must otherwise have this shape.
static tn_value *shaped_input(tn_lowering *op, int position, tn_dims shape) {
    tn_value *x = optional_input(op, position);
    bool fits = !x || x->shape.rank == shape.rank;
    for (int k = 0; x && fits && k < shape.rank; k++)
        fits = tn_require(tn_equal(x->shape.at[k], shape.at[k]));
    if (!fits)
        fail(op, "%s needs '%s' to have shape %s, and it has %s", op->node->type,
             op->node->inputs.items[position], tn_shape_text(op->ir, shape), shape_text(x));
    return x ? tn_map(x->type, shape, tn_load(x, tn_axes(shape))) : NULL;
}

static tn_value *initial_state(const cell *c, tn_type type, int batch_axis) {
    tn_lowering *op = c->op;
    tn_dims shape = state_shape(c);
    tn_dims given = tn_dims_insert(tn_dims_remove(shape, 1), batch_axis, c->batch);
    tn_value *layers[2];
    int count = c->gates == LSTM_GATES ? 2 : 1;
    for (int i = 0; i < count; i++) {
        tn_value *x = shaped_input(op, 5 + i, given);
        layers[i] = tn_stack_of_one(x ? tn_move_axis(x, batch_axis, 1)
                                      : tn_map(type, shape, tn_number(op->ir, type, 0)));
    }
    return tn_concat(layers, count, 0);
}

// Adds to the input's part of the gates its own bias, and the state's wherever no gate scales that.
static tn_value *with_biases(const cell *c, tn_value *product) {
    tn_dim rows = tn_times(c->width, c->gates);
    tn_dims shape = TN_DIMS(product->shape.at[2]);
    tn_dims index = tn_unflatten(tn_axes(shape).at[0], TN_DIMS(size(c->op, c->directions), rows));
    tn_expr *own = tn_load(c->bias, index);
    tn_expr *both = tn_add(own, tn_load(c->bias, tn_dims_set(index, 1, tn_add(index.at[1], rows))));
    if (c->resets_after) both = tn_select(tn_less(index.at[1], tn_times(c->width, 2)), both, own);
    tn_value *bias = tn_map(both->type, shape, both);
    return tn_map(product->type, product->shape,
                  tn_add(element(product), tn_load_broadcast(bias, product->shape)));
}

static void read_weights(cell *c, tn_value *x) {
    tn_lowering *op = c->op;
    tn_dim directions = size(op, c->directions), rows = tn_times(c->width, c->gates);
    input(op, 1);
    tn_value *w = shaped_input(op, 1, TN_DIMS(directions, rows, x->shape.at[2]));
    w = tn_reshape(w, TN_DIMS(tn_multiply(directions, rows), x->shape.at[2]));
    c->bias = shaped_input(op, 3, TN_DIMS(directions, tn_times(rows, 2)));
    tn_value *product = tn_matmul(c->rounding ? c->rounding(x) : x, tn_move_axis(w, 0, 1));
    c->projected = tn_reshape(c->bias ? with_biases(c, product) : product,
                              TN_DIMS(c->steps, c->batch, directions, rows));
    c->recurrence = tn_move_axis(shaped_input(op, 2, TN_DIMS(directions, rows, c->width)), 1, 2);
    c->lengths = shaped_input(op, 4, TN_DIMS(c->batch));
    c->peepholes = shaped_input(op, 7, TN_DIMS(directions, tn_times(c->width, 3)));
}

// ---- Through time ----

// Each of these gives the hidden state after every step, and replaces `state` by the last.
static tn_value *run_by_loop(cell *c, tn_value **state) {
    tn_datum carried = {.value = *state};
    tn_loop loop = {.op = c->op,
                    .limit = c->steps,
                    .carried_count = 1,
                    .piece_count = 1,
                    .carried = &carried,
                    .body = step_body,
                    .state = c};
    tn_lower_loop(&loop);
    if (!loop.joined[0]) fail(c->op, "%s's inputs must all have one type", c->op->node->type);
    *state = carried.value;
    return tn_stack_element(tn_move_axis(loop.joined[0], 1, 0), size(c->op, 0));
}

static tn_value *run_by_recurrence(const cell *c, tn_value **state) {
    tn_ir *ir = c->op->ir;
    tn_value *first = *state, *weights = tn_move_axis(c->recurrence, 1, 2);
    tn_dims domain = tn_dims_insert(first->shape, 0, c->steps), at = tn_axes(domain);
    tn_expr *body = next_state(c, NULL, at.at[0], tn_dims_remove(at, 0));
    tn_node *node = tn_new_node(ir, TN_RECURRENCE_NODE, 2, (tn_value *[]){first, weights});
    node->domain = domain;
    node->body = body;
    tn_dim last = tn_plus(c->steps, -1);
    tn_value *slices = tn_new_output(
        ir, node, TN_FLOAT32, tn_dims_set(first->shape, 0, tn_add(last, first->shape.at[0])));
    at = tn_axes(first->shape);
    tn_expr *final = tn_load(slices, tn_dims_set(at, 0, tn_add(last, at.at[0])));
    *state = tn_map(first->type, first->shape,
                    tn_choose(tn_less(size(c->op, 0), c->steps), final, element(first)));
    return slices;
}

// A loop's kernels win over a few steps, and where a step is known to be much work.
static bool suits_a_recurrence(const cell *c, tn_type type) {
    enum { FEWEST_STEPS = 6 };
    // Of a step, for each element that the target works on at once.
    enum { MOST_PRODUCTS = 400, MOST_NARROW_PRODUCTS = 2000 };
    const tn_ir *ir = c->op->ir;
    bool is_narrow =
        type == TN_FLOAT16 || type == TN_BFLOAT16 || (type == TN_FLOAT32 && ir->narrows);
    int64_t width;
    if (ir->unoptimized || c->rounding || !(is_narrow || type == TN_FLOAT32) ||
        c->recurrence->type != type || !tn_known(c->width, &width) || width < 1 ||
        width > (is_narrow ? ir->target->narrow_recurrent_units : ir->target->recurrent_units))
        return false;
    double products = (double)c->batch->low * c->directions * c->gates * (double)(width * width);
    return (c->gates != GRU_GATES || c->resets_after) && c->steps->high >= FEWEST_STEPS &&
           products <=
               (is_narrow ? MOST_NARROW_PRODUCTS : MOST_PRODUCTS) * (double)ir->target->parallelism;
}

// As in ONNX Runtime, all is zero past an item's length, and so are the states of an empty item.
void tn_lower_recurrent(tn_lowering *op, tn_rounding *rounding) {
    int batch_axis = integer_attribute(op, "layout", 0) ? 0 : 1;
    int direction = choice_attribute(op, "direction",
                                     (const char *[]){"forward", "reverse", "bidirectional", NULL});
    tn_value *x = tn_move_axis(input_of_rank(op, 0, 3, 3), batch_axis, 1);
    cell c = {.op = op,
              .rounding = rounding,
              .gates = op->row->detail,
              .directions = direction == 2 ? 2 : 1,
              .reversed = direction == 1,
              .resets_after =
                  op->row->detail == GRU_GATES && integer_attribute(op, "linear_before_reset", 0),
              .steps = x->shape.at[0],
              .batch = x->shape.at[1],
              .width = input_of_rank(op, 2, 3, 3)->shape.at[2]};
    if (!tn_is_float(x->type)) fail(op, "%s's input is %s", op->node->type, tn_type_name(x->type));
    int64_t hidden_size = integer_attribute(op, "hidden_size", 0);
    if (hidden_size > 0) c.width = size(op, hidden_size);
    read_activations(&c);
    read_weights(&c, x);

    tn_value *state = initial_state(&c, x->type, batch_axis);
    tn_value *hidden = state->type == x->type && suits_a_recurrence(&c, x->type)
                           ? run_by_recurrence(&c, &state)
                           : run_by_loop(&c, &state);

    tn_expr *zero = tn_number(op->ir, x->type, 0);
    tn_dims shape = tn_dims_insert(state_shape(&c), 0, c.steps), at = tn_axes(shape);
    place p = place_of(at);
    tn_expr *y =
        tn_load(hidden, TN_DIMS(time_of(&c, p.direction, at.at[0]), p.direction, p.item, p.unit));
    y = tn_select(is_within_length(&c, p.item, at.at[0]), y, zero);
    output(op, 0, tn_move_axis(tn_map(x->type, shape, y), 2, 2 * batch_axis));
    for (int i = 0; i < state->shape.at[0]->high; i++) {
        tn_value *last = tn_stack_element(state, size(op, i));
        tn_expr *ran = is_within_length(&c, tn_axis(1, c.batch), size(op, 0));
        last = tn_map(x->type, last->shape, tn_select(ran, element(last), zero));
        output(op, 1 + i, tn_move_axis(last, 1, batch_axis));
    }
}

static void lower_recurrent(tn_lowering *op) {
    tn_lower_recurrent(op, NULL);
}

const tn_operator tn_recurrent_operators[] = {
    {"GRU", lower_recurrent, GRU_GATES},
    {"LSTM", lower_recurrent, LSTM_GATES},
    {"RNN", lower_recurrent, RNN_GATES},
    {0},
};
