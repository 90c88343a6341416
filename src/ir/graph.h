// The IR: values, the primitives that make them, and blocks of those. Every value is dense and
// row-major; a transpose or a slice is a map that only loads (a view), and loads look through it.
// Everything lives in the IR's arena, and failure raises with the current origin.
#pragma once

#include "base/hash.h"
#include "base/table.h"
#include "ir/expr.h"
#include "ir/packing.h"

typedef struct tn_node tn_node;
typedef struct tn_block tn_block;
typedef TN_VECTOR(tn_value *) tn_values;
typedef TN_VECTOR(tn_expr *) tn_exprs;
typedef TN_VECTOR(tn_node *) tn_nodes;
typedef int tn_liveness; // see tn_find_live

// The ONNX node that something came from.
struct tn_origin {
    int id; // its place in tn_ir.origins
    const char *name;
    const char *type;
    const char *source;      // a line of the user's program, or ""
    const tn_origin *parent; // the node whose subgraph or function holds it
    // In a loop's, as the parent of its body's: the iteration that the body was lowered for, or the
    // first of those that a LOOP node runs.
    int64_t iteration;
    bool is_inlined;
    bool allows_16_bits; // the node says that its product may round its activations so
};

// An integer that the host knows at run time. An input symbol is an input's dimension. A late
// symbol is defined by a node.
struct tn_symbol {
    int id; // its place in tn_ir.symbols, and in a run's table of values
    const char *name;
    int64_t low, high;
    int64_t hint;
    tn_node *definer; // NULL for an input symbol
    tn_dim bound;     // a late symbol's upper bound, or NULL
    tn_liveness liveness;
};

// A copy that is pinned only for the order of its axes takes its source's storage.
typedef enum tn_arrangement {
    TN_NOT_ARRANGED,
    TN_ARRANGED_RESULT,  // the work behind it is to be done in that order
    TN_ARRANGED_OPERAND, // it is not needed if its source turns out to run along its last axis
} tn_arrangement;

struct tn_value {
    tn_ir *ir;
    int id;
    tn_type type;    // as the model has it
    tn_type storage; // as it lies in memory
    tn_dims shape;   // for a sequence: its elements', with NULL where they differ
    bool sequence;   // a host-side list of tensors, whose length is not known until the run
    tn_dim length;   // a sequence's
    const char *name;
    const tn_origin *origin;

    tn_node *producer; // NULL for constants, inputs and a block's parameters
    const void *data;  // a constant's elements, at any alignment
    bool constant;
    bool mapped; // `data` lies in a mapped file

    // It depends only on weights and bound shapes, so the prepare plan can make it.
    bool fixed;
    // Equal for fixed values with equal contents, in any variant of one network.
    tn_hash fingerprint;
    // Every element, where the value is small and all are known from symbols. Else NULL.
    tn_expr *const *elements;
    int64_t low, high; // the range of an integer's elements
    bool pinned;       // it must be stored as it is: loads do not look through it
    bool quantizes;    // a dynamic quantiser's step and zero point
    bool is_cache;     // an input: an output that lies on it needs only its new rows written
    bool paired;       // each of its 64-bit elements is two float32 statistics
    tn_arrangement arrangement;

    tn_value *successor; // that a pass has put in its place, with the same elements; or NULL

    tn_liveness liveness;
    int buffer; // set by the scheduler if it is stored: its place in a frame. Else -1
};

