#include "engines.h"

#include "base/hash.h"
#include "choices.h"
#include "cli/pool.h"
#include "stand_ins.h"

enum { OPEN_SIZE = 3, MOST_ELEMENTS = 1 << 14 };

bool passes(tn_status status) {
    if (status == TN_INTERNAL) fprintf(stderr, "%s\n", tn_last_error());
    EXPECT(status != TN_INTERNAL);
    return status == TN_OK;
}

tn_runtime_options start_on(tn_device_kind device) {
    renew_allowance();
    return (tn_runtime_options){
        .size = sizeof(tn_runtime_options), .device = device, .threads = 1, .cache = ""};
}

// Gives open dimensions a small size. False if the inputs are large all the same.
static bool choose_shapes(pool *memory, const tn_engine *engine, tn_named_shape *shapes) {
    double total = 0;
    for (int i = 0; i < tn_engine_input_count(engine); i++) {
        const tn_port *port = tn_engine_input(engine, i);
        int rank = port->rank < 0 ? 2 : port->rank;
        int64_t *sizes = pool_allocate(memory, rank, sizeof *sizes);
        double elements = 1;
        for (int k = 0; k < rank; k++) {
            sizes[k] = k < port->rank && port->shape[k] >= 0 ? port->shape[k] : OPEN_SIZE;
            elements *= (double)sizes[k];
        }
        shapes[i] = (tn_named_shape){port->name, rank, sizes};
        total += elements;
    }
    return total <= MOST_ELEMENTS;
}

// Mostly small numbers, with some of those that break things.
static tn_tensor odd_tensor(pool *memory, tn_type type, const tn_named_shape *shape) {
    static const char text[] = "a b,,Ab \xc3\x9f-1.5e9 \xff\xf0\x9f inf";
    int64_t count = tn_element_count(shape->rank, shape->shape);
    void *data = pool_allocate(memory, count < 0 ? 0 : tn_type_bytes(type, count), 1);
    for (int64_t i = 0; i < count; i++) {
        bool odd = one_in(count < 4 ? 2 : 4);
        if (type == TN_STRING) {
            int start = below(sizeof text);
            ((tn_string *)data)[i] = (tn_string){text + start, below((int)sizeof text - start)};
        } else if (tn_is_float(type)) {
            tn_write_element(type, data, i, (tn_scalar){.real = odd ? other_real(1) : below(3)});
        } else if (tn_is_integer(type) || type == TN_BOOL) {
            tn_scalar number = {.integer = odd ? other_integer(1) : below(3)};
            tn_write_element(type, data, i, tn_cast_scalar(TN_INT64, number, type, false));
        }
    }
    return (tn_tensor){type, shape->rank, shape->shape, data, TN_HOST_MEMORY};
}

static void run_and_read(tn_engine *engine, tn_context *context) {
    tn_tensor bound;
    const tn_tensor *tensors;
    renew_allowance();
    bool ran = passes(tn_context_run(context, NULL));
    for (int i = 0, count; ran && i < tn_engine_output_count(engine); i++) {
        const char *name = tn_engine_output(engine, i)->name;
        passes(tn_context_read_output(context, name, &tensors, &count));
        passes(tn_context_output_bound(context, name, &bound));
    }
}

// Once on inputs that suit the model, and once on odd ones.
static void run(tn_engine *engine) {
    pool memory = {0};
    int inputs = tn_engine_input_count(engine);
    tn_named_shape *shapes = pool_allocate(&memory, inputs, sizeof *shapes);
    tn_context *context = NULL;
    if (choose_shapes(&memory, engine, shapes) &&
        passes(tn_context_create(engine, NULL, &context))) {
        if (passes(tn_context_invent_inputs(context, shapes, inputs, 1)))
            run_and_read(engine, context);
        for (int i = 0; i < inputs; i++) {
            tn_tensor odd = odd_tensor(&memory, tn_engine_input(engine, i)->type, &shapes[i]);
            passes(tn_context_set_input_list(context, shapes[i].name, &odd, 1));
        }
        run_and_read(engine, context);
    }
    tn_context_destroy(context);
    pool_release(&memory);
}

void use_engine(tn_engine *engine, tn_bytes file) {
    seed_choices((unsigned)tn_hash_bytes((tn_hash){0}, file.data, file.size).low);
    char *text;
    if (passes(tn_engine_describe(engine, &text))) tn_text_destroy(text);
    if (tn_engine_device(engine) == TN_DEVICE_REFERENCE) run(engine);
    tn_engine_destroy(engine);
}
