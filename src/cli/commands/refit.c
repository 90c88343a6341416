#include "../model.h"
#include "../npy.h"
#include "../report.h"
#include "../safetensors.h"
#include "../zip.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

typedef struct sources {
    pool *memory;
    weight_list weights;
    tn_network **networks; // that some of the weights lie in
    int network_count;
} sources;

static bool read_npz(sources *s, bytes file) {
    zip_directory directory;
    if (!read_zip_directory(s->memory, file, &directory)) return false;
    for (const zip_member *m = directory.members; m < directory.members + directory.count; m++) {
        bytes contents;
        npy_array array;
        if (!read_zip_member(s->memory, file, m, &contents) ||
            !parse_npy(s->memory, contents, &array))
            return fail_more("in %s", m->name);
        // Of the types that NumPy cannot name, only bfloat16 has two bytes.
        if (array.untyped && array.tensor.type == TN_UINT16) array.tensor.type = TN_BFLOAT16;
        size_t length = strlen(m->name);
        if (length > 4 && strcmp(m->name + length - 4, ".npy") == 0) length -= 4;
        APPEND(
            s->memory, s->weights.items, s->weights.count,
            (tn_named_tensor){pool_format(s->memory, "%.*s", (int)length, m->name), array.tensor});
    }
    return true;
}

static bool read_onnx(sources *s, const char *path) {
    tn_network *network;
    if (!succeeded(tn_network_load(path, &network))) return false;
    APPEND(s->memory, s->networks, s->network_count, network);
    tn_named_tensor weight;
    for (int i = 0; tn_network_weight(network, i, &weight); i++)
        APPEND(s->memory, s->weights.items, s->weights.count, weight);
    return true;
}

// An ONNX file is mapped, so only the start of a file is read to tell what it is.
static bool read_weights(sources *s, const char *path) {
    uint8_t start[16];
    FILE *stream = fopen(path, "rbe");
    bytes file = {start, stream ? fread(start, 1, sizeof start, stream) : 0};
    if (stream) fclose(stream);
    bool is_npz = is_zip(file);
    if (!is_npz && !is_safetensors(file)) return read_onnx(s, path);
    if (!read_file(s->memory, path, &file)) return false;
    return (is_npz ? read_npz(s, file) : parse_safetensors(s->memory, file, &s->weights)) ||
           fail_more("in %s", path);
}

static bool refit_file(const arguments *given, sources *s) {
    const char *path = given->operands.items[0];
    if (!given->weights.count) return fail("tenon refit needs --weights FILE");
    if (!given->output) return fail("tenon refit needs a file to write, such as -o new.tenon");
    if (!check_writable(given->memory, given->output)) return false;
    for (int i = 0; i < given->weights.count; i++) {
        const char *source = given->weights.items[i];
        int before = s->weights.count;
        if (is_same_file(source, given->output))
            return fail("writing %s would overwrite the weights; choose another name", source);
        if (!check_spares_model(given->memory, source, given->output) || !read_weights(s, source))
            return false;
        if (s->weights.count == before) return fail("%s holds no weights", source);
    }
    tn_runtime_options runtime = runtime_options(given);
    if (!succeeded(tn_engine_refit_file(path, s->weights.items, s->weights.count, &runtime,
                                        given->output)))
        return false;
    if (!given->quiet)
        printf("wrote %s with %d weight%s replaced\n", given->output, s->weights.count,
               s->weights.count == 1 ? "" : "s");
    return true;
}

static int refit(const arguments *given) {
    sources s = {.memory = given->memory};
    int status = refit_file(given, &s) ? EXIT_SUCCESS : report_failure();
    for (int i = 0; i < s.network_count; i++) tn_network_destroy(s.networks[i]);
    return status;
}

const command refit_command = {
    .name = "refit",
    .operand = "ENGINE",
    .usage = "--weights FILE -o OUT.tenon [options]",
    .summary = "give an engine new weights, without building it again",
    .description =
        "Writes an engine with some or all of its weights replaced, and its kernels and\n"
        "tuning kept. Weights go by the names of the ONNX model's initializers. It needs\n"
        "no GPU, and OUT.tenon may be ENGINE itself.",
    .example = "model.tenon --weights today.safetensors -o today.tenon",
    .groups = BUILD_FLAGS | REFIT_FLAGS | DEVICE_FLAGS,
    .run = refit,
};