// X(primitive, name). Below, `in`, `out` and `sizes` are a node's inputs, outputs and sizes.
//
// MAP        out[0] is `body` at each index.
// MATMUL     in: a [B, M, K], b [B, K, N], and optionally a bias [N]. out: [B, M, N].
//            If `panel` is not 0, b is [ceil(N / panel), K, panel] instead, padded with zeros;
//            or each batch has that many panels of its own.
//            With a `part_alignment`, B is 1 and a is only the first part of the left operand. The
//            others follow the bias, and each starts at the next multiple of that along K.
//            With `gates`, b and the bias have 2 * N columns. Result j is gates[0] of sum 2 * j
//            times gates[1] of the next, each a function of tn_given alone. It takes no epilogue.
// CONV       in: x [N, H, W, C], weights [K, R, S, C / groups], optionally a bias [K].
//            out: [N, OH, OW, K]. sizes: the padding above and to the left. If `panel` is not 0,
//            the weights are packed as a matmul's b, of R * S * C rows. With `spread`, four times
//            as many follow: those of Winograd's method, with its 6 x 6 points in place of the
//            window.
//            With a `part_alignment`, x is only the first part of the channels, and the others
//            follow the bias. That divides each one's count.
//            One that has slices is three-dimensional. x is [N * D, H, W, C], the weights are
//            [K, R, S, T * C / groups], and out is [N * OD, OH, OW, K]. Further sizes: the padding
//            before the slices, N, D and OD.
//            Either may multiply codes: a of 8 bits, by b of int8 or 8-bit floats, with a depth or
//            channels that the target's alignment divides, unless each channel has its own filter.
//            The output and the bias are then int32 for integer codes in one group, and else
//            float32. Float16 operands with a float32 output stand for codes. A matmul with a
//            `packing` has quantised weights, as packing.h says, beside floats.
// ATTENTION  in: q [B, M, D], k [B, N, D], v [B, N, E]. `body` maps the given q.k to a score, over
//            axes (B, M, N). out: `gain` * softmax(scores) v, as [B / heads, M, heads, E].
//            sizes: heads. N is at least 1. q and k may both be 8-bit floats, whatever v is.
//            For each of `relative` that is set there is one more input, a table [B, M + N - 1, D].
//            Its row n - m + M - 1 times the query (the first) or the key is added to the given.
//            With `has_sinks` and no tables, in[3] is float32 [1, 1, P]. Its element b % P is one
//            more score in each row of batch b, whose value is 0.
//            A `weighting`, a function of tn_given alone that takes 0 to 0, is first applied to
//            the softmax. The values' storage holds what it gives exactly.
//            With a `quantizer`, a function of tn_given alone, out has its code for each result,
//            once that is rounded to the values' storage.
//            Where `caches` say so, k or v is codes or float32, and is converted to q's storage.
//            With `has_gains`, the last input is float32 [B / heads or 1, heads, E]. It multiplies
//            the results, as `gain` does.
// RECURRENCE in: a state [L, D, B, H] and weights [D, G * H, H]. `body` is the state after each
//            step, over the `domain` (T, L, D, B, H). Its first G numbered givens are the last
//            state's first layer times the unit's rows of weights, and the next L are the unit's
//            last state. out: float32 [T + L - 1, D, B, H], the first layer after each step and,
//            unless T is 0, any second after the last. L is 1 or 2; D, G and H are known.
// SCAN       in: [outer, n, inner]. out: the same shape, combined inclusively along n.
// SORT       in: [rows, n]. out: int64 [rows, k], the positions of each row's first k in order.
//            Stable, with NaN above everything.
// SCATTER    out[0] is in[0], with `body` combined into the element at `offset` for each index of
//            `domain`. A negative offset is skipped.
// COMPACT    in: bool [n]. out: int32 or int64 [n] that starts with the true positions; and their
//            int64 count []. In place of the input it may have `body`, over `domain`.
// SUPPRESS   in: float32 boxes [rows, n, 4] as low and high corners, best first; bool [rows, n],
//            which may be taken; a float32 overlap threshold []. sizes: the most to take from a
//            row, at most n. out: bool [rows, n], which were taken.
// READ       in: int64 [n]. Waits for it, and defines `symbols` as its elements.
// DECIDE     Checks that `sizes` equal `assumed`. If not, the run starts again in another variant.
// CHECK      Fails the run with `message` unless sizes[0] is true. {k} in it stands for sizes[k].
// IF, LOOP   Run `blocks`: see region.h.
// SEQUENCE   A tn_list_operation.
// CALL       Runs `call`: a string operator or a plugin.
#define TN_PRIMITIVES(X)                                                                           \
    X(MAP, map)                                                                                    \
    X(MATMUL, matmul)                                                                              \
    X(CONV, conv)                                                                                  \
    X(ATTENTION, attention)                                                                        \
    X(RECURRENCE, recurrence)                                                                      \
    X(SCAN, scan)                                                                                  \
    X(SORT, sort)                                                                                  \
    X(SCATTER, scatter)                                                                            \
    X(COMPACT, compact)                                                                            \
    X(SUPPRESS, suppress)                                                                          \
    X(READ, read)                                                                                  \
    X(DECIDE, decide)                                                                              \
    X(CHECK, check)                                                                                \
    X(IF, if)                                                                                      \
    X(LOOP, loop)                                                                                  \
    X(SEQUENCE, sequence)                                                                          \
    X(CALL, call)

