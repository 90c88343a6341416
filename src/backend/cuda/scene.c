// Values lie as in a real run: each weight has memory of its own, and an activation takes over that
// of an earlier one, so that L2 holds what it would then.
#include "backend/cuda/scene.h"

#include <math.h>

#include "backend/cuda/sample.h"

enum { MOST_CACHES = 6, ALIGNMENT = 256, REPLAYS = 4 };

// The most that a scene's mean step may do: some ten microseconds of work.
#define MOST_OPERATIONS 4e9
#define MOST_BYTES 4e7
// A trip of a map's loop takes as long as this many operations of the tensor cores.
#define TRIP_OPERATIONS 64

// A stored value's part of the memory.
typedef struct place {
    const tn_value *value; // the largest of those that share a buffer
    const tn_step *reader; // the first, if nothing in the scene makes the value
    size_t offset, bytes;
    int first_use, last_use;
    bool taken_over;
} place;

typedef struct layout {
    tn_arena *arena;
    const int64_t *symbols;
    TN_VECTOR(place *) places;
    tn_table by_buffer;
    size_t bytes;
} layout;

struct tn_scene {
    tn_cuda_queue *queue;
    tn_steps steps;
    char *memory;
    tn_frame frame;
    tn_recording *recording;
    // What is being timed.
    tn_routine *const *routines;
    tn_pace pace;
    double times[REPLAYS];
};

static size_t padded(size_t bytes) {
    return (bytes / ALIGNMENT + 1) * ALIGNMENT;
}

static size_t bytes_of(const tn_value *value, const int64_t *symbols) {
    return (size_t)tn_evaluate_size(tn_stored_bytes(value), symbols);
}

bool tn_can_stage(const tn_step *step) {
    for (int i = 0; i < step->members.count; i++)
        if (!tn_can_stage(step->members.items[i])) return false;
    if (step->members.count) return true;
    const tn_value *output = step->outputs.items[0];
    // Measured on a made-up mask, attention's spans would be unlike any real ones.
    bool is_plain_map = step->primitive == TN_MAP_NODE && !step->tables &&
                        !(step->body->holds & TN_HAS_CHECK) && output->storage != TN_INT64;
    return (is_plain_map || step->depth) && !output->fixed && step->node &&
           step->node->block == output->ir->main && !tn_has_late_sizes(step);
}

// ---- Memory ----

// `maker` is whether the step, the scene's `number`th, writes the value.
static void note_use(layout *l, const tn_step *step, int number, const tn_value *value,
                     bool maker) {
    place *p = tn_table_get(&l->by_buffer, &value->buffer, sizeof(value->buffer));
    if (!p) {
        p = TN_NEW(l->arena, place, 1);
        *p = (place){value, .reader = maker ? NULL : step, .first_use = number};
        tn_table_set(&l->by_buffer, &value->buffer, sizeof(value->buffer), p);
        TN_PUSH(l->arena, l->places, p);
    }
    size_t bytes = bytes_of(value, l->symbols);
    if (bytes > p->bytes) {
        l->bytes += p->reader ? bytes - p->bytes : 0;
        p->value = value;
        p->bytes = bytes;
    }
    p->last_use = number;
}

// Adds the bytes of what the step reads from outside the scene to `l->bytes`.
static void note_step(layout *l, const tn_step *step, int number) {
    for (int i = 0; i < step->reads.count; i++)
        note_use(l, step, number, step->reads.items[i], false);
    for (int i = 0; i < step->outputs.count; i++)
        note_use(l, step, number, step->outputs.items[i], true);
}

int tn_scene_length(tn_arena *arena, const tn_cuda_device *device, tn_steps steps,
                    const int64_t *symbols) {
    layout l = {arena, symbols, .by_buffer = {.arena = arena}};
    double operations = 0, bytes = 0;
    int length = 0;
    for (; length < steps.count; length++) {
        const tn_step *step = steps.items[length];
        note_step(&l, step, length);
        if (l.bytes > (size_t)MOST_CACHES * (size_t)device->cache_bytes) break;
        if (tn_step_volume(step, symbols) <= 0) return 0;
        operations += step->depth ? tn_step_operations(step, symbols)
                                  : TRIP_OPERATIONS * tn_step_trips(step, symbols);
        for (int i = 0; i < step->outputs.count; i++)
            bytes += (double)bytes_of(step->outputs.items[i], symbols);
        for (int i = 0; i < step->reads.count; i++)
            bytes += (double)bytes_of(step->reads.items[i], symbols);
    }
    return operations > MOST_OPERATIONS * length || bytes > MOST_BYTES * length ? 0 : length;
}

