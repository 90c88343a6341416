// A plan: a block's work as steps over stored values. Each step is a node with all that was fused
// into it, and its expressions load by offset (TN_LOAD_AT).
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

typedef struct tn_plan tn_plan;

enum { TN_FIRST_TABLE_VIEW = 4 };

// A stretch of a matmul's depth, or of a convolution's channels, that lies in a value of its own.
typedef struct tn_left_part {
    tn_view view;
    int64_t start, width;
} tn_left_part;

enum { TN_LANES = 4 };

// A moment in a run: for each lane, the place in the main plan up to which its steps have finished.
typedef struct tn_clock {
    int places[TN_LANES];
} tn_clock;

// By primitive:
//
// MAP        outputs[0] is `body` over the axes of `domain`, densely. Axes of extent 1 are gone and
//            neighbours are merged where possible, but the rank is at least 1.
//            With a `byproduct`, that is outputs[1] in the same way. Its reduces are the body's.
//            A bundle has no body but `members`: MAP steps, none of which reads another's output.
//            Its outputs and reads are theirs, and its domain is the sum of their volumes.
// SCATTER    The same domain and body, with `offset`. The runtime has put inputs[0] in the output.
// MATMUL     `domain` is (B, M, N) and `depth` is K. views[0] is a, as [B, M, K], and views[1] is
//            b, as [B, K, N]. They have one storage type, and each has a stride of 1. A packed b
//            has only its value. The output is dense, and its storage may be another type.
//            If it has `parts`, a is those, with zeros between them, and views[0] is the first.
//            If the node has gates, N is b's, and the output has half as many columns.
// CONV       `domain` is (1, output pixels, K) and `depth` is a filter's size. views[0] is x, as
//            [1, pixels, C], and is dense unless the target slices channels. views[1] has only its
//            value, which is dense. Sizes are in the shapes of the node's inputs and output.
//            For both, `bias` is NULL or dense. `body` is NULL, or an epilogue over the
//            axes of `domain`: a function of tn_given, the sum with its bias, of tn_sum_type.
//            A `byproduct` is outputs[1], densely: a function of tn_given, the output's element,
//            for `byproduct_width` columns from `byproduct_start` on. Its axis 2 counts from there.
// ATTENTION  `domain` is (B, M, N), which `body` is over. The views are q, k, v, the output and the
//            two tables, if there. Each has strides[1] = 1, and the rest multiples of the target's
//            alignment. All but `caches` have one storage type. `depth` is D, and `width` is E.
//            `bias` is NULL, or the sinks; and `gains` is NULL, or dense.
// RECURRENCE Its node's `domain` and `body`, on dense `inputs`.
// the rest   As their nodes, on dense `inputs` and `outputs`.
typedef struct tn_step {
    tn_primitive primitive;
    const tn_node *node;
    tn_values inputs;
    tn_values outputs;
    tn_dims domain;
    int upright; // if a map's rows run along an outer axis, how many axes follow that; else 0
    tn_expr *body, *byproduct;
    int64_t byproduct_start;
    tn_dim byproduct_width;
    tn_dim offset;
    tn_dim depth, width;
    tn_view views[TN_FIRST_TABLE_VIEW + 2];
    TN_VECTOR(tn_left_part) parts;
    TN_VECTOR(const struct tn_step *) members;
    tn_value *bias, *gains;
    tn_plan *plans[2]; // for the node's blocks

    tn_expr *indexed_body; // a plain map's, over its output's axes, with loads by index
    // NULL, or what may run instead if each of its scatters' outputs lies on inputs[0]. It is a
    // SCATTER step, or a bundle that has some, and is in no plan.
    struct tn_step *shortcut;
    bool is_shortcut;

    tn_values reads; // every stored value that it reads
    uint64_t tables; // a bit for each of the first reads that is indexed by data
    tn_values frees; // the late values that nothing needs after it
    bool loads_base; // a scatter's expressions read its inputs[0]
    bool wide;       // its offsets may need more than 32 bits
    TN_VECTOR(const tn_origin *) origins;

    // In a fork: steps of the main plan that may run side by side, after all that precede them in
    // it and before all that follow. Those of one lane run in order.
    int fork_end;           // the place after the fork's last step; 0 outside any
    int lane;               // 0 outside any
    TN_VECTOR(int) follows; // the places of the fork's steps that it waits for
    tn_clock after;         // all that has finished when it starts

    // Set by the back end.
    const void *code;
    const char *label; // what runs, for people
    tn_dim workspace;  // bytes of temporary memory that it needs, or NULL

    // Set by the runtime: the workspace is part of the scratch memory, and not taken when it runs.
    bool plans_workspace;
} tn_step;

typedef TN_VECTOR(tn_step *) tn_steps;

struct tn_plan {
    const tn_block *block;
    tn_steps steps;
};

// Where a stored value's memory comes from.
typedef enum tn_home {
    TN_HOME_OUTSIDE, // an input
    TN_HOME_OUTPUT,  // the caller's or the context's buffer
    TN_HOME_WEIGHT,  // the engine: a constant, or a result of the prepare plan
    TN_HOME_SLOT,    // the context's scratch memory, at a place known when the run starts
    TN_HOME_LATE,    // taken from a pool when its step runs, or handed to it by a region
} tn_home;