typedef enum tn_primitive {
#define X(primitive, name) TN_##primitive##_NODE,
    TN_PRIMITIVES(X)
#undef X
} tn_primitive;

const char *tn_primitive_name(tn_primitive primitive);

// Whether a back end runs it. The runtime itself runs the others.
static inline bool tn_runs_on_device(tn_primitive primitive) {
    return primitive < TN_READ_NODE;
}

// Positions are sizes[0], and in range.
typedef enum tn_list_operation {
    TN_LIST_MAKE,    // of the inputs
    TN_LIST_UNSTACK, // of the input's slices along its first axis
    TN_LIST_INSERT,  // in[1] into in[0]
    TN_LIST_ERASE,
    TN_LIST_AT, // it defines the output's dimensions that differ among the elements
} tn_list_operation;

// Down, across, and through the slices of a volume. The last are 0 for an image.
typedef struct tn_window {
    int64_t size[3];
    int64_t stride[3];
    int64_t dilation[3];
    int64_t groups;
} tn_window;

// Attention's keys or values as a cache holds them. A code stands for itself less `zero`.
typedef struct tn_stored_cache {
    // 0 if they need no converting, and 32 for floats. With 4, a row is half as many uint8s, and
    // the first nibble is the low one.
    int bits;
    int zero;
} tn_stored_cache;

// Tensors in one kind of memory, the outputs with their shapes and their room.
typedef struct tn_filling {
    tn_arena *arena; // lasts for the run
    const tn_tensor *inputs, *outputs;
    void *stream;
} tn_filling;

// `run` is a function of host tensors, which sets each output's shape and data, in memory from
// `arena`. Without it, there is a `fill` for host memory, and perhaps one for device memory. Each
// may raise.
typedef struct tn_call {
    void (*run)(const void *state, tn_arena *arena, const tn_tensor *inputs, tn_tensor *outputs);
    const void *state;
    void (*fill[2])(const void *state, const tn_filling *filling); // by tn_memory
} tn_call;

struct tn_node {
    tn_primitive primitive;
    const tn_origin *origin;
    tn_block *block;  // that holds it
    tn_values inputs; // besides what `body` and `offset` load
    tn_values outputs;
    tn_exprs sizes;                 // symbolic operands
    TN_VECTOR(tn_symbol *) symbols; // that it defines
    tn_expr *body;
    tn_dim offset;
    tn_dims domain;
    tn_block *blocks[2];

    tn_op combine;          // SCAN, SCATTER. For a scatter, TN_GIVEN means to overwrite
    bool descending;        // SORT
    bool zero_empty_rows;   // ATTENTION: a row of -infinity gives zeros, not NaN
    bool triangular;        // ATTENTION: its spans are likely to be a causal mask's
    bool has_sinks;         // ATTENTION
    bool has_gains;         // ATTENTION
    bool relative[2];       // ATTENTION
    tn_expr *weighting;     // ATTENTION
    float gain;             // ATTENTION
    int width;              // ATTENTION: of its values, before the zeros that pad them
    tn_expr *quantizer;     // ATTENTION
    int panel;              // MATMUL, CONV
    tn_packing packing;     // MATMUL
    int part_alignment;     // MATMUL, CONV
    tn_expr *gates[2];      // MATMUL
    const char *fallback;   // why quantised operands are widened; or NULL
    bool spread;            // CONV
    tn_window window;       // CONV
    const int64_t *assumed; // DECIDE; NULL if this variant ends here, only to find the values out
    const char *message;    // CHECK
    tn_call call;           // CALL
    tn_list_operation list_operation;
    tn_stored_cache caches[2]; // ATTENTION
    const tn_origin *border;   // CONV: the node whose zeros have become its padding; or NULL
};

enum { TN_MOST_PARTS = 8 };

