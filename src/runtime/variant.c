// Compiling a variant, and telling which variant serves a call.
#include <stdlib.h>
#include <string.h>

#include "ir/guards.h"
#include "ir/tensor.h"
#include "passes/passes.h"
#include "runtime/engine.h"

typedef struct compilation {
    tn_engine *engine;
    const tn_request *request;
    tn_arena scratch; // what outlives each attempt at the IR
    tn_assumptions assumptions;
    tn_names names;
    TN_VECTOR(int) sources;
    tn_variant *variant;
    tn_ir *ir;
} compilation;

static bool is_sequence(const tn_port *port) {
    return port->kind == TN_SEQUENCE || port->kind == TN_OPTIONAL_SEQUENCE;
}

static bool is_declared(const tn_port *port, int axis) {
    return !is_sequence(port) && axis < port->rank && port->shape[axis] >= 0;
}

// ---- The input symbols ----

static tn_fact first_fact(const tn_request *request, const tn_port *port, int input, int item,
                          int axis) {
    int64_t size = request->inputs[input].tensors[item].shape[axis];
    if (size < 0) return (tn_fact){.low = 1, .high = INT32_MAX, .hint = tn_likely_size(port, axis)};
    if (request->bound) return (tn_fact){.low = size, .high = size, .hint = size};
    if (!request->least)
        return (tn_fact){
            .low = size > 0, .high = size > INT32_MAX ? (int64_t)1 << 56 : INT32_MAX, .hint = size};
    int64_t least = request->least[input].tensors[item].shape[axis];
    int64_t most = request->most[input].tensors[item].shape[axis];
    return (tn_fact){.low = least < 0 ? 1 : least, .high = most, .hint = size};
}

// A cache starts empty, and so may any dimension of its name.
static void allow_empty_caches(compilation *c, const tn_table *growing) {
    for (int i = 0; i < c->assumptions.fact_count; i++)
        if (tn_name_get(growing, c->names.items[i])) c->assumptions.facts[i].low = 0;
}

// Dimensions that share a name share a symbol, unless the sizes at hand say otherwise.
static void share_symbols(compilation *c) {
    tn_fact *facts = c->assumptions.facts;
    tn_table first = {.arena = &c->scratch};
    for (int i = 0; i < c->assumptions.fact_count; i++) {
        const tn_fact *earlier = tn_name_get(&first, c->names.items[i]);
        if (!earlier) tn_name_set(&first, c->names.items[i], &facts[i]);
        if (!earlier || earlier->low != facts[i].low || earlier->high != facts[i].high ||
            (c->request->real && earlier->hint != facts[i].hint))
            continue;
        facts[i].replaced = true;
        TN_PUSH(&c->scratch, facts[i].multiples, (tn_multiple){1, (int)(earlier - facts)});
    }
}

static const char *symbol_name(compilation *c, const tn_port *port, int item, int axis,
                               bool shares) {
    if (is_sequence(port)) return tn_format(&c->scratch, "%s[%d].%d", port->name, item, axis);
    return shares && axis < port->rank && *port->axis_names[axis]
               ? port->axis_names[axis]
               : tn_format(&c->scratch, "%s.%d", port->name, axis);
}

