"""Converters of products, attention, norms, convolutions, pools, resampling and embedding bags."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ._convert import CONVERTERS, Graph, Value, converts, require


def _fixed(*arguments: Any) -> None:
    """For what becomes an attribute."""
    for argument in arguments:
        items = argument if isinstance(argument, list | tuple) else [argument]
        require(not any(isinstance(x, Value | torch.SymInt) for x in items), "a setting varies")


def _per_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


# ---- Products and attention ----


@converts("mm.default", "bmm.default")
def matmul(g: Graph, a: Value, b: Value) -> Value:
    return g.op("MatMul", a, b)


@converts("addmm.default")
def addmm(g: Graph, bias: Value, a: Value, b: Value) -> Value:
    alpha, beta = g.keywords["alpha"], g.keywords["beta"]
    _fixed(alpha, beta)
    return g.op("Gemm", a, b, bias if beta else None, alpha=float(alpha), beta=float(beta))


def _attend(g: Graph, q: Value, k: Value, v: Value, bias: Any, dropout: Any, causal: bool) -> Any:
    scale, depth = g.keywords.get("scale"), q.example.shape[-1]
    _fixed(scale, dropout)
    require(not dropout, "it has dropout")
    length, key_length = q.example.shape[2], k.example.shape[2]
    heads, key_heads = q.example.shape[1], k.example.shape[1]
    if str(heads) != str(key_heads):
        shared = g.op("Div", g.op("Range", 0, heads, 1), heads // key_heads)
        k, v = (g.op("Gather", x, shared, axis=1) for x in (k, v))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    if scale is None and not isinstance(depth, int):
        scores = g.op("Div", scores, g.op("Sqrt", g.cast(depth, q.dtype)))
    else:
        scores = g.op("Mul", scores, depth**-0.5 if scale is None else scale)
    if bias is not None:
        scores = g.op("Add", scores, g.cast(bias, q.dtype))
    if causal:
        rows = g.op("Unsqueeze", g.op("Range", 0, length, 1), [1])
        seen = g.test("LessOrEqual", g.op("Range", 0, key_length, 1), rows)
        scores = g.where(seen, scores, -float("inf"), q.dtype)
    weights = g.op("Softmax", scores, axis=-1)
    if bias is not None:  # PyTorch gives zeros for a row that is wholly masked
        weights = g.where(g.test("IsNaN", weights), 0, weights, q.dtype)
    return [g.op("MatMul", weights, v)]


@converts("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    g: Graph, q: Value, k: Value, v: Value, dropout: Any, causal: bool, *_: Any
) -> Any:
    return _attend(g, q, k, v, g.keywords.get("attn_mask"), dropout, causal)


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(g: Graph, q: Value, k: Value, v: Value, bias: Any, *rest: Any) -> Any:
    return _attend(g, q, k, v, bias, dropout=rest[1], causal=rest[2])


# ---- Norms ----


@converts("native_layer_norm.default")
def layer_norm(
    g: Graph, x: Value, shape: Sequence[Any], scale: Any, bias: Any, epsilon: Any
) -> Any:
    _fixed(epsilon)
    scale = g.full(shape, 1, x.dtype) if scale is None else g.cast(scale, x.dtype)
    bias = bias and g.cast(bias, x.dtype)
    wide = {"stash_type": 11} if x.dtype == torch.float64 else {}
    return [g.op("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=epsilon, **wide)]


@converts("_fused_rms_norm.default")
def rms_norm(g: Graph, x: Value, shape: Sequence[Any], scale: Any, epsilon: Any) -> Any:
    _fixed(epsilon)
    wide = g.cast(x, torch.promote_types(x.dtype, torch.float32))
    squares = g.op("ReduceMean", g.op("Mul", wide, wide), list(range(-len(shape), 0)))
    squares = g.op("Add", squares, torch.finfo(wide.dtype).eps if epsilon is None else epsilon)
    normal = g.op("Div", wide, g.op("Sqrt", squares))
    return [normal if scale is None else g.op("Mul", normal, g.cast(scale, wide.dtype))]


def _channel_terms(g: Graph, x: Value, scale: Any, bias: Any) -> list[Value]:
    channels = [x.example.shape[1]]
    return [scale or g.full(channels, 1, x.dtype), bias or g.full(channels, 0, x.dtype)]


@converts("native_group_norm.default")
def group_norm(g: Graph, x: Value, scale: Any, bias: Any, *rest: Any) -> Any:
    groups, epsilon = rest[3:]
    _fixed(groups, epsilon)
    terms = [g.cast(term, x.dtype) for term in _channel_terms(g, x, scale, bias)]
    return [g.op("GroupNormalization", x, *terms, num_groups=groups, epsilon=epsilon)]


@converts("_native_batch_norm_legit_no_training.default")
def batch_norm(
    g: Graph, x: Value, scale: Any, bias: Any, mean: Value, var: Value, *rest: Any
) -> Any:
    _fixed(rest[1])
    terms = _channel_terms(g, x, scale, bias)
    return [g.op("BatchNormalization", x, *terms, mean, var, epsilon=rest[1])]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(g: Graph, x: Value, scale: Any, bias: Any, *rest: Any) -> Any:
    _fixed(rest[2])
    axes, wide = [0, *range(2, x.rank)], g.cast(x, torch.promote_types(x.dtype, torch.float32))
    centred = g.op("Sub", wide, g.op("ReduceMean", wide, axes))
    variance = g.op("ReduceMean", g.op("Mul", centred, centred), axes)
    normal = g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, rest[2])))
    scale, bias = (
        g.reshape(g.cast(term, wide.dtype), [-1] + [1] * (x.rank - 2))
        for term in _channel_terms(g, x, scale, bias)
    )
    return [g.op("Add", g.op("Mul", normal, scale), bias)]


# ---- Windows ----


@converts("convolution.default")
def convolution(g: Graph, x: Value, weights: Value, bias: Any, *settings: Any) -> Value:
    _fixed(*settings)
    strides, pads, dilations, transposed, output_padding, groups = settings
    count = weights.rank - 2
    attributes = {
        "strides": _per_axis(strides, count),
        "pads": _per_axis(pads, count) * 2,
        "dilations": _per_axis(dilations, count),
        "group": groups,
    }
    if not transposed:
        return g.op("Conv", x, weights, bias, **attributes)
    padding = _per_axis(output_padding, count)
    return g.op("ConvTranspose", x, weights, bias, output_padding=padding, **attributes)


def _pool(kind: str, count: int, g: Graph, x: Value, window: Any, **attributes: Any) -> Value:
    _fixed(*window, *attributes.values())
    kernel, strides, pads = window
    batched = x if x.rank == count + 2 else g.op("Unsqueeze", x, [0])
    attributes["kernel_shape"] = _per_axis(kernel, count)
    attributes["strides"] = _per_axis(strides or kernel, count)
    pooled = g.op(kind, batched, pads=_per_axis(pads, count) * 2, **attributes)
    return pooled if batched is x else g.op("Squeeze", pooled, [0])


def _max_pool(count: int, g: Graph, x: Value, *settings: Any) -> list[Value]:
    *window, dilations, ceil = settings
    dilations = _per_axis(dilations, count)
    return [_pool("MaxPool", count, g, x, window, dilations=dilations, ceil_mode=int(ceil))]


def _average_pool(count: int, g: Graph, x: Value, *settings: Any) -> Value:
    *window, ceil, with_pads, divisor = settings
    require(divisor is None, "it overrides its divisor")
    flags = {"ceil_mode": int(ceil), "count_include_pad": int(with_pads)}
    return _pool("AveragePool", count, g, x, window, **flags)


for _count in (2, 3):
    CONVERTERS[f"max_pool{_count}d_with_indices.default"] = functools.partial(_max_pool, _count)
    CONVERTERS[f"avg_pool{_count}d.default"] = functools.partial(_average_pool, _count)


@converts("grid_sampler_2d.default", "grid_sampler_3d.default")
def grid_sample(g: Graph, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return g.op(
        "GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(corners),
    )


# ---- Embedding bags ----


@converts("_embedding_bag.default", "_embedding_bag_forward_only.default")
def embedding_bag(g: Graph, table: Value, indices: Value, offsets: Value, *settings: Any) -> Any:
    """An index finds its bag by counting the offsets up to it, and its row is scattered there."""
    _, mode, _, sample_weights, _, padding_index = settings
    _fixed(mode, padding_index)
    mean, maximum = mode == 1, mode == 2
    count, (bags, width) = indices.example.shape[0], g.result[0].shape
    flat = g.cast(indices, torch.int64)

    starts = g.cast(offsets, torch.int64)
    marks, ones = g.full([count + 1], 0, torch.int64), g.full(offsets.example.shape, 1, torch.int64)
    marks = g.op("ScatterElements", marks, starts, ones, reduction="add")
    bag = g.op("Sub", g.op("CumSum", g.op("Slice", marks, [0], [count]), 0), 1)
    # One more bag takes what is left out: padding, and all that follows a last offset.
    if padding_index >= 0:
        bag = g.where(g.test("Equal", flat, padding_index), bags, bag, torch.int64)
    bag = g.op("Unsqueeze", bag, [1])

    dtype = torch.promote_types(table.dtype, torch.float32)
    rows = g.cast(g.op("Gather", table, flat), dtype)
    if sample_weights:
        rows = g.op("Mul", rows, g.op("Unsqueeze", g.cast(sample_weights, dtype), [1]))
    totals = g.full([bags + 1, width], -float("inf") if maximum else 0, dtype)
    totals = g.op("ScatterND", totals, bag, rows, reduction="max" if maximum else "add")
    if mean or maximum:
        sizes, ones = g.full([bags + 1, 1], 0, torch.int32), g.full([count, 1], 1, torch.int32)
        sizes = g.op("ScatterND", sizes, bag, ones, reduction="add")
        totals = g.op("Div", totals, g.cast(sizes, dtype)) if mean else totals
        totals = g.where(g.test("Equal", sizes, 0), 0, totals, dtype)
    return [g.op("Slice", totals, [0], [bags], [0])]
