// Generated C, compiled by the system's compiler and loaded into this process.
#pragma once

#include "backend/backend.h"
#include "backend/cpu/isa.h"

typedef struct tn_module tn_module;

// Needs a compiler only if the device's store lacks the result, and raises TN_UNAVAILABLE if there
// is then none. The code stays loaded as long as the arena lives.
tn_module *tn_load_module(tn_arena *arena, tn_device *device, const tn_isa *isa,
                          const char *source);

// Raises if the module has no such symbol.
void *tn_module_symbol(tn_module *module, const char *name);
