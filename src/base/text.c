#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Old bytes stay where they were, so what is being added may come from the text itself.
static void reserve(tn_text *text, size_t more) {
    if (more < text->capacity - text->length) return;
    size_t capacity = text->length + more + 1;
    if (capacity < 2 * text->capacity) capacity = 2 * text->capacity;
    char *bytes = TN_NEW(text->arena, char, capacity);
    if (text->length) memcpy(bytes, text->bytes, text->length);
    text->bytes = bytes;
    text->capacity = capacity;
}

void tn_append(tn_text *text, const void *bytes, size_t length) {
    reserve(text, length);
    if (length) memcpy(text->bytes + text->length, bytes, length);
    text->length += length;
    text->bytes[text->length] = 0;
}

// Formats aside, since an argument may be the text itself.
void tn_vprint(tn_text *text, const char *format, va_list arguments) {
    char small[512];
    va_list copy;
    va_copy(copy, arguments);
    int length = vsnprintf(small, sizeof(small), format, copy);
    va_end(copy);
    if (length < 0) tn_raise(TN_UNSUPPORTED, "a piece of text is longer than 2 GB");
    char *piece = small;
    if ((size_t)length >= sizeof(small)) {
        piece = TN_NEW(text->arena, char, (size_t)length + 1);
        (void)vsnprintf(piece, (size_t)length + 1, format, arguments);
    }
    tn_append(text, piece, (size_t)length);
}

void tn_print(tn_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tn_vprint(text, format, arguments);
    va_end(arguments);
}

const char *tn_text_string(const tn_text *text) {
    return text->bytes ? text->bytes : "";
}

char *tn_format(tn_arena *arena, const char *format, ...) {
    tn_text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    tn_vprint(&text, format, arguments);
    va_end(arguments);
    return text.bytes;
}

char *tn_format_shape(tn_arena *arena, int rank, const int64_t *shape) {
    tn_text text = {.arena = arena};
    tn_print(&text, "[");
    for (int i = 0; i < rank; i++) tn_print(&text, "%s%" PRId64, i ? ", " : "", shape[i]);
    tn_print(&text, "]");
    return text.bytes;
}

void tn_text_destroy(char *text) {
    free(text);
}
