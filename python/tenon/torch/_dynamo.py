"""The back end of torch.compile.

Every graph is compiled for inference. Where gradients may be asked for, the forward pass still runs
in Tenon, and a backward pass runs the graph again in PyTorch.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from ._partition import decompositions, partition
from ._segment import FallbackWarning

Compiled = Callable[..., Sequence[Any]]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiled: Compiled, module: fx.GraphModule, *arguments: Any) -> Any:
        ctx.module = module
        ctx.numbers = [None if torch.is_tensor(x) else x for x in arguments]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in arguments))
        ctx.set_materialize_grads(False)
        return tuple(compiled(*arguments))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        needed = ctx.needs_input_grad[2:]
        arguments = [
            number if tensor is None else tensor.detach().requires_grad_(need)
            for tensor, number, need in zip(ctx.saved_tensors, ctx.numbers, needed, strict=True)
        ]
        with torch.enable_grad():
            outputs = ctx.module(*arguments)
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        return None, None, *(x.grad if n else None for x, n in zip(arguments, needed, strict=True))


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Compiled:
    """torch.compile(model, backend="tenon", options=...), whose options are tenon.compile's."""
    tracks_gradients = torch.is_grad_enabled() and any(
        torch.is_tensor(x) and x.requires_grad for x in example_inputs
    )
    repeatable = True

    def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        nonlocal repeatable
        facts = TracingContext.get().fw_metadata
        changed = {index for index, info in enumerate(facts.input_info) if info.mutates_data}
        tags = {tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ())}
        repeatable = not changed and torch.Tag.nondeterministic_seeded not in tags
        if tracks_gradients and not repeatable:
            return graph.forward
        run = partition(graph, set(facts.static_input_indices) - changed, options or {}).forward

        def call(arguments: list[Any]) -> Sequence[Any]:
            return run(*arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    # A graph that switches gradients on or off is training, or is about to.
    switches = any(node.target is torch._C._set_grad_enabled for node in module.graph.nodes)
    if not (tracks_gradients and switches):
        with torch.no_grad():
            lower = aot_autograd(fw_compiler=compile_graph, decompositions=decompositions())
            compiled = lower(module, example_inputs)
        if not tracks_gradients:
            return compiled
        if repeatable:
            return functools.partial(_Recomputed.apply, compiled, module)
    warnings.warn(
        "a graph runs in PyTorch, since it tracks gradients and has dropout, changes its inputs or "
        "switches gradients; for inference, call eval() and run under torch.no_grad()",
        FallbackWarning,
        stacklevel=2,
    )
    return module.forward
