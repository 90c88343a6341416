#include "arguments.h"

#include "report.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// ---- Kinds of value ----

// Stores `text` in a field of `arguments`, or returns false if it is not of this kind.
typedef struct value_kind {
    bool (*parse)(pool *memory, const char *text, void *field);
    const char *expected;
} value_kind;

static bool parse_text(pool *memory, const char *text, void *field) {
    (void)memory;
    *(const char **)field = text;
    return true;
}

static bool parse_path(pool *memory, const char *text, void *field) {
    return *text && parse_text(memory, text, field);
}

static bool parse_paths(pool *memory, const char *text, void *field) {
    text_list *list = field;
    APPEND(memory, list->items, list->count, text);
    return *text;
}

// NAME[,NAME...], in which \, is a comma that belongs to a name.
static bool parse_names(pool *memory, const char *text, void *field) {
    text_list *list = field;
    do {
        char *name = pool_allocate(memory, strlen(text) + 1, 1), *end = name;
        for (; *text && *text != ','; text++) {
            text += text[0] == '\\' && text[1] == ',';
            *end++ = *text;
        }
        if (!*name) return false;
        APPEND(memory, list->items, list->count, name);
    } while (*text++);
    return true;
}

// Reads decimal digits, and moves `text` past them.
static bool read_digits(const char **text, int64_t *value) {
    if (!isdigit((unsigned char)**text)) return false;
    char *end;
    errno = 0;
    *value = strtoll(*text, &end, 10);
    *text = end;
    return errno == 0;
}

static bool parse_natural(pool *memory, const char *text, void *field) {
    (void)memory;
    int64_t value;
    if (!read_digits(&text, &value) || *text || value > INT_MAX) return false;
    *(int *)field = (int)value;
    return true;
}

static bool parse_count(pool *memory, const char *text, void *field) {
    return parse_natural(memory, text, field) && *(int *)field > 0;
}

static bool parse_number(pool *memory, const char *text, void *field) {
    (void)memory;
    char *end;
    double value = strtod(text, &end);
    *(double *)field = value;
    return end != text && !*end && isfinite(value) && value >= 0;
}

// sm_90[,sm_80...]
static bool parse_architectures(pool *memory, const char *text, void *field) {
    number_list *list = field;
    do {
        int64_t value;
        if (strncmp(text, "sm_", 3) == 0) text += 3;
        if (!read_digits(&text, &value) || value < 1 || value > INT_MAX) return false;
        APPEND(memory, list->items, list->count, (int)value);
    } while (*text == ',' && *++text);
    return !*text;
}

static bool choose(const char *const *names, int count, const char *text, int *choice) {
    for (*choice = 0; *choice < count; ++*choice)
        if (strcmp(names[*choice], text) == 0) return true;
    return false;
}

static const char *const device_names[] = {[TN_DEVICE_BEST] = "best",
                                           [TN_DEVICE_CUDA] = "cuda",
                                           [TN_DEVICE_CPU] = "cpu",
                                           [TN_DEVICE_REFERENCE] = "reference"};

const char *device_name(tn_device_kind device) {
    return (int)device < COUNT_OF(device_names) ? device_names[device] : "unknown";
}

static bool parse_device(pool *memory, const char *text, void *field) {
    (void)memory;
    return choose(device_names, COUNT_OF(device_names), text, field);
}

static bool parse_precision(pool *memory, const char *text, void *field) {
    (void)memory;
    static const char *const names[] = {[TN_PRECISION_MODEL] = "model",
                                        [TN_PRECISION_TF32] = "tf32",
                                        [TN_PRECISION_FP16] = "fp16",
                                        [TN_PRECISION_BF16] = "bf16"};
    return choose(names, COUNT_OF(names), strcmp(text, "fp32") ? text : "model", field);
}

// Reads "1x128", or nothing for a scalar, up to a comma or the end. Returns where it ended.
static const char *read_sizes(pool *memory, const char *text, tn_named_shape *shape) {
    int64_t *sizes = NULL;
    int rank = 0;
    while (*text && *text != ',') {
        int64_t size;
        if ((rank && *text++ != 'x') || !read_digits(&text, &size)) return NULL;
        APPEND(memory, sizes, rank, size);
    }
    *shape = (tn_named_shape){.rank = rank, .shape = sizes};
    return text;
}

