#pragma once

#include <stdbool.h>

// Whether `text` matches a pattern in which * stands for any text and ? for any one byte.
bool tn_matches_pattern(const char *pattern, const char *text);
