// Tenon's tools for lowering a model's precision, by what it does with sample inputs. The
// conventions are those of tenon.h.
#ifndef TENON_PRECISION_H
#define TENON_PRECISION_H

#include "tenon.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tn_finding_kind {
    // A tensor to keep in float32. Its name is a pattern for tn_build_options.keep_float32.
    TN_FINDING_OVERFLOW = 1,  // it comes too near the narrow type's greatest value
    TN_FINDING_UNDERFLOW = 2, // it is so small that rounding loses too much of it
    TN_FINDING_SENSITIVE = 3, // rounding it spoils the outputs
    // A tensor that was quantised.
    TN_FINDING_WEIGHTS = 4,
    TN_FINDING_ACTIVATION = 5,
    // A node that was not; `reason` says why.
    TN_FINDING_SKIPPED = 6,
    // One of the model's float outputs, in the end.
    TN_FINDING_OUTPUT = 7,
} tn_finding_kind;

// Valid during the call that reports it.
typedef struct tn_finding {
    size_t size;
    tn_finding_kind kind;
    const char *name;
    const char *node;   // that makes the tensor, or the first to read a quantised one; or ""
    const char *reason; // or ""
    double peak;        // the tensor's greatest finite magnitude; 0 for an output
    // In the L2 norm and relative: of rounding the tensor; or of an output, against the model's
    // own.
    double error;
    tn_device_kind device; // on which an output's error was measured
} tn_finding;

typedef struct tn_calibration {
    size_t size;
    // Host tensors, by input. Naming an input again starts another sample. A tensor may also hold
    // several samples: along a first axis that the input lacks, or whose size the input fixes.
    const tn_named_tensor *samples;
    int sample_count;
    const tn_runtime_options *runtime; // where the samples run
    void (*report)(void *user, const tn_finding *finding);
    void *user;
} tn_calibration;

// Reports the tensors that an engine built with these options, in fp16 or bf16, should also keep in
// float32; and then its outputs' errors if it does. For an architecture with no GPU here, errors
// are measured on the reference device, which rounds the operands of products as a GPU does.
TN_API tn_status tn_network_calibrate(tn_network *network, const tn_build_options *build,
                                      const tn_calibration *calibration);

// Makes a copy of the network in which matmuls and convolutions with weights have their operands
// quantised to `type`, TN_INT8 or TN_FLOAT8_E4M3FN, by QuantizeLinear and DequantizeLinear. Of the
// options, which may be NULL, it heeds keep_float32. Destroy the copy with tn_network_destroy.
TN_API tn_status tn_network_quantize(tn_network *network, tn_type type,
                                     const tn_build_options *build,
                                     const tn_calibration *calibration, tn_network **quantized);

#ifdef __cplusplus
}
#endif

#endif
