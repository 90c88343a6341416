// Strings built in an arena.
#pragma once

#include <stdarg.h>

#include "base/arena.h"

// Start one as `tn_text text = {.arena = arena}`. It may hold any bytes, and is always terminated.
typedef struct tn_text {
    tn_arena *arena;
    char *bytes; // NULL until something is added
    size_t length;
    size_t capacity;
} tn_text;

void tn_append(tn_text *text, const void *bytes, size_t length);
TN_PRINTF(2) void tn_print(tn_text *text, const char *format, ...);
void tn_vprint(tn_text *text, const char *format, va_list arguments);

// The text so far; "" if there is none.
const char *tn_text_string(const tn_text *text);

TN_PRINTF(2) char *tn_format(tn_arena *arena, const char *format, ...);

// A shape as messages show it: "[2, 7, 768]".
char *tn_format_shape(tn_arena *arena, int rank, const int64_t *shape);
