"""The operators that ONNX Runtime's optimisers write, and those that the standard has dropped.
ONNX Runtime is the oracle where it has a kernel for the CPU, and NumPy elsewhere."""

import math

import numpy as np
import pytest

from support import expected_outputs
from support.contrib import check_defined, model_of, ms
from support.nodes import check_nodes, given, on_a_gpu_and, refusal

B, S, H, D = 2, 5, 3, 8
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


def old(name, *arrays, opset=9, **attributes):
    return name, *ms(name, *arrays, versions={"": opset}, **attributes)[1:]


def standard(name, *arrays, **attributes):
    case = name, *ms(name, *arrays, **attributes)[1:]
    return expected_outputs(model_of(case), given(case[1]))[0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


# ---- With a kernel in ONNX Runtime ----


def matmuls():
    cases = {}
    for flags in range(16):
        names = ["transA", "transBatchA", "transB", "transBatchB"]
        attributes = {name: flags >> i & 1 for i, name in enumerate(names)}
        operands = [normal(B, H, S, D), normal(B, H, D, 4)]
        for i, side in enumerate("AB"):
            x = operands[i].swapaxes(2, 3) if attributes[f"trans{side}"] else operands[i]
            operands[i] = np.moveaxis(x, 2, 0) if attributes[f"transBatch{side}"] else x
        cases[f"flags{flags}"] = ms("FusedMatMul", *operands, alpha=0.3, **attributes)
    return cases | {
        "vector": ms("FusedMatMul", normal(D), normal(B, S, D), transA=1, transB=1),
        "stretched": ms(
            "TransposeMatMul", normal(B, 1, D, S), normal(H, D, 4), transA=1, alpha=2.0
        ),
        "no_rows": ms("FusedMatMul", normal(0, D), normal(S, D), transB=1),
        "no_depth": ms("FusedMatMul", normal(S, 0), normal(0, D), alpha=2.0),
    }


def gemms():
    both = {"activation_alpha": 0.3, "activation_beta": 0.6}
    kinds = dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], {})
    kinds |= dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], {"activation_alpha": 0.3})
    kinds |= dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], both)
    kinds["Selu"] = {"activation_alpha": 0.3, "activation_gamma": 0.6}
    operands, own = (
        [normal(S, D), normal(4, D), normal(4)],
        {"alpha": 0.7, "beta": 2.0, "transB": 1},
    )
    return {k: ms("FusedGemm", *operands, activation=k, **own, **v) for k, v in kinds.items()}


def windows():
    x, weights, bias = normal(B, 4, 7, 6), normal(6, 2, 3, 3), normal(6)
    shared = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    kinds = dict.fromkeys(["Relu", "Sigmoid", "Tanh"], {})
    kinds |= {"LeakyRelu": {"activation_params": [0.2]}}
    kinds |= dict.fromkeys(["Clip", "HardSigmoid"], {"activation_params": [-0.2, 0.6]})
    cases = {
        kind: ms("FusedConv", x, weights, bias, activation=kind, **shared, **more)
        for kind, more in kinds.items()
    }
    codes = RNG.integers(-128, 128, (B, 7, 6, 4), np.int8)
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    added = normal(B, 6, 4, 6)
    return cases | {
        "added": ms("FusedConv", x, weights, bias, added, activation="Relu", **shared),
        "only_added": ms("FusedConv", x, weights, None, added, **shared),
        "line": ms("FusedConv", x[..., 0], normal(3, 4, 2), activation="Relu"),
        "no_images": ms("FusedConv", x[:0], weights, activation="Relu", **shared),
        "pool": ms("NhwcMaxPool", codes, **pool),
    }


def rotations():
    positions, tables = RNG.integers(0, 12, (3, B, S)), [normal(12, 8), normal(12, 8)]

    def case(x, **attributes):
        return ms("MRotaryEmbedding", x, positions, *tables, mrope_section=[4, 1, 3], **attributes)

    partial = {"rotary_embedding_dim": 16, "num_heads": H}
    return {
        "sections": case(normal(B, S, H * 16), num_heads=H),
        "turns": case(normal(B, H, S, 16), mrope_layout=1, interleaved=1),
        "partial": case(normal(B, S, H * 20), scale=0.5, **partial),
    }


