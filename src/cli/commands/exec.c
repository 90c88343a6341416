#include "../exec/results.h"
#include "../exec/setup.h"
#include "../exec/timing.h"
#include "../report.h"
#include "commands.h"

#include <stdlib.h>

static bool check_path(const exec_options *options, const char *path) {
    const char *source = options->onnx ? options->onnx : options->load_engine;
    return !path || (check_spares_model(options->memory, source, path) &&
                     check_writable(options->memory, path));
}

static bool check_paths(const exec_options *options) {
    const char *const paths[] = {options->save_engine, options->export_times,
                                 options->export_output, options->export_profile,
                                 options->export_layers};
    for (int i = 0; i < COUNT_OF(paths); i++)
        if (!check_path(options, paths[i])) return false;
    for (int i = 0; i < options->save_tensors.count; i++)
        if (!check_path(options, options->save_tensors.items[i].value)) return false;
    return true;
}

static bool open_and_save(const exec_options *options, model *opened) {
    if (!check_paths(options) || !open_exec_engine(options, opened)) return false;
    say("Device: %s", device_name(tn_engine_device(opened->engine)));
    say("Engine %s in %g sec.", options->onnx ? "built" : "deserialized", opened->build_seconds);
    return !options->save_engine || succeeded(tn_engine_save(opened->engine, options->save_engine));
}

static bool bind_and_show(const exec_options *options, model *opened) {
    if (!succeeded(tn_context_create(opened->engine, NULL, &opened->context)) ||
        !bind_exec_inputs(options, opened->engine, opened->context))
        return false;
    for (int i = 0; i < tn_engine_input_count(opened->engine); i++) {
        const char *name = tn_engine_input(opened->engine, i)->name;
        const tn_tensor *tensors;
        int count;
        if (tn_context_input(opened->context, name, &tensors, &count) != TN_OK || count != 1)
            continue;
        start_line();
        printf("Input binding for %s with dimensions ", name);
        print_dimensions(stdout, tensors);
        puts(" is created.");
    }
    return true;
}

static bool time_and_report(const exec_options *options, const model *opened) {
    timings taken = {0};
    if (!time_exec_runs(options, opened->engine, &taken)) return false;
    print_timings(options, &taken);
    output_file file;
    if (!options->export_times) return true;
    if (!create_file(options->memory, options->export_times, &file)) return false;
    print_timings_json(file.stream, &taken);
    return commit_file(&file);
}

static bool execute(const exec_options *options, model *opened, bool *differ) {
    if (!open_and_save(options, opened)) return false;
    bool lists_layers = options->dump_layers || options->export_layers;
    if (options->skip_inference)
        return !lists_layers || (bind_and_show(options, opened) && report_steps(options, opened));
    return bind_and_show(options, opened) && time_and_report(options, opened) &&
           report_outputs(options, opened) && report_steps(options, opened) &&
           save_inner_tensors(options, opened) && check_reference_outputs(options, opened, differ);
}

static void print_banner(const char *word, int count, char **words) {
    printf("&&&& %s Tenon.exec [Tenon v%s] # tenon exec", word, tn_version());
    for (int i = 0; i < count; i++) printf(" %s", words[i]);
    putchar('\n');
}

static int run_words(int count, char **words) {
    pool memory = {0};
    exec_options options = {.memory = &memory};
    model opened = {0};
    bool parsed = parse_exec_options(count, words, &options), differ = false;
    int status = EXIT_SUCCESS;
    if (parsed && options.help) {
        print_command_help(&exec_command, stdout);
    } else {
        set_verbosity(options.verbose ? VERBOSE : NORMAL);
        print_banner("RUNNING", count, words);
        bool ran = parsed && execute(&options, &opened, &differ);
        fflush(stdout);
        status = !ran ? report_failure() : differ ? EXIT_RESULTS_DIFFER : EXIT_SUCCESS;
        print_banner(status == EXIT_SUCCESS ? "PASSED" : "FAILED", count, words);
    }
    close_model(&opened);
    pool_release(&memory);
    return status;
}

const command exec_command = {
    .name = "exec",
    .operand = "--onnx=MODEL",
    .usage = "[options]",
    .summary = "build and time a model, with trtexec's flags and output",
    .description =
        "Takes trtexec's flags, and prints and exports as trtexec does. Those that are not\n"
        "listed here are accepted, with a note that says why they have no effect.",
    .example = "--onnx=model.onnx --fp16 --shapes=input_ids:1x128 --saveEngine=model.tenon",
    .run_words = run_words,
    .print_flags = print_exec_flags,
};
