// A whole run in one foreign call, and Ctrl-C.
//
// Python's own handler only sets a flag, which nothing reads while the main thread is in C. So for
// the length of a call another handler stands in front of it, and cancels the work.
#include "calls.h"

#include <signal.h>
#include <stdatomic.h>

// ---- Ctrl-C. Only Python's main thread may watch. ----

static struct sigaction previous;
static _Atomic(tn_context *) watched;
static atomic_bool interrupted;
static pthread_t watcher;
static int depth; // a callback may call in again

static void interrupt(int signal, siginfo_t *details, void *machine) {
    interrupted = true;
    tn_context_cancel(watched);
    if (previous.sa_flags & SA_SIGINFO) {
        previous.sa_sigaction(signal, details, machine);
    } else if (previous.sa_handler == SIG_DFL) {
        sigaction(SIGINT, &previous, NULL);
        (void)raise(SIGINT);
    } else if (previous.sa_handler != SIG_IGN) {
        previous.sa_handler(signal);
    }
}

TN_API void tnpy_watch(tn_context *context) {
    if (depth++) return;
    watched = context;
    watcher = pthread_self();
    struct sigaction action = {.sa_sigaction = interrupt, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGINT, &action, &previous);
}

// Whether there was a Ctrl-C.
TN_API bool tnpy_unwatch(void) {
    if (--depth) return false;
    sigaction(SIGINT, &previous, NULL);
    watched = NULL;
    return atomic_exchange(&interrupted, false);
}

// ---- Hooks ----

// A Python callback that raises returns anything at all, so these answer through a pointer.
typedef struct callbacks {
    void (*progress)(const char *phase, int64_t done, int64_t total, bool *go_on);
    void (*allocate)(size_t bytes, void **memory);
} callbacks;

TN_API bool tnpy_progress(void *user, const char *phase, int64_t done, int64_t total) {
    const callbacks *python = user;
    bool go_on = !python->progress;
    if (python->progress) python->progress(phase, done, total, &go_on);
    return go_on && !(interrupted && pthread_equal(watcher, pthread_self()));
}

TN_API void *tnpy_allocate(void *user, size_t bytes) {
    void *memory = NULL;
    ((const callbacks *)user)->allocate(bytes, &memory);
    return memory;
}

// ---- Running ----

TN_API tn_status tnpy_bind(const call *c) {
    tn_status status = TN_OK;
    for (const input *in = c->inputs; !status && in < c->inputs + c->input_count; in++)
        status = tn_context_set_input_list(c->context, in->name, in->tensors, in->count);
    return status;
}

static int watch(const call *c, tn_status (*work)(const call *c)) {
    bool watches = pthread_equal(c->main_thread, pthread_self());
    if (watches) tnpy_watch(c->context);
    tn_status status = work(c);
    bool was_interrupted = watches && tnpy_unwatch();
    return was_interrupted && status == TN_CANCELLED ? INTERRUPTED : (int)status;
}

static tn_status find_plan(const call *c) {
    return tn_context_scratch_size(c->context, &(size_t){0});
}

int tnpy_prepare(const call *c) {
    tn_status status = tnpy_bind(c);
    return status ? (int)status : watch(c, find_plan);
}

static tn_status run(const call *c) {
    tn_status status = tn_context_run(c->context, c->stream);
    return !status && c->waits ? tn_context_wait(c->context) : status;
}

int tnpy_run(const call *c) {
    tn_status status = tnpy_bind(c);
    for (const output *out = c->outputs; !status && out < c->outputs + c->output_count; out++)
        if (out->name)
            status =
                tn_context_set_output(c->context, out->name, out->data, out->capacity, out->memory);
    return status ? (int)status : watch(c, run);
}
