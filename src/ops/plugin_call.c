// Lowers a plugin's node: its shape rule runs once, on symbolic dimensions, and its functions
// become a CALL. Nothing is raised through a plugin's frames, which may be C++'s.
#include "ops/host.h"
#include "ops/plugins.h"

_Static_assert(TN_PLUGIN_MAX_RANK == TN_MAX_RANK, "a plugin's shapes must hold any tensor's");

// ---- The shape rule ----

typedef struct rule {
    tn_plugin_shapes shapes; // first, since the rule hands it back
    tn_lowering *op;
    tn_status status; // of the first request that raised; later ones do nothing

    // The request in hand. `answer` is always some dimension.
    int64_t first, second;
    tn_dim a, b, answer;
} rule;

static tn_plugin_dim serve(tn_plugin_shapes *shapes, void (*work)(void *), int64_t first,
                           int64_t second, tn_plugin_dim a, tn_plugin_dim b) {
    rule *r = (rule *)shapes;
    r->first = first;
    r->second = second;
    r->a = (tn_dim)a;
    r->b = (tn_dim)b;
    if (r->status == TN_OK) r->status = tn_protect(work, r);
    return (tn_plugin_dim)r->answer;
}

static void find_constant(void *argument) {
    rule *r = argument;
    r->answer = size(r->op, r->first);
}

static void check_operands(const rule *r) {
    if (!r->a || !r->b) fail(r->op, "%s's shape rule used a NULL dimension", r->op->node->type);
}

static void find_combination(void *argument) {
    static const tn_op ops[] = {[TN_PLUGIN_ADD] = TN_ADD,
                                [TN_PLUGIN_SUBTRACT] = TN_SUBTRACT,
                                [TN_PLUGIN_MULTIPLY] = TN_MULTIPLY,
                                [TN_PLUGIN_MIN] = TN_MIN,
                                [TN_PLUGIN_MAX] = TN_MAX};
    rule *r = argument;
    tn_lowering *op = r->op;
    check_operands(r);
    if (r->first < TN_PLUGIN_ADD || r->first > TN_PLUGIN_MAX)
        fail(op, "%s's shape rule asked for arithmetic that Tenon %s lacks", op->node->type,
             TN_VERSION);
    if (r->first != TN_PLUGIN_DIVIDE)
        r->answer = tn_binary(ops[r->first], r->a, r->b);
    else if (tn_require(tn_less(size(op, 0), r->b)))
        r->answer = tn_quotient(r->a, r->b);
    else
        fail(op, "%s's shape rule divides by %s", op->node->type, tn_dim_text(r->b));
}

static void find_element(void *argument) {
    rule *r = argument;
    int count = 0;
    tn_value *x = r->first < 0 ? NULL : optional_input(r->op, (int)r->first);
    const tn_dim *elements = x && tn_is_integer(x->type) ? tn_sizes_of(x, &count) : NULL;
    if (r->second < 0 || r->second >= count)
        fail(r->op, "%s needs an integer at element %lld of input %lld", r->op->node->type,
             (long long)r->second, (long long)r->first);
    r->answer = elements[r->second];
}

static void find_equality(void *argument) {
    rule *r = argument;
    check_operands(r);
    tn_demand(tn_equal(r->a, r->b), "%s needs two dimensions to be equal, and they are %s and %s",
              r->op->node->type, tn_dim_text(r->a), tn_dim_text(r->b));
}

static tn_plugin_dim ask_constant(tn_plugin_shapes *shapes, int64_t value) {
    return serve(shapes, find_constant, value, 0, NULL, NULL);
}

static tn_plugin_dim ask_combination(tn_plugin_shapes *shapes, tn_plugin_arithmetic how,
                                     tn_plugin_dim a, tn_plugin_dim b) {
    return serve(shapes, find_combination, how, 0, a, b);
}

static tn_plugin_dim ask_element(tn_plugin_shapes *shapes, int input, int position) {
    return serve(shapes, find_element, input, position, NULL, NULL);
}

static void ask_equality(tn_plugin_shapes *shapes, tn_plugin_dim a, tn_plugin_dim b) {
    serve(shapes, find_equality, 0, 0, a, b);
}

static const tn_plugin_shape *output_shapes(tn_lowering *op, const tn_plugin_operator *definition,
                                            const tn_plugin_node *node) {
    tn_plugin_shape *inputs = TN_NEW(op->ir->arena, tn_plugin_shape, op->input_count);
    tn_plugin_shape *outputs = TN_NEW(op->ir->arena, tn_plugin_shape, op->output_count);
    for (int i = 0; i < op->input_count; i++) {
        const tn_value *x = optional_input(op, i);
        if (!x) continue;
        inputs[i] = (tn_plugin_shape){x->type, x->shape.rank, {0}};
        for (int k = 0; k < x->shape.rank; k++) inputs[i].dims[k] = (tn_plugin_dim)x->shape.at[k];
    }
    rule r = {{sizeof r.shapes, node, inputs, outputs, ask_constant, ask_combination, ask_element,
               ask_equality},
              op,
              .answer = size(op, 1)};
    const char *refusal = definition->shape(&r.shapes);
    tn_check(r.status);
    if (refusal) fail(op, "%s: %s", op->node->type, refusal);
    return outputs;
}

