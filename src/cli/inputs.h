// Gives a context its inputs. Their data lives in `memory`, which must outlast the runs.
#pragma once

#include "values.h"

// Converts a value's tensors with a note, or fails, naming the port, if a value would be lost.
bool convert_to_port_type(pool *memory, const tn_port *port, value *input);

// Binds what the sources hold (see read_values), converting types where no value is lost. Every
// input but an optional one must be there.
bool bind_inputs(pool *memory, const model *opened, const char *const *sources, int count);

// The same for an .npz file that holds other arrays too.
bool bind_archived_inputs(pool *memory, const model *opened, bytes file);

// Binds --inputs, or if there are none, made-up inputs within each --range.
bool bind_given_inputs(const arguments *given, const model *opened);