// An input that the branch at hand does not use may have any shape.
static void find_symbols(compilation *c) {
    const tn_onnx_graph *graph = &c->engine->network->graph;
    bool is_open = !c->request->bound && !c->request->least;
    bool has_idle = is_open && c->request->setting;
    tn_table used =
        has_idle ? tn_names_in_use(&c->scratch, graph, c->request->setting) : (tn_table){0};
    tn_table growing = {.arena = &c->scratch}, tried = growing;
    TN_VECTOR(tn_fact) facts = {0};
    int place = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        const tn_port *port = &graph->inputs.items[i];
        bool is_idle = has_idle && !tn_name_get(&used, port->name);
        for (int item = 0; item < c->request->inputs[i].count; item++) {
            for (int k = 0; k < c->request->inputs[i].tensors[item].rank; k++, place++) {
                if (is_declared(port, k)) continue;
                const char *name = symbol_name(c, port, item, k, !is_idle);
                if (is_idle ||
                    (is_open && !tn_name_get(&tried, name) && tn_grows_along(graph, port, k)))
                    tn_name_set(&growing, name, port);
                tn_name_set(&tried, name, port);
                TN_PUSH(&c->scratch, facts, first_fact(c->request, port, i, item, k));
                TN_PUSH(&c->scratch, c->sources, place);
                TN_PUSH(&c->scratch, c->names, name);
            }
        }
    }
    c->assumptions = (tn_assumptions){.arena = &c->scratch,
                                      .sealed = c->engine->build.sealed,
                                      .real = c->request->real,
                                      .fact_count = facts.count,
                                      .facts = facts.items,
                                      .decisions = c->request->decisions,
                                      .decision_count = c->request->decision_count};
    allow_empty_caches(c, &growing);
    share_symbols(c);
}

// ---- One attempt at the IR ----

static void make_inputs(compilation *c) {
    tn_ir *ir = c->ir;
    const tn_onnx_graph *graph = &c->engine->network->graph;
    const char **names = TN_NEW(ir->arena, const char *, c->names.count);
    for (int i = 0; i < c->names.count; i++)
        names[i] = tn_format(ir->arena, "%s", c->names.items[i]);
    const tn_dim *symbols = tn_input_symbols(ir, &c->assumptions, names);
    c->variant->inputs = TN_NEW(ir->arena, tn_datum, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const tn_port *port = &graph->inputs.items[i];
        const tn_input_shape *given = &c->request->inputs[i];
        tn_datum *datum = &c->variant->inputs[i];
        *datum = (tn_datum){.is_list = is_sequence(port) && given->count >= 0, .type = port->type};
        for (int item = 0; item < given->count; item++) {
            tn_dims shape = {.rank = given->tensors[item].rank};
            for (int k = 0; k < shape.rank; k++)
                shape.at[k] = is_declared(port, k) ? tn_size(ir, port->shape[k]) : *symbols++;
            tn_value *value = tn_new_value(ir, port->type, shape);
            TN_PUSH(ir->arena, ir->main->parameters, value);
            if (datum->is_list)
                TN_PUSH(ir->arena, datum->items, value);
            else
                datum->value = value;
        }
    }
}

// The inputs as the nodes see them: a switch that is set is a constant.
static tn_datum *inputs_to_lower(const compilation *c) {
    static const bool truths[] = {false, true};
    if (!c->request->setting) return c->variant->inputs;
    const tn_onnx_ports *ports = &c->engine->network->graph.inputs;
    tn_datum *inputs = TN_COPY(c->ir->arena, tn_datum, c->variant->inputs, ports->count);
    const tn_port *port = &ports->items[c->engine->switch_input];
    tn_value **value = &inputs[c->engine->switch_input].value;
    (*value)->name = port->name;
    *value = tn_new_constant(c->ir, TN_BOOL, port->rank, port->shape,
                             &truths[c->request->setting == TN_ON], false);
    return inputs;
}

// A value of a type narrower than a byte, as the bytes that hold it.
static tn_value *pack(tn_value *x) {
    tn_ir *ir = x->ir;
    int bits = tn_type_bits(x->type);
    tn_dim count = tn_volume(ir, x->shape), width = tn_size(ir, bits);
    tn_dims shape = TN_DIMS(tn_ceil_quotient(tn_times(count, bits), tn_size(ir, 8)));
    tn_dim start = tn_times(tn_axes(shape).at[0], 8);
    tn_expr *zero = tn_integer(ir, TN_UINT16, 0), *codes = zero;
    for (int i = 0; i * bits < 8; i++) {
        tn_dim position = tn_plus(tn_quotient(start, width), i);
        tn_expr *code = tn_cast(tn_encode(tn_load_flat(x, position), x->type), TN_UINT16);
        code = tn_choose(tn_less(position, count), code, zero);
        codes = tn_or(codes, tn_binary(TN_SHIFT_LEFT, code, tn_like(zero, i * bits)));
    }
    codes = tn_binary(TN_SHIFT_RIGHT, codes, tn_cast(tn_remainder(start, width), TN_UINT16));
    return tn_map(TN_UINT8, shape, tn_cast(codes, TN_UINT8));
}

