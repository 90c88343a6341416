// Timing runs as trtexec does: a copy to the device, the work, and a copy back.
#pragma once

#include "../model.h"
#include "options.h"

// Milliseconds. The work is timed by the device's clock, and the rest by the host's.
typedef struct run_times {
    double start; // since the timed runs began
    double upload, enqueue, compute, download;
} run_times;

typedef struct timings {
    run_times *runs; // in the order that they started
    int count;
    int warm_ups;
    double seconds;
} timings;

bool time_exec_runs(const exec_options *options, tn_engine *engine, timings *taken);

void print_timings(const exec_options *options, const timings *taken);

void print_timings_json(FILE *stream, const timings *taken);
