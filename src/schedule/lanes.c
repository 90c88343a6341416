// A short step leaves most of a GPU idle, so branches of short steps run side by side. The main
// plan is cut at each step that all earlier ones lead to and all later ones come from. Between two
// cuts, each step takes the lane where it would start soonest, and the lanes are kept if they save
// enough. The plan's order stays one in which the steps can run one at a time.
#include <math.h>

#include "schedule/steps.h"

enum {
    LONGEST_FORK = 1024,
    // A lane cannot reuse memory until it knows that the others are done with it. So it waits for
    // all but this many of their steps that take its results.
    MOST_AHEAD = 4,
};

// Times are in units of what the shortest step takes.
#define HOP 1.0  // from a step's end to the start of one in another lane
#define JOIN 0.5 // lost by a step that waits for another lane, even one that is done
// A step that takes longer fills the GPU. Two such hide each other's ends, and more only take
// memory.
#define SHORT 2.0
#define WORTHWHILE 0.05 // the least share of their time that lanes must save

// What each of the target's parallel elements gets through in that unit.
#define BYTES 55.0
#define TRIPS 32.0
#define PRODUCT_TRIPS 5500.0 // with operands of up to 16 bits
#define WIDE_PRODUCT_TRIPS 400.0

typedef TN_VECTOR(int) places;

// Who has used a buffer, or all the buffers of a slot.
typedef struct usage {
    int writer;     // 1 + a place, or 0
    places readers; // since then
} usage;

typedef struct task {
    places needs; // the earlier steps that it must follow
    double time, finish;
} task;

typedef struct planner {
    tn_arena *arena;
    tn_program *program;
    const tn_target *target;
    task *tasks;   // by place
    usage *usages; // by slot, then by buffer
    places input_readers;
} planner;

static tn_step *step_at(const planner *p, int place) {
    return p->program->main.steps.items[place];
}

// ---- Dependence ----

static const tn_buffer *buffer_of(const planner *p, const tn_value *value) {
    return &p->program->buffers.items[value->buffer];
}

static usage *usage_of(const planner *p, const tn_value *value) {
    const tn_buffer *buffer = buffer_of(p, value);
    return &p->usages[buffer->home == TN_HOME_SLOT ? buffer->slot
                                                   : p->program->slots.count + value->buffer];
}

static void need(planner *p, int first, int place, int other) {
    if (other >= first && other != place) TN_PUSH(p->arena, p->tasks[place].needs, other);
}

static void need_all(planner *p, int first, int place, places others) {
    for (int i = others.count; i-- && others.items[i] >= first;)
        need(p, first, place, others.items[i]);
}

// A caller may have given one buffer for an input and for an output, and a late value may be an
// input that a region handed on.
static void find_needs(planner *p, int first, int place) {
    const tn_step *step = step_at(p, place);
    for (int i = 0; i < step->reads.count; i++) {
        usage *u = usage_of(p, step->reads.items[i]);
        need(p, first, place, u->writer - 1);
        TN_PUSH(p->arena, u->readers, place);
        tn_home home = buffer_of(p, step->reads.items[i])->home;
        if (home == TN_HOME_OUTSIDE || home == TN_HOME_LATE)
            TN_PUSH(p->arena, p->input_readers, place);
    }
    for (int i = 0; i < step->outputs.count; i++) {
        usage *u = usage_of(p, step->outputs.items[i]);
        need(p, first, place, u->writer - 1);
        need_all(p, first, place, u->readers);
        *u = (usage){.writer = place + 1};
        if (buffer_of(p, step->outputs.items[i])->home == TN_HOME_OUTPUT)
            need_all(p, first, place, p->input_readers);
    }
}

// ---- Time ----

static double time_of(const planner *p, const tn_step *step) {
    double bytes = 0, rate = TRIPS;
    for (int i = 0; i < step->reads.count; i++)
        if (i >= 64 || !(step->tables >> i & 1))
            bytes += (double)tn_hint(buffer_of(p, step->reads.items[i])->bytes);
    for (int i = 0; i < step->outputs.count; i++)
        bytes += (double)tn_hint(buffer_of(p, step->outputs.items[i])->bytes);
    if (step->depth)
        rate =
            tn_type_bits(step->views[0].value->storage) > 16 ? WIDE_PRODUCT_TRIPS : PRODUCT_TRIPS;
    double work = fmax(bytes / BYTES, tn_step_trips(step, NULL) / rate);
    return 1 + work / (double)p->target->parallelism;
}

// ---- Lanes ----

// The steps from `first` on that have lanes so far.
typedef struct layout {
    int first;
    tn_clock tails;          // each lane's last step; all start at the one before `first`
    places takers[TN_LANES]; // the steps of other lanes that need each one's
    int awaited[TN_LANES];   // how many of those it has waited for
} layout;

// Moves the clock on to when the step has finished.
static void advance(const planner *p, const layout *l, tn_clock *clock, int place) {
    if (place < l->first) return;
    const tn_step *step = step_at(p, place);
    for (int lane = 0; lane < TN_LANES; lane++) {
        int reached = lane == step->lane ? place : step->after.places[lane];
        if (reached > clock->places[lane]) clock->places[lane] = reached;
    }
}

// The latest of `latest` and those of the steps, from one to before another, that the clock lacks.
static int latest_unfinished(const planner *p, const tn_clock *clock, places steps, int from,
                             int to, int latest) {
    for (int i = from; i < to; i++) {
        int place = steps.items[i];
        if (place > latest && place > clock->places[step_at(p, place)->lane]) latest = place;
    }
    return latest;
}

