"""Converters of the operators that make, rearrange and index tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ._convert import Graph, Value, converts, require

END = 2**63 - 1

# ---- Making ----


@converts("clone", "alias", "detach", "lift_fresh_copy", "_to_copy")
def same(g: Graph, x: Value) -> Value:
    return x


@converts("_local_scalar_dense")
def item(g: Graph, x: Value) -> Value:
    return g.reshape(x, [])


@converts("copy.default")
def copy(g: Graph, target: Value, source: Any, non_blocking: bool) -> Value:
    return g.full(g.result.shape, source, g.dtype)


@converts("full.default", "full_like.default", "fill")
def full(g: Graph, shape: Any, value: Any) -> Value:
    return g.full(g.result.shape, value, g.dtype)


@converts("empty.memory_format", "empty_strided.default", "empty_permuted.default")
def empty(g: Graph, *_: Any) -> Value:
    return g.full(g.result.shape, 0, g.dtype)


@converts("scalar_tensor.default")
def scalar_tensor(g: Graph, value: Any) -> Value:
    return g.cast(value, g.dtype)


@converts("arange.start_step")
def arange(g: Graph, start: Any, end: Any, step: Any) -> Value:
    def is_float(x: Any) -> bool:
        return x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float)

    if not any(map(is_float, (start, end, step))):
        return g.op("Range", *(g.cast(x, torch.int64) for x in (start, end, step)))
    counts = g.op("Range", 0, g.result.shape[0], 1)
    scaled = g.op("Mul", g.cast(counts, torch.float64), g.cast(step, torch.float64))
    return g.op("Add", scaled, g.cast(start, torch.float64))


# ---- Rearranging ----


@converts("view.default", "_unsafe_view.default", "reshape.default", "squeeze")
def view(g: Graph, x: Value, *_: Any) -> Value:
    return g.reshape(x, g.result.shape)


@converts("unsqueeze.default")
def unsqueeze(g: Graph, x: Value, dim: int) -> Value:
    return g.op("Unsqueeze", x, [dim])


@converts("expand.default")
def expand(g: Graph, x: Value, shape: Sequence[Any]) -> Value:
    return g.op("Expand", x, g.result.shape)


@converts("permute.default")
def permute(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    return g.op("Transpose", x, perm=[dim % len(dims) for dim in dims]) if dims else x


@converts("slice.Tensor")
def slice_along(g: Graph, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    if start in (None, 0) and end in (None, END) and step == 1:
        return x
    return g.op("Slice", x, [start or 0], [END if end is None else end], [dim], [step])


@converts("select.int")
def select(g: Graph, x: Value, dim: int, index: Any) -> Value:
    return g.op("Gather", x, g.cast(index, torch.int64), axis=dim)


@converts("cat.default")
def cat(g: Graph, tensors: Sequence[Value], dim: int) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [g.cast(x, g.dtype) for x in tensors if x.rank == g.result.dim()]
    return g.op("Concat", *parts, axis=dim)


@converts("split_with_sizes.default")
def split(g: Graph, x: Value, sizes: Sequence[Any], dim: int) -> list[Value]:
    return g.ops("Split", [x, g.sizes(sizes)], [x.dtype] * len(sizes), axis=dim)


@converts("repeat.default")
def repeat(g: Graph, x: Value, repeats: Sequence[Any]) -> Value:
    return g.op("Tile", g.reshape(x, [1] * (len(repeats) - x.rank) + [*x.example.shape]), repeats)


@converts("flip.default")
def flip(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    if not (dims and x.rank):
        return x
    return g.op("Slice", x, [-1] * len(dims), [-END] * len(dims), dims, [-1] * len(dims))


@converts("constant_pad_nd.default")
def pad(g: Graph, x: Value, pads: Sequence[Any], value: Any) -> Value:
    axes = [x.rank - 1 - k for k in range(len(pads) // 2)]
    return g.op("Pad", x, [*pads[::2], *pads[1::2]], g.cast(value, x.dtype), axes)


# ---- Reading at indices ----


@converts("embedding.default")
def embedding(g: Graph, table: Value, indices: Value, *_: Any) -> Value:
    return g.op("Gather", table, indices)


@converts("index_select.default")
def index_select(g: Graph, x: Value, dim: int, indices: Value) -> Value:
    require(x.rank, "it is of a scalar")
    return g.op("Gather", x, g.reshape(indices, [-1]), axis=dim)


@converts("gather.default")
def gather(g: Graph, x: Value, dim: int, indices: Value) -> Value:
    require(x.rank and indices.rank, "it is of a scalar")
    return g.op("GatherElements", x, indices, axis=dim)


@converts("nonzero.default")
def nonzero(g: Graph, x: Value) -> Value:
    require(x.rank, "it is of a scalar")
    return g.op("Transpose", g.op("NonZero", x, dtype=torch.int64), perm=[1, 0])


@converts("masked_select.default")
def masked_select(g: Graph, x: Value, mask: Value) -> Value:
    shape = torch.broadcast_shapes(x.example.shape, mask.example.shape)
    flat = (g.reshape(g.op("Expand", part, shape), [-1]) for part in (x, mask))
    return g.op("Compress", *flat, axis=0)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Indexing:
    """PyTorch's advanced indexing: the indexed axes go first, and the indices are stacked."""

    def __init__(self, g: Graph, x: Value, indices: Sequence[Value | None]) -> None:
        by_axis: dict[int, Value] = {}
        axis = self.rank = 0
        for index in indices:
            if index is not None and _is_mask(index):
                require(index.rank, "its mask is a scalar")
                found = g.op("NonZero", index, dtype=torch.int64)
                by_axis |= {axis + k: g.op("Gather", found, k) for k in range(index.rank)}
                axis, self.rank = axis + index.rank, max(self.rank, 1)
                continue
            if index is not None:
                by_axis[axis] = g.cast(index, torch.int64)
                self.rank = max(self.rank, index.rank)
            axis += 1
        self.axes, self.indices = list(by_axis), list(by_axis.values())
        self.order = self.axes + [k for k in range(x.rank) if k not in by_axis]
        # Indexed axes that are neighbours leave the result's in their place, and not in front.
        adjacent = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        before, total = self.axes[0] if adjacent else 0, self.rank + x.rank - len(self.axes)
        self.result_order = [
            *range(self.rank, self.rank + before),
            *range(self.rank),
            *range(self.rank + before, total),
        ]

    def stacked(self, g: Graph) -> Value:
        shape = g.op("Shape", functools.reduce(functools.partial(g.op, "Add"), self.indices))
        columns = [g.op("Unsqueeze", g.op("Expand", x, shape), [-1]) for x in self.indices]
        return g.op("Concat", *columns, axis=-1)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(g: Graph, x: Value, indices: Sequence[Value | None]) -> Value:
    plan = _Indexing(g, x, indices)
    if len(plan.axes) == 1:
        return g.op("Gather", x, plan.indices[0], axis=plan.axes[0])
    gathered = g.op("GatherND", permute(g, x, plan.order), plan.stacked(g))
    return permute(g, gathered, plan.result_order)


