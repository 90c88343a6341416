"""Tenon's own declarations of NVIDIA's libraries, against NVIDIA's headers where they exist."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT

INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"

# Two functions match if their results, their parameters and what those point to have one layout.
COMPARISONS = """
#include <type_traits>
template <typename A, typename B> constexpr bool alike() {
    if constexpr (std::is_void_v<A> || std::is_void_v<B>)
        return std::is_void_v<A> && std::is_void_v<B>;
    else if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
        using Ours = std::remove_pointer_t<A>;
        if constexpr (std::is_void_v<Ours>) return true;
        else return alike<Ours, std::remove_pointer_t<B>>();
    } else
        return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
template <typename R, typename... A, typename S, typename... B>
constexpr bool alike(R (*)(A...), S (*)(B...)) {
    return alike<R, S>() && (alike<A, B>() && ...);
}
#define CONSTANT(name, value) static_assert(int(name) == value, #name);
#define FUNCTION(result, name, ...) \\
    static_assert(alike((result (*)(__VA_ARGS__))nullptr, (decltype(&name))nullptr), #name);
#define FIELD(ours, field, theirs, their_field) \\
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field), #field);
"""

CHECKS = {
    ("driver.h", "cuda.h"): """
        #if CUDA_VERSION >= 13000  // whose driver keeps these, though its header has later forms
        #undef cuStreamUpdateCaptureDependencies
        #undef cuStreamGetCaptureInfo
        CUresult cuStreamUpdateCaptureDependencies(CUstream, CUgraphNode *, size_t, unsigned);
        CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, cuuint64_t *,
                                           CUgraph *, const CUgraphNode **, size_t *);
        #endif
        TN_DRIVER_CONSTANTS(CONSTANT) TN_DRIVER_FUNCTIONS(FUNCTION)
        static_assert(sizeof(tn_launch_attribute) == sizeof(CUlaunchAttribute));
        static_assert(TN_TENSOR_MAP_BYTES == sizeof(CUtensorMap));
        FIELD(tn_launch_attribute, value[0], CUlaunchAttribute, value.clusterDim.x)
        FIELD(tn_launch_attribute, value[2], CUlaunchAttribute, value.clusterDim.z)
        FIELD(tn_launch_config, block, CUlaunchConfig, blockDimX)
        FIELD(tn_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
        FIELD(tn_launch_config, stream, CUlaunchConfig, hStream)
        FIELD(tn_launch_config, attributes, CUlaunchConfig, attrs)
        FIELD(tn_launch_config, attribute_count, CUlaunchConfig, numAttrs)
        FIELD(tn_kernel_node, block, CUDA_KERNEL_NODE_PARAMS_v2, blockDimX)
        FIELD(tn_kernel_node, shared_bytes, CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)
        FIELD(tn_kernel_node, parameters, CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)
    """,
    ("nvrtc.h", "nvrtc.h"): "TN_NVRTC_FUNCTIONS(FUNCTION)",
    ("cublaslt.h", "cublasLt.h"): """
        TN_CUBLASLT_CONSTANTS(CONSTANT) TN_CUBLASLT_FUNCTIONS(FUNCTION)
        FIELD(tn_cublaslt_choice, workspace, cublasLtMatmulHeuristicResult_t, workspaceSize)
        FIELD(tn_cublaslt_choice, status, cublasLtMatmulHeuristicResult_t, state)
    """,
    ("cudnn.h", "cudnn.h"): "TN_CUDNN_CONSTANTS(CONSTANT) TN_CUDNN_FUNCTIONS(FUNCTION)",
}


@pytest.mark.parametrize(("ours", "theirs"), CHECKS)
def test_declarations_match_nvidias(ours, theirs):
    if not (INCLUDE / theirs).exists() or not shutil.which("c++"):
        pytest.skip(f"{theirs} or a C++ compiler is not installed")
    source = f'#include <{theirs}>\n#include "backend/cuda/api/{ours}"\n'
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{INCLUDE}", f"-I{ROOT / 'src'}"]
    result = subprocess.run(
        [*command, "-xc++", "-"],
        input=source + COMPARISONS + CHECKS[ours, theirs],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
