// Failures, notes and progress: all that the command writes to standard error.
//
// A function that can fail returns false, having recorded the cause with fail() or succeeded().
#pragma once

#include <tenon/tenon.h>

enum { EXIT_RESULTS_DIFFER = 1, EXIT_BAD_INPUT = 2 };

__attribute__((format(printf, 1, 2))) void record_failure(const char *format, ...);

// Adds an indented line, such as "in FILE", to the recorded failure.
__attribute__((format(printf, 1, 2))) void extend_failure(const char *format, ...);

// The same two as expressions, whose value is false.
#define fail(...) (record_failure(__VA_ARGS__), false)
#define fail_more(...) (extend_failure(__VA_ARGS__), false)

// Whether a call into the library succeeded. If not, its message becomes the recorded failure.
bool succeeded(tn_status status);

const char *failure_message(void);

// The library's status for the recorded failure; TN_INVALID_ARGUMENT for the command's own.
tn_status failure_status(void);

// Prints the recorded failure, and returns EXIT_BAD_INPUT.
int report_failure(void);

typedef enum verbosity { QUIET, NORMAL, VERBOSE } verbosity;
void set_verbosity(verbosity level);

__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);

// Hooks that print the library's log and, between these two calls, a slow build's progress.
const tn_hooks *reporting_hooks(void);
void start_progress(void);
void end_progress(void);

// Seconds on a clock that never goes back.
double seconds_now(void);
