// From a list of nodes to a model with its data.
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "debug/reduce/reducer.h"
#include "onnx/write.h"
#include "runtime/context.h"

// ---- Samples ----

static const tn_sample *find_sample(const tn_reducer *r, const char *name) {
    const tn_sample *found = NULL;
    for (const tn_samples *s = r->samples; s && !found; s = s->older)
        found = tn_name_get(&s->by_name, name);
    return found;
}

void tn_push_samples(tn_reducer *r) {
    tn_samples newer = {{.arena = r->arena}, r->samples};
    r->samples = TN_COPY(r->arena, tn_samples, &newer, 1);
}

void tn_keep_sample(tn_reducer *r, const char *name, tn_held *value, bool fixed) {
    tn_sample sample = {value->declared, value->is_sequence, fixed, value->count,
                        TN_NEW(r->arena, tn_spooled, value->count > 0 ? value->count : 0)};
    for (int i = 0; i < value->count; i++)
        sample.tensors[i] = tn_spool_tensor(r->spool, &value->tensors[i]);
    tn_name_set(&r->samples->by_name, name, TN_COPY(r->arena, tn_sample, &sample, 1));
}

tn_held *tn_hold_sample(const tn_reducer *r, tn_holder *holder, const char *name) {
    const tn_sample *sample = find_sample(r, name);
    if (!sample) return NULL;
    tn_held *value = tn_new_held(holder, sample->type, sample->count, sample->is_sequence);
    value->fixed = sample->fixed;
    for (int i = 0; i < value->count; i++) {
        tn_tensor *tensor = &value->tensors[i];
        *tensor = tn_unspool(r->spool, &sample->tensors[i], &value->arena);
        if (tensor->type != sample->type)
            *tensor = tn_copy_tensor(&value->arena, tensor, sample->type);
    }
    return value;
}

typedef struct sampling {
    tn_reducer *r;
    tn_node_list nodes;
    void (*also)(void *user, const tn_stop *stop);
    void *user;
} sampling;

static void keep_stop(void *user, const tn_stop *stop) {
    const sampling *s = user;
    tn_reducer *r = s->r;
    if (r->context->cancelled) tn_raise(TN_CANCELLED, "the reduction was cancelled");
    int64_t iteration = stop->scope->depth ? stop->scope->iterations[stop->scope->depth - 1] : 0;
    if (!r->checks && iteration > r->most_iterations) r->most_iterations = iteration;
    // A loop may have lost what ended it.
    if (iteration > r->most_iterations) tn_raise(TN_INVALID_MODEL, "a loop does not end");
    if (s->also) s->also(s->user, stop);
    bool in_function = false;
    for (const tn_walk_scope *scope = stop->scope; scope->owner; scope = scope->parent)
        in_function |= !scope->outer;
    if (stop->node && !in_function && !tn_name_get(&r->samples->by_name, stop->name))
        tn_keep_sample(r, stop->name, stop->value, stop->value->fixed);
}

static void sample_nodes(tn_arena *arena, void *argument) {
    sampling *s = argument;
    tn_case made = tn_make_case(arena, s->r, s->nodes);
    tn_walker walker = {.network = made.network,
                        .holder = made.holder,
                        .wide = TN_FLOAT64,
                        .threads = tn_pool_size(s->r->context->engine->device->pool),
                        .user = s,
                        .visit = keep_stop};
    tn_walk(&walker, made.inputs);
}

tn_status tn_sample_nodes(tn_reducer *r, tn_node_list nodes,
                          void (*also)(void *user, const tn_stop *stop), void *user) {
    tn_status status = tn_with_arena(sample_nodes, &(sampling){r, nodes, also, user});
    if (status == TN_CANCELLED || status == TN_IO_ERROR) tn_reraise(status);
    return status;
}

// ---- Networks ----

// A dimension varies if it did in the whole model.
static tn_port port_of(tn_arena *arena, const tn_reducer *r, const char *name) {
    const tn_sample *sample = find_sample(r, name);
    if (!sample) return tn_port_for(arena, name, TN_UNDEFINED, -1, NULL);
    if (sample->is_sequence || sample->count != 1) {
        tn_port port = tn_port_for(arena, name, sample->type, -1, NULL);
        port.kind = !sample->is_sequence         ? TN_OPTIONAL_TENSOR
                    : sample->count == TN_ABSENT ? TN_OPTIONAL_SEQUENCE
                                                 : TN_SEQUENCE;
        return port;
    }
    const tn_tensor *tensor = &sample->tensors->tensor;
    tn_facts facts = tn_facts_of(r->editor, name);
    int64_t *shape = TN_COPY(arena, int64_t, tensor->shape, tensor->rank);
    for (int k = 0; facts.rank == tensor->rank && k < facts.rank; k++)
        if (facts.shape[k] != shape[k]) shape[k] = -1;
    return tn_port_for(arena, name, sample->type, tensor->rank, shape);
}

