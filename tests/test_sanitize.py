"""`tenon sanitize`. ONNX Runtime judges the results, apart from those that need FP8."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from support import CASES, as_model, tenon
from support.graphs import all_nodes, case_inputs

SEQUENCES = {
    "ConcatFromSequence",
    "SplitToSequence",
    *(
        f"Sequence{name}"
        for name in ["At", "Construct", "Empty", "Erase", "Insert", "Length", "Map"]
    ),
    *(f"Optional{name}" for name in ("", "GetElement", "HasElement")),
}
TENSORRT = ["--for", "tensorrt"]


def sanitize(device, model, *flags, **options):
    path = device.new_path("clean.onnx")
    result = device.tenon("sanitize", device.save(model, **options), "-o", path, *flags)
    assert "their outputs match" in result.stdout
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path), result.stdout


def types_in(model):
    return [node.op_type for node in all_nodes(model)]


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_same_outputs(first, second, inputs):
    for a, b in zip(run(first, inputs), run(second, inputs), strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    "name",
    ["fp8_planner", "deberta_v3_sign", "embedding_bag_dynamo"]
    + [f"embedding_bag_ts_{mode}" for mode in ("sum", "mean", "max")],
)
def test_cases_for_tensorrt(reference, name):
    case = CASES / "core" / name
    model, report = sanitize(reference, case / "model.onnx", *TENSORRT)
    assert "nothing is left" in report
    assert not model.functions
    assert not set(types_in(model)) & (SEQUENCES | {"Sign", "Loop", "If"})
    assert all(not node.attribute for node in all_nodes(model) if node.op_type == "ScatterND")

    copy = shutil.copytree(case, reference.new_path("case"))
    onnx.save(model, copy / "model.onnx")
    reference.check_cases(copy)
    for data_set in range(3 if name != "fp8_planner" else 0):
        assert_same_outputs(model, onnx.load(case / "model.onnx"), case_inputs(case, data_set))


def test_inlining_folding_and_dead_nodes(reference):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "mine": 1]>
        g (float[N, 2] x) => (float[N, 2] y, float[2] fixed) <float[2] w = {1, 2}> {
            fixed = Mul(w, w)
            dead = Exp(x)
            t = mine.leaky <slope = 0.5> (x, fixed)
            y = mine.leaky (t, w)
        }
        <domain: "mine", opset_import: ["": 18]>
        leaky <slope: float = 0.25> (a, b) => (c) {
            t = Add(a, b)
            yes = Constant <value = bool {1}> ()
            c = If(yes) <then_branch = g1 () => (r) { r = LeakyRelu <alpha: float = @slope> (t) },
                         else_branch = g2 () => (r) { r = Neg(t) }>
        }""")
    clean, _ = sanitize(reference, model)
    assert types_in(clean) == ["Identity", "Add", "LeakyRelu", "Add", "LeakyRelu"]
    assert [opset.domain for opset in clean.opset_import] == [""]
    x = np.array([[-9, 1]], np.float32)
    np.testing.assert_array_equal(run(clean, {"x": x})[0], [[-0.75, 7]])


def test_weights_keep_their_quantising_nodes_and_broadcasts_are_not_stored(reference):
    model = """g (float[512, 512] x) => (float[512, 512] y)
        <int8[1] q = {3}, float s = {0.5}, float[1] one = {1}, int64[2] size = {512, 512}> {
        w = DequantizeLinear(q, s)
        wide = Expand(one, size)
        y = Sum(x, w, wide)
    }"""
    assert types_in(sanitize(reference, model)[0]) == ["DequantizeLinear", "Expand", "Sum"]


@pytest.mark.parametrize("test", ["Equal(n, m)", "Equal(n, one)", "Less(n, many)"])
def test_a_branch_on_a_size_is_kept(reference, test):
    model = as_model(f"""g (float[N] x, float[M] z) => (int64 y)
        <int64 one = {{1}}, int64 many = {{5}}> {{
        n = Size(x)
        m = Size(z)
        holds = {test}
        picked = If(holds) <
            then_branch = a () => (float[2] t) {{ t = Constant <value = float[2] {{1, 2}}> () }},
            else_branch = b () => (float[N] e) {{ e = Neg(x) }}>
        y = Size(picked)
    }}""")
    clean, _ = sanitize(reference, model)
    for n, m in (1, 1), (3, 4), (7, 7), (7, 1):
        assert_same_outputs(clean, model, {"x": np.ones(n, "f"), "z": np.ones(m, "f")})


def test_fixing_shapes(reference):
    case = CASES / "core" / "bert_dynamic"
    inputs = case_inputs(case, 1)
    batch, length = inputs["input_ids"].shape
    clean, _ = sanitize(reference, case / "model.onnx", "--shape", f"input_ids:{batch}x{length}")
    assert not {"Shape", "Range", "Concat"} & set(types_in(clean))
    for port in [*clean.graph.input, *clean.graph.output]:
        assert port.type.tensor_type.shape.dim[0].dim_value == batch
    assert_same_outputs(clean, onnx.load(case / "model.onnx"), inputs)


