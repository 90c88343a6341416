// Builds routines. Each distinct module and each library plan is one job for the pool.
#include "backend/cuda/routine.h"

#include <stdatomic.h>
#include <stdio.h>

enum { REASON_BYTES = 2400 };

static tn_ir *ir_of(const tn_step *step) {
    return step->outputs.items[0]->ir;
}

static long long size_at(tn_dim x, const int64_t *symbols) {
    return symbols ? tn_evaluate_size(x, symbols) : tn_hint(x);
}

const char *tn_step_title(const tn_step *step, const int64_t *symbols) {
    tn_text text = {.arena = ir_of(step)->arena};
    tn_print(&text, "%s %s ", tn_type_name(step->outputs.items[0]->storage),
             tn_primitive_name(step->primitive));
    for (int i = 0; i < step->domain.rank; i++)
        tn_print(&text, "%s%lld", i ? "x" : "", size_at(step->domain.at[i], symbols));
    if (step->depth) tn_print(&text, " over %lld", size_at(step->depth, symbols));
    return tn_text_string(&text);
}

// Takes the temporaries out of a kernel's signature, so that launching fills their slots.
static tn_dim *claim_temporaries(tn_arena *arena, const tn_temporaries *temporaries,
                                 tn_signature *signature) {
    tn_dim *offsets = TN_NEW(arena, tn_dim, signature->count);
    for (int i = 0; i < signature->count; i++) {
        offsets[i] = tn_temporary_offset(temporaries, signature->items[i].value);
        if (offsets[i]) signature->items[i].value = NULL;
    }
    return offsets;
}

tn_routine *tn_new_routine(tn_cuda_device *device, const tn_step *step, tn_candidate candidate,
                           const int64_t *hints) {
    tn_arena *arena = ir_of(step)->arena;
    tn_routine *routine = TN_NEW(arena, tn_routine, 1);
    routine->step = step;
    routine->candidate = candidate;
    routine->kernels = TN_NEW(arena, tn_linked_kernel, candidate.kernels.count);
    for (int i = 0; i < candidate.kernels.count; i++) {
        const tn_kernel *kernel = &candidate.kernels.items[i];
        tn_linked_kernel *linked = &routine->kernels[i];
        *linked = (tn_linked_kernel){kernel, tn_module_of(device, kernel),
                                     .signature = kernel->printer->signature,
                                     .temporaries = &routine->candidate.temporaries};
        if (!candidate.temporaries.count) continue;
        tn_signature *signature = &linked->signature;
        signature->items = TN_COPY(arena, tn_parameter, signature->items, signature->count);
        linked->offsets = claim_temporaries(arena, linked->temporaries, signature);
    }
    if (candidate.library) routine->call.problem = tn_call_problem(candidate.library, hints);
    return routine;
}

tn_dim tn_routine_workspace(const tn_routine *routine) {
    tn_dim bytes = routine->candidate.workspace;
    if (routine->candidate.library) bytes = tn_plus(bytes, routine->call.workspace);
    return bytes && !tn_is(bytes, 0) ? bytes : NULL;
}

size_t tn_most_workspace(tn_routines routines, const int64_t *symbols) {
    int64_t most = 0;
    for (int i = 0; i < routines.count; i++) {
        tn_dim workspace = tn_routine_workspace(routines.items[i]);
        int64_t bytes = workspace ? tn_evaluate_size(workspace, symbols) : 0;
        if (bytes > most) most = bytes;
    }
    return (size_t)most;
}

void tn_drop_routine(const tn_cuda_device *device, tn_routine *routine, tn_status status) {
    // A shortage passes, and a slower choice would outlast it, in the disk cache too.
    if (status == TN_OUT_OF_MEMORY) tn_reraise(status);
    routine->readiness = TN_DROPPED;
    routine->failure = status;
    routine->reason = tn_format(ir_of(routine->step)->arena, "%s", tn_last_error());
    // A library that declines, or a compiler that is not there, is no fault in the candidate.
    bool expected = status == TN_UNSUPPORTED || status == TN_UNAVAILABLE;
    tn_log(device->base.hooks, expected ? TN_DEBUG : TN_WARNING, "%s: dropped %s: %s",
           tn_step_title(routine->step, NULL), routine->candidate.label, routine->reason);
}

