#include "options.h"

#include "../report.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void start_line(void) {
    char stamp[32];
    time_t now = time(NULL);
    struct tm parts;
    strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime_r(&now, &parts));
    printf("[%s] [I] ", stamp);
}

void say(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    start_line();
    vprintf(format, rest);
    putchar('\n');
    va_end(rest);
}

// ---- Values ----

typedef enum kind { SWITCH, TEXT, TEXTS, SETTINGS, NATURAL, NUMBER } kind;

// Splits at commas, but not inside single quotes.
static void split(pool *memory, const char *text, text_list *list) {
    bool quoted = false;
    for (const char *start = text, *at = text;; at++) {
        quoted ^= *at == '\'';
        if (*at && (*at != ',' || quoted)) continue;
        const char *item = pool_format(memory, "%.*s", (int)(at - start), start);
        if (*item) APPEND(memory, list->items, list->count, item);
        if (!*at) return;
        start = at + 1;
    }
}

static const char *unquoted(pool *memory, const char *start, const char *end) {
    bool quoted = end - start >= 2 && *start == '\'' && end[-1] == '\'';
    return pool_format(memory, "%.*s", (int)(end - start) - 2 * quoted, start + quoted);
}

// A name may hold colons, as "input:0" does, so it ends at the last one.
static bool parse_settings(pool *memory, const char *text, setting_list *list) {
    text_list items = {0};
    split(memory, text, &items);
    for (int i = 0; i < items.count; i++) {
        const char *item = items.items[i], *closing = *item == '\'' ? strchr(item + 1, '\'') : NULL;
        const char *colon = closing ? closing + 1 : strrchr(item, ':');
        if (!colon || *colon != ':' || colon == item) return false;
        APPEND(memory, list->items, list->count,
               (setting){unquoted(memory, item, colon),
                         unquoted(memory, colon + 1, colon + strlen(colon))});
    }
    return items.count > 0;
}

static bool parse_value(pool *memory, kind of, const char *text, void *field) {
    char *end;
    double number = strtod(text, &end);
    bool is_number = end != text && !*end && isfinite(number) && number >= 0;
    switch (of) {
    case TEXT: *(const char **)field = text; return *text;
    case TEXTS: split(memory, text, field); return *text;
    case SETTINGS: return parse_settings(memory, text, field);
    case NUMBER: *(double *)field = number; return is_number;
    default:
        if (!is_number || number > INT_MAX || number != floor(number)) return false;
        *(int *)field = (int)number;
        return true;
    }
}

bool name_matches(const char *pattern, const char *name) {
    const char *star = strchr(pattern, '*');
    if (!star) return strcmp(pattern, name) == 0;
    size_t before = (size_t)(star - pattern), after = strlen(star + 1), length = strlen(name);
    return length >= before + after && strncmp(pattern, name, before) == 0 &&
           strcmp(star + 1, name + length - after) == 0;
}

const char *setting_for(setting_list settings, const char *name) {
    const char *found = NULL;
    for (const setting *s = settings.items; s < settings.items + settings.count; s++) {
        if (strcmp(s->name, name) == 0) return s->value;
        if (name_matches(s->name, name)) found = s->value;
    }
    return found;
}

// ---- Flags ----

typedef struct flag {
    const char *name;
    kind kind;
    size_t offset;
    const char *placeholder, *help; // no help: another name for the flag above
} flag;

#define FIELD(name) offsetof(exec_options, name)