// NAME:1x128[,NAME:...]. A name may hold colons and commas: it ends at the first colon that is
// followed by sizes alone.
static bool parse_shapes(pool *memory, const char *text, void *field) {
    shape_list *list = field;
    for (const char *colon = strchr(text, ':'); colon; colon = strchr(colon + 1, ':')) {
        tn_named_shape shape;
        const char *end = read_sizes(memory, colon + 1, &shape);
        if (!end || colon == text) continue;
        shape.name = pool_format(memory, "%.*s", (int)(colon - text), text);
        APPEND(memory, list->items, list->count, shape);
        if (!*end) return true;
        text = end + 1;
    }
    return false;
}

// Takes ":NUMBER", or a bare colon, off the end of the text.
static bool cut_number(char *text, double *number) {
    char *colon = strrchr(text, ':'), *end;
    if (!colon) return false;
    *colon = '\0';
    *number = NAN;
    if (!colon[1]) return true;
    *number = strtod(colon + 1, &end);
    return !*end && isfinite(*number);
}

static const named_pair *add_pair(pool *memory, const char *text, pair_list *list) {
    char *name = pool_format(memory, "%s", text);
    named_pair pair = {.name = name};
    if (!cut_number(name, &pair.second) || !cut_number(name, &pair.first) || !*name) return NULL;
    APPEND(memory, list->items, list->count, pair);
    return &list->items[list->count - 1];
}

static bool parse_range(pool *memory, const char *text, void *field) {
    const named_pair *pair = add_pair(memory, text, field);
    return pair && pair->first <= pair->second;
}

static bool parse_tolerance(pool *memory, const char *text, void *field) {
    const named_pair *pair = add_pair(memory, text, field);
    return pair && !(pair->first < 0) && !(pair->second < 0);
}

static const value_kind RANGE = {parse_range, "an input's name and bounds, such as ids:0:999"};
static const value_kind TOLERANCE = {parse_tolerance, "NAME:RTOL:ATOL, such as logits:1e-3:1e-5"};
static const value_kind TEXT = {parse_text, "text"};
static const value_kind PATH = {parse_path, "a file's name"};
static const value_kind PATHS = {parse_paths, "a file's name"};
static const value_kind NAMES = {parse_names, "names, separated by commas"};
static const value_kind NATURAL = {parse_natural, "a whole number, 0 or more"};
static const value_kind COUNT = {parse_count, "a whole number, 1 or more"};
static const value_kind NUMBER = {parse_number, "a number, 0 or more"};
static const value_kind ARCHITECTURE = {parse_architectures, "an architecture such as sm_90"};
static const value_kind DEVICE = {parse_device, "cuda, cpu or reference"};
static const value_kind PRECISION = {parse_precision, "model, tf32, fp16 or bf16"};
static const value_kind SHAPES = {parse_shapes, "an input's name and sizes, such as ids:1x128"};

// ---- Flags ----

typedef struct flag {
    enum flag_group group;
    const char *name;
    char letter;
    const char *placeholder;
    const value_kind *kind; // NULL for a switch, whose field is a bool
    size_t offset;
    const char *help;
} flag;

#define FIELD(name) offsetof(arguments, name)

