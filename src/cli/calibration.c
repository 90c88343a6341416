#include "calibration.h"

#include "report.h"
#include "values.h"

bool read_samples(const arguments *given, const tn_network *network, tn_calibration *calibration) {
    pool *memory = given->memory;
    port_list ports = {0};
    while (tn_network_input(network, ports.count))
        APPEND(memory, ports.items, ports.count, tn_network_input(network, ports.count));
    tn_named_tensor *samples = NULL;
    int count = 0;
    for (int f = 0; f < given->samples.count; f++) {
        const char *path = given->samples.items[f];
        value_set set = empty_values(memory, "input", ports);
        if (!read_values(&set, path)) return false;
        const char *missing = quoted_port_names(&set, true);
        if (*missing) return fail("%s has no samples for the input %s", path, missing);
        for (int i = 0; i < ports.count; i++) {
            if (!set.values[i].given) continue;
            if (holds_sequence(ports.items[i]))
                return fail("the input '%s' is a sequence, and samples are tensors",
                            ports.items[i]->name);
            APPEND(memory, samples, count,
                   (tn_named_tensor){ports.items[i]->name, *set.values[i].tensors});
        }
    }
    *calibration =
        (tn_calibration){.size = sizeof *calibration, .samples = samples, .sample_count = count};
    return true;
}

typedef struct keeping {
    pool *memory;
    text_list kept;
    int found;
} keeping;

// Beyond this relative error, an output is worth a warning.
#define POOR 0.08

static void take_finding(void *user, const tn_finding *finding) {
    keeping *k = user;
    if (finding->kind == TN_FINDING_OUTPUT) {
        (finding->error <= POOR ? note : warn)("with %d tensor%s kept in float32, output '%s' has "
                                               "a relative error of %.1e on the %s device",
                                               k->found, k->found == 1 ? "" : "s", finding->name,
                                               finding->error, device_name(finding->device));
        return;
    }
    const char *reason = finding->kind == TN_FINDING_OVERFLOW
                             ? pool_format(k->memory, "it reaches %.6g", finding->peak)
                         : finding->kind == TN_FINDING_UNDERFLOW
                             ? pool_format(k->memory, "it reaches only %.3g", finding->peak)
                             : "the outputs are sensitive to its rounding";
    if (*finding->node)
        note("keeping '%s', from node %s, in float32: %s", finding->name, finding->node, reason);
    else
        note("keeping '%s' in float32: %s", finding->name, reason);
    APPEND(k->memory, k->kept.items, k->kept.count, pool_format(k->memory, "%s", finding->name));
    k->found++;
}

bool choose_what_to_keep(const arguments *given, tn_network *network,
                         const tn_runtime_options *runtime, tn_build_options *build) {
    bool narrows = build->precision == TN_PRECISION_FP16 || build->precision == TN_PRECISION_BF16;
    if (given->kept.count && !narrows)
        warn("--keep-fp32 has no effect without --precision fp16 or bf16");
    if (!given->samples.count) return true;
    if (!narrows) return fail("--calibrate goes with --precision fp16 or bf16");
    tn_calibration calibration;
    if (!read_samples(given, network, &calibration)) return false;
    keeping k = {.memory = given->memory};
    for (int i = 0; i < build->keep_float32_count; i++)
        APPEND(k.memory, k.kept.items, k.kept.count, build->keep_float32[i]);
    calibration.runtime = runtime;
    calibration.report = take_finding;
    calibration.user = &k;
    if (!succeeded(tn_network_calibrate(network, build, &calibration))) return false;
    build->keep_float32 = k.kept.items;
    build->keep_float32_count = k.kept.count;
    return true;
}
