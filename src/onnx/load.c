// The public ways in from bytes: a model from a file or from memory, and ONNX's .pb data files.
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"
#include "onnx/schema.h"

typedef struct loading {
    tn_reader reader;
    tn_bytes bytes;
    tn_network *network;
    bool recognised; // as a model, so that later messages do not name the file
} loading;

static const char *folder_of(tn_arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    if (!slash) return ".";
    return slash == path ? "/" : tn_format(arena, "%.*s", (int)(slash - path), path);
}

static void load(void *argument) {
    loading *call = argument;
    tn_reader *reader = &call->reader;
    call->network = tn_network_new();
    tn_arena *arena = reader->arena = &call->network->arena;
    tn_bytes bytes = call->bytes;
    if (reader->path) {
        bytes = tn_map_file(arena, reader->path);
        reader->mapped = true;
        reader->folder = folder_of(arena, reader->path);
    } else {
        bytes.data = TN_COPY(arena, uint8_t, bytes.data, bytes.size);
    }
    tn_expect_model(bytes, reader->path ? reader->path : "the data");
    call->recognised = true;
    tn_read_model(reader, bytes, call->network);
    call->network->data_paths = reader->data_paths;
    // Reading a field brings in the weights around it.
    if (reader->mapped) tn_evict_mapped(bytes.data, bytes.size);
}

static tn_status run_loading(loading *call, tn_network **network) {
    tn_status status = tn_protect(load, call);
    if (status == TN_OK) {
        *network = call->network;
        return TN_OK;
    }
    if (call->recognised && call->reader.path) tn_error_note("in %s", call->reader.path);
    tn_network_destroy(call->network);
    return status;
}

tn_status tn_network_load(const char *path, tn_network **network) {
    if (network) *network = NULL;
    if (!path || !network)
        return tn_error(TN_INVALID_ARGUMENT,
                        "tn_network_load needs a path and a place for the network");
    return run_loading(&(loading){.reader.path = path}, network);
}

tn_status tn_network_parse(const void *bytes, size_t size, const char *folder,
                           tn_network **network) {
    if (network) *network = NULL;
    if ((!bytes && size) || !network)
        return tn_error(TN_INVALID_ARGUMENT,
                        "tn_network_parse needs bytes and a place for the network");
    if (folder && !*folder) folder = ".";
    return run_loading(&(loading){.reader.folder = folder, .bytes = {bytes, size}}, network);
}

const char *tn_network_data_file(const tn_network *network, int index) {
    return network && index >= 0 && index < network->data_paths.count
               ? network->data_paths.items[index]
               : NULL;
}

typedef struct owned_proto {
    tn_proto proto;
    tn_arena arena;
    TN_VECTOR(tn_tensor) tensors;
} owned_proto;

typedef struct proto_parsing {
    tn_bytes bytes;
    tn_kind kind;
    tn_reader reader;
    owned_proto *owned;
} proto_parsing;

// The copy is aligned, and no longer leans on the caller's bytes.
static void add_tensor(owned_proto *owned, tn_onnx_tensor read) {
    size_t size = tn_type_bytes(read.type, tn_element_count(read.rank, read.shape));
    void *data = tn_duplicate(&owned->arena, read.data, size, 1);
    TN_PUSH(&owned->arena, owned->tensors,
            (tn_tensor){.type = read.type, .rank = read.rank, .shape = read.shape, .data = data});
}

// Returns whether anything was inside. The outermost name is set last.
static bool read_container(proto_parsing *call, tn_bytes message, tn_kind kind) {
    const char *name = "";
    int found = 0;
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number == CONTAINER_NAME) name = tn_field_name(call->reader.arena, &field);
        if (field.number < CONTAINER_TENSOR || field.number > CONTAINER_OPTIONAL) continue;
        tn_bytes inner = tn_field_bytes(&field);
        bool wants_sequence = kind == TN_OPTIONAL_SEQUENCE;
        if (field.number == CONTAINER_TENSOR && !wants_sequence)
            add_tensor(call->owned, tn_read_tensor(&call->reader, inner));
        else if (field.number == CONTAINER_SPARSE_TENSOR && !wants_sequence)
            add_tensor(call->owned, tn_read_sparse_tensor(&call->reader, inner));
        else if (field.number == CONTAINER_SEQUENCE && wants_sequence)
            read_container(call, inner, TN_SEQUENCE);
        else
            tn_raise(TN_INVALID_MODEL, "the data holds something other than %s",
                     wants_sequence ? "a sequence" : "tensors");
        if (found++ && kind != TN_SEQUENCE)
            tn_raise(TN_INVALID_MODEL, "an optional holds more than one value");
    }
    call->owned->proto.name = name;
    return found != 0;
}

static void parse_proto(void *argument) {
    proto_parsing *call = argument;
    owned_proto *owned = call->owned;
    call->reader.arena = &owned->arena;
    bool present = true;
    if (call->kind == TN_TENSOR) {
        tn_onnx_tensor tensor = tn_read_tensor(&call->reader, call->bytes);
        owned->proto.name = tensor.name;
        add_tensor(owned, tensor);
    } else {
        present = read_container(call, call->bytes, call->kind) || call->kind == TN_SEQUENCE;
    }
    owned->proto.count = present ? owned->tensors.count : TN_ABSENT;
    owned->proto.tensors = owned->tensors.items;
}

tn_status tn_proto_parse(const void *bytes, size_t size, tn_kind kind, tn_proto **proto) {
    if (proto) *proto = NULL;
    if ((!bytes && size) || !proto || (unsigned)kind > TN_OPTIONAL_SEQUENCE)
        return tn_error(TN_INVALID_ARGUMENT,
                        "tn_proto_parse needs bytes, a valid kind and a place for the result");
    owned_proto *owned = calloc(1, sizeof(*owned));
    if (!owned) return tn_error(TN_OUT_OF_MEMORY, "out of host memory");
    proto_parsing call = {.bytes = {bytes, size}, .kind = kind, .owned = owned};
    tn_status status = tn_protect(parse_proto, &call);
    if (status == TN_OK)
        *proto = &owned->proto;
    else
        tn_proto_destroy(&owned->proto);
    return status;
}

void tn_proto_destroy(tn_proto *proto) {
    if (!proto) return;
    owned_proto *owned = (owned_proto *)proto;
    tn_arena_release(&owned->arena);
    free(owned);
}