static const flag flags[] = {
    {BUILD_FLAGS, "output", 'o', "OUT.tenon", &PATH, FIELD(output), "the engine file to write"},

    {REFIT_FLAGS, "weights", 0, "FILE", &PATHS, FIELD(weights),
     "an ONNX, .npz or safetensors file; repeatable"},

    {RUN_FLAGS, "outputs", 'o', "OUT.npz", &PATH, FIELD(outputs),
     "save the outputs under their names, instead of printing a summary"},
    {RUN_FLAGS, "tap", 0, "all|NAME,...", &NAMES, FIELD(taps),
     "add these tensors to the outputs; * in a name stands for any text"},

    {CHECK_FLAGS, "rtol", 0, "R", &NUMBER, FIELD(rtol),
     "relative tolerance (default 1e-4; float16 2e-3; bfloat16 2e-2)"},
    {CHECK_FLAGS, "atol", 0, "A", &NUMBER, FIELD(atol), "absolute tolerance (same defaults)"},
    {CHECK_FLAGS, "jobs", 'j', "N", &COUNT, FIELD(jobs), "check N cases side by side (default 1)"},

    {BENCH_FLAGS, "duration", 0, "SECONDS", &NUMBER, FIELD(duration),
     "time runs for about this long (default 2)"},
    {BENCH_FLAGS, "runs", 0, "N", &COUNT, FIELD(runs), "time exactly N runs instead"},
    {BENCH_FLAGS, "json", 0, "OUT.json", &PATH, FIELD(json), "save the figures as JSON"},
    {BENCH_FLAGS, "profile", 0, NULL, NULL, FIELD(profile), "also time each step of the plan"},
    {BENCH_FLAGS, "trace", 0, "OUT.json", &PATH, FIELD(trace),
     "save the steps' times as a trace that Perfetto opens"},

    {COMPARE_FLAGS, "against", 0, "WHAT", &PATH, FIELD(against),
     "reference (the default, in float64), onnxruntime, or an .npz file"},
    {COMPARE_FLAGS, "json", 0, "OUT.json", &PATH, FIELD(json), "save the findings as JSON"},
    {COMPARE_FLAGS, "html", 0, "OUT.html", &PATH, FIELD(html), "save them as one page"},

    {REDUCE_FLAGS, "output", 'o', "SMALL.onnx", &PATH, FIELD(output),
     "the model to write; its case goes in the folder SMALL.case"},
    {REDUCE_FLAGS, "check", 0, "'COMMAND {}'", &PATH, FIELD(check),
     "a shell command that fails on the model at {}; {inputs} stands for\n"
     "a folder of its input_N.pb files, and {case} for the case with both"},

    {JUDGING_FLAGS, "rtol", 0, "R", &NUMBER, FIELD(rtol),
     "relative tolerance (default: by the precision)"},
    {JUDGING_FLAGS, "atol", 0, "A", &NUMBER, FIELD(atol),
     "absolute tolerance (default: rtol times the tensor's typical size)"},
    {JUDGING_FLAGS, "tolerance", 0, "NAME:R:A", &TOLERANCE, FIELD(tolerances),
     "rtol and atol that these tensors must meet; repeatable"},
    {JUDGING_FLAGS, "finite", 0, NULL, NULL, FIELD(finite),
     "fail on any NaN or infinity, even one that was expected"},

    {QUANTIZE_FLAGS, "output", 'o', "OUT.onnx", &PATH, FIELD(output), "the model to write"},
    {QUANTIZE_FLAGS, "to", 0, "fp8|int8", &TEXT, FIELD(target), "the type of the codes"},
    {QUANTIZE_FLAGS, "calibrate", 0, "SAMPLES.npz", &PATHS, FIELD(samples),
     "typical inputs, which set the activations' scales; repeatable"},
    {QUANTIZE_FLAGS, "keep-fp32", 0, "PATTERN,...", &NAMES, FIELD(kept),
     "leave these nodes as they are; * stands for any text"},

    {SANITIZE_FLAGS, "output", 'o', "OUT.onnx", &PATH, FIELD(output), "the model to write"},
    {SANITIZE_FLAGS, "for", 0, "tensorrt", &PATH, FIELD(target),
     "also rewrite what TensorRT's table refuses, and list what is left"},
    {SANITIZE_FLAGS, "shape", 0, "NAME:1x128", &SHAPES, FIELD(shapes),
     "fix an input's size, and fold what follows from it; repeatable"},
    {SANITIZE_FLAGS, "from", 0, "NAME,...", &NAMES, FIELD(from), "make these tensors inputs"},
    {SANITIZE_FLAGS, "to", 0, "NAME,...", &NAMES, FIELD(to), "make these tensors the only outputs"},

    {INPUT_FLAGS, "inputs", 'i', "[NAME=]FILE", &PATHS, FIELD(inputs),
     "an .npz, .npy or .pb file, or a folder of input_N.pb files;\n"
     "repeatable (default: made-up inputs)"},
    {INPUT_FLAGS, "seed", 0, "N", &NATURAL, FIELD(seed), "the seed of made-up inputs (default 0)"},
    {INPUT_FLAGS, "range", 0, "NAME:LOW:HIGH", &RANGE, FIELD(ranges),
     "the range of a made-up input's values; repeatable"},

    {COMPILER_FLAGS, "precision", 0, "P", &PRECISION, FIELD(precision),
     "do float32 work in tf32, fp16 or bf16 (default: the model's types)"},
    {COMPILER_FLAGS, "keep-fp32", 0, "PATTERN,...", &NAMES, FIELD(kept),
     "leave these nodes and tensors in float32; * stands for any text"},
    {COMPILER_FLAGS, "calibrate", 0, "SAMPLES.npz", &PATHS, FIELD(samples),
     "find what must stay float32, by running these inputs; repeatable"},
    {COMPILER_FLAGS, "shape", 0, "NAME:1x128", &SHAPES, FIELD(shapes),
     "specialise for an input's size; other sizes still run; repeatable,\n"
     "and naming an input again starts another set of sizes"},
    {COMPILER_FLAGS, "arch", 0, "sm_90", &ARCHITECTURE, FIELD(architectures),
     "compile for this GPU architecture, even with no GPU present; with\n"
     "several, as in sm_80,sm_90, the engine holds kernels for each"},
    {COMPILER_FLAGS, "deterministic", 0, NULL, NULL, FIELD(deterministic),
     "give the same bits on every run, at some cost in speed"},
    {COMPILER_FLAGS, "no-optimize", 0, NULL, NULL, FIELD(unoptimized),
     "leave out every optional optimisation"},
    {COMPILER_FLAGS, "seal", 0, NULL, NULL, FIELD(sealed),
     "never compile during a run; refuse sizes outside the range below"},
    {COMPILER_FLAGS, "min-shape", 0, "NAME:1x1", &SHAPES, FIELD(min_shapes),
     "a sealed engine's smallest size of an input (default 1); repeatable"},
    {COMPILER_FLAGS, "max-shape", 0, "NAME:8x512", &SHAPES, FIELD(max_shapes),
     "its largest, needed for each input that varies; repeatable"},

    {DEVICE_FLAGS, "device", 0, "D", &DEVICE, FIELD(device),
     "cuda, cpu or reference (default: the best present)"},
    {DEVICE_FLAGS, "gpu", 0, "N", &NATURAL, FIELD(gpu), "the CUDA device's ordinal (default 0)"},
    {DEVICE_FLAGS, "threads", 0, "N", &COUNT, FIELD(threads), "CPU threads (default: every core)"},
    {DEVICE_FLAGS, "cache", 0, "FOLDER", &TEXT, FIELD(cache),
     "the disk cache; '' for none (default: $TENON_CACHE or ~/.cache/tenon)"},
    {DEVICE_FLAGS, "trust-host-code", 0, NULL, NULL, FIELD(trust_host_code),
     "run the CPU code in an engine file, instead of compiling it again"},

    {GENERAL_FLAGS, "plugin", 0, "LIB.so", &PATHS, FIELD(plugins),
     "load a library of further operators; repeatable"},
    {GENERAL_FLAGS, "verbose", 'v', NULL, NULL, FIELD(verbose), "print the compiler's log"},
    {GENERAL_FLAGS, "quiet", 'q', NULL, NULL, FIELD(quiet), "print no notes and no progress"},
    {GENERAL_FLAGS, "help", 'h', NULL, NULL, FIELD(help), "print this text"},
};

