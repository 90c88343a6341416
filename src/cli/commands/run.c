#include "../inputs.h"
#include "../outputs.h"
#include "../report.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

static bool run_once(const arguments *given, model *opened) {
    if (!check_output_path(given, given->outputs) ||
        !open_context(given, given->operands.items[0], opened) || !bind_given_inputs(given, opened))
        return false;
    text_list taps = {0};
    for (int i = 0; i < given->taps.count; i++)
        APPEND(given->memory, taps.items, taps.count,
               strcmp(given->taps.items[i], "all") ? given->taps.items[i] : "*");
    return given->outputs ? save_outputs(given->memory, opened, taps, given->outputs)
                          : summarize_outputs(given->memory, opened, taps);
}

static int run(const arguments *given) {
    model opened = {0};
    int status = run_once(given, &opened) ? EXIT_SUCCESS : report_failure();
    close_model(&opened);
    return status;
}

const command run_command = {
    .name = "run",
    .operand = "MODEL",
    .usage = "[--inputs IN.npz] [--outputs OUT.npz] [--tap all|NAME,...] [options]",
    .summary = "run a model once",
    .description = "Runs an .onnx file or a .tenon engine once. Arrays are keyed by tensor name.\n"
                   "With no --inputs, sensible ones are made up, at the sizes that --shape gives.",
    .example = "model.tenon --inputs batch.npz --outputs results.npz",
    .groups = RUN_FLAGS | INPUT_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = run,
};
