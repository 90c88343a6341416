// Finds the ONNX nodes that a lower precision is to leave alone, before other passes blur which
// work is whose: those that the user names, and those that compute angles.
//
// A tensor that is kept is stored as float32, and any product that reads it works in float32. A
// node that is kept works in float32, with its inputs and results stored so.
#include <math.h>
#include <string.h>

#include "base/pattern.h"
#include "base/text.h"
#include "passes/pass.h"

enum { SHALLOW = 16 }; // a matmul no deeper than this is how exporters spell an outer product

// What a value feeds.
enum { ANGLE = 1, PHASE = 2 };

typedef struct keeping {
    tn_pass *pass;
    tn_table names;                   // the patterns with no wildcard, which may be thousands
    TN_VECTOR(const char *) patterns; // the rest
    tn_text path;                     // reused for each name that is matched
    bool *kept, *rounded;             // by value id
    unsigned char *feeds;             // likewise
    bool *reads_kept, *multiplies;    // by origin id
} keeping;

static bool matches(const keeping *k, const char *text) {
    for (int i = 0; *text && i < k->patterns.count; i++)
        if (tn_matches_pattern(k->patterns.items[i], text)) return true;
    return tn_name_get(&k->names, text);
}

static void append_owners(tn_text *path, const tn_origin *owner) {
    if (!owner) return;
    append_owners(path, owner->parent);
    tn_append(path, owner->name, strlen(owner->name));
    tn_append(path, "/", 1);
}

// By itself, or after the nodes around it.
static bool is_named(keeping *k, const char *name, const tn_origin *parent) {
    if (matches(k, name)) return true;
    if (!parent) return false;
    k->path.length = 0;
    append_owners(&k->path, parent);
    tn_append(&k->path, name, strlen(name));
    return matches(k, tn_text_string(&k->path));
}

// A view is stored as what it is a view of.
static void store_wide(keeping *k, const tn_value *value, bool for_readers) {
    if (for_readers) k->kept[value->id] = true;
    if (value->producer && value->origin) k->pass->float32_results[value->origin->id] = true;
    if (!value->producer || !tn_is_transparent(value)) return;
    tn_exprs loads = tn_loads(value->producer->body);
    for (int i = 0; i < loads.count; i++) store_wide(k, loads.items[i]->value, for_readers);
}

// Whether a node's operand is a kept tensor or a view of one, other than its own result.
static bool is_kept_operand(const keeping *k, const tn_node *node, const tn_value *value) {
    if (tn_is_transparent(value) && value->producer->body->op == TN_LOAD)
        value = value->producer->body->value;
    return k->kept[value->id] && (!value->producer || value->origin != node->origin);
}

static bool is_outer_product(const tn_node *node) {
    return node->primitive == TN_MATMUL_NODE && node->inputs.items[0]->shape.at[2]->high <= SHALLOW;
}

static bool loads_rounded(const keeping *k, tn_expr *x) {
    return x->op == TN_LOAD && k->rounded[x->value->id];
}

static bool gives_rounded(const keeping *k, const tn_node *node) {
    enum { MOST_OCTAVES = 2 }; // of a gain, such as an upsampling filter's
    tn_value *const *in = node->inputs.items;
    if (tn_is_product_node(node))
        return !is_outer_product(node) && !is_kept_operand(k, node, in[0]) &&
               !is_kept_operand(k, node, in[1]);
    tn_expr *x = node->body;
    if (x->op == TN_MULTIPLY && x->args[1]->op == TN_CONSTANT &&
        fabs(log2(fabs(x->args[1]->constant.real))) <= MOST_OCTAVES)
        x = x->args[0];
    return x->op == TN_ADD || x->op == TN_SUBTRACT
               ? loads_rounded(k, x->args[0]) && loads_rounded(k, x->args[1])
               : loads_rounded(k, x);
}

// Finds what is no more accurate than the narrow type, however it is stored: products of narrow
// operands, and sums of nothing else, such as the stream that a vocoder takes sines of.
static void find_rounded(keeping *k, const tn_block *block, const bool *named) {
    for (int n = 0; n < block->nodes.count; n++) {
        const tn_node *node = block->nodes.items[n];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            find_rounded(k, node->blocks[b], named);
        if (node->origin && !named[node->origin->id] && node->primitive < TN_ATTENTION_NODE)
            k->rounded[node->outputs.items[0]->id] = gives_rounded(k, node);
    }
}

static void mark_loads(keeping *k, tn_expr *x, unsigned char feeds) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) k->feeds[loads.items[i]->value->id] |= feeds;
}

