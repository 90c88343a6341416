// Says what a file is when it is not a whole ONNX model. Protobuf has no signature, so a model is
// known by its outermost fields, and other formats are considered only once those have failed.
#include <inttypes.h>
#include <string.h>

#include "onnx/read.h"
#include "onnx/schema.h"

typedef struct signature {
    size_t offset;
    const char *bytes;
    const char *further; // text that must also be near the start, or NULL
    const char *what;
    const char *advice;
} signature;

#define FROM_PYTORCH "load it in PyTorch and export it with torch.onnx.export"
#define FROM_TENSORRT "only TensorRT can read it; give Tenon the ONNX model that it was built from"
#define ARRAYS "arrays are a model's inputs and outputs"
#define TO_BINARY "read it with onnx.load, and save it under a name that ends in .onnx"
#define UNPACK "unpack it, and use the model inside"
#define DOWNLOAD "the download probably failed; fetch the file itself, not the page about it"

static const signature signatures[] = {
    {0, "version https://git-lfs", NULL, "a Git LFS pointer",
     "fetch the real file with `git lfs pull`"},
    {0, "\x89TENON\r\n", NULL, "a Tenon engine",
     "open it as an engine, or use the ONNX model that it was built from"},
    {0, "ptrt", NULL, "a TensorRT engine", FROM_TENSORRT},
    {0, "ftrt", NULL, "a TensorRT engine", FROM_TENSORRT},
    // Ultralytics puts its metadata ahead of the engine.
    {4, "{\"description\"", "Ultralytics", "a TensorRT engine", FROM_TENSORRT},
    {0, "PK\3\4", ".pkl", "a PyTorch checkpoint", FROM_PYTORCH},
    {0, "PK\3\4", "/data/", "a PyTorch checkpoint", FROM_PYTORCH},
    {0, "PK\3\4", ".npy", "an archive of NumPy arrays", ARRAYS},
    {0, "\x93NUMPY", NULL, "a NumPy array", ARRAYS},
    {0, "PK\3\4", NULL, "a zip archive", UNPACK},
    {0, "\x1f\x8b", NULL, "a gzip archive", UNPACK},
    {0, "\x80\2", NULL, "a PyTorch checkpoint or another Python pickle", FROM_PYTORCH},
    {0, "\x80\3", NULL, "a PyTorch checkpoint or another Python pickle", FROM_PYTORCH},
    {0, "\x80\4", NULL, "a PyTorch checkpoint or another Python pickle", FROM_PYTORCH},
    {0, "\x80\5", NULL, "a PyTorch checkpoint or another Python pickle", FROM_PYTORCH},
    {8, "{\"", "\"dtype\"", "a safetensors file",
     "it holds weights alone; export the model that uses them to ONNX"},
    {0, "GGUF", NULL, "a GGUF file", "export the original model to ONNX"},
    {0, "\x89HDF", NULL, "an HDF5 file", "convert a Keras model to ONNX with tf2onnx"},
    {4, "TFL3", NULL, "a TensorFlow Lite model", "convert it to ONNX with tf2onnx"},
    {4, "ORTM", NULL, "a model in ONNX Runtime's own format",
     "use the ONNX model that it was made from"},
    {0, "<!DOCTYPE", NULL, "a web page", DOWNLOAD},
    {0, "<!doctype", NULL, "a web page", DOWNLOAD},
    {0, "<html", NULL, "a web page", DOWNLOAD},
    {0, "ir_version", NULL, "a model written as text", TO_BINARY},
    {0, "<", "ir_version", "a model written as text", TO_BINARY},
    {0, "{", "ir_version", "a model written as text", TO_BINARY},
};

enum { NEAR_THE_START = 1024 };

static bool matches(const signature *known, tn_bytes bytes) {
    size_t length = strlen(known->bytes);
    size_t near = bytes.size < NEAR_THE_START ? bytes.size : NEAR_THE_START;
    return bytes.size >= known->offset + length &&
           memcmp(bytes.data + known->offset, known->bytes, length) == 0 &&
           (!known->further || memmem(bytes.data, near, known->further, strlen(known->further)));
}

void tn_refuse_known_format(tn_bytes bytes, const char *name, const char *expected) {
    if (bytes.size == 0)
        tn_raise(TN_INVALID_MODEL,
                 "%s is empty, not %s\n  the export or download that made it probably failed", name,
                 expected);
    for (int i = 0; i < TN_COUNT(signatures); i++)
        if (matches(&signatures[i], bytes))
            tn_raise(TN_INVALID_MODEL, "%s is %s, not %s\n  %s", name, signatures[i].what, expected,
                     signatures[i].advice);
}

static bool suits_a_model(const tn_field *field) {
    if (field->number == MODEL_IR_VERSION || field->number == MODEL_VERSION)
        return field->type == TN_WIRE_VARINT;
    return field->number == 0 || field->number > MODEL_OPSET || field->type == TN_WIRE_BYTES;
}

#define COPY_AGAIN "\n  download or export it again"

void tn_expect_model(tn_bytes bytes, const char *name) {
    enum { FIRST_VERSION_WITH_OPSETS = 3 };
    uint64_t version = 0;
    bool has_graph = false, has_opset = false;
    tn_wire_result result = TN_WIRE_OK;
    tn_field field = {0};
    tn_bytes rest = bytes;
    while (rest.size && result == TN_WIRE_OK) {
        result = tn_try_field(&rest, &field);
        if (!suits_a_model(&field)) result = TN_WIRE_MALFORMED;
        if (result != TN_WIRE_OK) break;
        if (field.number == MODEL_IR_VERSION) version = field.value;
        has_graph |= field.number == MODEL_GRAPH;
        has_opset |= field.number == MODEL_OPSET;
    }
    if (result == TN_WIRE_OK && has_graph &&
        (has_opset || (version && version < FIRST_VERSION_WITH_OPSETS)))
        return;

    tn_refuse_known_format(bytes, name, "an ONNX model");
    if (!version || (result == TN_WIRE_MALFORMED && !has_graph))
        tn_raise(TN_INVALID_MODEL, "%s is not an ONNX model", name);
    if (result == TN_WIRE_MALFORMED)
        tn_raise(TN_INVALID_MODEL, "%s is damaged near byte %zu" COPY_AGAIN, name,
                 bytes.size - rest.size);
    if (result == TN_WIRE_OK)
        tn_raise(TN_INVALID_MODEL, "%s is truncated or incomplete: it %s" COPY_AGAIN, name,
                 has_graph ? "imports no operator set" : "has no graph");
    uint64_t missing = field.value > rest.size ? field.value - rest.size : 1;
    tn_raise(TN_INVALID_MODEL,
             "%s is truncated: it has %zu bytes, and needs at least %" PRIu64 " more" COPY_AGAIN,
             name, bytes.size, missing);
}
