// The caller publishes a job, opens it, and works like any worker. Each worker has a counter from
// which it takes its own indices, and when those are gone it takes the others'. A worker announces
// itself before it looks at whether the job is open, so once the caller has closed the job it waits
// only for those who came in, never for one that is still waking.
#include "base/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { CACHE_LINE = 64, SPINS_PER_LOOK = 64 };

// How long a thread waits before it offers its core to others, and before it sleeps. That is longer
// than the gap between two steps of a plan, and short beside a request.
#define YIELD_SECONDS 20e-6
#define SLEEP_SECONDS 500e-6

// A value that threads can sleep on.
typedef struct watched {
    atomic_uint value;
    atomic_int sleepers;
} watched;

typedef struct worker {
    // The job's `base` plus how many of its indices are taken; anything less means none.
    _Alignas(2 * CACHE_LINE) _Atomic int64_t taken;
    watched inside; // 1 while it may be reading the job
    tn_pool *pool;
    int number;
    pthread_t thread;
} worker;

struct tn_pool {
    _Alignas(CACHE_LINE) watched generation; // counts jobs
    atomic_bool open;
    atomic_bool stopping;
    tn_task *task;
    void *argument;
    int64_t count, base;
    int size;

    _Alignas(CACHE_LINE) atomic_bool busy;
    int started;
    pid_t process; // in which the threads were started; 0 before
    worker workers[];
};

double tn_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Returns the new value. Yielding lets the awaited thread run when cores are scarce.
static unsigned await_change(watched *word, unsigned old) {
    double start = 0;
    for (;;) {
        for (int i = 0; i < SPINS_PER_LOOK; i++) {
            unsigned value = atomic_load(&word->value);
            if (value != old) return value;
            relax();
        }
        double now = tn_seconds();
        if (start == 0) start = now;
        if (now < start + SLEEP_SECONDS) {
            if (now > start + YIELD_SECONDS) sched_yield();
            continue;
        }
        atomic_fetch_add(&word->sleepers, 1);
        syscall(SYS_futex, &word->value, FUTEX_WAIT_PRIVATE, old, NULL, NULL, 0);
        atomic_fetch_sub(&word->sleepers, 1);
    }
}

static void wake(watched *word, int64_t threads) {
    if (atomic_load(&word->sleepers))
        syscall(SYS_futex, &word->value, FUTEX_WAKE_PRIVATE,
                threads < INT_MAX ? (int)threads : INT_MAX, NULL, NULL, 0);
}

static void take_tasks(tn_pool *pool, int number) {
    for (int i = 0, owner = number; i < pool->size;
         i++, owner = owner ? owner - 1 : pool->size - 1) {
        if (owner >= pool->count) continue;
        _Atomic int64_t *taken = &pool->workers[owner].taken;
        for (int64_t seen = atomic_load_explicit(taken, memory_order_relaxed);;) {
            int64_t round = seen < pool->base ? 0 : seen - pool->base;
            int64_t index = owner + round * pool->size;
            if (index >= pool->count) break;
            if (atomic_compare_exchange_weak(taken, &seen, pool->base + round + 1))
                pool->task(pool->argument, index, number);
        }
    }
}

static void *work(void *argument) {
    worker *self = argument;
    tn_pool *pool = self->pool;
    for (unsigned seen = 0;;) {
        seen = await_change(&pool->generation, seen);
        if (atomic_load(&pool->stopping)) return NULL;
        atomic_store(&self->inside.value, 1);
        if (atomic_load(&pool->open)) take_tasks(pool, self->number);
        atomic_store(&self->inside.value, 0);
        wake(&self->inside, 1);
    }
}

// A thread that cannot start only costs speed. Signals are left to the program's own threads.
static void start_workers(tn_pool *pool) {
    sigset_t blocked, old;
    sigfillset(&blocked);
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF};
    for (int i = 0; i < TN_COUNT(faults); i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &old);
    pool->process = getpid();
    for (; pool->started < pool->size - 1; pool->started++) {
        worker *added = &pool->workers[pool->started + 1];
        added->pool = pool;
        added->number = pool->started + 1;
        if (pthread_create(&added->thread, NULL, work, added) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static void destroy_pool(void *argument) {
    tn_pool *pool = argument;
    // A forked child has none of the threads.
    if (pool->process == getpid()) {
        atomic_store(&pool->stopping, true);
        atomic_fetch_add(&pool->generation.value, 1);
        wake(&pool->generation, INT_MAX);
        for (int i = 1; i <= pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    }
}

tn_pool *tn_pool_create(tn_arena *arena, int threads) {
    if (threads < 1) threads = tn_available_cores();
    size_t alignment = _Alignof(tn_pool);
    char *memory =
        TN_NEW(arena, char, alignment + sizeof(tn_pool) + (size_t)threads * sizeof(worker));
    tn_pool *pool = (tn_pool *)(memory + alignment - (uintptr_t)memory % alignment);
    pool->size = threads;
    tn_defer(arena, destroy_pool, pool);
    return pool;
}

int tn_pool_size(const tn_pool *pool) {
    return pool ? pool->size : 1;
}

void tn_parallel(tn_pool *pool, int64_t count, tn_task *task, void *argument) {
    if (count <= 1 || tn_pool_size(pool) == 1 || atomic_exchange(&pool->busy, true)) {
        for (int64_t i = 0; i < count; i++) task(argument, i, 0);
        return;
    }
    if (!pool->process) start_workers(pool);
    pool->task = task;
    pool->argument = argument;
    pool->base += pool->count;
    pool->count = count;
    atomic_store(&pool->open, true);
    atomic_fetch_add(&pool->generation.value, 1);
    wake(&pool->generation, count - 1);

    take_tasks(pool, 0);
    atomic_store(&pool->open, false);
    for (int i = 1; i <= pool->started; i++) await_change(&pool->workers[i].inside, 1);
    atomic_store(&pool->busy, false);
}
