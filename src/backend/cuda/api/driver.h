// The CUDA driver, version 12.0 or later. Every function returns 0 on success.
#pragma once

#include "backend/cuda/api/table.h"

// A stream that every thread has, and that is never destroyed.
#define TN_CU_STREAM_PER_THREAD ((void *)2)

#define TN_DRIVER_CONSTANTS(X)                                                                     \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                                                          \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                                                   \
    X(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                                             \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                            \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                   \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                                \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                            \
    X(CU_STREAM_SET_CAPTURE_DEPENDENCIES, 1)                                                       \
    X(CU_GRAPH_NODE_TYPE_KERNEL, 0)                                                                \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                          \
    X(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 14)                                     \
    X(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                                                    \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                    \
    X(CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 14)                                    \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                            \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                                                        \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                            \
    X(CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                                               \
    X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                               \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                       \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

enum { TN_DRIVER_CONSTANTS(TN_DECLARE_CONSTANT) };

// CUlaunchAttribute
typedef struct tn_launch_attribute {
    int id;
    int padding;
    unsigned value[16];
} tn_launch_attribute;

// CUlaunchConfig
typedef struct tn_launch_config {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    void *stream;
    tn_launch_attribute *attributes;
    unsigned attribute_count;
} tn_launch_config;

// CUDA_KERNEL_NODE_PARAMS_v2
typedef struct tn_kernel_node {
    void *function;
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    void **parameters;
    void *unused[3];
} tn_kernel_node;

// CUgraphExecUpdateResultInfo
typedef struct tn_graph_update {
    int result;
    void *nodes[2];
} tn_graph_update;

// CUtensorMap, which must be aligned to 64 bytes.
enum { TN_TENSOR_MAP_BYTES = 128 };

// clang-format off
#define TN_DRIVER_FUNCTIONS(X)                                                                     \
    X(int, cuInit, unsigned flags)                                                                 \
    X(int, cuDriverGetVersion, int *version)                                                       \
    X(int, cuGetErrorString, int error, const char **text)                                         \
    X(int, cuDeviceGetCount, int *count)                                                           \
    X(int, cuDeviceGet, int *device, int ordinal)                                                  \
    X(int, cuDeviceGetName, char *name, int size, int device)                                      \
    X(int, cuDeviceGetAttribute, int *value, int attribute, int device)                            \
    X(int, cuDevicePrimaryCtxRetain, void **context, int device)                                   \
    X(int, cuDevicePrimaryCtxRelease_v2, int device)                                               \
    X(int, cuCtxPushCurrent_v2, void *context)                                                     \
    X(int, cuCtxPopCurrent_v2, void **context)                                                     \
    X(int, cuMemAlloc_v2, void **memory, size_t bytes)                                             \
    X(int, cuMemFree_v2, void *memory)                                                             \
    X(int, cuMemHostAlloc, void **memory, size_t bytes, unsigned flags)                            \
    X(int, cuMemFreeHost, void *memory)                                                            \
    X(int, cuPointerGetAttribute, void *value, int attribute, const void *memory)                  \
    X(int, cuMemcpyAsync, void *target, const void *source, size_t bytes, void *stream)            \
    X(int, cuMemsetD8Async, void *target, unsigned char value, size_t bytes, void *stream)         \
    X(int, cuStreamCreate, void **stream, unsigned flags)                                          \
    X(int, cuStreamDestroy_v2, void *stream)                                                       \
    X(int, cuStreamSynchronize, void *stream)                                                      \
    X(int, cuStreamIsCapturing, void *stream, int *status)                                         \
    X(int, cuStreamBeginCapture_v2, void *stream, int mode)                                        \
    X(int, cuStreamGetCaptureInfo_v2, void *stream, int *status, uint64_t *id, void **graph,       \
      void *const **nodes, size_t *count)                                                          \
    X(int, cuStreamUpdateCaptureDependencies, void *stream, void **nodes, size_t count,            \
      unsigned flags)                                                                              \
    X(int, cuStreamEndCapture, void *stream, void **graph)                                         \
    X(int, cuEventCreate, void **event, unsigned flags)                                            \
    X(int, cuEventDestroy_v2, void *event)                                                         \
    X(int, cuEventRecord, void *event, void *stream)                                               \
    X(int, cuEventSynchronize, void *event)                                                        \
    X(int, cuEventElapsedTime, float *milliseconds, void *start, void *end)                        \
    X(int, cuGraphGetNodes, void *graph, void **nodes, size_t *count)                              \
    X(int, cuGraphNodeGetType, void *node, int *type)                                              \
    X(int, cuGraphDestroy, void *graph)                                                            \
    X(int, cuGraphInstantiateWithFlags, void **executable, void *graph, unsigned long long flags)  \
    X(int, cuGraphExecUpdate_v2, void *executable, void *graph, tn_graph_update *update)           \
    X(int, cuGraphExecKernelNodeSetParams_v2, void *executable, void *node,                        \
      const tn_kernel_node *kernel)                                                                \
    X(int, cuGraphLaunch, void *executable, void *stream)                                          \
    X(int, cuGraphExecDestroy, void *executable)                                                   \
    X(int, cuModuleLoadData, void **module, const void *image)                                     \
    X(int, cuModuleUnload, void *module)                                                           \
    X(int, cuModuleGetFunction, void **function, void *module, const char *name)                   \
    X(int, cuFuncSetAttribute, void *function, int attribute, int value)                           \
    X(int, cuLaunchKernelEx, const tn_launch_config *config, void *function, void **parameters,    \
      void **extra)                                                                                \
    X(int, cuTensorMapEncodeTiled, void *map, int type, uint32_t rank, void *address,              \
      const uint64_t *sizes, const uint64_t *strides, const uint32_t *box, const uint32_t *steps,  \
      int interleave, int swizzle, int promotion, int fill)                                        \
    X(int, cuTensorMapEncodeIm2col, void *map, int type, uint32_t rank, void *address,             \
      const uint64_t *sizes, const uint64_t *strides, const int *lower_corner,                     \
      const int *upper_corner, uint32_t channels, uint32_t pixels, const uint32_t *steps,          \
      int interleave, int swizzle, int promotion, int fill)
// clang-format on

typedef struct tn_driver_api {
    TN_DRIVER_FUNCTIONS(TN_DECLARE_FUNCTION)
} tn_driver_api;
