// New weights for a network.
#pragma once

#include "base/threads.h"
#include "onnx/network.h"

// A network, and the memory of each of its initializers that a refit has replaced. Successive
// fittings share what they have in common, so a daily refit leaves nothing behind.
typedef struct tn_fitting {
    tn_network *network;             // one reference
    struct tn_shared_bytes **owners; // by initializer; NULL for a network as it was read
} tn_fitting;

// The fitting that has `weights` in place of those of `current`, which is a fitting of `base`.
// Raises, naming the weight, if one does not suit. The network is NULL if nothing differs.
tn_fitting tn_fit_weights(tn_network *base, tn_fitting current, const tn_named_tensor *weights,
                          int count, tn_pool *pool);
