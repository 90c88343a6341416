#include "mutations.h"

#include <string.h>

#include "ops/lowering.h"
#include "target.h"

enum { MOST_ELEMENTS = 512 };

#define REMOVE(vector, item) (*(item) = (vector).items[--(vector).count])

// Where a mutation works. All its arrays are copied before they are changed.
typedef struct site {
    tn_arena *arena;
    tn_network *network;
    tn_onnx_graph *graph;
    tn_onnx_node *node;
} site;

static const char *new_name(const site *s) {
    return tn_format(s->arena, "v%d", below(100000));
}

// One of the names that are defined ahead of the site's node.
static const char *earlier_name(const site *s) {
    tn_names names = {0};
    const tn_onnx_graph *graph = s->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        TN_PUSH(s->arena, names, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        TN_PUSH(s->arena, names, graph->initializers.items[i].name);
    for (const tn_onnx_node *node = graph->nodes.items; node != s->node; node++)
        for (int i = 0; i < node->outputs.count; i++)
            TN_PUSH(s->arena, names, node->outputs.items[i]);
    return names.count ? *PICK(names) : "";
}

// ---- Values ----

// Copies a list, with one item more or fewer, or none.
static void *resized(const site *s, const void *items, int *count, size_t size) {
    int old = *count;
    *count = one_in(8)          ? below(2) * (TN_MAX_RANK + below(3) - 1)
             : one_in(2) && old ? old - 1
                                : old + 1;
    char *copy = tn_allocate(s->arena, *count, size);
    for (int i = 0; old && i < *count; i++)
        memcpy(copy + i * size, (const char *)items + i % old * size, size);
    return copy;
}

static const int64_t *other_shape(const site *s, const int64_t *shape, int *rank) {
    if (!*rank || one_in(3)) return resized(s, shape, rank, sizeof *shape);
    int64_t *copy = TN_COPY(s->arena, int64_t, shape, *rank), *size = &copy[below(*rank)];
    *size = other_size(*size);
    return copy;
}

// Gives a tensor another type and shape, repeating its elements. It stays as it is if that is
// large.
static void refill(const site *s, tn_onnx_tensor *tensor, tn_type type, int rank,
                   const int64_t *shape) {
    int64_t count = tn_element_count(rank, shape),
            old = tn_element_count(tensor->rank, tensor->shape);
    if (count < 0 || count > MOST_ELEMENTS || !type) return;
    void *data = tn_allocate(s->arena, tn_type_bytes(type, count), 1);
    for (int64_t i = 0; i < count; i++) {
        if (type == TN_STRING) {
            bool copies = old && tensor->type == TN_STRING;
            ((tn_string *)data)[i] =
                copies ? ((const tn_string *)tensor->data)[i % old] : (tn_string){"1", 1};
        } else {
            bool copies = old && tensor->type != TN_STRING;
            tn_scalar element = copies ? tn_read_element(tensor->type, tensor->data, i % old)
                                       : (tn_scalar){.integer = below(3)};
            tn_write_element(type, data, i,
                             tn_cast_scalar(copies ? tensor->type : TN_INT64, element, type, true));
        }
    }
    *tensor = (tn_onnx_tensor){tensor->name, type, rank, shape, data, false};
}

static tn_string other_string(const site *s, tn_string old) {
    char *text = TN_NEW(s->arena, char, old.length + 16);
    if (old.length) memcpy(text, old.bytes, old.length);
    return (tn_string){text, LLVMFuzzerMutate((uint8_t *)text, old.length, old.length + 15)};
}

static void change_element(const site *s, tn_onnx_tensor *tensor, int64_t count) {
    tn_type type = tensor->type;
    void *data = tn_duplicate(s->arena, tensor->data, tn_type_bytes(type, count), 1);
    int at = below((int)count);
    tensor->data = data;
    if (type == TN_STRING) {
        ((tn_string *)data)[at] = other_string(s, ((tn_string *)data)[at]);
        return;
    }
    tn_scalar element = tn_read_element(type, data, at);
    if (tn_is_float(type))
        element.real = other_real(element.real);
    else
        element.integer = other_integer(element.integer);
    tn_write_element(type, data, at, element);
}

static void change_tensor(const site *s, tn_onnx_tensor *tensor) {
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    int rank = tensor->rank;
    if (count && one_in(2)) {
        change_element(s, tensor, count);
    } else if (one_in(4)) {
        refill(s, tensor, some_type(), rank, tensor->shape);
    } else {
        const int64_t *shape = other_shape(s, tensor->shape, &rank);
        refill(s, tensor, tensor->type, rank, shape);
    }
}

static void change_initializer(const site *s) {
    if (s->graph->initializers.count) change_tensor(s, PICK(s->graph->initializers));
}

static void change_port(const site *s) {
    static const char *const symbols[] = {"", "N", "M"};
    bool is_input = !one_in(8);
    if (!(is_input ? s->graph->inputs.count : s->graph->outputs.count)) return;
    tn_port *port = is_input ? PICK(s->graph->inputs) : PICK(s->graph->outputs);
    if (one_in(5)) {
        port->type = some_type();
    } else if (one_in(16)) {
        port->kind = below(TN_OPTIONAL_SEQUENCE + 1);
    } else if (port->rank < 0 || one_in(32)) {
        port->rank = port->rank < 0 ? 0 : -1;
    } else if (port->rank && one_in(3)) {
        int64_t *shape = TN_COPY(s->arena, int64_t, port->shape, port->rank);
        const char **names = TN_NEW(s->arena, const char *, port->rank);
        shape[below(port->rank)] = -1;
        for (int k = 0; k < port->rank; k++) names[k] = symbols[below(TN_COUNT(symbols))];
        port->shape = shape;
        port->axis_names = names;
    } else {
        port->shape = other_shape(s, port->shape, &port->rank);
        port->axis_names = NULL;
    }
}

// These two change a size or a type wherever it is, so that what agreed goes on agreeing.
static const int64_t *with_size(const site *s, const int64_t *shape, int rank, int64_t old,
                                int64_t size) {
    int64_t *copy = TN_COPY(s->arena, int64_t, shape, rank < 0 ? 0 : rank);
    for (int k = 0; k < rank; k++)
        if (copy[k] == old) copy[k] = size;
    return copy;
}

static void change_everywhere(const site *s) {
    tn_onnx_graph *graph = s->graph;
    if (!graph->inputs.count) return;
    tn_port old = *PICK(graph->inputs);
    tn_type type = old.rank < 1 || one_in(3) ? some_type() : old.type;
    int64_t from = old.rank < 1 ? 0 : old.shape[below(old.rank)];
    int64_t to = type != old.type ? from : one_in(6) ? -1 : other_size(from);
    for (tn_port *p = graph->inputs.items; p < graph->inputs.items + graph->inputs.count; p++) {
        if (p->type == old.type) p->type = type;
        p->shape = with_size(s, p->shape, p->rank, from, to);
    }
    for (int i = 0; i < graph->initializers.count; i++) {
        tn_onnx_tensor *t = &graph->initializers.items[i];
        refill(s, t, t->type == old.type ? type : t->type, t->rank,
               with_size(s, t->shape, t->rank, from, to));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i] = (tn_port){.name = graph->outputs.items[i].name, .rank = -1};
}

static void input_to_constant(const site *s) {
    if (!s->graph->inputs.count) return;
    tn_port *port = PICK(s->graph->inputs);
    int rank = port->rank < 0 ? 0 : port->rank;
    tn_onnx_tensor tensor = {.name = port->name, .rank = 1, .shape = TN_NEW(s->arena, int64_t, 1)};
    refill(s, &tensor, port->type, rank, with_size(s, port->shape, rank, -1, 2));
    if (!tensor.type) return;
    TN_PUSH(s->arena, s->graph->initializers, tensor);
    REMOVE(s->graph->inputs, port);
}

static void constant_to_input(const site *s) {
    if (!s->graph->initializers.count) return;
    tn_onnx_tensor *t = PICK(s->graph->initializers);
    TN_PUSH(s->arena, s->graph->inputs,
            (tn_port){.name = t->name, .type = t->type, .rank = t->rank, .shape = t->shape});
    REMOVE(s->graph->initializers, t);
}

// ---- Attributes ----

static void change_values(const site *s, tn_onnx_attribute *a) {
    bool resizes = a->kind >= TN_ATTRIBUTE_FLOATS && (!a->count || one_in(4));
    int at = a->count ? below(a->count) : 0;
    if (a->kind == TN_ATTRIBUTE_INT || a->kind == TN_ATTRIBUTE_INTS) {
        int64_t *values = resizes ? resized(s, a->integers, &a->count, sizeof *values)
                                  : TN_COPY(s->arena, int64_t, a->integers, a->count);
        if (!resizes) values[at] = other_integer(values[at]);
        a->integers = values;
    } else if (a->kind == TN_ATTRIBUTE_FLOAT || a->kind == TN_ATTRIBUTE_FLOATS) {
        float *values = resizes ? resized(s, a->floats, &a->count, sizeof *values)
                                : TN_COPY(s->arena, float, a->floats, a->count);
        if (!resizes) values[at] = (float)other_real(values[at]);
        a->floats = values;
    } else if (a->strings) {
        tn_string *values = resizes ? resized(s, a->strings, &a->count, sizeof *values)
                                    : TN_COPY(s->arena, tn_string, a->strings, a->count);
        if (!resizes) values[at] = other_string(s, values[at]);
        a->strings = values;
    } else if (a->tensor) {
        change_tensor(s, (tn_onnx_tensor *)&a->tensor[at]);
    }
}

static void change_attribute(const site *s) {
    if (!s->node->attributes.count) return;
    tn_onnx_attribute *a = PICK(s->node->attributes);
    if (one_in(10))
        REMOVE(s->node->attributes, a);
    else if (one_in(30))
        *a = (tn_onnx_attribute){.name = a->name, .kind = 1 + below(TN_ATTRIBUTE_STRINGS)};
    else if (!*a->reference)
        change_values(s, a);
}

// The attributes that each operator has been seen with, in any network.
static tn_arena memory;
static tn_table attributes_by_operator = {.arena = &memory}, known = {.arena = &memory};

static void remember(const tn_onnx_node *node, const tn_onnx_attribute *a) {
    if (!a->count || a->count > 8 || !(a->integers || a->floats || a->strings)) return;
    char key[128];
    snprintf(key, sizeof key, "%s %s %d %.12s", node->type, a->name, a->count,
             a->strings ? a->strings[0].bytes : "");
    if (known.count > 20000 || tn_name_get(&known, key)) return;
    tn_name_set(&known, key, &known);
    tn_onnx_attribute copy = {tn_format(&memory, "%s", a->name), a->kind, "", .count = a->count};
    if (a->integers) copy.integers = TN_COPY(&memory, int64_t, a->integers, a->count);
    if (a->floats) copy.floats = TN_COPY(&memory, float, a->floats, a->count);
    tn_string *strings = a->strings ? TN_COPY(&memory, tn_string, a->strings, a->count) : NULL;
    for (int i = 0; strings && i < a->count; i++)
        strings[i].bytes = TN_COPY(&memory, char, strings[i].bytes, strings[i].length + 1);
    copy.strings = strings;
    tn_onnx_attributes *list = tn_name_get(&attributes_by_operator, node->type);
    if (!list)
        tn_name_set(&attributes_by_operator, node->type,
                    list = TN_NEW(&memory, tn_onnx_attributes, 1));
    TN_PUSH(&memory, *list, copy);
}

static void borrow_attribute(const site *s) {
    const tn_onnx_attributes *seen = tn_name_get(&attributes_by_operator, s->node->type);
    if (!seen) return;
    tn_onnx_attribute borrowed = *PICK(*seen);
    if (one_in(2)) change_values(s, &borrowed);
    tn_onnx_attributes *own = &s->node->attributes;
    for (int i = own->count - 1; i >= 0; i--)
        if (!strcmp(own->items[i].name, borrowed.name)) REMOVE(*own, &own->items[i]);
    TN_PUSH(s->arena, *own, borrowed);
}

// ---- Nodes and edges ----

static void import(const site *s, const char *domain) {
    if (!tn_opset_version(&s->network->opsets, domain))
        TN_PUSH(s->arena, s->network->opsets, (tn_onnx_opset){domain, 1});
}

static void change_operator(const site *s) {
    static const tn_operator *const families[] = {
#define X(family) tn_##family##_operators,
        TN_OPERATOR_FAMILIES(X)
#undef X
    };
    const tn_operator *row = families[below(TN_COUNT(families))];
    int count = 0;
    while (row[count].name) count++;
    const char *name = row[below(count)].name, *slash = strchr(name, '/');
    s->node->type = slash ? slash + 1 : name;
    s->node->domain = slash ? tn_format(s->arena, "%.*s", (int)(slash - name), name) : "";
    import(s, s->node->domain);
    for (int i = below(3); i > 0; i--) borrow_attribute(s);
}

static void change_opset(const site *s) {
    PICK(s->network->opsets)->version = 1 + below(TN_NEWEST_OPSET);
}

static const char *new_constant(const site *s) {
    int64_t shape[] = {below(5), 1 + below(3)};
    tn_onnx_tensor tensor = {.name = new_name(s), .rank = 1, .shape = (int64_t[]){0}};
    tn_type type = one_in(2) ? TN_INT64 : one_in(2) ? TN_FLOAT32 : some_type();
    refill(s, &tensor, type, below(3), TN_COPY(s->arena, int64_t, shape, 2));
    TN_PUSH(s->arena, s->graph->initializers, tensor);
    return tensor.name;
}

static void change_input(const site *s) {
    tn_names *inputs = &s->node->inputs;
    const char *name = one_in(8) ? "" : one_in(3) ? new_constant(s) : earlier_name(s);
    if (!inputs->count || one_in(3))
        TN_PUSH(s->arena, *inputs, name);
    else if (one_in(6))
        inputs->count--;
    else
        *PICK(*inputs) = name;
}

static const char *new_output(const site *s) {
    const char *name = new_name(s);
    if (s->graph == &s->network->graph || one_in(4))
        TN_PUSH(s->arena, s->graph->outputs, (tn_port){.name = name, .rank = -1});
    return name;
}

static void change_outputs(const site *s) {
    tn_onnx_graph *graph = s->graph;
    if (one_in(2) || !graph->outputs.count)
        TN_PUSH(s->arena, s->node->outputs, one_in(4) ? "" : new_output(s));
    else if (one_in(2))
        *PICK(graph->outputs) = (tn_port){.name = earlier_name(s), .rank = -1};
    else
        graph->outputs.count--;
}

// Puts a node on one of the site's inputs, or after one of its outputs.
static void insert_node(const site *s) {
    bool before = one_in(2);
    tn_names *names = before ? &s->node->inputs : &s->node->outputs;
    if (!names->count) return;
    const char **edge = PICK(*names);
    tn_onnx_node node = {.name = ""};
    TN_PUSH(s->arena, node.inputs, *edge);
    for (int i = below(3); i > 0; i--)
        TN_PUSH(s->arena, node.inputs, one_in(2) ? new_constant(s) : earlier_name(s));
    TN_PUSH(s->arena, node.outputs, before ? *edge = new_name(s) : new_output(s));
    change_operator(&(site){s->arena, s->network, s->graph, &node});
    TN_PUSH(s->arena, s->graph->nodes, node);
}

// Drops the site's node and all after it.
static void cut_short(const site *s) {
    s->graph->nodes.count = (int)(s->node - s->graph->nodes.items);
    s->graph->outputs.count = 0;
    if (s->graph->nodes.count && s->node[-1].outputs.count)
        TN_PUSH(s->arena, s->graph->outputs,
                (tn_port){.name = s->node[-1].outputs.items[0], .rank = -1});
}

// ---- Choosing ----

typedef TN_VECTOR(site) sites;

static void find_sites(tn_network *network, tn_onnx_graph *graph, sites *found) {
    for (int i = 0; i < graph->nodes.count; i++) {
        tn_onnx_node *node = &graph->nodes.items[i];
        TN_PUSH(&network->arena, *found, (site){&network->arena, network, graph, node});
        for (int k = 0; k < node->attributes.count; k++) {
            const tn_onnx_attribute *a = &node->attributes.items[k];
            remember(node, a);
            if (a->graph) find_sites(network, (tn_onnx_graph *)a->graph, found);
        }
    }
}

void mutate_network(tn_network *network) {
    static void (*const mutations[])(const site *) = {
        change_attribute,  change_attribute,   change_attribute,   borrow_attribute,
        borrow_attribute,  change_initializer, change_initializer, change_port,
        change_port,       change_port,        change_everywhere,  change_everywhere,
        input_to_constant, constant_to_input,  change_operator,    change_opset,
        change_input,      change_input,       change_outputs,     insert_node,
        cut_short,
    };
    sites found = {0};
    find_sites(network, &network->graph, &found);
    for (int i = 0; i < network->functions.count; i++)
        find_sites(network, &network->functions.items[i].body, &found);
    if (found.count) mutations[below(TN_COUNT(mutations))](PICK(found));
}

static void add_prefix(tn_arena *arena, tn_onnx_graph *graph, const char *prefix) {
#define RENAME(name) (name) = *(name) ? tn_format(arena, "%s%s", prefix, name) : ""
    for (int i = 0; i < graph->inputs.count; i++) RENAME(graph->inputs.items[i].name);
    for (int i = 0; i < graph->outputs.count; i++) RENAME(graph->outputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++) RENAME(graph->initializers.items[i].name);
    for (int i = 0; i < graph->nodes.count; i++) {
        tn_onnx_node *node = &graph->nodes.items[i];
        for (int k = 0; k < node->inputs.count; k++) RENAME(node->inputs.items[k]);
        for (int k = 0; k < node->outputs.count; k++) RENAME(node->outputs.items[k]);
        for (int k = 0; k < node->attributes.count; k++)
            if (node->attributes.items[k].graph)
                add_prefix(arena, (tn_onnx_graph *)node->attributes.items[k].graph, prefix);
    }
#undef RENAME
}

void graft_network(tn_network *network, tn_network *other) {
    tn_arena *arena = &network->arena;
    tn_onnx_graph *graph = &network->graph, *added = &other->graph;
    if (!graph->outputs.count || !added->inputs.count) return;
    add_prefix(arena, added, tn_format(arena, "%c", 'a' + below(26)));
    tn_onnx_node joint = {.type = "Identity"};
    TN_PUSH(arena, joint.inputs, PICK(graph->outputs)->name);
    tn_port *input = PICK(added->inputs);
    TN_PUSH(arena, joint.outputs, input->name);
    REMOVE(added->inputs, input);
    TN_PUSH(arena, graph->nodes, joint);
    if (one_in(2)) graph->outputs.count = 0;
#define MOVE(list)                                                                                 \
    for (int i = 0; i < added->list.count; i++) TN_PUSH(arena, graph->list, added->list.items[i])
    MOVE(nodes);
    MOVE(initializers);
    MOVE(inputs);
    MOVE(outputs);
#undef MOVE
    for (int i = 0; i < other->opsets.count; i++)
        import(&(site){.arena = arena, .network = network}, other->opsets.items[i].domain);
}
