#include "../calibration.h"
#include "../report.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

typedef struct tally {
    bool quiet;
    int weights, activations;
} tally;

static void print_finding(void *user, const tn_finding *finding) {
    tally *t = user;
    if (finding->kind == TN_FINDING_OUTPUT) {
        printf("output '%s' has a relative error of %.2e on the samples\n", finding->name,
               finding->error);
    } else if (finding->kind == TN_FINDING_SKIPPED) {
        note("node %s is not quantised: %s", finding->node, finding->reason);
    } else {
        bool weights = finding->kind == TN_FINDING_WEIGHTS;
        if (!t->quiet && !t->weights && !t->activations)
            printf("%-10s  %9s  %9s  %s\n", "", "peak", "error", "tensor");
        if (!t->quiet)
            printf("%-10s  %9.4g  %9.2e  %s, at node %s\n", weights ? "weights" : "activation",
                   finding->peak, finding->error, finding->name, finding->node);
        t->weights += weights;
        t->activations += !weights;
    }
}

static bool quantize(const arguments *given, model *original, tn_network **result) {
    const char *path = given->operands.items[0], *to = given->target;
    if (!to) return fail("tenon quantize needs --to fp8 or --to int8");
    if (strcmp(to, "fp8") != 0 && strcmp(to, "int8") != 0)
        return fail("--to takes fp8 or int8, not '%s'", to);
    if (!given->samples.count) return fail("tenon quantize needs --calibrate SAMPLES.npz");
    if (!given->output) return fail("tenon quantize needs -o OUT.onnx");
    if (!check_output_path(given, given->output) || !open_network(path, original)) return false;
    if (!original->network) return fail("%s is an engine; quantise the ONNX model", path);

    tn_calibration calibration;
    if (!read_samples(given, original->network, &calibration)) return false;
    tn_runtime_options runtime = runtime_options(given);
    tn_build_options build = build_options(given);
    tally t = {.quiet = given->quiet};
    calibration.runtime = &runtime;
    calibration.report = print_finding;
    calibration.user = &t;
    tn_type type = strcmp(to, "fp8") ? TN_INT8 : TN_FLOAT8_E4M3FN;
    if (!succeeded(tn_network_quantize(original->network, type, &build, &calibration, result)) ||
        !succeeded(tn_network_save(*result, given->output)))
        return false;
    printf("wrote %s, with %d weight%s and %d activation%s in %s\n", given->output, t.weights,
           t.weights == 1 ? "" : "s", t.activations, t.activations == 1 ? "" : "s",
           tn_type_name(type));
    return true;
}

static int run(const arguments *given) {
    model original = {0};
    tn_network *result = NULL;
    int status = quantize(given, &original, &result) ? EXIT_SUCCESS : report_failure();
    tn_network_destroy(result);
    close_model(&original);
    return status;
}

const command quantize_command = {
    .name = "quantize",
    .operand = "MODEL",
    .usage = "--to fp8|int8 --calibrate SAMPLES.npz -o OUT.onnx [options]",
    .summary = "write a model quantised to FP8 or INT8",
    .description =
        "Puts standard QuantizeLinear and DequantizeLinear nodes around each matmul and\n"
        "convolution that has weights, and reports the error that this brings.",
    .example = "model.onnx --to fp8 --calibrate samples.npz -o model_fp8.onnx",
    .groups = QUANTIZE_FLAGS | DEVICE_FLAGS,
    .run = run,
};
