// A recording is a CUDA graph, captured from the queue's own stream.
#include <stdlib.h>

#include "backend/cuda/script.h"

struct tn_recording {
    tn_arena arena;
    tn_script script;
    void *executable;
    void *graph; // that it was instantiated from, whose nodes the script names
    int64_t kernels;
};

typedef struct capture {
    tn_cuda_queue *queue;
    tn_work *work;
    void *argument;
    tn_recording *recording; // to instantiate or update; NULL only to count
    tn_script old_script;
    void *graph;
    int64_t kernels;
    bool recorded;
} capture;

// The capture is relaxed, so that it forbids nothing to this thread or to the caller's others.
static void capture_work(tn_arena *arena, capture *job) {
    tn_cuda_queue *queue = job->queue;
    tn_fork *fork = tn_new_fork(arena); // nothing may raise between the beginning and the work
    TN_DRIVER(queue->device, cuStreamBeginCapture_v2, queue->own_stream,
              TN_CU_STREAM_CAPTURE_MODE_RELAXED);
    tn_queue before = queue->base;
    bool wrote_fixed = queue->wrote_fixed;
    queue->base.stream = queue->own_stream;
    queue->recording_arena = job->recording ? &job->recording->arena : NULL;
    queue->script = job->recording ? &job->recording->script : NULL;
    queue->fork = fork;
    tn_status status = tn_protect(job->work, job->argument);
    queue->fork = NULL;
    queue->script = NULL;
    queue->lane = 0;
    queue->base = before;
    queue->wrote_fixed = wrote_fixed;
    queue->recording_arena = NULL;
    int result = queue->device->driver.cuStreamEndCapture(queue->own_stream, &job->graph);
    tn_check(status);
    tn_check_driver(queue->device, "cuStreamEndCapture", result);
}

static int64_t kernel_nodes(tn_arena *arena, const tn_cuda_device *device, void *graph) {
    size_t count = 0;
    TN_DRIVER(device, cuGraphGetNodes, graph, NULL, &count);
    void **nodes = TN_NEW(arena, void *, count);
    if (count) TN_DRIVER(device, cuGraphGetNodes, graph, nodes, &count);
    int64_t kernels = 0;
    for (size_t i = 0; i < count; i++) {
        int type = 0;
        TN_DRIVER(device, cuGraphNodeGetType, nodes[i], &type);
        kernels += type == TN_CU_GRAPH_NODE_TYPE_KERNEL;
    }
    return kernels;
}

static void destroy_graphs(const tn_cuda_device *device, tn_recording *recording) {
    if (recording->executable) device->driver.cuGraphExecDestroy(recording->executable);
    if (recording->graph) device->driver.cuGraphDestroy(recording->graph);
    recording->executable = recording->graph = NULL;
}

static void make_executable(capture *job) {
    const tn_cuda_device *device = job->queue->device;
    tn_recording *recording = job->recording;
    tn_graph_update update = {0};
    if (recording->executable && tn_scripts_match(&recording->script, &job->old_script) &&
        device->driver.cuGraphExecUpdate_v2(recording->executable, job->graph, &update) == 0) {
        tn_inherit_nodes(&recording->script, &job->old_script);
        return;
    }
    destroy_graphs(device, recording);
    TN_DRIVER(device, cuGraphInstantiateWithFlags, &recording->executable, job->graph, 0);
    recording->graph = job->graph;
    job->graph = NULL;
}

static void make_graph(tn_arena *arena, void *argument) {
    capture *job = argument;
    capture_work(arena, job);
    job->kernels = kernel_nodes(arena, job->queue->device, job->graph);
    if (job->recording) make_executable(job);
}

static tn_status run_capture(capture *job) {
    tn_status status = tn_with_arena(make_graph, job);
    if (job->graph) job->queue->device->driver.cuGraphDestroy(job->graph);
    return status;
}

int64_t tn_count_kernels(tn_cuda_queue *queue, tn_work *work, void *argument) {
    capture job = {.queue = queue, .work = work, .argument = argument};
    tn_check(run_capture(&job));
    return job.kernels;
}

void tn_cuda_discard(tn_device *device, tn_recording *recording) {
    if (!recording) return;
    destroy_graphs((tn_cuda_device *)device, recording);
    tn_arena_release(&recording->arena);
    free(recording);
}

static void record_unless_capturing(void *argument) {
    capture *job = argument;
    if (tn_is_capturing(job->queue)) return;
    tn_check(run_capture(job));
    job->recording->kernels = job->kernels;
    job->recorded = true;
}

// However this ends, `old` is no longer the caller's.
tn_recording *tn_cuda_record(tn_queue *queue, tn_recording *old, tn_work *work, void *argument) {
    tn_recording *recording = old ? old : calloc(1, sizeof(tn_recording));
    if (!recording) tn_raise(TN_OUT_OF_MEMORY, "there is no memory left to record a run");
    tn_arena old_arena = recording->arena;
    recording->arena = (tn_arena){0};
    capture job = {(tn_cuda_queue *)queue, work, argument, .recording = recording,
                   .old_script = recording->script};
    recording->script = (tn_script){.arena = &recording->arena};
    tn_status status = tn_protect(record_unless_capturing, &job);
    tn_arena_release(&old_arena);
    if (job.recorded) return recording;
    tn_cuda_discard(queue->device, recording);
    tn_check(status);
    return NULL;
}

bool tn_cuda_patch(tn_queue *base, tn_recording *recording, tn_work *work, void *argument) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    if (tn_is_capturing(queue)) return false;
    tn_script script = {.lines = recording->script.lines, .executable = recording->executable};
    bool wrote_fixed = queue->wrote_fixed;
    queue->script = &script;
    tn_status status = tn_protect(work, argument);
    queue->script = NULL;
    queue->lane = 0;
    queue->wrote_fixed = wrote_fixed;
    tn_check(status);
    return !script.failed && script.next == script.lines.count;
}

bool tn_cuda_replay(tn_queue *base, tn_recording *recording) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    if (tn_is_capturing(queue)) return false;
    TN_DRIVER(queue->device, cuGraphLaunch, recording->executable, base->stream);
    base->launches += recording->kernels;
    return true;
}
