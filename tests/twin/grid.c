// Clusters (or blocks) run one after another. A fiber runs thread after thread until one has to
// wait for others; that thread keeps the fiber, and another fiber carries on.
//
// The order is chosen to show missing barriers: the threads that were woken last run first, so one
// warp gets as far ahead as it can, and every other block starts from its last warp.
#include "grid.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fenced.h"
#include "fiber.h"

enum { CAPACITY = TWIN_MOST_THREADS * TWIN_MOST_CLUSTER_BLOCKS, COPY_BYTES = 16 };

typedef struct copy {
    void *target;
    unsigned group;
    unsigned char bytes[COPY_BYTES];
} copy;

typedef struct thread {
    twin_thread seen; // by the kernel
    twin_fiber *fiber;
    struct meeting *meetings[TWIN_SCOPES];
    struct meeting *waits_at;
    int (*ready)(const void *state); // what it waits for in wait_until
    const void *state;
    copy *copies; // under way, oldest first
    unsigned copy_count, copy_capacity, open_group;
} thread;

// Consecutive threads that wait for one another. Those that have ended are not waited for.
typedef struct meeting {
    unsigned first, size, living, arrived;
    twin_operation *operation;
} meeting;

twin_machine twin;

static const twin_launch *launch;
static bool failed, backwards;
static thread threads[CAPACITY];
static unsigned thread_count, started, ended;
static void *records[CAPACITY + 128];
static meeting meetings[TWIN_SCOPES][CAPACITY / 32];
static thread *woken[CAPACITY];
static unsigned woken_count;

static twin_fiber host, fibers[CAPACITY], *idle[CAPACITY], *current;
static unsigned fiber_count, idle_count;

static thread *running(void) {
    return (thread *)twin.thread;
}

static void switch_to(twin_fiber *next) {
    twin_fiber *previous = current;
    current = next;
    if (next != previous) twin_switch(previous, next);
}

__attribute__((format(printf, 1, 2))) static void fault(const char *format, ...) {
    twin_dim3 block = twin.thread->block_index;
    fprintf(stderr, "twin: in %s, block (%u, %u, %u), thread %u: ", launch->kernel->name, block.x,
            block.y, block.z, twin.thread->number);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    failed = true;
    switch_to(&host);
}

// ---- Taking turns ----

static void run_threads(void);

static twin_fiber *take_fiber(void) {
    if (idle_count) return idle[--idle_count];
    twin_start_fiber(&fibers[fiber_count], run_threads);
    return &fibers[fiber_count++];
}

static void wake_ready_threads(void) {
    for (unsigned i = 0; i < thread_count; i++) {
        thread *t = &threads[i];
        if (!t->ready || !t->ready(t->state)) continue;
        t->ready = NULL;
        woken[woken_count++] = t;
    }
}

// Gives up the host thread, and returns when this fiber is next wanted.
static void run_others(void) {
    if (!woken_count && started < thread_count) {
        switch_to(take_fiber());
        return;
    }
    if (!woken_count && ended == thread_count) {
        switch_to(&host);
        return;
    }
    if (!woken_count) wake_ready_threads();
    if (!woken_count) fault("deadlock: %u threads wait for one another", thread_count - ended);
    thread *next = woken[--woken_count];
    twin.thread = &next->seen;
    switch_to(next->fiber);
}

static void adjourn(meeting *m) {
    if (m->operation) m->operation(&records[m->first]);
    for (unsigned i = 0; i < m->size; i++) {
        unsigned index = m->first + (backwards ? i : m->size - 1 - i);
        records[index] = NULL;
        if (threads[index].waits_at != m) continue;
        threads[index].waits_at = NULL;
        woken[woken_count++] = &threads[index];
    }
    m->arrived = 0;
}

static void meet(twin_scope scope, twin_operation *operation, void *record) {
    thread *self = running();
    meeting *m = self->meetings[scope];
    if (m->arrived && m->operation != operation)
        fault("threads that must act together are at different operations");
    m->operation = operation;
    records[self - threads] = record;
    self->waits_at = m;
    if (++m->arrived == m->living) adjourn(m);
    run_others();
}

static void wait_until(int (*ready)(const void *state), const void *state) {
    while (!ready(state)) {
        running()->ready = ready;
        running()->state = state;
        run_others();
    }
}

static void run_threads(void) {
    for (;;) {
        while (started < thread_count && !woken_count) {
            thread *self = &threads[backwards ? thread_count - 1 - started : started];
            started++;
            self->fiber = current;
            twin.thread = &self->seen;
            launch->kernel->run(launch->arguments);
            self->copy_count = 0;
            ended++;
            for (int scope = 0; scope < TWIN_SCOPES; scope++) {
                meeting *m = self->meetings[scope];
                if (--m->living == m->arrived && m->arrived) adjourn(m);
            }
        }
        idle[idle_count++] = current;
        run_others();
    }
}

// ---- Asynchronous copies ----

void twin_check_shared(const void *at, unsigned bytes) {
    uintptr_t offset = (uintptr_t)at - (uintptr_t)twin.thread->shared;
    if (offset >= twin.shared_bytes || offset + bytes > twin.shared_bytes)
        fault("offset %lld is outside the %u bytes of shared memory", (long long)offset,
              twin.shared_bytes);
    if (offset % bytes) fault("misaligned address in shared memory, at %u", (unsigned)offset);
}

