// Loop and Scan, as loops whose body is a subgraph.
#include "ops/loop.h"

static const tn_onnx_graph *body_of(const tn_lowering *op) {
    return required_attribute(op, "body", TN_ATTRIBUTE_GRAPH)->graph;
}

static tn_value *tensor_result(tn_lowering *op, const tn_datum *results, int position) {
    tn_value *value = results[position].value;
    if (!value || value->sequence)
        fail(op, "%s's body must give a tensor for '%s'", op->node->type,
             body_of(op)->outputs.items[position].name);
    return value;
}

// What a scan output is if no iteration could be compiled: empty, and otherwise as declared.
static tn_value *joined_or_declared(const tn_loop *loop, int piece) {
    if (loop->joined[piece]) return loop->joined[piece];
    tn_lowering *op = loop->op;
    const tn_onnx_graph *body = body_of(op);
    const tn_port *port = &body->outputs.items[body->outputs.count - loop->piece_count + piece];
    tn_dims shape = TN_DIMS(size(op, 0));
    for (int k = 0; k < port->rank; k++)
        shape = tn_dims_append(shape, size(op, port->shape[k] < 0 ? 0 : port->shape[k]));
    tn_type type = port->type ? port->type : TN_FLOAT32;
    return tn_map(type, shape, tn_number(op->ir, type, 0));
}

static tn_datum *carried_inputs(tn_lowering *op, int first, int count) {
    tn_datum *carried = TN_NEW(op->ir->arena, tn_datum, count);
    for (int i = 0; i < count; i++) carried[i] = *input_datum(op, first + i);
    return carried;
}

// ---- Loop ----

// The iteration's number and the condition have one element, in the shape that the body declares.
static tn_datum loop_argument(const tn_port *port, tn_type type, tn_expr *value) {
    tn_dims shape = {0};
    for (int k = 0; k < port->rank; k++) shape = tn_dims_append(shape, tn_size(value->ir, 1));
    return (tn_datum){.value = tn_map(type, shape, value)};
}

// As in ONNX Runtime, the body's condition counts even if the node has none of its own.
static void loop_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_lowering *op = loop->op;
    const tn_onnx_graph *body = body_of(op);
    tn_datum *inputs = TN_NEW(op->ir->arena, tn_datum, body->inputs.count);
    inputs[0] = loop_argument(&body->inputs.items[0], TN_INT64, iteration->number);
    inputs[1] = loop_argument(&body->inputs.items[1], TN_BOOL, tn_boolean(op->ir, true));
    for (int i = 0; i < loop->carried_count; i++) inputs[2 + i] = iteration->carried[i];
    tn_datum *results = tn_lower_subgraph(op, body, inputs);
    iteration->goes_on = tn_cast(tn_load_scalar(tensor_result(op, results, 0)), TN_BOOL);
    iteration->next = results + 1;
    for (int i = 0; i < loop->piece_count; i++)
        iteration->pieces[i] =
            tn_stack_of_one(tensor_result(op, results, 1 + loop->carried_count + i));
}

static void lower_loop(tn_lowering *op) {
    const tn_onnx_graph *body = body_of(op);
    int carried = op->input_count > 2 ? op->input_count - 2 : 0;
    int pieces = body->outputs.count - 1 - carried;
    if (body->inputs.count != 2 + carried || pieces < 0 || op->output_count > carried + pieces)
        fail(op, "Loop carries %d values and has %d outputs, but its body takes %d and gives %d",
             carried, op->output_count, body->inputs.count, body->outputs.count);
    tn_loop loop = {.op = op,
                    .carried_count = carried,
                    .piece_count = pieces,
                    .carried = carried_inputs(op, 2, carried),
                    .body = loop_body};
    tn_value *limit = optional_input(op, 0), *condition = optional_input(op, 1);
    if (limit) {
        tn_load_scalar(limit);
        loop.limit = tn_max(tn_sizes_of(limit, NULL)[0], size(op, 0));
    }
    if (condition) loop.goes_on = tn_cast(tn_load_scalar(condition), TN_BOOL);
    tn_lower_loop(&loop);
    for (int i = 0; i < op->output_count; i++)
        op->outputs[i] = i < carried ? loop.carried[i]
                                     : (tn_datum){.value = joined_or_declared(&loop, i - carried)};
}

// ---- Scan ----

static tn_value *reversed(tn_value *x) {
    tn_dims at = tn_axes(x->shape);
    at.at[0] = tn_subtract(tn_plus(x->shape.at[0], -1), at.at[0]);
    return tn_map(x->type, x->shape, tn_load(x, at));
}

static int scanned_count(const tn_lowering *op) {
    return (int)required_attribute(op, "num_scan_inputs", TN_ATTRIBUTE_INT)->integers[0];
}

// The loop's state is the scanned inputs, each along its first axis.
static void scan_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_lowering *op = loop->op;
    const tn_onnx_graph *body = body_of(op);
    tn_value *const *scanned = loop->state;
    tn_datum *inputs = TN_NEW(op->ir->arena, tn_datum, body->inputs.count);
    for (int i = 0; i < body->inputs.count; i++)
        inputs[i] = i < loop->carried_count
                        ? iteration->carried[i]
                        : (tn_datum){.value = tn_stack_element(*scanned++, iteration->number)};
    tn_datum *results = iteration->next = tn_lower_subgraph(op, body, inputs);
    for (int i = 0; i < loop->carried_count; i++) tensor_result(op, results, i);
    for (int i = 0; i < loop->piece_count; i++)
        iteration->pieces[i] = tn_stack_of_one(tensor_result(op, results, loop->carried_count + i));
}