static const flag flags[] = {
    {"onnx", TEXT, FIELD(onnx), "FILE", "the model to build"},
    {"loadEngine", TEXT, FIELD(load_engine), "FILE", "or an engine to open"},
    {"saveEngine", TEXT, FIELD(save_engine), "FILE", "save the engine"},
    {"shapes", SETTINGS, FIELD(shapes), "NAME:1x128,...", "the sizes to run (default: optShapes)"},
    {"optShapes", SETTINGS, FIELD(opt_shapes), "...", "the sizes to tune for (default: shapes)"},
    {"minShapes", SETTINGS, FIELD(min_shapes), "...", "the least sizes to compile for ahead"},
    {"maxShapes", SETTINGS, FIELD(max_shapes), "...", "and the greatest; others still run"},
    {"fp16", SWITCH, FIELD(fp16), NULL, "do float32 work in float16"},
    {"best", SWITCH, FIELD(best), NULL, NULL},
    {"bf16", SWITCH, FIELD(bf16), NULL, "or in bfloat16"},
    {"noTF32", SWITCH, FIELD(no_tf32), NULL, "keep float32 strict; by default it is TF32"},
    {"stronglyTyped", SWITCH, FIELD(strongly_typed), NULL, "keep the model's types"},
    {"layerPrecisions", SETTINGS, FIELD(layer_precisions), "NODE:fp32,...",
     "keep these nodes in float32"},
    {"skipInference", SWITCH, FIELD(skip_inference), NULL, "only build"},
    {"buildOnly", SWITCH, FIELD(skip_inference), NULL, NULL},
    {"device", NATURAL, FIELD(gpu), "N", "the GPU's ordinal"},
    {"tenonDevice", TEXT, FIELD(device_name), "D", "cuda, cpu or reference (default: the best)"},
    {"tenonPlugin", TEXTS, FIELD(plugins), "LIB.so", "load one of Tenon's plugins"},
    {"loadInputs", SETTINGS, FIELD(load_inputs), "NAME:FILE,...", "raw bytes (default: made up)"},
    {"warmUp", NUMBER, FIELD(warm_up_ms), "MS", "run untimed for this long (default 200)"},
    {"duration", NUMBER, FIELD(duration), "SECONDS", "time runs for this long (default 3)"},
    {"iterations", NATURAL, FIELD(iterations), "N", "and at least this many (default 10)"},
    {"idleTime", NUMBER, FIELD(idle_ms), "MS", "sleep between runs"},
    {"avgRuns", NATURAL, FIELD(average_runs), "N", "print the mean of each N runs (default 10)"},
    {"percentile", TEXTS, FIELD(percentiles), "P,...", "to report (default 90,95,99)"},
    {"infStreams", NATURAL, FIELD(streams), "N", "run N contexts at once"},
    {"streams", NATURAL, FIELD(streams), "N", NULL},
    {"noDataTransfers", SWITCH, FIELD(no_transfers), NULL, "leave inputs and outputs on the GPU"},
    {"includeDataTransfers", SWITCH, FIELD(transfers), NULL, "copy them in each run (the default)"},
    {"dumpOutput", SWITCH, FIELD(dump_output), NULL, "print the outputs"},
    {"dumpProfile", SWITCH, FIELD(dump_profile), NULL, "print each step's time"},
    {"dumpLayerInfo", SWITCH, FIELD(dump_layers), NULL, "print the steps"},
    {"exportTimes", TEXT, FIELD(export_times), "FILE", "save each run's times as JSON"},
    {"exportOutput", TEXT, FIELD(export_output), "FILE", "likewise the outputs"},
    {"exportProfile", TEXT, FIELD(export_profile), "FILE", "each step's time"},
    {"exportLayerInfo", TEXT, FIELD(export_layers), "FILE", "the steps"},
    {"saveDebugTensors", SETTINGS, FIELD(save_tensors), "NAME:FILE,...",
     "save any tensors' raw bytes"},
    {"loadRefOutputs", SETTINGS, FIELD(reference_outputs), "NAME:FILE,...",
     "fail unless the outputs match these raw bytes"},
    {"atol", NUMBER, FIELD(atol), "A", "absolute tolerance for that (default 1e-4 in float32)"},
    {"rtol", NUMBER, FIELD(rtol), "R", "relative tolerance"},
    {"verbose", SWITCH, FIELD(verbose), NULL, "print the compiler's log"},
    {"help", SWITCH, FIELD(help), NULL, "print this text"},
};

// Each name is followed by a space.
static const struct {
    const char *reason, *names;
} idle_flags[] = {
    {"8-bit and 4-bit work follows the model's Q/DQ nodes, which 'tenon quantize' can add",
     "int8 fp8 int4 calib calibProfile minShapesCalib optShapesCalib maxShapesCalib "},
    {"Tenon plans its own memory",
     "memPoolSize workspace allocationStrategy useManagedMemory weightStreamingBudget "
     "allowWeightStreaming persistentCacheRatio monitorMemory "},
    {"Tenon always optimises fully, and keeps its timings in its disk cache",
     "builderOptimizationLevel timingCacheFile noBuilderCache avgTiming minTiming maxTactics "
     "tacticSources heuristic errorOnTimingCacheMiss noCompilationCache tilingOptimizationLevel "
     "l2LimitForTiling sparsity preview "},
    {"Tenon runs branches side by side where that pays; TENON_CUDA_LANES sets a limit",
     "maxAuxStreams "},
    {"Tenon replays a CUDA graph whenever it can", "useCudaGraph noCudaGraph "},
    {"--layerPrecisions is always obeyed", "precisionConstraints layerOutputTypes strictTypes "},
    {"inputs and outputs keep the model's types, in row-major order",
     "inputIOFormats outputIOFormats directIO "},
    {"every engine can be refitted, and opens on other GPUs and in later versions",
     "refit stripWeights stripAllWeights versionCompatible vc hardwareCompatibilityLevel "
     "excludeLeanRuntime useRuntime leanDLLPath runtimePlatform getPlanVersionOnly dumpRefit "},
    {"TensorRT's plugins cannot be loaded; the common ones are built in",
     "plugins staticPlugins dynamicPlugins setPluginsToSerialize ignoreParsedPluginLibs "
     "pluginInstanceNorm pi "},
    {"any tensor can be saved, and every step profiled, as it is",
     "markDebug markUnfusedTensorsAsDebugTensors profilingVerbosity separateProfileRun nvtxMode "},
    {"Tenon does not use a DLA",
     "useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes "},
    {"there is nothing like it in Tenon",
     "explicitBatch useSpinWait threads exposeDMA sleepTime profile useProfile safe consistency "
     "restricted tempdir tempfileControls timeDeserialize timeRefit dumpOptimizationProfile "
     "dumpRawBindingsToFile saveAllDebugTensors asyncFileReader "},
};

