// A run, as the package lays it out for one foreign call.
#pragma once

#include <pthread.h>
#include <tenon/tenon.h>

typedef struct input {
    const char *name;
    tn_tensor *tensors;
    int count;
} input;

typedef struct output {
    const char *name; // NULL for one that takes no buffer
    void *data;
    size_t capacity;
    tn_memory memory;
} output;

typedef struct call {
    tn_context *context;
    input *inputs;
    output *outputs;
    int input_count, output_count;
    void *stream;
    pthread_t main_thread; // Python's, which alone hears Ctrl-C
    bool waits;
    bool resized;    // the outputs' sizes are yet to follow the inputs'
    bool may_switch; // they may follow an input's value too
} call;

// tnpy_run's answer when Ctrl-C stopped it.
enum { INTERRUPTED = -1 };

// A tn_status, or INTERRUPTED.
TN_API int tnpy_run(const call *c);

// Binds the inputs, and compiles whatever their sizes need. It answers as tnpy_run does.
int tnpy_prepare(const call *c);