// Scans the last of `inputs` along their first axes, and gives a tensor for each of the body's.
static tn_value **scan(tn_lowering *op, tn_value **inputs, const char *directions) {
    const tn_onnx_graph *body = body_of(op);
    int scanned = scanned_count(op), states = body->inputs.count - scanned;
    const int64_t *backwards = counted_attribute(op, directions, scanned, 0);
    tn_loop loop = {.op = op,
                    .limit = inputs[states]->shape.at[0],
                    .carried_count = states,
                    .piece_count = body->outputs.count - states,
                    .carried = TN_NEW(op->ir->arena, tn_datum, states),
                    .body = scan_body,
                    .state = inputs + states};
    for (int i = 0; i < states; i++) loop.carried[i].value = inputs[i];
    for (int i = states; i < states + scanned; i++) {
        require_equal(op, inputs[states], 0, inputs[i], 0);
        if (backwards[i - states]) inputs[i] = reversed(inputs[i]);
    }
    tn_lower_loop(&loop);
    tn_value **outputs = TN_NEW(op->ir->arena, tn_value *, body->outputs.count);
    for (int i = 0; i < body->outputs.count; i++)
        outputs[i] = i < states ? loop.carried[i].value : joined_or_declared(&loop, i - states);
    return outputs;
}

// Opset 8 scans each item of a batch, for its own length, and pads the outputs with zeros.
static void batch_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_lowering *op = loop->op;
    int count = op->input_count - 1, states = count - scanned_count(op);
    tn_value *lengths = optional_input(op, 0), **inputs = TN_NEW(op->ir->arena, tn_value *, count);
    tn_dim longest = input(op, count)->shape.at[1], length = longest;
    if (lengths) {
        length = size_from(tn_load(lengths, TN_DIMS(iteration->number)));
        tn_demand(tn_inside(length, tn_plus(longest, 1)),
                  "Scan's sequence_lens holds %s, for sequences of %s", tn_dim_text(length),
                  tn_dim_text(longest));
        length = tn_clamp(length, size(op, 0), longest);
    }
    for (int i = 0; i < count; i++) {
        inputs[i] = tn_stack_element(input(op, 1 + i), iteration->number);
        if (i >= states) inputs[i] = tn_slice(inputs[i], 0, size(op, 0), length);
    }
    tn_value **outputs = scan(op, inputs, "directions");
    for (int i = 0; i < loop->piece_count; i++) {
        tn_value *y = outputs[i];
        tn_dims shape = i < states ? y->shape : tn_dims_set(y->shape, 0, longest);
        tn_expr *padded = tn_load_padded(y, tn_axes(shape), tn_number(op->ir, y->type, 0));
        iteration->pieces[i] = tn_stack_of_one(tn_map(y->type, shape, padded));
    }
}

static void lower_batched_scan(tn_lowering *op, int states) {
    tn_value *last = input_of_rank(op, op->input_count - 1, 2, TN_MAX_RANK);
    if (optional_input(op, 0)) require_equal(op, input_of_rank(op, 0, 1, 1), 0, last, 0);
    for (int i = 1; i < op->input_count; i++) {
        tn_value *x = input_of_rank(op, i, i > states ? 2 : 1, TN_MAX_RANK);
        for (int k = 0; k < (i > states ? 2 : 1); k++) require_equal(op, x, k, last, k);
    }
    tn_loop loop = {.op = op,
                    .limit = last->shape.at[0],
                    .piece_count = body_of(op)->outputs.count,
                    .body = batch_body};
    tn_lower_loop(&loop);
    for (int i = 0; i < op->output_count; i++) output(op, i, joined_or_declared(&loop, i));
}

static void lower_scan(tn_lowering *op) {
    const tn_onnx_graph *body = body_of(op);
    int count = op->input_count - (op->opset < 9);
    int64_t scanned = integer_attribute(op, "num_scan_inputs", 0), states = count - scanned;
    if (scanned < 1 || states < 0 || body->inputs.count != count || body->outputs.count < states ||
        op->output_count > body->outputs.count)
        fail(op,
             "Scan has %d inputs, of which it scans %lld, and %d outputs, but its body takes %d "
             "and gives %d",
             count, (long long)scanned, op->output_count, body->inputs.count, body->outputs.count);
    if (op->opset < 9) {
        lower_batched_scan(op, (int)states);
        return;
    }
    int pieces = body->outputs.count - (int)states;
    const int64_t *input_axes = counted_attribute(op, "scan_input_axes", (int)scanned, 0);
    const int64_t *output_axes = counted_attribute(op, "scan_output_axes", pieces, 0);
    const int64_t *backwards = counted_attribute(op, "scan_output_directions", pieces, 0);
    tn_value **inputs = TN_NEW(op->ir->arena, tn_value *, count);
    for (int i = 0; i < count; i++) {
        tn_value *x = inputs[i] = input(op, i);
        if (i >= states)
            inputs[i] = tn_move_axis(x, checked_axis(op, input_axes[i - states], x->shape.rank), 0);
    }
    tn_value **outputs = scan(op, inputs, "scan_input_directions");
    for (int i = 0; i < op->output_count; i++) {
        tn_value *y = outputs[i];
        if (i >= states)
            y = tn_move_axis(backwards[i - states] ? reversed(y) : y, 0,
                             checked_axis(op, output_axes[i - states], y->shape.rank));
        output(op, i, y);
    }
}

const tn_operator tn_control_operators[] = {
    {"Loop", lower_loop, 0},
    {"Scan", lower_scan, 0},
    {0},
};