def stand_ins():
    x, swapped = normal(B, H, 4, 4), np.float32([[0, 2, 0], [0, 0, 4], [1, 0, 0]])
    return {
        "from_host": old("MemcpyFromHost", x),
        "to_host": old("MemcpyToHost", x),
        "front": ms("ExpandDims", x, np.int32(1)),
        "back": ms("ExpandDims", x[:0], np.int32(-1)),
        "squared": ms("CDist", normal(S, D), normal(H, D), metric="sqeuclidean"),
        "rooted": ms(
            "CDist", normal(S, D).astype("d"), normal(H, D).astype("d"), metric="euclidean"
        ),
        "inverse": ms("Inverse", x + 3 * np.eye(4, dtype="f")[::-1]),
        "pivots": ms("Inverse", swapped),
        "lone": ms("Inverse", normal(B, 1, 1)),
        "triangle": ms("Trilu", x, np.int64(1), upper=0),
        "sampled": ms("GridSample", x, normal(B, S, S, 2), mode="bilinear", padding_mode="border"),
        "range": ms("Range", np.int32(2), np.int32(7)),
        "steps": ms("Range", np.float32([2]), np.float32([-1]), np.float32([-0.5])),
    }


def alignments():
    x = normal(B, 9, S)
    return {
        "last": ms("UnfoldTensor", x, size=3),
        "strided": ms("UnfoldTensor", x.astype(np.int64), size=4, step=2, dim=1),
        "whole": ms("UnfoldTensor", x, size=B, step=7, dim=-3),
        "wide": ms("DynamicTimeWarping", normal(1, 7, 20)),
        "tall": ms("DynamicTimeWarping", normal(9, 2)),
        "ties": ms("DynamicTimeWarping", RNG.integers(0, 2, (12, 12)).astype("f")),
        "no_cells": ms("DynamicTimeWarping", normal(0, 3)),
    }


def retired():
    x = normal(B, 3, 7, 6)
    return {
        "scaler": old("ImageScaler", x, scale=0.5, bias=[1.0, -2.0, 3.0]),
        "border": old("Crop", x, border=[1, 2, 3, 0]),
        "sized": old("Crop", x, border=[1, 2, 0, 0], scale=[3, 4]),
        "slice": old("DynamicSlice", x, np.array([1, -4]), np.array([99, -1]), np.array([3, 2])),
        "leading": old("DynamicSlice", x, np.int32([1]), np.int32([1])),
        "within": old("MeanVarianceNormalization", x, opset=7),
        "across": old("MeanVarianceNormalization", x, opset=7, across_channels=1),
        "centred": old("MeanVarianceNormalization", x, opset=7, normalize_variance=0),
        "scale": old("Scale", x, scale=1.5),
        "affine": old("Affine", x, alpha=1.5, beta=-2.0),
        "softplus": old("ParametricSoftplus", 50 * x, alpha=0.5, beta=2.0),
        "tanh": old("ScaledTanh", x, alpha=0.5, beta=2.0),
    }


@pytest.mark.parametrize(
    "cases", [matmuls, gemms, windows, rotations, stand_ins, alignments, retired]
)
@on_a_gpu_and("reference")
def test_against_onnx_runtime(device, cases):
    check_nodes(device, cases())


# ---- With none ----


def products():
    a, b, bias = normal(B, S, D), normal(D, 4), normal(4)
    x, weights, added = normal(B, 7, 6, 4), normal(4, 2, 3, 2), normal(B, 5, 5, 4)
    y = standard("Conv", x.transpose(0, 3, 1, 2), weights, bias, group=2).transpose(0, 2, 3, 1)
    leaky = {"activation": "LeakyRelu", "activation_params": [0.25], "group": 2}
    weighing = {"activation": "Softmax", "alpha": 0.5, "activation_axis": 1}
    return {
        "softmax": (ms("FusedMatMulActivation", a, b, **weighing), softmax(a @ b / 2, 1)),
        "old_softmax": (
            ms("FusedMatMulActivation", a, b, versions={"": 11}, **weighing),
            softmax(a @ b / 2, (1, 2)),
        ),
        "gelu": (
            ms("GemmFastGelu", a, b, bias),
            standard("Gelu", a @ b + bias, approximate="tanh"),
        ),
        "nhwc": (ms("NhwcConv", x, weights.transpose(0, 2, 3, 1), bias, group=2), y),
        "nhwc_fused": (
            ms("NhwcFusedConv", x, weights, bias, added, **leaky),
            np.maximum(y + added, (y + added) / 4),
        ),
        "silu": (ms("NhwcFusedConv", x, weights, bias, group=2, activation="Silu"), y * sigmoid(y)),
        "hard_swish": (
            ms("NhwcFusedConv", x, weights, bias, group=2, activation="HardSwish"),
            standard("HardSwish", y),
        ),
    }


