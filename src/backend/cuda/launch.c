// Queues a routine's kernels and its library call, at the sizes and addresses in a frame.
#include <string.h>

#include "backend/cuda/routine.h"
#include "backend/cuda/script.h"

// Elements are only moved, so their width is all that matters.
static int map_type(size_t element_bytes) {
    switch (element_bytes) {
    case 1: return TN_CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return TN_CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return TN_CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return TN_CU_TENSOR_MAP_DATA_TYPE_UINT64;
    }
}

static int map_swizzle(int bytes) {
    switch (bytes) {
    case 32: return TN_CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return TN_CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return TN_CU_TENSOR_MAP_SWIZZLE_128B;
    default: return TN_CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

static int64_t evaluate_or(tn_dim x, const tn_frame *frame, int64_t otherwise) {
    return x ? tn_size_in(frame, x) : otherwise;
}

static void encode_map(const tn_cuda_device *device, const tn_tensor_map *map, char *address,
                       const tn_frame *frame, void *encoded) {
    size_t element = tn_type_bytes(map->value->storage, map->pairs ? 2 : 1);
    address += evaluate_or(map->offset, frame, 0) * (int64_t)element;
    uint64_t sizes[5], strides[5];
    uint32_t box[5], steps[5];
    for (int i = 0; i < map->rank; i++) {
        // The driver refuses an empty dimension, along which no kernel copies anything.
        int64_t size = tn_size_in(frame, map->sizes[i]);
        if (size > INT32_MAX)
            tn_raise(TN_UNSUPPORTED,
                     "an operand is too large for a kernel that was chosen at smaller sizes\n"
                     "  build the engine for these shapes");
        sizes[i] = size > 0 ? (uint64_t)size : 1;
        strides[i] = (uint64_t)evaluate_or(map->strides[i], frame, 1) * element;
        box[i] = (uint32_t)map->box[i];
        steps[i] = map->steps[i] ? (uint32_t)map->steps[i] : 1;
    }
    int type = map->rounds ? TN_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : map_type(element);
    int swizzle = map_swizzle(map->swizzle_bytes);
    if (!map->im2col) {
        TN_DRIVER(device, cuTensorMapEncodeTiled, encoded, type, (uint32_t)map->rank, address,
                  sizes, strides + 1, box, steps, TN_CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  TN_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, TN_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        return;
    }
    int lower[3], upper[3];
    for (int i = 0; i < 3; i++) {
        lower[i] = (int)evaluate_or(map->lower_corner[i], frame, 0);
        upper[i] = (int)evaluate_or(map->upper_corner[i], frame, 0);
    }
    TN_DRIVER(device, cuTensorMapEncodeIm2col, encoded, type, (uint32_t)map->rank, address, sizes,
              strides + 1, lower, upper, (uint32_t)map->box[0], (uint32_t)map->box[1], steps,
              TN_CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, TN_CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              TN_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// More than a share of L2 would push out the activations, or itself.
static void fill_next_weights(const tn_cuda_device *device, tn_cue cue, tn_slot *slots) {
    size_t most = (size_t)device->cache_bytes / 5;
    slots[0].pointer = cue.next_weights;
    slots[1].integer = (int64_t)((cue.next_bytes < most ? cue.next_bytes : most) / 128 * 128);
}

static void fill_arguments(const tn_cuda_queue *queue, const tn_linked_kernel *linked,
                           const tn_frame *frame, tn_cue cue, tn_slot *arguments) {
    const tn_kernel *kernel = linked->kernel;
    tn_slot *slots = arguments;
    for (int i = 0; i < kernel->map_count; i++, slots += TN_TENSOR_MAP_BYTES / sizeof(tn_slot))
        encode_map(queue->device, &kernel->maps[i],
                   tn_address_among(linked->temporaries, kernel->maps[i].value, frame), frame,
                   slots);
    tn_fill_slots(&linked->signature, frame, queue->base.fault, slots);
    if (kernel->workspace_slot) slots[kernel->workspace_slot].pointer = frame->workspace;
    if (kernel->counters_slot)
        slots[kernel->counters_slot].pointer =
            queue->counters + (size_t)queue->lane * TN_CUDA_COUNTERS;
    if (kernel->next_weights_slot)
        fill_next_weights(queue->device, cue, slots + kernel->next_weights_slot);
    if (kernel->course_slot) slots[kernel->course_slot].integer = cue.course;
    if (kernel->paired_slot) slots[kernel->paired_slot].integer = cue.pace == TN_PACE_PAIRED;
    for (int i = 0; linked->offsets && i < linked->signature.count; i++)
        if (linked->offsets[i])
            slots[i].pointer = (char *)frame->workspace + evaluate_or(linked->offsets[i], frame, 0);
}

// Blocks that start early go to whichever multiprocessors have room first. A few heavy ones would
// pile up there, and lose more than the early start gains.
static bool would_crowd(const tn_gpu *gpu, const tn_kernel *kernel, const tn_frame *frame) {
    enum { LAUNCH_CYCLES = 1500, FEW_EACH = 4 };
    return evaluate_or(kernel->block_cycles, frame, 0) > LAUNCH_CYCLES &&
           evaluate_or(kernel->grid[0], frame, 1) <= (int64_t)FEW_EACH * gpu->multiprocessors;
}

// Where the host does not know how heavy they are, they keep the early start, and ask for so much
// shared memory that no multiprocessor has room for more than its share.
static unsigned shared_bytes_for(const tn_gpu *gpu, const tn_kernel *kernel,
                                 const unsigned grid[3]) {
    int64_t share = tn_divide_up((int64_t)grid[0] * grid[1] * grid[2], gpu->multiprocessors);
    int64_t least = (gpu->shared_bytes + TN_RESERVED_SHARED_BYTES) / (share + 1) / 1024 * 1024;
    return (unsigned)(kernel->spreads && least > kernel->shared_bytes ? least
                                                                      : kernel->shared_bytes);
}

// A kernel that fills the GPU leaves no room anyway, and may want its L1.
static bool should_keep_room(const tn_cuda_device *device, const tn_launch_config *config,
                             tn_pace pace) {
    enum { FEW_THREADS = 512 };
    double threads = (double)config->grid[0] * config->grid[1] * config->grid[2] * config->block[0];
    return pace != TN_PACE_PLAIN && device->takes_carveouts &&
           threads <= (double)FEW_THREADS * device->gpu.multiprocessors;
}

static void launch_kernel(tn_cuda_queue *queue, const tn_linked_kernel *linked,
                          const tn_frame *frame, tn_cue cue) {
    const tn_kernel *kernel = linked->kernel;
    tn_launch_attribute attributes[TN_MOST_LAUNCH_ATTRIBUTES] = {0};
    tn_launch_config config = {.block = {(unsigned)kernel->threads, 1, 1},
                               .stream = queue->base.stream,
                               .attributes = attributes};
    for (int i = 0; i < 3; i++) {
        int64_t blocks = evaluate_or(kernel->grid[i], frame, 1);
        if (blocks <= 0) return;
        if (blocks > INT32_MAX) tn_raise(TN_UNSUPPORTED, "%s needs too many blocks", kernel->name);
        config.grid[i] = (unsigned)blocks;
    }
    config.shared_bytes = shared_bytes_for(&queue->device->gpu, kernel, config.grid);
    if (kernel->cluster[0]) {
        tn_launch_attribute *cluster = &attributes[config.attribute_count++];
        cluster->id = TN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        for (int i = 0; i < 3; i++)
            cluster->value[i] = kernel->cluster[i] ? (unsigned)kernel->cluster[i] : 1;
    }
    if (queue->device->overlaps && !queue->wrote_fixed &&
        !would_crowd(&queue->device->gpu, kernel, frame))
        attributes[config.attribute_count++] = (tn_launch_attribute){
            TN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
    if (should_keep_room(queue->device, &config, cue.pace))
        attributes[config.attribute_count++] = (tn_launch_attribute){
            TN_CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, .value = {100}};

    _Alignas(64) tn_slot arguments[TN_ARGUMENT_BYTES / sizeof(tn_slot)];
    size_t bytes = (size_t)kernel->map_count * TN_TENSOR_MAP_BYTES +
                   (size_t)linked->signature.count * sizeof(tn_slot);
    memset(arguments, 0, bytes); // a script compares them all
    fill_arguments(queue, linked, frame, cue, arguments);
    tn_queue_kernel(queue, &config, linked->module->function, arguments, bytes);
}

typedef struct launch {
    tn_cuda_queue *queue;
    const tn_routine *routine;
    const tn_frame *frame;
    tn_cue cue;
    tn_library_plan *plan;
    bool borrowed; // the plan is to be released afterwards
} launch;

// False if the library declines these sizes.
static bool find_plan(launch *job) {
    const tn_library_call *call = job->routine->candidate.library;
    const tn_call_plan *expected = &job->routine->call;
    job->plan = expected->plan;
    if (!expected->problem.varies) return job->plan != NULL;
    tn_problem problem = tn_call_problem(call, job->frame->symbols);
    if (job->plan && memcmp(&problem, &expected->problem, sizeof(problem)) == 0) return true;

    problem.rank = TN_ANY_RANK;
    problem.workspace_limit = expected->workspace;
    job->plan = tn_acquire_plan(call->library, &problem);
    if (!job->plan) return false;
    // A graph needs its plans for as long as it lasts, and the caller's may last as the device
    // does.
    if (job->queue->recording_arena)
        tn_defer(job->queue->recording_arena, tn_release_plan, job->plan);
    else
        job->borrowed = !tn_is_capturing(job->queue);
    return true;
}

static void launch_parts(void *argument) {
    launch *job = argument;
    const tn_routine *routine = job->routine;
    const tn_library_call *call = routine->candidate.library;
    if (call && !find_plan(job)) {
        if (!routine->fallback) tn_raise(TN_UNSUPPORTED, "the library declines these sizes");
        tn_launch_routine(job->queue, routine->fallback, job->frame, job->cue);
        return;
    }
    int next = 0;
    if (call) {
        while (next < call->leading)
            launch_kernel(job->queue, &routine->kernels[next++], job->frame, job->cue);
        tn_operands operands = tn_call_operands(call, job->frame);
        tn_run_plan(job->queue, job->plan, &operands);
    }
    while (next < routine->candidate.kernels.count)
        launch_kernel(job->queue, &routine->kernels[next++], job->frame, job->cue);
}

void tn_launch_routine(tn_cuda_queue *queue, const tn_routine *routine, const tn_frame *frame,
                       tn_cue cue) {
    if (queue->device->forced_pace != TN_PACE_COUNT) cue.pace = queue->device->forced_pace;
    launch job = {queue, routine, frame, .cue = cue};
    bool writes_fixed = routine->step->outputs.items[0]->fixed;
    queue->wrote_fixed |= writes_fixed;
    tn_status status = tn_protect(launch_parts, &job);
    if (job.borrowed) tn_release_plan(job.plan);
    if (status != TN_OK) {
        tn_error_note("while launching %s", routine->candidate.label);
        tn_reraise(status);
    }
    queue->wrote_fixed = writes_fixed;
}

static int rung_in(const tn_frame *frame, const tn_rungs *rungs, const tn_step *step) {
    if (rungs->count == 1) return 0;
    double volume = 1;
    for (int k = 0; k < step->domain.rank; k++)
        volume *= (double)tn_size_in(frame, step->domain.at[k]);
    return tn_rung_at(rungs, volume);
}

const char *tn_cuda_label_at(const tn_step *step, const int64_t *symbols) {
    const tn_dispatch *dispatch = step->code;
    return dispatch->routines[tn_rung_for(&dispatch->rungs, step, symbols)]->candidate.label;
}

void tn_cuda_launch(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    if (tn_is_patching((tn_cuda_queue *)queue) && ((tn_cuda_queue *)queue)->script->failed) return;
    const tn_dispatch *dispatch = step->code;
    const tn_pacing *pacing = step->outputs.items[0]->fixed ? NULL : dispatch->pacing;
    tn_pace pace =
        pacing ? pacing->paces[rung_in(frame, &pacing->rungs, pacing->lead)] : TN_PACE_PLAIN;
    tn_cue cue = tn_cue_for(pace, dispatch->next_weights, frame);
    // What fits L2 with room to spare is all there, and is better kept.
    if (dispatch->course &&
        tn_size_in(frame, dispatch->traffic) > ((tn_cuda_queue *)queue)->device->cache_bytes / 4)
        cue.course = dispatch->course;
    tn_launch_routine((tn_cuda_queue *)queue,
                      dispatch->routines[rung_in(frame, &dispatch->rungs, step)], frame, cue);
}
