// Runs a main plan. Each of its stretches is launched step by step the first time, since a size
// that comes once is not worth recording, and is replayed after that. For sizes that creep, see
// follow.c.
#include "runtime/execute.h"

enum {
    MOST_RECORDED = 1 << 14, // launches; a longer loop can then be cancelled
    FOLLOWED_RUNS = 4,       // at one size, which then has recordings of its own
};

// ---- Recording ----

typedef struct range {
    tn_execution *e;
    int first, end;
} range;

static void queue_steps(void *argument) {
    const range *r = argument;
    tn_execution *e = r->e;
    tn_queue *queue = e->context->queue;
    tn_step *const *steps = e->program->main.steps.items;
    e->recording = true;
    for (int s = r->first; s < r->end; s++) {
        if (steps[s]->fork_end) queue->device->backend->branch(queue, steps[s], s);
        tn_execute_steps(e, &e->program->main, s, s + 1);
        if (steps[s]->fork_end && (steps[s]->fork_end == s + 1 || r->end == s + 1))
            queue->device->backend->join(queue);
    }
    e->recording = false;
}

bool tn_patch_steps(tn_execution *e, int first, int end, tn_recording *recording) {
    tn_queue *queue = e->context->queue;
    return recording &&
           queue->device->backend->patch(queue, recording, queue_steps, &(range){e, first, end});
}

void tn_record_steps(tn_execution *e, int first, int end, tn_recording **recording) {
    tn_queue *queue = e->context->queue;
    tn_recording *old = *recording;
    *recording = NULL;
    *recording = queue->device->backend->record(queue, old, queue_steps, &(range){e, first, end});
    if (*recording)
        tn_log(queue->device->hooks, TN_DEBUG, "recorded steps %d to %d", first, end - 1);
}

// ---- Replaying ----

typedef struct passage {
    tn_execution *e;
    const tn_stretch *stretch;
    tn_replays *replays;
} passage;

static tn_hash hash_addresses(const passage *p) {
    tn_hash hash = tn_hash_integer((tn_hash){0}, (int64_t)(intptr_t)p->e->instance->scratch);
    for (int i = 0; i < p->stretch->ties.count; i++) {
        const void *address = p->e->frame->buffers[p->stretch->ties.items[i]->buffer];
        hash = tn_hash_integer(hash, (int64_t)(intptr_t)address);
    }
    return hash;
}

// The recording for these addresses, which is made if need be, by patching the one that was idle
// longest. NULL if the stream is being captured.
static tn_recording *find_recording(passage *p) {
    tn_hash addresses = hash_addresses(p);
    tn_take *takes = p->replays->takes, *chosen = takes;
    for (tn_take *take = takes; take < takes + TN_TAKES; take++) {
        if (take->recording && tn_hash_equal(take->addresses, addresses)) {
            take->last_run = p->replays->runs;
            return take->recording;
        }
        if (take->last_run < chosen->last_run) chosen = take;
    }
    *chosen = (tn_take){chosen->recording, .last_run = p->replays->runs};
    int first = p->stretch->first, end = p->stretch->end;
    if (!p->stretch->is_patchable || !tn_patch_steps(p->e, first, end, chosen->recording))
        tn_record_steps(p->e, first, end, &chosen->recording);
    chosen->addresses = addresses;
    return chosen->recording;
}

static bool replay(passage *p) {
    tn_execution *e = p->e;
    tn_queue *queue = e->context->queue;
    const tn_stretch *stretch = p->stretch;
    bool repeats = p->replays->ready && p->replays->launches <= MOST_RECORDED;
    bool may_follow = stretch->is_patchable && stretch->end - stretch->first <= MOST_RECORDED;
    if (!repeats && !may_follow) return false;
    for (int i = 0; i < stretch->ties.count; i++)
        if (e->program->buffers.items[stretch->ties.items[i]->buffer].home == TN_HOME_OUTPUT)
            tn_provide_memory(e, stretch->ties.items[i]);
    if (may_follow && tn_follow(e, stretch, p->replays->runs < FOLLOWED_RUNS)) return true;
    tn_recording *recording = repeats ? find_recording(p) : NULL;
    if (!recording || !queue->device->backend->replay(queue, recording)) return false;
    for (int i = 0; i < stretch->frees.count; i++)
        tn_assign(e, stretch->frees.items[i], (tn_share){0});
    return true;
}

static void run_stretch(passage *p) {
    tn_execution *e = p->e;
    int64_t before = e->context->queue->launches;
    if (e->context->cancelled) tn_raise(TN_CANCELLED, "the run was cancelled");
    if (!replay(p)) tn_execute_steps(e, &e->program->main, p->stretch->first, p->stretch->end);
    p->replays->ready = true;
    p->replays->runs++;
    p->replays->launches = e->context->queue->launches - before;
}

void tn_run_main(tn_execution *e) {
    const tn_stretches *stretches = &e->instance->variant->stretches;
    int next = 0;
    for (int i = 0; i < stretches->count && !e->context->observer; i++) {
        tn_execute_steps(e, &e->program->main, next, stretches->items[i].first);
        if (e->diverged) return;
        run_stretch(&(passage){e, &stretches->items[i], &e->instance->replays[i]});
        next = stretches->items[i].end;
    }
    tn_execute_steps(e, &e->program->main, next, e->program->main.steps.count);
}

void tn_distrust_replays(tn_instance *instance) {
    for (int i = 0; i < instance->variant->stretches.count; i++) instance->replays[i].ready = false;
}
