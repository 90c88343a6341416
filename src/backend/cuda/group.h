// Steps whose candidates and sizes are alike form a group, which makes one choice for each size
// that it is timed at. Choices are kept in the store.
#pragma once

#include "backend/cuda/menu.h"

typedef struct tn_group {
    tn_hash key;
    TN_VECTOR(tn_menu *) menus; // the first stands for all
    bool worth_timing;
    tn_sizes sizes;
    int choices[TN_MOST_SIZES];          // indices for tn_routine_at
    bool open;                           // the choices are to be made by timing
    double *milliseconds[TN_MOST_SIZES]; // of each routine alone; NULL if the size was not timed
} tn_group;

// A stored choice is a name: a routine's label, or a pace's name.
bool tn_is_stored_choice(const tn_cuda_device *device, tn_hash key, const char *name);
void tn_store_choice(const tn_cuda_device *device, tn_hash key, const char *name);

// False unless there is one for every size.
bool tn_recall_choices(const tn_cuda_device *device, tn_group *group);

// False, and nothing is stored, if they are not fit to keep.
bool tn_store_choices(const tn_cuda_device *device, const tn_group *group);
