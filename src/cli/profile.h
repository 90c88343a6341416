// The time that each step of a plan takes, as a table, as JSON and as a trace.
#pragma once

#include "pool.h"

#include <stdio.h>
#include <tenon/tenon.h>

typedef struct profile {
    tn_step_profile *steps;
    int count;
} profile;

bool take_profile(pool *memory, tn_context *context, profile *taken);

// Prints the steps in order, then the total for each kernel, largest first.
void print_profile(pool *memory, const profile *taken);

void print_profile_json(FILE *stream, const profile *taken);

// Saves the Trace Event format, with the steps laid end to end.
bool save_trace(pool *memory, const char *path, const profile *taken);
