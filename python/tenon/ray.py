"""Tenon on Ray: a Ray Serve deployment, and a predictor for Ray Data.

A model here is an Engine, which travels through Ray's object store; or the path of an engine file
or an ONNX model, which every node must be able to read.
"""

import asyncio
import atexit
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._batching import Batcher, Outputs
from ._engine import Engine, compile, is_engine, load
from ._errors import InvalidArgument

__all__ = ["Predictor", "deployment", "predict", "start_local"]


def start_local(**options: Any) -> None:
    """Starts a Ray that listens on loopback and contacts no other host. Keywords go to ray.init.

    Serve's replicas are the exception: Ray gives each an internal port on every interface.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this is what keeps Ray from looking for an outward address on any system.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # On a small machine, Serve's proxy can take longer to start than Ray waits for.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    constants = sys.modules.get("ray._private.ray_constants")
    if constants and constants.ENABLE_RAY_CLUSTER:
        raise InvalidArgument(
            "call tenon.ray.start_local before importing ray, or set "
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"
        )
    import ray

    # Even with its statistics off, Ray asks the clouds' metadata services where it is running,
    # unless the home folder describes a cluster. So its own processes get a home that does.
    home, stand_in = os.environ.get("HOME", str(Path.home())), tempfile.mkdtemp(prefix="tenon-ray-")
    atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
    Path(stand_in, "ray_bootstrap_config.yaml").write_text("{}\n")
    # Workers get the real home back, so they must be told where Ray puts this cluster's token.
    variables = {"HOME": home}
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        variables["RAY_AUTH_TOKEN_PATH"] = str(Path(stand_in, ".ray", "auth_token"))
    environment = dict(options.pop("runtime_env", {}))
    environment["env_vars"] = variables | environment.get("env_vars", {})
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = stand_in
    try:
        ray.init("local", include_dashboard=False, runtime_env=environment, **options)
    finally:
        os.environ["HOME"] = home


def _open(model: Any, options: Mapping[str, Any]) -> Engine:
    import ray

    if isinstance(model, ray.ObjectRef):
        model = ray.get(model)
    if isinstance(model, Engine):
        return model
    return load(model, **options) if is_engine(model) else compile(model, **options)


def _ship(model: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any], int]:
    """What each actor is to open, with which options, and the GPUs that it needs."""
    import ray

    if isinstance(model, Engine):
        options = {"device": model.device, "threads": model._handle.threads, **options}
        options.setdefault("trust_host_code", True)
        model = ray.put(bytes(model.serialize()))
    else:
        model = os.path.abspath(model)
    if options.get("device"):
        return model, dict(options), int(options["device"].startswith("cuda"))
    return model, dict(options), int(ray.cluster_resources().get("GPU", 0) > 0)


class _Replica:
    def __init__(self, model: Any, options: dict[str, Any], pad: Any, batching: Any) -> None:
        from ray import serve

        self._batcher = Batcher(_open(model, options), pad)

        async def run_batch(requests: list[Any]) -> list[Outputs | Exception]:
            return await asyncio.to_thread(self._batcher.run, requests)

        self._run_batch = serve.batch(**batching)(run_batch)

    async def run(self, inputs: Any) -> Outputs:
        result = await self._run_batch(inputs)
        if isinstance(result, Exception):
            raise result
        return result

    async def __call__(self, request: Any) -> Any:
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        if not isinstance(request, Request):
            return await self.run(request)
        try:
            outputs = await self.run(await request.json())
        except (ValueError, TypeError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return {name: _as_json(value) for name, value in outputs.items()}


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are null."""
    if not isinstance(value, np.ndarray):
        return value and [_as_json(item) for item in value]
    if value.dtype.kind in "fV" and "int" not in value.dtype.name:
        wide = value.astype(np.float64)
        return np.where(np.isfinite(wide), wide, np.array(None)).tolist()
    return value.tolist()


def deployment(
    model: Any,
    *,
    num_replicas: int | str = 1,
    max_batch_size: int = 32,
    batch_wait_timeout_s: float = 0.002,
    pad: Mapping[str, Any] | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """An application for serve.run, with one engine in each replica, and a GPU for each engine.

    A request is a dict of inputs, through a handle or as JSON over HTTP. Up to max_batch_size of
    them run together. `pad` gives the inputs that may be padded to a common length, each with its
    filler. engine_options go to tenon.load or tenon.compile, and the rest to serve.deployment.
    """
    from ray import serve

    shipped, opening, gpus = _ship(model, engine_options or {})
    options["ray_actor_options"] = {"num_gpus": gpus} | options.get("ray_actor_options", {})
    options = {"name": "tenon", "max_ongoing_requests": 4 * max_batch_size} | options
    batching = {"max_batch_size": max_batch_size, "batch_wait_timeout_s": batch_wait_timeout_s}
    made = serve.deployment(_Replica, num_replicas=num_replicas, **options)
    return made.bind(shipped, opening, pad, batching)


class Predictor:
    """For Dataset.map_batches. It reads the column of each input, and adds one for each output."""

    def __init__(
        self,
        model: Any,
        pad: Mapping[str, Any] | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._batcher = Batcher(_open(model, engine_options or {}), pad)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        engine = self._batcher.engine
        ports = {port.name: port for port in engine.inputs}
        if missing := ports.keys() - batch.keys():
            raise InvalidArgument(f"the dataset has no column for {', '.join(sorted(missing))}")

        # Ray Data keeps Python's numbers as 64 bits, whatever the model takes.
        def typed(name: str, values: Any) -> np.ndarray:
            array, wanted = np.asarray(values), ports[name].dtype
            is_like = wanted is not None and np.can_cast(array.dtype, wanted, "same_kind")
            if not is_like:
                return array
            converted = array.astype(wanted, copy=False)
            if converted.dtype.kind in "iu" and not np.array_equal(converted, array):
                raise InvalidArgument(f"column '{name}' holds a value that does not fit {wanted}")
            return converted

        # Rows of unequal lengths come as an array of objects.
        if not any(batch[name].dtype == object for name in ports):
            return dict(batch) | engine.run({name: typed(name, batch[name]) for name in ports})
        rows = zip(*(batch[name] for name in ports), strict=True)
        requests = [[typed(*pair)[None] for pair in zip(ports, row, strict=True)] for row in rows]
        columns = {port.name: np.empty(len(requests), object) for port in engine.outputs}
        for row, result in enumerate(self._batcher.run(requests)):
            if isinstance(result, Exception):
                raise result
            for name, column in columns.items():
                column[row] = result[name][0]
        return dict(batch) | columns


def predict(
    dataset: Any,
    model: Any,
    *,
    batch_size: int = 256,
    workers: int = 1,
    pad: Mapping[str, Any] | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """The dataset with the model's outputs as further columns. The rest goes to map_batches."""
    import ray.data

    shipped, opening, gpus = _ship(model, engine_options or {})
    options = {"num_gpus": gpus, "compute": ray.data.ActorPoolStrategy(size=workers)} | options
    arguments = (shipped, pad, opening)
    return dataset.map_batches(
        Predictor, fn_constructor_args=arguments, batch_size=batch_size, **options
    )
