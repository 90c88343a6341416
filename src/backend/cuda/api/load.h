// Opens NVIDIA's libraries, which then stay open. Each function fills in its table, or raises
// TN_UNAVAILABLE with what to do. `major` is the latest major version of CUDA that the driver runs.
#pragma once

#include "backend/cuda/api/cublaslt.h"
#include "backend/cuda/api/cudnn.h"
#include "backend/cuda/api/driver.h"
#include "backend/cuda/api/nvrtc.h"

enum { TN_OLDEST_CUDA = 12, TN_LATEST_CUDA = 13 };

void tn_load_driver(tn_driver_api *api);
void tn_load_nvrtc(tn_nvrtc_api *api, int major);
void tn_load_cublaslt(tn_cublaslt_api *api, int major);
void tn_load_cudnn(tn_cudnn_api *api);

// An environment variable; NULL if it is unset or empty, or the process is privileged.
const char *tn_cuda_setting(const char *name);
