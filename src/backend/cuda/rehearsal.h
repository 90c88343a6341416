// Chooses a pace, and routines that suit one another, by timing a scene with one change at a time.
#pragma once

#include "backend/cuda/menu.h"

// Steps of a scene that share one choice.
typedef struct tn_role {
    // Each routine's time alone, which is infinite if it is not to be tried; or NULL for no choice.
    const double *milliseconds;
    int choice; // an index for tn_routine_at
} tn_role;

typedef struct tn_part {
    tn_menu *menu;
    int role;
} tn_part;

typedef struct tn_rehearsal {
    tn_cuda_queue *queue;
    const int64_t *symbols;
    double seconds;           // about the most that the search may take
    TN_VECTOR(tn_part) parts; // the scene's steps, in order
    TN_VECTOR(tn_role) roles;
    tn_pace pace; // the result, with the roles' choices
} tn_rehearsal;

// Builds the routines that it tries, and adds them to `built`, in `arena`. False, with nothing
// chosen, if the GPU has too little memory.
bool tn_rehearse(tn_arena *arena, tn_rehearsal *rehearsal, tn_routines *built);
