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

// Replaces `path` atomically; raises. `build` is this version's whole struct; `store` may be NULL.
void tn_write_engine_file(const char *path, const tn_network *network,
                          const tn_build_options *build, tn_device_kind device, tn_store *store);

// Maps the file and verifies every checksum; raises.
tn_engine_file tn_read_engine_file(const char *path);
