// The inputs' shapes: checking them against what the model declares, and filling in what is left
// open.
#include <string.h>

#include "runtime/engine.h"

typedef struct lookup {
    const tn_port *ports;
    int count;
    const char *what, *name;
} lookup;

static void refuse_name(tn_arena *arena, void *argument) {
    const lookup *l = argument;
    tn_text names = {.arena = arena};
    for (int i = 0; i < l->count && i < 20; i++)
        tn_print(&names, "%s%s", i ? ", " : "", l->ports[i].name);
    tn_error(TN_INVALID_ARGUMENT, "the model has no %s named '%s'", l->what, l->name);
    tn_error_note("its %ss are: %s%s", l->what, l->count ? names.bytes : "none",
                  l->count > 20 ? ", ..." : "");
    tn_reraise(TN_INVALID_ARGUMENT);
}

int tn_find_port(const tn_engine *engine, bool is_input, const char *name) {
    const tn_onnx_graph *graph = &engine->network->graph;
    lookup l = {is_input ? graph->inputs.items : graph->outputs.items,
                is_input ? graph->inputs.count : graph->outputs.count,
                is_input ? "input" : "output", name};
    if (!name) tn_raise(TN_INVALID_ARGUMENT, "the %s's name is NULL", l.what);
    const tn_port *port = tn_name_get(&engine->ports[is_input], name);
    if (port) return (int)(port - l.ports);
    for (int i = 0; i < l.count; i++)
        if (!strcmp(l.ports[i].name, name)) return i;
    tn_reraise(tn_with_arena(refuse_name, &l));
}

typedef struct mismatch {
    const tn_port *port;
    int rank;
    const int64_t *shape;
} mismatch;

static void refuse_shape(tn_arena *arena, void *argument) {
    const mismatch *m = argument;
    tn_text declared = {.arena = arena};
    tn_print_port_shape(&declared, m->port);
    tn_raise(TN_INVALID_ARGUMENT, "input '%s' has shape %s, but the model takes %s", m->port->name,
             tn_format_shape(arena, m->rank, m->shape), declared.bytes);
}

void tn_print_port_shape(tn_text *text, const tn_port *port) {
    tn_print(text, "%s", port->rank < 0 ? "[..." : "[");
    for (int k = 0; k < port->rank; k++) {
        if (port->shape[k] >= 0)
            tn_print(text, "%s%lld", k ? ", " : "", (long long)port->shape[k]);
        else
            tn_print(text, "%s%s", k ? ", " : "", *port->axis_names[k] ? port->axis_names[k] : "?");
    }
    tn_print(text, "]");
}

void tn_check_shape(const tn_port *port, int rank, const int64_t *shape) {
    if (rank < 0 || rank > TN_MAX_RANK || (rank && !shape))
        tn_raise(TN_INVALID_ARGUMENT, "input '%s' needs a shape of 0 to %d dimensions", port->name,
                 TN_MAX_RANK);
    // Exporters declare one shape for a sequence whose elements differ.
    bool declares =
        port->rank >= 0 && port->kind != TN_SEQUENCE && port->kind != TN_OPTIONAL_SEQUENCE;
    bool fits = tn_element_count(rank, shape) >= 0 && (!declares || rank == port->rank);
    for (int k = 0; fits && declares && k < rank; k++)
        fits = port->shape[k] < 0 || port->shape[k] == shape[k];
    if (!fits) tn_reraise(tn_with_arena(refuse_shape, &(mismatch){port, rank, shape}));
}

int tn_shape_set_end(const tn_named_shape *shapes, int count, int first) {
    for (int end = first + 1; end < count; end++)
        for (int i = first; i < end; i++)
            if (!strcmp(shapes[i].name, shapes[end].name)) return end;
    return count;
}

tn_input_shape *tn_named_shapes(tn_arena *arena, const tn_engine *engine,
                                const tn_named_shape *shapes, int count) {
    const tn_onnx_graph *graph = &engine->network->graph;
    tn_input_shape *inputs = TN_NEW(arena, tn_input_shape, graph->inputs.count);
    tn_tensor *tensors = TN_NEW(arena, tn_tensor, graph->inputs.count);
    tn_table sizes = {.arena = arena};
    for (int i = 0; i < count; i++) {
        int place = tn_find_port(engine, true, shapes[i].name);
        const tn_port *port = &graph->inputs.items[place];
        if (!tn_type_bits(port->type))
            tn_raise(TN_INVALID_MODEL, "the model gives input '%s' no element type", port->name);
        tn_check_shape(port, shapes[i].rank, shapes[i].shape);
        if (inputs[place].count) continue;
        tensors[place] =
            (tn_tensor){.type = port->type, .rank = shapes[i].rank, .shape = shapes[i].shape};
        inputs[place] = (tn_input_shape){1, &tensors[place]};
        for (int k = 0; k < port->rank && port->rank == shapes[i].rank; k++)
            if (*port->axis_names[k] && !tn_name_get(&sizes, port->axis_names[k]))
                tn_name_set(&sizes, port->axis_names[k], &shapes[i].shape[k]);
    }
    for (int i = 0; i < graph->inputs.count; i++) {
        const tn_port *port = &graph->inputs.items[i];
        if (inputs[i].count) continue;
        if (port->rank < 0 || !tn_type_bits(port->type)) return NULL;
        int64_t *shape = TN_COPY(arena, int64_t, port->shape, port->rank);
        for (int k = 0; k < port->rank; k++) {
            const int64_t *size = shape[k] < 0 ? tn_name_get(&sizes, port->axis_names[k]) : NULL;
            if (size) shape[k] = *size;
        }
        tensors[i] = (tn_tensor){.type = port->type, .rank = port->rank, .shape = shape};
        inputs[i] = (tn_input_shape){1, &tensors[i]};
    }
    return inputs;
}

const tn_port *tn_open_port(const tn_engine *engine, const tn_input_shape *inputs) {
    const tn_onnx_graph *graph = &engine->network->graph;
    for (int i = 0; i < graph->inputs.count; i++) {
        const tn_port *port = &graph->inputs.items[i];
        if (inputs ? tn_element_count(inputs[i].tensors->rank, inputs[i].tensors->shape) < 0
                   : port->rank < 0)
            return port;
    }
    return NULL;
}

bool tn_takes_only_tensors(const tn_engine *engine) {
    const tn_onnx_graph *graph = &engine->network->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i].kind != TN_TENSOR) return false;
    return true;
}

// A leading dimension is mostly a batch, and a later one a length.
int64_t tn_likely_size(const tn_port *port, int axis) {
    return axis == 0 && port->rank > 1 ? 4 : 128;
}