static void check_type(tn_lowering *op, tn_type type) {
    if (tn_type_bits(type) < 8 || type == TN_STRING)
        unsupported(op, "a plugin cannot take or give tensors of %s", tn_type_name(type));
}

static tn_dims output_dims(tn_lowering *op, const tn_plugin_shape *shape, int position) {
    tn_dim dims[TN_MAX_RANK];
    bool is_set = shape->type != TN_UNDEFINED && shape->rank >= 0 && shape->rank <= TN_MAX_RANK;
    for (int k = 0; is_set && k < shape->rank; k++) {
        dims[k] = (tn_dim)shape->dims[k];
        is_set = dims[k] != NULL;
    }
    if (!is_set)
        fail(op, "%s's shape rule gave output %d no type or no shape", op->node->type, position);
    check_type(op, shape->type);
    return checked_shape(op, dims, shape->rank);
}

// ---- The run ----

typedef struct use {
    const tn_plugin_operator *definition;
    tn_plugin_node node;
    const bool *is_given; // by input
} use;

static void call_plugin(const use *u, const char *(*function)(const tn_plugin_run *),
                        const tn_filling *filling) {
    if (!function)
        tn_raise(TN_UNSUPPORTED, "the plugin for %s has no cpu function: run it on a GPU",
                 u->definition->type);
    tn_tensor *inputs = TN_NEW(filling->arena, tn_tensor, u->node.input_count);
    for (int i = 0, next = 0; i < u->node.input_count; i++)
        if (u->is_given[i]) inputs[i] = filling->inputs[next++];
    const char *failure = function(&(tn_plugin_run){sizeof(tn_plugin_run), &u->node, inputs,
                                                    filling->outputs, filling->stream});
    if (failure) tn_raise(TN_INVALID_ARGUMENT, "%s: %s", u->definition->type, failure);
}

static void fill_on_host(const void *state, const tn_filling *filling) {
    call_plugin(state, ((const use *)state)->definition->cpu, filling);
}

static void fill_on_device(const void *state, const tn_filling *filling) {
    call_plugin(state, ((const use *)state)->definition->cuda, filling);
}

// NULL for the kinds that a plugin is not shown. A tensor is copied, to align it.
static const void *attribute_values(tn_arena *arena, const tn_onnx_attribute *a) {
    static const int64_t nothing = 0;
    if (a->kind >= TN_ATTRIBUTE_FLOATS && a->kind <= TN_ATTRIBUTE_STRINGS && !a->count)
        return &nothing;
    switch (a->kind) {
    case TN_ATTRIBUTE_FLOAT:
    case TN_ATTRIBUTE_FLOATS: return a->floats;
    case TN_ATTRIBUTE_INT:
    case TN_ATTRIBUTE_INTS: return a->integers;
    case TN_ATTRIBUTE_STRING:
    case TN_ATTRIBUTE_STRINGS: return a->strings;
    case TN_ATTRIBUTE_TENSOR: break;
    default: return NULL;
    }
    const tn_onnx_tensor *t = a->tensor;
    if (!t) return NULL;
    size_t bytes = tn_type_bytes(t->type, tn_element_count(t->rank, t->shape));
    tn_tensor tensor = {t->type, t->rank, t->shape, tn_duplicate(arena, t->data, bytes, 1),
                        TN_HOST_MEMORY};
    return TN_COPY(arena, tn_tensor, &tensor, 1);
}

static tn_plugin_node describe_node(tn_lowering *op, void *user) {
    TN_VECTOR(tn_attribute) shown = {0};
    for (int i = 0; i < op->node->attributes.count; i++) {
        const tn_onnx_attribute *a = &op->node->attributes.items[i];
        const void *values = attribute_values(op->ir->arena, a);
        if (values)
            TN_PUSH(op->ir->arena, shown,
                    (tn_attribute){a->name, (tn_attribute_kind)a->kind, a->count, values});
    }
    return (tn_plugin_node){sizeof(tn_plugin_node), user,        op->opset,  op->input_count,
                            op->output_count,       shown.items, shown.count};
}

void tn_lower_plugin(tn_lowering *op) {
    tn_arena *arena = op->ir->arena;
    const tn_plugin_operator *definition = &((const tn_plugin *)op->row)->definition;
    tn_value **inputs = TN_NEW(arena, tn_value *, op->input_count);
    bool *is_given = TN_NEW(arena, bool, op->input_count);
    for (int i = 0; i < op->input_count; i++) {
        inputs[i] = optional_input(op, i);
        is_given[i] = inputs[i] != NULL;
        if (inputs[i]) check_type(op, inputs[i]->type);
    }
    use *u = TN_NEW(arena, use, 1);
    *u = (use){definition, describe_node(op, definition->user), is_given};
    const tn_plugin_shape *shapes = output_shapes(op, definition, &u->node);
    tn_dims *dims = TN_NEW(arena, tn_dims, op->output_count);
    for (int i = 0; i < op->output_count; i++) dims[i] = output_dims(op, &shapes[i], i);

    tn_call call = {.state = u, .fill = {fill_on_host, definition->cuda ? fill_on_device : NULL}};
    tn_node *node = host_call(op, call, op->input_count, inputs);
    for (int i = 0; i < op->output_count; i++)
        output(op, i, tn_new_output(op->ir, node, shapes[i].type, dims[i]));
}
