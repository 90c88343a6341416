// Fits a step to what a library can do. Kernels before the call put operands into a form that it
// takes, and one after it finishes any epilogue beyond a bias, a residual and a ReLU.
#include "backend/cuda/codes.h"
#include "backend/cuda/library.h"
#include "schedule/steps.h"

enum { CALLER_ALIGNMENT = 16 };

// With so many rows, it can pay to unpack packed weights into the workspace at every run.
enum { ROWS_WORTH_UNPACKING = 256 };
// The workspace is held at fewer rows too, so where they vary, the weights are at most so many.
enum { MOST_UNPACKED_WEIGHTS = 1 << 27 };

// A candidate in the making.
typedef struct draft {
    const tn_gpu *gpu;
    tn_ir *ir;
    tn_library_call call;
    tn_kernel kernels[4];
    int kernel_count;
} draft;

static tn_value *new_temporary(draft *d, tn_type type, tn_dims shape) {
    tn_value *value = tn_new_value(d->ir, type, shape);
    tn_add_temporary(&d->call.temporaries, value);
    return value;
}

// A temporary that a kernel fills, before the call, from the source at `offset` over
// tn_axes(shape).
static tn_value *gather(draft *d, tn_type type, tn_dims shape, tn_value *source, tn_dim offset) {
    tn_arena *arena = d->ir->arena;
    tn_value *value = new_temporary(d, type, shape);
    tn_step *map = TN_NEW(arena, tn_step, 1);
    *map = (tn_step){.primitive = TN_MAP_NODE,
                     .node = d->call.step->node,
                     .domain = shape,
                     .body = tn_load_at(source, offset),
                     .wide = d->call.step->wide};
    TN_PUSH(arena, map->outputs, value);
    TN_PUSH(arena, map->reads, source);
    d->kernels[d->kernel_count++] = tn_cuda_map_kernel(d->gpu, map);
    d->call.leading++;
    return value;
}

static void add_unpacked_weights(draft *d) {
    const tn_step *step = d->call.step;
    tn_value *weights =
        new_temporary(d, step->views[0].value->storage, TN_DIMS(step->domain.at[2], step->depth));
    d->kernels[d->kernel_count++] = tn_unpacking_kernel(step, weights);
    d->call.leading++;
    d->call.batch_strides[1] = tn_size(d->ir, 0);
    d->call.views[1] = (tn_view){weights, tn_size(d->ir, 0), {tn_size(d->ir, 1), step->depth}};
}

// A library needs a batch's matrices evenly spaced. Others, such as attention's heads, are copied.
static void add_matmul_operand(draft *d, int operand) {
    const tn_step *step = d->call.step;
    tn_view view = step->views[operand];
    tn_dim zero = tn_size(d->ir, 0), batch = step->domain.at[0];
    tn_dim stride = view.offset->axes ? tn_stride(view.offset, tn_axis(0, batch)) : zero;
    if (stride) {
        view.offset = tn_substitute(view.offset, TN_DIMS(zero));
    } else {
        tn_dim extents[2] = {step->domain.at[1], step->domain.at[2]};
        extents[1 - operand] = step->depth;
        int inner = tn_is(view.strides[1], 1), outer = 1 - inner;
        tn_dims shape = TN_DIMS(batch, extents[outer], extents[inner]), axes = tn_axes(shape);
        tn_dim within = tn_add(tn_multiply(axes.at[1], view.strides[outer]),
                               tn_multiply(axes.at[2], view.strides[inner]));
        view.value = gather(d, view.value->storage, shape, view.value, tn_add(view.offset, within));
        view.offset = zero;
        view.strides[outer] = extents[inner];
        view.strides[inner] = tn_size(d->ir, 1);
        stride = tn_multiply(extents[0], extents[1]);
    }
    d->call.views[operand] = view;
    d->call.batch_strides[operand] = stride;
}

static tn_dim dense_offset(tn_ir *ir, const tn_step *step) {
    return tn_flatten(ir, tn_axes(step->domain), step->domain);
}

// Whether the epilogue is no more than max(sum + residual, 0); if so, it goes into the call.
static bool absorb_epilogue(draft *d) {
    const tn_step *step = d->call.step;
    tn_expr *x = step->body;
    if (!x) return true;
    if (x->op == TN_MAX && (tn_is(x->args[0], 0) || tn_is(x->args[1], 0))) {
        d->call.relu = true;
        x = x->args[tn_is(x->args[0], 0)];
    }
    if (x->op == TN_ADD) {
        int sum = x->args[1]->op == TN_GIVEN;
        tn_expr *other = x->args[1 - sum];
        if (other->op != TN_LOAD_AT || other->value->storage != step->outputs.items[0]->storage ||
            other->args[0] != dense_offset(d->ir, step))
            return false;
        d->call.residual = other->value;
        x = x->args[sum];
    }
    return x->op == TN_GIVEN;
}

