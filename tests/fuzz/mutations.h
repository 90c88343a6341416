// Changes to a network that leave it a well-formed file, so that they get past the reader to the
// operators, the passes and the back ends. Both raise. The network is then only fit to be written.
#pragma once

#include "base/text.h"
#include "choices.h"
#include "onnx/network.h"

// Changes an attribute, a shape, a type, an element, an operator or an edge.
void mutate_network(tn_network *network);

// Moves the other network's graph in, so that it reads one of this network's values.
void graft_network(tn_network *network, tn_network *other);
