// The flags that say what counts as a match.
#pragma once

#include "arguments.h"

#include <tenon/debug.h>

tn_compare_options compare_options(const arguments *given);
