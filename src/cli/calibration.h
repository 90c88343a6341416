// --calibrate: samples from files, and the library's findings as text.
#pragma once

#include "model.h"

#include <tenon/precision.h>

// Reads each file of --calibrate as one more set of samples. The caller sets the rest.
bool read_samples(const arguments *given, const tn_network *network, tn_calibration *calibration);

// With --calibrate, adds to `build` what must stay float32, with a note of each.
bool choose_what_to_keep(const arguments *given, tn_network *network,
                         const tn_runtime_options *runtime, tn_build_options *build);
