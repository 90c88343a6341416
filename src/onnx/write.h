// From a network's structs to ONNX's bytes. All raise.
#pragma once

#include "onnx/network.h"

#define TN_WEIGHT_ALIGNMENT 64

typedef struct tn_weight {
    tn_bytes bytes;
    bool mapped;
    size_t offset;
} tn_weight;

// A model whose large tensors are external data. Tensors that share their bytes share a weight.
typedef struct tn_split_model {
    tn_bytes model;
    TN_VECTOR(tn_weight) weights; // by rising offset, each aligned to TN_WEIGHT_ALIGNMENT
    size_t weights_size;
} tn_split_model;

// `location` is the name that the model gives to the file of weights.
tn_split_model tn_split_network(tn_arena *arena, const tn_network *network, const char *location);

// Hands `sink` that file's bytes, piece by piece, evicting mapped pages once they have been passed.
typedef void tn_sink(void *argument, const void *data, size_t size);
void tn_stream_weights(const tn_split_model *split, tn_sink *sink, void *argument);

// A GraphProto in `arena`, with every tensor inside it.
tn_bytes tn_encode_graph(tn_arena *arena, const tn_onnx_graph *graph);

// Writes a value as the TensorProto, SequenceProto or OptionalProto that its port takes.
void tn_save_proto(tn_arena *arena, const char *path, const tn_port *port, const tn_tensor *tensors,
                   int count);

// tn_network_save, with the size past which the weights go to a second file.
tn_status tn_save_network(const tn_network *network, const char *path, size_t largest_model);
