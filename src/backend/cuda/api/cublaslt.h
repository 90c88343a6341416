// cuBLASLt, version 12 or 13. A function that returns an int returns 0 on success.
#pragma once

#include "backend/cuda/api/table.h"

#define TN_CUBLASLT_CONSTANTS(X)                                                                   \
    X(CUDA_R_32F, 0)                                                                               \
    X(CUDA_R_64F, 1)                                                                               \
    X(CUDA_R_16F, 2)                                                                               \
    X(CUDA_R_16BF, 14)                                                                             \
    X(CUBLAS_OP_N, 0)                                                                              \
    X(CUBLAS_OP_T, 1)                                                                              \
    X(CUBLAS_COMPUTE_32F, 68)                                                                      \
    X(CUBLAS_COMPUTE_64F, 70)                                                                      \
    X(CUBLAS_COMPUTE_32F_FAST_TF32, 77)                                                            \
    X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                                                       \
    X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)                                              \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3)                                                              \
    X(CUBLASLT_MATMUL_DESC_TRANSB, 4)                                                              \
    X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                                                            \
    X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                                                        \
    X(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 26)                                                     \
    X(CUBLASLT_EPILOGUE_DEFAULT, 1)                                                                \
    X(CUBLASLT_EPILOGUE_RELU, 2)                                                                   \
    X(CUBLASLT_EPILOGUE_BIAS, 4)                                                                   \
    X(CUBLASLT_EPILOGUE_RELU_BIAS, 6)                                                              \
    X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)                                                   \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)                                                 \
    X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)                                               \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)                                               \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)                                               \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)                                               \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

enum { TN_CUBLASLT_CONSTANTS(TN_DECLARE_CONSTANT) };

// cublasLtMatmulHeuristicResult_t
typedef struct tn_cublaslt_choice {
    uint64_t algorithm[8];
    size_t workspace;
    int status;
    float waves;
    int reserved[4];
} tn_cublaslt_choice;

// clang-format off
#define TN_CUBLASLT_FUNCTIONS(X)                                                                   \
    X(size_t, cublasLtGetVersion, void)                                                            \
    X(const char *, cublasLtGetStatusString, int status)                                           \
    X(int, cublasLtCreate, void **handle)                                                          \
    X(int, cublasLtDestroy, void *handle)                                                          \
    X(int, cublasLtMatrixLayoutCreate, void **layout, int type, uint64_t rows, uint64_t columns,   \
      int64_t leading)                                                                             \
    X(int, cublasLtMatrixLayoutSetAttribute, void *layout, int name, const void *value,            \
      size_t size)                                                                                 \
    X(int, cublasLtMatrixLayoutDestroy, void *layout)                                              \
    X(int, cublasLtMatmulDescCreate, void **operation, int compute_type, int scale_type)           \
    X(int, cublasLtMatmulDescSetAttribute, void *operation, int name, const void *value,           \
      size_t size)                                                                                 \
    X(int, cublasLtMatmulDescDestroy, void *operation)                                             \
    X(int, cublasLtMatmulPreferenceCreate, void **preference)                                      \
    X(int, cublasLtMatmulPreferenceSetAttribute, void *preference, int name, const void *value,    \
      size_t size)                                                                                 \
    X(int, cublasLtMatmulPreferenceDestroy, void *preference)                                      \
    X(int, cublasLtMatmulAlgoGetHeuristic, void *handle, void *operation, void *a_layout,          \
      void *b_layout, void *c_layout, void *d_layout, void *preference, int wanted,                \
      tn_cublaslt_choice *choices, int *count)                                                     \
    X(int, cublasLtMatmul, void *handle, void *operation, const void *alpha, const void *a,        \
      void *a_layout, const void *b, void *b_layout, const void *beta, const void *c,              \
      void *c_layout, void *d, void *d_layout, const void *algorithm, void *workspace,             \
      size_t workspace_bytes, void *stream)
// clang-format on

typedef struct tn_cublaslt_api {
    TN_CUBLASLT_FUNCTIONS(TN_DECLARE_FUNCTION)
} tn_cublaslt_api;
