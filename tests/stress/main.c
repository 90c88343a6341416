// stress TRIAL CASE [--option=value]...
//
// A trial ends the process with a message at the first thing that goes wrong. What it measured goes
// to standard output, as one JSON object on each line.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ledger.h"
#include "stress.h"

void give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    print_refusal();
    fflush(NULL);
    _Exit(1);
}

static const char *value_of(const char *word, const char *option) {
    return strncmp(word, option, strlen(option)) ? NULL : word + strlen(option);
}

static tn_device_kind device_named(const char *name) {
    static const char *const names[] = {"best", "cuda", "cpu", "reference"};
    for (int i = 0; i < TN_COUNT(names); i++)
        if (!strcmp(name, names[i])) return (tn_device_kind)i;
    give_up("there is no device '%s'", name);
}

static void read_option(trial *t, const char *word) {
    const char *value;
    if ((value = value_of(word, "--device=")))
        t->runtime.device = device_named(value);
    else if ((value = value_of(word, "--tolerance=")))
        t->tolerance = strtod(value, NULL);
    else if ((value = value_of(word, "--neutral=")))
        t->neutral = value;
    else if ((value = value_of(word, "--threads=")))
        t->threads = (int)strtol(value, NULL, 10);
    else if ((value = value_of(word, "--calls=")))
        t->calls = (int)strtol(value, NULL, 10);
    else if ((value = value_of(word, "--stride=")))
        t->stride = (int)strtol(value, NULL, 10);
    else if (!strcmp(word, "--fp16"))
        t->build.precision = TN_PRECISION_FP16;
    else if (!strcmp(word, "--fine"))
        t->fine = true;
    else if (!strcmp(word, "--cold"))
        t->cold = true;
    else
        give_up("there is no option %s", word);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(trial *);
    } trials[] = {{"threads", run_threads},
                  {"calls", run_calls},
                  {"allocations", run_allocations},
                  {"exhaustion", run_exhaustion}};
    trial t = {.build.size = sizeof t.build,
               .runtime.size = sizeof t.runtime,
               .tolerance = 1e-4,
               .threads = 1,
               .calls = 1000,
               .stride = 1};
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int i = 3; i < argc; i++) read_option(&t, argv[i]);
    for (int i = 0; argc > 2 && i < TN_COUNT(trials); i++) {
        if (strcmp(argv[1], trials[i].name) != 0) continue;
        read_case(&t, argv[2]);
        trials[i].run(&t);
        tn_arena_release(&t.arena);
        return 0;
    }
    give_up("usage: stress threads|calls|allocations|exhaustion CASE [--option=value]...");
}
