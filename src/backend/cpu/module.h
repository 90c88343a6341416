// Generated C, compiled by the system's compiler and loaded into this process.
#pragma once

#include "backend/backend.h"
#include "backend/cpu/isa.h"

typedef struct tn_module {
    const char *source;
    bool hasty; // its code does little work, so compiling fast matters more than running fast
    void *handle;
} tn_module;

// Loads each module, for as long as the arena lives. Those that the device's store lacks are
// compiled side by side, and then it raises TN_UNAVAILABLE if there is no compiler.
void tn_load_modules(tn_arena *arena, tn_device *device, const tn_isa *isa, tn_module *modules,
                     int count);

// Raises if the module has no such symbol.
void *tn_module_symbol(const tn_module *module, const char *name);
