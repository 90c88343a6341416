// What the host's primitives share.
#pragma once

#include "backend/host/primitives.h"

// A step at one run's sizes and addresses. Elements may lie at any alignment.
typedef struct tn_host_job {
    const tn_step *step;
    const tn_frame *frame;
    tn_pool *pool;
} tn_host_job;

typedef struct tn_host_array {
    tn_type type;
    void *data;
    int64_t shape[3];
} tn_host_array;

// Work is cut into at most this many tasks, each of which may have a share of the workspace.
enum { TN_HOST_TASKS = 64 };

tn_host_array tn_host_input(const tn_host_job *job, int position);
tn_host_array tn_host_output(const tn_host_job *job, int position);

// How many tasks `units` of work are worth, if each takes about `cost` simple operations.
int64_t tn_host_task_count(const tn_host_job *job, int64_t units, int64_t cost);

void tn_host_scan(const tn_host_job *job);
void tn_host_sort(const tn_host_job *job);
void tn_host_compact(const tn_host_job *job);
void tn_host_suppress(const tn_host_job *job);

// The bytes of workspace for one task.
tn_dim tn_host_sort_scratch(const tn_step *step);
tn_dim tn_host_suppress_scratch(const tn_step *step);
