// A context: one caller's bindings, memory and instances.
#pragma once

#include "runtime/engine.h"

// A tensor that the context holds a description of, with memory for a copy on either side.
typedef struct tn_holding {
    int64_t shape[TN_MAX_RANK];
    tn_region device; // an input's staged copy, or an output's own memory
    tn_region spare;  // takes turns with an output's own, when that is given back as an input
    tn_region host;   // an invented input, or an output that was read
} tn_holding;

// The tensors at one input or output.
typedef struct tn_binding {
    bool is_set;
    int count, capacity;
    tn_tensor *tensors;
    tn_tensor *on_host; // an output, as tn_context_read_output gives it
    tn_holding *holdings;
    // The caller's buffer for an output, or NULL.
    void *buffer;
    size_t buffer_size;
    tn_memory buffer_memory;
    tn_pooled *list; // that an output's tensors lie in, until the next run; or NULL
} tn_binding;

enum { TN_TAKES = 4 };

// A recording, which is good for one set of addresses.
typedef struct tn_take {
    tn_recording *recording;
    tn_hash addresses;
    int64_t last_run;
} tn_take;

// What an instance keeps for a stretch.
typedef struct tn_replays {
    bool ready;       // it has run to its end, and no run has failed since
    int64_t runs;     // that came to its end
    int64_t launches; // in one
    tn_take takes[TN_TAKES];
} tn_replays;

typedef struct tn_follower tn_follower; // see follow.c

// A variant at concrete sizes.
typedef struct tn_instance {
    struct tn_instance *next;
    tn_arena arena;
    const tn_variant *variant;
    const int64_t *key; // the inputs' lengths, ranks and dimensions, and the setting
    int key_length;
    tn_frame frame;
    tn_pooled **blocks; // by buffer: what a late value holds
    size_t *offsets;    // of each slot in the scratch memory, and then of each lane's workspace
    size_t scratch_size;
    char *scratch;       // that the frame's slots point into
    tn_replays *replays; // for each of the variant's stretches
} tn_instance;

// Told of each step that runs on the device, in place of launching it.
typedef void tn_step_observer(void *state, tn_queue *queue, const tn_step *step,
                              const tn_frame *frame);

struct tn_context {
    tn_arena arena;
    tn_engine *engine;
    tn_context *next;     // on the engine's roster
    pthread_mutex_t lock; // held while it is served, so that a refit can wait for that to end
    tn_context_options options;
    tn_queue *queue;
    tn_heap heap, host_heap;
    tn_block_pool pool, host_pool;
    tn_region scratch;      // its own
    tn_region lent_scratch; // the caller's
    tn_region workspace;    // for steps whose need is not known when the run starts

    tn_binding *inputs, *outputs;
    tn_input_shape *shapes; // of the inputs
    bool shapes_changed;
    tn_setting setting;
    bool knows_setting; // it was read since it was bound, and since a run last started
    TN_VECTOR(tn_region) read_regions; // where this run reads each input tensor
    TN_VECTOR(int64_t) key;
    tn_instance *instances; // the most recently used first
    tn_follower *followers;
    const tn_ir *last_ir; // for the origin of a late fault

    tn_arena run_arena; // lasts until the next run
    atomic_bool cancelled;
    bool has_run;
    bool resident; // the inputs are staged already, and the outputs stay on the device
    tn_step_observer *observer;
    void *observer_state;
    int loop_depth;                     // how many loops are around the step at hand
    int64_t iterations[TN_MAX_NESTING]; // their numbers, outermost first
    int64_t launches;
    double enqueue_seconds;
    int64_t bound_shape[TN_MAX_RANK];
};

// Runs `body` for a public function, with the context's device entered.
tn_status tn_serve(tn_context *context, tn_work *body, void *argument);

// Makes room for `count` tensors, which may be TN_ABSENT.
void tn_resize_binding(tn_context *context, tn_binding *binding, int count);

// As tn_context_set_input_list, raising.
void tn_bind_input(tn_context *context, int input, const tn_tensor *tensors, int count);

// ---- refit.c ----

// Adds a context to its engine's roster, setting up its lock; and takes it off.
void tn_enrol_context(tn_context *context);
void tn_strike_context(tn_context *context);

// ---- instance.c ----

// The instance for the bound inputs that was used last, or else a new one. With decisions, one that
// agrees with them.
tn_instance *tn_find_instance(tn_context *context, const int64_t *decisions, int decision_count);

// Points the instance's frame at scratch memory, which is made large enough.
void tn_place_scratch(tn_context *context, tn_instance *instance);

// The scratch memory that is enough for any values of a program's symbols.
size_t tn_most_scratch(tn_arena *arena, const tn_program *program);

// With their recordings, and the followers.
void tn_drop_instances(tn_context *context);

// ---- follow.c ----

void tn_drop_followers(tn_context *context);

// ---- run.c ----

// As tn_context_run, raising, on the queue's stream. The argument is the context.
void tn_run(void *argument);
