// Reading a case, and checking an engine against it.
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "base/types.h"
#include "stress.h"

static void destroy_proto(void *proto) {
    tn_proto_destroy(proto);
}

static protos read_protos(trial *t, const tn_engine *engine, const char *folder, bool inputs) {
    protos all = {0};
    const tn_port *port;
    for (int i = 0; (port = (inputs ? tn_engine_input : tn_engine_output)(engine, i)); i++) {
        tn_arena mapping = {0};
        tn_bytes bytes = tn_map_file(
            &mapping, tn_format(&mapping, "%s/%s_%d.pb", folder, inputs ? "input" : "output", i));
        tn_proto *proto;
        MUST(tn_proto_parse(bytes.data, bytes.size, port->kind, &proto));
        tn_arena_release(&mapping);
        tn_defer(&t->arena, destroy_proto, proto);
        TN_PUSH(&t->arena, all, proto);
        // Some cases' tensors have no names.
        proto->name = tn_format(&t->arena, "%s", port->name);
    }
    return all;
}

void read_case(trial *t, const char *folder) {
    t->model = tn_format(&t->arena, "%s/model.onnx", folder);
    tn_engine *ports;
    MUST(build_engine(&(trial){.model = t->model,
                               .build.size = sizeof t->build,
                               .runtime = {sizeof t->runtime, TN_DEVICE_REFERENCE}},
                      &ports));
    for (;;) {
        const char *set = tn_format(&t->arena, "%s/test_data_set_%d", folder, t->sets.count);
        if (access(set, F_OK) != 0) break;
        TN_PUSH(&t->arena, t->sets,
                (data_set){read_protos(t, ports, set, true), read_protos(t, ports, set, false)});
    }
    tn_engine_destroy(ports);
    if (!t->sets.count) give_up("%s has no data sets", folder);
}

tn_status build_engine(const trial *t, tn_engine **engine) {
    tn_network *network = NULL;
    *engine = NULL;
    tn_status status = tn_network_load(t->model, &network);
    if (status == TN_OK) status = tn_engine_build(network, &t->build, &t->runtime, engine);
    tn_network_destroy(network);
    return status;
}

tn_status start_set(const trial *t, tn_context *context, int set, void *stream) {
    const protos *inputs = &t->sets.items[set].inputs;
    for (int i = 0; i < inputs->count; i++) {
        const tn_proto *input = inputs->items[i];
        tn_status status =
            tn_context_set_input_list(context, input->name, input->tensors, input->count);
        if (status != TN_OK) return status;
    }
    return tn_context_run(context, stream);
}

static bool have_same_strings(const tn_string *a, const tn_string *b, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (a[i].length != b[i].length ||
            (a[i].length && memcmp(a[i].bytes, b[i].bytes, a[i].length) != 0))
            return false;
    return true;
}

static bool matches(const tn_tensor *found, const tn_tensor *expected, double tolerance) {
    tn_type type = expected->type;
    if (found->type != type || found->rank != expected->rank) return false;
    for (int k = 0; k < found->rank; k++)
        if (found->shape[k] != expected->shape[k]) return false;
    int64_t count = tn_element_count(found->rank, found->shape);
    if (type == TN_STRING) return have_same_strings(found->data, expected->data, count);
    if (!tn_is_float(type))
        return !count || !memcmp(found->data, expected->data, tn_type_bytes(type, count));
    double largest = 0, worst = 0;
    for (int64_t i = 0; i < count; i++) {
        double a = tn_read_element(type, found->data, i).real;
        double b = tn_read_element(type, expected->data, i).real;
        if (isfinite(b)) largest = fmax(largest, fabs(b));
        if (a == b || (isnan(a) && isnan(b))) continue;
        if (isnan(a - b)) return false;
        worst = fmax(worst, fabs(a - b));
    }
    return worst <= tolerance * largest;
}

tn_status check_set(const trial *t, tn_context *context, int set, void *stream) {
    const protos *outputs = &t->sets.items[set].outputs;
    tn_status status = start_set(t, context, set, stream);
    for (int i = 0; status == TN_OK && i < outputs->count; i++) {
        const tn_proto *expected = outputs->items[i];
        const tn_tensor *found;
        int count;
        status = tn_context_read_output(context, expected->name, &found, &count);
        if (status != TN_OK) break;
        bool right = count == expected->count;
        for (int item = 0; right && item < count; item++)
            right = matches(&found[item], &expected->tensors[item], t->tolerance);
        if (!right) give_up("output '%s' is wrong for data set %d", expected->name, set);
    }
    return status;
}

tn_status refit_neutral(const trial *t, tn_engine *engine) {
    if (!t->neutral) return TN_OK;
    tn_network *network = tn_engine_network(engine);
    tn_named_tensor weight;
    int place = 0;
    do {
        if (!tn_network_weight(network, place++, &weight))
            give_up("there is no weight %s", t->neutral);
    } while (strcmp(weight.name, t->neutral) != 0);
    int64_t count = tn_element_count(weight.tensor.rank, weight.tensor.shape);
    float doubled[count];
    memcpy(doubled, weight.tensor.data, sizeof doubled);
    for (int64_t i = 0; i < count; i++) doubled[i] *= 2;
    weight.tensor.data = doubled;
    tn_status status = tn_engine_refit(engine, &weight, 1);
    tn_network_destroy(network);
    return status;
}