PARTS = """g (float[N, 3] x, float[3] z) => (float[N, 3] y) {
    a = Exp(x)
    b = Neg(a)
    c = Mul(b, z)
    y = Add(c, x)
}"""


def test_extracting(reference):
    clean, _ = sanitize(reference, PARTS, "--from", "a", "--to", "c")
    assert types_in(clean) == ["Neg", "Mul"]
    assert [port.name for port in clean.graph.input] == ["z", "a"]
    inputs = {"a": np.ones((5, 3), "f"), "z": np.arange(3, dtype="f")}
    np.testing.assert_array_equal(run(clean, inputs)[0], -inputs["a"] * inputs["z"])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scatter(reference, reduction, depth):
    updates = ", ".join(["M", "1", *["N", "K", "2"][depth:]])
    model = as_model(
        f"""g (float[N, K, 2] x, int64[M, 1, {depth}] i, float[{updates}] u) => (float[N, K, 2] y)
        {{ y = ScatterND <reduction = "{reduction}"> (x, i, u) }}"""
    )
    random = np.random.default_rng(depth)
    rows = [[0, 1, 1], [-1, -2, 0], [2, 0, -1]] + [[0, 1, 1]] * (reduction != "none")
    inputs = {
        "x": random.normal(size=(4, 3, 2)).astype("f"),
        "i": np.array(rows)[:, None, :depth],
        "u": random.normal(size=(len(rows), 1, *(4, 3, 2)[depth:])).astype("f"),
    }
    clean, _ = sanitize(reference, model, *TENSORRT, "-i", reference.save_inputs(inputs))
    assert ("ScatterND" in types_in(clean)) == (reduction == "none")
    assert_same_outputs(clean, model, inputs)


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence <axis = 1> (x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence <axis = 1> (x, two) y = SequenceAt(s, at)",
        "s = SplitToSequence <axis = 1> (x, parts) y = SequenceAt(s, last)",
        """s = SplitToSequence <axis = 1, keepdims = 0> (x)
           y = ConcatFromSequence <axis = 0, new_axis = 1> (s)""",
        "s = SplitToSequence (x, two) n = SequenceLength(s) f = Cast <to = 1> (n) y = Mul(x, f)",
        """e = SequenceConstruct(x, x) n = Neg(x) i = SequenceInsert(e, n, last)
           j = SequenceInsert(i, n) k = SequenceErase(j, two)
           y = ConcatFromSequence <axis = 0> (k)""",
        """o = Optional(x) g = OptionalGetElement(o) h = OptionalHasElement(o)
           n = Neg(x) y = Where(h, g, n)""",
    ],
)
def test_sequences_of_known_structure(reference, body):
    model = as_model(
        f"""g (float[N, 5] x, int64 at) => (float[?, ?] y)
        <int64 two = {{2}}, int64 last = {{-1}}, int64[2] parts = {{1, 4}}> {{ {body} }}"""
    )
    clean, _ = sanitize(reference, model, *TENSORRT)
    assert not set(types_in(clean)) & SEQUENCES
    x = np.arange(15, dtype="f").reshape(3, 5)
    for at in 1, -1:
        assert_same_outputs(clean, model, {"x": x, "at": np.array(at)})


@pytest.mark.parametrize(
    "name, left",
    [
        ("cumsum_runtime_axis", "node forward (CumSum): its axes are not constants"),
        ("grid_sample_5d", "(GridSample): its input has more than 4 dimensions"),
        ("if_branches_differ_in_rank", "node /If (If): its branches differ in rank"),
        ("uint8_intermediates", "node /Transpose (Transpose): uint8 is only for inputs"),
    ],
)
def test_what_is_left_is_listed(reference, name, left):
    case = CASES / "field" / name
    flags = [*TENSORRT, "-i", case / "test_data_set_0"]
    assert left in sanitize(reference, case / "model.onnx", *flags)[1]


def test_a_model_that_tenon_cannot_run_is_written_with_a_warning(reference):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "mine": 1]>
        g (float[2] x) => (float[2] y) { dead = Neg(x) y = mine.Odd(x) }""")
    path = reference.new_path("clean.onnx")
    result = reference.tenon("sanitize", reference.save(model), "-o", path, *TENSORRT)
    assert "was not checked" in result.stderr
    assert "needs a plugin" in result.stdout
    assert types_in(onnx.load(path)) == ["Odd"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--for", "coreml"], "--for takes tensorrt"),
        (["--to", "nothing"], "no tensor 'nothing'"),
        (["--shape", "x:2x4"], "input 'x'"),
        (["--shape", "w:2x3"], "'w'"),
    ],
)
def test_refusals(reference, flags, message):
    path = reference.new_path("clean.onnx")
    assert message in tenon("sanitize", reference.save(PARTS), "-o", path, *flags, status=2).stderr
    assert not path.exists()
