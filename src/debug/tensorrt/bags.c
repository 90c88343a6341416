// The loops that PyTorch's two exporters write for EmbeddingBag, whose slices vary in size from one
// iteration to the next. They become a mask of bags by positions: a matmul with it sums the rows.
#include <math.h>
#include <string.h>

#include "debug/rewrite/match.h"
#include "debug/tensorrt/tensorrt.h"

typedef struct bags {
    const char *starts, *ends, *count; // `count` is a scalar
    const char *indices;
    const char *padding; // an index that is left out, or NULL
    const char *table;   // that `indices` pick from, or NULL if `rows` are picked already
    const char *rows, *scales;
    const tn_onnx_node *reduce;
    bool zero_if_empty;
} bags;

static bool is_on_first_axis(const tn_editor *e, const char *name) {
    return !tn_node_integer(tn_producer(e, name), "axis", 0);
}

static bool has_axis(const tn_editor *e, const tn_onnx_node *node, int64_t axis) {
    const tn_onnx_attribute *axes = tn_node_attribute(node, "axes");
    int64_t given = axes && axes->count == 1 && axes->integers ? axes->integers[0] : -1;
    return (axes || tn_known_integer(e, tn_name_at(&node->inputs, 1), &given)) && given == axis;
}

static bool reduces_rows(const tn_editor *e, const tn_onnx_node *reduce, bool keeps) {
    return has_axis(e, reduce, 0) && tn_node_integer(reduce, "keepdims", 1) == keeps;
}

static void mark_inner(tn_editor *e, tn_onnx_graph *graph) {
    for (int i = 0; i < graph->inputs.count; i++)
        tn_name_set(e->state, graph->inputs.items[i].name, graph);
    for (int i = 0; i < graph->initializers.count; i++)
        tn_name_set(e->state, graph->initializers.items[i].name, graph);
    for (int n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n].outputs.count; i++)
            tn_name_set(e->state, graph->nodes.items[n].outputs.items[i], graph);
}

// Whether these letters, where they are bound, are tensors from outside the loop's body.
static bool are_outer(const tn_editor *e, const tn_onnx_graph *body, const tn_match *m,
                      const char *letters) {
    tn_table inner = {.arena = e->arena};
    tn_editor marker = {.state = &inner};
    tn_visit_graphs(&marker, (tn_onnx_graph *)body, mark_inner);
    for (; *letters; letters++)
        if (BOUND(*m, *letters) && tn_name_get(&inner, BOUND(*m, *letters))) return false;
    return true;
}

static bool is_true(const tn_editor *e, const char *name) {
    tn_match m = {0};
    return !*name || tn_match_pattern(e, name, "#1", &m) ||
           tn_match_pattern(e, name, "Identity(#1)", &m);
}

// ---- TorchScript's form ----

static bool match_traced(const tn_editor *e, const tn_onnx_node *loop, bags *b) {
    const tn_onnx_graph *body = tn_node_graph(loop, "body");
    if (!body || body->inputs.count != 2 || body->outputs.count != 2 ||
        !*tn_name_at(&loop->inputs, 0) || !is_true(e, tn_name_at(&loop->inputs, 1)) ||
        !is_true(e, body->outputs.items[0].name))
        return false;
    tn_match m = {0};
    BOUND(m, 'i') = body->inputs.items[0].name;
    if (!tn_match_pattern(e, body->outputs.items[1].name,
                          "$r=ReduceSum|ReduceMean|ReduceMax($g, ...)", &m))
        return false;
    const char *picked = BOUND(m, 'g');
    if (tn_match_pattern(e, picked, "Mul($h, $u=Unsqueeze(Slice($w, $a, $b, #0), ...))", &m)) {
        if (!has_axis(e, tn_producer(e, BOUND(m, 'u')), 1)) return false;
        picked = BOUND(m, 'h');
    }
    if (!tn_match_pattern(e, picked,
                          "Gather($t, Slice($x, $a=Unsqueeze(Gather($s, $i), ...),"
                          "                     $b=Unsqueeze(Gather($e, $i), ...), #0))",
                          &m) ||
        !is_on_first_axis(e, picked) || !are_outer(e, body, &m, "txsew"))
        return false;
    *b = (bags){.starts = BOUND(m, 's'),
                .ends = BOUND(m, 'e'),
                .count = loop->inputs.items[0],
                .indices = BOUND(m, 'x'),
                .table = BOUND(m, 't'),
                .scales = BOUND(m, 'w'),
                .reduce = tn_producer(e, BOUND(m, 'r'))};
    return reduces_rows(e, b->reduce, false);
}

