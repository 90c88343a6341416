#include "../inputs.h"
#include "../judging.h"
#include "../onnxruntime.h"
#include "../processes.h"
#include "../report.h"
#include "../saved.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

typedef struct comparing {
    const arguments *given;
    model opened;
    const char *folder; // of ONNX Runtime's files
    saved_tensors saved;
    bool unreadable;
    tn_comparison *comparison;
} comparing;

static tn_status find_expected(void *user, const char *name, tn_tensor *tensor) {
    comparing *c = user;
    c->unreadable = !read_saved(&c->saved, name, tensor);
    return c->unreadable ? TN_IO_ERROR : TN_OK;
}

// With no --inputs, those that the saved tensors were made with serve, if they are among them.
static bool bind_saved_inputs(comparing *c) {
    port_list ports = input_ports(c->given->memory, c->opened.engine);
    bool whole = c->saved.path && !c->given->inputs.count && ports.count;
    for (int i = 0; i < ports.count && whole; i++) {
        tn_tensor tensor = {0};
        const tn_port *port = ports.items[i];
        const char *first = pool_format(c->given->memory, "%s/0", port->name);
        if (!read_saved(&c->saved, port->name, &tensor) ||
            (!tensor.type && holds_sequence(port) && !read_saved(&c->saved, first, &tensor)))
            return false;
        whole = tensor.type || is_optional(port);
    }
    if (!whole) return bind_given_inputs(c->given, &c->opened);
    note("the inputs are those in %s", c->saved.path);
    return bind_archived_inputs(c->given->memory, &c->opened, c->saved.file);
}

static bool write_report(const comparing *c, tn_report_format format, const char *path) {
    if (!path) return true;
    char *text;
    output_file file;
    if (!succeeded(tn_comparison_report(c->comparison, format, &text))) return false;
    bool created = create_file(c->given->memory, path, &file);
    if (created) fputs(text, file.stream);
    tn_text_destroy(text);
    return created && commit_file(&file);
}

static bool check_report_path(const arguments *given, const char *path) {
    if (path && given->against && is_same_file(path, given->against))
        return fail("writing %s would overwrite the saved tensors; choose another name", path);
    return check_output_path(given, path);
}

static bool compare(comparing *c) {
    const arguments *given = c->given;
    const char *against = given->against ? given->against : "reference", *path;
    bool is_peer = !strcmp(against, "onnxruntime");
    bool is_file = !is_peer && strcmp(against, "reference") != 0;
    if (is_file && !path_exists(against))
        return fail("--against takes reference, onnxruntime or an .npz file, and there is no %s",
                    against);
    if (!check_report_path(given, given->json) || !check_report_path(given, given->html) ||
        (is_file && !open_saved(given->memory, against, &c->saved)) ||
        !open_context(given, given->operands.items[0], &c->opened) || !bind_saved_inputs(c))
        return false;
    if (is_peer) {
        c->folder = create_temporary_folder(given->memory);
        if (!c->folder || !ask_onnxruntime(given->memory, &c->opened, c->folder, &path) ||
            !open_saved(given->memory, path, &c->saved))
            return false;
    }
    tn_compare_options options = compare_options(given);
    options.expected = c->saved.path ? find_expected : NULL;
    options.user = c;
    options.against = is_peer ? "ONNX Runtime" : against;
    options.pictures = given->html != NULL;
    start_progress();
    tn_status status = tn_context_compare(c->opened.context, &options, &c->comparison);
    end_progress();
    char *text;
    if (c->unreadable || !succeeded(status) ||
        !succeeded(tn_comparison_report(c->comparison, TN_REPORT_TEXT, &text)))
        return false;
    fputs(text, stdout);
    tn_text_destroy(text);
    return write_report(c, TN_REPORT_JSON, given->json) &&
           write_report(c, TN_REPORT_HTML, given->html);
}

static int run(const arguments *given) {
    comparing c = {.given = given};
    int status = !compare(&c)                       ? report_failure()
                 : tn_comparison_node(c.comparison) ? EXIT_RESULTS_DIFFER
                                                    : EXIT_SUCCESS;
    tn_comparison_destroy(c.comparison);
    close_model(&c.opened);
    close_saved(&c.saved);
    remove_folder(c.folder);
    return status;
}

const command compare_command = {
    .name = "compare",
    .operand = "MODEL",
    .usage = "[--against reference|onnxruntime|FILE.npz] [options]",
    .summary = "find the first tensor that goes wrong",
    .description =
        "Runs a model, and compares every tensor with what is expected of it. Names the first\n"
        "node that is itself wrong, judged on the inputs that it really got, and ends with status\n"
        "1 if there is one or if an output differs.",
    .example = "model.onnx --precision fp16 --inputs batch.npz --html report.html",
    .groups = COMPARE_FLAGS | JUDGING_FLAGS | INPUT_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = run,
};
