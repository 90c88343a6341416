"""`tenon compare`."""

import json
import sys

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

from support import CASES, as_model
from support.planted import plant_fault, weighted_nodes, with_edited_kernels, with_wrong_tanh

BERT = CASES / "core" / "bert_dynamic"
PEER = {"TENON_PYTHON": sys.executable}
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def compare(device, model, *flags, status, env=None):
    path = device.new_path("findings.json")
    result = device.tenon(
        "compare", device.save(model), "--json", path, *flags, status=status, env=env
    )
    findings = json.loads(path.read_text())
    assert findings["passed"] == (status == 0)
    assert (f"FAIL: node {findings['node']}" if status else "PASS") in result.stdout
    return findings


def verdicts(findings):
    return {tensor["name"]: tensor["verdict"] for tensor in findings["tensors"]}


def saved_tensors(device, model, *flags):
    path = device.new_path("saved.npz")
    device.tenon("run", device.save(model), "--tap", "all", "-o", path, *flags)
    return path


@pytest.mark.parametrize("device", ["cpu", GPU], indirect=True)
@pytest.mark.parametrize(
    "against, precision", [("reference", "fp16"), ("reference", "bf16"), ("onnxruntime", "model")]
)
def test_a_sound_bert_raises_no_alarm(device, against, precision):
    flags = ["-i", BERT / "test_data_set_2", "--precision", precision, "--against", against]
    findings = compare(device, BERT / "model.onnx", *flags, status=0, env=PEER)
    assert len(findings["tensors"]) == len(onnx.load(BERT / "model.onnx").graph.node)
    assert "unchecked" not in verdicts(findings).values()


@pytest.mark.parametrize("name", ["bert_dynamic", "bert_dynamo"])
def test_a_planted_fault_is_found_at_its_node(reference, name):
    case = CASES / "core" / name
    saved = saved_tensors(reference, case / "model.onnx", "-i", case / "test_data_set_1")
    random = np.random.default_rng(7)
    for place in random.permutation(len(weighted_nodes(onnx.load(case / "model.onnx"))))[:20]:
        model = onnx.load(case / "model.onnx")
        node = plant_fault(model, place, random)
        findings = compare(reference, model, "--against", saved, status=1)
        assert (findings["node"], findings["verdict"]) == (node.name, "departs")


LOOP = """g (float[N, 4] x) => (float[N, 4] y, float[5, N, 4] all)
    <int64 trips = {5}, bool yes = {1}, int64 late = {3}, float[4] gain = {1, 2, 3, 4}> {
    [loop] y, all = Loop(trips, yes, x) <body = b (int64 i, bool go, float[N, 4] h)
                                        => (bool on, float[N, 4] next, float[N, 4] bent) {
        on = Identity(go)
        [scale] scaled = Mul(h, gain)
        [bend] bent = Tanh(scaled)
        is_late = Equal(i, late)
        [choice] moved = If(is_late) <
            then_branch = t () => (up) <float step = {0.5}> { [lift] up = Add(bent, step) },
            else_branch = e () => (float[N, 4] down) { down = Neg(bent) }>
        half = Constant <value = float {0.5}> ()
        [halve] next = Mul(moved, half)
    }>
}"""


@pytest.mark.parametrize(
    "old, new, node, tensor",
    [
        ("{1, 2, 3, 4}", "{1, 2, 3.01, 4}", "scale", "loop[0]/scaled"),
        ("step = {0.5}", "step = {0.51}", "lift", "loop[3]/choice/up"),
        ("float {0.5}", "float {0.51}", "half", "loop[0]/half"),
        ("late = {3}", "late = {2}", "is_late", "loop[2]/is_late"),
    ],
)
def test_a_fault_inside_a_loop(cpu, old, new, node, tensor):
    findings = compare(cpu, LOOP.replace(old, new), "--against", saved_tensors(cpu, LOOP), status=1)
    assert (findings["node"], findings["tensor"]) == (node, tensor)


def test_onnxruntime_shows_only_the_main_graph(cpu):
    found = verdicts(compare(cpu, LOOP, "--against", "onnxruntime", status=0, env=PEER))
    assert (found["all"], found["loop[4]/bent"]) == ("matches", "unchecked")


@pytest.mark.parametrize("trips", [5, 20])  # unrolled, and not
def test_a_wrong_kernel_is_told_from_what_inherits_its_error(cpu, trips):
    model = LOOP.replace("{5}", f"{{{trips}}}").replace("[5,", f"[{trips},")
    findings = compare(cpu, model, status=1, env=with_wrong_tanh(cpu))
    assert (findings["node"], findings["tensor"]) == ("bend", "loop[0]/bent")
    found = verdicts(findings)
    assert found["loop[0]/scaled"] == "matches"
    assert found["loop[1]/bent"] == "wrong"
    assert found["loop[1]/scaled"] == found["y"] == "accumulated"


