// Networks and engines as text for people.
#include <string.h>

#include "runtime/engine.h"

typedef struct description {
    const tn_network *network;
    const tn_engine *engine;
    char **text;
} description;

static void hand_over(const tn_text *text, char **result) {
    *result = strdup(tn_text_string(text));
    if (!*result) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
}

static void print_ports(tn_text *text, const char *title, const tn_port *ports, int count) {
    static const char *const kinds[] = {"", "sequence of ", "optional ", "optional sequence of "};
    tn_print(text, "%s:\n", title);
    for (int i = 0; i < count; i++) {
        tn_print(text, "  %s: %s%s ", ports[i].name, kinds[ports[i].kind],
                 tn_type_name(ports[i].type));
        tn_print_port_shape(text, &ports[i]);
        tn_print(text, "\n");
    }
}

static void describe_network(tn_arena *arena, void *argument) {
    const description *d = argument;
    const tn_onnx_graph *graph = &d->network->graph;
    tn_text text = {.arena = arena}, unknown = {.arena = arena};
    double bytes = 0;
    for (int i = 0; i < graph->initializers.count; i++) {
        const tn_onnx_tensor *t = &graph->initializers.items[i];
        bytes += (double)tn_type_bytes(t->type, tn_element_count(t->rank, t->shape));
    }
    tn_print(&text, "opset %d, %d nodes, %.1f MB of weights%s%s\n",
             tn_opset_version(&d->network->opsets, ""), graph->nodes.count, bytes / 1e6,
             *d->network->producer ? ", from " : "", d->network->producer);
    print_ports(&text, "inputs", graph->inputs.items, graph->inputs.count);
    print_ports(&text, "outputs", graph->outputs.items, graph->outputs.count);
    tn_print(&text, "operators:\n");
    tn_count_operators(&text, d->network);
    if (tn_list_unknown_operators(&unknown, d->network))
        tn_print(&text, "unknown operators:%s\n", unknown.bytes);
    hand_over(&text, d->text);
}

tn_status tn_network_describe(const tn_network *network, char **text) {
    if (!network || !text) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    return tn_with_arena(describe_network, &(description){.network = network, .text = text});
}

static void print_variant(tn_text *text, const tn_engine *engine, const tn_variant *variant) {
    const tn_ir *ir = variant->program->ir;
    tn_print(text, "plan for");
    for (int i = 0; i < ir->main->parameters.count; i++) {
        const tn_value *input = ir->main->parameters.items[i];
        tn_print(text, "%s %s ", i ? "," : "", input->name);
        tn_print_dims(text, input->shape);
    }
    tn_print(text, "%s:\n", ir->main->parameters.count ? "" : " no inputs");
    if (variant->setting)
        tn_print(text, "  while %s is %s\n", tn_engine_input(engine, engine->switch_input)->name,
                 variant->setting == TN_ON ? "true" : "false");
    for (int i = 0; i < variant->input_symbol_count; i++) {
        const tn_symbol *symbol = ir->symbols.items[i];
        if (symbol->low < symbol->high && (symbol->low > 1 || symbol->high < INT32_MAX))
            tn_print(text, "  while %s is from %lld to %lld\n", symbol->name,
                     (long long)symbol->low, (long long)symbol->high);
    }
    for (int i = 0; i < ir->guards.count; i++) {
        tn_print(text, "  while ");
        tn_print_expr(text, ir->guards.items[i]);
        tn_print(text, "\n");
    }
    tn_print_program(text, variant->program);
    if (!variant->outputs)
        tn_print(text, "  the rest is compiled when a run has found those values\n");
}

static void describe_engine(tn_arena *arena, void *argument) {
    static const char *const precisions[] = {"the model's own types", "tf32", "fp16", "bf16"};
    const description *d = argument;
    const tn_engine *engine = d->engine;
    tn_text text = {.arena = arena};
    tn_print(&text, "engine for %s, in %s%s%s\n", engine->device->name,
             precisions[engine->build.precision], engine->build.sealed ? ", sealed" : "",
             engine->build.deterministic ? ", deterministic" : "");
    if (!engine->variants)
        tn_print(&text,
                 "no plan yet: it is compiled when the first run gives the inputs' shapes\n");
    for (const tn_variant *variant = engine->variants; variant; variant = variant->next)
        print_variant(&text, engine, variant);
    hand_over(&text, d->text);
}

tn_status tn_engine_describe(tn_engine *engine, char **text) {
    if (!engine || !text) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    pthread_mutex_lock(&engine->lock);
    tn_status status =
        tn_with_arena(describe_engine, &(description){.engine = engine, .text = text});
    pthread_mutex_unlock(&engine->lock);
    return status;
}
