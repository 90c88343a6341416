"""TensorRT's Python interface, versions 8.6 and 10, on Tenon: `import tenon.trt as trt`."""

# ruff: noqa: F401

from typing import Any

from ._basics import Dims, IHostMemory, ILogger, Logger, Weights, volume
from ._basics import missing as _missing
from ._builder import Builder, IBuilderConfig, IInt8Calibrator, IOptimizationProfile, ITimingCache
from ._context import IExecutionContext, IOutputAllocator
from ._enums import (
    ActivationType,
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    ElementWiseOperation,
    EngineCapability,
    ErrorCode,
    ExecutionContextAllocationStrategy,
    GatherMode,
    HardwareCompatibilityLevel,
    InterpolationMode,
    LayerType,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PaddingMode,
    PoolingType,
    PreviewFeature,
    ProfilingVerbosity,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ScaleMode,
    ScatterMode,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TopKOperation,
    UnaryOperation,
    nptype,
)
from ._graph import ILayer, ITensor
from ._layers import (
    IActivationLayer,
    ICastLayer,
    IConcatenationLayer,
    IConstantLayer,
    IDequantizeLayer,
    IEinsumLayer,
    IElementWiseLayer,
    IFullyConnectedLayer,
    IGatherLayer,
    IIdentityLayer,
    IMatrixMultiplyLayer,
    INonZeroLayer,
    INormalizationLayer,
    IParametricReLULayer,
    IQuantizeLayer,
    IReduceLayer,
    IScaleLayer,
    IScatterLayer,
    ISelectLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
    ISoftMaxLayer,
    ISqueezeLayer,
    ITopKLayer,
    IUnaryLayer,
    IUnsqueezeLayer,
)
from ._network import INetworkDefinition
from ._parser import OnnxParser, ParserError
from ._runtime import ICudaEngine, Refitter, Runtime
from ._windows import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    ILRNLayer,
    IPaddingLayer,
    IPoolingLayer,
    IResizeLayer,
)

# Scripts choose their calls by this, so it is the version of TensorRT that the interface follows.
__version__ = "10.16.0"

float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int4, int8, int32, int64 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64
uint8, bool, fp4 = DataType.UINT8, DataType.BOOL, DataType.FP4

Dims2 = Dims3 = Dims4 = DimsHW = Permutation = Dims
ResizeMode = InterpolationMode
IInt8EntropyCalibrator = IInt8EntropyCalibrator2 = IInt8MinMaxCalibrator = IInt8Calibrator


def init_libnvinfer_plugins(logger: Any, namespace: str) -> Any:
    """The plugins that Tenon knows are built in."""
    return True


def __getattr__(name: str) -> Any:
    raise _missing("tenon.trt", name)