// An output may lie exactly on an input that its step reads, if these two have one shape.
typedef struct tn_underlay {
    tn_value *input, *output;
} tn_underlay;

typedef struct tn_buffer {
    tn_value *value;
    tn_home home;
    tn_dim bytes;    // exactly; NULL for a sequence
    tn_dim capacity; // a bound in input symbols, or NULL
    int slot;        // TN_HOME_SLOT: its own, or that of the scatter's base that it replaces
    bool mailed;     // only the next step reads it, a READ, so it may lie in the queue's mailbox
    // In the main plan: where an output is written, and where an input is last needed.
    int first_place, last_place;
    TN_VECTOR(tn_underlay) underlays;
} tn_buffer;

enum { TN_MAILBOX_BYTES = 256 };

// A part of the scratch memory, in use from one step of the main plan to another.
typedef struct tn_slot_plan {
    int first, last;
    int64_t bytes;        // at the expected sizes, and at least 1
    TN_VECTOR(int) below; // it starts where the highest of these slots ends
} tn_slot_plan;

typedef struct tn_program {
    tn_ir *ir;
    tn_plan prepare; // makes the fixed values, once
    tn_plan main;
    TN_VECTOR(tn_buffer) buffers;  // indexed by tn_value.buffer
    TN_VECTOR(tn_slot_plan) slots; // in the order of their first steps
    int *slot_order;               // each after those below it
    tn_steps device_steps;         // of every plan, nested ones too, and then the shortcuts
} tn_program;

// What expressions of input symbols have come to. Like layers ask for the same ones.
typedef struct tn_size_memo {
    struct {
        const tn_expr *x;
        int64_t value;
    } places[256];
} tn_size_memo;

// Where each stored value lies and what each symbol is, during a run.
typedef struct tn_frame {
    void **buffers;
    int64_t *symbols;
    void *workspace;    // aligned to 256; at least what the step asked for, holding anything
    tn_size_memo *memo; // or NULL
} tn_frame;

// An integer's value. One thread at a time may ask, if the frame has a memo.
static inline int64_t tn_size_in(const tn_frame *frame, tn_expr *x) {
    if (x->op == TN_CONSTANT) return x->constant.integer;
    if (!frame->memo || x->holds & TN_HAS_LATE_SYMBOL)
        return tn_evaluate(x, frame->symbols).integer;
    int place = x->id % TN_COUNT(frame->memo->places);
    if (frame->memo->places[place].x != x) {
        frame->memo->places[place].value = tn_evaluate(x, frame->symbols).integer;
        frame->memo->places[place].x = x;
    }
    return frame->memo->places[place].value;
}

tn_program *tn_schedule(tn_ir *ir, const tn_target *target);

// A MAP step that computes what a MATMUL, CONV or ATTENTION step does, epilogue included: slow, and
// always right.
tn_step *tn_step_as_map(const tn_step *step);

// What attention takes as a key (side 0) or a value, in float32, at a batch, a key and a column.
tn_expr *tn_attended_element(const tn_step *step, int side, tn_dims index);

// An element of attention's `gains`.
tn_expr *tn_gain_of(const tn_step *step, tn_dim batch, tn_dim column);

// How many consecutive batches of attention have the same keys and values, as in grouped queries.
int tn_heads_that_share(const tn_step *step);

// After how many such groups the keys (side 0) or the values repeat, as when all samples share
// them.
tn_dim tn_distinct_heads(const tn_step *step, int side);

// That in which attention mixes its values, and gives results that it does not quantise.
static inline tn_type tn_attention_storage(const tn_step *step) {
    return step->views[step->node->caches[1].bits ? 0 : 2].value->storage;
}

// A MAP step that makes the step's output from `epilogue`, which is over the step's domain. Its
// given is what the output already holds. The step's gates, if any, come after it.
tn_step *tn_epilogue_as_map(const tn_step *step, tn_expr *epilogue);

// A MAP step that makes a product's byproduct from its output. The two above leave that out.
tn_step *tn_byproduct_as_map(const tn_step *step);

static inline bool tn_makes_host_wait(const tn_step *step) {
    return step->primitive == TN_READ_NODE || step->primitive == TN_DECIDE_NODE ||
           step->primitive == TN_CALL_NODE;
}

bool tn_has_late_shape(const tn_value *value);

// Sizes that depend on data are tied to the others in ways that no guard tells.
bool tn_has_late_sizes(const tn_step *step);

// Whether a step of the main plan runs on the device, and has its sizes and its outputs' memory
// settled when a run starts.
bool tn_is_settled(const tn_program *program, const tn_step *step);

// Floating-point operations, for a MATMUL, CONV or ATTENTION step; else 0.
double tn_step_operations(const tn_step *step, const int64_t *symbols);

// The ONNX nodes that a step computes, for people.
const char *tn_step_nodes(tn_arena *arena, const tn_step *step);

void tn_print_program(tn_text *text, const tn_program *program);

// How often any step's innermost loops go round. With NULL for `symbols`, at the expected sizes.
double tn_step_trips(const tn_step *step, const int64_t *symbols);
