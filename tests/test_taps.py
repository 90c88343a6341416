"""`tenon run --tap`."""

import zipfile

import numpy as np
import onnx
import pytest

from support import CASES, as_model
from support.graphs import case_inputs, onnxruntime_tensors, tensor_names

CORE = sorted((CASES / "core").iterdir())
ALL = ["--tap", "all"]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", GPU], indirect=True)
@pytest.mark.parametrize("case", CORE, ids=lambda case: case.name)
def test_every_tensor_of_a_case(device, case):
    model, inputs = onnx.load(case / "model.onnx"), case_inputs(case, 1)
    # On a GPU, a scatter's additions come in an order that differs from run to run.
    flags = ["--deterministic"] if case.name == "fp8_planner" else []
    plain = device.run(case / "model.onnx", inputs, flags=flags)
    tapped = device.run(case / "model.onnx", inputs, flags=[*flags, *ALL])
    for name, output in plain.items():
        assert tapped[name].tobytes() == output.tobytes(), name
    weights = [weight.name for weight in model.graph.initializer]
    for name in [*inputs, *weights, *tensor_names(model)]:
        assert name in tapped or f"{name}/0" in tapped, name
    if case.name.startswith("fp8"):
        return
    for name, value in onnxruntime_tensors(model, inputs).items():
        parts = enumerate(value) if isinstance(value, list) else None
        for key, part in [(f"{name}/{i}", v) for i, v in parts] if parts else [(name, value)]:
            np.testing.assert_allclose(tapped[key], part, 1e-4, 1e-4, err_msg=key, strict=True)


CHAIN = """g (float[N, 80] x) => (float[N, 80] y) {
    product = MatMul(x, w)
    shifted = Add(product, b)
    active = Relu(shifted)
    size = Shape(active)
    positive = Greater(active, b)
    unused = Neg(active)
    y = MatMul(active, w)
}"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.normal(size=(80, 80)).astype(np.float32),
    "b": RANDOM.normal(size=80).astype(np.float32),
}
X = {"x": RANDOM.normal(size=(3, 80)).astype(np.float32)}


def test_stored_values_are_the_runs_own_and_the_rest_are_labelled(cpu):
    path = cpu.new_path("taps.npz")
    flags = [*ALL, "--precision", "fp16", "--inputs", cpu.save_inputs(X), "--outputs", path]
    cpu.tenon("run", cpu.save(CHAIN, constants=WEIGHTS), *flags)
    with zipfile.ZipFile(path) as archive:
        recomputed = {item.filename[:-4] for item in archive.infolist() if item.comment}
    assert recomputed == {"product", "shifted", "size", "positive", "unused"}
    taps = np.load(path)
    np.testing.assert_allclose(taps["product"], X["x"] @ WEIGHTS["w"], 1e-5, 1e-5)
    np.testing.assert_array_equal(taps["unused"], -taps["active"])
    np.testing.assert_array_equal(taps["size"], [3, 80])
    assert taps["positive"].dtype == bool


@pytest.mark.parametrize("device", ["cpu", GPU], indirect=True)
def test_names_and_patterns_on_an_engine(device):
    engine = device.new_path("model.tenon")
    device.tenon("build", device.save(CHAIN, constants=WEIGHTS), "-o", engine)
    taps = device.run(engine, X, flags=["--tap", "s*,unused", "--tap", "p?sitive"])
    assert set(taps) == {"y", "shifted", "size", "unused", "positive"}
    expected = X["x"] @ WEIGHTS["w"] + WEIGHTS["b"]
    np.testing.assert_allclose(taps["unused"], -np.maximum(expected, 0), 1e-4, 1e-4)


def test_an_unknown_name_is_refused(reference):
    model, path = reference.save(CHAIN, constants=WEIGHTS), reference.new_path("taps.npz")
    result = reference.tenon("run", model, "--tap", "activ", "-o", path, status=2)
    assert "no tensor 'activ'" in result.stderr
    assert not path.exists()


def test_awkward_names_stay_as_they_are(reference):
    names = ['a"b', "<i>c</i>", "../../d", "/e/", "f,g", "$(h)"]
    nodes = [
        onnx.helper.make_node("Neg", [a], [b])
        for a, b in zip(["x", *names], [*names, "y"], strict=True)
    ]
    model = as_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    listed = ",".join(name.replace(",", "\\,") for name in names)
    taps = reference.run(model, {"x": np.ones(2, np.float32)}, flags=["--tap", listed])
    assert [taps[name][0] for name in names] == [-1, 1, -1, 1, -1, 1]


@pytest.mark.parametrize("trips", [3, 20])  # unrolled, and not
def test_functions_branches_and_iterations(cpu, trips):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "mine": 1]>
        g (float[N] x) => (float[N] y) <int64 trips = {{{trips}}}, int64 one = {{1}}> {{
            [loop] y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N] h) => (on, next) {{
                on = Identity(go)
                second = Equal(i, one)
                [pick] moved = If(second) <then_branch = t () => (up) {{ up = Abs(h) }},
                                           else_branch = e () => (down) {{ down = Neg(h) }}>
                [call] next = mine.centre(moved)
            }}>
        }}
        <domain: "mine", opset_import: ["": 18]>
        centre (a) => (b) {{ mean = ReduceMean(a)  half = Cos(mean)  b = Sub(a, half) }}""")
    h = np.array([1, -2, 4], np.float32)
    taps = cpu.run(model, {"x": h}, flags=["--tap", "mean,loop[1]/*,down"])
    for i in range(trips):
        moved = np.abs(h) if i == 1 else -h
        branch = taps[f"loop[{i}]/pick/{'up' if i == 1 else 'down'}"]
        np.testing.assert_allclose(branch, moved, 1e-5, 1e-5)
        np.testing.assert_allclose(taps[f"loop[{i}]/call/mean"], moved.mean(), 1e-5, 1e-5)
        h = branch - np.cos(branch.mean())
    assert "loop[1]/i" in taps and "loop[0]/i" not in taps and "loop[1]/pick/down" not in taps


