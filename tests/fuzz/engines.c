#include "engines.h"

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

static void run(tn_engine *engine) {
    pool memory = {0};
    int inputs = tn_engine_input_count(engine);
    tn_named_shape *shapes = pool_allocate(&memory, inputs, sizeof *shapes);
    tn_context *context = NULL;
    if (choose_shapes(&memory, engine, shapes) &&
        passes(tn_context_create(engine, NULL, &context)) &&
        passes(tn_context_invent_inputs(context, shapes, inputs, 1)) &&
        passes(tn_context_run(context, NULL))) {
        const tn_tensor *tensors;
        for (int i = 0, count; i < tn_engine_output_count(engine); i++)
            passes(tn_context_read_output(context, tn_engine_output(engine, i)->name, &tensors,
                                          &count));
    }
    tn_context_destroy(context);
    pool_release(&memory);
}

void use_engine(tn_engine *engine) {
    char *text;
    if (passes(tn_engine_describe(engine, &text))) tn_text_destroy(text);
    if (tn_engine_device(engine) == TN_DEVICE_REFERENCE) run(engine);
    tn_engine_destroy(engine);
}