def biases():
    x, row, skip = normal(B, S, D), normal(D), normal(B, S, D)
    scores, inner, outer = normal(B, H, S, D), normal(B, 1, 1, D), normal(S, D)
    left, right = np.split(x + row, 2, axis=2)

    def weigh(bias, axis, is_inner):
        return ms("BiasSoftmax", scores, bias, axis=axis, is_inner_broadcast=is_inner)

    return {
        "add": (ms("BiasAdd", x, row, skip), x + row + skip),
        "split": (ms("BiasSplitGelu", x, row), left * standard("Gelu", right)),
        "swiglu": (ms("SwiGLU", x, skip), x * sigmoid(x) * skip),
        "clamped": (
            ms("SwiGLU", x + row, limit=0.5, activation_alpha=1.7, activation_beta=1.0),
            np.minimum(left, 0.5)
            * sigmoid(1.7 * np.minimum(left, 0.5))
            * (right.clip(-0.5, 0.5) + 1),
        ),
        "no_rows": (ms("BiasSplitGelu", x[:, :0], row), left[:, :0]),
        "dropout": (
            ms("BiasDropout", x, row, skip, np.float32(0.5), np.bool_(False), outputs=2),
            x + row + skip,
            np.ones(x.shape, bool),
        ),
        "no_residual": (ms("BiasDropout", x, skip), x + skip),
        "inner": (weigh(inner, 3, 1), softmax(scores + inner, 3)),
        "short_inner": (weigh(inner[:, 0, 0], -1, 1), softmax(scores + inner, 3)),
        "outer": (weigh(outer, 2, 0), softmax(scores + outer, (2, 3))),
    }


def group_norms():
    x, gain, shift, bias = normal(B, S, H, D), normal(D), normal(D), normal(D)

    def norm(x):
        groups = x.reshape(B, -1, 2, D // 2)
        centred = groups - groups.mean((1, 3), keepdims=True)
        y = centred / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)
        return y.reshape(x.shape) * gain + shift

    def case(name, x, *more, activation=0, **rest):
        return ms(name, x, gain, shift, *more, groups=2, epsilon=0.1, activation=activation, **rest)

    def first(x):
        return x.transpose(0, 3, 1, 2)

    cases = {
        "silu": (case("GroupNorm", x, activation=1), norm(x) * sigmoid(norm(x))),
        "first": (case("GroupNorm", first(x), channels_last=0), first(norm(x))),
        "no_images": (case("GroupNorm", x[:0]), x[:0]),
        "no_pixels": (case("GroupNorm", x[:, :0]), x[:, :0]),
    }
    skips = {"whole": normal(B, S, H, D), "pixel": normal(B, 1, 1, D), "rows": normal(B, D)}
    for name, skip in skips.items():
        total = x + (skip if skip.ndim == 4 else skip[:, None, None]) + bias
        cases[name] = case("SkipGroupNorm", x, skip, bias, outputs=2), norm(total), total
    node = case("SkipGroupNorm", first(x), skip, bias, channels_last=0)
    return cases | {"skip_first": (node, first(norm(total)))}