def test_fp8_codes_that_are_given_as_bytes_are_the_run_s_own(cuda):
    model = """<ir_version: 10, opset_import: ["" : 21, "trt" : 1]>
        g (float[32, 64] x) => (float[32, 64] y) <float s = {0.5}> {
        q = trt.TRT_FP8QuantizeLinear(x, s)   a = trt.TRT_FP8DequantizeLinear(q, s)
        p = trt.TRT_FP8QuantizeLinear(w, s)   b = trt.TRT_FP8DequantizeLinear(p, s)
        y = MatMul(a, b) }"""
    path, inputs = cuda.new_path("taps.npz"), cuda.save_inputs({"x": np.ones((32, 64), "f")})
    flags = ["--tap", "q", "--inputs", inputs, "--outputs", path]
    saved = cuda.save(model, constants={"w": np.eye(64, dtype="f")})
    cuda.tenon("run", saved, *flags, env={"TENON_TWIN_ARCH": "89", "TENON_CUDA_TUNE": "0"})
    with zipfile.ZipFile(path) as archive:
        assert not archive.getinfo("q.npy").comment
    np.testing.assert_array_equal(np.load(path)["q"], np.full((32, 64), 0x40, "B"), strict=True)


def test_a_recomputed_tensor_has_the_type_that_its_node_names(cpu):
    model = """g (int8[4] codes) => (float16[4] y) <float s = {0.1}> {
        real = DequantizeLinear<output_dtype = 10>(codes, s)
        y = Neg(real) }"""
    codes = np.int8([1, 2, 3, 4])
    taps = cpu.run(model, {"codes": codes}, opset=23, flags=["--tap", "real"])
    np.testing.assert_array_equal(taps["real"], -taps["y"], strict=True)
