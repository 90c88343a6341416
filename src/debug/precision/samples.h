// Runs networks on a calibration's samples. All raise.
#pragma once

#include "debug/held.h"
#include "tenon/debug.h"
#include "tenon/precision.h"

typedef struct tn_sampler {
    tn_arena *arena;
    tn_calibration given;
    tn_runtime_options runtime;
    tn_device_kind surveyed_on;
    TN_VECTOR(const tn_named_tensor *) samples; // each ends with a NULL name
    const tn_network *network;
    tn_tensor *expected; // by sample and output, as float32; of no type unless it is a float tensor
} tn_sampler;

tn_sampler tn_read_samples(tn_arena *arena, tn_network *network, const tn_calibration *given);

// Runs every sample in the model's own types, keeping the outputs as the expected ones, and hands
// `receive` the float tensors that the patterns match. Samples that leave no error to measure are
// refused.
typedef void tn_tensor_receiver(void *user, const tn_tap *tap, const tn_tensor *tensor, int sample);
void tn_survey(tn_sampler *sampler, tn_network *network, tn_names patterns,
               tn_tensor_receiver *receive, void *user);

// The greatest relative error among the outputs of a network built so; infinite if one is no longer
// finite. With `reports`, each output's is a finding.
double tn_output_error(const tn_sampler *sampler, tn_network *network,
                       const tn_build_options *build, bool reports);

void tn_report_finding(const tn_sampler *sampler, tn_finding finding);

// An element of a float tensor.
static inline float tn_float_at(const tn_tensor *tensor, int64_t position) {
    return tensor->type == TN_FLOAT32 ? ((const float *)tensor->data)[position]
                                      : (float)tn_real_at(tensor, position);
}
