"""Exported models give their framework's outputs, every data set through one engine."""

import shutil

import numpy as np
import onnx
import pytest

from support import CASES, tenon
from support.devices import without_twin
from support.graphs import case_inputs

TRANSFORMERS = ["deberta_v3_sign", "bert_dynamic", "bert_dynamo"]
FP8 = ["fp8_planner", "fp8_qdq_standard"]

CNN = """
g (float[N, 3, H, W] image) => (float[N, 10] logits) {
    stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, stem_weights, stem_bias)
    normal = BatchNormalization(stem, gain, shift, mean, variance)
    active = Relu(normal)
    pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(active)
    inner = Conv<pads = [1, 1, 1, 1]>(pooled, inner_weights)
    residual = Add(inner, pooled)
    block = Relu(residual)
    depthwise = Conv<pads = [1, 1, 1, 1], group = 8>(block, depthwise_weights)
    averaged = GlobalAveragePool(depthwise)
    flat = Flatten(averaged)
    logits = Gemm<transB = 1>(flat, classes, class_bias)
}"""
CNN_SHAPES = {
    "stem_weights": (8, 3, 3, 3),
    "inner_weights": (8, 8, 3, 3),
    "depthwise_weights": (8, 1, 3, 3),
    "classes": (10, 8),
    "class_bias": (10,),
} | dict.fromkeys(["stem_bias", "gain", "shift", "mean"], (8,))


def cnn_constants():
    random = np.random.default_rng(0)
    constants = {name: random.normal(0, 0.3, shape) for name, shape in CNN_SHAPES.items()}
    constants["variance"] = random.uniform(0.5, 2, 8)
    return {name: array.astype(np.float32) for name, array in constants.items()}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformer(device, name):
    device.check_cases(CASES / "core" / name)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformer_from_an_engine_file(device, name, tmp_path):
    case = tmp_path / name
    shutil.copytree(CASES / "core" / name, case, ignore=shutil.ignore_patterns("model.*"))
    device.tenon("build", CASES / "core" / name / "model.onnx", "-o", case / "model.tenon")
    device.check_cases(case)


def check_cnn(device, env=None):
    random = np.random.default_rng(1)
    images = [random.standard_normal(s, np.float32) for s in [(1, 3, 16, 16), (3, 3, 13, 18)]]
    device.check(CNN, *({"image": image} for image in images), constants=cnn_constants(), env=env)


def test_cnn(device):
    check_cnn(device)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cnn_without_cudnn(device):
    check_cnn(device, env={"TENON_CUDNN": "none"})


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_90"])
@pytest.mark.parametrize("name, precision", [("deberta_v3_sign", "fp16"), ("cnn", "model")])
def test_builds_for_a_gpu_that_is_absent(name, precision, architecture, nvrtc, reference, tmp_path):
    model = CASES / "core" / name / "model.onnx"
    if name == "cnn":
        model = reference.save(CNN, constants=cnn_constants())
    engine = tmp_path / "model.tenon"
    flags = ["--device=cuda", "--arch", architecture, "--precision", precision]
    tenon("build", model, "-o", engine, *flags, env=nvrtc | {"CUDA_VISIBLE_DEVICES": ""})
    assert b"\x7fELF" in engine.read_bytes(), "the engine holds no compiled kernel"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_90"])
def test_every_case_s_kernels_compile(architecture, nvrtc, tmp_path):
    env = nvrtc | {"CUDA_VISIBLE_DEVICES": "", "TENON_CUDA_TUNE": "0"}
    for model in sorted([*CASES.glob("core/*/model.onnx"), *CASES.glob("field/*/model.onnx")]):
        flags = ["--device=cuda", "--arch", architecture, "--precision", "fp16"]
        result = tenon("build", model, "-o", tmp_path / "model.tenon", *flags, env=env)
        assert "dropped" not in result.stderr, model


@pytest.mark.parametrize(
    "name",
    [
        "core/nonzero_static",
        "core/nonzero_downstream",
        "field/nms_feeding_gather",
        "field/scatter_elements_reductions",
        "field/cumsum_runtime_axis",
    ],
)
def test_selection_and_scatter(device, name):
    device.check_cases(CASES / name)


@without_twin
def test_every_field_case(device):
    device.check_cases(*sorted((CASES / "field").iterdir()))


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("name", FP8)
def test_fp8_case(device, name):
    device.check_cases(CASES / "core" / name)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", FP8)
def test_fp8_case_on_tensor_cores(device, name):
    """One flipped rounding spreads, so only a matmul on its actual inputs is held tightly."""
    case = CASES / "core" / name
    model, plan = case / "model.onnx", device.inspect(case / "model.onnx")
    graph = onnx.load(model).graph
    products = [node for node in graph.node if node.op_type == "Gemm"]
    if "sm_89" in plan or "sm_90" in plan:
        assert plan.count("from float8_e4m3fn x float8_e4m3fn") == len(products)
    for number in range(3):
        found = device.run(
            model, case_inputs(case, number), flags=["--deterministic", "--tap", "all"]
        )
        expected = onnx.load_tensor(case / f"test_data_set_{number}" / "output_0.pb")
        whole = distance(found[graph.output[0].name], onnx.numpy_helper.to_array(expected))
        errors = []
        for node in products:
            a, b, bias = (found[operand].astype(np.float64) for operand in node.input)
            errors.append(distance(found[node.output[0]], a @ b.T + bias))
        print(f"{name}: the output is off by {whole:.1e}, and a matmul by {max(errors):.1e}")
        assert whole <= 4e-2
        assert max(errors) <= 5e-3