// A real copy may land at any time until the wait, so its target is poison for all that time.
static void copy_async(void *shared, const void *global, int valid) {
    thread *self = running();
    twin_check_shared(shared, COPY_BYTES);
    if (valid && (uintptr_t)global % COPY_BYTES) fault("misaligned address %p in a copy", global);
    if (self->copy_count == self->copy_capacity) {
        self->copy_capacity = 2 * self->copy_capacity + 16;
        copy *grown = realloc(self->copies, self->copy_capacity * sizeof(copy));
        if (!grown) abort();
        self->copies = grown;
    }
    copy *made = &self->copies[self->copy_count++];
    *made = (copy){.target = shared, .group = self->open_group};
    if (valid) memcpy(made->bytes, global, COPY_BYTES);
    memset(shared, TWIN_POISON, COPY_BYTES);
}

static void commit_copies(void) {
    running()->open_group++;
}

static void wait_for_copies(int pending) {
    thread *self = running();
    unsigned done = 0;
    for (; done < self->copy_count; done++) {
        const copy *next = &self->copies[done];
        if (self->open_group - next->group <= (unsigned)pending) break;
        memcpy(next->target, next->bytes, COPY_BYTES);
    }
    self->copy_count -= done;
    if (done) memmove(self->copies, self->copies + done, self->copy_count * sizeof(copy));
}

// ---- The grid ----

static unsigned volume(twin_dim3 size) {
    return size.x * size.y * size.z;
}

static twin_dim3 unflatten(uint64_t index, twin_dim3 size) {
    return (twin_dim3){(unsigned)(index % size.x), (unsigned)(index / size.x % size.y),
                       (unsigned)(index / size.x / size.y)};
}

// Groups the threads of a cluster, and counts each scope's meetings.
static void arrange_threads(unsigned counts[TWIN_SCOPES]) {
    unsigned per_block = volume(launch->block);
    const unsigned sizes[TWIN_SCOPES] = {32, 128, per_block, thread_count};
    for (unsigned i = 0; i < thread_count; i++) {
        unsigned number = i % per_block, rank = i / per_block;
        thread *t = &threads[i];
        t->seen = (twin_thread){.thread_index = unflatten(number, launch->block),
                                .number = number,
                                .cluster_rank = rank,
                                .shared = twin.cluster_shared[rank]};
        t->waits_at = NULL;
        t->ready = NULL;
        t->copy_count = 0;
        records[i] = NULL;
        for (int scope = 0; scope < TWIN_SCOPES; scope++) {
            if ((scope == TWIN_CLUSTER ? i : number) % sizes[scope] == 0)
                meetings[scope][counts[scope]++] = (meeting){.first = i};
            t->meetings[scope] = &meetings[scope][counts[scope] - 1];
            t->meetings[scope]->size++;
        }
    }
}

static void run_cluster(twin_dim3 place, const unsigned counts[TWIN_SCOPES]) {
    twin_dim3 size = launch->cluster;
    unsigned per_block = volume(launch->block);
    for (unsigned rank = 0; rank < twin.cluster_blocks; rank++) {
        twin_dim3 within = unflatten(rank, size);
        twin_dim3 block = {place.x * size.x + within.x, place.y * size.y + within.y,
                           place.z * size.z + within.z};
        for (unsigned i = 0; i < per_block; i++)
            threads[rank * per_block + i].seen.block_index = block;
        memset(twin.cluster_shared[rank], TWIN_POISON, launch->shared_bytes);
    }
    for (int scope = 0; scope < TWIN_SCOPES; scope++)
        for (unsigned i = 0; i < counts[scope]; i++)
            meetings[scope][i].living = meetings[scope][i].size;
    started = ended = woken_count = 0;
    run_others();
}

bool twin_run_grid(const twin_launch *what) {
    launch = what;
    failed = false;
    twin = (twin_machine){.block_size = launch->block,
                          .grid_size = launch->grid,
                          .shared_bytes = launch->shared_bytes,
                          .cluster_blocks = volume(launch->cluster),
                          .meet = meet,
                          .wait_until = wait_until,
                          .fault = fault,
                          .copy_async = copy_async,
                          .commit_copies = commit_copies,
                          .wait_for_copies = wait_for_copies};
    twin_install_operations();
    *launch->kernel->machine = &twin;

    twin_fenced memory[TWIN_MOST_CLUSTER_BLOCKS];
    static unsigned char *shared[TWIN_MOST_CLUSTER_BLOCKS];
    unsigned blocks = twin.cluster_blocks;
    for (unsigned rank = 0; rank < blocks; rank++) {
        memory[rank] = twin_allocate(launch->shared_bytes, 1024);
        shared[rank] = memory[rank].start;
        if (!shared[rank]) abort();
    }
    twin.cluster_shared = shared;
    thread_count = blocks * volume(launch->block);
    unsigned counts[TWIN_SCOPES] = {0};
    arrange_threads(counts);

    current = &host;
    twin_dim3 clusters = {launch->grid.x / launch->cluster.x, launch->grid.y / launch->cluster.y,
                          launch->grid.z / launch->cluster.z};
    for (uint64_t i = 0; !failed && i < (uint64_t)clusters.x * clusters.y * clusters.z; i++) {
        backwards = i % 2;
        run_cluster(unflatten(i, clusters), counts);
    }
    if (failed) fiber_count = idle_count = 0; // they stand anywhere, so they all start afresh

    const char *wrong = NULL;
    if (!failed && launch->overlaps && !twin.waited) wrong = "never waits for the previous kernel";
    for (unsigned rank = 0; rank < blocks; rank++)
        if (!twin_release(memory[rank])) wrong = "writes outside its shared memory";
    if (wrong) fprintf(stderr, "twin: %s %s\n", launch->kernel->name, wrong);
    return !failed && !wrong;
}
