// The linker turns the library's call of F into one of __wrap_F, and names the true one __real_F.
// The counters are relaxed, so that they order nothing and hide no race from ThreadSanitizer.
#include "ledger.h"

#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arena.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

#define ADD(counter, change) atomic_fetch_add_explicit(&(counter), change, memory_order_relaxed)

static _Atomic int64_t blocks, bytes, mappings, driver_objects, remaining;
static bool armed, refuses_all_later, counts_arenas;
static void *callers[24];
static int caller_count;

holdings count_holdings(void) {
    holdings now = {blocks, bytes, mappings, 0, driver_objects};
    DIR *folder = opendir("/proc/self/fd");
    while (folder && readdir(folder)) now.descriptors++;
    if (folder) closedir(folder);
    return now;
}

void count_driver_objects(int change) {
    ADD(driver_objects, change);
}

// ---- Refusing ----

void refuse_after(int64_t granted, bool lasting, bool fine) {
    remaining = granted;
    refuses_all_later = lasting;
    counts_arenas = fine;
    caller_count = 0;
    armed = true;
}

bool has_refused(void) {
    return remaining < 0;
}

void stop_refusing(void) {
    armed = false;
}

bool refuses(void) {
    if (!armed) return false;
    int64_t before = ADD(remaining, -1);
    if (before > 0 || (before < 0 && !refuses_all_later)) return false;
    if (before == 0) caller_count = backtrace(callers, TN_COUNT(callers));
    errno = ENOMEM;
    return true;
}

void print_refusal(void) {
    if (!caller_count) return;
    fputs("the request that was refused came from these addresses, which addr2line names:\n",
          stderr);
    backtrace_symbols_fd(callers, caller_count, STDERR_FILENO);
}

// ---- The C library ----

#define WRAP(result, name, ...)                                                                    \
    result __real_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__)

static void *count_block(void *memory, int change) {
    if (!memory) return NULL;
    ADD(blocks, change);
    ADD(bytes, change * (int64_t)malloc_usable_size(memory));
    return memory;
}

WRAP(void *, malloc, size_t size) {
    return refuses() ? NULL : count_block(__real_malloc(size), 1);
}

WRAP(void *, calloc, size_t count, size_t size) {
    return refuses() ? NULL : count_block(__real_calloc(count, size), 1);
}

WRAP(void *, realloc, void *memory, size_t size) {
    return refuses() ? NULL : count_block(__real_realloc(count_block(memory, -1), size), 1);
}

WRAP(char *, strdup, const char *text) {
    return refuses() ? NULL : count_block(__real_strdup(text), 1);
}

WRAP(int, posix_memalign, void **memory, size_t alignment, size_t size) {
    int error = refuses() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
    if (!error) count_block(*memory, 1);
    return error;
}

WRAP(void, free, void *memory) {
    __real_free(count_block(memory, -1));
}

WRAP(void *, mmap, void *at, size_t size, int protection, int flags, int file, off_t offset) {
    void *memory = refuses() ? MAP_FAILED : __real_mmap(at, size, protection, flags, file, offset);
    ADD(mappings, memory != MAP_FAILED);
    return memory;
}

WRAP(int, munmap, void *memory, size_t size) {
    ADD(mappings, -1);
    return __real_munmap(memory, size);
}

WRAP(FILE *, fopen, const char *path, const char *mode) {
    return refuses() ? NULL : __real_fopen(path, mode);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes,
     void *(*start)(void *), void *argument) {
    return refuses() ? EAGAIN : __real_pthread_create(thread, attributes, start, argument);
}

// ---- Arenas, which fail as arena.h says that they do ----

static void ask_arena(void) {
    if (counts_arenas && refuses()) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
}

WRAP(void *, tn_allocate, tn_arena *arena, size_t count, size_t size) {
    ask_arena();
    return __real_tn_allocate(arena, count, size);
}

WRAP(void *, tn_duplicate, tn_arena *arena, const void *items, size_t count, size_t size) {
    ask_arena();
    return __real_tn_duplicate(arena, items, count, size);
}

WRAP(void *, tn_grow, tn_arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count >= *capacity) ask_arena();
    return __real_tn_grow(arena, items, count, capacity, size);
}

WRAP(void, tn_defer, tn_arena *arena, void (*cleanup)(void *), void *argument) {
    if (counts_arenas && refuses()) {
        cleanup(argument);
        tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    }
    __real_tn_defer(arena, cleanup, argument);
}

// NOLINTEND(bugprone-reserved-identifier)