static const char *group_heading(enum flag_group group) {
    switch (group) {
    case INPUT_FLAGS: return "Inputs";
    case COMPILER_FLAGS: return "Compiling";
    case DEVICE_FLAGS: return "Device";
    case GENERAL_FLAGS: return "General";
    default: return "Options";
    }
}

static bool takes(const command *chosen, const flag *option) {
    return (chosen->groups | GENERAL_FLAGS) & option->group;
}

// `word` is "--name" or "-n", of `length` characters.
static const flag *find_flag(const command *chosen, const char *word, size_t length) {
    for (const flag *option = flags; option < flags + COUNT_OF(flags); option++) {
        if (!takes(chosen, option)) continue;
        if (length == 2 && word[1] == option->letter) return option;
        if (word[1] == '-' && length - 2 == strlen(option->name) &&
            memcmp(word + 2, option->name, length - 2) == 0)
            return option;
    }
    return NULL;
}

// Suggests a flag that starts as the unknown one does.
static bool fail_unknown_flag(const command *chosen, const char *word, size_t length) {
    record_failure("tenon %s has no flag %.*s", chosen->name, (int)length, word);
    const char *name = word + strspn(word, "-");
    const flag *closest = NULL;
    size_t longest = 2;
    for (const flag *option = flags; option < flags + COUNT_OF(flags); option++) {
        size_t shared = 0;
        while (name[shared] && name[shared] == option->name[shared]) shared++;
        if (takes(chosen, option) && shared > longest) {
            closest = option;
            longest = shared;
        }
    }
    return closest ? fail_more("did you mean --%s?", closest->name) : false;
}

