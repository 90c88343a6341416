// The made-up times give tuning something to find. Less shared memory is faster after a kernel of
// the same sort, and slower after another. A carveout and a prefetch each save time.
#include "clock.h"

#include <stdlib.h>
#include <time.h>

static double made_up = 1;

double twin_milliseconds(void) {
    if (getenv("TENON_TWIN_CLOCK")) return made_up;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

void twin_pass_time(const twin_launch *launch) {
    static bool was_large;
    double share = launch->shared_bytes / 1e6;
    made_up += 0.01 * (1 + (was_large ? 2 * share : -2 * share) - 0.1 * launch->has_carveout -
                       0.1 * twin.prefetched);
    was_large = launch->shared_bytes > 4096;
}