typedef struct job {
    tn_cuda_device *device;
    const tn_linked_kernel *kernel; // to build its module; or
    tn_routine *routine;            // to plan its call
    tn_status status;
    char reason[REASON_BYTES];
} job;

typedef struct batch {
    tn_cuda_device *device;
    tn_routines routines;
    const int64_t *hints;
    TN_VECTOR(job *) jobs;
    tn_table job_of; // by module or routine
    _Atomic int64_t done;
    atomic_bool cancelled;
} batch;

static void do_job(void *argument) {
    const job *work = argument;
    if (work->kernel) {
        tn_build_module(work->device, work->kernel->module, work->kernel->kernel);
        return;
    }
    tn_call_plan *call = &work->routine->call;
    call->plan = tn_acquire_plan(work->routine->candidate.library->library, &call->problem);
    if (!call->plan) tn_reraise(TN_UNSUPPORTED);
}

static void report(void *argument) {
    const batch *all = argument;
    tn_progress(all->device->base.hooks, "compiling kernels", all->done, all->jobs.count);
}

static void run_job(void *argument, int64_t index, int worker) {
    batch *all = argument;
    job *work = all->jobs.items[index];
    if (all->cancelled) return;
    work->status = tn_in_context(all->device, do_job, work);
    if (work->status != TN_OK) snprintf(work->reason, REASON_BYTES, "%s", tn_last_error());
    // Hooks are called on the caller's own thread.
    if (++all->done < all->jobs.count && worker == 0 && tn_protect(report, all) != TN_OK)
        all->cancelled = true;
}

static void add_job(batch *all, const void *subject, const tn_linked_kernel *kernel,
                    tn_routine *routine) {
    if (tn_pointer_get(&all->job_of, subject)) return;
    job *work = TN_NEW(all->job_of.arena, job, 1);
    *work = (job){all->device, kernel, .routine = routine};
    TN_PUSH(all->job_of.arena, all->jobs, work);
    tn_pointer_set(&all->job_of, subject, work);
}

static void check_job(const batch *all, const void *subject) {
    const job *work = tn_pointer_get(&all->job_of, subject);
    if (work && work->status != TN_OK) tn_raise(work->status, "%s", work->reason);
}

typedef struct finishing {
    const batch *all;
    tn_routine *routine;
} finishing;

static void finish_routine(void *argument) {
    const batch *all = ((finishing *)argument)->all;
    tn_routine *routine = ((finishing *)argument)->routine;
    check_job(all, routine);
    for (int i = 0; i < routine->candidate.kernels.count; i++) {
        check_job(all, routine->kernels[i].module);
        tn_allow_launch(all->device, routine->kernels[i].module, routine->kernels[i].kernel);
    }
    tn_call_plan *call = &routine->call;
    if (call->plan) call->workspace = tn_plan_workspace(call->plan);
    if (call->problem.varies) {
        int64_t usual = tn_kind_of(routine->candidate.library->library)->usual_workspace;
        if (call->workspace < usual) call->workspace = usual;
    }
    routine->readiness = TN_READY;
}

static void build_batch(tn_arena *arena, void *argument) {
    batch *all = argument;
    all->job_of.arena = arena;
    for (int i = 0; i < all->routines.count; i++) {
        tn_routine *routine = all->routines.items[i];
        if (routine->readiness != TN_UNTRIED) continue;
        if (routine->candidate.library && tn_step_volume(routine->step, all->hints) > 0)
            add_job(all, routine, NULL, routine);
        for (int k = 0; k < routine->candidate.kernels.count; k++)
            if (!routine->kernels[k].module->ready)
                add_job(all, routine->kernels[k].module, &routine->kernels[k], NULL);
    }
    if (all->jobs.count) {
        report(all);
        tn_parallel(all->device->base.pool, all->jobs.count, run_job, all);
        if (all->cancelled) tn_reraise(TN_CANCELLED);
        report(all);
    }
    for (int i = 0; i < all->routines.count; i++) {
        tn_routine *routine = all->routines.items[i];
        if (routine->readiness != TN_UNTRIED) continue;
        tn_status status = tn_protect(finish_routine, &(finishing){all, routine});
        if (status != TN_OK) tn_drop_routine(all->device, routine, status);
    }
}

void tn_build_routines(tn_cuda_device *device, tn_routines routines, const int64_t *hints) {
    tn_check(tn_with_arena(build_batch, &(batch){device, routines, .hints = hints}));
}