// Parses the flag at words[*next], and moves *next past it and its value.
static bool parse_flag(const command *chosen, int count, char **words, int *next,
                       arguments *given) {
    const char *word = words[(*next)++];
    size_t length = word[1] == '-' ? strcspn(word, "=") : 2;
    const flag *option = find_flag(chosen, word, length);
    if (!option || (!option->kind && word[1] != '-' && word[2]))
        return fail_unknown_flag(chosen, word, strcspn(word, "="));

    void *field = (char *)given + option->offset;
    const char *text = word[length] ? word + length + (word[length] == '=') : NULL;
    if (!option->kind) {
        *(bool *)field = true;
        return !text || fail("--%s takes no value", option->name);
    }
    if (!text && *next < count && strncmp(words[*next], "--", 2) != 0) text = words[(*next)++];
    if (!text) return fail("--%s needs a value: %s", option->name, option->kind->expected);
    return option->kind->parse(given->memory, text, field) ||
           fail("--%s takes %s, not '%s'", option->name, option->kind->expected, text);
}

bool parse_arguments(const command *chosen, int count, char **words, arguments *given) {
    for (const flag *option = flags; option < flags + COUNT_OF(flags); option++)
        if (option->kind == &NUMBER) *(double *)(void *)((char *)given + option->offset) = NAN;

    bool flags_ended = false;
    for (int next = 0; next < count;) {
        const char *word = words[next];
        if (flags_ended || word[0] != '-' || !word[1]) {
            APPEND(given->memory, given->operands.items, given->operands.count, word);
            next++;
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
            next++;
        } else if (!parse_flag(chosen, count, words, &next, given)) {
            return false;
        }
    }
    if (given->help) return true;

    if (!chosen->operand)
        return !given->operands.count ||
               fail("tenon %s takes no '%s'", chosen->name, given->operands.items[0]);
    int name_length = (int)strcspn(chosen->operand, ".");
    if (given->operands.count == 0)
        return fail("tenon %s needs a %.*s", chosen->name, name_length, chosen->operand);
    if (given->operands.count > 1 && !chosen->operand[name_length])
        return fail("tenon %s takes one %s, but was given both '%s' and '%s'", chosen->name,
                    chosen->operand, given->operands.items[0], given->operands.items[1]);
    return true;
}

// ---- Help ----

static void print_flag_help(const flag *option, FILE *stream) {
    enum { HELP_COLUMN = 29 };
    int width = option->letter ? fprintf(stream, "  -%c, --%s", option->letter, option->name)
                               : fprintf(stream, "      --%s", option->name);
    if (option->placeholder) width += fprintf(stream, " %s", option->placeholder);
    for (const char *line = option->help; *line; width = 0) {
        int length = (int)strcspn(line, "\n");
        fprintf(stream, "%*s %.*s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 0, "", length,
                line);
        line += length + (line[length] == '\n');
    }
}

void print_command_help(const command *chosen, FILE *stream) {
    fprintf(stream, "usage: tenon %s %s%s%s\n\n%s\n", chosen->name,
            chosen->operand ? chosen->operand : "", chosen->operand ? " " : "", chosen->usage,
            chosen->description);
    if (chosen->print_flags) chosen->print_flags(stream);
    const char *heading = "";
    for (const flag *option = flags; option < flags + COUNT_OF(flags); option++) {
        if (chosen->print_flags || !takes(chosen, option)) continue;
        if (strcmp(heading, group_heading(option->group)) != 0) {
            heading = group_heading(option->group);
            fprintf(stream, "\n%s:\n", heading);
        }
        print_flag_help(option, stream);
    }
    fprintf(stream, "\nExample:\n  tenon %s %s\n", chosen->name, chosen->example);
}
