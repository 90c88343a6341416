#include "report.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static struct {
    tn_status status;
    char message[1 << 16];
} failure;

static verbosity current_verbosity = NORMAL;

// Guarded by the lock of stderr, since the library may call its hooks from several threads.
static struct {
    bool active;
    bool line_is_open; // on a terminal, a line that the next one overwrites
    double started;
    double next_report;
} progress;

void record_failure(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(failure.message, sizeof failure.message, format, values);
    va_end(values);
    failure.status = TN_INVALID_ARGUMENT;
}

void extend_failure(const char *format, ...) {
    static const char indent[] = "\n  ";
    size_t length = strlen(failure.message);
    if (length + sizeof indent >= sizeof failure.message) return;
    memcpy(failure.message + length, indent, sizeof indent);
    length += sizeof indent - 1;
    va_list values;
    va_start(values, format);
    vsnprintf(failure.message + length, sizeof failure.message - length, format, values);
    va_end(values);
}

bool succeeded(tn_status status) {
    if (status == TN_OK) return true;
    record_failure("%s", tn_last_error());
    failure.status = status;
    return false;
}

const char *failure_message(void) {
    return failure.message;
}

tn_status failure_status(void) {
    return failure.status;
}

static void clear_progress_line(void) {
    if (progress.line_is_open) fputs("\r\033[K", stderr);
    progress.line_is_open = false;
}

static void print_labelled(const char *label, const char *format, va_list values) {
    flockfile(stderr);
    clear_progress_line();
    fprintf(stderr, "%s: ", label);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    funlockfile(stderr);
}

__attribute__((format(printf, 2, 3))) static void say(const char *label, const char *format, ...) {
    va_list values;
    va_start(values, format);
    print_labelled(label, format, values);
    va_end(values);
}

int report_failure(void) {
    fflush(stdout);
    say("error", "%s", failure.message);
    return EXIT_BAD_INPUT;
}

void set_verbosity(verbosity level) {
    current_verbosity = level;
}

void note(const char *format, ...) {
    if (current_verbosity == QUIET) return;
    va_list values;
    va_start(values, format);
    print_labelled("note", format, values);
    va_end(values);
}

void warn(const char *format, ...) {
    va_list values;
    va_start(values, format);
    print_labelled("warning", format, values);
    va_end(values);
}

static void print_log(void *user, tn_severity severity, const char *message) {
    (void)user;
    if (severity == TN_WARNING)
        warn("%s", message);
    else if (current_verbosity == VERBOSE)
        say(severity == TN_INFO ? "info" : "debug", "%s", message);
}

static bool print_progress(void *user, const char *phase, int64_t done, int64_t total) {
    (void)user;
    flockfile(stderr);
    double now = seconds_now();
    if (progress.active && now >= progress.next_report) {
        bool terminal = isatty(STDERR_FILENO);
        clear_progress_line();
        fprintf(stderr, "[%.0f s] %s", now - progress.started, phase);
        if (total > 1) fprintf(stderr, ": %" PRId64 " of %" PRId64, done, total);
        if (!terminal) fputc('\n', stderr);
        fflush(stderr);
        progress.line_is_open = terminal;
        progress.next_report = now + (terminal ? 0.1 : 3);
    }
    funlockfile(stderr);
    return true;
}

const tn_hooks *reporting_hooks(void) {
    static const tn_hooks hooks = {
        .size = sizeof hooks, .log = print_log, .progress = print_progress};
    return &hooks;
}

void start_progress(void) {
    flockfile(stderr);
    progress.active = current_verbosity != QUIET;
    progress.started = seconds_now();
    progress.next_report = progress.started + 1;
    funlockfile(stderr);
}

void end_progress(void) {
    flockfile(stderr);
    progress.active = false;
    clear_progress_line();
    fflush(stderr);
    funlockfile(stderr);
}

double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}
