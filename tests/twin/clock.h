// The clock that events read. With TENON_TWIN_CLOCK set, only kernels move it, by made-up times, so
// that tuning is repeatable.
#pragma once

#include "grid.h"

double twin_milliseconds(void);

// Comes after each kernel has run.
void twin_pass_time(const twin_launch *launch);
