"""Builder, its configuration and optimisation profiles."""

from collections.abc import Iterable
from typing import Any

from .._engine import build, build_options
from .._errors import Error, InvalidArgument
from .._handle import Handle
from ._basics import Dims, Flagged, IHostMemory, ILogger, Object, log_hook
from ._enums import (
    BuilderFlag,
    DeviceType,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    ProfilingVerbosity,
)
from ._network import INetworkDefinition
from ._runtime import ICudaEngine, current_gpu

_NO_LIMIT = 1 << 62


class IOptimizationProfile(Object):
    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}
        self._values: dict[str, list[list[int]]] = {}

    def set_shape(
        self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]
    ) -> None:
        shapes = [Dims(shape) for shape in (min, opt, max)]
        ordered = all(0 <= a <= b <= c for a, b, c in zip(*shapes, strict=False))
        if not ordered or len({len(shape) for shape in shapes}) != 1:
            raise RuntimeError(f"the shapes for '{input}' are not in the order min <= opt <= max")
        self._shapes[input] = shapes

    def get_shape(self, input: str) -> list[Dims]:
        return self._shapes.get(input, [])

    def set_shape_input(self, input: str, min: Any, opt: Any, max: Any) -> None:
        self._values[input] = [list(min), list(opt), list(max)]

    def get_shape_input(self, input: str) -> list[list[int]]:
        return self._values.get(input, [])


class ITimingCache(Object):
    """Tenon keeps its timings in its own disk cache, so this only holds what it was given."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._data)

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        return True

    def reset(self) -> bool:
        self._data = b""
        return True


class IInt8Calibrator(Object):
    """Scripts derive from this. Tenon does not call it."""


class IBuilderConfig(Flagged):
    """Of all this, the precision flags and the profiles matter. The rest is only kept."""

    def __init__(self) -> None:
        self.flags = 1 << BuilderFlag.TF32
        self.builder_optimization_level, self.avg_timing_iterations = 3, 1
        self.max_aux_streams = self.DLA_core = -1
        self.default_device_type = DeviceType.GPU
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self.int8_calibrator = self.progress_monitor = self.profile_stream = None
        self._profiles: list[IOptimizationProfile] = []
        self._limits: dict[int, int] = {}
        self._features: dict[int, bool] = {}
        self._tactic_sources = 0
        self._timing_cache: ITimingCache | None = None

    def set_memory_pool_limit(self, pool: int, pool_size: int) -> None:
        self._limits[pool] = pool_size

    def get_memory_pool_limit(self, pool: int) -> int:
        return self._limits.get(pool, _NO_LIMIT)

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        return True

    def set_preview_feature(self, feature: int, enable: bool) -> None:
        self._features[feature] = enable

    def get_preview_feature(self, feature: int) -> bool:
        return self._features.get(feature, False)

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        return ITimingCache(bytes(serialized_timing_cache))

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache


class Builder(Object):
    platform_has_tf32 = platform_has_fast_fp16 = platform_has_fast_int8 = True
    num_DLA_cores = 0

    def __init__(self, logger: ILogger) -> None:
        self.logger, self.max_threads, self.max_batch_size = logger, 0, 1

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        try:
            network._graph.to_network().infer()
        except Error:
            return False
        return True

    def _precision(self, network: INetworkDefinition, config: IBuilderConfig) -> str | None:
        if config.get_flag(BuilderFlag.INT8) and config.int8_calibrator is not None:
            message = "the calibrator is not used: INT8 work comes from a model's Q/DQ nodes alone"
            self.logger.log(ILogger.WARNING, message)
        is_typed = network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        for name in ("TF32",) if is_typed else ("FP16", "BF16", "TF32"):
            if config.get_flag(BuilderFlag[name]):
                return name.lower()
        return None

    def build_engine(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine | None:
        """Logs a failure, and returns None."""
        try:
            profiles = [profile._shapes for profile in config._profiles]
            if any(shapes.keys() != profiles[0].keys() for shapes in profiles):
                raise InvalidArgument("the optimisation profiles do not name the same inputs")
            least, usual, most = (
                [{name: shapes[name][k][:] for name in profiles[0]} for shapes in profiles]
                for k in range(3)
            )
            precision = self._precision(network, config)
            kept = network._graph.kept_in_float32() if precision in ("fp16", "bf16") else []
            options = build_options(precision, usual, least, most, keep_fp32=kept)
            handle = Handle(None, current_gpu(), None, None, log=log_hook(self.logger))
            return ICudaEngine(build(network._graph.to_network(), options, handle), self.logger)
        except Error as error:
            self.logger.log(ILogger.ERROR, str(error))
            return None

    build_engine_with_config = build_engine

    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory | None:
        engine = self.build_engine(network, config)
        return None if engine is None else engine.serialize()
