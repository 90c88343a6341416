// Packs the slots of scratch memory. At the expected sizes, the largest go first, each into the
// lowest gap among those that are alive with it. What is kept is only which lies above which, so
// the same plan gives offsets at any sizes.
#include <stdlib.h>

#include "schedule/steps.h"

// Slots that are alive with more than their share of this many others lie in a pile at the bottom.
enum { MOST_PAIRS = 8 << 20 };

typedef struct piece {
    tn_slot_plan *slot;
    int64_t offset; // -1 until it is placed
    int last;       // of the steps that may run before it is free
    tn_clock freed; // if its last step is in a fork: when all there that use it have finished
    TN_VECTOR(struct piece *) neighbours;
} piece;

static int compare(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int by_size(const void *first, const void *second) {
    const piece *a = *(piece *const *)first, *b = *(piece *const *)second;
    int order = compare(b->slot->bytes, a->slot->bytes);
    return order ? order : compare(a - b, 0);
}

static int by_offset(const void *first, const void *second) {
    const piece *a = *(piece *const *)first, *b = *(piece *const *)second;
    int order = compare(a->offset, b->offset);
    return order ? order : compare(a - b, 0);
}

static void sort(piece **pieces, int count, int (*order)(const void *, const void *)) {
    if (count > 1) qsort((void *)pieces, (size_t)count, sizeof *pieces, order);
}

static void place(piece *own, int64_t floor) {
    sort(own->neighbours.items, own->neighbours.count, by_offset);
    own->offset = floor;
    for (int i = 0; i < own->neighbours.count; i++) {
        const piece *other = own->neighbours.items[i];
        if (other->offset >= own->offset + own->slot->bytes) break;
        if (other->offset >= 0 && other->offset + other->slot->bytes > own->offset)
            own->offset = other->offset + other->slot->bytes;
    }
}

static void note_uses(const tn_program *program, piece *pieces, int place, tn_values values) {
    const tn_step *step = program->main.steps.items[place];
    for (int i = 0; i < values.count; i++) {
        const tn_buffer *buffer = &program->buffers.items[values.items[i]->buffer];
        if (buffer->home != TN_HOME_SLOT) continue;
        piece *used = &pieces[buffer->slot];
        used->freed.places[step->lane] = place;
        if (used->last < step->fork_end) used->last = step->fork_end - 1;
    }
}

static piece *make_pieces(const tn_program *program) {
    piece *pieces = TN_NEW(program->ir->arena, piece, program->slots.count);
    for (int i = 0; i < program->slots.count; i++) {
        tn_slot_plan *slot = &program->slots.items[i];
        pieces[i] = (piece){slot, .offset = -1, .last = slot->last, .freed = tn_clock_at(-1)};
    }
    for (int place = 0; place < program->main.steps.count; place++) {
        const tn_step *step = program->main.steps.items[place];
        if (!step->fork_end) continue;
        note_uses(program, pieces, place, step->reads);
        note_uses(program, pieces, place, step->outputs);
    }
    return pieces;
}

// For a step up to the piece's last.
static bool is_alive_at(const tn_program *program, const piece *own, int place) {
    const tn_clock *after = &program->main.steps.items[place]->after;
    if (place <= own->slot->last) return true;
    for (int lane = 0; lane < TN_LANES; lane++)
        if (own->freed.places[lane] > after->places[lane]) return true;
    return false;
}

void tn_stack_slots(tn_program *program) {
    tn_arena *arena = program->ir->arena;
    tn_slot_plan *slots = program->slots.items;
    int count = program->slots.count, reach = MOST_PAIRS / (count + 1) + 1, top = -1;
    piece *pieces = make_pieces(program), **order = TN_NEW(arena, piece *, count);
    int64_t floor = 0;
    for (int i = 0; i < count; i++) {
        order[i] = &pieces[i];
        if (reach >= count - i || slots[i + reach].first > pieces[i].last) continue;
        if (top >= 0) TN_PUSH(arena, slots[i].below, top);
        pieces[top = i].offset = floor;
        floor += slots[i].bytes;
    }
    for (int i = 0; i < count; i++) {
        if (pieces[i].offset >= 0) continue;
        if (top >= 0) TN_PUSH(arena, slots[i].below, top);
        for (int k = i + 1; k < count && slots[k].first <= pieces[i].last; k++) {
            if (pieces[k].offset >= 0 || !is_alive_at(program, &pieces[i], slots[k].first))
                continue;
            TN_PUSH(arena, pieces[i].neighbours, &pieces[k]);
            TN_PUSH(arena, pieces[k].neighbours, &pieces[i]);
        }
    }

    sort(order, count, by_size);
    for (int i = 0; i < count; i++)
        if (order[i]->offset < 0) place(order[i], floor);
    sort(order, count, by_offset);
    program->slot_order = TN_NEW(arena, int, count);
    for (int i = 0; i < count; i++) {
        program->slot_order[i] = (int)(order[i] - pieces);
        for (int k = 0; k < order[i]->neighbours.count; k++)
            if (order[i]->neighbours.items[k]->offset < order[i]->offset)
                TN_PUSH(arena, order[i]->slot->below,
                        (int)(order[i]->neighbours.items[k] - pieces));
    }
}