static void lower_network(void *argument) {
    compilation *c = argument;
    const tn_network *network = c->engine->fitted.network;
    tn_ir *ir = c->ir = tn_ir_create(&c->variant->arena);
    static const tn_target plainest;
    ir->target = c->engine->device ? &c->engine->device->target : &plainest;
    const tn_build_options *build = &c->engine->build;
    ir->unoptimized = build->unoptimized;
    ir->narrows = !build->keep_float32_count &&
                  (build->precision == TN_PRECISION_FP16 || build->precision == TN_PRECISION_BF16);
    make_inputs(c);
    tn_datum *made = TN_NEW(ir->arena, tn_datum, network->graph.outputs.count);
    tn_lower_network(ir, network, inputs_to_lower(c), made);

    tn_variant_output *outputs = TN_NEW(ir->arena, tn_variant_output, network->graph.outputs.count);
    for (int i = 0; i < network->graph.outputs.count; i++) {
        int count = made[i].is_list ? made[i].items.count : made[i].value != NULL;
        outputs[i] = (tn_variant_output){
            count || made[i].is_list ? count : TN_ABSENT, TN_NEW(ir->arena, tn_result, count),
            made[i].value && !made[i].value->sequence && !made[i].is_list};
        for (int item = 0; item < count; item++) {
            tn_value *value = made[i].is_list ? made[i].items.items[item] : made[i].value;
            tn_result *result = &outputs[i].results[item];
            *result = (tn_result){value->type, value->shape, value->shape, NULL};
            for (int k = 0; k < value->shape.rank && !value->sequence; k++)
                result->bounds.at[k] = tn_upper_bound(value->shape.at[k]);
            TN_PUSH(ir->arena, ir->main->results,
                    tn_type_bits(value->type) < 8 && !value->sequence ? pack(value) : value);
        }
    }
    c->variant->outputs = outputs;
}

static void build_ir(compilation *c) {
    for (;;) {
        tn_status status = tn_protect(lower_network, c);
        if (status == TN_OK || c->assumptions.interruption == TN_UNDECIDED) break;
        if (c->assumptions.interruption != TN_LEARNED) tn_reraise(status);
        tn_arena_release(&c->variant->arena);
        c->assumptions.interruption = TN_NOT_INTERRUPTED;
    }
    c->ir->origin = NULL;
}

// ---- Compiling ----

static void log_ir(const tn_engine *engine, tn_ir *ir) {
    if (!getenv("TENON_PRINT_IR")) return;
    tn_text text = {.arena = ir->arena};
    tn_print_ir(&text, ir);
    for (char *line = text.bytes, *end; (end = strchr(line, '\n')); line = end + 1)
        tn_log(&engine->hooks, TN_DEBUG, "%.*s", (int)(end - line), line);
}

