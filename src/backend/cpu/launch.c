// Turns a step, at a run's sizes and addresses, into a call of a generated kernel or of the
// library's.
#include "backend/cpu/attention.h"
#include "backend/cpu/depthwise.h"
#include "backend/cpu/step_code.h"
#include "backend/cpu/winograd.h"
#include "backend/host/primitives.h"

typedef struct launch {
    const tn_step *step;
    const tn_cpu_code *code;
    const tn_frame *frame;
    const tn_slot *slots;
    tn_workers workers;
    const tn_code_set *codes; // if the step multiplies codes
} launch;

static int64_t size_of(const launch *l, tn_dim x) {
    return x ? tn_evaluate_size(x, l->frame->symbols) : 0;
}

static void *address_of(const launch *l, const tn_value *value) {
    return value ? l->frame->buffers[value->buffer] : NULL;
}

typedef struct kernel_job {
    tn_cpu_kernel *kernel;
    const launch *launch;
    int64_t units, tasks;
} kernel_job;

static void run_kernel_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const kernel_job *job = argument;
    tn_range units = tn_task_units(&job->launch->workers, job->units, job->tasks, task);
    job->kernel(job->launch->slots, units.first, units.end);
}

static void launch_kernel(const launch *l) {
    const tn_cpu_code *code = l->code;
    kernel_job job = {(tn_cpu_kernel *)code->functions[TN_CPU_BODY], l, size_of(l, code->units), 0};
    // Moving an element takes about as long as a matmul's 16 multiply-adds, and an instruction
    // as 2.
    double work = (double)size_of(l, code->elements) * (16 + 2.0 * code->cost);
    job.tasks = tn_task_count(&l->workers, job.units, work);
    tn_parallel(l->workers.pool, job.tasks, run_kernel_task, &job);
}

static tn_matrices matrices_of(const launch *l, int number) {
    const tn_view *view = &l->step->views[number];
    return (tn_matrices){address_of(l, view->value),
                         (tn_batch_offset *)l->code->functions[TN_CPU_OFFSET + number],
                         size_of(l, view->strides[0]), size_of(l, view->strides[1])};
}

static tn_product_output output_of(const launch *l) {
    const tn_value *output = l->step->outputs.items[0];
    return (tn_product_output){
        .bias = address_of(l, l->step->bias),
        .epilogue = (tn_tile_epilogue *)l->code->functions[TN_CPU_BODY],
        .dense = address_of(l, output),
        .streams = {tn_type_bits(output->storage) == 32 ? address_of(l, output) : NULL,
                    address_of(l, l->code->residual)}};
}

static void launch_matmul(const launch *l, tn_cpu_queue *queue) {
    const tn_step *step = l->step;
    tn_cpu_matmul matmul = {
        .batches = size_of(l, step->domain.at[0]),
        .rows = size_of(l, step->domain.at[1]),
        .columns = size_of(l, step->domain.at[2]),
        .depth = size_of(l, step->depth),
        .a = matrices_of(l, 0),
        .b = matrices_of(l, 1),
        .packed = step->node->panel != 0,
        .codes = l->codes,
        .packing = step->node->packing,
        .output = output_of(l),
        .arguments = l->slots,
    };
    matmul.backwards = queue->backwards = queue->weights == matmul.b.base && !queue->backwards;
    queue->weights = matmul.b.base;
    if (l->codes) {
        matmul.depth /= 4;
        matmul.a.row_stride /= 4;
        matmul.b.column_stride /= 4;
    }
    if (matmul.packing.fixed_point) {
        matmul.fixed_point = ((const tn_cpu_device *)queue->common.device)->codes->fixed_point;
        matmul.records = tn_scratch_of(&l->workers, tn_pool_size(l->workers.pool));
    }
    tn_run_matmul(&l->workers, &matmul);
}

static tn_conv_axis conv_axis(const launch *l, int axis) {
    const tn_node *node = l->step->node;
    return (tn_conv_axis){
        .input = size_of(l, node->inputs.items[0]->shape.at[1 + axis]),
        .output = size_of(l, node->outputs.items[0]->shape.at[1 + axis]),
        .window = node->window.size[axis],
        .stride = node->window.stride[axis],
        .dilation = node->window.dilation[axis],
        .padding = size_of(l, node->sizes.items[axis]),
    };
}

static void launch_conv(const launch *l) {
    const tn_step *step = l->step;
    const tn_dims *shape = &step->node->inputs.items[0]->shape;
    bool is_depthwise = step->node->panel && step->node->window.groups > 1;
    tn_cpu_conv conv = {
        .images = size_of(l, shape->at[0]),
        .channels = size_of(l, shape->at[3]) / (l->codes && !is_depthwise ? 4 : 1),
        .filters = size_of(l, step->domain.at[2]),
        .height = conv_axis(l, 0),
        .width = conv_axis(l, 1),
        .x = address_of(l, step->views[0].value),
        .weights = address_of(l, step->views[1].value),
        .packed = step->node->panel != 0,
        .groups = step->node->window.groups,
        .codes = l->codes,
        .output = output_of(l),
        .arguments = l->slots,
    };
    if (is_depthwise) {
        tn_run_depthwise(&l->workers, &conv);
    } else if (step->node->spread && tn_suits_winograd(&conv)) {
        conv.weights = (const tn_loose_float *)conv.weights +
                       tn_whole_pieces(conv.filters, l->workers.isa->panel) * 9 * conv.channels;
        tn_run_winograd(&l->workers, &conv);
    } else {
        tn_run_conv(&l->workers, &conv);
    }
}

static void launch_attention(const launch *l) {
    const tn_step *step = l->step;
    tn_cpu_attention attention = {
        .batches = size_of(l, step->domain.at[0]),
        .queries = size_of(l, step->domain.at[1]),
        .keys = size_of(l, step->domain.at[2]),
        .depth = size_of(l, step->depth),
        .width = size_of(l, step->width),
        .q = matrices_of(l, 0),
        .k = matrices_of(l, 1),
        .v = matrices_of(l, 2),
        .output = matrices_of(l, 3),
        .tables = {matrices_of(l, TN_FIRST_TABLE_VIEW), matrices_of(l, TN_FIRST_TABLE_VIEW + 1)},
        .sinks = address_of(l, step->bias),
        .sink_count = step->bias ? size_of(l, tn_sink_count(step->node)) : 0,
        .score = (tn_score_map *)l->code->functions[TN_CPU_BODY],
        .span = (tn_span_of_query *)l->code->functions[TN_CPU_SPAN],
        .zero_masked_rows = step->node->zero_empty_rows,
        .arguments = l->slots,
    };
    tn_run_attention(&l->workers, &attention);
}

void tn_cpu_launch(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    const tn_cpu_code *code = step->code;
    const tn_cpu_device *device = (const tn_cpu_device *)queue->device;
    tn_slot slots[code->signature.count];
    tn_fill_slots(&code->signature, frame, queue->fault, slots);
    launch l = {
        step,
        code,
        frame,
        slots,
        {device->isa, device->common.pool, frame->workspace, code->scratch_size, code->matrices},
        code->takes_codes ? device->codes : NULL};
    queue->launches++;
    if (code->units) {
        launch_kernel(&l);
        return;
    }
    switch (step->primitive) {
    case TN_MATMUL_NODE: launch_matmul(&l, (tn_cpu_queue *)queue); break;
    case TN_CONV_NODE: launch_conv(&l); break;
    case TN_ATTENTION_NODE: launch_attention(&l); break;
    default: tn_run_host_primitive(step, frame, device->common.pool);
    }
}
