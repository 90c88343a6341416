// The reference back end interprets a plan's expressions, one element at a time. Each node
// remembers its last value and when the axes it depends on last changed, so shared and
// loop-invariant parts are evaluated once. Sums of floats run in float64.
#include "backend/backend.h"
#include "backend/host/primitives.h"
#include "backend/reference/product.h"

typedef struct instruction {
    tn_expr *expr;
    int *args;
} instruction;

// For a matmul, `body` and `offset` are its operands' offsets.
typedef struct code {
    TN_VECTOR(instruction) instructions;
    int body, offset;
} code;

typedef struct cell {
    tn_scalar value;
    uint64_t time; // 0 if it has none
} cell;

typedef struct machine {
    const code *code;
    const tn_frame *frame;
    volatile tn_fault *fault;
    cell *cells;
    cell axes[64];
    uint64_t clock;
} machine;

static bool is_interpreted(const tn_step *step) {
    return step->primitive == TN_MAP_NODE || step->primitive == TN_SCATTER_NODE ||
           step->primitive == TN_MATMUL_NODE;
}

// ---- Compiling ----

static int add_instruction(code *c, tn_table *places, tn_expr *x) {
    tn_arena *arena = places->arena;
    const int *known = tn_pointer_get(places, x);
    if (known) return *known;
    instruction made = {x, TN_NEW(arena, int, x->count)};
    for (int i = 0; !tn_is_symbolic(x) && i < x->count; i++)
        made.args[i] = add_instruction(c, places, x->args[i]);
    tn_pointer_set(places, x, TN_COPY(arena, int, &c->instructions.count, 1));
    TN_PUSH(arena, c->instructions, made);
    return c->instructions.count - 1;
}

static void compile_step(tn_ir *ir, tn_step *step) {
    code *c = TN_NEW(ir->arena, code, 1);
    tn_table places = {.arena = ir->arena};
    bool is_matmul = step->primitive == TN_MATMUL_NODE;
    tn_dim offset = is_matmul ? step->views[1].offset : step->offset;
    c->body = add_instruction(c, &places, is_matmul ? step->views[0].offset : step->body);
    if (offset) c->offset = add_instruction(c, &places, offset);
    step->code = c;
    step->workspace = tn_size(ir, c->instructions.count * (int64_t)sizeof(cell));
}

static void compile(tn_device *device, tn_ir *ir, tn_steps steps) {
    (void)device;
    for (int i = 0; i < steps.count; i++) {
        if (is_interpreted(steps.items[i]))
            compile_step(ir, steps.items[i]);
        else
            steps.items[i]->workspace = tn_host_workspace(steps.items[i]);
    }
}

// ---- Interpreting ----

static void set_axis(machine *m, int number, int64_t value) {
    m->axes[number] = (cell){{.integer = value}, ++m->clock};
}

static tn_scalar evaluate(machine *m, int place);

static tn_scalar evaluate_reduce(machine *m, const instruction *in) {
    tn_expr *x = in->expr;
    tn_op combine = (tn_op)x->detail;
    int number = x->args[0]->detail;
    int64_t extent = evaluate(m, m->code->instructions.items[in->args[0]].args[0]).integer;
    int64_t outer = m->axes[number].value.integer;
    tn_type type = tn_is_float(x->type) ? TN_FLOAT64 : x->type;
    tn_scalar total = tn_identity_value(combine, type);
    for (int64_t k = 0; k < extent; k++) {
        set_axis(m, number, k);
        total = tn_apply_arithmetic(combine, type, total, evaluate(m, in->args[1]));
    }
    set_axis(m, number, outer);
    if (x->type == TN_FLOAT32) total.real = (float)total.real;
    return total;
}

static tn_scalar evaluate_checked(machine *m, const instruction *in) {
    int64_t index = evaluate(m, in->args[0]).integer, extent = evaluate(m, in->args[1]).integer;
    if (index >= -extent && index < extent)
        return (tn_scalar){.integer = index < 0 ? index + extent : index};
    if (!m->fault->origin)
        *m->fault = (tn_fault){in->expr->origin ? in->expr->origin->id + 1 : -1, index, extent};
    return (tn_scalar){0};
}

