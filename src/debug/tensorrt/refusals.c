// What TensorRT 11.1's published table refuses, and its notes on the operators that it takes.
#include <string.h>

#include "debug/tensorrt/tensorrt.h"

enum { MOST_RANK = 8, TOP_K_LIMIT = 3840 };

static const char unsupported[] =
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert "
    "SequenceLength SequenceMap SplitToSequence Optional OptionalGetElement OptionalHasElement "
    "ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul BitShift BitwiseAnd "
    "BitwiseNot BitwiseOr BitwiseXor RegexFullMatch StringConcat StringNormalizer StringSplit "
    "TfIdfVectorizer AffineGrid CenterCropPad Col2Im ImageDecoder MaxRoiPool MaxUnpool Compress "
    "Unique DFT MelWeightMatrix Det Bernoulli Multinomial NegativeLogLikelihoodLoss "
    "SoftmaxCrossEntropyLoss";

static bool is_main_output(const tn_editor *e, const char *name) {
    for (int i = 0; i < e->network->graph.outputs.count; i++)
        if (!strcmp(e->network->graph.outputs.items[i].name, name)) return true;
    return false;
}

static const char *refused_tensor(const tn_editor *e, const char *name, bool is_intermediate) {
    tn_facts facts = tn_facts_of(e, name);
    if (facts.rank > MOST_RANK) return "a tensor has more than 8 dimensions";
    if (facts.type == TN_UINT8 && is_intermediate) return "uint8 is only for inputs and outputs";
    bool refused = facts.type == TN_INT16 || facts.type == TN_UINT16 || facts.type == TN_UINT32 ||
                   facts.type == TN_UINT64 || facts.type == TN_STRING;
    return refused ? tn_format(e->arena, "the type %s is not supported", tn_type_name(facts.type))
                   : NULL;
}

static bool is_all_zero(const tn_editor *e, const char *name) {
    const tn_onnx_tensor *constant = tn_name_get(&e->constants, name);
    if (!constant) return !*name;
    tn_tensor tensor = tn_view_of(constant);
    for (int64_t i = tn_count_of(&tensor); i--;)
        if (tn_real_at(&tensor, i) != 0) return false;
    return true;
}

static const char *axes_input(const tn_onnx_node *node) {
    bool second = !strncmp(node->type, "Reduce", 6) || tn_node_is(node, "Squeeze Unsqueeze CumSum");
    return second                          ? tn_name_at(&node->inputs, 1)
           : tn_node_is(node, "Slice Pad") ? tn_name_at(&node->inputs, 3)
                                           : "";
}

static bool is_dilated(const tn_onnx_node *node) {
    const tn_onnx_attribute *dilations = tn_node_attribute(node, "dilations");
    for (int k = 0; dilations && dilations->integers && k < dilations->count; k++)
        if (dilations->integers[k] != 1) return true;
    return false;
}

static bool branches_differ(const tn_editor *e, const tn_onnx_node *node) {
    const tn_onnx_graph *yes = tn_node_graph(node, "then_branch"),
                        *no = tn_node_graph(node, "else_branch");
    for (int i = 0; yes && no && i < yes->outputs.count && i < no->outputs.count; i++) {
        int a = tn_facts_of(e, yes->outputs.items[i].name).rank,
            b = tn_facts_of(e, no->outputs.items[i].name).rank;
        if (a >= 0 && b >= 0 && a != b) return true;
    }
    return false;
}

static bool shapes_differ(tn_facts a, tn_facts b) {
    if (a.rank < 0 || b.rank < 0) return false;
    if (a.form && b.form) return a.form != b.form;
    for (int k = 0; k < a.rank && a.rank == b.rank; k++)
        if (a.shape[k] != b.shape[k]) return true;
    return a.rank != b.rank;
}

static bool carries_changing_shape(const tn_editor *e, const tn_onnx_node *node) {
    const tn_onnx_graph *body = tn_node_graph(node, "body");
    for (int i = 2; body && i < node->inputs.count && i <= body->outputs.count; i++)
        if (shapes_differ(tn_facts_of(e, node->inputs.items[i]),
                          tn_facts_of(e, body->outputs.items[i - 1].name)))
            return true;
    return false;
}

static const char *refused_use(const tn_editor *e, const tn_onnx_node *node) {
    int64_t k = tn_node_integer(node, "k", 0);
    if (*axes_input(node) && !tn_name_get(&e->constants, axes_input(node)))
        return "its axes are not constants";
    if (tn_node_is(node, "If") && branches_differ(e, node)) return "its branches differ in rank";
    if (tn_node_is(node, "Loop") && carries_changing_shape(e, node))
        return "a value that it carries may change shape";
    if (tn_node_is(node, "QuantizeLinear DequantizeLinear") &&
        !is_all_zero(e, tn_name_at(&node->inputs, 2)))
        return "its zero point is not zero";
    if (tn_node_is(node, "TopK") && (k || tn_known_integer(e, tn_name_at(&node->inputs, 1), &k)) &&
        k >= TOP_K_LIMIT)
        return "K is 3840 or more";
    if (tn_node_is(node, "ScatterND") && tn_node_attribute(node, "reduction"))
        return "it has a reduction";
    if (tn_node_is(node, "GridSample") && tn_facts_of(e, tn_name_at(&node->inputs, 0)).rank > 4)
        return "its input has more than 4 dimensions";
    if (tn_node_is(node, "Resize") && (!strcmp(tn_node_string(node, "mode", ""), "cubic") ||
                                       tn_node_integer(node, "antialias", 0)))
        return "it is cubic or antialiased";
    return tn_node_is(node, "MaxPool AveragePool LpPool") && is_dilated(node) ? "it is dilated"
                                                                              : NULL;
}

static const char *refusal(const tn_editor *e, const tn_onnx_node *node) {
    if (tn_node_is(node, unsupported)) return "the operator is not supported";
    if (*node->domain)
        return !strcmp(node->domain, "trt") || strstr(node->type, "_TRT")
                   ? NULL
                   : tn_format(e->arena, "an operator of %s needs a plugin", node->domain);
    const char *why = refused_use(e, node);
    for (int i = 0; i < node->inputs.count && !why; i++)
        why = refused_tensor(e, node->inputs.items[i], false);
    for (int i = 0; i < node->outputs.count && !why; i++)
        why = refused_tensor(e, node->outputs.items[i], !is_main_output(e, node->outputs.items[i]));
    return why;
}

typedef struct listing {
    tn_text *text;
    int count;
} listing;

static void list_graph(tn_editor *e, tn_onnx_graph *graph) {
    listing *list = e->state;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        const char *why = refusal(e, node);
        if (!why) continue;
        list->count++;
        tn_print(list->text, "  node %s (%s)%s%s: %s\n", tn_node_label(node), node->type,
                 *node->source ? ", from " : "", node->source, why);
    }
}

int tn_list_refusals(tn_editor *e, tn_text *text) {
    listing list = {text, 0};
    e->state = &list;
    tn_index_network(e);
    tn_visit_graphs(e, &e->network->graph, list_graph);
    e->state = NULL;
    return list.count;
}
