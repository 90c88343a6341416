"""TensorRT's enumerations, with its numbering."""

import enum
from typing import Any

import ml_dtypes
import numpy as np


class _Enum(enum.IntEnum):
    __str__ = enum.Enum.__str__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


def _numbered(name: str, members: str) -> Any:
    make: Any = _Enum
    return make(name, members, start=0, module="tenon.trt")


class DataType(_Enum):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8
    INT4 = 9
    FP4 = 10
    E8M0 = 11
    # Tenon keeps these, which TensorRT narrows or refuses.
    DOUBLE = 100
    INT16 = 101
    UINT16 = 102
    UINT32 = 103
    UINT64 = 104

    @property
    def itemsize(self) -> int | float:
        return 0.5 if self in (DataType.INT4, DataType.FP4) else DTYPES[self].itemsize


_KINDS = [np.float32, np.float16, np.int8, np.int32, np.bool_, np.uint8, ml_dtypes.float8_e4m3fn]
_KINDS += [ml_dtypes.bfloat16, np.int64, ml_dtypes.int4, ml_dtypes.float4_e2m1fn]
_KINDS += [ml_dtypes.float8_e8m0fnu, np.float64, np.int16, np.uint16, np.uint32, np.uint64]
DTYPES: dict[DataType, np.dtype[Any]] = dict(zip(DataType, map(np.dtype, _KINDS), strict=True))


def data_type(dtype: Any) -> DataType:
    for member, known in DTYPES.items():
        if dtype is not None and known == dtype:
            return member
    raise TypeError(f"TensorRT has no type for {dtype}; use tenon.compile for this model")


def nptype(trt_type: DataType) -> Any:
    return DTYPES[trt_type].type


NetworkDefinitionCreationFlag = _numbered(
    "NetworkDefinitionCreationFlag",
    "EXPLICIT_BATCH STRONGLY_TYPED PREFER_JIT_PYTHON_PLUGINS PREFER_AOT_PYTHON_PLUGINS",
)
BuilderFlag = _numbered(
    "BuilderFlag",
    """FP16 INT8 DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS SAFETY_SCOPE
    OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS DIRECT_IO REJECT_EMPTY_ALGORITHMS
    VERSION_COMPATIBLE EXCLUDE_LEAN_RUNTIME FP8 ERROR_ON_TIMING_CACHE_MISS BF16
    DISABLE_COMPILATION_CACHE STRIP_PLAN REFIT_IDENTICAL WEIGHT_STREAMING INT4 REFIT_INDIVIDUAL
    STRICT_NANS MONITOR_MEMORY FP4 EDITABLE_TIMING_CACHE DISTRIBUTIVE_INDEPENDENCE STRICT_TYPES""",
)
OnnxParserFlag = _numbered("OnnxParserFlag", "NATIVE_INSTANCENORM")
MemoryPoolType = _numbered(
    "MemoryPoolType",
    "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM TACTIC_SHARED_MEMORY",
)
TacticSource = _numbered(
    "TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS"
)
PreviewFeature = _numbered(
    "PreviewFeature",
    """FASTER_DYNAMIC_SHAPES_0805 DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805 PROFILE_SHARING_0806
    ALIASED_PLUGIN_IO_10_03 RUNTIME_ACTIVATION_RESIZE_10_10""",
)
ProfilingVerbosity = _numbered("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
HardwareCompatibilityLevel = _numbered(
    "HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY"
)
DeviceType = _numbered("DeviceType", "GPU DLA")
EngineCapability = _numbered("EngineCapability", "STANDARD")
ExecutionContextAllocationStrategy = _numbered(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED"
)
CalibrationAlgoType = _numbered(
    "CalibrationAlgoType",
    "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION",
)
TensorIOMode = _numbered("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _numbered("TensorLocation", "DEVICE HOST")
TensorFormat = _numbered("TensorFormat", "LINEAR")
ErrorCode = _numbered(
    "ErrorCode",
    """SUCCESS INTERNAL_ERROR MEM_ALLOC_FAILED MODEL_DESERIALIZE_FAILED INVALID_VALUE INVALID_GRAPH
    INVALID_NODE UNSUPPORTED_GRAPH UNSUPPORTED_NODE""",
)

LayerType = _numbered(
    "LayerType",
    """CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION ELEMENTWISE
    PLUGIN UNARY PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX CONSTANT IDENTITY
    PLUGIN_V2 SLICE SHAPE PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR LOOP_OUTPUT SELECT
    FILL QUANTIZE DEQUANTIZE CONDITION CONDITIONAL_INPUT CONDITIONAL_OUTPUT SCATTER EINSUM ASSERTION
    ONE_HOT NON_ZERO GRID_SAMPLE NMS REVERSE_SEQUENCE NORMALIZATION PLUGIN_V3 SQUEEZE UNSQUEEZE
    CUMULATIVE FULLY_CONNECTED""",
)
ActivationType = _numbered(
    "ActivationType",
    """RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH
    THRESHOLDED_RELU GELU_ERF GELU_TANH""",
)
ElementWiseOperation = _numbered(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
UnaryOperation = _numbered(
    "UnaryOperation",
    """EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR
    ERF NOT SIGN ROUND ISINF ISNAN""",
)
ReduceOperation = _numbered("ReduceOperation", "SUM PROD MAX MIN AVG")
TopKOperation = _numbered("TopKOperation", "MAX MIN")
MatrixOperation = _numbered("MatrixOperation", "NONE TRANSPOSE VECTOR")
PoolingType = _numbered("PoolingType", "MAX AVERAGE")
PaddingMode = _numbered(
    "PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER"
)
ScaleMode = _numbered("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
GatherMode = _numbered("GatherMode", "DEFAULT ELEMENT ND")
ScatterMode = _numbered("ScatterMode", "ELEMENT ND")
InterpolationMode = _numbered("InterpolationMode", "NEAREST LINEAR CUBIC")
ResizeCoordinateTransformation = _numbered(
    "ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL"
)
ResizeRoundMode = _numbered("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")
