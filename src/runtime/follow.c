// Sizes that creep, as a decoder's cache does, never come twice, but change only a few steps. So
// one set of recordings follows them, and is patched for each run. It is in pieces, so that the
// device runs one while the host patches the next.
#include <stdlib.h>
#include <string.h>

#include "runtime/execute.h"

enum {
    FIRST_PIECE = 16, // steps; each later one is half as long again
    MOST_PIECES = 8,
    LEAST_PATIENCE = 2,
    MOST_PATIENCE = 1 << 12,
};

// Some steps can never be patched, such as a library's call whose sizes change. So each recording
// of a piece makes the next wait longer.
typedef struct piece {
    int first, end;
    tn_recording *recording;
    int streak;   // of runs at sizes like the last, since it was recorded
    int patience; // the streak that it takes to record it again
} piece;

struct tn_follower {
    tn_follower *next;
    const tn_stretch *stretch;
    int count;
    piece pieces[MOST_PIECES];
    int64_t symbols[]; // of the last run
};

static size_t symbol_bytes(const tn_execution *e) {
    return (size_t)e->instance->variant->input_symbol_count * sizeof(int64_t);
}

static void cut_into_pieces(tn_follower *follower) {
    int first = follower->stretch->first, last = follower->stretch->end;
    for (int length = FIRST_PIECE, end; first < last; first = end, length += length / 2) {
        end = first + length;
        if (end + FIRST_PIECE > last || follower->count == MOST_PIECES - 1) end = last;
        follower->pieces[follower->count++] = (piece){first, end, .patience = LEAST_PATIENCE};
    }
}

static tn_follower *find_follower(const tn_execution *e, const tn_stretch *stretch) {
    tn_context *context = e->context;
    for (tn_follower *follower = context->followers; follower; follower = follower->next)
        if (follower->stretch == stretch) return follower;
    tn_follower *follower = calloc(1, sizeof *follower + symbol_bytes(e));
    if (!follower) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    follower->next = context->followers;
    follower->stretch = stretch;
    cut_into_pieces(follower);
    memcpy(follower->symbols, e->frame->symbols, symbol_bytes(e));
    return context->followers = follower;
}

void tn_drop_followers(tn_context *context) {
    tn_device *device = context->engine->device;
    while (context->followers) {
        tn_follower *follower = context->followers;
        context->followers = follower->next;
        for (int i = 0; i < follower->count; i++)
            device->backend->discard(device, follower->pieces[i].recording);
        free(follower);
    }
}

static bool differs(tn_dim size, const tn_frame *before, const tn_frame *now) {
    return size && tn_size_in(before, size) != tn_size_in(now, size);
}

// A patch of most steps would take as long as launching them.
static bool changes_few_steps(const tn_execution *e, tn_follower *follower) {
    const tn_stretch *stretch = follower->stretch;
    tn_size_memo memo = {0};
    tn_frame before = {.symbols = follower->symbols, .memo = &memo};
    int allowed = (stretch->end - stretch->first) / 2;
    for (int s = stretch->first; s < stretch->end && allowed >= 0; s++) {
        const tn_step *step = e->program->main.steps.items[s];
        bool changes = differs(step->depth, &before, e->frame);
        for (int k = 0; k < step->domain.rank && !changes; k++)
            changes = differs(step->domain.at[k], &before, e->frame);
        allowed -= changes;
    }
    return allowed >= 0;
}

// Whether its recording is good for this run.
static bool update(tn_execution *e, piece *own) {
    own->streak += own->streak < MOST_PATIENCE;
    if (tn_patch_steps(e, own->first, own->end, own->recording)) {
        own->patience -= own->patience > LEAST_PATIENCE;
        return true;
    }
    if (own->streak < own->patience) return false;
    own->streak = 0;
    own->patience = own->patience < MOST_PATIENCE / 2 ? 2 * own->patience : MOST_PATIENCE;
    tn_record_steps(e, own->first, own->end, &own->recording);
    return own->recording;
}

bool tn_follow(tn_execution *e, const tn_stretch *stretch, bool is_rare) {
    if (!symbol_bytes(e)) return false;
    tn_follower *follower = find_follower(e, stretch);
    if (!memcmp(follower->symbols, e->frame->symbols, symbol_bytes(e))) return false;
    bool creeps = is_rare && changes_few_steps(e, follower);
    memcpy(follower->symbols, e->frame->symbols, symbol_bytes(e));
    tn_queue *queue = e->context->queue;
    for (piece *own = follower->pieces; own < follower->pieces + follower->count; own++) {
        if (!creeps)
            own->streak = 0;
        else if (!update(e, own) || !queue->device->backend->replay(queue, own->recording))
            tn_execute_steps(e, &e->program->main, own->first, own->end);
    }
    return creeps;
}
