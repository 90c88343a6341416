// A map's kernel is shaped by the sizes that are expected, and no timing corrects that. So where
// its sizes are open, it gets further kernels for sizes far from those, of which one runs.
#pragma once

#include "backend/cuda/candidate.h"

// The candidate that `generate` offers, with the kernels that it would offer at such sizes.
tn_candidate tn_for_every_regime(const tn_gpu *gpu, const tn_step *step, tn_generator *generate);
