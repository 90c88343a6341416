// Sequences and optionals whose structure is known. Whatever takes tensors out of one is rewritten
// to read them directly, and the nodes that built it are then dead.
#include "debug/rewrite/match.h"
#include "debug/tensorrt/tensorrt.h"

enum { MOST_PIECES = 4096 };

// The `split` of a SplitToSequence, if every piece has that one length; else 0.
static int64_t even_length(const tn_editor *e, const tn_onnx_node *split) {
    const char *lengths = tn_name_at(&split->inputs, 1);
    int64_t length = 1;
    bool even =
        !*lengths || (tn_known_integer(e, lengths, &length) && !tn_facts_of(e, lengths).rank);
    return even && length > 0 && length <= INT32_MAX ? length : 0;
}

// The piece at a position, which is a list of one, of such a split.
static const char *even_piece(tn_editor *e, const tn_onnx_node *split, const char *position) {
    int64_t axis = tn_node_integer(split, "axis", 0);
    const char *length = tn_emit_size(e, even_length(e, split));
    const char *start = EMIT(e, "Mul", position, length), *end = EMIT(e, "Add", start, length);
    const char *piece = EMIT(e, "Slice", split->inputs.items[0], start, end, tn_emit_size(e, axis));
    bool keeps = *tn_name_at(&split->inputs, 1) || tn_node_integer(split, "keepdims", 1);
    return keeps ? piece : tn_emit_on_axis(e, "Squeeze", piece, axis, 13);
}

// How many pieces it has, as a list of one.
static const char *even_count(tn_editor *e, const tn_onnx_node *split) {
    const char *shape = EMIT(e, "Shape", split->inputs.items[0]);
    const char *size = EMIT(e, "Gather", shape, tn_emit_size(e, tn_node_integer(split, "axis", 0)));
    const char *rounded = EMIT(e, "Add", size, tn_emit_size(e, even_length(e, split) - 1));
    return EMIT(e, "Div", rounded, tn_emit_size(e, even_length(e, split)));
}

static bool list_pieces(tn_editor *e, const tn_onnx_node *split, tn_names *items) {
    const char *x = split->inputs.items[0], *lengths = tn_name_at(&split->inputs, 1);
    tn_facts whole = tn_facts_of(e, x), listed = tn_facts_of(e, lengths);
    int64_t axis = tn_node_integer(split, "axis", 0), length = even_length(e, split);
    if (length) {
        if (axis < 0) axis += whole.rank;
        if (!whole.sure || axis < 0 || axis >= whole.rank || whole.shape[axis] < 0 ||
            whole.shape[axis] / length > MOST_PIECES)
            return false;
        for (int64_t i = 0; i * length < whole.shape[axis]; i++)
            TN_PUSH(e->arena, *items, even_piece(e, split, tn_emit_size(e, i)));
        return true;
    }
    if (listed.rank != 1 || listed.shape[0] < 0 || listed.shape[0] > MOST_PIECES) return false;
    const char *sizes = tn_emit_cast(e, lengths, TN_INT64), *start = tn_emit_size(e, 0);
    for (int64_t i = 0; i < listed.shape[0]; i++) {
        const char *end = EMIT(e, "Add", start, tn_emit_slice(e, sizes, 0, i, i + 1));
        TN_PUSH(e->arena, *items, EMIT(e, "Slice", x, start, end, tn_emit_size(e, axis)));
        start = end;
    }
    return true;
}

// A constant position among `count` places, or -1.
static int64_t position_in(const tn_editor *e, const char *name, int length, int count) {
    int64_t position = count - 1;
    if (*name && !tn_known_integer(e, name, &position)) return -1;
    if (*name && position < 0) position += length;
    return position < count ? position : -1;
}

static bool apply_edit(tn_editor *e, const tn_onnx_node *edit, tn_names *items) {
    bool inserts = tn_node_is(edit, "SequenceInsert");
    int64_t at = position_in(e, tn_name_at(&edit->inputs, 1 + inserts), items->count,
                             items->count + inserts);
    if (at < 0) return false;
    if (!inserts) {
        for (items->count--; at < items->count; at++) items->items[at] = items->items[at + 1];
        return true;
    }
    TN_PUSH(e->arena, *items, "");
    for (int i = items->count - 1; i > at; i--) items->items[i] = items->items[i - 1];
    items->items[at] = tn_name_at(&edit->inputs, 1);
    return true;
}

