// The reference back end interprets a plan's expressions. Each node remembers its last value and
// when the axes it depends on last changed, so shared and loop-invariant parts are evaluated once.
// Where no reduce lies within, a node is evaluated for a run of positions along one axis before the
// next node is. Sums of floats run in float64, in the order of their terms.
#include "backend/backend.h"
#include "backend/host/primitives.h"
#include "backend/reference/elements.h"
#include "backend/reference/product.h"

// A longer expression goes an element at a time, since each node takes the room of a run.
enum { RUN = 128, LEAST_RUN = 8, MOST_RUN_INSTRUCTIONS = 512 };

typedef struct instruction {
    tn_expr *expr;
    int *args;
} instruction;

// For a matmul, `body` and `offset` are its operands' offsets.
typedef struct code {
    TN_VECTOR(instruction) instructions;
    int body, offset;
    bool has_runs;
} code;

typedef struct cell {
    tn_scalar value;
    uint64_t time; // 0 if it has none
} cell;

typedef struct run {
    tn_scalar values[RUN];
    uint64_t time;
} run;

typedef struct machine {
    const code *code;
    const tn_frame *frame;
    volatile tn_fault *fault;
    cell *cells;
    run *runs;         // one for each instruction, or NULL
    int along, length; // the run's axis, which stands at its first position, and its length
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
    c->has_runs = step->primitive == TN_MAP_NODE && c->instructions.count <= MOST_RUN_INSTRUCTIONS;
    size_t each = sizeof(cell) + (c->has_runs ? sizeof(run) : 0);
    step->workspace = tn_size(ir, c->instructions.count * (int64_t)each);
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

static void set_run(machine *m, int number, int64_t first, int64_t extent) {
    set_axis(m, number, first);
    m->along = number;
    m->length = extent - first < RUN ? (int)(extent - first) : RUN;
}

static bool is_fresh(const machine *m, tn_expr *x, uint64_t time) {
    for (uint64_t axes = x->axes; time && axes; axes &= axes - 1)
        if (m->axes[__builtin_ctzll(axes)].time >= time) return false;
    return time;
}

static tn_scalar evaluate(machine *m, int place);
static tn_scalars evaluate_run(machine *m, int place);

static tn_scalar evaluate_reduce(machine *m, const instruction *in) {
    tn_expr *x = in->expr;
    tn_op combine = (tn_op)x->detail;
    int number = x->args[0]->detail;
    int64_t extent = evaluate(m, m->code->instructions.items[in->args[0]].args[0]).integer;
    int64_t outer = m->axes[number].value.integer;
    tn_type type = tn_is_float(x->type) ? TN_FLOAT64 : x->type;
    tn_scalar total = tn_identity_value(combine, type);
    bool by_runs = m->runs && extent >= LEAST_RUN && !(x->args[1]->holds & TN_HAS_REDUCE);
    for (int64_t k = 0; by_runs && k < extent; k += RUN) {
        set_run(m, number, k, extent);
        tn_scalars terms = evaluate_run(m, in->args[1]);
        total = tn_combine_each(combine, type, total, terms, m->length);
    }
    for (int64_t k = 0; !by_runs && k < extent; k++) {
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
    if (!is_fresh(m, in->expr, c->time)) {
        c->value = compute(m, in);
        c->time = ++m->clock;
    }
    return c->value;
}

// ---- Runs ----

static void compute_one_by_one(machine *m, int place, tn_scalar *values) {
    cell first = m->axes[m->along];
    for (int i = 0; i < m->length; i++) {
        set_axis(m, m->along, first.value.integer + i);
        values[i] = evaluate(m, place);
    }
    m->axes[m->along] = first; // with its time, so that the other nodes' runs stay fresh
}

static void compute_choice(machine *m, int place, tn_scalar *values) {
    const instruction *in = &m->code->instructions.items[place];
    tn_scalars tests = evaluate_run(m, in->args[0]);
    int passed = 0, length = m->length;
    for (int i = 0; i < length; i++) passed += tests.at[i * tests.step].integer != 0;
    if (passed && passed < length) {
        compute_one_by_one(m, place, values);
        return;
    }
    tn_scalars chosen = evaluate_run(m, in->args[passed ? 1 : 2]);
    for (int i = 0; i < length; i++) values[i] = chosen.at[i * chosen.step];
}

static void compute_polynomial(machine *m, const instruction *in, tn_scalar *values) {
    tn_expr *x = in->expr;
    bool is_sum = x->op == TN_SUM;
    uint64_t shared = is_sum ? x->constant.raw[0] : 1;
    const tn_scalar *so_far = NULL;
    for (int k = 0; k < x->count; k++) {
        if (x->args[k]->axes & TN_AXIS_BIT(m->along)) continue;
        uint64_t value = evaluate(m, in->args[k]).raw[0];
        shared = is_sum ? shared + (uint64_t)x->factors[k] * value : shared * value;
    }
    for (int k = 0, length = m->length; k < x->count; k++) {
        if (!(x->args[k]->axes & TN_AXIS_BIT(m->along))) continue;
        tn_scalars terms = evaluate_run(m, in->args[k]);
        uint64_t factor = is_sum ? (uint64_t)x->factors[k] : 1;
        for (int i = 0; i < length; i++) {
            uint64_t total = so_far ? so_far[i].raw[0] : shared, value = terms.at[i].raw[0];
            values[i].raw[0] = is_sum ? total + factor * value : total * value;
        }
        so_far = values;
    }
}

static void compute_run(machine *m, int place, tn_scalar *values) {
    const instruction *in = &m->code->instructions.items[place];
    tn_expr *x = in->expr;
    tn_scalars args[3];
    int64_t first = m->axes[m->along].value.integer;
    int length = m->length;
    switch (x->op) {
    case TN_AXIS:
        for (int i = 0; i < length; i++) values[i].integer = first + i;
        break;
    case TN_CHECKED: compute_one_by_one(m, place, values); break;
    case TN_CHOOSE: compute_choice(m, place, values); break;
    case TN_LOAD_AT:
        tn_read_elements(x->value->storage, m->frame->buffers[x->value->buffer],
                         evaluate_run(m, in->args[0]).at, values, length);
        break;
    case TN_SUM:
    case TN_PRODUCT: compute_polynomial(m, in, values); break;
    default:
        for (int i = 0; i < x->count; i++) args[i] = evaluate_run(m, in->args[i]);
        tn_apply_to_each(x, args, values, length);
    }
}

static tn_scalars evaluate_run(machine *m, int place) {
    tn_expr *x = m->code->instructions.items[place].expr;
    run *r = &m->runs[place];
    if (!(x->axes & TN_AXIS_BIT(m->along))) {
        r->values[0] = evaluate(m, place);
        r->time = 0;
        return (tn_scalars){r->values, 0};
    }
    if (!is_fresh(m, x, r->time)) {
        compute_run(m, place, r->values);
        r->time = ++m->clock;
    }
    return (tn_scalars){r->values, 1};
}

// ---- Steps ----

// Moves to the domain's next index, by whole runs along `along` unless that is -1. False after the
// last.
static bool advance(machine *m, int rank, const int64_t *extents, int along) {
    for (int k = rank - 1; k >= 0; k--) {
        int64_t next = m->axes[k].value.integer + (k == along ? RUN : 1);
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
    } while (advance(m, step->domain.rank, extents, -1));
}

// The last axis that is long, or else the longest. Indices are checked in the elements' order.
static int run_axis(const tn_step *step, const int64_t *extents) {
    int best = step->domain.rank - 1;
    for (int k = best - 1; k >= 0 && !(step->body->holds & TN_HAS_CHECK); k--)
        if (extents[best] < RUN / 4 && extents[k] > extents[best]) best = k;
    return best;
}

static void run_runs(machine *m, const tn_step *step, const int64_t *extents) {
    const tn_value *output = step->outputs.items[0];
    int rank = step->domain.rank, along = run_axis(step, extents);
    int64_t stride = 1;
    for (int k = along + 1; k < rank; k++) stride *= extents[k];
    do {
        int64_t offset = 0;
        for (int k = 0; k < rank; k++) offset = offset * extents[k] + m->axes[k].value.integer;
        set_run(m, along, m->axes[along].value.integer, extents[along]);
        tn_write_elements(output->storage, m->frame->buffers[output->buffer], offset, stride,
                          evaluate_run(m, m->code->body), m->length);
    } while (advance(m, rank, extents, along));
}

static void run_matmul(machine *m, const tn_step *step, const int64_t *extents, tn_pool *pool) {
    do {
        tn_reference_product(pool, step, m->frame, evaluate(m, m->code->body).integer,
                             evaluate(m, m->code->offset).integer,
                             m->axes[0].value.integer * extents[1] * extents[2]);
    } while (advance(m, 1, extents, -1));
}

static void launch(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    queue->launches++;
    if (!is_interpreted(step)) {
        tn_run_host_primitive(step, frame, queue->device->pool);
        return;
    }
    machine m = {
        .code = step->code, .frame = frame, .fault = queue->fault, .cells = frame->workspace};
    int count = m.code->instructions.count;
    if (m.code->has_runs) m.runs = (run *)(m.cells + count);
    for (int i = 0; i < count; i++) m.cells[i].time = 0;
    for (int i = 0; m.runs && i < count; i++) m.runs[i].time = 0;
    int64_t extents[TN_MAX_RANK] = {0};
    for (int k = 0; k < step->domain.rank; k++)
        extents[k] = tn_evaluate_size(step->domain.at[k], frame->symbols);
    if (step->primitive == TN_MATMUL_NODE)
        run_matmul(&m, step, extents, queue->device->pool);
    else if (m.runs && !(step->body->holds & TN_HAS_REDUCE))
        run_runs(&m, step, extents);
    else
        run_elements(&m, step, extents);
}

static tn_device *open_device(tn_arena *arena, const tn_device *common) {
    tn_device *device = TN_COPY(arena, tn_device, common, 1);
    device->name = "the reference interpreter";
    device->target = (tn_target){
        .matmul_types = TN_TYPE_BIT(TN_FLOAT16) | TN_TYPE_BIT(TN_BFLOAT16) |
                        TN_TYPE_BIT(TN_FLOAT32) | TN_TYPE_BIT(TN_FLOAT64) | TN_TYPE_BIT(TN_INT32),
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
