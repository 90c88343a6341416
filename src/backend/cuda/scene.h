// A scene is a stretch of a program's steps, to be timed as a whole. Where steps take a few
// microseconds, each one's time depends on what its neighbours leave free for it, and the routines
// that are fastest alone are not the fastest together.
#pragma once

#include "backend/cuda/routine.h"

// Whether the step can usefully run on made-up data, at any sizes that keep the IR's guards.
bool tn_can_stage(const tn_step *step);

// How many of the first `steps` make a scene at these sizes; 0 if they take too long for their
// neighbours to matter.
int tn_scene_length(tn_arena *arena, const tn_cuda_device *device, tn_steps steps,
                    const int64_t *symbols);

typedef struct tn_scene tn_scene;

// Gives the steps' values memory and made-up contents, until the arena is released. The routines
// are all that may run there. NULL if the GPU has too little memory.
tn_scene *tn_stage_scene(tn_arena *arena, tn_cuda_queue *queue, tn_steps steps,
                         tn_routines routines, const int64_t *symbols);

// The milliseconds of one replay, with a ready routine for each step. Infinite if one of them
// declines these sizes.
double tn_time_scene(tn_scene *scene, tn_routine *const *routines, tn_pace pace);
