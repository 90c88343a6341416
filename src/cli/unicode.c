#include "unicode.h"

// By a character's length in bytes: its smallest value, and the marker bits of its first byte.
static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
static const uint8_t marker[] = {0, 0, 0xc0, 0xe0, 0xf0};

static int encoded_length(uint32_t character) {
    if (character > 0x10ffff || (character >= 0xd800 && character <= 0xdfff)) return 0;
    int length = 4;
    while (character < smallest[length]) length--;
    return length;
}

int decode_utf8(const char *text, size_t length, uint32_t *character) {
    uint8_t first = (uint8_t)text[0];
    int used = 4;
    while (used > 1 && first < marker[used]) used--;
    if ((size_t)used > length) return 0;
    *character = first ^ marker[used];
    for (int i = 1; i < used; i++) {
        if (((uint8_t)text[i] & 0xc0) != 0x80) return 0;
        *character = *character << 6 | ((uint8_t)text[i] & 0x3f);
    }
    return encoded_length(*character) == used ? used : 0;
}

int encode_utf8(uint32_t character, char *text) {
    int length = encoded_length(character);
    for (int i = length - 1; i > 0; i--, character >>= 6)
        text[i] = (char)(0x80 | (character & 0x3f));
    if (length) text[0] = (char)(marker[length] | character);
    return length;
}

bool is_utf8(const char *text, size_t length) {
    uint32_t character;
    for (size_t at = 0, used; at < length; at += used) {
        used = decode_utf8(text + at, length - at, &character);
        if (!used) return false;
    }
    return true;
}

void print_quoted(FILE *stream, const char *text, size_t length) {
    fputc('"', stream);
    for (size_t at = 0; at < length;) {
        uint32_t character;
        int used = decode_utf8(text + at, length - at, &character);
        if (!used)
            fputs("\\ufffd", stream);
        else if (character == '"' || character == '\\')
            fprintf(stream, "\\%c", (char)character);
        else if (character < 0x20 || (character >= 0x7f && character < 0xa0))
            fprintf(stream, "\\u%04x", character);
        else
            fwrite(text + at, 1, used, stream);
        at += used ? used : 1;
    }
    fputc('"', stream);
}
