#include "base/pattern.h"

#include <string.h>

bool tn_matches_pattern(const char *pattern, const char *text) {
    const char *after_star = NULL, *resume = NULL;
    while (*text) {
        if (*pattern == '*') {
            after_star = ++pattern;
            resume = text;
        } else if (*pattern == '?' || *pattern == *text) {
            pattern++;
            text++;
        } else if (after_star) {
            pattern = after_star;
            text = ++resume;
        } else {
            return false;
        }
    }
    return !pattern[strspn(pattern, "*")];
}
