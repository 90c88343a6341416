// trtexec's command line.
#pragma once

#include "../arguments.h"

// NAME:VALUE. Either may be quoted, and a name may hold one *.
typedef struct setting {
    const char *name, *value;
} setting;

typedef struct setting_list {
    setting *items;
    int count;
} setting_list;

typedef struct exec_options {
    pool *memory;
    bool help, verbose;
    const char *onnx, *load_engine, *save_engine, *device_name;
    text_list plugins;
    int gpu;

    setting_list shapes, min_shapes, opt_shapes, max_shapes, layer_precisions;
    bool fp16, bf16, best, no_tf32, strongly_typed, skip_inference;

    setting_list load_inputs;
    double warm_up_ms, duration, idle_ms;
    int iterations, average_runs, streams;
    text_list percentiles;
    bool no_transfers, transfers;

    bool dump_output, dump_profile, dump_layers;
    const char *export_times, *export_output, *export_profile, *export_layers;
    setting_list save_tensors, reference_outputs;
    double atol, rtol;
} exec_options;

// Notes each flag that has no meaning here. `options->memory` must be set, and the rest zero.
bool parse_exec_options(int count, char **words, exec_options *options);

void print_exec_flags(FILE *stream);

// The value of the setting for a name: one that spells it out, or else the last that matches.
const char *setting_for(setting_list settings, const char *name);

bool name_matches(const char *pattern, const char *name);

// Starts a line of standard output as trtexec's start, with the time and "[I]".
void start_line(void);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
