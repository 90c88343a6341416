// Each thread keeps its last message, and a chain of the tn_protect calls that it is inside.
#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/stack.h"

enum { MESSAGE_CAPACITY = 16384, LARGEST_SIZED_STRUCT = 4096 };

static _Thread_local char message[MESSAGE_CAPACITY];
static _Thread_local jmp_buf *innermost;
static _Thread_local tn_status raised;

const char *tn_version(void) {
    return TN_VERSION;
}

const char *tn_last_error(void) {
    return message;
}

// Formats aside first, since an argument may be the message itself.
static void write_message(size_t start, const char *format, va_list arguments) {
    char aside[MESSAGE_CAPACITY];
    size_t room = sizeof(aside) - start;
    int length = vsnprintf(aside, room, format, arguments);
    if (length < 0) aside[0] = 0;
    memcpy(message + start, aside, strlen(aside) + 1);
    if (length >= (int)room) memcpy(message + sizeof(message) - 4, "...", 4);
}

tn_status tn_error(tn_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_message(0, format, arguments);
    va_end(arguments);
    return status;
}

void tn_error_note(const char *format, ...) {
    static const char indent[3] = {'\n', ' ', ' '};
    size_t length = strlen(message);
    if (length + sizeof(indent) >= sizeof(message)) return;
    va_list arguments;
    va_start(arguments, format);
    write_message(length + sizeof(indent), format, arguments);
    va_end(arguments);
    memcpy(message + length, indent, sizeof(indent));
}

static tn_status protect(void (*body)(void *), void *argument) {
    jmp_buf *volatile outer = innermost;
    jmp_buf here;
    if (_setjmp(here)) {
        innermost = outer;
        return raised;
    }
    innermost = &here;
    body(argument);
    innermost = outer;
    return TN_OK;
}

typedef struct outermost {
    void (*body)(void *);
    void *argument;
    tn_status status;
} outermost;

static void protect_outermost(void *argument) {
    outermost *call = argument;
    call->status = protect(call->body, call->argument);
}

tn_status tn_protect(void (*body)(void *), void *argument) {
    if (innermost) return protect(body, argument);
    outermost call = {body, argument, TN_OK};
    if (tn_call_with_stack(protect_outermost, &call)) return call.status;
    return tn_error(TN_OUT_OF_MEMORY, "out of host memory for a stack");
}

void tn_raise(tn_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_message(0, format, arguments);
    va_end(arguments);
    tn_reraise(status);
}

void tn_reraise(tn_status status) {
    // Every public entry point protects, so only Tenon's own tests can lack a handler.
    if (!innermost) __builtin_trap();
    raised = status == TN_OK ? TN_INTERNAL : status;
    _longjmp(*innermost, 1);
}

void tn_log(const tn_hooks *hooks, tn_severity severity, const char *format, ...) {
    if (!hooks || !hooks->log) return;
    char line[MESSAGE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    if (length >= 0) hooks->log(hooks->user, severity, line);
}

void tn_progress(const tn_hooks *hooks, const char *phase, int64_t done, int64_t total) {
    if (hooks && hooks->progress && !hooks->progress(hooks->user, phase, done, total))
        tn_raise(TN_CANCELLED, "cancelled by the progress hook, during %s", phase);
}

void tn_read_sized(void *ours, size_t our_size, const void *theirs, const char *what) {
    memset(ours, 0, our_size);
    if (theirs) {
        size_t size;
        memcpy(&size, theirs, sizeof(size));
        if (size < sizeof(size) || size > LARGEST_SIZED_STRUCT)
            tn_raise(TN_INVALID_ARGUMENT,
                     "the size field of %s holds %zu\n  zero the struct and set size to its sizeof",
                     what, size);
        for (size_t i = our_size; i < size; i++)
            if (((const char *)theirs)[i])
                tn_raise(TN_INVALID_ARGUMENT,
                         "%s sets a field that Tenon %s does not have\n  use a later library", what,
                         TN_VERSION);
        memcpy(ours, theirs, size < our_size ? size : our_size);
    }
    memcpy(ours, &our_size, sizeof(our_size));
}