static void compile(void *argument) {
    compilation *c = argument;
    tn_engine *engine = c->engine;
    tn_device *device = engine->device;
    tn_variant *variant = c->variant;
    double start = tn_seconds();
    tn_progress(&engine->hooks, "optimising", 0, 1);
    find_symbols(c);
    build_ir(c);
    if (c->request->lowers_only) return;
    tn_ir *ir = c->ir;
    tn_run_passes(ir, &device->target, &engine->build);
    log_ir(engine, ir);
    tn_target target = device->target;
    target.fuses &= !engine->build.unoptimized;
    variant->program = tn_schedule(ir, &target);
    tn_progress(&engine->hooks, "optimising", 1, 1);

    variant->bound = c->request->bound;
    variant->setting = c->request->setting;
    variant->input_symbol_count = c->sources.count;
    variant->symbol_sources = TN_COPY(ir->arena, int, c->sources.items, c->sources.count);
    for (int i = 0; i < c->assumptions.decisions_used; i++)
        TN_PUSH(ir->arena, variant->decisions, c->request->decisions[i]);
    tn_value **result = ir->main->results.items;
    for (int i = 0; variant->outputs && i < engine->network->graph.outputs.count; i++)
        for (int item = 0; item < variant->outputs[i].count; item++)
            variant->outputs[i].results[item].value = *result++;

    double planned = tn_seconds();
    device->backend->compile(device, ir, variant->program->device_steps);
    variant->is_static = tn_is_static(variant->program);
    if (variant->is_static)
        tn_plan_workspaces(&variant->program->main, 0, variant->program->main.steps.count);
    if (device->backend->record) variant->stretches = tn_find_stretches(variant->program);
    double compiled = tn_seconds();
    if (!device->absent) tn_prepare_weights(engine, variant);
    ir->assumptions = NULL;
    ir->work_left = INT64_MAX;
    tn_log(
        &engine->hooks, TN_INFO,
        "a variant of %d steps took %.2f s to plan, %.2f s to compile and %.2f s for its weights",
        variant->program->main.steps.count, planned - start, compiled - planned,
        tn_seconds() - compiled);
}

const tn_variant *tn_newest_variant(const tn_engine *engine) {
    return engine->drafts ? *engine->drafts : engine->variants;
}

void tn_free_variants(tn_variant *variants) {
    while (variants) {
        tn_variant *variant = variants;
        variants = variant->next;
        tn_arena_release(&variant->arena);
        free(variant);
    }
}

static void add_variant(tn_engine *engine, tn_variant *variant) {
    // Readers take no lock, so only the head of the list ever changes.
    variant->next = (tn_variant *)tn_newest_variant(engine);
    if (engine->drafts)
        *engine->drafts = variant;
    else
        engine->variants = variant;
    engine->variant_count++;
}

tn_variant *tn_compile_variant(tn_engine *engine, const tn_request *request) {
    compilation c = {
        .engine = engine, .request = request, .variant = calloc(1, sizeof(tn_variant))};
    if (!c.variant) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    tn_status status = tn_protect(compile, &c);
    tn_arena_release(&c.scratch);
    if (status == TN_OK) {
        add_variant(engine, c.variant);
        return c.variant;
    }
    tn_free_variants(c.variant);
    bool may_be_the_sizes = status == TN_INVALID_MODEL || status == TN_UNSUPPORTED;
    if (!may_be_the_sizes || !c.assumptions.guessed || engine->build.sealed) tn_reraise(status);
    tn_log(&engine->hooks, TN_WARNING,
           "the model will be compiled at its first run, since it fails at the sizes that were "
           "guessed: %s",
           tn_last_error());
    return NULL;
}

// ---- Matching ----

static bool has_structure(const tn_datum *datum, const tn_input_shape *given) {
    int count = datum->is_list ? datum->items.count : datum->value ? 1 : TN_ABSENT;
    for (int item = 0; item < count && count == given->count; item++)
        if ((datum->is_list ? datum->items.items[item] : datum->value)->shape.rank !=
            given->tensors[item].rank)
            return false;
    return count == given->count;
}

bool tn_variant_serves(const tn_engine *engine, const tn_variant *variant,
                       const tn_input_shape *inputs, int64_t *symbols) {
    const tn_ir *ir = variant->program->ir;
    int input_count = engine->network->graph.inputs.count, place = 0, found = 0;
    for (int i = 0; i < input_count; i++) {
        if (!has_structure(&variant->inputs[i], &inputs[i])) return false;
        for (int item = 0; item < inputs[i].count; item++)
            for (int k = 0; k < inputs[i].tensors[item].rank; k++, place++)
                if (found < variant->input_symbol_count && variant->symbol_sources[found] == place)
                    symbols[found++] = inputs[i].tensors[item].shape[k];
    }
    for (int i = 0; i < variant->input_symbol_count; i++)
        if (symbols[i] < ir->symbols.items[i]->low || symbols[i] > ir->symbols.items[i]->high)
            return false;
    tn_value *const *value = ir->main->parameters.items;
    for (int i = 0; i < input_count; i++)
        for (int item = 0; item < inputs[i].count; item++, value++)
            for (int k = 0; k < (*value)->shape.rank; k++)
                if (tn_evaluate_size((*value)->shape.at[k], symbols) !=
                    inputs[i].tensors[item].shape[k])
                    return false;
    for (int i = 0; i < ir->guards.count; i++)
        if (!tn_evaluate(ir->guards.items[i], symbols).integer) return false;
    return true;
}

