#include "backend/host/job.h"

// The shape is the node's, since a step may read another value that holds the same elements.
static tn_host_array array_of(const tn_host_job *job, const tn_value *stored, tn_dims shape) {
    tn_host_array array = {.type = stored->storage, .data = job->frame->buffers[stored->buffer]};
    TN_ASSERT(shape.rank <= TN_COUNT(array.shape));
    for (int k = 0; k < shape.rank; k++)
        array.shape[k] = tn_evaluate_size(shape.at[k], job->frame->symbols);
    return array;
}

tn_host_array tn_host_input(const tn_host_job *job, int position) {
    const tn_step *step = job->step;
    return array_of(job, step->inputs.items[position], step->node->inputs.items[position]->shape);
}

tn_host_array tn_host_output(const tn_host_job *job, int position) {
    const tn_step *step = job->step;
    return array_of(job, step->outputs.items[position], step->node->outputs.items[position]->shape);
}

int64_t tn_host_task_count(const tn_host_job *job, int64_t units, int64_t cost) {
    const double worth_a_thread = 1 << 15;
    int64_t tasks = units < TN_HOST_TASKS ? units : TN_HOST_TASKS;
    double worth = tn_pool_size(job->pool) > 1 ? (double)units * (double)cost / worth_a_thread : 1;
    return worth < (double)tasks ? (int64_t)worth + (worth < 1) : tasks;
}

tn_dim tn_host_workspace(const tn_step *step) {
    if (step->primitive != TN_SORT_NODE && step->primitive != TN_SUPPRESS_NODE) return NULL;
    tn_dim rows = step->node->inputs.items[0]->shape.at[0];
    return tn_multiply(tn_min(rows, tn_like(rows, TN_HOST_TASKS)),
                       step->primitive == TN_SORT_NODE ? tn_host_sort_scratch(step)
                                                       : tn_host_suppress_scratch(step));
}

void tn_run_host_primitive(const tn_step *step, const tn_frame *frame, tn_pool *pool) {
    tn_host_job job = {step, frame, pool};
    switch (step->primitive) {
    case TN_SCAN_NODE: tn_host_scan(&job); break;
    case TN_SORT_NODE: tn_host_sort(&job); break;
    case TN_COMPACT_NODE: tn_host_compact(&job); break;
    case TN_SUPPRESS_NODE: tn_host_suppress(&job); break;
    default: TN_ASSERT(false);
    }
}
