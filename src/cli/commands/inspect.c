#include "../model.h"
#include "../report.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

static void print_description(char *text) {
    size_t length = strlen(text);
    printf("%s%s", text, length && text[length - 1] != '\n' ? "\n" : "");
    fflush(stdout);
    tn_text_destroy(text);
}

static bool describe(const arguments *given, model *opened) {
    const char *path = given->operands.items[0];
    char *text;
    if (!open_network(path, opened)) return false;
    if (opened->network) {
        if (!succeeded(tn_network_describe(opened->network, &text))) return false;
        print_description(text);
        putchar('\n');
    }
    if (!open_engine(given, path, opened) || !succeeded(tn_engine_describe(opened->engine, &text)))
        return false;
    print_description(text);
    return true;
}

static int inspect(const arguments *given) {
    model opened = {0};
    int status = describe(given, &opened) ? EXIT_SUCCESS : report_failure();
    close_model(&opened);
    return status;
}

const command inspect_command = {
    .name = "inspect",
    .operand = "MODEL",
    .usage = "[options]",
    .summary = "show a model's inputs, outputs, operators and plan",
    .description = "Shows a model's inputs, outputs and operators, and everything that stands in\n"
                   "the way of building it. Then builds it, and shows the plan.",
    .example = "model.onnx --device cuda --arch sm_90 --precision fp16",
    .groups = COMPILER_FLAGS | DEVICE_FLAGS,
    .run = inspect,
};
