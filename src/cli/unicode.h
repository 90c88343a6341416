// UTF-8, as far as NumPy's strings, ZIP names and JSON need it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

// The bytes that the first character of `text` takes, or 0 if it is not valid UTF-8.
int decode_utf8(const char *text, size_t length, uint32_t *character);

// Writes up to four bytes and returns how many, or 0 if `character` is not one of Unicode's.
int encode_utf8(uint32_t character, char *text);

bool is_utf8(const char *text, size_t length);

// Prints a JSON string, which is also safe for a terminal.
void print_quoted(FILE *stream, const char *text, size_t length);
