"""Cuts an ATen graph into the segments that Tenon runs, and the nodes that stay in PyTorch."""

import itertools
import operator
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from . import _layers, _maths, _shapes  # noqa: F401  (they register their converters)
from ._convert import CannotConvert, Graph, converter_of
from ._segment import FallbackWarning, Segment

aten = torch.ops.aten

_ASSERTIONS = ("aten._assert_scalar", "aten._assert_tensor_metadata", "aten.sym_constrain_range")

# Outside PyTorch's core set, or in it with no converter here.
_ALSO_DECOMPOSED = """_adaptive_avg_pool2d
    cudnn_batch_norm miopen_batch_norm native_batch_norm arange elu
    floor_divide linalg_vector_norm diagonal reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d im2col exp2 clamp_min clamp_max
    index_add index_copy unfold"""


def decompositions() -> dict[Any, Any]:
    """PyTorch's own ways from its many operators down to those that have converters."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    more = [getattr(aten, name) for name in _ALSO_DECOMPOSED.split() if hasattr(aten, name)]
    table = dict(core_aten_decompositions()) | get_decompositions(more)
    return {target: rule for target, rule in table.items() if not converter_of(target)}


def _find_obstacles(graph: fx.Graph) -> dict[fx.Node, str]:
    """The nodes that stay in PyTorch, each with the reason; or "" if it is not worth telling."""
    trial, obstacles = Graph(None), {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        try:
            trial.convert(node)
        except CannotConvert as error:
            is_minor = node.target is operator.getitem or not hasattr(node.target, "_schema")
            is_region = isinstance(node.target, torch._ops.HigherOrderOperator)
            obstacles[node] = str(error) if is_region or not is_minor else ""
    # An engine's outputs are dense, so a view whose strides are read must be made by PyTorch.
    for node in list(obstacles):
        source = node.args[0] if "as_strided" in str(node.target) else None
        while source and getattr(source.target, "is_view", False):
            obstacles.setdefault(source, "")
            source = source.args[0]
    return obstacles


def _warn(obstacles: dict[fx.Node, str]) -> None:
    reasons = {f"{node.target} ({reason})": None for node, reason in obstacles.items() if reason}
    if reasons:
        message = f"these run in PyTorch, and the rest in Tenon: {'; '.join(reasons)}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _extract(nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A module of some nodes, with the nodes that it reads and those of its own that are read."""
    inside = set(nodes)
    reads = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    results = [node for node in nodes if any(user not in inside for user in node.users)]
    graph, copies = fx.Graph(), {}
    for node in reads:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(torch.nn.Module(), graph), list(reads), results


def _order(graph: fx.Graph) -> list[fx.Node]:
    """The nodes, with sources first, and each element of a tuple straight after the tuple."""
    nodes = list(graph.nodes)
    ordered = dict.fromkeys(node for node in nodes if node.op in ("placeholder", "get_attr"))
    for node in nodes:
        ordered[node] = None
        ordered |= dict.fromkeys(x for x in node.users if x.target is operator.getitem)
    return list(ordered)


def partition(
    module: fx.GraphModule, weights: Collection[int], options: dict[str, Any]
) -> fx.GraphModule:
    """A module that does what this one does. `weights` are places among its arguments."""
    for node in list(module.graph.nodes):
        if node.op == "call_function" and str(node.target).startswith(_ASSERTIONS):
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    obstacles = _find_obstacles(module.graph)
    _warn(obstacles)

    placeholders = module.graph.find_nodes(op="placeholder")
    fixed = {placeholders[index] for index in weights} | {*module.graph.find_nodes(op="get_attr")}
    fixed = {
        node
        for node in fixed
        if isinstance(node.meta.get("val"), torch.Tensor)
        and all(isinstance(size, int) for size in node.meta["val"].shape)
    }
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    runs = itertools.groupby(
        _order(module.graph), lambda node: node.op == "call_function" and node not in obstacles
    )
    for number, (converts, group) in enumerate(runs):
        nodes = list(group)
        # Arithmetic on sizes alone is not worth an engine.
        if not converts or not any(isinstance(x.meta.get("val"), torch.Tensor) for x in nodes):
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        part, reads, results = _extract(nodes)
        places = [index for index, node in enumerate(reads) if node in fixed]
        module.add_module(f"tenon_{number}", Segment(part, places, options))
        call = graph.call_module(f"tenon_{number}", tuple(copies[node] for node in reads))
        for index, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, index))
    return fx.GraphModule(module, graph)
