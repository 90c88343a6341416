#include "../model.h"
#include "../report.h"
#include "../tensors.h"
#include "commands.h"

#include <stdlib.h>
#include <sys/stat.h>

static bool build_and_save(const arguments *given, model *opened) {
    const char *path = given->output;
    if (!path) return fail("tenon build needs a file to write, such as -o model.tenon");
    if (!check_output_path(given, path) || !open_engine(given, given->operands.items[0], opened) ||
        !succeeded(tn_engine_save(opened->engine, path)))
        return false;
    struct stat status;
    if (given->quiet || stat(path, &status) != 0) return true;
    printf("built %s for %s in %.1f s (", path, device_name(tn_engine_device(opened->engine)),
           opened->build_seconds);
    print_byte_count(stdout, (double)status.st_size);
    puts(")");
    return true;
}

static int build(const arguments *given) {
    model opened = {0};
    int status = build_and_save(given, &opened) ? EXIT_SUCCESS : report_failure();
    close_model(&opened);
    return status;
}

const command build_command = {
    .name = "build",
    .operand = "MODEL",
    .usage = "-o OUT.tenon [options]",
    .summary = "compile a model, tune it and save the engine",
    .description = "Compiles a model, tunes it and saves the engine, which holds the weights.\n"
                   "One engine serves every input size, unless it is sealed.",
    .example = "model.onnx -o model.tenon --precision fp16 --shape input_ids:1x128",
    .groups = BUILD_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = build,
};
