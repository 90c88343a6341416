// The search for the fewest nodes that fail. Two bisections find where the failing stretch of the
// graph ends and starts; then ever smaller runs of nodes are taken out of it. What remains is
// entered, and the same is done within.
#include <string.h>

#include "debug/comparison.h"
#include "debug/observe.h"
#include "debug/reduce/reducer.h"
#include "runtime/context.h"

// Kinds of failure. A comparison's is FIRST_VERDICT and its tn_verdict.
enum { PASSES, CHECK_FAILS, FAULTS, FIRST_VERDICT };

// ---- One check ----

typedef struct trial {
    tn_reducer *r;
    tn_node_list nodes;
    const tn_case *made;
    int failure;
} trial;

static void destroy_engine(void *engine) {
    tn_engine_destroy(engine);
}

static void destroy_context(void *context) {
    tn_context_destroy(context);
}

static void destroy_comparison(void *comparison) {
    tn_comparison_destroy(comparison);
}

// If the whole model is compiled for certain sizes, a part is compiled for those that it has.
static tn_build_options options_for(tn_arena *arena, const trial *t) {
    tn_build_options build;
    tn_read_sized(&build, sizeof build, t->r->options.build, "tn_build_options");
    const tn_onnx_graph *graph = &t->made->network->graph;
    TN_VECTOR(tn_named_shape) shapes = {0};
    for (int i = 0; build.shape_count && i < graph->inputs.count; i++) {
        const tn_tensor *tensor = t->made->inputs[i]->tensors;
        if (graph->inputs.items[i].kind == TN_TENSOR)
            TN_PUSH(arena, shapes,
                    (tn_named_shape){graph->inputs.items[i].name, tensor->rank, tensor->shape});
    }
    build.size = sizeof build;
    build.shapes = shapes.items;
    build.shape_count = shapes.count;
    build.sealed = false;
    build.min_shape_count = build.max_shape_count = 0;
    return build;
}

static void compare_case(tn_arena *arena, void *argument) {
    trial *t = argument;
    tn_reducer *r = t->r;
    tn_build_options build = options_for(arena, t);
    tn_runtime_options runtime;
    tn_read_sized(&runtime, sizeof runtime, r->options.runtime, "tn_runtime_options");
    runtime.size = sizeof runtime;
    runtime.hooks = NULL;
    tn_engine *engine;
    tn_check(tn_engine_build(t->made->network, &build, &runtime, &engine));
    tn_defer(arena, destroy_engine, engine);
    tn_context *context;
    tn_check(tn_context_create(engine, NULL, &context));
    tn_defer(arena, destroy_context, context);
    for (int i = 0; i < tn_engine_input_count(engine); i++)
        tn_check(tn_context_set_input_list(context, tn_engine_input(engine, i)->name,
                                           t->made->inputs[i]->tensors, t->made->inputs[i]->count));
    tn_comparison *comparison;
    tn_check(tn_context_compare(context, r->options.compare, &comparison));
    tn_defer(arena, destroy_comparison, comparison);
    if (!comparison->culprit) return;
    t->failure = FIRST_VERDICT + (int)comparison->culprit->verdict;
    r->tensor = tn_format(r->arena, "%s", comparison->culprit->name);
    r->place = tn_format(r->arena, "%s", comparison->culprit->inside);
}

static void check_nodes(tn_arena *arena, void *argument) {
    trial *t = argument;
    const tn_reduce_options *options = &t->r->options;
    tn_case made = tn_make_case(arena, t->r, t->nodes);
    t->made = &made;
    if (options->check) {
        bool fails = false;
        tn_save_case(arena, t->r, &made, options->scratch);
        if (options->check(options->user, options->scratch, &fails) != TN_OK)
            tn_raise(TN_CANCELLED, "the check could not be made");
        t->failure = fails ? CHECK_FAILS : PASSES;
    } else {
        tn_status status = tn_with_arena(compare_case, t);
        if (status == TN_INTERNAL || status == TN_DEVICE_ERROR)
            t->failure = FAULTS;
        else if (!t->r->failure)
            tn_check(status);
    }
    t->made = NULL;
}

static int failure_of(tn_reducer *r, tn_node_list nodes) {
    if (r->context->cancelled) tn_raise(TN_CANCELLED, "the reduction was cancelled");
    trial t = {.r = r, .nodes = nodes};
    tn_check(tn_with_arena(check_nodes, &t));
    r->checks++;
    return t.failure;
}

static int count_nodes(tn_node_list nodes) {
    return tn_count_nodes(&(tn_network){0},
                          &(tn_onnx_graph){.nodes = {nodes.items, nodes.count, 0}});
}

bool tn_try_nodes(tn_reducer *r, tn_node_list nodes) {
    bool fails = failure_of(r, nodes) == r->failure;
    if (fails) r->nodes = nodes;
    if (r->options.report) r->options.report(r->options.user, r->checks, count_nodes(nodes), fails);
    return fails;
}

// ---- The search ----

// Nodes `first` below `end` are left out.
static bool try_gap(tn_reducer *r, int first, int end) {
    tn_node_list nodes = {0};
    for (int n = 0; n < r->nodes.count; n++)
        if (n < first || n >= end) TN_PUSH(r->arena, nodes, r->nodes.items[n]);
    return nodes.count && tn_try_nodes(r, nodes);
}

