// Joining what two branches give.
#pragma once

#include "ops/datum.h"

// For a region's body: runs `body`, which gives `count` data. Where it asks a question of the data,
// it is lowered for each answer, under an IF node. Fails if its results then have no common form.
tn_datum *tn_lower_each_way(tn_ir *ir, int count, tn_datum *(*body)(void *), void *argument);