// Sums of codes, and those that the user keeps in float32, may be too large for their operands'
// type.
static bool has_wide_sums(const tn_step *step) {
    return tn_type_bits(step->node->outputs.items[0]->storage) >
           tn_type_bits(step->views[0].value->storage);
}

static bool writes_directly(const tn_library_call *call) {
    tn_type input = call->views[0].value->storage, output = call->step->outputs.items[0]->storage;
    if (tn_is_gated(call->step->node)) return false;
    return (output == input && !has_wide_sums(call->step)) ||
           (tn_kind_of(call->library)->widens && tn_type_bits(input) == 16 && output == TN_FLOAT32);
}

// Leaves the bias, the epilogue and any change of type to a kernel.
static void add_epilogue_kernel(draft *d) {
    const tn_step *step = d->call.step;
    tn_type input = d->call.views[0].value->storage, type = tn_compute_type(input);
    tn_expr *given = tn_given(d->ir, type), *sum = given;
    if (!writes_directly(&d->call)) {
        bool widens = tn_kind_of(d->call.library)->widens && !tn_is_gated(step->node);
        tn_value *sums = new_temporary(d, widens ? type : input, step->domain);
        d->call.output = sums;
        sum = tn_load_at(sums, dense_offset(d->ir, step));
    }
    if (step->bias)
        sum = tn_add(sum, tn_cast(tn_load_at(step->bias, tn_axes(step->domain).at[2]), type));
    tn_expr *epilogue = sum;
    if (step->body)
        epilogue = tn_replace(step->body, tn_given(d->ir, TN_FLOAT32), tn_cast(sum, TN_FLOAT32));
    if (epilogue != given)
        d->kernels[d->kernel_count++] =
            tn_cuda_map_kernel(d->gpu, tn_epilogue_as_map(step, epilogue));
}

static void offer(const draft *d, const char *form, int ranks, tn_candidates *candidates) {
    tn_arena *arena = d->ir->arena;
    for (int rank = 0; rank < ranks; rank++) {
        tn_library_call *call = TN_COPY(arena, tn_library_call, &d->call, 1);
        call->rank = rank;
        tn_candidate candidate = {
            .label = tn_format(arena, "%s #%d%s", tn_kind_of(call->library)->name, rank + 1, form),
            .library = call,
            .workspace = call->temporaries.bytes,
            .temporaries = call->temporaries,
            .least_rows = call->step->node->packing.group ? ROWS_WORTH_UNPACKING / 2 : 0,
        };
        for (int i = 0; i < d->kernel_count; i++) TN_PUSH(arena, candidate.kernels, d->kernels[i]);
        TN_PUSH(arena, *candidates, candidate);
    }
}

// Most of the libraries' kernels take a bias only in the output's type.
static void offer_fused(draft d, int ranks, tn_candidates *candidates) {
    tn_value *bias = d.call.step->bias;
    tn_type type = d.call.output->storage;
    if (bias && type != bias->storage) {
        draft converted = d;
        tn_dims shape = TN_DIMS(d.call.step->domain.at[2]);
        converted.call.bias = gather(&converted, type, shape, bias, tn_axes(shape).at[0]);
        offer(&converted, " with a converted bias", ranks, candidates);
    }
    d.call.bias = bias;
    offer(&d, "", ranks, candidates);
}

static bool may_pay_to_unpack(const tn_step *step) {
    tn_dim rows = step->domain.at[1], weights = tn_multiply(step->depth, step->domain.at[2]);
    if (weights->high < 1) return false;
    return rows->low >= ROWS_WORTH_UNPACKING ||
           (rows->high >= ROWS_WORTH_UNPACKING && weights->high <= MOST_UNPACKED_WEIGHTS);
}

