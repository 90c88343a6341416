// NVRTC, version 12 or 13. A function that returns an int returns 0 on success.
#pragma once

#include "backend/cuda/api/table.h"

// clang-format off
#define TN_NVRTC_FUNCTIONS(X)                                                                      \
    X(const char *, nvrtcGetErrorString, int error)                                                \
    X(int, nvrtcCreateProgram, void **program, const char *source, const char *name,               \
      int header_count, const char *const *headers, const char *const *header_names)               \
    X(int, nvrtcDestroyProgram, void **program)                                                    \
    X(int, nvrtcCompileProgram, void *program, int option_count, const char *const *options)       \
    X(int, nvrtcGetProgramLogSize, void *program, size_t *size)                                    \
    X(int, nvrtcGetProgramLog, void *program, char *log)                                           \
    X(int, nvrtcGetCUBINSize, void *program, size_t *size)                                         \
    X(int, nvrtcGetCUBIN, void *program, char *cubin)
// clang-format on

typedef struct tn_nvrtc_api {
    TN_NVRTC_FUNCTIONS(TN_DECLARE_FUNCTION)
} tn_nvrtc_api;
