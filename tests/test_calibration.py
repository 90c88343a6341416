"""--keep-fp32, --calibrate and `tenon quantize`."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from support import CASES, as_model, expected_outputs, tenon

FP16 = ["--precision=fp16"]
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def three_layers(gain):
    """`big` and `active` are about `gain` in size, and all else about 1."""
    model = """g (float[N, 32] x) => (float[N, 32] y) {
        [first] h = MatMul(x, u)
        [grow] big = MatMul(h, v)
        [relu] active = Relu(big)
        [mix] mixed = MatMul(active, w)
        [last] y = MatMul(mixed, u) }"""
    u, v, w = floats(3, 32, 32) / np.float32(32**0.5)
    root = np.float32(gain**0.5)
    constants = {"u": u, "v": v * root * root, "w": w / root / root}
    return as_model(model, constants=constants), {"x": floats(6, 32)}


def kept_by(device, model, *samples, flags=FP16):
    arguments = [f"--calibrate={device.save_inputs(sample)}" for sample in samples]
    engine = device.new_path("model.tenon")
    notes = device.tenon("build", device.save(model), "-o", engine, *flags, *arguments).stderr
    return engine, re.findall(r"keeping '(.*?)'", notes), notes


@pytest.mark.parametrize(
    "device", ["reference", "twin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_calibration_keeps_just_what_overflows(device):
    model, inputs = three_layers(6e4)
    (expected,) = expected_outputs(model, inputs)
    assert not np.isfinite(device.run(model, inputs, flags=FP16)["y"]).all()
    engine, kept, notes = kept_by(device, model, inputs)
    assert set(kept) - {"w"} == {"big", "active"}
    assert "from node grow, in float32: it reaches" in notes
    assert f"on the {device.flag} device" in notes
    assert relative_error(device.run(engine, inputs)["y"], expected) < 3e-3
    plan = device.inspect(engine)
    assert (plan.count("from float16"), plan.count("from float32")) == (3, 1)


def test_calibration_keeps_what_underflows(reference):
    model, inputs = three_layers(1e-7)
    engine, kept, _ = kept_by(reference, model, inputs)
    assert {"big", "active", "v"} <= set(kept) <= {"big", "active", "v", "w"}
    assert (
        relative_error(reference.run(engine, inputs)["y"], *expected_outputs(model, inputs)) < 3e-3
    )


def test_calibration_searches_for_what_the_outputs_are_sensitive_to(reference):
    model = """g (float[N, 16] x) => (float[N, 16] y) {
        a = MatMul(x, w)   b = MatMul(a, w)   lifted = Add(b, offset)
        [copy] same = MatMul(lifted, eye)
        c = Sub(same, offset)   d = MatMul(c, w)   y = MatMul(d, w) }"""
    constants = {"w": floats(16, 16) / 4, "eye": np.eye(16, dtype="f"), "offset": np.float32(3000)}
    model, inputs = as_model(model, constants=constants), {"x": floats(8, 16)}
    (expected,) = expected_outputs(model, inputs)
    assert relative_error(reference.run(model, inputs, flags=FP16)["y"], expected) > 0.1
    engine, kept, notes = kept_by(reference, model, inputs)
    assert kept == ["lifted"]
    assert "sensitive" in notes
    assert relative_error(reference.run(engine, inputs)["y"], expected) < 5e-3


@pytest.mark.parametrize("device", ["twin"], indirect=True)
@pytest.mark.parametrize("architectures", ["sm_80", "sm_80,sm_86"])
def test_calibration_for_an_absent_gpu_rounds_as_it_would(device, architectures):
    w = floats(16, 16)
    model = "g (float[8, 16] x) => (float[8, 16] y) { h = MatMul(x, w)   y = Relu(h) }"
    model, inputs = as_model(model, constants={"w": w - w.mean(0)}), {"x": 300 + floats(8, 16)}
    engine = device.new_path("model.tenon")
    flags = [*FP16, "--arch", architectures, "--calibrate", device.save_inputs(inputs)]
    env = device.env | {"TENON_CUDA_DRIVER": "none"}
    notes = tenon("build", device.save(model), "-o", engine, *flags, env=env).stderr
    assert "keeping 'h'" in notes
    assert "on the reference device" in notes
    assert relative_error(device.run(engine, inputs)["y"], *expected_outputs(model, inputs)) < 1e-3


def test_calibration_sees_inside_loops(reference):
    model = """g (float[2, 8] x) => (float[2, 8] y) {
        [again] y = Loop(three, , x) <body = b (int64 i, bool c, float[2, 8] s)
            => (bool d, float[2, 8] t) {
            d = Identity(c)   [up] big = MatMul(s, up)   [down] t = MatMul(big, down) }> }"""
    eye = np.eye(8, dtype="f")
    constants = {"three": np.int64(3), "up": eye * 6e4, "down": eye / 1e3}
    model, inputs = as_model(model, constants=constants), {"x": floats(2, 8) / 100}
    engine, kept, _ = kept_by(reference, model, inputs)
    assert "again*/big" in kept
    assert (
        relative_error(reference.run(engine, inputs)["y"], *expected_outputs(model, inputs)) < 3e-3
    )


@pytest.mark.parametrize("shape", [(4, 2, 8), (8, 8)])
def test_every_sample_in_a_file_counts(reference, shape):
    model = as_model("g (float[2, 8] x) => (float[2, 8] y) { h = Mul(x, x) y = Sqrt(h) }")
    x = np.ones(shape)
    assert kept_by(reference, model, {"x": x})[1] == []
    late = x.copy()
    late.flat[-1] = 300
    assert kept_by(reference, model, {"x": x}, {"x": late})[1] == ["h"]


def test_an_empty_input_is_refused_only_if_it_leaves_nothing_to_measure(reference):
    inputs = {"x": floats(2, 8), "past": floats(0, 8)}
    model = "g (float[2, 8] x, float[N, 8] past) => ({}) {{ y = Exp(x)   e = Exp(past) }}"
    notes = kept_by(reference, model.format("y, e"), inputs)[2]
    assert re.findall(r"output '(\w+)'", notes) == ["y"]
    flags = [*FP16, "--calibrate", reference.save_inputs(inputs)]
    refusal = reference.tenon("inspect", reference.save(model.format("e")), *flags, status=2)
    assert "'past' has no elements" in refusal.stderr


@pytest.mark.parametrize(("pattern", "wide"), [("big,active", 1), ("gr?w,m*x", 2)])
def test_keeping_by_hand(reference, pattern, wide):
    model, inputs = three_layers(3e4)
    flags = [*FP16, "--keep-fp32", pattern]
    assert reference.inspect(model, flags=flags).count("from float32") == wide
    found = reference.run(model, inputs, flags=flags)["y"]
    assert relative_error(found, *expected_outputs(model, inputs)) < 3e-3


def test_angles_and_counts_stay_float32(device):
    model = """g (int64[1, S] positions) => (float[4, S] c, float[4, S] s, float[1, S] f) {
        real = Cast <to = 1> (positions)
        angles = MatMul(rates, real)
        c = Cos(angles)   s = Sin(angles)
        third = Div(real, three)   whole = Floor(third)   total = CumSum(whole, one)
        part = Sub(third, whole)   none = Mul(total, zero)   f = Add(part, none) }"""
    constants = {"rates": np.float32([[1], [0.31], [0.1], [0.013]]), "three": np.float32(3.1)}
    constants |= {"one": np.int64(1), "zero": np.float32(0)}
    positions = {"positions": np.arange(3001, 3009)[None]}
    device.check(model, positions, constants=constants, flags=FP16, atol=2e-3)


@pytest.mark.parametrize(("stream", "storage"), [("b", "float16"), ("far", "float32")])
def test_an_angle_that_only_sums_narrow_products_is_narrow_too(cuda, stream, storage):
    model = f"""g (float[64, 32] x, float[64, 32] far) => (float[64, 32] y) {{
        a = MatMul(x, u)   b = MatMul(a, u)   [join] sum = Add(a, {stream})
        angle = Mul(sum, rates)   wave = Sin(angle)   c = MatMul(wave, u)   y = Add(sum, c) }}"""
    constants = {"u": floats(32, 32) / 6, "rates": 1 + floats(32) / 8}
    inputs = {"x": floats(64, 32), "far": floats(64, 32) * 3000}
    cuda.check(model, inputs, constants=constants, flags=FP16, atol=2e-2, rtol=0)
    assert re.search(
        rf" {storage}\[64, 32\].* join", cuda.inspect(model, constants=constants, flags=FP16)
    )


def test_a_sum_of_products_stays_float32_if_it_feeds_a_phase(cuda):
    model = """g (float[64, 32] x) => (float[64, 32] phase, float[64, 32] both) {
        a = MatMul(x, u)   b = MatMul(x, v)   [halve] real = Mul(a, half)   other = Sub(a, b)
        [join] imaginary = Add(real, other)   quotient = Div(imaginary, real)
        phase = Atan(quotient)   both = Softmax(imaginary) }"""
    constants = {"u": floats(32, 32), "v": floats(32, 32), "half": np.float32(0.5)}
    env = {"TENON_PRINT_IR": "1"}
    log = cuda.tenon("inspect", cuda.save(model, constants=constants), "-v", *FP16, env=env).stderr
    assert re.search(r"float32\[64, 32\] = map .*# join", log)


@pytest.mark.parametrize(("source", "is_rough"), [("MatMul(x, u)", True), ("Abs(x)", False)])
def test_only_a_narrow_angle_has_a_rough_sine(cpu, tmp_path, source, is_rough):
    model = f"g (float[64, 32] x) => (y) {{ a = {source} angle = Mul(a, rates) y = Sin(angle) }}"
    constants = {"u": floats(32, 32), "rates": floats(32)}
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    cpu.inspect(model, constants=constants, flags=FP16, env=env)
    sources = "".join(path.read_text() for path in tmp_path.glob("dump/*"))
    assert ("= tn_rough_sin(" in sources, "= tn_sin(" in sources) == (is_rough, not is_rough)


@pytest.mark.parametrize("name", ["Sin", "Cos"])
def test_a_sine_of_every_float16(device, name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        y = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float16)
    model = f"g (float16[N] x) => (float16[N] y) {{ y = {name}(x) }}"
    device.check(model, {"x": x}, expected=[[y]], rtol=2**-10, atol=1e-6)


# ---- tenon quantize ----


def quantized(device, model, samples, to, *flags):
    path = device.new_path("quantized.onnx")
    arguments = ["--to", to, "--calibrate", device.save_inputs(samples), "-o", path, *flags]
    report = device.tenon("quantize", device.save(model), *arguments)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path), report


def residual_network(opset=21):
    model = """g (float[N, 8, 6, 6] x) => (float[N, 10] y) {
        [one] a = Conv <pads = [1, 1, 1, 1]> (x, u, bias)   r = Relu(a)
        [two] b = Conv(r, v)   sum = Add(b, r)
        [each] d = Conv <group = 8> (sum, deep)
        flat = Flatten(d)
        [wide] h = Gemm <transB = 1> (flat, g)
        turned = Transpose(m)
        [head] y = MatMul(h, turned) }"""
    constants = {"u": floats(8, 8, 3, 3) / 8, "v": floats(8, 8, 1, 1) / 3, "bias": floats(8)}
    constants |= {"deep": floats(8, 1, 3, 3), "g": floats(24, 128), "m": floats(10, 24)}
    constants["g"] *= np.exp(floats(24, 1))
    return as_model(model, opset, constants), {"x": floats(16, 8, 6, 6)}


@pytest.mark.parametrize(
    ("to", "element", "bound"),
    [("int8", TensorProto.INT8, 0.04), ("fp8", TensorProto.FLOAT8E4M3FN, 0.1)],
)
def test_quantized_models_run_elsewhere_with_the_error_reported(reference, to, element, bound):
    model, samples = residual_network(opset=11)
    result, report = quantized(reference, model, samples, to)
    assert "4 weights and 4 activations" in report.stdout
    assert "node each is not quantised" in report.stderr
    assert sum(t.data_type == element and len(t.dims) > 1 for t in result.graph.initializer) == 4
    assert result.ByteSize() < model.ByteSize() / 2

    (expected,) = expected_outputs(model, samples)
    error = relative_error(*expected_outputs(result, samples), expected)
    reported = float(re.search(r"output 'y' has a relative error of (\S+)", report.stdout)[1])
    assert error < bound
    assert reported == pytest.approx(error, rel=0.05)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2's sums saturate
    optimized = onnxruntime.InferenceSession(result.SerializeToString(), options).run(None, samples)
    assert relative_error(*optimized, expected) < bound


@pytest.mark.parametrize(("to", "bound"), [("int8", 0.04), ("fp8", 0.1)])
def test_weights_of_every_rank_run_elsewhere(reference, to, bound):
    model = """g (float[3, 8, 16] x)
        => (float[3, 8] a, float[3, 8, 4] b, float[3, 8, 4] c, float[2, 3, 8, 4] d) {
        a = MatMul(x, t)   b = MatMul(x, u)   c = MatMul(x, v)   d = MatMul(x, w) }"""
    shapes = {"t": [16], "u": [1, 16, 4], "v": [3, 16, 4], "w": [2, 1, 16, 4]}
    model = as_model(model, constants={name: floats(*shape) for name, shape in shapes.items()})
    samples = {"x": floats(3, 8, 16)}
    result, report = quantized(reference, model, samples, to)
    assert "3 weights" in report.stdout
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    outputs = onnxruntime.InferenceSession(result.SerializeToString(), options).run(None, samples)
    for found, expected in zip(outputs, expected_outputs(model, samples), strict=True):
        assert relative_error(found, expected) < bound


@pytest.mark.parametrize("device", ["cpu", "twin"], indirect=True)
def test_small_float16_tensors_use_all_their_codes(device, reference):
    model = """g (float16[16, 64] x, float16[16, 64] faint)
        => (float16[16, 64] y, float16[16, 64] z) { y = MatMul(x, tiny)   z = MatMul(faint, w) }"""
    x, w = floats(16, 64), floats(64, 64)
    model = as_model(model, constants={"w": w.astype("e"), "tiny": (w * 5e-5).astype("e")})
    samples = {"x": x.astype("e"), "faint": (x * 5e-5).astype("e")}
    result, _ = quantized(reference, model, samples, "int8")
    for found in device.run(result, samples).values():
        assert relative_error(found.astype("f"), x @ w * 5e-5) < 0.015


def test_a_kept_sum_reads_no_codes(reference):
    result, _ = quantized(reference, *residual_network(), "int8", "--keep-fp32=sum")
    assert next(node for node in result.graph.node if node.op_type == "Add").input == ["b", "r"]


def test_quantize_leaves_what_is_kept(reference):
    model, samples = residual_network()
    result, report = quantized(reference, model, samples, "int8", "--keep-fp32=one,hea*")
    assert "2 weights and 2 activations" in report.stdout
    assert next(node for node in result.graph.node if node.name == "one").input[:2] == ["x", "u"]


def nested_products():
    """Each product has weights of its own, by which the tests tell it."""
    model = """g (float[2, 8] x) => (float[2, 8] y) {
        turned = Transpose(a)   [first] r = MatMul(x, turned)
        [again] l = Loop(one, , r) <body = body (int64 i, bool go, float[2, 8] s)
            => (bool on, float[2, 8] t) {
            on = Identity(go)   [step] m = MatMul(s, b)   [call] t = my.Outer(m, c) }>
        [known] k = If(yes) <
            then_branch = taken () => (float[2, 8] p) { m = Relu(l)   p = MatMul(m, d) },
            else_branch = other () => (float[2, 8] p) { p = Relu(l) }>
        [head] h = my.Outer(k, e)
        y = MatMul(h, f) }
    <domain: "my", opset_import: ["": 21, "my": 1]>
    Outer (u, v) => (o) { [deep] o = my.Inner(u, v) }
    <domain: "my", opset_import: ["": 21]>
    Inner (left, right) => (out) { [inner] out = MatMul(left, right) }"""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "my": 1]>' + model)
    constants = {name: floats(8, 8) for name in "abcdef"} | {"one": np.int64(1), "yes": np.True_}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model, {"x": floats(2, 8)}


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("again", "b c"),
        ("kn?wn", "d"),
        ("head", "e"),
        ("inner", "c e"),
        ("again/step", "b"),
        ("again*/call/deep/inner", "c"),
        ("known/m", "d"),
        ("head/v", "e"),
        ("h", "e f"),
        ("a", "turned"),
    ],
)
def test_quantize_keeps_by_the_names_in_the_given_model(reference, pattern, left):
    _, report = quantized(reference, *nested_products(), "int8", "--keep-fp32", pattern)
    rounded = set(re.findall(r"^weights .* (\w+), at node", report.stdout, re.MULTILINE))
    assert rounded == {"turned", *"bcdef"} - set(left.split())


def test_quantize_says_why_an_input_has_no_range(reference):
    model = """g (float[2, 8] x, bool c, float[N, 8] none)
        => (float[2, 8] y, float[N, 8] e, float[2, 8] z, float[2, 8] n) {
        y = If(c) <
            then_branch = a () => (float[2, 8] p) { r = Relu(x)   [untaken] p = MatMul(r, w) },
            else_branch = b () => (float[2, 8] q) { q = MatMul(x, w) }>
        [empty] e = MatMul(none, w)
        zeros = Sub(x, x)   [zero] z = MatMul(zeros, w)
        infinite = Div(x, zeros)   [nan] n = MatMul(infinite, w) }"""
    samples = {"x": floats(2, 8), "c": np.False_, "none": floats(0, 8)}
    model = as_model(model, constants={"w": floats(8, 8)})
    _, report = quantized(reference, model, samples, "int8")
    assert dict(re.findall(r"node (\w+) is not quantised: (.*)", report.stderr)) == {
        "untaken": "no sample reaches it",
        "empty": "the samples give it an input with no elements",
        "zero": "the samples give it no input but zeros",
        "nan": "the samples give it no input that is finite",
    }


def test_quantize_raises_old_opsets(reference):
    model = """g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y, float[1, 2, 8, 8] up,
            float[1, 2, 2, 6] padded, float[1, 2, 4, 2] top,
            float[1, 1, 4] mean, float[1, 2, 4, 4] e) {
        y = MatMul(x, w)
        up = Upsample <mode = "nearest"> (x, twice)
        cut = Slice <starts = [1], ends = [3], axes = [2]> (x)
        clipped = Clip <max = 0.5> (cut)
        padded = Pad <pads = [0, 0, 0, 1, 0, 0, 0, 1], value = 2.0> (clipped)
        top, places = TopK <k = 2> (x)
        left, right = Split <axis = 1> (x)
        m = ReduceMean <axes = [2]> (right)
        mean = Squeeze <axes = [1]> (m)
        e = Softmax <axis = 2> (x) }"""
    model = as_model(model, 9, {"w": floats(4, 4), "twice": np.float32([1, 1, 2, 2])})
    samples = {"x": floats(1, 2, 4, 4)}
    result, _ = quantized(reference, model, samples, "fp8")
    assert result.opset_import[0].version == 21
    pairs = zip(*(expected_outputs(m, samples)[1:] for m in (result, model)), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_quantize_raises_recent_opsets(reference):
    model = """g (float[1, 2, 4, 2] x)
        => (float[1, 2, 4, 2] y, float[1, 2, 2, 4] s, float[1, 2, 4, 2] f) {
        y = MatMul(x, w)
        s = GridSample <mode = "bicubic"> (x, x)
        f = DFT(x) }"""
    model, samples = as_model(model, 17, {"w": floats(2, 2)}), {"x": floats(1, 2, 4, 2)}
    result, _ = quantized(reference, model, samples, "fp8")
    np.testing.assert_equal(*(expected_outputs(m, samples)[1:] for m in (result, model)))


def test_quantize_an_exported_transformer(reference):
    case = CASES / "core" / "bert_dynamic"
    files = sorted((case / "test_data_set_0").glob("input_*.pb"))
    names = [port.name for port in onnx.load(case / "model.onnx").graph.input]
    samples = {
        n: onnx.numpy_helper.to_array(onnx.load_tensor(f))
        for n, f in zip(names, files, strict=True)
    }
    result, _ = quantized(reference, case / "model.onnx", samples, "fp8")
    expected = expected_outputs(onnx.load(case / "model.onnx"), samples)[0]
    found = onnxruntime.InferenceSession(result.SerializeToString()).run(None, samples)[0]
    assert 1e-3 < relative_error(found, expected) < 0.15


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --precision=fp16 --keep-fp32=nothing*", "no node or tensor 'nothing*'"),
        ("run --calibrate={good}", "--calibrate goes with --precision"),
        ("run --precision=fp16 --calibrate={other}", "no samples for the input 'x'"),
        ("run --precision=fp16 --calibrate={narrow}", "'x'"),
        ("run --precision=fp16 --calibrate={empty}", "'x' has no elements"),
        ("run --precision=fp16 --calibrate={good} --calibrate={none}", "'x' holds no samples"),
        ("run --precision=fp16 --calibrate={nan}", "no finite output"),
        ("quantize --to=int8 --calibrate={empty} -o {out}", "'x' has no elements"),
        ("quantize --to=int4 --calibrate={good} -o {out}", "--to takes fp8 or int8"),
        ("quantize --to=int8 -o {out}", "needs --calibrate"),
        ("quantize --to=int8 --calibrate={good} -o {good}", "would overwrite the samples"),
        (
            "quantize --to=int8 --calibrate={good} -o {out} --keep-fp32=*",
            "no matmul or convolution",
        ),
    ],
)
def test_refusals(reference, command, message):
    model, inputs = three_layers(1)
    files = {"good": inputs, "other": {"z": floats(2)}, "narrow": {"x": floats(2, 3)}}
    files |= {"empty": {"x": floats(0, 32)}, "none": {"x": floats(0, 2, 32)}}
    files |= {"nan": {"x": floats(2, 32) * np.nan}}
    paths = {name: reference.save_inputs(arrays) for name, arrays in files.items()}
    out = reference.new_path("out.onnx")
    name, *words = (word.format(out=out, **paths) for word in command.split())
    assert message in reference.tenon(name, reference.save(model), *words, status=2).stderr
    assert not out.exists()