static bool agrees(const tn_variant *variant, const tn_request *request) {
    return (!variant->setting || variant->setting == request->setting) &&
           variant->decisions.count >= request->decision_count &&
           (!request->decision_count || !memcmp(variant->decisions.items, request->decisions,
                                                request->decision_count * sizeof(int64_t)));
}

typedef struct search {
    tn_engine *engine;
    const tn_request *request;
    const tn_variant *found;
} search;

// The best is one that runs to the end, then one for a setting, and then one with bound sizes.
static int merit(const tn_variant *variant) {
    return 4 * (variant->outputs != NULL) + 2 * (variant->setting != TN_ANY_SETTING) +
           variant->bound;
}

static void look(tn_arena *arena, void *argument) {
    search *s = argument;
    for (const tn_variant *v = s->engine->variants; v; v = v->next)
        if ((!s->found || merit(v) > merit(s->found)) && agrees(v, s->request) &&
            tn_variant_serves(s->engine, v, s->request->inputs,
                              TN_NEW(arena, int64_t, v->input_symbol_count)))
            s->found = v;
}

static void look_or_compile(tn_arena *arena, void *argument) {
    search *s = argument;
    look(arena, s);
    if (s->found) return;
    s->found = tn_compile_variant(s->engine, s->request);
    TN_ASSERT(tn_variant_serves(s->engine, s->found, s->request->inputs,
                                TN_NEW(arena, int64_t, s->found->input_symbol_count)));
}

static void refuse_sealed(tn_arena *arena, void *argument) {
    const search *s = argument;
    const tn_engine *engine = s->engine;
    const tn_build_options *build = &engine->build;
    const tn_input_shape *least =
        tn_named_shapes(arena, engine, build->min_shapes, build->min_shape_count);
    const tn_input_shape *most =
        tn_named_shapes(arena, engine, build->max_shapes, build->max_shape_count);
    for (int i = 0; least && most && i < engine->network->graph.inputs.count; i++) {
        const tn_tensor *given = s->request->inputs[i].tensors, *high = most[i].tensors;
        int64_t *low = TN_COPY(arena, int64_t, least[i].tensors->shape, high->rank);
        bool inside = true;
        for (int k = 0; s->request->inputs[i].count == 1 && k < high->rank && k < given->rank;
             k++) {
            if (low[k] < 0) low[k] = 1;
            inside &= high->shape[k] < 0 ||
                      (given->shape[k] >= low[k] && given->shape[k] <= high->shape[k]);
        }
        if (!inside)
            tn_raise(TN_INVALID_ARGUMENT,
                     "input '%s' has shape %s, and the engine is sealed for %s to %s",
                     engine->network->graph.inputs.items[i].name,
                     tn_format_shape(arena, given->rank, given->shape),
                     tn_format_shape(arena, high->rank, low),
                     tn_format_shape(arena, high->rank, high->shape));
    }
    tn_raise(TN_INVALID_ARGUMENT,
             "the engine is sealed, and these inputs would need it to compile again");
}

const tn_variant *tn_find_variant(tn_engine *engine, const tn_request *request) {
    search s = {engine, request, NULL};
    tn_check(tn_with_arena(look, &s));
    if (s.found) return s.found;
    if (engine->build.sealed) tn_reraise(tn_with_arena(refuse_sealed, &s));
    pthread_mutex_lock(&engine->lock);
    tn_status status = tn_with_arena(look_or_compile, &s);
    pthread_mutex_unlock(&engine->lock);
    tn_check(status);
    return s.found;
}
