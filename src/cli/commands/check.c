// A case is a folder that holds model.onnx and, in folders named test_data_set_N, files named
// input_N.pb and output_N.pb.
#include "../files.h"
#include "../inputs.h"
#include "../match.h"
#include "../report.h"
#include "../workers.h"
#include "commands.h"

#include <dirent.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPEST_SEARCH = 8 };

// ---- Finding cases ----

// The names of the folders in `parent` that start with `prefix`, with "10" after "9".
static text_list list_folders(pool *memory, const char *parent, const char *prefix) {
    text_list names = {0};
    struct dirent **entries = NULL;
    int count = scandir(parent, &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        const char *name = pool_format(memory, "%s", entries[i]->d_name);
        if (name[0] != '.' && strncmp(name, prefix, strlen(prefix)) == 0 &&
            is_folder(pool_format(memory, "%s/%s", parent, name)))
            APPEND(memory, names.items, names.count, name);
        free(entries[i]);
    }
    free((void *)entries);
    return names;
}

static text_list list_data_sets(pool *memory, const char *folder) {
    return list_folders(memory, folder, "test_data_set");
}

// An engine file may take the model's place.
static const char *model_path(pool *memory, const char *folder) {
    const char *onnx = pool_format(memory, "%s/model.onnx", folder);
    const char *engine = pool_format(memory, "%s/model.tenon", folder);
    return !path_exists(onnx) && path_exists(engine) ? engine : onnx;
}

static void find_cases(pool *memory, const char *folder, int depth, text_list *cases) {
    if (path_exists(model_path(memory, folder)) || list_data_sets(memory, folder).count) {
        APPEND(memory, cases->items, cases->count, folder);
        return;
    }
    if (depth == DEEPEST_SEARCH) return;
    text_list children = list_folders(memory, folder, "");
    for (int i = 0; i < children.count; i++)
        find_cases(memory, pool_format(memory, "%s/%s", folder, children.items[i]), depth + 1,
                   cases);
}

static bool find_all_cases(const arguments *given, text_list *cases) {
    for (int i = 0; i < given->operands.count; i++) {
        char *folder = pool_format(given->memory, "%s", given->operands.items[i]);
        for (size_t end = strlen(folder); end > 1 && folder[end - 1] == '/'; end--)
            folder[end - 1] = '\0';
        int before = cases->count;
        find_cases(given->memory, folder, 0, cases);
        if (cases->count > before) continue;
        if (!path_exists(folder)) return fail("there is no folder %s", folder);
        record_failure("%s %s", folder, is_folder(folder) ? "holds no case" : "is not a folder");
        return fail_more("a case is a folder with model.onnx and test_data_set_0/output_0.pb");
    }
    return true;
}

// ---- Checking one case ----

// Prints the recorded failure as part of a case's report.
static outcome describe_failure(FILE *report, const char *label) {
    fprintf(report, "  %s: ", label);
    for (const char *at = failure_message(); *at; at++) {
        fputc(*at, report);
        if (*at == '\n') fputs("  ", report);
    }
    fputc('\n', report);
    return failure_status() == TN_DEVICE_ERROR ? TASK_SPOILED_PROCESS : TASK_FAILED;
}

static bool read_expected(value_set *expected, const char *folder) {
    if (!read_values(expected, folder)) return false;
    const char *missing = quoted_port_names(expected, true);
    return !*missing || fail("there is no output_N.pb file for %s", missing);
}

static outcome check_data_set(pool *memory, const arguments *given, const model *opened,
                              const char *folder, FILE *report) {
    const char *name = strrchr(folder, '/') + 1;
    value_set expected = empty_values(memory, "output", output_ports(memory, opened->engine));
    if (!read_expected(&expected, folder) || !bind_inputs(memory, opened, &folder, 1) ||
        !succeeded(tn_context_run(opened->context, NULL)) ||
        !succeeded(tn_context_wait(opened->context)))
        return describe_failure(report, name);

    outcome result = TASK_PASSED;
    for (int i = 0; i < expected.ports.count; i++) {
        const tn_port *port = expected.ports.items[i];
        const char *label = pool_format(memory, "%s, output '%s'", name, port->name);
        const tn_tensor *found;
        int count;
        if (!succeeded(tn_context_read_output(opened->context, port->name, &found, &count)))
            return describe_failure(report, label);
        if (!expected.values[i].given) expected.values[i].count = TN_ABSENT;
        if (!values_match(report, label, found, count, &expected.values[i], holds_sequence(port),
                          (tolerance){given->rtol, given->atol}))
            result = TASK_FAILED;
    }
    return result;
}

