// Tenon's tools for finding out why a model is wrong. The conventions are those of tenon.h.
//
// A tensor of the main graph goes by its name. One inside a function, a branch or a loop's body has
// the nodes around it in front, with the iteration of each loop: "outer[3]/branch/name". A node
// that has no name goes by its first output's. A pattern matches that whole path or the name alone;
// in it, * stands for any text and ? for any one byte.
#ifndef TENON_DEBUG_H
#define TENON_DEBUG_H

#include "tenon.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Taps ----

typedef struct tn_tap {
    size_t size;
    const char *name;
    const char *node;      // that makes it; "" for an input or a weight
    const char *operation; // such as "Conv"
    const char *source;    // such as "modeling.py:212", or ""
    // In host memory, and of the type that the model gives them.
    const tn_tensor *tensors;
    int count; // 1, a sequence's length, or TN_ABSENT
    bool is_sequence;
    // The run never stored it, so the reference computed it from the nearest values that it did.
    bool recomputed;
} tn_tap;

// Runs the plan that tn_context_run would, with the same outputs to the bit, and waits for it. Then
// hands `receive` each tensor that matches a pattern, in the model's order, valid during that call.
// If `receive` returns false, the call ends with TN_CANCELLED. Until then, what the run stored
// waits in a file under $TMPDIR. A name that the model lacks is an error.
TN_API tn_status tn_context_tap(tn_context *context, const char *const *patterns, int count,
                                bool (*receive)(void *user, const tn_tap *tap), void *user);

#ifdef __cplusplus
}
#endif

#endif