// ---- Dynamo's form ----

static const char *branch_output(const tn_onnx_node *branching, const char *branch) {
    const tn_onnx_graph *graph = tn_node_graph(branching, branch);
    return graph && graph->outputs.count ? graph->outputs.items[0].name : "";
}

// The inner loop, whose result is $c, lists the positions from $a below $b that hold no padding.
static bool match_positions(const tn_editor *e, tn_match *m) {
    const tn_onnx_graph *body = tn_node_graph(tn_producer(e, BOUND(*m, 'c')), "body");
    tn_facts first = tn_facts_of(e, BOUND(*m, 'v'));
    if (!body || body->inputs.count != 4 || body->outputs.count != 3 || *BOUND(*m, 'm') ||
        first.rank != 1 || first.shape[0])
        return false;
    BOUND(*m, 'j') = body->inputs.items[2].name;
    BOUND(*m, 'l') = body->inputs.items[3].name;
    const tn_port *results = body->outputs.items;
    if (!tn_match_pattern(e, results[1].name, "$k=Add($j, #1)", m) ||
        !tn_match_pattern(e, results[0].name, "Less($k, $b)", m) ||
        !tn_match_pattern(e, results[2].name, "If(Not(Equal(Gather($x, $j), $p)))", m))
        return false;
    const tn_onnx_node *branching = tn_producer(e, results[2].name);
    return tn_match_pattern(e, branch_output(branching, "then_branch"),
                            "Concat($l, Reshape($j, #-1))", m) &&
           tn_match_pattern(e, branch_output(branching, "else_branch"), "Identity($l)", m);
}

static bool is_zeros(const tn_editor *e, const char *name) {
    tn_match m = {0};
    if (tn_match_pattern(e, name, "Identity($z)", &m)) name = BOUND(m, 'z');
    const tn_onnx_tensor *constant = tn_name_get(&e->constants, name);
    if (!constant || !tn_is_float(constant->type)) return false;
    tn_tensor tensor = tn_view_of(constant);
    for (int64_t i = tn_count_of(&tensor); i--;)
        if (tn_real_at(&tensor, i) != 0) return false;
    return true;
}

static bool match_dynamo(tn_editor *e, const tn_onnx_node *concat, bags *b) {
    tn_match m = {0};
    const char *list = tn_name_at(&concat->inputs, 0);
    if (tn_node_integer(concat, "axis", 0) || tn_node_integer(concat, "new_axis", 0) ||
        !tn_match_pattern(e, list, "Loop($m, $g, SequenceEmpty(), #0)", &m))
        return false;
    const tn_onnx_graph *body = tn_node_graph(tn_producer(e, list), "body");
    if (!body || body->inputs.count != 4 || body->outputs.count != 3) return false;
    BOUND(m, 'q') = body->inputs.items[2].name;
    BOUND(m, 'i') = body->inputs.items[3].name;
    const tn_port *results = body->outputs.items;
    if (!tn_match_pattern(e, results[2].name, "$h=Add($i, #1)", &m) ||
        !tn_match_pattern(e, results[0].name, "Less($h, $n)", &m) ||
        !(is_true(e, BOUND(m, 'g')) || tn_match_pattern(e, BOUND(m, 'g'), "Less(#0, $n)", &m)) ||
        !tn_match_pattern(e, results[1].name,
                          "SequenceInsert($q, $y=If(Equal(Size($c=Loop.1($m, Less($a, $b),"
                          "    $a=Gather($o, $i), $v)), #0)))",
                          &m) ||
        !tn_match_pattern(e, BOUND(m, 'b'), "Gather($o, Add($i, #1))", &m) ||
        !match_positions(e, &m))
        return false;
    const tn_onnx_node *branching = tn_producer(e, BOUND(m, 'y'));
    int64_t padding;
    if (!is_zeros(e, branch_output(branching, "then_branch")) ||
        !tn_match_pattern(e, branch_output(branching, "else_branch"),
                          "$r=ReduceSum|ReduceMean|ReduceMax($f=Gather($t, $c), ...)", &m) ||
        !is_on_first_axis(e, BOUND(m, 'f')) || !are_outer(e, body, &m, "txon") ||
        !tn_known_integer(e, BOUND(m, 'p'), &padding) ||
        !reduces_rows(e, tn_producer(e, BOUND(m, 'r')), true))
        return false;
    *b = (bags){.starts = BOUND(m, 'o'),
                .ends = tn_emit_slice(e, BOUND(m, 'o'), 0, 1, INT64_MAX),
                .count = BOUND(m, 'n'),
                .indices = BOUND(m, 'x'),
                .padding = tn_emit_size(e, padding),
                .rows = BOUND(m, 't'),
                .reduce = tn_producer(e, BOUND(m, 'r')),
                .zero_if_empty = true};
    return true;
}