// The latest activation of the same size that is no longer needed; or NULL.
static place *find_vacancy(const layout *l, int index) {
    const place *p = l->places.items[index];
    while (!p->reader && index--) {
        place *old = l->places.items[index];
        if (!old->reader && !old->taken_over && old->bytes == p->bytes &&
            old->last_use < p->first_use)
            return old;
    }
    return NULL;
}

// Returns where the places end.
static size_t assign_offsets(const layout *l, size_t end) {
    for (int i = 0; i < l->places.count; i++) {
        place *p = l->places.items[i], *old = find_vacancy(l, i);
        p->offset = old ? old->offset : end;
        if (old)
            old->taken_over = true;
        else
            end += padded(p->bytes);
    }
    return end;
}

static void close_scene(void *argument) {
    const tn_scene *scene = argument;
    tn_queue *queue = &scene->queue->base;
    scene->queue->device->driver.cuStreamSynchronize(queue->stream);
    tn_cuda_discard(queue->device, scene->recording);
    tn_cuda_release(queue->device, scene->memory);
}

tn_scene *tn_stage_scene(tn_arena *arena, tn_cuda_queue *queue, tn_steps steps,
                         tn_routines routines, const int64_t *symbols) {
    layout l = {arena, symbols, .by_buffer = {.arena = arena}};
    for (int i = 0; i < steps.count; i++) note_step(&l, steps.items[i], i);
    int buffer_count = 0;
    for (int i = 0; i < l.places.count; i++)
        if (l.places.items[i]->value->buffer >= buffer_count)
            buffer_count = l.places.items[i]->value->buffer + 1;

    tn_scene *scene = TN_NEW(arena, tn_scene, 1);
    *scene = (tn_scene){.queue = queue, .steps = steps};
    tn_defer(arena, close_scene, scene);
    size_t bytes = assign_offsets(&l, padded(tn_most_workspace(routines, symbols)));
    scene->memory = tn_cuda_allocate(queue->base.device, bytes);
    if (!scene->memory) return NULL;
    int symbol_count = steps.items[0]->outputs.items[0]->ir->symbols.count;
    scene->frame =
        (tn_frame){TN_NEW(arena, void *, buffer_count),
                   TN_COPY(arena, int64_t, symbols, symbol_count), .workspace = scene->memory};
    for (int i = 0; i < l.places.count; i++) {
        const place *p = l.places.items[i];
        char *address = scene->frame.buffers[p->value->buffer] = scene->memory + p->offset;
        if (p->reader)
            tn_invent_contents(arena, &queue->base, p->reader, p->value, symbols, address,
                               p->bytes);
    }
    tn_cuda_wait(&queue->base);
    return scene;
}

// ---- Timing ----

static void launch_steps(void *argument) {
    const tn_scene *scene = argument;
    for (int i = 0; i < scene->steps.count; i++) {
        tn_cue cue = tn_cue_for(scene->pace, tn_weights_after(scene->steps, i), &scene->frame);
        tn_launch_routine(scene->queue, scene->routines[i], &scene->frame, cue);
    }
}

static void replay(void *argument) {
    const tn_scene *scene = argument;
    tn_cuda_replay(&scene->queue->base, scene->recording);
}

// Patching the last graph could keep some of its launch attributes, so each is made afresh.
static void time_replays(void *argument) {
    tn_scene *scene = argument;
    tn_queue *queue = &scene->queue->base;
    tn_cuda_discard(queue->device, scene->recording);
    scene->recording = NULL;
    scene->recording = tn_cuda_record(queue, NULL, launch_steps, scene);
    tn_cuda_time(queue, replay, scene, REPLAYS, scene->times);
}

double tn_time_scene(tn_scene *scene, tn_routine *const *routines, tn_pace pace) {
    scene->routines = routines;
    scene->pace = pace;
    tn_status status = tn_protect(time_replays, scene);
    if (status == TN_UNSUPPORTED) return INFINITY;
    if (status != TN_OK) {
        tn_error_note("while timing %d steps together; TENON_CUDA_TUNE=0 can leave that out",
                      scene->steps.count);
        tn_reraise(status);
    }
    // The first replay also uploads the graph. This is the median of the other three.
    const double *times = scene->times;
    return fmax(fmin(times[1], times[2]), fmin(fmax(times[1], times[2]), times[3]));
}