static bool find_angles(void *k, tn_expr *x) {
    if (x->op == TN_SIN || x->op == TN_COS || x->op == TN_TAN) mark_loads(k, x, ANGLE);
    if (x->op == TN_ATAN) mark_loads(k, x, PHASE);
    return x->holds & TN_HAS_LOAD;
}

// An angle needs absolute accuracy, and in float16 one of 1000 is off by up to a quarter. A phase
// is the Atan of a quotient, whose two sides may both be too faint for float16.
static void follow_angles(keeping *k, const tn_node *node) {
    if (node->body) tn_visit(node->body, find_angles, k);
    const tn_value *value = node->outputs.count ? node->outputs.items[0] : NULL;
    if (!value || value->type != TN_FLOAT32) return;
    unsigned char feeds = k->feeds[value->id] & (k->rounded[value->id] ? PHASE : PHASE | ANGLE);
    if (!feeds) return;
    if (node->primitive == TN_MAP_NODE) {
        k->pass->float32_results[node->origin->id] = true;
        mark_loads(k, node->body, feeds);
    } else if (is_outer_product(node)) {
        k->pass->ir->float32_origins[node->origin->id] = true;
        for (int i = 0; i < 2; i++) k->feeds[node->inputs.items[i]->id] |= feeds;
    }
}

static void survey_block(keeping *k, const tn_block *block, const bool *named) {
    for (int n = block->nodes.count - 1; n >= 0; n--) {
        const tn_node *node = block->nodes.items[n];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            survey_block(k, node->blocks[b], named);
        if (!node->origin || !tn_runs_on_device(node->primitive)) continue;
        int id = node->origin->id;
        follow_angles(k, node);
        k->multiplies[id] |= node->primitive == TN_MATMUL_NODE || node->primitive == TN_CONV_NODE;
        tn_values reads = tn_node_reads(k->pass->ir, node);
        for (int i = 0; i < reads.count; i++) {
            // A bias is float32 in any case.
            bool is_bias = node->inputs.count > 2 && reads.items[i] == node->inputs.items[2];
            k->reads_kept[id] |= is_kept_operand(k, node, reads.items[i]) && !is_bias;
            if (named[id]) store_wide(k, reads.items[i], false);
        }
    }
}

void tn_keep_float32(tn_pass *pass, const char *const *patterns, int count) {
    tn_ir *ir = pass->ir;
    tn_arena *arena = ir->arena;
    int origins = ir->origins.count;
    ir->float32_origins = TN_NEW(arena, bool, origins);
    ir->scaling_origins = TN_NEW(arena, bool, origins);
    pass->float32_results = TN_NEW(arena, bool, origins);
    pass->kept_weights = (tn_table){.arena = arena};
    if (pass->narrow == TN_FLOAT32) return;
    keeping k = {.pass = pass,
                 .names.arena = arena,
                 .path.arena = arena,
                 .kept = TN_NEW(arena, bool, ir->values.count),
                 .feeds = TN_NEW(arena, unsigned char, ir->values.count),
                 .rounded = TN_NEW(arena, bool, ir->values.count),
                 .reads_kept = TN_NEW(arena, bool, origins),
                 .multiplies = TN_NEW(arena, bool, origins)};
    for (int i = 0; i < count; i++) {
        if (strpbrk(patterns[i], "*?"))
            TN_PUSH(arena, k.patterns, patterns[i]);
        else
            tn_name_set(&k.names, patterns[i], patterns[i]);
    }

    bool *named = TN_NEW(arena, bool, origins);
    for (int i = 0; count && i < origins; i++) {
        const tn_origin *origin = ir->origins.items[i], *parent = origin->parent;
        named[i] = is_named(&k, origin->name, parent) || (parent && named[parent->id]);
    }
    for (const tn_named *tensor = ir->names.items;
         count && tensor < ir->names.items + ir->names.count; tensor++)
        if (is_named(&k, tensor->name, tensor->origin->parent)) store_wide(&k, tensor->value, true);
    for (int i = 0; count && i < ir->values.count; i++) {
        const tn_value *value = ir->values.items[i];
        if (!value->producer && is_named(&k, value->name, NULL)) store_wide(&k, value, true);
    }
    find_rounded(&k, ir->main, named);
    survey_block(&k, ir->main, named);
    for (int i = 0; i < origins; i++)
        ir->float32_origins[i] |= named[i] || (k.reads_kept[i] && k.multiplies[i]);
    for (int i = 0; i < ir->values.count; i++)
        if (k.kept[i] && ir->values.items[i]->constant)
            tn_pointer_set(&pass->kept_weights, ir->values.items[i], pass);
}