// ---- The replacement ----

// The first `count` bounds, as a column.
static const char *column(tn_editor *e, const char *bounds, const char *count) {
    const char *zero = tn_emit_size(e, 0), *end = EMIT(e, "Reshape", count, tn_emit_size(e, 1));
    return tn_emit_unsqueeze(e, tn_emit_cast(e, EMIT(e, "Slice", bounds, zero, end), TN_INT64), 1);
}

// Which positions each bag holds: bool [bags, positions].
static const char *emit_mask(tn_editor *e, const bags *b) {
    const char *zero = tn_emit_scalar(e, TN_INT64, 0), *one = tn_emit_scalar(e, TN_INT64, 1);
    const char *length = EMIT(e, "Gather", EMIT(e, "Shape", b->indices), zero);
    const char *positions = EMIT(e, "Range", zero, length, one);
    const char *begun = EMIT(e, "Not", EMIT(e, "Less", positions, column(e, b->starts, b->count)));
    const char *mask =
        EMIT(e, "And", begun, EMIT(e, "Less", positions, column(e, b->ends, b->count)));
    if (!b->padding) return mask;
    const char *padded = EMIT(e, "Equal", tn_emit_cast(e, b->indices, TN_INT64), b->padding);
    return EMIT(e, "And", mask, EMIT(e, "Not", padded));
}

static const char *emit_bags(tn_editor *e, const bags *b, tn_type type) {
    const char *mask = emit_mask(e, b), *shares = tn_emit_cast(e, mask, type);
    const char *rows = b->table ? EMIT(e, "Gather", b->table, b->indices) : b->rows;
    if (b->scales) rows = EMIT(e, "Mul", rows, tn_emit_unsqueeze(e, b->scales, 1));
    if (tn_node_is(b->reduce, "ReduceSum")) return EMIT(e, "MatMul", shares, rows);
    const char *sizes = tn_emit_on_axis(e, "ReduceSum", shares, 1, 13);
    if (tn_node_is(b->reduce, "ReduceMean")) {
        const char *sums = EMIT(e, "MatMul", shares, rows);
        return EMIT(e, "Div", sums, EMIT(e, "Max", sizes, tn_emit_scalar(e, type, 1)));
    }
    const char *lowest = tn_emit_scalar(e, type, -INFINITY), *zero = tn_emit_scalar(e, type, 0);
    const char *spread = EMIT(e, "Where", tn_emit_unsqueeze(e, mask, 2), rows, lowest);
    const char *most =
        tn_with_integer(e, tn_emit_on_axis(e, "ReduceMax", spread, 1, 18), "keepdims", 0);
    return b->zero_if_empty ? EMIT(e, "Where", EMIT(e, "Greater", sizes, zero), most, zero) : most;
}

bool tn_rewrite_embedding_bag(tn_editor *e, tn_onnx_node *node) {
    bags b;
    if (node->outputs.count != 1 || e->opset < 11 ||
        !(tn_node_is(node, "Loop")
              ? match_traced(e, node, &b)
              : tn_node_is(node, "ConcatFromSequence") && match_dynamo(e, node, &b)))
        return false;
    tn_facts rows = tn_facts_of(e, b.table ? b.table : b.rows);
    if (rows.rank != 2 || !tn_is_float(rows.type) || tn_facts_of(e, b.indices).rank != 1 ||
        tn_facts_of(e, b.starts).rank != 1)
        return false;
    return tn_rewritten(e, emit_bags(e, &b, rows.type), "an EmbeddingBag loop");
}
