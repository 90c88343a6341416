#include "../inputs.h"
#include "../match.h"
#include "../report.h"
#include "../tensors.h"
#include "commands.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/debug.h>

typedef struct sanitizing {
    const arguments *given;
    model original, result;
    char *report;
    bool differs;
} sanitizing;

// ---- Running both ----

static tn_tensor copy_of(pool *memory, tn_tensor tensor) {
    size_t size = tn_type_bytes(tensor.type, element_count(&tensor));
    int64_t *shape = pool_allocate(memory, tensor.rank, sizeof *shape);
    for (int k = 0; k < tensor.rank; k++) shape[k] = tensor.shape[k];
    void *data = pool_allocate(memory, size, 1);
    if (size) memcpy(data, tensor.data, size);
    for (int64_t i = 0; tensor.type == TN_STRING && i < element_count(&tensor); i++) {
        tn_string *string = (tn_string *)data + i;
        char *copy = pool_allocate(memory, string->length, 1);
        if (string->length) string->bytes = memcpy(copy, string->bytes, string->length);
    }
    return (tn_tensor){tensor.type, tensor.rank, shape, data, TN_HOST_MEMORY};
}

static bool keep_tap(void *user, const tn_tap *tap) {
    value_set *set = user;
    for (int i = 0; i < set->ports.count; i++) {
        if (strcmp(set->ports.items[i]->name, tap->name) != 0) continue;
        value *kept = &set->values[i];
        *kept = (value){.given = true};
        for (int item = 0; item < tap->count; item++)
            APPEND(set->memory, kept->tensors, kept->count,
                   copy_of(set->memory, tap->tensors[item]));
        kept->count = tap->count;
    }
    return true;
}

// What the original has at each of the result's inputs, and then at each of its outputs.
static bool tap_original(const sanitizing *s, value_set *set) {
    pool *memory = s->given->memory;
    port_list ports = input_ports(memory, s->result.engine),
              outputs = output_ports(memory, s->result.engine);
    for (int i = 0; i < outputs.count; i++)
        APPEND(memory, ports.items, ports.count, outputs.items[i]);
    const char **names = pool_allocate(memory, ports.count, sizeof *names);
    for (int i = 0; i < ports.count; i++) names[i] = ports.items[i]->name;
    *set = empty_values(memory, "tensor", ports);
    return succeeded(tn_context_tap(s->original.context, names, ports.count, keep_tap, set));
}

static bool has_same_bits(const value *a, const value *b) {
    for (int i = 0; i < a->count && a->count == b->count; i++) {
        const tn_tensor *x = &a->tensors[i], *y = &b->tensors[i];
        if (element_count(x) != element_count(y) ||
            (x->type != TN_STRING &&
             memcmp(x->data, y->data, tn_type_bytes(x->type, element_count(x))) != 0))
            return false;
    }
    return a->count == b->count;
}

static bool compare_outputs(sanitizing *s, const value_set *expected, const value_set *again) {
    int inputs = tn_engine_input_count(s->result.engine);
    for (int i = 0; i < inputs; i++)
        if (!succeeded(tn_context_set_input_list(s->result.context, expected->ports.items[i]->name,
                                                 expected->values[i].tensors,
                                                 expected->values[i].count)))
            return false;
    if (!succeeded(tn_context_run(s->result.context, NULL))) return false;
    for (int i = inputs; i < expected->ports.count; i++) {
        const tn_port *port = expected->ports.items[i];
        value found;
        const tn_tensor *tensors;
        if (!succeeded(
                tn_context_read_output(s->result.context, port->name, &tensors, &found.count)))
            return false;
        if (!has_same_bits(&expected->values[i], &again->values[i]))
            warn("output '%s' changes from run to run, so it was not checked", port->name);
        else
            s->differs |= !values_match(
                stdout, pool_format(s->given->memory, "output '%s'", port->name), tensors,
                found.count, &expected->values[i], holds_sequence(port), (tolerance){NAN, NAN});
    }
    return true;
}

static bool not_checked(void) {
    warn("the result was not checked, since Tenon cannot run the original: %s", failure_message());
    return true;
}

static bool run_both(sanitizing *s) {
    arguments plain = *s->given;
    plain.shapes.count = 0;
    plain.deterministic = true;
    const char *path = s->given->operands.items[0];
    if (!open_context(&plain, path, &s->original))
        return failure_status() != TN_UNAVAILABLE && not_checked();
    // Inputs that were made up may not suit the model. The user's own must.
    bool made_up = !s->given->inputs.count && !s->given->ranges.count;
    if (!bind_given_inputs(s->given, &s->original)) return made_up && not_checked();
    if (!open_context(&plain, path, &s->result)) return fail_more("in the sanitized model");
    value_set expected, again;
    if (!tap_original(s, &expected) || !tap_original(s, &again)) return made_up && not_checked();
    if (!compare_outputs(s, &expected, &again)) return fail_more("in the sanitized model");
    if (!s->differs) puts("both models were run, and their outputs match");
    return true;
}

// ---- The command ----

static bool sanitize(sanitizing *s) {
    const arguments *given = s->given;
    const char *path = given->operands.items[0];
    if (!given->output) return fail("tenon sanitize needs -o OUT.onnx");
    if (given->target && strcmp(given->target, "tensorrt") != 0)
        return fail("--for takes tensorrt, not '%s'", given->target);
    if (!check_output_path(given, given->output) || !open_network(path, &s->original)) return false;
    if (!s->original.network) {
        model stored = {0};
        arguments plain = *given;
        plain.shapes.count = 0;
        if (open_engine(&plain, path, &stored))
            s->original.network = tn_engine_network(stored.engine);
        close_model(&stored);
        if (!s->original.network) return false;
    }
    tn_sanitize_options options = {.size = sizeof options,
                                   .shapes = given->shapes.items,
                                   .shape_count = given->shapes.count,
                                   .inputs = given->from.items,
                                   .input_count = given->from.count,
                                   .outputs = given->to.items,
                                   .output_count = given->to.count,
                                   .for_tensorrt = given->target != NULL};
    if (!succeeded(
            tn_network_sanitize(s->original.network, &options, &s->result.network, &s->report)))
        return false;
    fputs(s->report, stdout);
    if (!run_both(s)) return false;
    if (s->differs) printf("the outputs differ, so %s was not written\n", given->output);
    return s->differs || succeeded(tn_network_save(s->result.network, given->output));
}

static int run(const arguments *given) {
    sanitizing s = {.given = given};
    int status = !sanitize(&s) ? report_failure() : s.differs ? EXIT_RESULTS_DIFFER : EXIT_SUCCESS;
    tn_text_destroy(s.report);
    close_model(&s.result);
    close_model(&s.original);
    return status;
}

const command sanitize_command = {
    .name = "sanitize",
    .operand = "MODEL",
    .usage = "-o OUT.onnx [--for tensorrt] [options]",
    .summary = "write a simpler, equivalent ONNX file",
    .description =
        "Inlines functions, folds constants and drops dead nodes. It runs both models, and writes\n"
        "the new one only if their outputs match.",
    .example = "model.onnx -o clean.onnx --for tensorrt --shape ids:1x128",
    .groups = SANITIZE_FLAGS | INPUT_FLAGS | DEVICE_FLAGS,
    .run = run,
};
