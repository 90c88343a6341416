#include "../report.h"
#include "commands.h"

#include <stdlib.h>

static const float left[] = {1, 2, 3, 4.5F}, product[] = {7, 11, 15, 24};
static const int64_t square[] = {2, 2};

// A product, which may go to a library, and a kernel that must be compiled.
static bool make_network(tn_network **network) {
    tn_port x = {.size = sizeof x, .name = "x", .type = TN_FLOAT32, .rank = 2, .shape = square};
    tn_port y = {.size = sizeof y, .name = "y"};
    tn_operation floor = {.size = sizeof floor,
                          .type = "Floor",
                          .inputs = &x.name,
                          .input_count = 1,
                          .outputs = (const char *[]){"whole"},
                          .output_count = 1};
    tn_operation multiply = {.size = sizeof multiply,
                             .type = "MatMul",
                             .inputs = (const char *[]){"whole", "x"},
                             .input_count = 2,
                             .outputs = &y.name,
                             .output_count = 1};
    return succeeded(tn_network_create(21, network)) &&
           succeeded(tn_network_add_input(*network, &x)) &&
           succeeded(tn_network_add_operation(*network, &floor)) &&
           succeeded(tn_network_add_operation(*network, &multiply)) &&
           succeeded(tn_network_add_output(*network, &y));
}

static bool multiplies(tn_context *context) {
    const tn_tensor x = {.type = TN_FLOAT32, .rank = 2, .shape = square, .data = (void *)left}, *y;
    if (!succeeded(tn_context_set_input(context, "x", &x)) ||
        !succeeded(tn_context_run(context, NULL)) ||
        !succeeded(tn_context_read_output(context, "y", &y, NULL)))
        return false;
    for (int i = 0; i < COUNT_OF(product); i++)
        if (((const float *)y->data)[i] != product[i]) return fail("it gives wrong answers");
    return true;
}

// With no disk cache, so that the compiler is tried too.
static bool works(tn_network *network, tn_device_kind device) {
    tn_runtime_options runtime = {.size = sizeof runtime, .device = device, .cache = ""};
    tn_engine *engine = NULL;
    tn_context *context = NULL;
    bool fine = succeeded(tn_engine_build(network, NULL, &runtime, &engine)) &&
                succeeded(tn_context_create(engine, NULL, &context)) && multiplies(context);
    tn_context_destroy(context);
    tn_engine_destroy(engine);
    return fine;
}

static int doctor(const arguments *given) {
    (void)given;
    char *text;
    tn_network *network = NULL;
    if (!succeeded(tn_describe_machine(&text))) return report_failure();
    printf("%s\n", text);
    tn_text_destroy(text);
    tn_device_kind best = TN_DEVICE_BEST;
    bool made = make_network(&network);
    for (tn_device_kind device = TN_DEVICE_CUDA; made && device <= TN_DEVICE_REFERENCE; device++) {
        fflush(stdout);
        bool fine = works(network, device);
        printf("%-11s%s%s\n", device_name(device),
               fine ? "works" : "does not work: ", fine ? "" : failure_message());
        if (fine && !best) best = device;
    }
    tn_network_destroy(network);
    if (!best) return report_failure();
    printf("\nModels run on the %s device by default.\n", device_name(best));
    return EXIT_SUCCESS;
}

const command doctor_command = {
    .name = "doctor",
    .usage = "[options]",
    .summary = "say what Tenon finds on this machine, and what is missing",
    .description =
        "Lists the GPUs and NVIDIA's libraries as an engine would find them, then compiles\n"
        "and runs a tiny model on each device.",
    .example = "",
    .run = doctor,
};
