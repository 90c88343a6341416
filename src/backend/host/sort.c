// Elements become unsigned keys that order as they do. The first few of a row are found with a
// heap, which most elements never enter; otherwise the row is sorted by radix.
#include <math.h>
#include <string.h>

#include "backend/host/job.h"

// A heap serves if it keeps one element in FEW or fewer.
enum { FEW = 16, SHORT_ROW = 48, RUN = 16, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

#define TOP_BIT (UINT64_C(1) << 63)

typedef struct item {
    uint64_t key;
    int64_t position;
} item;

typedef struct sorting {
    tn_host_array x, order;
    uint64_t flip;
    int64_t tasks, scratch_bytes;
    char *scratch;
} sorting;

static inline uint64_t real_key(double x) {
    if (isnan(x)) return UINT64_MAX;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits & TOP_BIT ? -bits : bits | TOP_BIT; // both zeros give one key
}

static inline item item_at(const sorting *s, int64_t row, int64_t position) {
    int64_t at = row * s->x.shape[1] + position;
    if (s->x.type == TN_FLOAT32) {
        float x;
        memcpy(&x, (const char *)s->x.data + at * (int64_t)sizeof x, sizeof x);
        return (item){real_key(x) ^ s->flip, position};
    }
    tn_scalar x = tn_read_element(s->x.type, s->x.data, at);
    uint64_t key = tn_is_float(s->x.type)   ? real_key(x.real)
                   : s->x.type == TN_UINT64 ? x.raw[0]
                                            : x.raw[0] ^ TOP_BIT;
    return (item){key ^ s->flip, position};
}

static bool precedes(item a, item b) {
    return a.key < b.key || (a.key == b.key && a.position < b.position);
}

// Puts x at `hole` or below it, in a heap whose top is the last in order.
static void sink(item *heap, int64_t count, int64_t hole, item x) {
    for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
        child += child + 1 < count && precedes(heap[child], heap[child + 1]);
        if (!precedes(x, heap[child])) break;
        heap[hole] = heap[child];
    }
    heap[hole] = x;
}

// Whether any of a RUN of floats may come before the element at `last`. Compilers vectorise this.
static bool may_precede(const sorting *s, int64_t start, int64_t last) {
    typedef float element __attribute__((aligned(1)));
    const element *x = s->x.data;
    float sign = s->flip ? -1 : 1, limit = sign * x[last];
    int found = 0;
    for (int i = 0; i < RUN; i++) found |= !(sign * x[start + i] >= limit);
    return found;
}

static item *select_by_heap(const sorting *s, int64_t row, item *heap) {
    int64_t count = s->order.shape[1];
    for (int64_t i = count - 1; i >= 0; i--) sink(heap, count, i, item_at(s, row, i));
    int64_t length = s->x.shape[1], start = row * length;
    for (int64_t first = count; first < length; first += RUN) {
        if (s->x.type == TN_FLOAT32 && first + RUN <= length &&
            !may_precede(s, start + first, start + heap[0].position))
            continue;
        for (int64_t i = first; i < first + RUN && i < length; i++) {
            item x = item_at(s, row, i);
            if (x.key < heap[0].key) sink(heap, count, 0, x);
        }
    }
    while (--count > 0) {
        item last = heap[0];
        sink(heap, count, 0, heap[count]);
        heap[count] = last;
    }
    return heap;
}

static item *sort_by_insertion(const sorting *s, int64_t row, item *items) {
    for (int64_t i = 0; i < s->x.shape[1]; i++) {
        item x = item_at(s, row, i);
        int64_t at = i;
        for (; at > 0 && x.key < items[at - 1].key; at--) items[at] = items[at - 1];
        items[at] = x;
    }
    return items;
}

// `items` has room for two rows. Digits in which no keys differ are skipped.
static item *sort_by_radix(const sorting *s, int64_t row, item *items) {
    int64_t count = s->x.shape[1];
    item *spare = items + count;
    uint64_t differences = 0;
    for (int64_t i = 0; i < count; i++) {
        items[i] = item_at(s, row, i);
        differences |= items[i].key ^ items[0].key;
    }
    for (int shift = 0; shift < 64; shift += DIGIT_BITS) {
        if (!(differences >> shift)) break;
        shift += __builtin_ctzll(differences >> shift);
        int64_t starts[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++) starts[(items[i].key >> shift) % DIGITS + 1]++;
        for (int digit = 0; digit < DIGITS; digit++) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < count; i++)
            spare[starts[(items[i].key >> shift) % DIGITS]++] = items[i];
        item *sorted = spare;
        spare = items;
        items = sorted;
    }
    return items;
}

static void sort_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const sorting *s = argument;
    int64_t rows = s->x.shape[0], length = s->x.shape[1], count = s->order.shape[1];
    item *scratch = (item *)(s->scratch + task * s->scratch_bytes);
    for (int64_t row = rows * task / s->tasks; row < rows * (task + 1) / s->tasks; row++) {
        const item *sorted = count * FEW <= length ? select_by_heap(s, row, scratch)
                             : length <= SHORT_ROW ? sort_by_insertion(s, row, scratch)
                                                   : sort_by_radix(s, row, scratch);
        for (int64_t i = 0; i < count; i++)
            tn_write_element(s->order.type, s->order.data, row * count + i,
                             (tn_scalar){.integer = sorted[i].position});
    }
}

tn_dim tn_host_sort_scratch(const tn_step *step) {
    tn_dim length = step->node->inputs.items[0]->shape.at[1];
    tn_dim count = step->node->outputs.items[0]->shape.at[1];
    tn_expr *by_heap = tn_less_equal(tn_times(count, FEW), length);
    return tn_times(tn_select(by_heap, count, tn_times(length, 2)), sizeof(item));
}

void tn_host_sort(const tn_host_job *job) {
    sorting s = {tn_host_input(job, 0), tn_host_output(job, 0),
                 job->step->node->descending ? UINT64_MAX : 0, .scratch = job->frame->workspace};
    int64_t length = s.x.shape[1], count = s.order.shape[1];
    if (!count) return;
    s.scratch_bytes = (count * FEW <= length ? count : 2 * length) * (int64_t)sizeof(item);
    s.tasks = tn_host_task_count(job, s.x.shape[0], 8 * length);
    tn_parallel(job->pool, s.tasks, sort_task, &s);
}
