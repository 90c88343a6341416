"""A model that ONNX Runtime has optimised gives the original's outputs, by as good a plan."""

import re
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from support import BUILD, ROOT, as_model, expected_outputs
from support.plans import FP16

UNTUNED = {"TENON_CUDA_TUNE": "0"}
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


WRITTEN = {
    "bert.torchscript": "FusedMatMul",
    "opt.dynamo": "FusedGemm",
    "resnet.dynamo": "FusedConv",
    "swin.dynamo": "FusedMatMul",
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A folder of cases that have the optimised model in the place of original.onnx."""
    folder = tmp_path_factory.mktemp("optimized")
    command = [sys.executable, ROOT / "bench" / "architectures.py", "check", *WRITTEN]
    command += ["--device", "reference", "--tenon", BUILD / "tenon", "--work", folder]
    subprocess.run(command, check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    for name, operator in WRITTEN.items():
        model = folder / name / "model.onnx"
        options.optimized_model_filepath = str(model)
        original = model.rename(model.with_name("original.onnx"))
        onnxruntime.InferenceSession(original, options, ["CPUExecutionProvider"])
        assert operator in {node.op_type for node in onnx.load(model).graph.node}
    return folder


def steps(device, model):
    """Each step's primitive and result, in fp16."""
    listing = device.inspect(model, flags=FP16, env=UNTUNED)
    assert "plain loops" not in listing
    return re.findall(r"^ +\d+  (\w+) +(\w+\[.*?\])", listing.split("plan for")[1], re.M)


def test_optimized_files_give_the_original_outputs(cpu, cases):
    cpu.check_cases(*(cases / name for name in WRITTEN))


def test_an_optimized_file_takes_the_original_steps(cuda, cases):
    paths = [cases / "bert.torchscript" / name for name in ("original.onnx", "model.onnx")]
    before, after = (Counter(kind for kind, _ in steps(cuda, path)) for path in paths)
    assert after == before and after["attention"] == 2


HEADER = '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>'


def block(body):
    return f"{HEADER} g (float[N, H, W, 40] x) => (float[N, H, W, 40] y) {{ {body} }}"


def test_a_diffusion_block_takes_the_steps_of_its_export(cuda):
    """The norm's result keeps whole channels, which a kernel can load as vectors."""
    exported = block("""
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        c = Conv<pads = [1, 1, 1, 1]>(t, w)
        s = Add(c, t)
        r = Reshape(s, grouped)
        i = InstanceNormalization(r, ones, zeros)
        shape = Shape(s)
        n = Reshape(i, shape)
        m = Mul(n, gain)
        a = Add(m, shift)
        gate = Sigmoid(a)
        silu = Mul(a, gate)
        d = Conv<pads = [1, 1, 1, 1]>(silu, w)
        y = Transpose<perm = [0, 2, 3, 1]>(d)""")
    fused = block("""
        c = com.microsoft.NhwcConv<pads = [1, 1, 1, 1]>(x, w)
        n = com.microsoft.SkipGroupNorm<groups = 4, activation = 1>(c, gain, shift, x)
        y = com.microsoft.NhwcConv<pads = [1, 1, 1, 1]>(n, w)""")
    w, gain, shift = normal(40, 40, 3, 3) / 20, normal(40, 1, 1), normal(40, 1, 1)
    neutral = {"ones": np.ones(4, "f"), "zeros": np.zeros(4, "f"), "grouped": np.array([0, 4, -1])}
    exported = as_model(exported, constants={"w": w, "gain": gain, "shift": shift} | neutral)
    weights = {"w": w.transpose(0, 2, 3, 1), "gain": gain.ravel(), "shift": shift.ravel()}
    fused = as_model(fused, constants=weights)
    assert steps(cuda, fused) == steps(cuda, exported)
    inputs = {"x": normal(2, 5, 6, 40)}
    expected = [expected_outputs(exported, inputs)]
    cuda.check(fused, inputs, expected=expected, flags=FP16, env=UNTUNED, rtol=1e-2, atol=1e-2)


def test_attention_in_fused_operators_is_still_one_step(cuda):
    heads = "float[N, 2, S, 16]"
    inputs = f"{heads} q, {heads} k, {heads} v, float[N, 1, 1, S] mask"
    model = f"""{HEADER} g ({inputs}) => ({heads} y) {{
        scores = com.microsoft.FusedMatMul<alpha = 0.25, transB = 1>(q, k)
        weights = com.microsoft.BiasSoftmax<axis = 3, is_inner_broadcast = 1>(scores, mask)
        y = MatMul(weights, v) }}"""
    kinds = [kind for kind, _ in steps(cuda, model)]
    assert kinds.count("attention") == 1 and "matmul" not in kinds
