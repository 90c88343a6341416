// The linker sends a few of the library's calls here (see CMakeLists.txt). Every back end prints
// its kernels, but no compiler runs and no GPU is used. A valid model may compute for years, so
// running has an allowance, past which it is cancelled. Compiling has none.
#pragma once

void renew_allowance(void);
