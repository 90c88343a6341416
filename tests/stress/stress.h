// What the trials share: a case in ONNX's test layout, and the options of the command line.
#pragma once

#include "base/arena.h"

typedef TN_VECTOR(tn_proto *) protos;

typedef struct data_set {
    protos inputs, outputs;
} data_set;

typedef struct trial {
    tn_arena arena;
    const char *model;
    TN_VECTOR(data_set) sets;
    tn_build_options build;
    tn_runtime_options runtime;
    double tolerance;    // as a share of each output's largest element
    const char *neutral; // NULL, or a float32 weight that can be doubled with no change of answer
    int threads, calls, stride;
    bool fine; // requests to arenas are refused too
    bool cold; // only builds are tried, and each compiles or tunes
} trial;

// Prints the message and ends the process.
TN_PRINTF(1) _Noreturn void give_up(const char *format, ...);
#define MUST(call) ((call) == TN_OK ? (void)0 : give_up("%s: %s", #call, tn_last_error()))

// ---- case.c ----

void read_case(trial *t, const char *folder);

// The engine is NULL after a failure.
tn_status build_engine(const trial *t, tn_engine **engine);

// Binds a data set's inputs and queues a run.
tn_status start_set(const trial *t, tn_context *context, int set, void *stream);

// The same, and then gives up if the run succeeds with a wrong answer.
tn_status check_set(const trial *t, tn_context *context, int set, void *stream);

// Doubles the neutral weight, if there is one.
tn_status refit_neutral(const trial *t, tn_engine *engine);

// ---- The trials, each in the file of its name ----

void run_threads(trial *t);
void run_calls(trial *t);
void run_allocations(trial *t);
void run_exhaustion(trial *t);
