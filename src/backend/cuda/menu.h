// A menu is the routines that could run one step.
#pragma once

#include "backend/cuda/routine.h"

typedef struct tn_menu {
    tn_step *step;
    const int64_t *hints;
    tn_routines routines;   // likeliest first
    tn_routine *definition; // the step as a map, once it is needed
} tn_menu;

// Its routines are untried. Raises if the device cannot run such a step.
tn_menu *tn_make_menu(tn_arena *arena, tn_cuda_device *device, tn_step *step, const int64_t *hints);

// NULL if the step has none.
tn_routine *tn_definition_of(tn_cuda_device *device, tn_menu *menu);

// The definition comes after the routines, as the last resort. NULL past that.
tn_routine *tn_routine_at(tn_cuda_device *device, tn_menu *menu, int index);

// All that a timing of the step alone depends on.
tn_hash tn_hash_menu(const tn_cuda_device *device, const tn_menu *menu);
