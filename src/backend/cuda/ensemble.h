// An ensemble is the first of a program's steps, whose groups choose together at each of the sizes
// where those steps make a scene. It also settles the program's pace.
#pragma once

#include "backend/cuda/group.h"
#include "backend/cuda/rehearsal.h"

// Start with the first three set, and the rest zero.
typedef struct tn_ensemble {
    tn_arena *arena;
    tn_cuda_device *device;
    const int64_t *hints;

    tn_steps steps;
    TN_VECTOR(tn_part) parts;     // one for each step
    TN_VECTOR(tn_group *) groups; // by role
    tn_hash key;
    tn_sizes sizes;
    int lengths[TN_MOST_SIZES]; // of the scene at each; 0 for none
    int scenes;
    int cast;          // how many of the first groups are in any scene
    tn_pacing *pacing; // in the IR's arena; NULL if there is no scene
    bool open;         // the cast is to be timed, alone and then together
} tn_ensemble;

// Offer it each of the program's steps, in order.
void tn_offer_step(tn_ensemble *ensemble, tn_group *group, tn_menu *menu);

// Finds the scenes and recalls their paces. It changes the cast's keys, so it comes before their
// choices are recalled.
void tn_plan_ensemble(tn_ensemble *ensemble);

// Once an open ensemble's cast has been timed alone: chooses again, and stores the results. Adds
// what it builds to `built`.
void tn_rehearse_ensemble(tn_ensemble *ensemble, tn_cuda_queue *queue, tn_routines *built);
