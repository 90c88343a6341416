// The engine file: a network, its build options, and the code and tuning choices made from them.
// docs/engine-format.md describes the bytes.
#pragma once

#include "base/store.h"
#include "onnx/network.h"

// Everything here lives in the network's arena. The caller owns one reference to the network.
typedef struct tn_engine_file {
    tn_network *network; // frozen; its large tensors lie in the mapped file, aligned to 64 bytes
    tn_build_options build;
    tn_device_kind device;
    TN_VECTOR(tn_blob) blobs;
} tn_engine_file;

// A file, which is replaced atomically; or memory, which is written only if it is large enough.
typedef struct tn_engine_target {
    const char *path;
    uint8_t *memory;
    size_t capacity;
} tn_engine_target;

// Returns the size; raises. `build` is this version's whole struct; `store` may be NULL.
size_t tn_write_engine(tn_engine_target target, const tn_network *network,
                       const tn_build_options *build, tn_device_kind device, tn_store *store);

// Maps the file and verifies every checksum; raises.
tn_engine_file tn_read_engine_file(const char *path);

// The same from a copy of the file's bytes.
tn_engine_file tn_parse_engine_file(tn_bytes bytes);