void print_exec_flags(FILE *stream) {
    fputs("\nOptions:\n", stream);
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++) {
        int width = fprintf(stream, "  --%s%s%s", f->name, f->placeholder ? "=" : "",
                            f->placeholder ? f->placeholder : "");
        fprintf(stream, "%*s%s\n", 38 - width, "", f->help ? f->help : "the same");
    }
}

// ---- Suggesting ----

enum { LONGEST_NAME = 40 };

typedef struct nearest {
    const char *unknown;
    int distance;
    char name[LONGEST_NAME + 1];
} nearest;

// By the edit distance, with case ignored.
static void consider(nearest *best, const char *name, int length) {
    int row[LONGEST_NAME + 1];
    for (int k = 0; k <= length; k++) row[k] = k;
    for (const char *c = best->unknown; *c; c++) {
        int diagonal = row[0]++;
        for (int k = 1; k <= length; k++) {
            int swapped = diagonal + (tolower((unsigned char)*c) != tolower(name[k - 1]));
            int added = 1 + (row[k] < row[k - 1] ? row[k] : row[k - 1]);
            diagonal = row[k];
            row[k] = swapped < added ? swapped : added;
        }
    }
    if (row[length] >= best->distance) return;
    best->distance = row[length];
    snprintf(best->name, sizeof best->name, "%.*s", length, name);
}

// Notes a flag that has no effect, and fails for any other.
static bool excuse(const char *name) {
    nearest best = {name, INT_MAX, ""};
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++)
        consider(&best, f->name, (int)strlen(f->name));
    for (int i = 0; i < COUNT_OF(idle_flags); i++) {
        for (const char *known = idle_flags[i].names; *known; known = strchr(known, ' ') + 1) {
            size_t length = strcspn(known, " ");
            consider(&best, known, (int)length);
            if (strlen(name) != length || strncmp(name, known, length) != 0) continue;
            note("--%s has no effect: %s", name, idle_flags[i].reason);
            return true;
        }
    }
    record_failure("tenon exec has no flag --%s", name);
    return fail_more("did you mean --%s?", best.name);
}

// ---- Parsing ----

static bool parse_word(const char *word, exec_options *options) {
    static const char *const expected[] = {[TEXT] = "text",
                                           [TEXTS] = "a list",
                                           [SETTINGS] = "NAME:VALUE,...",
                                           [NATURAL] = "a whole number, 0 or more",
                                           [NUMBER] = "a number, 0 or more"};
    if (strcmp(word, "-h") == 0) word = "--help";
    if (strncmp(word, "--", 2) != 0)
        return fail("'%s' is not a flag: they are written --name=value, as in --onnx=model.onnx",
                    word);
    const char *equals = strchr(word, '=');
    const char *name = pool_format(options->memory, "%.*s", (int)strcspn(word + 2, "="), word + 2);
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++) {
        if (strcmp(f->name, name) != 0) continue;
        void *field = (char *)options + f->offset;
        if (f->kind == SWITCH) {
            *(bool *)field = true;
            return !equals || fail("--%s takes no value", name);
        }
        if (!equals) return fail("--%s needs a value, as in --%s=%s", name, name, f->placeholder);
        return parse_value(options->memory, f->kind, equals + 1, field) ||
               fail("--%s takes %s, not '%s'", name, expected[f->kind], equals + 1);
    }
    return excuse(name);
}

bool parse_exec_options(int count, char **words, exec_options *options) {
    enum { MOST_STREAMS = 256 };
    options->warm_up_ms = 200;
    options->duration = 3;
    options->iterations = options->average_runs = 10;
    options->streams = 1;
    options->atol = options->rtol = NAN;
    for (int i = 0; i < count; i++)
        if (!parse_word(words[i], options)) return false;
    if (options->help) return true;

    if (!options->percentiles.count) split(options->memory, "90,95,99", &options->percentiles);
    for (int i = 0; i < options->percentiles.count; i++) {
        double percent;
        if (!parse_value(NULL, NUMBER, options->percentiles.items[i], &percent) || percent > 100)
            return fail("--percentile takes numbers from 0 to 100, not '%s'",
                        options->percentiles.items[i]);
    }
    if (options->streams < 1 || options->streams > MOST_STREAMS || options->average_runs < 1)
        return fail("--infStreams must be from 1 to %d, and --avgRuns 1 or more", MOST_STREAMS);
    if (options->strongly_typed && (options->fp16 || options->bf16 || options->best))
        return fail("--stronglyTyped keeps the model's types, so it takes no other precision");
    return !options->onnx != !options->load_engine ||
           fail("tenon exec needs either --onnx=MODEL or --loadEngine=ENGINE");
}
