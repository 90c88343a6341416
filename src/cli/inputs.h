// Gives a context its inputs. Their data lives in `memory`, which must outlast the runs.
#pragma once

#include "model.h"

// Binds what the sources hold (see read_values), converting types where no value is lost. Every
// input but an optional one must be there.
bool bind_inputs(pool *memory, const model *opened, const char *const *sources, int count);

// Binds --inputs, or made-up inputs if there are none.
bool bind_given_inputs(const arguments *given, const model *opened);
