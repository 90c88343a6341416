// How the headers in this folder declare the parts of NVIDIA's libraries that Tenon uses, so that
// it builds with no toolkit. Each has two tables, which the tests check against NVIDIA's own
// headers:
//   constants   X(NVIDIA's name, value); Tenon's name for one has TN_ in front
//   functions   X(result, exported symbol, parameters...)
// Handles and device addresses are `void *`, and enumerations `int`.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TN_DECLARE_CONSTANT(name, value) TN_##name = (value),
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TN_DECLARE_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