# Where each of T5's buckets starts, for 32 of them and a max_distance of 128.
ONE_WAY = [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
BOTH_WAYS = [*range(9), 12, 16, 23, 32, 46, 64, 91]


def positions():
    table, offsets = normal(H, 32), np.arange(140) - np.arange(135)[:, None]
    earlier = np.digitize(np.maximum(-offsets, 0), ONE_WAY) - 1
    either = np.digitize(abs(offsets), BOTH_WAYS) - 1 + 16 * (offsets > 0)

    def relative(queries, **attributes):
        operands = table.reshape(32, H), np.int64(queries), np.array([140])
        return ms("RelativePositionBias", *operands, max_distance=128, **attributes)

    gating = normal(B, S, H * D), normal(H * D), normal(1, H, S, S), normal(D, 6), normal(6)
    q, q_bias, plain, weights, bias = gating
    heads, gain = (q + q_bias).reshape(B, S, H, D).swapaxes(1, 2), normal(1, H, 1, 1)
    gates = sigmoid((heads @ weights + bias).reshape(B, H, S, 2, 3).sum(4))
    gated = (gates[..., :1] * (gates[..., 1:] * gain - 1) + 2) * plain

    angles, parts = normal(B, S, D), [normal(B, n, S, D).astype("e") for n in (H, H, 1, 1)]
    cos, sin = (f(angles[:, None]) for f in (np.cos, np.sin))
    turned = [(parts[i] * cos + parts[i + 1] * sin).astype("e") for i in (0, 2)]
    return {
        "one_way": (relative(135), table[None, :, earlier]),
        "both_ways": (relative(135, is_bidirectional=1), table[None, :, either]),
        "no_queries": (relative(0), table[None, :, earlier[:0]]),
        "gated": (ms("GatedRelativePositionBias", *gating, gain, num_heads=H), gated),
        "gemma": (ms("GemmaRotaryEmbedding", angles, *parts, outputs=2), *turned),
    }


@pytest.mark.parametrize("cases", [products, biases, group_norms, positions])
@on_a_gpu_and("reference")
def test_against_the_definition(device, cases):
    check_defined(device, cases())


@pytest.mark.parametrize("device", ["cpu", "twin"], indirect=True)
def test_compiled(device):
    """Those that are more than a standard operator and some views."""
    check_nodes(device, {"turns": rotations()["turns"], "inverse": stand_ins()["pivots"]})
    check_nodes(device, {"path": alignments()["wide"]})
    check_defined(device, {name: positions()[name] for name in ["both_ways", "gated"]})


def test_a_distance_between_near_points_keeps_its_digits(reference):
    a = np.float32([[1000, 1000]])
    case = ms("CDist", a, a + np.float32([[0, 0], [0.25, 0.25]]), metric="euclidean")
    np.testing.assert_allclose(
        reference.run(model_of(case), case[1])["y0"], [[0, math.sqrt(1 / 8)]]
    )


# ---- Refusals ----


def faults():
    x, row, matrix, image = normal(B, S, D), normal(D), normal(D, D), normal(B, 4, 4, D)
    whole, weights, three = x.astype(np.int32), normal(2, 4, 1, 1), np.int64(3)
    norm = {"groups": 2, "activation": 0}
    places, table = np.zeros((3, B, S), np.int64), normal(9, 4)
    gating = [x, row, normal(1, 2, S, S), normal(4, 6), normal(6), normal(1, 2, 1, 1)]

    def rotation(positions=places, sections=(2, 1, 1), **more):
        more |= {"mrope_section": sections, "num_heads": 1}
        return ms("MRotaryEmbedding", x, positions, table, table, **more)

    return [
        (ms("FusedMatMul", x, matrix, transA=1), "to equal dimension"),
        (ms("FusedMatMul", x, matrix, transBatchB=1), "at least 3 dimensions"),
        (ms("FusedMatMul", whole, whole, transB=1), "needs floats"),
        (ms("FusedMatMul", x, matrix, alpha=1), "'alpha' is of the wrong kind"),
        (ms("FusedMatMulActivation", x, matrix, activation="Softmax", activation_axis=3), "axis 3"),
        (ms("FusedGemm", matrix, matrix, activation="Loop"), "'Loop', not one of"),
        (ms("FusedGemm", matrix, matrix, activation="ScaledTanh"), "needs the attribute"),
        (ms("GemmFastGelu", x, matrix, normal(3)), "cannot broadcast"),
        (ms("FusedConv", image, weights, activation="Clip"), "'activation_params'"),
        (ms("FusedConv", image, weights, activation="Clip", activation_params=[0.0]), "takes 2"),
        (ms("FusedConv", image, weights, None, image), "cannot broadcast"),
        (ms("NhwcConv", image, weights), "do not fit the channels"),
        (ms("NhwcConv", image, row), "4 dimensions"),
        (ms("NhwcMaxPool", row, kernel_shape=[1]), "at least 3 dimensions"),
        (ms("BiasAdd", x, row), "input 2, which is missing"),
        (ms("BiasDropout", x, normal(3)), "cannot broadcast"),
        (ms("BiasSplitGelu", x[..., :7], row[:7]), "cannot halve"),
        (ms("SwiGLU", np.float32(1)), "at least 1 dimensions"),
        (ms("BiasSoftmax", x, row, axis=1, is_inner_broadcast=1), "at least 2 dimensions"),
        (ms("BiasSoftmax", x, row, axis=2), "'is_inner_broadcast'"),
        (ms("GroupNorm", image, row, row, groups=3, activation=0), "into 3 groups"),
        (ms("GroupNorm", image, row, row, groups=0, activation=0), "into 0 groups"),
        (ms("GroupNorm", image, row, row, groups=2, activation=2), "activation is 2"),
        (ms("GroupNorm", image, row[:3], row, **norm), "needs 8 entries"),
        (ms("SkipGroupNorm", image, row, row, x, **norm), "4 dimensions"),
        (ms("SkipGroupNorm", image, row, row, matrix, **norm), "cannot broadcast"),
        (ms("RelativePositionBias", matrix, three, three, max_distance=4), "cannot spread"),
        (ms("RelativePositionBias", matrix[:0], three, three, max_distance=9), "cannot spread"),
        (ms("RelativePositionBias", matrix, three, three, max_distance=2**62), "the limit is"),
        (ms("RelativePositionBias", matrix, -three, three, max_distance=9), "dimension of -3"),
        (ms("GatedRelativePositionBias", *gating, num_heads=4), "to equal dimension"),
        (ms("GatedRelativePositionBias", *gating, whole[..., 0], num_heads=2), "token_offset"),
        (ms("GemmaRotaryEmbedding", x, *[image] * 4, outputs=2), "cannot broadcast"),
        (rotation(places[:2]), "[3, batch, length]"),
        (rotation(places + 9), "out of range"),
        (rotation(sections=[1, 1, 1]), "adds up to 3"),
        (rotation(sections=[0, 0, 0]), "adds up to 0"),
        (rotation(sections=[5, -1, 0]), "holds -1"),
        (rotation(mrope_layout=2), "mrope_layout is 2"),
        (ms("ExpandDims", x, np.int32(4)), "axis 4 is out of range"),
        (ms("ExpandDims", x, np.int32([0, 1])), "needs one axis"),
        (ms("CDist", matrix, matrix, metric="cosine"), "'cosine', not one of"),
        (ms("NhwcMaxPool", image, kernel_shape=[2**31 - 1] * 2), "more than 2^56 elements"),
        (ms("CDist", matrix, table), "to equal dimension"),
        (ms("UnfoldTensor", x, size=D + 1), "size of 9 passes dimension 2"),
        (ms("UnfoldTensor", x, size=1, step=0), "at a step of 0"),
        (ms("DynamicTimeWarping", x), "takes one matrix"),
        (ms("Inverse", x), "to equal dimension"),
        (old("ImageScaler", image, bias=[1.0]), "1 biases"),
        (old("Crop", image, border=[5, 0, 4, 0]), "cannot keep -1 pixels"),
        (old("Crop", image, border=[0, 1, 0, 0], scale=[4, 4]), "cannot keep 4 pixels"),
        (old("Crop", image, border=[-1, 0, 0, 0]), "border holds -1"),
        (old("Crop", image, border=[1, 1]), "2 entries, not 4"),
        (old("DynamicSlice", x, np.array([0]), np.array([1, 1])), "of one length"),
        (old("Scale", whole, scale=0.5), "needs floats"),
    ]


@pytest.mark.parametrize("case, words", faults(), ids=lambda x: x[0] if len(x) == 4 else "")
def test_a_fault_is_reported_at_its_node(reference, case, words):
    operator, inputs, outputs, attributes = case
    message = refusal(reference, operator, inputs, outputs, **attributes)
    assert words in message and "node y0" in message


def test_a_private_layout_comes_with_advice(reference):
    domain = "com.microsoft.nchwc"
    message = refusal(reference, f"{domain}/ReorderInput", {"x": normal(D)}, versions={domain: 1})
    assert "save it at the extended level" in message and "plugin" not in message
