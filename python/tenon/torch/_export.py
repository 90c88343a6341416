"""Compiling ahead of the first call, through torch.export."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from .._engine import Engine
from ._partition import decompositions, partition
from ._segment import Segment

MOST_REMEMBERED_SIGNATURES = 4096


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, leaf.device) if torch.is_tensor(leaf) else (type(leaf), leaf)


@contextlib.contextmanager
def _true_lstm_states() -> Iterator[None]:
    """PyTorch's decomposition of an LSTM leaves a stray axis in the final states of a batch."""
    from torch._decomp import decompositions as rules

    plain = rules.one_layer_lstm

    def one_layer(sequence: Any, first: Any, *rest: Any, **keywords: Any) -> Any:
        output, last = plain(sequence, first, *rest, **keywords)
        return output, tuple(x.reshape(like.shape) for x, like in zip(last, first, strict=True))

    rules.one_layer_lstm = one_layer
    try:
        yield
    finally:
        rules.one_layer_lstm = plain


class _Program:
    """One export of a module, and the inputs that it holds for."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: tuple[tuple[Any, ...], dict[str, Any]],
        dynamic_shapes: Any,
        options: dict[str, Any],
    ) -> None:
        leaves, self._structure = pytree.tree_flatten(call)
        if dynamic_shapes is None:
            collection = torch.export.ShapesCollection()
            for leaf in filter(torch.is_tensor, leaves):
                collection[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
            dynamic_shapes = collection
        with torch.no_grad(), _true_lstm_states():
            exported = torch.export.export(module, *call, dynamic_shapes=dynamic_shapes or None)
            exported = exported.run_decompositions(decompositions())

        signature, placeholders = (
            exported.graph_signature,
            exported.graph.find_nodes(op="placeholder"),
        )
        state = {
            **exported.constants,
            **dict(module.named_parameters(remove_duplicate=False)),
            **dict(module.named_buffers(remove_duplicate=False)),
        }
        held = [spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT]
        self._held = [state[spec.target] for spec in held]
        self._examples = [node.meta["val"] for node in placeholders[len(held) :]]
        # The first outputs are the new values of whatever the module changes in place.
        names = [spec.target or spec.arg.name for spec in signature.input_specs]
        self._changed = [
            names.index(spec.target)
            for spec in signature.output_specs
            if spec.kind != OutputKind.USER_OUTPUT
        ]
        self._output_structure = exported.call_spec.out_spec
        weights = set(range(len(held))) - set(self._changed)
        self.module = partition(exported.graph_module, weights, options)

    def suits(self, leaves: Sequence[Any], structure: Any) -> bool:
        if structure != self._structure:
            return False
        examples, tensors = [], []
        for leaf, example in zip(leaves, self._examples, strict=True):
            if not (torch.is_tensor(leaf) and torch.is_tensor(example)):
                if _signature(leaf) != _signature(example):
                    return False
            elif _signature(leaf)[1:] != _signature(example)[1:] or leaf.dim() != example.dim():
                return False
            else:
                examples += example.shape
                tensors += leaf.shape
        return _sizes_suit(examples, tensors)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arguments = [*self._held, *leaves]
        results = self.module.forward(*arguments)
        for place, value in zip(self._changed, results, strict=False):
            arguments[place].detach().copy_(value)
        return pytree.tree_unflatten(results[len(self._changed) :], self._output_structure)


def _sizes_suit(examples: Sequence[Any], sizes: Sequence[int]) -> bool:
    """Whether sizes meet all that tracing assumed of the symbolic ones that it saw."""
    symbolic = [x for x in examples if isinstance(x, torch.SymInt)]
    pairs = list(zip(examples, sizes, strict=True))
    if any(example != size for example, size in pairs if isinstance(example, int)):
        return False
    if not symbolic:
        return True
    facts = symbolic[0].node.shape_env
    pairs = [(x.node.expr, size) for x, size in pairs if isinstance(x, torch.SymInt)]
    values = {symbol: size for symbol, size in pairs if symbol.is_Symbol}
    # Tracing treats sizes as 2 or more, and export promises that 0 and 1 work too.
    for symbol, size in values.items():
        limits = facts.var_to_range[symbol]
        if size > limits.upper or size < limits.lower > 2:
            return False
    if any(expression.subs(values) != size for expression, size in pairs):
        return False
    guards = (facts.replace(guard.expr) for guard in facts.guards)
    return all(
        guard.subs(values) == True  # noqa: E712  (sympy's truth)
        for guard in guards
        if guard.free_symbols <= values.keys()
    )


class CompiledModule(torch.nn.Module):
    """Called as its module is, for inference. Inputs that no export suits get another."""

    def __init__(
        self, module: torch.nn.Module, dynamic_shapes: Any, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self.module = module
        self._dynamic_shapes, self._options = dynamic_shapes, options
        self._programs: list[_Program] = []
        self._chosen: dict[tuple[Any, ...], _Program] = {}

    @property
    def engines(self) -> list[Engine]:
        """One, unless part of the module runs in PyTorch or it was exported again."""
        parts = (part for program in self._programs for part in program.module.children())
        return [engine for part in parts if isinstance(part, Segment) for engine in part.engines]

    def _choose(self, call: Any, leaves: Sequence[Any], structure: Any) -> _Program:
        for program in self._programs:
            if program.suits(leaves, structure):
                return program
        asked = self._dynamic_shapes
        shapes = asked if not self._programs or asked is False else None
        self._programs.append(_Program(self.module, call, shapes, self._options))
        return self._programs[-1]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        call = arguments, dict(sorted(keywords.items()))
        leaves, structure = [*arguments, *call[1].values()], None
        # Flattening costs more than the rest of a call together.
        if not all(map(torch.is_tensor, leaves)):
            leaves, structure = pytree.tree_flatten(call)
        key = (repr(structure), *call[1], *map(_signature, leaves))
        program = self._chosen.get(key)
        if program is None:
            if len(self._chosen) >= MOST_REMEMBERED_SIGNATURES:
                self._chosen.clear()
            program = self._chosen[key] = self._choose(call, *pytree.tree_flatten(call))
        return program(leaves)


def compile(
    module: torch.nn.Module, example_inputs: Any, *, dynamic_shapes: Any = None, **options: Any
) -> CompiledModule:
    """Compiles a module now, for inference. Further keywords go to tenon.compile.

    example_inputs: a tensor, a tuple of arguments, or a dict of keyword arguments.
    dynamic_shapes: as torch.export takes them, or False for none. By default every dimension
        varies that the module allows to, except where an example's size is 1.
    """
    compiled = CompiledModule(module, dynamic_shapes, options)
    call = (), example_inputs
    if not isinstance(example_inputs, Mapping):
        is_many = isinstance(example_inputs, list | tuple)
        call = tuple(example_inputs) if is_many else (example_inputs,), {}
    call = call[0], dict(sorted(call[1].items()))
    leaves, structure = pytree.tree_flatten(call)
    program = compiled._choose(call, leaves, structure)
    # This builds the engines, and changes nothing in place.
    program.module.forward(*program._held, *leaves)
    return compiled
