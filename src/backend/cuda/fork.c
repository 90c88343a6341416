// Records a fork. One stream captures all its lanes, and is told which nodes its next one follows.
// A kernel is a programmatic dependent of all those, if it would be of the one before.
#include "backend/cuda/device.h"

typedef TN_VECTOR(void *) nodes;

struct tn_fork {
    tn_arena *arena;
    bool open;
    int first;             // its first step's place
    nodes start;           // what it follows
    TN_VECTOR(nodes) ends; // of each of its steps so far
    bool *followed;        // whether a later step of it waits for each
};

tn_fork *tn_new_fork(tn_arena *arena) {
    return TN_COPY(arena, tn_fork, &(tn_fork){.arena = arena}, 1);
}

static nodes latest_nodes(const tn_cuda_queue *queue) {
    void *const *items = NULL;
    size_t count = 0;
    int status;
    TN_DRIVER(queue->device, cuStreamGetCaptureInfo_v2, queue->own_stream, &status, NULL, NULL,
              &items, &count);
    return (nodes){TN_COPY(queue->fork->arena, void *, items, count), (int)count, (int)count};
}

// A step with nothing to do ends where it starts, so two may end alike.
static void add_nodes(tn_arena *arena, nodes *all, nodes more) {
    for (int i = 0; i < more.count; i++) {
        int known = 0;
        while (known < all->count && all->items[known] != more.items[i]) known++;
        if (known == all->count) TN_PUSH(arena, *all, more.items[i]);
    }
}

static void follow(const tn_cuda_queue *queue, nodes awaited) {
    TN_DRIVER(queue->device, cuStreamUpdateCaptureDependencies, queue->own_stream, awaited.items,
              (size_t)awaited.count, TN_CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

void tn_cuda_branch(tn_queue *base, const tn_step *step, int place) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    tn_fork *fork = queue->fork;
    queue->lane = step->lane;
    if (!fork) return; // a patch leaves the edges as they are
    if (fork->open)
        TN_PUSH(fork->arena, fork->ends, latest_nodes(queue));
    else
        *fork = (tn_fork){fork->arena, true, place, latest_nodes(queue),
                          .followed = TN_NEW(fork->arena, bool, step->fork_end - place)};
    nodes awaited = {0};
    for (int i = 0; i < step->follows.count; i++) {
        int earlier = step->follows.items[i] - fork->first;
        if (earlier < 0) continue; // it is in a recording before this one
        add_nodes(fork->arena, &awaited, fork->ends.items[earlier]);
        fork->followed[earlier] = true;
    }
    follow(queue, awaited.count ? awaited : fork->start);
}

void tn_cuda_join(tn_queue *base) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    tn_fork *fork = queue->fork;
    queue->lane = 0;
    if (!fork) return;
    nodes awaited = latest_nodes(queue);
    for (int i = 0; i < fork->ends.count; i++)
        if (!fork->followed[i]) add_nodes(fork->arena, &awaited, fork->ends.items[i]);
    follow(queue, awaited);
    fork->open = false;
}
