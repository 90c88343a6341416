// Runs a main plan. Each of its stretches is launched step by step the first time, since a size
// that comes once is not worth recording, and is replayed after that.
#include "runtime/execute.h"

enum { MOST_RECORDED = 1 << 14 }; // launches; a longer loop can then be cancelled

typedef struct passage {
    tn_execution *e;
    const tn_stretch *stretch;
    tn_replays *replays;
} passage;

static void record_steps(void *argument) {
    const passage *p = argument;
    tn_execution *e = p->e;
    tn_queue *queue = e->context->queue;
    tn_step *const *steps = e->program->main.steps.items;
    e->recording = true;
    for (int s = p->stretch->first; s < p->stretch->end; s++) {
        if (steps[s]->fork_end) queue->device->backend->branch(queue, steps[s], s);
        tn_execute_steps(e, &e->program->main, s, s + 1);
        if (steps[s]->fork_end == s + 1) queue->device->backend->join(queue);
    }
    e->recording = false;
}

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
    tn_queue *queue = p->e->context->queue;
    tn_hash addresses = hash_addresses(p);
    tn_take *takes = p->replays->takes, *chosen = takes;
    for (tn_take *take = takes; take < takes + TN_TAKES; take++) {
        if (take->recording && tn_hash_equal(take->addresses, addresses)) {
            take->last_run = p->replays->runs;
            return take->recording;
        }
        if (take->last_run < chosen->last_run) chosen = take;
    }
    tn_recording *old = chosen->recording;
    *chosen = (tn_take){.addresses = addresses, .last_run = p->replays->runs};
    chosen->recording = queue->device->backend->record(queue, old, record_steps, p);
    if (chosen->recording)
        tn_log(queue->device->hooks, TN_DEBUG, "recorded steps %d to %d", p->stretch->first,
               p->stretch->end - 1);
    return chosen->recording;
}

static bool replay(passage *p) {
    tn_execution *e = p->e;
    tn_queue *queue = e->context->queue;
    const tn_stretch *stretch = p->stretch;
    if (!p->replays->ready || p->replays->launches > MOST_RECORDED) return false;
    for (int i = 0; i < stretch->ties.count; i++)
        if (e->program->buffers.items[stretch->ties.items[i]->buffer].home == TN_HOME_OUTPUT)
            tn_provide_memory(e, stretch->ties.items[i]);
    tn_recording *recording = find_recording(p);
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
