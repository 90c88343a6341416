#include "../inputs.h"
#include "../judging.h"
#include "../processes.h"
#include "../report.h"
#include "commands.h"

#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_EXECUTABLE = 126, NOT_FOUND = 127, SIGNALLED = 128 };

typedef struct reducing {
    const arguments *given;
    model opened, on_reference;
    const char *scratch, *command;
    bool began, broken;
} reducing;

// ---- The user's check ----

static const char *shell_word(pool *memory, const char *folder, const char *file) {
    const char *word = "'";
    for (const char *at = folder; *at; at++)
        word = pool_format(memory, *at == '\'' ? "%s'\\%c'" : "%s%c", word, *at);
    return pool_format(memory, "%s%s'", word, file);
}

// Only these paths go into the command, and never a name from the model. A path that needs no
// quotes gets none, so that it may stand inside the user's own.
static const char *fill_in(pool *memory, const char *command, const char *folder) {
    static const char *const holes[][2] = {
        {"{}", "/model.onnx"}, {"{inputs}", "/test_data_set_0"}, {"{case}", ""}};
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-";
    const char *filled = "";
    bool used = false;
    while (*command) {
        int hole = 0;
        while (hole < COUNT_OF(holes) &&
               strncmp(command, holes[hole][0], strlen(holes[hole][0])) != 0)
            hole++;
        if (hole == COUNT_OF(holes)) {
            filled = pool_format(memory, "%s%c", filled, *command++);
            continue;
        }
        filled = pool_format(memory, "%s%s", filled,
                             folder[strspn(folder, plain)]
                                 ? shell_word(memory, folder, holes[hole][1])
                                 : pool_format(memory, "%s%s", folder, holes[hole][1]));
        command += strlen(holes[hole][0]);
        used = true;
    }
    return used ? filled : NULL;
}

static tn_status run_check(void *user, const char *folder, bool *fails) {
    (void)folder;
    reducing *r = user;
    int status = 0;
    r->broken = !run_program((const char *[]){"/bin/sh", "-c", r->command, NULL}, r->given->verbose,
                             &status);
    if (status == SIGNALLED + SIGINT)
        r->broken = !fail("the check was interrupted");
    else if (!r->began && (status == NOT_EXECUTABLE || status == NOT_FOUND))
        r->broken = !fail("the shell cannot run the check: %s", r->command);
    r->began = true;
    *fails = status != 0;
    return r->broken ? TN_CANCELLED : TN_OK;
}

static void report_check(void *user, int checks, int nodes, bool fails) {
    (void)user;
    if (fails) note("check %d: still fails with %d node%s", checks, nodes, nodes == 1 ? "" : "s");
}

// ---- The command ----

// A model that is called as a case's is has its data beside it.
static const char *case_folder(pool *memory, const char *path) {
    if (!strcmp(basename(pool_format(memory, "%s", path)), "model.onnx"))
        return dirname(pool_format(memory, "%s", path));
    size_t length = strlen(path);
    if (length > 5 && !strcmp(path + length - 5, ".onnx")) length -= 5;
    return pool_format(memory, "%.*s.case", (int)length, path);
}

// The inputs are bound on the reference, since building for the device may be the very thing that
// fails.
static bool open_on_reference(reducing *r) {
    const char *path = r->given->operands.items[0];
    if (!open_network(path, &r->opened)) return false;
    if (!r->opened.network) {
        if (!open_engine(r->given, path, &r->opened)) return false;
        r->opened.network = tn_engine_network(r->opened.engine);
    }
    tn_runtime_options runtime = runtime_options(r->given);
    runtime.device = TN_DEVICE_REFERENCE;
    tn_build_options build = r->opened.engine ? *tn_engine_options(r->opened.engine)
                                              : (tn_build_options){.size = sizeof build};
    return succeeded(
               tn_engine_build(r->opened.network, &build, &runtime, &r->on_reference.engine)) &&
           succeeded(tn_context_create(r->on_reference.engine, NULL, &r->on_reference.context)) &&
           bind_given_inputs(r->given, &r->on_reference);
}

static bool copy_model(const char *from, const char *to) {
    tn_network *network = NULL;
    bool copied = is_same_file(from, to) || (succeeded(tn_network_load(from, &network)) &&
                                             succeeded(tn_network_save(network, to)));
    tn_network_destroy(network);
    return copied;
}

static bool check_paths(const arguments *given, const char *folder, const char *saved) {
    const char *data = pool_format(given->memory, "%s/test_data_set_0", folder);
    for (int i = 0; i < given->inputs.count; i++)
        if (is_same_folder(data, given->inputs.items[i]))
            return fail("writing %s would overwrite the inputs; choose another name", data);
    return check_output_path(given, given->output) &&
           (!path_exists(folder) || check_output_path(given, saved));
}

static bool reduce(reducing *r) {
    const arguments *given = r->given;
    if (!given->output) return fail("tenon reduce needs -o SMALL.onnx");
    const char *folder = case_folder(given->memory, given->output);
    const char *saved = pool_format(given->memory, "%s/model.onnx", folder);
    if (!check_paths(given, folder, saved)) return false;
    if (given->check) {
        r->scratch = create_temporary_folder(given->memory);
        if (!r->scratch) return false;
        r->command = fill_in(given->memory, given->check, r->scratch);
        if (!r->command) return fail("--check needs {} where the model's path is to go");
    }
    if (!open_on_reference(r)) return false;

    tn_runtime_options runtime = runtime_options(given);
    tn_build_options build = build_options(given);
    tn_compare_options compare = compare_options(given);
    if (r->opened.engine) runtime.device = tn_engine_device(r->opened.engine);
    tn_reduce_options options = {.size = sizeof options,
                                 .check = given->check ? run_check : NULL,
                                 .scratch = r->scratch,
                                 .report = report_check,
                                 .user = r,
                                 .build = r->opened.engine ? tn_engine_options(r->opened.engine)
                                                           : &build,
                                 .runtime = &runtime,
                                 .compare = &compare};
    tn_reduction result = {.size = sizeof result};
    tn_status status = tn_context_reduce(r->on_reference.context, &options, folder, &result);
    if (r->broken || !succeeded(status) || !copy_model(saved, given->output)) return false;
    printf("%d nodes became %d, in %d checks\nwrote %s, and with its data, the case %s\n",
           result.nodes_before, result.nodes_after, result.checks, given->output, folder);
    return true;
}

static int run(const arguments *given) {
    reducing r = {.given = given};
    int status = reduce(&r) ? EXIT_SUCCESS : report_failure();
    close_model(&r.on_reference);
    close_model(&r.opened);
    remove_folder(r.scratch);
    return status;
}

const command reduce_command = {
    .name = "reduce",
    .operand = "MODEL",
    .usage = "-o SMALL.onnx [--check 'COMMAND {}'] [options]",
    .summary = "shrink a model while it keeps failing",
    .description =
        "Takes nodes away while a command keeps failing on the model or, with no --check, while\n"
        "`tenon compare` does. It enters loops, branches and functions, and each cut gets the\n"
        "tensor that was really there. The result is also written as a case for `tenon check`.",
    .example = "model.onnx -o small.onnx --check 'trtexec --onnx={}'",
    .groups = REDUCE_FLAGS | JUDGING_FLAGS | INPUT_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = run,
};
