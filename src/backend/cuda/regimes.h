// A map's kernel is shaped by the sizes that are expected. Where those are open no timing corrects
// that, so it gets further kernels for sizes far from them, of which one runs.
#pragma once

#include "backend/cuda/candidate.h"

// Whether a map's own size is open, or that of something it reduces.
bool tn_has_regimes(const tn_step *map);

// The first candidate that `generate` offers, with the kernels that it would offer at such sizes.
tn_candidate tn_for_every_regime(const tn_gpu *gpu, const tn_step *step, tn_generator *generate);
