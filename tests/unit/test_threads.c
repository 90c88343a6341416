// The thread pool. The tallies are plain variables, so that a thread sanitizer checks its ordering.
#include "checks.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/threads.h"

enum { THREADS = 4, TASKS = 37, ROUNDS = 300 };

typedef struct tally {
    tn_pool *pool;
    int by_index[TASKS];
    int by_worker[THREADS];
} tally;

static void count(void *argument, int64_t index, int worker) {
    tally *counts = argument;
    counts->by_index[index]++;
    counts->by_worker[worker]++;
}

static void *run_rounds(void *argument) {
    tally *counts = argument;
    for (int round = 0; round < ROUNDS; round++) {
        tn_parallel(counts->pool, TASKS, count, counts);
        if (round % 50 == 0) usleep(2000); // long enough for the workers to sleep
    }
    return NULL;
}

static void assert_tally(const tally *counts, int rounds) {
    int total = 0;
    for (int i = 0; i < TASKS; i++) assert_int_equal(counts->by_index[i], rounds);
    for (int i = 0; i < THREADS; i++) total += counts->by_worker[i];
    assert_int_equal(total, rounds * TASKS);
}

TEST(two_callers_each_get_every_index_once) {
    tn_pool *pool = tn_pool_create(&scratch, THREADS);
    assert_int_equal(tn_pool_size(pool), THREADS);
    tally ours = {.pool = pool}, theirs = {.pool = pool};
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, run_rounds, &theirs), 0);
    run_rounds(&ours);
    pthread_join(other, NULL);
    tn_parallel(pool, 0, count, &ours);
    assert_tally(&ours, ROUNDS);
    assert_tally(&theirs, ROUNDS);
}

// Ends only if every thread comes, or after a minute.
static void meet(void *argument, int64_t index, int worker) {
    (void)index;
    atomic_int *present = argument;
    atomic_fetch_or(present, 1 << worker);
    double deadline = tn_seconds() + 60;
    while (atomic_load(present) != (1 << THREADS) - 1 && tn_seconds() < deadline) usleep(100);
    if (worker) usleep(3000); // the caller sleeps too
}

TEST(sleeping_workers_wake) {
    tn_pool *pool = tn_pool_create(&scratch, THREADS);
    for (int round = 0; round < 5; round++) {
        atomic_int present = 0;
        tn_parallel(pool, THREADS, meet, &present);
        assert_int_equal(atomic_load(&present), (1 << THREADS) - 1);
        usleep(5000);
    }
}

static void nest(void *argument, int64_t index, int worker) {
    (void)worker;
    tally *counts = (tally *)argument + index;
    tn_parallel(counts->pool, TASKS, count, counts);
}

TEST(a_task_may_use_its_own_pool) {
    tn_pool *pool = tn_pool_create(&scratch, THREADS);
    tally counts[] = {{.pool = pool}, {.pool = pool}, {.pool = pool}};
    tn_parallel(pool, TN_COUNT(counts), nest, counts);
    for (int i = 0; i < TN_COUNT(counts); i++) assert_tally(&counts[i], 1);
}

TEST(cores_follow_the_affinity_mask) {
    cpu_set_t old, one;
    assert_int_equal(sched_getaffinity(0, sizeof(old), &old), 0);
    assert_in_range(tn_available_cores(), 1, CPU_COUNT(&old));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
    assert_int_equal(tn_available_cores(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof(old), &old), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(two_callers_each_get_every_index_once),
        RUN(sleeping_workers_wake),
        RUN(a_task_may_use_its_own_pool),
        RUN(cores_follow_the_affinity_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
