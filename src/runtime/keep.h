#pragma once

#include "base/text.h"
#include "onnx/network.h"

// A copy of patterns for tn_build_options.keep_float32. Raises if one matches nothing.
const char *const *tn_checked_patterns(tn_arena *arena, const tn_network *network,
                                       const char *const *patterns, int count);
