// Failure inside the library. Code that cannot go on raises; the nearest tn_protect, usually at a
// public entry point, turns that into a status. Nothing leaks on the way, because memory and other
// resources belong to arenas. Never raise while holding a lock or across a thread's boundary.
#pragma once

#include "tenon/tenon.h"

#define TN_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define TN_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

// Sets this thread's message and returns `status`. The arguments may include tn_last_error().
TN_PRINTF(2) tn_status tn_error(tn_status status, const char *format, ...);

// Adds an indented line to this thread's message: where it happened, or what to do.
TN_PRINTF(1) void tn_error_note(const char *format, ...);

// Runs `body`, and returns what it raised or TN_OK. Calls nest, and the outermost sees to it that
// there is stack enough.
tn_status tn_protect(void (*body)(void *), void *argument);

TN_PRINTF(2) _Noreturn void tn_raise(tn_status status, const char *format, ...);

// Raises with the message as it stands.
_Noreturn void tn_reraise(tn_status status);

static inline void tn_check(tn_status status) {
    if (status != TN_OK) tn_reraise(status);
}

// For what only a fault in Tenon can make false.
#define TN_ASSERT(condition)                                                                       \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : tn_raise(TN_INTERNAL, "internal error: %s (%s:%d)", #condition, __FILE__, __LINE__))

// Passes a message to the log hook, if there is one.
TN_PRINTF(3) void tn_log(const tn_hooks *hooks, tn_severity severity, const char *format, ...);

// Reports progress to the hook, if there is one, and raises TN_CANCELLED if it says to stop.
void tn_progress(const tn_hooks *hooks, const char *phase, int64_t done, int64_t total);

// Copies a caller's sized struct (NULL for the defaults) into this version's, zeroing the rest.
// Raises, naming `what`, if its size is unset or it sets a field that this version lacks.
void tn_read_sized(void *ours, size_t our_size, const void *theirs, const char *what);
