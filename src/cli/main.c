// The tenon command: finds the command that was asked for, parses its arguments and runs it.
#include "commands/commands.h"
#include "report.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/plugin.h>

static const command *const commands[] = {
    &build_command,    &run_command,     &check_command,  &bench_command,
    &inspect_command,  &compare_command, &reduce_command, &sanitize_command,
    &quantize_command, &refit_command,   &exec_command,   &doctor_command,
};

static void print_help(FILE *stream) {
    fputs("Tenon compiles ONNX models and runs them, on NVIDIA GPUs and on CPUs.\n\n"
          "usage: tenon COMMAND [arguments]\n\nCommands:\n",
          stream);
    for (int i = 0; i < COUNT_OF(commands); i++)
        fprintf(stream, "  %-10s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\nA MODEL is an .onnx file or a .tenon engine.\n"
          "'tenon COMMAND --help' describes a command; 'tenon --version' prints the version.\n"
          "Exit status: 0 success; 1 results differ; 2 bad usage or bad input.\n",
          stream);
}

static const command *find_command(const char *name) {
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(commands[i]->name, name) == 0) return commands[i];
    record_failure("tenon has no command '%s'", name);
    extend_failure("'tenon --help' lists the commands");
    return NULL;
}

static bool load_plugins(const text_list *paths) {
    for (int i = 0; i < paths->count; i++)
        if (!succeeded(tn_plugin_load(paths->items[i]))) return false;
    return true;
}

static int run_with_words(const command *chosen, int count, char **words) {
    if (chosen->run_words) return chosen->run_words(count, words);
    pool memory = {0};
    arguments given = {.memory = &memory};
    int status = EXIT_SUCCESS;
    if (!parse_arguments(chosen, count, words, &given)) {
        extend_failure("see 'tenon %s --help'", chosen->name);
        status = report_failure();
    } else if (given.help) {
        print_command_help(chosen, stdout);
    } else {
        set_verbosity(given.verbose ? VERBOSE : given.quiet ? QUIET : NORMAL);
        status = load_plugins(&given.plugins) ? chosen->run(&given) : report_failure();
    }
    pool_release(&memory);
    return status;
}

static int dispatch(int count, char **words) {
    if (count == 0) {
        print_help(stderr);
        return EXIT_BAD_INPUT;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("tenon %s\n", tn_version());
        return EXIT_SUCCESS;
    }
    bool help = !strcmp(words[0], "--help") || !strcmp(words[0], "-h") || !strcmp(words[0], "help");
    if (help && count == 1) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    const command *chosen = find_command(words[help]);
    if (!chosen) return report_failure();
    if (!help) return run_with_words(chosen, count - 1, words + 1);
    print_command_help(chosen, stdout);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    // Whole lines, so that those of `check --jobs` do not mingle.
    setvbuf(stderr, NULL, _IOLBF, 0);
    int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) == 0 && !ferror(stdout)) return status;
    record_failure("cannot write to standard output: %s", strerror(errno));
    return report_failure();
}