// The node may be NULL.
static inline bool tn_is_product_node(const tn_node *node) {
    return node && (node->primitive == TN_MATMUL_NODE || node->primitive == TN_CONV_NODE);
}

// Whether a product's input is its left operand, or a part of that.
static inline bool tn_is_left_input(int position) {
    return position == 0 || position > 2;
}

static inline bool tn_is_gated(const tn_node *node) {
    return node->gates[0];
}

static inline bool tn_has_slices(const tn_node *node) {
    return node->window.size[2];
}

// For a MATMUL or CONV.
static inline bool tn_multiplies_codes(const tn_node *node) {
    return tn_type_bits(node->inputs.items[0]->type) == 8 &&
           tn_type_bits(node->outputs.items[0]->type) == 32;
}

// Whether attention's queries and keys are codes.
static inline bool tn_scores_codes(const tn_node *node) {
    return node->primitive == TN_ATTENTION_NODE && tn_type_bits(node->inputs.items[0]->type) == 8;
}

static inline bool tn_reads_stored_caches(const tn_node *node) {
    return node->caches[0].bits || node->caches[1].bits;
}

static inline tn_dim tn_sink_count(const tn_node *attention) {
    return attention->inputs.items[3]->shape.at[2];
}

// The type of a product's bias, and of the sums that an epilogue is given.
static inline tn_type tn_sum_type(const tn_node *node) {
    return node->outputs.items[0]->type == TN_INT32 ? TN_INT32 : TN_FLOAT32;
}

// How many neighbours along the depth lie together in a panel.
static inline int tn_panel_run(const tn_node *node) {
    return tn_multiplies_codes(node) && node->window.groups <= 1 ? 4 : 1;
}

// Nodes in the order they run. They may read the values of enclosing blocks.
struct tn_block {
    tn_block *parent;
    tn_values parameters;
    tn_nodes nodes;
    tn_values results;
    tn_exprs sizes; // symbolic results
};

// A tensor that an ONNX node gives, for taps to find.
typedef struct tn_named {
    const tn_origin *origin;
    const char *name;
    const tn_value *value;
} tn_named;

struct tn_ir {
    tn_arena *arena;
    tn_block *main;  // its parameters and results are the network's input and output tensors
    tn_block *block; // where new nodes go
    const tn_origin *origin; // what they are said to come from; may be NULL
    tn_values values;
    TN_VECTOR(tn_symbol *) symbols;
    TN_VECTOR(tn_origin *) origins;
    bool *float32_origins; // by id: those whose work a lower precision leaves; the passes set it
    bool *scaling_origins; // and those whose products scale an operand into its range
    TN_VECTOR(tn_named) names;
    tn_exprs guards; // conditions on input symbols, under which this IR is the network
    struct tn_assumptions *assumptions; // see guards.h

    struct tn_interner *interner;
    tn_table maps;                         // to find a map that was made before
    tn_table reads;                        // the READ node for a value
    tn_table remembered;                   // what is made only once for a value or an expression
    tn_table settled;                      // the constant that a decision gave an expression
    struct tn_memo *extremes;              // see bounds.c
    struct tn_memo_entry *spare_memos[16]; // see intern.c
    int64_t work_left;                     // see tn_spend
    tn_node *open_check;                   // whose message is being written; see tn_demand
    tn_liveness liveness;                  // the latest
    int fresh_axis;
    const struct tn_target *target; // that it is made for; one of all zeros if it will not run
    bool narrows;                   // all of its float32 products will be in 16 bits
    bool unoptimized;               // lowering leaves out its optional rewrites
    bool has_ragged_axes;           // some axis has an extent that is loaded
};

tn_ir *tn_ir_create(tn_arena *arena);

// Raises TN_INVALID_MODEL, with the current origin.
TN_PRINTF(2) _Noreturn void tn_fail(tn_ir *ir, const char *format, ...);

// The same, but with TN_UNSUPPORTED: for a model that is past a limit.
TN_PRINTF(2) _Noreturn void tn_refuse(tn_ir *ir, const char *format, ...);

// Counts work toward the limit on it, and raises once that is passed.
void tn_spend(tn_ir *ir, int64_t work);

// Adds "at node ..., from ..." to this thread's error message.
void tn_note_origin(const tn_origin *origin);

