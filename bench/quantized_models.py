"""The models that low_precision.py times, each beside its unquantised form. Weights are seeded."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from common import Array

FP8_MAX = 448.0
ATTENTION_LIMIT = 5.0
# Bits of a code, and codes in a block.
PACKED_FORMS = {"INT8": (8, 128), "INT8_32": (8, 32), "FP8": (8, 128), "INT4": (4, 128)}
PACKED_FORMS |= {"INT4_16": (4, 16), "NF4": (4, 64), "NVFP4": (4, 16)}
# The type of a cache's elements, and the bits of a code.
CACHE_FORMS = {"fp16": (TensorProto.FLOAT16, 16), "INT8": (TensorProto.INT8, 8)}
CACHE_FORMS |= {"FP8": (TensorProto.FLOAT8E4M3FN, 8), "INT4": (TensorProto.UINT8, 4)}
PLANNER = Path(__file__).resolve().parent.parent / "tests/cases/core/fp8_planner/model.onnx"


class Graph:
    def __init__(self, element: int = TensorProto.FLOAT) -> None:
        self.element = element
        self.graph = helper.make_graph([], "model", [], [])

    def input(self, *shape: int | str, element: int = 0) -> str:
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, element or self.element, shape))
        return name

    def node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"w{len(self.graph.initializer)}")
            if not isinstance(value, str):
                self.graph.initializer.append(numpy_helper.from_array(value, names[-1]))
        name = f"{operator}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def through_fp8(self, x: str | Array, limit: float) -> str:
        scale = np.array(limit / FP8_MAX, np.float32)
        codes = self.node("TRT_FP8QuantizeLinear", x, scale, domain="trt")
        return self.node("TRT_FP8DequantizeLinear", codes, scale, domain="trt")

    def save(self, outputs: Sequence[str], path: Path) -> None:
        self.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        opsets = [
            helper.make_opsetid(*pair) for pair in [("", 20), ("trt", 1), ("com.microsoft", 1)]
        ]
        onnx.save(helper.make_model(self.graph, opset_imports=opsets, ir_version=10), path)


def write_stack(path: Path, fp8: bool, width: int = 4096, blocks: int = 4) -> None:
    """Residual blocks of a layer norm and two linear layers, as Transformer Engine exports them."""
    random, g = np.random.default_rng(0), Graph()

    def linear(x: str) -> str:
        weights = random.standard_normal((width, width), np.float32) * np.float32(width**-0.5)
        bias, limit = random.standard_normal(width, np.float32) / 8, random.uniform(5, 6)
        if not fp8:
            return g.node("Gemm", x, weights, bias, transB=1)
        rounded = g.through_fp8(weights, float(np.abs(weights).max()))
        return g.node("Gemm", g.through_fp8(x, limit), rounded, bias, transB=1)

    x = g.input(width, width)
    for _ in range(blocks):
        gain, shift = 1 + random.standard_normal((2, width), np.float32) / 8
        hidden = g.node("Gelu", linear(g.node("LayerNormalization", x, gain, shift - 1)))
        x = g.node("Add", x, linear(hidden))
    g.save([x], path)


def write_attention(path: Path, fp8: str, shape: Sequence[int]) -> None:
    """`fp8` is "nothing", the three "operands", or those and the "softmax" too."""
    g = Graph()
    inputs = [g.input(*shape) for _ in range(3)]
    q, k, v = (x if fp8 == "nothing" else g.through_fp8(x, ATTENTION_LIMIT) for x in inputs)
    products = g.node("MatMul", q, g.node("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.node("Mul", products, np.array(shape[3] ** -0.5, np.float32))
    shares = g.node("Softmax", scores)
    g.save([g.node("MatMul", g.through_fp8(shares, 1) if fp8 == "softmax" else shares, v)], path)


def write_fp8_matmul(path: Path, rows: int, weights: Array, limit: float) -> None:
    g = Graph()
    x = g.through_fp8(g.input(rows, len(weights)), limit)
    g.save([g.node("MatMul", x, g.through_fp8(weights, limit))], path)


def linear_maker(
    g: Graph, bits: int, block: int, **attributes: int
) -> Callable[[str, int, int], str]:
    """Its layers have the same weights, in 4 bits or in 16."""
    random, real = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(g.element)

    def linear(x: str, depth: int, width: int) -> str:
        packed = random.integers(0, 256, (width, depth // block, block // 2), np.uint8)
        scales = random.uniform(0.002, 0.004, (width, depth // block, 1)).astype(np.float16)
        if bits == 4:
            sizes = {"K": depth, "N": width, "block_size": block, "bits": 4} | attributes
            steps = scales[..., 0].astype(real)
            return g.node("MatMulNBits", x, packed, steps, domain="com.microsoft", **sizes)
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(width, -1, block)
        weights = (codes - np.float32(8)) * scales.astype(np.float32)
        return g.node("Gemm", x, weights.astype(np.float16).reshape(width, -1), transB=1)

    return linear


def write_matmuls(path: Path, bits: int, rows: int, block: int, count: int = 6) -> None:
    """Separate 4096 x 11008 matmuls, too many for their weights to stay in any cache."""
    g = Graph(TensorProto.FLOAT16)
    linear = linear_maker(g, bits, block)
    g.save([linear(g.input(rows, 4096), 4096, 11008) for _ in range(count)], path)


def write_packed(path: Path, form: str, count: int = 6) -> None:
    """Such matmuls for any number of rows, with weights in a form of `PACKED_FORMS` or in fp16."""
    g, random, width, depth = Graph(TensorProto.FLOAT16), np.random.default_rng(0), 11008, 4096
    bits, block = PACKED_FORMS.get(form, (8, 128))
    codes = random.integers(0, 256, (width, depth * bits // 8), np.uint8)
    scales = random.uniform(2e-4, 4e-4, (width, depth // block)).astype(np.float16)
    node = partial(g.node, domain="com.microsoft", block_size=block)

    def linear(x: str) -> str:
        if form == "fp16":
            weights = (codes - np.float16(128)) * scales.repeat(block, 1)
            return g.node("Gemm", x, weights, transB=1)
        if form == "NF4":
            return node(
                "MatMulBnb4", x, codes.ravel(), scales.ravel() * 99, K=depth, N=width, quant_type=1
            )
        if form == "NVFP4":
            own = (scales * 1e4).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
            return node("MatMulBlockQuantizedFp4Weight", x, codes, own, np.array(2e-3, np.float32))
        if form == "FP8":
            finite = (codes & 0xF7).view(ml_dtypes.float8_e4m3fn)
            return node("MatMulBlockQuantizedFp8Weight", x, finite, scales.astype(np.float32))
        blocks = codes.reshape(width, depth // block, -1)
        return node("MatMulNBits", x, blocks, scales, K=depth, N=width, bits=bits)

    g.save([linear(g.input("rows", depth)) for _ in range(count)], path)


def write_decoder(
    path: Path, bits: int, layers: int = 4, cache: str = "fp16", block: int = 32, **attributes: int
) -> None:
    """Layers of Llama 3.2 1B's sizes, in the operators of ONNX Runtime's model builder.

    They are in float16, unless the cache is "fp32".
    """
    g, width = Graph(TensorProto.FLOAT if cache == "fp32" else TensorProto.FLOAT16), 2048
    real = helper.tensor_dtype_to_np_dtype(g.element)
    linear = linear_maker(g, bits, block, **attributes)
    fused = partial(g.node, domain="com.microsoft")
    norm = partial(g.node, "SimplifiedLayerNormalization")
    angles = np.arange(32768)[:, None] * 5e5 ** -np.linspace(0, 1, 32)
    tables = [g.node("Identity", turn(angles).astype(real)) for turn in (np.cos, np.sin)]
    x, mask = g.input("batch", "tokens", width), g.input("batch", "total")
    total = g.node("Cast", g.node("Shape", mask, start=1), to=TensorProto.INT32)
    last = g.node(
        "Expand", g.node("Sub", total, np.array(1, np.int32)), g.node("Shape", mask, end=1)
    )
    gain, caches = np.ones(width, real), []
    element, code_bits = (g.element, 32) if cache == "fp32" else CACHE_FORMS[cache]
    attend = partial(fused, "GroupQueryAttention", num_heads=32, kv_num_heads=8, do_rotary=1)
    scales: list[str | Array] = []
    if code_bits < 16:
        kinds = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}
        attend = partial(attend, kv_cache_bit_width=code_bits, **kinds)
        steps = np.random.default_rng(0).uniform(6, 8, (2, 1, 8, 1, 64)) / 2**code_bits
        scales = ["", "", "", *steps.astype(np.float32)]
    for _ in range(layers):
        stored = 32 if code_bits == 4 else 64
        pasts = [g.input("batch", 8, "past", stored, element=element) for _ in "kv"]
        heads = [linear(norm(x, gain), width, 3072), "", "", *pasts, last, total, *tables]
        mixed = attend(*heads, *scales)
        caches += [f"{mixed}_keys", f"{mixed}_values"]
        g.graph.node[-1].output.extend(caches[-2:])
        x = g.node("Add", x, linear(mixed, width, width))
        normed = norm(x, gain)
        gate, up = (linear(normed, width, 8192) for _ in range(2))
        hidden = g.node("Mul", g.node("Mul", gate, g.node("Sigmoid", gate)), up)
        x = g.node("Add", x, linear(hidden, 8192, width))
    g.save([x, *caches], path)


def write_gated_blocks(path: Path, bits: int, block: int, count: int = 3) -> None:
    """A decoder's feed-forward blocks at one row, where each matmul waits for another."""
    g = Graph(TensorProto.FLOAT16)
    linear, x = linear_maker(g, bits, block), g.input(1, 4096)
    for _ in range(count):
        normed = g.node("LayerNormalization", x, np.ones(4096, np.float16))
        gate, up = (linear(normed, 4096, 11008) for _ in range(2))
        hidden = g.node("Mul", g.node("Mul", gate, g.node("Sigmoid", gate)), up)
        x = g.node("Add", x, linear(hidden, 11008, 4096))
    g.save([x], path)