static void add_source(tn_arena *arena, const tn_reducer *r, tn_case *made, const char *name) {
    tn_onnx_graph *graph = &made->network->graph;
    const tn_onnx_tensor *weight = tn_name_get(&r->editor->constants, name);
    tn_onnx_tensor constant = weight ? *weight : (tn_onnx_tensor){0};
    tn_held *value = weight ? NULL : tn_hold_sample(r, made->holder, name);
    if (!weight && !value) tn_raise(TN_INVALID_MODEL, "the tensor %s never had a value", name);
    if (value && (!value->fixed || value->is_sequence || value->count != 1)) {
        const tn_port *whole = tn_name_get(&r->inputs, name);
        made->inputs[graph->inputs.count] = value;
        TN_PUSH(arena, graph->inputs, whole ? *whole : port_of(arena, r, name));
        return;
    }
    if (value)
        constant = (tn_onnx_tensor){
            name, value->type, value->tensors->rank, value->tensors->shape, value->tensors->data,
            false};
    constant.name = name;
    TN_PUSH(arena, graph->initializers, constant);
}

static void add_outputs(tn_arena *arena, const tn_reducer *r, tn_onnx_graph *graph,
                        const tn_table *read) {
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_names *names = &graph->nodes.items[n].outputs;
        bool is_read = false;
        for (int i = 0; i < names->count; i++)
            is_read |= tn_name_get(read, names->items[i]) != NULL;
        for (int i = 0; i < names->count; i++) {
            const tn_port *whole = tn_name_get(&r->outputs, names->items[i]);
            if (!*names->items[i] || (is_read && !whole)) continue;
            TN_PUSH(arena, graph->outputs,
                    whole && whole->type ? *whole : port_of(arena, r, names->items[i]));
        }
    }
}

static void destroy_network(void *network) {
    tn_network_destroy(network);
}

tn_case tn_make_case(tn_arena *arena, const tn_reducer *r, tn_node_list nodes) {
    const tn_network *whole = r->editor->network;
    tn_case made = {.holder = tn_new_holder(arena), .network = tn_network_new()};
    tn_defer(arena, destroy_network, made.network);
    tn_network *network = made.network;
    network->ir_version = whole->ir_version;
    network->producer = "tenon " TN_VERSION;
    network->opsets = whole->opsets;
    network->functions = whole->functions;
    network->function_index = whole->function_index;
    network->graph.name = whole->graph.name;
    network->graph.maps = whole->graph.maps;
    network->graph.zipped = whole->graph.zipped;

    tn_table read = {.arena = arena}, defined = {.arena = arena};
    tn_names sources = {0};
    for (int n = 0; n < nodes.count; n++) {
        const tn_onnx_node *node = &nodes.items[n];
        tn_names names = tn_names_read(arena, node);
        for (int i = 0; i < names.count; i++) {
            if (!tn_name_get(&defined, names.items[i]) && !tn_name_get(&read, names.items[i]))
                TN_PUSH(arena, sources, names.items[i]);
            tn_name_set(&read, names.items[i], node);
        }
        for (int i = 0; i < node->outputs.count; i++)
            tn_name_set(&defined, node->outputs.items[i], node);
        TN_PUSH(arena, network->graph.nodes, *node);
    }
    made.inputs = TN_NEW(arena, tn_held *, sources.count);
    // The whole model's inputs come first, and in their order.
    for (int i = 0; i < whole->graph.inputs.count; i++)
        if (tn_name_get(&read, whole->graph.inputs.items[i].name))
            add_source(arena, r, &made, whole->graph.inputs.items[i].name);
    for (int i = 0; i < sources.count; i++)
        if (!tn_name_get(&r->inputs, sources.items[i]))
            add_source(arena, r, &made, sources.items[i]);
    add_outputs(arena, r, &network->graph, &read);
    tn_drop_unused_imports(network);
    tn_network_freeze(network);
    return made;
}

// ---- Files ----

static void save_values(tn_arena *arena, const tn_reducer *r, tn_holder *holder,
                        const tn_port *ports, int count, const char *stem) {
    for (int i = 0; i < count; i++) {
        tn_held *value = tn_hold_sample(r, holder, ports[i].name);
        TN_ASSERT(value);
        tn_save_proto(arena, tn_format(arena, "%s_%d.pb", stem, i), &ports[i], value->tensors,
                      value->count);
        tn_drop(value);
    }
    // A larger case may have been here before.
    while (unlink(tn_format(arena, "%s_%d.pb", stem, count)) == 0) count++;
}

static void make_folder(const char *path) {
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        tn_raise(TN_IO_ERROR, "cannot make the folder %s: %s", path, strerror(errno));
}

void tn_save_case(tn_arena *arena, const tn_reducer *r, const tn_case *made, const char *folder) {
    const tn_onnx_graph *graph = &made->network->graph;
    const char *data = tn_format(arena, "%s/test_data_set_0", folder);
    make_folder(folder);
    make_folder(data);
    tn_check(tn_network_save(made->network, tn_format(arena, "%s/model.onnx", folder)));
    save_values(arena, r, made->holder, graph->inputs.items, graph->inputs.count,
                tn_format(arena, "%s/input", data));
    save_values(arena, r, made->holder, graph->outputs.items, graph->outputs.count,
                tn_format(arena, "%s/output", data));
}