// Raises with the message's first line, the origin, and then any further lines, which say what to
// do. The message is cut in the process.
_Noreturn void tn_raise_at(tn_status status, const tn_origin *origin, char *message);

tn_origin *tn_new_origin(tn_ir *ir, const char *name, const char *type, const char *source);

// A late symbol, which `definer` defines. `bound` may be NULL.
tn_dim tn_new_symbol(tn_node *definer, tn_ir *ir, int64_t low, tn_dim bound);

// Whether new nodes can see what `block` holds.
bool tn_in_scope(const tn_ir *ir, const tn_block *block);

// ---- Making values ----

// A value that nothing makes yet.
tn_value *tn_new_value(tn_ir *ir, tn_type type, tn_dims shape);

// A node at the end of the current block, with `count` inputs, of which NULLs are left out.
tn_node *tn_new_node(tn_ir *ir, tn_primitive primitive, int count, tn_value *const *inputs);

// Gives a node its next output. Set all else about the node first.
tn_value *tn_new_output(tn_ir *ir, tn_node *node, tn_type type, tn_dims shape);

// A constant over `data`, which must outlive the IR. With `lasting`, it outlives every variant and
// its address identifies it.
tn_value *tn_new_constant(tn_ir *ir, tn_type type, int rank, const int64_t *shape, const void *data,
                          bool lasting);

// The value whose element at tn_axes(shape) is `body`. It may be one that exists already.
//
// A reduce in `body` is evaluated afresh for each element. Make one that many elements share, such
// as a row's mean, a map of its own: the scheduler fuses it where that pays.
tn_value *tn_map(tn_type type, tn_dims shape, tn_expr *body);

// A new value with the same elements, pinned, and stored as `storage`.
tn_value *tn_pinned_copy(tn_value *x, tn_type storage);

// A small value from its elements, in row-major order.
tn_value *tn_from_elements(tn_ir *ir, tn_type type, tn_dims shape, tn_expr *const *elements);

// ---- Reading ----

// The map's body at an index, whatever it costs: tn_load for a value that is fused into its reader.
tn_expr *tn_inline(tn_value *value, tn_dims index);

static inline bool tn_is_map(const tn_value *value) {
    return value->producer && value->producer->primitive == TN_MAP_NODE;
}

// Whether loads look through it.
bool tn_is_transparent(const tn_value *value);

// Whether a map with this body is best stored, since its readers' expressions would grow too deep.
bool tn_ends_a_chain(tn_expr *body);

// The bytes that it takes in memory.
tn_dim tn_stored_bytes(const tn_value *value);

// Whether x is the elements of another value in their own order, and if so that value; else NULL.
tn_value *tn_dense_source(const tn_value *x);

// A strided view of a [B, rows, columns] value, in elements of the stored `value`:
// offset + row * strides[0] + column * strides[1]. The offset is a function of axis 0, the batch,
// and need not be affine: tn_stride tells. The strides are symbolic.
typedef struct tn_view {
    tn_value *value;
    tn_dim offset;
    tn_dim strides[2];
} tn_view;

// False if x is a view that has no such form.
bool tn_find_view(tn_value *x, tn_view *view);

// The same for an [N, H, W, C] value, as [1, pixels, C].
bool tn_find_pixels(tn_value *x, tn_view *view);

bool tn_same_dims(tn_dims a, tn_dims b);

// Calls `visit` for each expression in a node: its body, its sizes, its outputs' dimensions and so
// on. Its blocks are not entered.
void tn_visit_node(const tn_node *node, void (*visit)(void *state, tn_expr *x), void *state);

// The values that a node reads, each once, with those that its blocks take from outside.
tn_values tn_node_reads(tn_ir *ir, const tn_node *node);

// The distinct loads in an expression.
tn_exprs tn_loads(tn_expr *x);

// Raises TN_INTERNAL unless each value is made before it is read and every expression fits its
// place.
void tn_verify(tn_ir *ir);

// Dimensions for a message: numbers if the sizes at hand are real, else names.
const char *tn_dim_text(tn_dim x);
const char *tn_shape_text(tn_ir *ir, tn_dims shape);

void tn_print_ir(tn_text *text, const tn_ir *ir);
