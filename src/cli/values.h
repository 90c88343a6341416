// Reads files of arrays, and works out which of an engine's ports each array is meant for.
#pragma once

#include "files.h"
#include "model.h"

// What a port holds: one tensor, a sequence's elements, or TN_ABSENT.
typedef struct value {
    bool given;
    int count;
    tn_tensor *tensors;
} value;

// A value for each of some ports. Everything lives in `memory`.
typedef struct value_set {
    pool *memory;
    const char *role; // "input" or "output"
    port_list ports;
    value *values;
} value_set;

value_set empty_values(pool *memory, const char *role, port_list ports);

// Adds what `source` holds. It is FILE or NAME=FILE, with a file of .npz, .npy or .pb format, or a
// folder of ROLE_N.pb files.
bool read_values(value_set *set, const char *source);

// The same for the contents of one file. `index` is the port that the user named, or -1.
bool read_contents(value_set *set, int index, const char *path, bytes file);

// Adds the arrays of an .npz file that are named for ports, and ignores the others.
bool read_archived_values(value_set *set, bytes file);

// Such as "'ids', 'mask'", of all the ports or of those that are required and have no value.
const char *quoted_port_names(const value_set *set, bool only_missing);
