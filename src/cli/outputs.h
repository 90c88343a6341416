// What `run` does with a run's outputs.
#pragma once

#include "model.h"

// All that follows runs the model first, with `taps` as patterns of further tensors to take.

// Saves an .npz file, keyed by the outputs' names. A sequence's elements are NAME/0, NAME/1 and so
// on, an empty sequence is an empty array NAME, and an empty optional is left out. The member for
// a tap that was recomputed has that word as its comment.
bool save_outputs(pool *memory, const model *opened, text_list taps, const char *path);

// Saves the inputs that are bound in the same way, without running.
bool save_inputs(pool *memory, const model *opened, const char *path);

// Prints each output's type, its first elements and their range.
bool summarize_outputs(pool *memory, const model *opened, text_list taps);
