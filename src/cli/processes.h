// Other programs that a command runs, and a temporary folder for the files that they share.
#pragma once

#include "pool.h"

#include <stdbool.h>

// Runs a program from $PATH with no input, and waits. `words` end with NULL. Its output is thrown
// away unless `shown`, when it goes to standard error. `status` is its exit status, or 128 and the
// number of the signal that ended it.
bool run_program(const char *const *words, bool shown, int *status);

// A new folder under $TMPDIR, or NULL.
const char *create_temporary_folder(pool *memory);

// Removes a folder and all within it, following no link. NULL is ignored.
void remove_folder(const char *path);