void tn_library_candidates(tn_cuda_device *device, const tn_step *step, tn_candidates *candidates) {
    tn_library *library = tn_library_for(device, step->primitive);
    bool unpacks = step->node->packing.group;
    if (!library || step->parts.count || tn_has_slices(step->node) ||
        (step->node->panel && !unpacks) || (unpacks && !may_pay_to_unpack(step)) ||
        tn_multiplies_codes(step->node) || (has_wide_sums(step) && !tn_kind_of(library)->widens))
        return;
    tn_ir *ir = step->outputs.items[0]->ir;
    draft plain = {&device->gpu, ir,
                   .call = {.library = library,
                            .step = step,
                            .output = step->outputs.items[0],
                            .temporaries.bytes = tn_size(ir, 0)}};
    for (int i = 0; i < 2; i++) {
        if (unpacks && i == 1)
            add_unpacked_weights(&plain);
        else if (step->primitive == TN_MATMUL_NODE)
            add_matmul_operand(&plain, i);
        else
            plain.call.views[i] =
                i ? (tn_view){step->views[1].value, .offset = tn_size(ir, 0)} : step->views[0];
    }

    int ranks = tn_kind_of(library)->ranks;
    draft fused = plain;
    if (writes_directly(&fused.call) && absorb_epilogue(&fused)) {
        offer_fused(fused, ranks, candidates);
        if (!step->bias && !step->body) return;
        ranks = 1;
    }
    add_epilogue_kernel(&plain);
    offer(&plain, " and an epilogue", ranks, candidates);
}

static int64_t measure(tn_problem *problem, tn_dim x, const int64_t *symbols) {
    if (x->holds & TN_HAS_SYMBOL) problem->varies = true;
    return tn_evaluate_size(x, symbols);
}

static void describe_matmul(tn_problem *problem, const tn_library_call *call,
                            const int64_t *symbols) {
    const tn_step *step = call->step;
    problem->matmul.batch = measure(problem, step->domain.at[0], symbols);
    problem->matmul.rows = measure(problem, step->domain.at[1], symbols);
    problem->matmul.columns = measure(problem, step->domain.at[2], symbols);
    problem->matmul.depth = measure(problem, step->depth, symbols);
    for (int i = 0; i < 2; i++) {
        const tn_view *view = &call->views[i];
        problem->matmul.strides[i][0] = measure(problem, call->batch_strides[i], symbols);
        problem->matmul.strides[i][1] = measure(problem, view->strides[0], symbols);
        problem->matmul.strides[i][2] = measure(problem, view->strides[1], symbols);
        int64_t bits = CALLER_ALIGNMENT | measure(problem, view->offset, symbols) *
                                              (tn_type_bits(view->value->storage) / 8);
        problem->matmul.alignment[i] = bits & -bits;
    }
}

static void describe_conv(tn_problem *problem, const tn_step *step, const int64_t *symbols) {
    const tn_node *node = step->node;
    problem->conv.pitch = measure(problem, step->views[0].strides[0], symbols);
    for (int i = 0; i < 4; i++) {
        problem->conv.input[i] = measure(problem, node->inputs.items[0]->shape.at[i], symbols);
        problem->conv.weights[i] = measure(problem, node->inputs.items[1]->shape.at[i], symbols);
        problem->conv.output[i] = measure(problem, node->outputs.items[0]->shape.at[i], symbols);
    }
    for (int i = 0; i < 2; i++) {
        problem->conv.padding[i] = measure(problem, node->sizes.items[i], symbols);
        problem->conv.stride[i] = node->window.stride[i];
        problem->conv.dilation[i] = node->window.dilation[i];
    }
}

tn_problem tn_call_problem(const tn_library_call *call, const int64_t *symbols) {
    tn_problem problem = {
        .input_type = call->views[0].value->storage,
        .output_type = call->output->storage,
        .bias_type = call->bias ? call->bias->storage : TN_UNDEFINED,
        .residual = call->residual != NULL,
        .relu = call->relu,
        .rank = call->rank,
        .workspace_limit = tn_kind_of(call->library)->workspace_limit,
    };
    if (call->step->primitive == TN_MATMUL_NODE)
        describe_matmul(&problem, call, symbols);
    else
        describe_conv(&problem, call->step, symbols);
    return problem;
}

static char *address(const tn_library_call *call, const tn_value *value, const tn_frame *frame) {
    return value ? tn_address_among(&call->temporaries, value, frame) : NULL;
}

tn_operands tn_call_operands(const tn_library_call *call, const tn_frame *frame) {
    tn_operands operands = {.bias = address(call, call->bias, frame),
                            .residual = address(call, call->residual, frame),
                            .output = address(call, call->output, frame)};
    for (int i = 0; i < 2; i++) {
        const tn_view *view = &call->views[i];
        operands.inputs[i] =
            address(call, view->value, frame) +
            tn_type_bytes(view->value->storage, tn_evaluate_size(view->offset, frame->symbols));
    }
    if (frame->workspace)
        operands.workspace =
            (char *)frame->workspace + tn_evaluate_size(call->temporaries.bytes, frame->symbols);
    return operands;
}
