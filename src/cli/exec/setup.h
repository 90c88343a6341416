// From trtexec's flags to an engine, and to contexts with their inputs bound.
#pragma once

#include "../files.h"
#include "../model.h"
#include "options.h"

// Builds or loads the engine, and creates no context. Close the model even if this fails.
bool open_exec_engine(const exec_options *options, model *opened);

// Binds --loadInputs, and made-up data for the rest, at the sizes to run.
bool bind_exec_inputs(const exec_options *options, const tn_engine *engine, tn_context *context);

// A file that holds just the bytes of a tensor of this type and shape, which then points at them.
bool read_raw_tensor(pool *memory, const char *path, const char *name, tn_tensor *tensor);

// Fails unless each setting is for one of the ports.
bool check_names(const char *flag, setting_list settings, port_list ports);
