// Long work is dealt in rounds of one task for each thread. Each round takes two thirds of what is
// left, and the last all of it, so that the others make up for a thread that is held up or slower.
// A thread's tasks are neighbours, and the same from step to step, which keeps its caches warm.
#include "backend/cpu/workers.h"

enum {
    TASK_WORK = 1 << 17, // the multiply-adds that pay for waking a thread
    MOST_ROUNDS = 4,
};

int64_t tn_task_count(const tn_workers *workers, int64_t units, double work) {
    int64_t threads = tn_pool_size(workers->pool);
    if (threads == 1 || work < 2.0 * TASK_WORK) return 1;
    if (work < (double)(threads * TASK_WORK)) return tn_least(units, (int64_t)(work / TASK_WORK));
    int64_t rounds = 1;
    for (int64_t parts = 3 * threads; rounds < MOST_ROUNDS; parts *= 3, rounds++)
        if (units < parts || work < (double)(parts * TASK_WORK * 16)) break;
    return tn_least(units, rounds * threads);
}

tn_range tn_task_units(const tn_workers *workers, int64_t units, int64_t tasks, int64_t task) {
    if (tasks == 1) return (tn_range){0, units};
    int64_t shares = tn_least(tasks, tn_pool_size(workers->pool));
    int64_t share = task % shares, round = task / shares;
    tn_range range = {units * share / shares, units * (share + 1) / shares};
    for (int64_t i = 0; i < round; i++) range.first = range.end - (range.end - range.first) / 3;
    if (task + shares < tasks) range.end -= (range.end - range.first) / 3;
    return range;
}
