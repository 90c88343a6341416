// Runs a main plan. Each of its stretches is launched step by step the first time, since a size
// that comes once is not worth recording, and is replayed after that. But where new sizes change
// few of its steps, one recording follows them.
#include <stdlib.h>
#include <string.h>

#include "runtime/execute.h"

enum {
    MOST_RECORDED = 1 << 14, // launches; a longer loop can then be cancelled
    LEAST_PATIENCE = 2,
    MOST_PATIENCE = 1 << 12,
    FOLLOWED_RUNS = 4, // at one size, which then has a recording of its own
};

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

static bool patch(passage *p, tn_recording *recording) {
    tn_queue *queue = p->e->context->queue;
    return recording && p->stretch->is_patchable &&
           queue->device->backend->patch(queue, recording, record_steps, p);
}

// Replaces a recording, or NULL. By NULL, if the stream is being captured or the steps raise.
static void record(passage *p, tn_recording **recording) {
    tn_queue *queue = p->e->context->queue;
    tn_recording *old = *recording;
    *recording = NULL;
    *recording = queue->device->backend->record(queue, old, record_steps, p);
    if (*recording)
        tn_log(queue->device->hooks, TN_DEBUG, "recorded steps %d to %d", p->stretch->first,
               p->stretch->end - 1);
}

// ---- Sizes that come again ----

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
    if (!patch(p, chosen->recording)) record(p, &chosen->recording);
    chosen->addresses = addresses;
    return chosen->recording;
}

// ---- Sizes that creep ----

static size_t symbol_bytes(const passage *p) {
    return (size_t)p->e->instance->variant->input_symbol_count * sizeof(int64_t);
}

static tn_follower *find_follower(const passage *p) {
    tn_context *context = p->e->context;
    for (tn_follower *follower = context->followers; follower; follower = follower->next)
        if (follower->stretch == p->stretch) return follower;
    tn_follower *follower = malloc(sizeof *follower + symbol_bytes(p));
    if (!follower) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    *follower = (tn_follower){context->followers, p->stretch, .patience = LEAST_PATIENCE};
    memcpy(follower->symbols, p->e->frame->symbols, symbol_bytes(p));
    return context->followers = follower;
}

void tn_drop_followers(tn_context *context) {
    tn_device *device = context->engine->device;
    while (context->followers) {
        tn_follower *follower = context->followers;
        context->followers = follower->next;
        device->backend->discard(device, follower->recording);
        free(follower);
    }
}

static bool differs(tn_dim size, const int64_t *before, const int64_t *now) {
    return size && tn_evaluate_size(size, before) != tn_evaluate_size(size, now);
}

// The device waits for a patch, and not for launches. So that pays only if most steps stay the
// same.
static bool changes_few_steps(const passage *p, const int64_t *before) {
    const int64_t *now = p->e->frame->symbols;
    int allowed = (p->stretch->end - p->stretch->first) / 2;
    for (int s = p->stretch->first; s < p->stretch->end && allowed >= 0; s++) {
        const tn_step *step = p->e->program->main.steps.items[s];
        bool changes = differs(step->depth, before, now);
        for (int k = 0; k < step->domain.rank && !changes; k++)
            changes = differs(step->domain.at[k], before, now);
        allowed -= changes;
    }
    return allowed >= 0;
}

// The follower's recording, made good for this run; or NULL. Some steps can never be patched, such
// as a library's call whose sizes change, so each recording makes the next wait longer.
static tn_recording *follow(passage *p) {
    if (!p->stretch->is_patchable || !symbol_bytes(p) ||
        p->stretch->end - p->stretch->first > MOST_RECORDED)
        return NULL;
    tn_follower *follower = find_follower(p);
    if (!memcmp(follower->symbols, p->e->frame->symbols, symbol_bytes(p))) return NULL;
    bool creeps = p->replays->runs < FOLLOWED_RUNS && changes_few_steps(p, follower->symbols);
    memcpy(follower->symbols, p->e->frame->symbols, symbol_bytes(p));
    follower->streak = creeps ? follower->streak + (follower->streak < MOST_PATIENCE) : 0;
    if (!creeps) return NULL;
    if (patch(p, follower->recording)) {
        follower->patience -= follower->patience > LEAST_PATIENCE;
        return follower->recording;
    }
    if (follower->streak < follower->patience) return NULL;
    follower->streak = 0;
    follower->patience =
        follower->patience < MOST_PATIENCE / 2 ? 2 * follower->patience : MOST_PATIENCE;
    record(p, &follower->recording);
    return follower->recording;
}

// ---- Running ----

static bool replay(passage *p) {
    tn_execution *e = p->e;
    tn_queue *queue = e->context->queue;
    const tn_stretch *stretch = p->stretch;
    bool repeats = p->replays->ready && p->replays->launches <= MOST_RECORDED;
    if (!repeats && !stretch->is_patchable) return false;
    for (int i = 0; i < stretch->ties.count; i++)
        if (e->program->buffers.items[stretch->ties.items[i]->buffer].home == TN_HOME_OUTPUT)
            tn_provide_memory(e, stretch->ties.items[i]);
    tn_recording *recording = follow(p);
    if (!recording && repeats) recording = find_recording(p);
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
