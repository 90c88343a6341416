// An engine: a network, its device, and the variants compiled from it so far.
#pragma once

#include <pthread.h>

#include "onnx/roles.h"
#include "ops/lower.h"
#include "runtime/fitting.h"
#include "runtime/memory.h"
#include "runtime/stretches.h"

// The shapes at one input. A dimension of -1 is one that is not known yet.
typedef struct tn_input_shape {
    int count; // of tensors: 1, a sequence's length, or TN_ABSENT
    const tn_tensor *tensors;
} tn_input_shape;

// What a variant is compiled for.
typedef struct tn_request {
    const tn_input_shape *inputs;
    bool real;  // these are a caller's sizes, so nothing that fails at them is a wrong guess
    bool bound; // for these very sizes, and no others
    const tn_input_shape *least, *most; // a range to serve, with `inputs` in it; or NULL
    bool lowers_only;                   // the variant tells its outputs' shapes, and cannot run
    tn_setting setting;                 // of the engine's switch
    const int64_t *decisions;
    int decision_count;
} tn_request;

// One tensor of an output, as the caller sees it. Its value may hold it in another form.
typedef struct tn_result {
    tn_type type;
    tn_dims shape;
    tn_dims bounds; // in input symbols; NULL where a dimension has none
    tn_value *value;
} tn_result;

typedef struct tn_variant_output {
    int count; // of tensors: 1, a sequence's length, or TN_ABSENT
    tn_result *results;
    bool is_tensor; // whatever the model declares
} tn_variant_output;

// Never changed once it is in the engine's list.
typedef struct tn_variant {
    struct tn_variant *next;
    tn_arena arena;
    tn_program *program;
    tn_datum *inputs;
    tn_variant_output *outputs; // NULL if it ends in an open decision
    int *symbol_sources;        // for each input symbol, its place among all the inputs' dimensions
    int input_symbol_count;
    TN_VECTOR(int64_t) decisions; // that it assumes, end to end
    void **weights;               // by buffer: where each TN_HOME_WEIGHT value lies
    tn_stretches stretches;       // none if the back end cannot record
    tn_setting setting;
    bool is_static;
    bool bound;
} tn_variant;

typedef struct tn_weight tn_weight;

struct tn_engine {
    tn_arena arena;
    atomic_int references;
    tn_network *network; // with the weights that it was built with
    tn_port *outputs;    // the network's, completed where it leaves a type to the compiler
    tn_table ports[2];   // the network's outputs and inputs by name, once it has started
    int switch_input; // see tn_find_switch; -1 if there is none, or it is treated as any input is
    tn_build_options build;
    tn_hooks hooks;
    tn_device_kind kind;
    tn_device *device;
    tn_heap heap;

    pthread_mutex_t lock;           // for compiling, which is all that changes what follows
    _Atomic(tn_variant *) variants; // the newest first
    _Atomic int64_t variant_count;
    tn_fitting fitted;   // the network with its present weights, which is what is compiled
    tn_variant **drafts; // during a refit: the list that new variants go to, unseen by contexts
    tn_weight *weights;  // the list of those that its variants use
    tn_queue *queue;     // for the prepare plans

    pthread_mutex_t roster_lock; // a refit holds it throughout; taken before any other lock
    tn_context *roster;          // every context
};

// ---- engine.c ----

// Raises, listing them, if the network has operators with no lowering. For tn_with_arena, with an
// engine.
void tn_check_operators(tn_arena *arena, void *argument);

// Compiles the variants that the build options ask for. For tn_with_arena, with an engine.
void tn_compile_ahead(tn_arena *arena, void *argument);

// Adds to `common->store` all that the network takes on a device, and on the further architectures
// of `common->build`.
void tn_fill_store(tn_network *network, tn_device_kind kind, const tn_device *common);

// ---- infer.c ----

// An output's port, with what a variant (or NULL) knows of its type and shape.
tn_port tn_inferred_output(tn_arena *arena, const tn_engine *engine, const tn_variant *variant,
                           int output);

// ---- range.c ----

// Compiles the variants that serve from the build's least shapes to its greatest.
void tn_compile_range(tn_arena *arena, tn_engine *engine, tn_setting setting);

// ---- variant.c ----

// Compiles a variant, prepares its weights and adds it to the engine. The caller holds the lock. If
// the sizes were guesses and the network fails at them, it returns NULL: the first run will have
// real ones.
tn_variant *tn_compile_variant(tn_engine *engine, const tn_request *request);

// The head of the list that tn_compile_variant adds to.
const tn_variant *tn_newest_variant(const tn_engine *engine);

// Frees a list, with the weights that no other variant uses.
void tn_free_variants(tn_variant *variants);

// Whether the variant serves inputs of these shapes. If so, `symbols` holds its input symbols'
// values.
bool tn_variant_serves(const tn_engine *engine, const tn_variant *variant,
                       const tn_input_shape *inputs, int64_t *symbols);

// A variant for these inputs that agrees with the decisions, which is compiled if there is none.
const tn_variant *tn_find_variant(tn_engine *engine, const tn_request *request);

// ---- weights.c ----

// Sets `variant->weights`, running as much of its prepare plan as earlier variants have not.
void tn_prepare_weights(tn_engine *engine, tn_variant *variant);

// ---- shapes.c ----

// A port's position by its name. Raises, listing the names that there are, if it has none.
int tn_find_port(const tn_engine *engine, bool is_input, const char *name);

void tn_print_port_shape(tn_text *text, const tn_port *port);

// Raises unless a shape is one that the port declares.
void tn_check_shape(const tn_port *port, int rank, const int64_t *shape);

// The inputs' shapes as declared, with any of `shapes` in their place. A dimension that is still
// open takes its size from another of the same name, or stays -1. NULL if a rank is open.
tn_input_shape *tn_named_shapes(tn_arena *arena, const tn_engine *engine,
                                const tn_named_shape *shapes, int count);

// The end of the set of `shapes` that starts at `first`: where an input is named again.
int tn_shape_set_end(const tn_named_shape *shapes, int count, int first);

// The first input with a dimension that is open in `inputs`, which may be NULL. Or NULL.
const tn_port *tn_open_port(const tn_engine *engine, const tn_input_shape *inputs);

bool tn_takes_only_tensors(const tn_engine *engine);

// A likely size for an open dimension of a port.
int64_t tn_likely_size(const tn_port *port, int axis);
