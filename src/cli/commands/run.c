#include "../inputs.h"
#include "../outputs.h"
#include "../report.h"
#include "commands.h"

#include <stdlib.h>

static bool run_once(const arguments *given, model *opened) {
    if (!check_output_path(given, given->outputs) ||
        !open_context(given, given->operands.items[0], opened) || !bind_given_inputs(given, opened))
        return false;
    start_progress(); // these inputs may need another variant
    bool ran = succeeded(tn_context_run(opened->context, NULL)) &&
               succeeded(tn_context_wait(opened->context));
    end_progress();
    if (!ran) return false;
    return given->outputs ? save_outputs(given->memory, opened, given->outputs)
                          : summarize_outputs(given->memory, opened);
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
    .usage = "[--inputs IN.npz] [--outputs OUT.npz] [options]",
    .summary = "run a model once",
    .description = "Runs an .onnx file or a .tenon engine once. Arrays are keyed by tensor name.\n"
                   "With no --inputs, sensible ones are made up, at the sizes that --shape gives.",
    .example = "model.tenon --inputs batch.npz --outputs results.npz",
    .groups = RUN_FLAGS | INPUT_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = run,
};
