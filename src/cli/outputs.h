// What `run` does with a run's outputs.
#pragma once

#include "model.h"

// Saves an .npz file, keyed by the outputs' names. A sequence's elements are NAME/0, NAME/1 and so
// on, an empty sequence is an empty array NAME, and an empty optional is left out.
bool save_outputs(pool *memory, const model *opened, const char *path);

// Prints each output's type, its first elements and their range.
bool summarize_outputs(pool *memory, const model *opened);