def overflowing(element):
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(element)
    name = "float16" if element == np.float16 else "float"
    text = f"""g ({name}[8, 64] x) => ({name}[8, 64] y) {{
        [first] a = MatMul(x, w)
        [boost] b = Mul(a, gain)
        [bend] c = Relu(b)
        [second] d = MatMul(c, w)
        [shrink] y = Div(d, gain)
    }}"""
    return as_model(text, constants={"w": weights, "gain": np.array(2e4, element)})


@pytest.mark.parametrize("device", ["reference", "cpu", GPU], indirect=True)
@pytest.mark.parametrize("element", [np.float32, np.float16])
def test_an_overflow_is_named_where_it_starts(device, element):
    findings = compare(device, overflowing(element), "--precision", "fp16", status=1)
    assert (findings["node"], findings["verdict"]) == ("boost", "overflow")
    assert "bf" in findings["advice"]
    if element == np.float32:
        compare(device, overflowing(element), "--precision", "bf16", status=0)


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
def test_an_operand_overflows_though_its_product_would_fit(device):
    text = """g (float[8, 64] x) => (float[8, 64] y) {
        [boost] a = Mul(x, gain)
        [bend] b = Relu(a)
        [product] y = MatMul(b, w)
    }"""
    weights = np.random.default_rng(0).normal(0, 1e-3, (64, 64)).astype(np.float32)
    model = as_model(text, constants={"w": weights, "gain": np.array(1e6, np.float32)})
    for keeping in [], ["--keep-fp32", "boost"]:
        findings = compare(device, model, "--precision", "fp16", *keeping, status=1)
        assert (findings["node"], findings["verdict"]) == ("boost", "overflow")
        assert findings["advice"].endswith("with node product")
    for kept in "boost,product", "a,b":
        compare(device, model, "--precision", "fp16", "--keep-fp32", kept, status=0)


def test_an_operand_of_an_angle_is_known_to_stay_float32(cpu):
    text = """g (float[8, 1] x) => (float[8, 16] y) {
        positions = Mul(x, gain)
        far = Abs(positions)
        angles = MatMul(far, rates)
        y = Sin(angles)
    }"""
    rates = np.geomspace(1e-7, 1e-5, 16, dtype=np.float32)[None]
    model = as_model(text, constants={"rates": rates, "gain": np.array(1e6, np.float32)})
    compare(cpu, model, "--precision", "fp16", status=0)


def test_error_that_only_accumulates(cpu):
    model = """g (float[64] x) => (float[64] y)
        <int64 trips = {60}, bool yes = {1}, float one = {1}, float four = {4}> {
        y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[64] h) => (bool on, next) {
            on = Identity(go)
            rest = Sub(one, h)
            product = Mul(h, rest)
            next = Mul(product, four)
        }>
    }"""
    findings = compare(cpu, model, "--range", "x:0.1:0.9", status=1)
    assert findings["verdict"] == "accumulated"
    assert findings["tensor"] == findings["first_differing"]
    assert set(verdicts(findings).values()) == {"matches", "accumulated"}


ON_THE_EDGE = """g (float[8] x) => (float[8] y) <float step = {2}> {
    a = Abs(x)
    [quantize] codes = QuantizeLinear(a, step)
    [widen] real = Cast<to = 1>(codes)
    y = Cos(real)
}"""


def test_a_flipped_code_is_told_from_a_wrong_quantiser(cpu):
    inputs = ["-i", cpu.save_inputs({"x": np.array([1, 2, 4, 6, 8, 10, 12, 14], "f")})]
    saved = dict(np.load(saved_tensors(cpu, ON_THE_EDGE, *inputs)))

    def against(codes):
        path = cpu.new_path("theirs.npz")
        np.savez(
            path,
            **saved | {"codes": codes, "real": np.float32(codes), "y": np.cos(np.float32(codes))},
        )
        return compare(cpu, ON_THE_EDGE, "--against", path, status=1)

    findings = against(saved["codes"] + 1)
    assert (findings["node"], findings["verdict"]) == ("quantize", "departs")
    saved["a"][0] = np.nextafter(saved["a"][0], 2)
    findings = against(saved["codes"] + np.uint8(saved["x"] == 1))
    assert (findings["node"], findings["verdict"]) == ("quantize", "flipped")
    assert "1 of 8" in findings["finding"]
    assert verdicts(findings)["y"] == "accumulated"


