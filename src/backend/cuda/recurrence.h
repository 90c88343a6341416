// A recurrent layer as one kernel.
#pragma once

#include "backend/cuda/candidate.h"

// The most units whose weights a block or a cluster holds, at so many bits each.
int tn_widest_recurrence(const tn_gpu *gpu, int bits);

tn_generator tn_cuda_recurrence_candidates; // one
