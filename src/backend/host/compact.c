// Two passes over pieces of the mask: one counts, and one writes each piece's positions.
#include <string.h>

#include "backend/host/job.h"

typedef struct compaction {
    tn_host_array mask, positions;
    int64_t tasks;
    int64_t starts[TN_HOST_TASKS + 1]; // of each piece's positions
} compaction;

static int64_t piece_start(const compaction *c, int64_t task) {
    return c->mask.shape[0] * task / c->tasks;
}

// A bit for each of 8 bytes that is not zero, at the top of that byte.
static uint64_t true_bytes(const uint8_t *bytes) {
    const uint64_t low_bits = UINT64_C(0x7f7f7f7f7f7f7f7f);
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return (((word & low_bits) + low_bits) | word) & ~low_bits;
}

static void count_piece(void *argument, int64_t task, int worker) {
    (void)worker;
    compaction *c = argument;
    const uint8_t *mask = c->mask.data;
    int64_t count = 0, i = piece_start(c, task), end = piece_start(c, task + 1);
    for (; i + 8 <= end; i += 8)
        count += (int64_t)((true_bytes(mask + i) >> 7) * UINT64_C(0x0101010101010101) >> 56);
    for (; i < end; i++) count += mask[i] != 0;
    c->starts[task + 1] = count;
}

// Every position is written, and kept by moving on, so that no branch depends on one element.
#define DEFINE_WRITE(name, T)                                                                      \
    static void name(void *argument, int64_t task, int worker) {                                   \
        (void)worker;                                                                              \
        typedef T position __attribute__((aligned(1)));                                            \
        const compaction *c = argument;                                                            \
        const uint8_t *mask = c->mask.data;                                                        \
        position *positions = c->positions.data;                                                   \
        int64_t next = c->starts[task], end = c->starts[task + 1], i = piece_start(c, task);       \
        for (; next + 8 <= end; i += 8) {                                                          \
            if (!true_bytes(mask + i)) continue;                                                   \
            for (int j = 0; j < 8; j++) {                                                          \
                positions[next] = (T)(i + j);                                                      \
                next += mask[i + j] != 0;                                                          \
            }                                                                                      \
        }                                                                                          \
        for (; next < end; i++)                                                                    \
            if (mask[i]) positions[next++] = (T)i;                                                 \
    }
DEFINE_WRITE(write_int32, int32_t)
DEFINE_WRITE(write_int64, int64_t)

void tn_host_compact(const tn_host_job *job) {
    compaction c = {.mask = tn_host_input(job, 0), .positions = tn_host_output(job, 0)};
    c.tasks = tn_host_task_count(job, c.mask.shape[0], 1);
    tn_parallel(job->pool, c.tasks, count_piece, &c);
    for (int64_t task = 0; task < c.tasks; task++) c.starts[task + 1] += c.starts[task];
    tn_parallel(job->pool, c.tasks, c.positions.type == TN_INT32 ? write_int32 : write_int64, &c);
    tn_host_array count = tn_host_output(job, 1);
    tn_write_element(count.type, count.data, 0, (tn_scalar){.integer = c.starts[c.tasks]});
}