static outcome check_case(pool *memory, const arguments *given, const char *folder, model *opened,
                          FILE *report) {
    text_list data_sets = list_data_sets(memory, folder);
    if (!data_sets.count) {
        fputs("  there is no test_data_set_N folder\n", report);
        return TASK_FAILED;
    }
    if (!open_context(given, model_path(memory, folder), opened))
        return failure_status() == TN_UNAVAILABLE ? TASK_STOPS_ALL
                                                  : describe_failure(report, "cannot build");
    outcome result = TASK_PASSED;
    for (int i = 0; i < data_sets.count && result != TASK_SPOILED_PROCESS; i++) {
        pool data = {0};
        const char *path = pool_format(memory, "%s/%s", folder, data_sets.items[i]);
        outcome one = check_data_set(&data, given, opened, path, report);
        if (one != TASK_PASSED) result = one;
        pool_release(&data);
    }
    return result;
}

// ---- Checking them all ----

typedef struct check_job {
    arguments given;
    text_list cases;
} check_job;

static outcome check_and_print(void *user, int index) {
    const check_job *job = user;
    const char *folder = job->cases.items[index];
    char *details = NULL;
    size_t length = 0;
    FILE *report = open_memstream(&details, &length);
    if (!report) {
        record_failure("out of memory");
        report_failure();
        return TASK_STOPS_ALL;
    }
    pool memory = {0};
    model opened = {0};
    outcome result = check_case(&memory, &job->given, folder, &opened, report);
    close_model(&opened);
    pool_release(&memory);
    fclose(report);

    if (result == TASK_STOPS_ALL)
        report_failure();
    else if (result != TASK_PASSED || !job->given.quiet)
        printf("%s %s\n%s", result == TASK_PASSED ? "PASS" : "FAIL", folder, details);
    fflush(stdout);
    free(details);
    return result;
}

static void print_crash(void *user, int index, const char *cause) {
    const check_job *job = user;
    printf("FAIL %s\n  the process died: %s\n", job->cases.items[index], cause);
    fflush(stdout);
}

static int share_of_cores(int jobs) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return count > jobs ? count / jobs : 1;
}

static int check(const arguments *given) {
    // A case's report leaves in one write, so that those of several jobs do not mingle.
    static char buffer[1 << 16];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);

    check_job job = {.given = *given};
    if (!find_all_cases(given, &job.cases)) return report_failure();
    int jobs = given->jobs < job.cases.count ? given->jobs : job.cases.count;
    if (jobs > 1 && !given->threads) job.given.threads = share_of_cores(jobs);

    task_list tasks = {job.cases.count, &job, check_and_print, print_crash};
    tally result;
    if (!run_tasks(&tasks, jobs ? jobs : 1, &result)) return report_failure();
    if (result.stopped) return EXIT_BAD_INPUT;
    printf("%d passed, %d failed\n", result.passed, result.failed);
    return result.failed ? EXIT_RESULTS_DIFFER : EXIT_SUCCESS;
}

const command check_command = {
    .name = "check",
    .operand = "CASE_DIR...",
    .usage = "[--rtol R] [--atol A] [options]",
    .summary = "run cases in ONNX's test layout, and compare their outputs",
    .description =
        "Runs cases in ONNX's test layout: a folder with model.onnx, and test_data_set_N\n"
        "folders of input_N.pb and output_N.pb files. A folder of cases is searched.\n"
        "Each case is built once, for all its data sets. Shapes, integers and strings\n"
        "must be equal; a float passes if |got - expected| <= atol + rtol * |expected|.",
    .example = "tests/cases --device cpu --jobs 4",
    .groups = CHECK_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = check,
};
