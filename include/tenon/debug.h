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

// ---- Comparing ----

// A float passes if |found - expected| <= atol + rtol * |expected|. A negative number leaves the
// default: rtol by the precision, and atol as rtol times the tensor's root mean square.
typedef struct tn_tolerance {
    const char *pattern; // such tensors must match, as outputs must. NULL sets the default for all
    double rtol, atol;
} tn_tolerance;

typedef struct tn_compare_options {
    size_t size;
    // What to compare with, if not the reference in float64. It is asked for tensors by name, a
    // sequence's as NAME/0, NAME/1..., and leaves `tensor` alone if it has none. What it gives must
    // be valid until its next call. If it fails, comparing ends with TN_CANCELLED.
    tn_status (*expected)(void *user, const char *name, tn_tensor *tensor);
    void *user;
    const char *against;            // what reports call that
    const tn_tolerance *tolerances; // later ones override earlier ones
    int tolerance_count;
    bool finite;   // any NaN or infinity is a failure, even one that was expected
    bool pictures; // keep histograms and error maps, for TN_REPORT_HTML
} tn_compare_options;

typedef struct tn_comparison tn_comparison;

// Runs as tn_context_tap does, and judges every tensor. Results that differ are no error.
TN_API tn_status tn_context_compare(tn_context *context, const tn_compare_options *options,
                                    tn_comparison **comparison);
TN_API void tn_comparison_destroy(tn_comparison *comparison);

// The first node that is wrong, for as long as the comparison lives; NULL if it passed.
TN_API const char *tn_comparison_node(const tn_comparison *comparison);

typedef enum tn_report_format {
    TN_REPORT_TEXT = 0, // for people, in no fixed format
    TN_REPORT_JSON = 1,
    TN_REPORT_HTML = 2, // one page that needs no other file
} tn_report_format;

// Free the text with tn_text_destroy.
TN_API tn_status tn_comparison_report(const tn_comparison *comparison, tn_report_format format,
                                      char **text);

// ---- Reducing ----

// A case is a folder in ONNX's test layout: model.onnx, and test_data_set_0 with its inputs and the
// reference's outputs.
typedef struct tn_reduce_options {
    size_t size;
    // Says whether a case fails; an error ends reducing with TN_CANCELLED. Each case is written to
    // the folder `scratch` in turn.
    tn_status (*check)(void *user, const char *folder, bool *fails);
    const char *scratch;
    // Told of each check after the first, if it is not NULL.
    void (*report)(void *user, int checks, int nodes, bool fails);
    void *user;
    // With no `check`, a case fails if it does so in the same way as the whole model when it is
    // built and compared with these options.
    const tn_build_options *build;
    const tn_runtime_options *runtime;
    const tn_compare_options *compare;
} tn_reduce_options;

typedef struct tn_reduction {
    size_t size;
    int nodes_before, nodes_after; // in subgraphs and functions too
    int checks;
} tn_reduction;

// Shrinks the context's network while it keeps failing on the bound inputs, and writes the smallest
// case to `folder`. The context itself is not run, so the reference device will do for it. It is an
// error if the whole model does not fail. `result` may be NULL.
TN_API tn_status tn_context_reduce(tn_context *context, const tn_reduce_options *options,
                                   const char *folder, tn_reduction *result);

// ---- Sanitizing ----

typedef struct tn_sanitize_options {
    size_t size;
    const tn_named_shape *shapes; // to fix inputs at
    int shape_count;
    // To extract a part: tensors of the main graph that become inputs, and the new outputs.
    const char *const *inputs;
    int input_count;
    const char *const *outputs;
    int output_count;
    // Also rewrite what TensorRT's published table refuses, where there is an equivalent.
    bool for_tensorrt;
} tn_sanitize_options;

// Makes a network that computes the same, with functions inlined, constants folded and dead nodes
// dropped. The report, unless that is NULL, says for people what was done and what is left; free it
// with tn_text_destroy. Nothing is run to check the result.
TN_API tn_status tn_network_sanitize(tn_network *network, const tn_sanitize_options *options,
                                     tn_network **sanitized, char **report);

#ifdef __cplusplus
}
#endif

#endif