@pytest.mark.parametrize("quantiser", ["QuantizeLinear", "trt.TRT_FP8QuantizeLinear"])
def test_a_quantiser_is_not_blamed_for_the_rounding_before_it(cpu, quantiser):
    model = f"""<ir_version: 10, opset_import: ["" : 21, "trt" : 1]>
        g (bfloat16[32, 256] x) => (codes) {{
        first = QuantizeLinear(x, step, zero)  real = DequantizeLinear(first, step, zero)
        normed = LayerNormalization(real, gains, gains)
        codes = {quantiser}(normed, step) }}"""
    constants = {"step": np.array(0.013, bfloat16), "gains": np.full(256, 1.3, bfloat16)}
    findings = compare(cpu, as_model(model, constants=constants | {"zero": np.int8(0)}), status=1)
    assert verdicts(findings)["codes"] in ("accumulated", "flipped")


def test_a_quantiser_that_rounds_float32_wrongly_is_blamed(cpu):
    model = "g (float[32, 256] x) => (codes) { [quantize] codes = QuantizeLinear(x, step, zero) }"
    model = as_model(model, constants={"step": np.float32(0.03), "zero": np.int8(0)})
    biased = with_edited_kernels(cpu, "s/tn_raised_int8(v/tn_raised_int8(0.15f + v/")
    findings = compare(cpu, model, status=1, env=biased)
    assert (findings["node"], findings["verdict"]) == ("quantize", "wrong")


ROOTS = "g (float[40] x) => (float[40] y) { [root] a = Sqrt(x) y = Neg(a) }"


def test_ranges_seeds_and_the_check_for_nan(reference):
    compare(reference, ROOTS, status=0)
    findings = compare(reference, ROOTS, "--finite", status=1)
    assert (findings["node"], findings["verdict"]) == ("root", "not_finite")
    flags = ["--finite", "--range", "x:4:9"]
    first, again, other = (
        compare(reference, ROOTS, *flags, "--seed", seed, status=0)["tensors"][0] for seed in "112"
    )
    assert 2 <= first["min"] < 2.2 < 2.8 < first["max"] <= 3
    assert first == again != other


def test_tolerances(reference):
    x = np.linspace(1, 2, 40, dtype="f")
    saved = reference.save_inputs({"x": x, "y": -np.sqrt(x) * 1.01})
    compare(reference, ROOTS, "--against", saved, status=1)
    compare(reference, ROOTS, "--against", saved, "--rtol", "0.02", "--atol", "0", status=0)
    compare(reference, ROOTS, "--against", saved, "--tolerance", "y:0:0.02", status=0)
    compare(reference, ROOTS, "--against", saved, "--rtol=1", "--tolerance", "y:0:0.01", status=1)


def test_random_numbers_are_no_fault(cpu):
    model = "g (float[40] x) => (float[40] y) { r = RandomNormalLike(x) s = Add(x, r) y = Exp(s) }"
    compare(cpu, model, status=0)
    findings = compare(cpu, model, "--against", saved_tensors(cpu, model), status=1)
    assert "random numbers" in findings["finding"]


@pytest.mark.parametrize(
    "arrays, flags, message",
    [
        ({"other": 1.0}, [], "holds none of the tensors"),
        ({"x": np.ones(40), "y": np.ones(40)}, ["-i", "zeros"], "not the one that"),
        ({"y": 1.0}, ["--range", "z:0:1"], "'z'"),
        ({"y": 1.0}, ["--range", "x:1:0"], "--range takes"),
        ({"y": 1.0}, ["--against", "tensorrt"], "--against takes"),
        ({"y": 1.0}, ["--against", "onnxruntime"], "TENON_PYTHON"),
    ],
)
def test_refusals(reference, arrays, flags, message):
    zeros = reference.save_inputs({"x": np.zeros(40, "f")})
    flags = [
        "--against",
        reference.save_inputs(arrays),
        *(zeros if f == "zeros" else f for f in flags),
    ]
    env = {"TENON_PYTHON": "/no/python"}
    result = reference.tenon("compare", reference.save(ROOTS), *flags, status=2, env=env)
    assert message in result.stderr


def test_the_users_source_line_is_given(reference):
    model = as_model(ROOTS)
    trace = 'File "/app/net.py", line 12, in forward\n    a = x.sqrt()'
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    assert compare(reference, model, "--finite", status=1)["source"] == "net.py:12"


def test_a_small_input_is_summed_as_the_run_sums_it(reference):
    model = "g (float[3] x) => (float[1] y) { y = ReduceSum(x) }"
    inputs = reference.save_inputs({"x": np.array([1e8, 1, -1e8], "f")})
    compare(reference, model, "-i", inputs, status=0)


def test_a_changed_weight_shows_through_coarse_arithmetic(reference):
    model = """g (float[40] x) => (float[40] y) <float gain = {2}> {
        [bend] a = Exp(x)  [scale] y = Mul(a, gain)
    }"""
    flags = ["--against", saved_tensors(reference, model), "--precision", "bf16"]
    compare(reference, model, *flags, status=0)
    findings = compare(reference, model.replace("{2}", "{2.02}"), *flags, status=1)
    assert findings["node"] == "scale"
    assert "'gain'" in findings["advice"]