# ---- Writing at indices ----


@converts("index_put.default", "_unsafe_index_put.default")
def index_put(
    g: Graph, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask and _is_mask(mask) and values.rank == 0 and not accumulate:
        wide = g.reshape(
            g.cast(mask, torch.bool), [*mask.example.shape] + [1] * (x.rank - mask.rank)
        )
        return g.where(wide, values, x, x.dtype)
    plan = _Indexing(g, x, indices)
    stacked, rank = plan.stacked(g), len(plan.result_order)
    sizes = [1] * rank + [*values.example.shape]
    values = g.reshape(g.cast(values, x.dtype), sizes[len(sizes) - rank :])
    rest = g.sizes([x.example.shape[k] for k in plan.order[len(plan.axes) :]])
    shape = g.op("Concat", g.op("Shape", stacked, end=-1), rest, axis=0)
    updates = g.op("Expand", permute(g, values, _inverse(plan.result_order)), shape)
    reduction = "add" if accumulate else "none"
    written = g.op("ScatterND", permute(g, x, plan.order), stacked, updates, reduction=reduction)
    return permute(g, written, _inverse(plan.order))


def _scatter(g: Graph, x: Value, dim: int, indices: Value, source: Any, reduction: str) -> Value:
    require(x.rank and indices.rank, "it is of a scalar")
    shape = indices.example.shape
    if isinstance(source, Value) and isinstance(source.example, torch.Tensor) and source.rank:
        source = g.op("Slice", source, [0] * x.rank, shape)
    else:
        source = g.full(shape, source, x.dtype)
    return g.op("ScatterElements", x, indices, source, axis=dim, reduction=reduction)


@converts("scatter.src", "scatter.value")
def scatter(g: Graph, x: Value, dim: int, indices: Value, source: Any) -> Value:
    return _scatter(g, x, dim, indices, source, "none")


@converts("scatter_add.default")
def scatter_add(g: Graph, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(g, x, dim, indices, source, "add")


@converts("scatter_reduce.two")
def scatter_reduce(g: Graph, x: Value, dim: int, indices: Value, source: Value, how: str) -> Value:
    reductions = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    require(how in reductions, f"its reduction is {how}")
    if not g.keywords["include_self"]:
        limits = torch.iinfo(x.dtype) if not x.dtype.is_floating_point else None
        low, high = (limits.min, limits.max) if limits else (-float("inf"), float("inf"))
        neutral = {"sum": 0, "prod": 1, "amax": low, "amin": high}[how]
        x = Value(_scatter(g, x, dim, indices, neutral, "none").name, x.dtype, x.example)
    return _scatter(g, x, dim, indices, source, reductions[how])


@converts("slice_scatter.default")
def slice_scatter(
    g: Graph, x: Value, source: Value, dim: int, start: Any, end: Any, step: Any
) -> Value:
    source = g.cast(source, x.dtype)
    if start in (None, 0) and end in (None, END) and step == 1:
        return source
    places = slice_along(g, g.op("Range", 0, x.example.shape[dim], 1), 0, start, end, step)
    column = g.reshape(places, [-1] + [1] * (x.rank - 1 - dim % x.rank))
    indices = g.op("Expand", column, source.example.shape)
    return g.op("ScatterElements", x, indices, source, axis=dim)


@converts("select_scatter.default")
def select_scatter(g: Graph, x: Value, source: Value, dim: int, index: Any) -> Value:
    size = g.cast(x.example.shape[dim], torch.int64)
    places = g.reshape(g.op("Range", 0, size, 1), [-1] + [1] * (x.rank - 1 - dim % x.rank))
    chosen = g.test("Equal", places, g.op("Mod", g.cast(index, torch.int64), size))
    return g.where(chosen, g.op("Unsqueeze", source, [dim]), x, x.dtype)
