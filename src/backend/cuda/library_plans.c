// Opens a device's libraries when first needed, and caches their plans, most recently used first.
// Refusals are cached too. Plans are built outside the lock, since that can take a second.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/library.h"
#include "backend/cuda/script.h"

enum { MOST_IDLE_PLANS = 512 };

struct tn_library_plan {
    tn_library_plan *next;
    tn_library *library;
    tn_problem problem;
    uint64_t hash;
    tn_arena arena;
    void *state; // the library's own plan; NULL if it declined
    const char *refusal;
    int64_t workspace;
    atomic_int holders;
    _Atomic int64_t kernels; // that one run launches; 0 until counted
};

struct tn_library {
    const tn_library_kind *kind;
    tn_cuda_device *device;
    void *state; // NULL if it could not be opened
    int64_t version;
    pthread_mutex_t running;
    pthread_mutex_t lock; // for `plans`
    tn_library_plan *plans;
};

static void destroy_plan(tn_library_plan *plan) {
    tn_arena_release(&plan->arena);
    free(plan);
}

static void close_library(void *argument) {
    tn_library *library = argument;
    for (tn_library_plan *plan = library->plans, *next; plan; plan = next) {
        next = plan->next;
        destroy_plan(plan);
    }
    pthread_mutex_destroy(&library->running);
    pthread_mutex_destroy(&library->lock);
}

static void open_library(void *argument) {
    tn_library *library = argument;
    tn_arena *arena = &library->device->arena;
    void *state = library->kind->open(arena, library->device, &library->version);
    pthread_mutex_init(&library->running, NULL);
    pthread_mutex_init(&library->lock, NULL);
    tn_defer(arena, close_library, library);
    library->state = state;
}

static tn_library *new_library(tn_cuda_device *device, const tn_library_kind *kind) {
    tn_library *library = TN_NEW(&device->arena, tn_library, 1);
    library->kind = kind;
    library->device = device;
    tn_status status = tn_protect(open_library, library);
    if (status == TN_OUT_OF_MEMORY) tn_reraise(status);
    tn_store *store = device->base.store;
    if (status == TN_OK) {
        tn_log(device->base.hooks, TN_DEBUG, "using %s %lld", kind->name,
               (long long)library->version);
        tn_store_note(store, kind->name, "%s %lld", kind->name, (long long)library->version);
    } else {
        tn_log(device->base.hooks, TN_INFO, "using Tenon's own kernels alone: %s", tn_last_error());
        tn_store_note(store, kind->name, "no %s", kind->name);
    }
    return library;
}

tn_library *tn_library_for(tn_cuda_device *device, tn_primitive primitive) {
    if (device->base.absent) return NULL;
    bool conv = primitive == TN_CONV_NODE;
    tn_library **library = &device->libraries[conv];
    if (!*library) *library = new_library(device, conv ? &tn_cudnn_kind : &tn_cublaslt_kind);
    return (*library)->state ? *library : NULL;
}

const tn_library_kind *tn_kind_of(const tn_library *library) {
    return library->kind;
}

int64_t tn_library_version(const tn_library *library) {
    return library->version;
}

static tn_library_plan *find_plan(tn_library *library, const tn_problem *problem, uint64_t hash) {
    tn_library_plan *found = NULL;
    pthread_mutex_lock(&library->lock);
    for (tn_library_plan **link = &library->plans; *link; link = &(*link)->next) {
        if ((*link)->hash != hash || memcmp(&(*link)->problem, problem, sizeof(*problem)) != 0)
            continue;
        found = *link;
        *link = found->next;
        found->next = library->plans;
        library->plans = found;
        found->holders++;
        break;
    }
    pthread_mutex_unlock(&library->lock);
    return found;
}

static void insert_plan(tn_library *library, tn_library_plan *plan) {
    pthread_mutex_lock(&library->lock);
    plan->next = library->plans;
    library->plans = plan;
    int idle = 0;
    for (tn_library_plan **link = &plan->next; *link;) {
        tn_library_plan *old = *link;
        if (old->holders == 0 && ++idle > MOST_IDLE_PLANS) {
            *link = old->next;
            destroy_plan(old);
        } else {
            link = &old->next;
        }
    }
    pthread_mutex_unlock(&library->lock);
}

static void ask_library(void *argument) {
    tn_library_plan *plan = argument;
    const tn_library *library = plan->library;
    plan->state =
        library->kind->plan(library->state, &plan->arena, &plan->problem, &plan->workspace);
}

static void build_plan(void *argument) {
    tn_library_plan *plan = argument;
    tn_status status = tn_protect(ask_library, plan);
    if (status == TN_OK) return;
    if (status != TN_UNSUPPORTED) tn_reraise(status);
    tn_arena_release(&plan->arena);
    plan->refusal = tn_format(&plan->arena, "%s", tn_last_error());
}

tn_library_plan *tn_acquire_plan(tn_library *library, const tn_problem *problem) {
    uint64_t hash = tn_hash_bytes((tn_hash){0}, problem, sizeof(*problem)).low;
    tn_library_plan *plan = find_plan(library, problem, hash);
    if (!plan) {
        plan = malloc(sizeof(*plan));
        if (!plan) tn_raise(TN_OUT_OF_MEMORY, "there is no memory left for a library's plan");
        *plan =
            (tn_library_plan){.library = library, .problem = *problem, .hash = hash, .holders = 1};
        tn_status status = tn_protect(build_plan, plan);
        if (status != TN_OK) {
            destroy_plan(plan);
            tn_reraise(status);
        }
        insert_plan(library, plan);
    }
    if (plan->state) return plan;
    tn_error(TN_UNSUPPORTED, "%s", plan->refusal);
    tn_release_plan(plan);
    return NULL;
}

void tn_release_plan(void *plan) {
    if (plan) ((tn_library_plan *)plan)->holders--;
}

int64_t tn_plan_workspace(const tn_library_plan *plan) {
    return plan->workspace;
}

typedef struct run {
    tn_cuda_queue *queue;
    tn_library_plan *plan;
    const tn_operands *operands;
} run;

static void call_library(void *argument) {
    const run *job = argument;
    const tn_library *library = job->plan->library;
    library->kind->run(library->state, job->plan->state, job->operands, job->queue);
}

static void call_library_alone(void *argument) {
    tn_library *library = ((run *)argument)->plan->library;
    pthread_mutex_lock(&library->running);
    tn_status status = tn_protect(call_library, argument);
    pthread_mutex_unlock(&library->running);
    tn_check(status);
}

void tn_run_plan(tn_cuda_queue *queue, tn_library_plan *plan, const tn_operands *operands) {
    if (!tn_admit_work(queue, plan, operands, sizeof *operands)) return;
    run job = {queue, plan, operands};
    call_library_alone(&job);
    // A recording counts its own kernels.
    if (queue->recording_arena) return;
    if (!plan->kernels) plan->kernels = tn_count_kernels(queue, call_library_alone, &job);
    queue->base.launches += plan->kernels;
}
