"""A run of nodes that Tenon computes, with an engine for each set of weights that it meets."""

import operator
import threading
import warnings
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx

from .._builder import Builder
from .._engine import Engine, compile
from .._errors import Cancelled, Error, InvalidArgument, OutOfMemory
from .._libraries import torch_on
from ._convert import OPSET, SYMBOLIC, CannotConvert, Graph

# A weight that changes this often is being trained, or is state. It becomes an input.
MOST_REFITS = 3

_version = operator.attrgetter("_version")


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch."""


def memory_order(example: Any) -> list[int] | None:
    """The axes of a dense tensor, outermost first, if that is not their own order."""
    if not isinstance(example, torch.Tensor):
        return None
    sizes, strides = (
        [x.node.hint if isinstance(x, torch.SymInt) else x for x in numbers]
        for numbers in (example.shape, example.stride())
    )
    if None in sizes or None in strides:
        return None
    order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    moved, step = [axis for axis in order if sizes[axis] != 1], 1
    for axis in reversed(moved):
        if strides[axis] != step:
            return None
        step *= sizes[axis]
    return None if moved == sorted(moved) else order


def _state_of(weights: Sequence[Any]) -> tuple[list[int], list[int]]:
    try:
        versions = list(map(_version, weights))
    except RuntimeError:
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
    return list(map(torch.Tensor.data_ptr, weights)), versions


@dataclass
class _Built:
    engine: Engine
    fed: list[int]  # the arguments that are its inputs
    state: tuple[list[int], list[int]]
    watchers: list[Any]
    refits: dict[int, int] = field(default_factory=dict)


class Segment(torch.nn.Module):
    """Takes the arguments of `module`, and returns its tuple. Those at `weights` rarely change."""

    def __init__(
        self, module: fx.GraphModule, weights: Collection[int], options: dict[str, Any]
    ) -> None:
        super().__init__()
        self.module = module
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = list(module.graph.output_node().args[0])
        self._weights = sorted(weights)
        self._built: dict[tuple[int, ...], _Built] = {}
        self._lock = threading.Lock()
        self._has_failed = False

        examples = [node.meta.get("val") for node in module.graph.nodes]
        gpus = [x.device.index for x in examples if isinstance(x, torch.Tensor) and x.is_cuda]
        self._home = torch_on(gpus[0] or 0 if gpus else -1)
        self._options: dict[str, Any] = {"device": str(self._home.device)} | options
        if gpus and torch.get_float32_matmul_precision() != "highest":
            self._options.setdefault("precision", "tf32")
        # The outputs that are numbers, belong on another device, or are not row-major.
        self._orders = [memory_order(node.meta["val"]) for node in self._outputs]
        self._unusual = [
            index
            for index, node in enumerate(self._outputs)
            if self._orders[index] or getattr(node.meta["val"], "device", None) != self._home.device
        ]

    @property
    def engines(self) -> list[Engine]:
        return [built.engine for built in self._built.values()]

    def _convert(self, arguments: Sequence[Any]) -> tuple[Builder, list[int]]:
        builder = Builder(OPSET)
        graph = Graph(builder)
        for index, node in enumerate(self._placeholders):
            if index in self._weights:
                builder.add_constant(node.name, self._home.to_numpy(arguments[index]))
            elif isinstance(node.meta["val"], torch.Tensor):
                graph.feed(node)
        for node in self._placeholders:
            if isinstance(node.meta["val"], SYMBOLIC):
                graph.offer(node)
        for node in self.module.graph.nodes:
            if node.op == "call_function":
                graph.convert(node)
        for node, order in zip(self._outputs, self._orders, strict=True):
            kind, attributes = ("Transpose", {"perm": order}) if order else ("Identity", {})
            builder.add_operation(kind, [graph.values[node].name], [node.name], attributes)
            builder.add_output(node.name)
        return builder, [self._placeholders.index(node) for node in graph.fed]

    def _build(self, arguments: Sequence[Any]) -> _Built:
        weights = [arguments[index] for index in self._weights]
        key, cache = tuple(map(id, weights)), weakref.ref(self)

        def forget(_: Any) -> None:
            if segment := cache():
                segment._built.pop(key, None)

        state = _state_of(weights)
        network, fed = self._convert(arguments)
        watchers = [weakref.ref(weight, forget) for weight in weights]
        self._built[key] = _Built(compile(network, **self._options), fed, state, watchers)
        return self._built[key]

    def _refresh(self, arguments: Sequence[Any]) -> _Built:
        weights = [arguments[index] for index in self._weights]
        built, state = self._built.get(tuple(map(id, weights))), _state_of(weights)
        if built is None:
            return self._build(arguments)
        changed = [
            index
            for place, index in enumerate(self._weights)
            if any(now[place] != then[place] for now, then in zip(state, built.state, strict=True))
        ]
        for index in changed:
            built.refits[index] = built.refits.get(index, 0) + 1
        if any(built.refits[index] >= MOST_REFITS for index in changed):
            self._weights = [index for index in self._weights if index not in changed]
            self._built.clear()
            return self._build(arguments)
        built.engine.refit({self._placeholders[index].name: arguments[index] for index in changed})
        built.state = state
        return built

    def forward(self, *arguments: Any) -> Sequence[Any]:
        weights = list(map(arguments.__getitem__, self._weights))
        built = self._built.get(tuple(map(id, weights)))
        if built is None or built.state != _state_of(weights):
            built = self._try_to_refresh(arguments)
        if built is None:
            return self.module(*arguments)
        values = [arguments[index] for index in built.fed]
        engine = built.engine
        results = list((engine._repeat(values) or engine._run_in(values, self._home)).values())
        for index in self._unusual:
            example, order = self._outputs[index].meta["val"], self._orders[index]
            if not isinstance(example, torch.Tensor):
                results[index] = results[index].item()
                continue
            if order:
                results[index] = results[index].permute(np.argsort(order).tolist())
            results[index] = results[index].to(example.device)
        return results

    def _try_to_refresh(self, arguments: Sequence[Any]) -> _Built | None:
        with self._lock:
            if self._has_failed:
                return None
            try:
                return self._refresh(arguments)
            except (Cancelled, InvalidArgument, OutOfMemory):
                raise
            except (Error, CannotConvert) as error:
                self._has_failed = True
                message = f"a graph runs in PyTorch, since Tenon cannot build it: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return None