static tn_scalar compute(machine *m, const instruction *in) {
    tn_expr *x = in->expr;
    if (tn_is_symbolic(x)) return tn_evaluate(x, m->frame->symbols);
    tn_scalar args[3];
    uint64_t total = x->op == TN_SUM ? x->constant.raw[0] : 1;
    switch (x->op) {
    case TN_REDUCE: return evaluate_reduce(m, in);
    case TN_CHECKED: return evaluate_checked(m, in);
    case TN_CHOOSE: return evaluate(m, in->args[evaluate(m, in->args[0]).integer ? 1 : 2]);
    case TN_LOAD_AT:
        return tn_read_element(x->value->storage, m->frame->buffers[x->value->buffer],
                               evaluate(m, in->args[0]).integer);
    case TN_SUM:
    case TN_PRODUCT:
        for (int i = 0; i < x->count; i++) {
            uint64_t value = evaluate(m, in->args[i]).raw[0];
            total = x->op == TN_SUM ? total + (uint64_t)x->factors[i] * value : total * value;
        }
        return (tn_scalar){.integer = (int64_t)total};
    default:
        for (int i = 0; i < x->count; i++) args[i] = evaluate(m, in->args[i]);
        return tn_apply(x, args);
    }
}

static tn_scalar evaluate(machine *m, int place) {
    const instruction *in = &m->code->instructions.items[place];
    if (in->expr->op == TN_AXIS) return m->axes[in->expr->detail].value;
    cell *c = &m->cells[place];
    bool fresh = c->time;
    for (uint64_t axes = in->expr->axes; fresh && axes; axes &= axes - 1)
        fresh = m->axes[__builtin_ctzll(axes)].time < c->time;
    if (!fresh) {
        c->value = compute(m, in);
        c->time = ++m->clock;
    }
    return c->value;
}

// Moves to the domain's next index. False after the last.
static bool advance(machine *m, int rank, const int64_t *extents) {
    for (int k = rank - 1; k >= 0; k--) {
        int64_t next = m->axes[k].value.integer + 1;
        set_axis(m, k, next < extents[k] ? next : 0);
        if (next < extents[k]) return true;
    }
    return false;
}

static void run_elements(machine *m, const tn_step *step, const int64_t *extents) {
    const tn_value *output = step->outputs.items[0];
    void *data = m->frame->buffers[output->buffer];
    int64_t next = 0;
    do {
        int64_t offset = step->offset ? evaluate(m, m->code->offset).integer : next++;
        if (offset < 0) continue;
        tn_scalar value = evaluate(m, m->code->body);
        if (step->offset && step->node->combine != TN_GIVEN)
            value = tn_apply_arithmetic(step->node->combine, step->body->type,
                                        tn_read_element(output->storage, data, offset), value);
        tn_write_element(output->storage, data, offset, value);
    } while (advance(m, step->domain.rank, extents));
}

static void run_matmul(machine *m, const tn_step *step, const int64_t *extents, tn_pool *pool) {
    do {
        tn_reference_product(pool, step, m->frame, evaluate(m, m->code->body).integer,
                             evaluate(m, m->code->offset).integer,
                             m->axes[0].value.integer * extents[1] * extents[2]);
    } while (advance(m, 1, extents));
}

static void launch(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    queue->launches++;
    if (!is_interpreted(step)) {
        tn_run_host_primitive(step, frame, queue->device->pool);
        return;
    }
    machine m = {
        .code = step->code, .frame = frame, .fault = queue->fault, .cells = frame->workspace};
    for (int i = 0; i < m.code->instructions.count; i++) m.cells[i].time = 0;
    int64_t extents[TN_MAX_RANK] = {0};
    for (int k = 0; k < step->domain.rank; k++)
        extents[k] = tn_evaluate_size(step->domain.at[k], frame->symbols);
    if (step->primitive == TN_MATMUL_NODE)
        run_matmul(&m, step, extents, queue->device->pool);
    else
        run_elements(&m, step, extents);
}

static tn_device *open_device(tn_arena *arena, const tn_device *common) {
    tn_device *device = TN_COPY(arena, tn_device, common, 1);
    device->name = "the reference interpreter";
    device->target =
        (tn_target){.matmul_types = TN_TYPE_BIT(TN_FLOAT16) | TN_TYPE_BIT(TN_BFLOAT16) |
                                    TN_TYPE_BIT(TN_FLOAT32) | TN_TYPE_BIT(TN_FLOAT64),
                    .alignment = 1,
                    .parallelism = 1};
    return device;
}

static tn_queue *open_queue(tn_arena *arena, tn_device *device) {
    tn_queue queue = {.device = device, .fault = TN_NEW(arena, tn_fault, 1)};
    return TN_COPY(arena, tn_queue, &queue, 1);
}

const tn_backend tn_reference_backend = {.name = "reference",
                                         .open = open_device,
                                         .open_queue = open_queue,
                                         .compile = compile,
                                         .launch = launch};
