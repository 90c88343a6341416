// The stretches of a main plan that can be recorded, and replayed as a whole.
#pragma once

#include "schedule/plan.h"

// Steps that launch the same work whenever the inputs have the same sizes.
typedef struct tn_stretch {
    int first, end;
    tn_values ties;  // what it uses that may lie elsewhere in another run
    tn_values frees; // of all its steps
    // It takes nothing from the pool and gives nothing back, so it can be gone through at any time.
    bool is_patchable;
} tn_stretch;

typedef TN_VECTOR(tn_stretch) tn_stretches;

// Whether the inputs' sizes decide all that the program launches, and its outputs' sizes.
bool tn_is_static(const tn_program *program);

// For a program that has been compiled, in its IR's arena.
tn_stretches tn_find_stretches(const tn_program *program);

// Gives the workspaces of the plan's steps from `first` to before `end`, and of all within them, a
// place in the scratch memory.
void tn_plan_workspaces(const tn_plan *plan, int first, int end);
