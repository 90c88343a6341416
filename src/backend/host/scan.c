// Each line is combined in order, so the result is the same with any number of threads. A unit of
// work is a strip of neighbouring lines.
#include "backend/host/job.h"

enum { STRIP = 256 };

typedef struct scan {
    tn_host_array x, y;
    tn_op combine;
    int64_t strips, units, tasks;
    void (*run)(const struct scan *s, int64_t first, int width);
} scan;

static void scan_any(const scan *s, int64_t first, int width) {
    tn_type type = tn_compute_type(s->y.type);
    tn_scalar totals[STRIP];
    for (int64_t i = 0, at = first; i < s->x.shape[1]; i++, at += s->x.shape[2]) {
        for (int j = 0; j < width; j++) {
            tn_scalar x = tn_read_element(s->x.type, s->x.data, at + j);
            totals[j] = i ? tn_apply_arithmetic(s->combine, type, totals[j], x) : x;
            tn_write_element(s->y.type, s->y.data, at + j, totals[j]);
        }
    }
}

#define DEFINE_SUM(name, T)                                                                        \
    static void name(const scan *s, int64_t first, int width) {                                    \
        typedef T element __attribute__((aligned(1)));                                             \
        const element *x = (const element *)s->x.data + first;                                     \
        element *y = (element *)s->y.data + first;                                                 \
        int64_t length = s->x.shape[1], inner = s->x.shape[2];                                     \
        for (int j = 0; j < width; j++) y[j] = x[j];                                               \
        if (inner == 1) {                                                                          \
            T total = x[0];                                                                        \
            for (int64_t i = 1; i < length; i++) y[i] = total += x[i];                             \
            return;                                                                                \
        }                                                                                          \
        for (int64_t at = inner; at < length * inner; at += inner)                                 \
            for (int j = 0; j < width; j++) y[at + j] = y[at + j - inner] + x[at + j];             \
    }
DEFINE_SUM(sum_float32, float)
DEFINE_SUM(sum_float64, double)
DEFINE_SUM(sum_32_bits, uint32_t)
DEFINE_SUM(sum_64_bits, uint64_t)

static void scan_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const scan *s = argument;
    int64_t inner = s->x.shape[2], end = s->units * (task + 1) / s->tasks;
    for (int64_t unit = s->units * task / s->tasks; unit < end; unit++) {
        int64_t column = unit % s->strips * STRIP, left = inner - column;
        s->run(s, unit / s->strips * s->x.shape[1] * inner + column,
               left < STRIP ? (int)left : STRIP);
    }
}

void tn_host_scan(const tn_host_job *job) {
    scan s = {tn_host_input(job, 0), tn_host_output(job, 0), job->step->node->combine,
              .run = scan_any};
    if (s.combine == TN_ADD && s.x.type == s.y.type) {
        if (s.x.type == TN_FLOAT32) s.run = sum_float32;
        if (s.x.type == TN_FLOAT64) s.run = sum_float64;
        if (s.x.type == TN_INT32 || s.x.type == TN_UINT32) s.run = sum_32_bits;
        if (s.x.type == TN_INT64 || s.x.type == TN_UINT64) s.run = sum_64_bits;
    }
    s.strips = (s.x.shape[2] + STRIP - 1) / STRIP;
    s.units = s.x.shape[0] * s.strips;
    if (!s.units || !s.x.shape[1]) return;
    s.tasks = tn_host_task_count(job, s.units, s.x.shape[1] * s.x.shape[2] / s.strips);
    tn_parallel(job->pool, s.tasks, scan_task, &s);
}