// A sequence's elements, if their number is known.
static bool list_items(tn_editor *e, const char *sequence, tn_names *items) {
    TN_VECTOR(const tn_onnx_node *) edits = {0};
    const tn_onnx_node *node = tn_producer(e, sequence);
    for (; node && tn_node_is(node, "SequenceInsert SequenceErase");
         node = tn_producer(e, tn_name_at(&node->inputs, 0)))
        TN_PUSH(e->arena, edits, node);
    if (!node || !tn_node_is(node, "SequenceEmpty SequenceConstruct SplitToSequence") ||
        (tn_node_is(node, "SplitToSequence") &&
         (!node->inputs.count || !list_pieces(e, node, items))))
        return false;
    for (int i = 0; tn_node_is(node, "SequenceConstruct") && i < node->inputs.count; i++)
        TN_PUSH(e->arena, *items, node->inputs.items[i]);
    while (edits.count)
        if (!apply_edit(e, edits.items[--edits.count], items)) return false;
    return true;
}

static const char *read_even_split(tn_editor *e, const tn_onnx_node *node,
                                   const tn_onnx_node *split) {
    if (tn_node_is(node, "SequenceLength"))
        return tn_emit_on_axis(e, "Squeeze", even_count(e, split), 0, 13);
    const char *given = tn_name_at(&node->inputs, 1);
    int64_t known;
    if (tn_known_integer(e, given, &known) && known >= 0)
        return even_piece(e, split, tn_emit_size(e, known));
    const char *position = tn_emit_cast(e, given, TN_INT64);
    position = EMIT(e, "Reshape", position, tn_emit_size(e, 1));
    const char *from_end = EMIT(e, "Add", position, even_count(e, split));
    const char *negative = EMIT(e, "Less", position, tn_emit_size(e, 0));
    return even_piece(e, split, EMIT(e, "Where", negative, from_end, position));
}

static const char *read_sequence(tn_editor *e, const tn_onnx_node *node) {
    const tn_onnx_node *maker = tn_producer(e, node->inputs.items[0]);
    if (maker && tn_node_is(maker, "SplitToSequence") && maker->inputs.count &&
        even_length(e, maker) && !tn_node_is(node, "ConcatFromSequence"))
        return read_even_split(e, node, maker);
    tn_names items = {0};
    if (!list_items(e, node->inputs.items[0], &items)) return NULL;
    if (tn_node_is(node, "SequenceLength")) return tn_emit_scalar(e, TN_INT64, items.count);
    if (tn_node_is(node, "SequenceAt")) {
        int64_t at = position_in(e, tn_name_at(&node->inputs, 1), items.count, items.count);
        return at < 0 ? NULL : items.items[at];
    }
    if (!items.count) return NULL;
    int64_t axis = tn_node_integer(node, "axis", 0);
    for (int i = 0; tn_node_integer(node, "new_axis", 0) && i < items.count; i++)
        items.items[i] = tn_emit_unsqueeze(e, items.items[i], axis);
    return tn_with_integer(e, tn_emit_node(e, "Concat", items.count, items.items), "axis", axis);
}

static const char *read_optional(tn_editor *e, const tn_onnx_node *node) {
    const char *optional = tn_name_at(&node->inputs, 0), *element = optional;
    const tn_onnx_node *maker = tn_producer(e, optional);
    if (maker && tn_node_is(maker, "Optional"))
        element = tn_name_at(&maker->inputs, 0);
    else if (*optional && (maker ? tn_has_subgraphs(maker) : !tn_facts_of(e, optional).type))
        return NULL;
    if (tn_node_is(node, "OptionalHasElement")) return tn_emit_scalar(e, TN_BOOL, *element != 0);
    return *element ? element : NULL;
}

bool tn_rewrite_sequence(tn_editor *e, tn_onnx_node *node) {
    if (node->outputs.count != 1) return false;
    if (tn_node_is(node, "OptionalHasElement OptionalGetElement")) {
        const char *value = read_optional(e, node);
        return value && tn_rewritten(e, value, "a read of an optional");
    }
    if (!tn_node_is(node, "SequenceAt SequenceLength ConcatFromSequence") || !node->inputs.count)
        return false;
    const char *value = read_sequence(e, node);
    return value && tn_rewritten(e, value, "a read of a sequence");
}
