// The caller publishes a job, opens it, and takes indices from a counter like any worker. A worker
// announces itself before it looks at whether the job is open, so once the caller has closed the
// job it waits only for those who came in, never for one that is still waking.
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

enum { CACHE_LINE = 64, SPINS_PER_YIELD = 64 };

// Longer than the gap between two steps of a plan, and short beside a request.
#define SPIN_SECONDS 200e-6

// A value that threads can sleep on.
typedef struct watched {
    atomic_uint value;
    atomic_int sleepers;
} watched;

typedef struct worker {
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
    int64_t count;

    _Alignas(CACHE_LINE) _Atomic int64_t next;
    _Alignas(CACHE_LINE) watched inside; // workers that may be reading the job

    _Alignas(CACHE_LINE) atomic_bool busy;
    int size;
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
    double deadline = 0;
    for (;;) {
        for (int i = 0; i < SPINS_PER_YIELD; i++) {
            unsigned value = atomic_load(&word->value);
            if (value != old) return value;
            relax();
        }
        double now = tn_seconds();
        if (deadline == 0) deadline = now + SPIN_SECONDS;
        if (now < deadline) {
            sched_yield();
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
    for (;;) {
        int64_t index = atomic_fetch_add_explicit(&pool->next, 1, memory_order_relaxed);
        if (index >= pool->count) return;
        pool->task(pool->argument, index, number);
    }
}

static void *work(void *argument) {
    const worker *self = argument;
    tn_pool *pool = self->pool;
    for (unsigned seen = 0;;) {
        seen = await_change(&pool->generation, seen);
        if (atomic_load(&pool->stopping)) return NULL;
        atomic_fetch_add(&pool->inside.value, 1);
        if (atomic_load(&pool->open)) take_tasks(pool, self->number);
        if (atomic_fetch_sub(&pool->inside.value, 1) == 1) wake(&pool->inside, 1);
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
        worker *added = &pool->workers[pool->started];
        *added = (worker){.pool = pool, .number = pool->started + 1};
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
        for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    }
}

tn_pool *tn_pool_create(tn_arena *arena, int threads) {
    if (threads < 1) threads = tn_available_cores();
    char *memory =
        TN_NEW(arena, char, CACHE_LINE + sizeof(tn_pool) + (size_t)threads * sizeof(worker));
    tn_pool *pool = (tn_pool *)(memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE);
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
    pool->count = count;
    atomic_store_explicit(&pool->next, 0, memory_order_relaxed);
    atomic_store(&pool->open, true);
    atomic_fetch_add(&pool->generation.value, 1);
    wake(&pool->generation, count - 1);

    take_tasks(pool, 0);
    atomic_store(&pool->open, false);
    for (unsigned inside = atomic_load(&pool->inside.value); inside;)
        inside = await_change(&pool->inside, inside);
    atomic_store(&pool->busy, false);
}
