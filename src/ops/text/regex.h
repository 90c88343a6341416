// Regular expressions in RE2's syntax, matched against whole strings in linear time.
#pragma once

#include "ir/graph.h"

typedef struct tn_regex tn_regex;

// In the IR's arena. A fault in the pattern is one in the model.
const tn_regex *tn_regex_compile(tn_ir *ir, tn_string pattern);

// Only reads the expression, so any number of threads may share it.
void tn_regex_match(const tn_regex *regex, tn_arena *scratch, const tn_string *strings,
                    int64_t count, bool *matches);
