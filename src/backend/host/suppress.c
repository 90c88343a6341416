// Each box is tested against those that were taken before it, a vector of them at a time.
#include <string.h>

#include "backend/host/job.h"

enum { LANES = 4 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t lane_flags __attribute__((vector_size(sizeof(lanes))));

// Unused lanes hold an empty box, which overlaps nothing.
typedef struct boxes {
    lanes low[2], high[2], area;
} boxes;

typedef struct suppression {
    tn_host_array corners, allowed, taken;
    float threshold;
    int64_t most, tasks;
    boxes *scratch;
} suppression;

static lanes pick(lane_flags condition, lanes yes, lanes no) {
    return (lanes)((condition & (lane_flags)yes) | (~condition & (lane_flags)no));
}

static bool any(lane_flags flags) {
    return flags[0] | flags[1] | flags[2] | flags[3];
}

static bool overlaps(const boxes *a, const boxes *b, float threshold) {
    lanes sides[2];
    for (int k = 0; k < 2; k++)
        sides[k] = pick(a->high[k] < b->high[k], a->high[k], b->high[k]) -
                   pick(a->low[k] > b->low[k], a->low[k], b->low[k]);
    lane_flags meet = (sides[0] > 0) & (sides[1] > 0);
    if (!any(meet)) return false;
    lanes shared = sides[0] * sides[1];
    return any(meet & (shared / (a->area + b->area - shared) > threshold));
}

// The same box in every lane.
static boxes box_at(const suppression *s, int64_t at) {
    boxes box;
    for (int k = 0; k < 2; k++) {
        float low = (float)tn_read_element(s->corners.type, s->corners.data, 4 * at + k).real;
        float high = (float)tn_read_element(s->corners.type, s->corners.data, 4 * at + 2 + k).real;
        box.low[k] = (lanes){0} + low;
        box.high[k] = (lanes){0} + high;
    }
    box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
    return box;
}

static void append(boxes *list, int64_t count, const boxes *box) {
    boxes *group = &list[count / LANES];
    int lane = (int)(count % LANES);
    if (!lane) memset(group, 0, sizeof *group);
    for (int k = 0; k < 2; k++) {
        group->low[k][lane] = box->low[k][0];
        group->high[k][lane] = box->high[k][0];
    }
    group->area[lane] = box->area[0];
}

static void suppress_row(const suppression *s, int64_t row, boxes *list) {
    int64_t length = s->corners.shape[1], count = 0;
    const uint8_t *allowed = s->allowed.data;
    uint8_t *taken = s->taken.data;
    memset(taken + row * length, 0, (size_t)length);
    for (int64_t at = row * length; at < (row + 1) * length && count < s->most; at++) {
        if (!allowed[at]) continue;
        boxes box = box_at(s, at);
        int64_t first = 0;
        while (first < count && !overlaps(&list[first / LANES], &box, s->threshold)) first += LANES;
        if (first < count) continue;
        append(list, count++, &box);
        taken[at] = true;
    }
}

static void suppress_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const suppression *s = argument;
    int64_t rows = s->corners.shape[0];
    for (int64_t row = rows * task / s->tasks; row < rows * (task + 1) / s->tasks; row++)
        suppress_row(s, row, s->scratch + task * (s->most / LANES + 1));
}

tn_dim tn_host_suppress_scratch(const tn_step *step) {
    tn_dim most = step->node->sizes.items[0];
    return tn_times(tn_plus(tn_quotient(most, tn_like(most, LANES)), 1), sizeof(boxes));
}

void tn_host_suppress(const tn_host_job *job) {
    tn_host_array threshold = tn_host_input(job, 2);
    suppression s = {
        .corners = tn_host_input(job, 0),
        .allowed = tn_host_input(job, 1),
        .taken = tn_host_output(job, 0),
        .threshold = (float)tn_read_element(threshold.type, threshold.data, 0).real,
        .most = tn_evaluate_size(job->step->node->sizes.items[0], job->frame->symbols),
        .scratch = job->frame->workspace,
    };
    if (!s.corners.shape[1]) return;
    s.tasks = tn_host_task_count(job, s.corners.shape[0], s.corners.shape[1] * 64);
    tn_parallel(job->pool, s.tasks, suppress_task, &s);
}