def write_resnet(path: Path) -> None:
    import torch

    import workloads

    module, inputs = workloads.seeded(workloads.resnet50, 1)
    torch.onnx.export(
        module, inputs, path, input_names=["x0"], opset_version=19, dynamo=False,
        dynamic_axes={"x0": {0: "batch"}},
    )  # fmt: skip


def quantize_by_onnxruntime(
    source: Path, path: Path, samples: Sequence[dict[str, Array]], **options: Any
) -> None:
    """Static Q/DQ, with ONNX Runtime's defaults but for `options`."""
    from onnxruntime import quantization

    remaining = iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(remaining, None)

    quantization.quantize_static(source, path, Reader(), **options)


def quantize_dynamically(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path)


def write_sampler(path: Path, nodes: int = 20_000) -> None:
    """The FP8 planner unrolled: the steps share weights, and each has its own scales."""
    model, random = onnx.load(PLANNER), np.random.default_rng(0)
    graph = model.graph
    block, output = list(graph.node), graph.output[0].name
    own = {name for node in block for name in node.output}
    weights = {tensor.name for tensor in graph.initializer}
    del graph.node[:], graph.value_info[:]
    features, step = "features", 0
    while len(graph.node) < nodes:
        names = {name: f"{name}/{step}" for name in own} | {"features": features}
        scales: dict[str, str] = {}
        for node in block:
            copy = graph.node.add()
            copy.CopyFrom(node)
            copy.name = f"{node.name}/{step}"
            copy.input[:] = [names.get(name, name) for name in node.input]
            copy.output[:] = [names[name] for name in node.output]
            if node.op_type == "TRT_FP8QuantizeLinear" and node.input[0] not in weights:
                scale = scales[copy.output[0]] = f"{copy.name}/scale"
                value = np.array(random.uniform(2, 4) / FP8_MAX, np.float32)
                graph.initializer.append(numpy_helper.from_array(value, scale))
                copy.input[1] = scale
            elif copy.input and copy.input[0] in scales:
                copy.input[1] = scales[copy.input[0]]
        size = np.array(random.uniform(0.01, 0.02), np.float32)
        graph.initializer.append(numpy_helper.from_array(size, f"size/{step}"))
        graph.node.extend([
            helper.make_node("ReduceMean", [names[output]], [f"mean/{step}"]),
            helper.make_node("Mul", [f"mean/{step}", f"size/{step}"], [f"move/{step}"]),
            helper.make_node("Add", [features, f"move/{step}"], [f"features/{step}"]),
        ])  # fmt: skip
        features, step = f"features/{step}", step + 1
    graph.output[0].name = names[output]
    onnx.save(model, path)