// When the step would start in the lane. `follows` gets its lane's last step, and then the fewest
// others that it must wait for.
static double try_lane(const planner *p, const layout *l, int place, int lane, tn_clock *after,
                       int *follows, int *count) {
    int tail = l->tails.places[lane];
    double ready = tail >= l->first ? p->tasks[tail].finish : lane ? HOP : 0, start = ready;
    *after = tn_clock_at(l->first - 1);
    advance(p, l, after, tail);
    *count = 0;
    if (tail >= l->first) follows[(*count)++] = tail;
    for (;;) {
        places needs = p->tasks[place].needs, takers = l->takers[lane];
        int latest = latest_unfinished(p, after, needs, 0, needs.count, -1);
        latest = latest_unfinished(p, after, takers, l->awaited[lane], takers.count - MOST_AHEAD,
                                   latest);
        if (latest < 0) break;
        follows[(*count)++] = latest;
        advance(p, l, after, latest);
        start = fmax(start, fmax(ready + JOIN, p->tasks[latest].finish + HOP));
    }
    return start;
}

static void note_taker(const planner *p, layout *l, int place) {
    const places *needs = &p->tasks[place].needs;
    for (int i = 0; i < needs->count; i++) {
        int lane = step_at(p, needs->items[i])->lane;
        places *takers = &l->takers[lane];
        if (lane != step_at(p, place)->lane &&
            (!takers->count || takers->items[takers->count - 1] != place))
            TN_PUSH(p->arena, *takers, place);
    }
}

static void take_lane(const planner *p, layout *l, int place) {
    tn_step *step = step_at(p, place);
    int follows[TN_LANES], count, best = 0;
    double soonest = INFINITY;
    int lanes = p->tasks[place].time > SHORT ? 2 : p->target->lanes;
    for (int lane = 0; lane < lanes; lane++) {
        double start = try_lane(p, l, place, lane, &step->after, follows, &count);
        if (start >= soonest) continue;
        soonest = start;
        best = lane;
    }
    try_lane(p, l, place, best, &step->after, follows, &count);
    step->lane = best;
    for (int i = 0; i < count; i++) TN_PUSH(p->program->ir->arena, step->follows, follows[i]);
    p->tasks[place].finish = soonest + p->tasks[place].time;
    l->tails.places[best] = place;
    if (l->takers[best].count > MOST_AHEAD) l->awaited[best] = l->takers[best].count - MOST_AHEAD;
    note_taker(p, l, place);
}

// Gives the steps from `first` to before `end` lanes, if that is worth it.
static void try_fork(const planner *p, int first, int end) {
    layout l = {first, .tails = tn_clock_at(first - 1)};
    double alone = 0, work = 0, together = 0;
    for (int place = first; place < end; place++) {
        take_lane(p, &l, place);
        alone += p->tasks[place].time;
        work += p->tasks[place].time - 1;
        together = fmax(together, p->tasks[place].finish + (step_at(p, place)->lane ? HOP : JOIN));
    }
    if (fmax(together, work) < (1 - WORTHWHILE) * alone) {
        for (int place = first; place < end; place++) step_at(p, place)->fork_end = end;
        return;
    }
    for (int place = first; place < end; place++)
        step_at(p, place)->lane = step_at(p, place)->follows.count = 0;
}

// The steps from `first` to before `end` are settled.
static void fork_between_cuts(planner *p, int first, int end) {
    int first_follower[LONGEST_FORK], least_need[LONGEST_FORK + 1];
    for (int place = first; place < end; place++) {
        find_needs(p, first, place);
        p->tasks[place].time = time_of(p, step_at(p, place));
        first_follower[place - first] = end;
    }
    // For each place: the least, among the steps from there on, of the latest that each needs.
    least_need[end - first] = end;
    for (int place = end; place-- > first;) {
        const places *needs = &p->tasks[place].needs;
        int latest = -1, later = least_need[place + 1 - first];
        for (int i = 0; i < needs->count; i++) {
            first_follower[needs->items[i] - first] = place;
            if (needs->items[i] > latest) latest = needs->items[i];
        }
        least_need[place - first] = latest < later ? latest : later;
    }
    for (int place = first, start = first, reach = first; place <= end; place++) {
        if (place == end || (reach <= place && least_need[place + 1 - first] >= place)) {
            if (place - start > 1) try_fork(p, start, place);
            start = place + 1;
        }
        if (place < end && first_follower[place - first] > reach)
            reach = first_follower[place - first];
    }
}

static void choose_lanes(tn_arena *arena, void *argument) {
    planner *p = argument;
    int count = p->program->main.steps.count;
    p->arena = arena;
    p->tasks = TN_NEW(arena, task, count);
    p->usages = TN_NEW(arena, usage, p->program->slots.count + p->program->buffers.count);
    for (int first = 0, end; first<count; first = end> first ? end : first + 1) {
        for (end = first; end < count && end - first < LONGEST_FORK; end++)
            if (!tn_is_settled(p->program, step_at(p, end))) break;
        fork_between_cuts(p, first, end);
    }
}

void tn_choose_lanes(tn_program *program, const tn_target *target) {
    if (target->fuses && target->lanes > 1)
        tn_check(tn_with_arena(choose_lanes, &(planner){.program = program, .target = target}));
}
