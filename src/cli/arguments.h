// The command line. To add a flag, add a field here and a row to the table in arguments.c. To add
// a command, add a file under commands/ and a row to the table in main.c.
#pragma once

#include "pool.h"

#include <stdio.h>
#include <tenon/tenon.h>

typedef struct text_list {
    const char **items;
    int count;
} text_list;

typedef struct number_list {
    int *items;
    int count;
} number_list;

typedef struct shape_list {
    tn_named_shape *items;
    int count;
} shape_list;

// NAME:FIRST:SECOND. A number that was left out is NaN.
typedef struct named_pair {
    const char *name;
    double first, second;
} named_pair;

typedef struct pair_list {
    named_pair *items;
    int count;
} pair_list;

// A flag that was not given leaves its field zero, except that a double is then NaN.
typedef struct arguments {
    pool *memory; // lives as long as the command
    text_list operands;
    bool help, verbose, quiet;

    int device; // a tn_device_kind
    int gpu, threads;
    const char *cache;
    bool trust_host_code;
    text_list plugins;

    int precision; // a tn_precision
    number_list architectures;
    shape_list shapes, min_shapes, max_shapes;
    bool deterministic, unoptimized, sealed;
    text_list kept, samples;

    text_list inputs;
    int seed;
    pair_list ranges;

    const char *output;
    const char *outputs;
    text_list weights;
    text_list taps;
    double rtol, atol;
    int jobs;
    int runs;
    double duration;
    bool profile;
    const char *json;
    const char *trace;

    const char *against, *html, *check, *target;
    pair_list tolerances;
    bool finite;
    text_list from, to;
} arguments;

// Each flag belongs to one group, and a command takes whole groups.
enum flag_group {
    BUILD_FLAGS = 1 << 0,
    RUN_FLAGS = 1 << 1,
    CHECK_FLAGS = 1 << 2,
    BENCH_FLAGS = 1 << 3,
    INPUT_FLAGS = 1 << 4,
    COMPILER_FLAGS = 1 << 5,
    DEVICE_FLAGS = 1 << 6,
    GENERAL_FLAGS = 1 << 7,
    COMPARE_FLAGS = 1 << 8,
    JUDGING_FLAGS = 1 << 9,
    REDUCE_FLAGS = 1 << 10,
    SANITIZE_FLAGS = 1 << 11,
    REFIT_FLAGS = 1 << 16,
    QUANTIZE_FLAGS = 1 << 17,
};

typedef struct command {
    const char *name;
    const char *operand; // such as "MODEL"; one that ends in "..." may repeat; NULL for none
    const char *usage;   // what follows the operand in the usage line
    const char *summary;
    const char *description;
    const char *example;
    unsigned groups;
    int (*run)(const arguments *given); // returns the exit status
    // For a command with a syntax of its own, in place of `groups` and `run`.
    int (*run_words)(int count, char **words);
    void (*print_flags)(FILE *stream);
} command;

// `words` are those after the command's name.
bool parse_arguments(const command *chosen, int count, char **words, arguments *given);

void print_command_help(const command *chosen, FILE *stream);

// "cuda", "cpu" or "reference"
const char *device_name(tn_device_kind device);
