// From ONNX's bytes to a network's structs. Names are copied; tensors point into the bytes wherever
// their layout allows, so the bytes must last as the arena does. All raise.
#pragma once

#include "onnx/network.h"
#include "onnx/wire.h"

// Set `arena`, and whichever of the next four apply.
typedef struct tn_reader {
    tn_arena *arena;
    bool mapped;        // the bytes lie in a mapped file
    const char *path;   // of that file
    const char *folder; // of external data
    tn_bytes weights;   // stand for every external file, and are mapped if the bytes are

    int depth;           // of subgraphs
    int nodes;           // met so far
    size_t densified;    // bytes that sparse tensors have grown to
    tn_table data_files; // location to tn_bytes
    tn_names data_paths; // of those files
} tn_reader;

// Fills an empty network, whose arena is the reader's, and freezes it.
void tn_read_model(tn_reader *reader, tn_bytes bytes, tn_network *network);

tn_onnx_graph tn_read_graph(tn_reader *reader, tn_bytes message);
tn_onnx_tensor tn_read_tensor(tn_reader *reader, tn_bytes message);
tn_onnx_tensor tn_read_sparse_tensor(tn_reader *reader, tn_bytes message);

// A map with its parts' names, and no types.
tn_onnx_map tn_named_map(tn_arena *arena, const char *name);

// Puts keys and values in the place of each of the main graph's `maps`.
void tn_split_maps(tn_network *network);

// An element type by its number, 0 included. `name` is what has it.
tn_type tn_known_type(int64_t number, const char *name);

// The `size` bytes that a TensorProto's external_data entries point to.
const void *tn_read_external_data(tn_reader *reader, tn_bytes tensor, const char *name,
                                  size_t size);

// A StringStringEntryProto's value, if it has this key; else NULL data.
tn_bytes tn_entry_value(tn_bytes entry, const char *key);

// "modeling.py:212" from a Python or TorchScript stack trace; "" from anything else.
const char *tn_trace_source(tn_arena *arena, tn_bytes trace);

// Raises, saying what the bytes are instead, unless their outermost fields are a whole model's.
// `name` is how the message refers to them.
void tn_expect_model(tn_bytes bytes, const char *name);

// If the bytes start as some well-known kind of file does, raises, saying that `name` is one and is
// not what was `expected`.
void tn_refuse_known_format(tn_bytes bytes, const char *name, const char *expected);