// Only the last node, and what it is computed from.
static void try_ancestors(tn_reducer *r) {
    tn_table needed = {.arena = r->arena};
    tn_onnx_node *kept = TN_NEW(r->arena, tn_onnx_node, r->nodes.count);
    int first = r->nodes.count;
    for (int n = r->nodes.count - 1; n >= 0; n--) {
        const tn_onnx_node *node = &r->nodes.items[n];
        bool feeds = first == r->nodes.count;
        for (int i = 0; i < node->outputs.count; i++)
            feeds |= tn_name_get(&needed, node->outputs.items[i]) != NULL;
        if (!feeds) continue;
        kept[--first] = *node;
        tn_names reads = tn_names_read(r->arena, node);
        for (int i = 0; i < reads.count; i++) tn_name_set(&needed, reads.items[i], node);
    }
    if (first) tn_try_nodes(r, (tn_node_list){kept + first, r->nodes.count - first, 0});
}

// A comparison has said where to look, which spares building large parts.
static void try_neighbours(tn_reducer *r) {
    enum { NEARBY = 24 };
    for (int n = 0; n < r->nodes.count && r->nodes.count > 4 * NEARBY; n++) {
        if (strcmp(tn_name_at(&r->nodes.items[n].outputs, 0), r->tensor) != 0) continue;
        int first = n > NEARBY ? n - NEARBY : 0;
        int end = n + NEARBY < r->nodes.count ? n + NEARBY : r->nodes.count;
        tn_try_nodes(r, (tn_node_list){r->nodes.items + first, end - first, 0});
        return;
    }
}

static void shrink_list(tn_reducer *r) {
    if (*r->tensor) try_neighbours(r);
    for (int passing = 0; r->nodes.count - passing > 1;) {
        int middle = (passing + r->nodes.count) / 2;
        if (!try_gap(r, middle, r->nodes.count)) passing = middle;
    }
    if (r->nodes.count == 1 || try_gap(r, 0, r->nodes.count - 1)) return;
    try_ancestors(r);
    for (int passing = 1; r->nodes.count - passing > 1;) {
        int middle = (passing + r->nodes.count) / 2;
        if (!try_gap(r, 0, r->nodes.count - middle)) passing = middle;
    }
    for (int length = (r->nodes.count + 1) / 2, removed = 1; length > 1 || removed;
         length = (length + 1) / 2) {
        removed = length > 1;
        for (int end = r->nodes.count; end > 0; end -= length)
            removed |= try_gap(r, end - length, end);
    }
}

// ---- The whole ----

typedef struct request {
    tn_reducer r;
    const tn_reduce_options *options;
    const char *folder;
    tn_reduction *result;
} request;

static void start(tn_reducer *r) {
    tn_walker walker = tn_walker_for(r->arena, r->context);
    tn_editor *e = r->editor = tn_start_editing(r->arena, (tn_network *)walker.network);
    const tn_onnx_graph *graph = &e->network->graph;
    tn_find_facts(e);
    r->spool = tn_new_spool(r->arena);
    r->inputs = r->outputs = (tn_table){.arena = r->arena};
    r->nodes = (tn_node_list){graph->nodes.items, graph->nodes.count, 0};
    r->place = r->tensor = "";
    tn_push_samples(r);
    tn_held **inputs = tn_hold_inputs(r->arena, walker.holder, r->context);
    for (int i = 0; i < graph->inputs.count; i++) {
        tn_name_set(&r->inputs, graph->inputs.items[i].name, &graph->inputs.items[i]);
        tn_keep_sample(r, graph->inputs.items[i].name, inputs[i], false);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        tn_name_set(&r->outputs, graph->outputs.items[i].name, &graph->outputs.items[i]);
    if (!r->nodes.count) tn_raise(TN_INVALID_ARGUMENT, "the model has no nodes to take away");
    tn_check(tn_sample_nodes(r, r->nodes, NULL, NULL));
}

static void reduce(tn_arena *arena, void *argument) {
    request *call = argument;
    tn_reducer *r = &call->r;
    r->arena = arena;
    tn_read_sized(&r->options, sizeof r->options, call->options, "tn_reduce_options");
    if (!call->folder || (r->options.check && !r->options.scratch))
        tn_raise(TN_INVALID_ARGUMENT,
                 "reducing needs a folder for its result, and one for a check");
    start(r);
    r->failure = failure_of(r, r->nodes);
    if (!r->failure)
        tn_raise(TN_INVALID_ARGUMENT, "%s, so there is nothing to reduce",
                 r->options.check ? "the check passes on the whole model"
                                  : "Tenon agrees with the reference on these inputs");
    do shrink_list(r);
    while (tn_enter_region(r));
    if (tn_hollow_regions(r)) shrink_list(r);

    // The outputs follow from the inputs as they are saved, which were rounded.
    tn_push_samples(r);
    tn_check(tn_sample_nodes(r, r->nodes, NULL, NULL));
    tn_case made = tn_make_case(arena, r, r->nodes);
    tn_save_case(arena, r, &made, call->folder);
    if (!call->result) return;
    const tn_network *whole = r->editor->network;
    tn_reduction result = {call->result->size, tn_count_nodes(whole, &whole->graph),
                           tn_count_nodes(made.network, &made.network->graph), r->checks};
    memcpy(call->result, &result, result.size < sizeof result ? result.size : sizeof result);
}

static void reduce_with_arena(void *argument) {
    ((request *)argument)->r.context->cancelled = false;
    tn_check(tn_with_arena(reduce, argument));
}

tn_status tn_context_reduce(tn_context *context, const tn_reduce_options *options,
                            const char *folder, tn_reduction *result) {
    request call = {{.context = context}, options, folder, result};
    return tn_serve(context, reduce_with_arena, &call);
}
