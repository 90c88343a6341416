// The library recurses over graphs and expressions, as deep as limits.h allows. A thread whose
// stack is too small for that borrows another for the length of a call.
#pragma once

#include "base/error.h"

// Runs `body` on this thread, with at least TN_STACK_BYTES of stack. `body` must not raise. False,
// and it has not run, if there is no memory for a stack.
bool tn_call_with_stack(void (*body)(void *), void *argument);
