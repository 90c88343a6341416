// What the targets for array files share.
#pragma once

#include "cli/values.h"
#include "target.h"

// Empty values for ports "x", "y" and so on, one of each kind, starting with `kind`. The number
// `choice` picks their types.
value_set some_ports(pool *memory, tn_kind kind, unsigned choice);

// Does with each value what the command does: converts it for its port, and writes it as .npy,
// which must read back the same.
void use_values(const value_set *set);
