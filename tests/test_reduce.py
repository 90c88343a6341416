"""`tenon reduce`."""

import re

import numpy as np
import onnx
import pytest

from support import BUILD, CASES, as_model, tenon
from support.graphs import all_nodes, case_inputs, onnxruntime_tensors
from support.planted import with_wrong_tanh


def holds(operator):
    """A check that fails while the file has a node of that type: field 4, its length, its name."""
    return f"! LC_ALL=C grep -qazP '\\x22\\x{len(operator):02x}{operator}' {{}}"


def reduce(device, model, *flags, status=0, env=None):
    """The small model, the folder of its case, and the number of checks."""
    path = device.new_path("small.onnx")
    result = device.tenon("reduce", device.save(model), "-o", path, *flags, env=env)
    onnx.checker.check_model(path, full_check=True)
    case = path.with_suffix(".case")
    assert (case / "model.onnx").read_bytes() == path.read_bytes()
    device.tenon("check", case, status=status, env=env)
    return onnx.load(path), case, int(re.search(r"in (\d+) checks", result.stdout)[1])


def types_in(model):
    return [node.op_type for node in all_nodes(model)]


def test_deberta_comes_down_to_its_sign_with_the_real_tensor(reference):
    whole = CASES / "core" / "deberta_v3_sign"
    flags = ["--check", holds("Sign"), "-i", whole / "test_data_set_1"]
    model, case, checks = reduce(reference, whole / "model.onnx", *flags)
    assert types_in(model) == ["Sign"]
    assert checks < 60
    [(name, found)] = case_inputs(case).items()
    real = onnxruntime_tensors(onnx.load(whole / "model.onnx"), case_inputs(whole, 1))
    np.testing.assert_array_equal(found, real[name], strict=True)
    assert not model.graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_value")


@pytest.mark.parametrize(
    "name, operator",
    [
        ("embedding_bag_dynamo", "Not"),  # in the inner loop
        ("embedding_bag_dynamo", "Identity"),  # in a branch there that is seldom taken
        ("embedding_bag_dynamo", "SequenceInsert"),
        ("embedding_bag_ts_max", "ReduceMax"),
        ("fp8_planner", "SequenceAt"),  # in a function
    ],
)
def test_regions_are_entered(reference, name, operator):
    case = CASES / "core" / name
    flags = ["--check", holds(operator), "-i", case / "test_data_set_0"]
    assert types_in(reduce(reference, case / "model.onnx", *flags)[0]) == [operator]


SCAN = """g (float[2] start, float[N, 2] xs) => (float[2] end, float[N, 2] ys) {
    end, ys = Scan <num_scan_inputs = 1, body = b (float[2] s, float[2] x)
                                                => (float[2] t, float[2] y) {
        t = Add(s, x)
        size = Abs(s)
        root = Sqrt(t)
        y = Mul(root, size)
    }> (start, xs)
}"""
STEPS = {"start": np.ones(2, "f"), "xs": np.array([[1, 1], [1, 1], [-5, 1], [9, 1]], "f")}


def test_the_iteration_that_fails_is_found(reference):
    check = f"{BUILD / 'tenon'} compare {{}} -i {{inputs}} --finite --device reference"
    model, case, _ = reduce(reference, SCAN, "--check", check, "-i", reference.save_inputs(STEPS))
    assert types_in(model) == ["Sqrt"]
    np.testing.assert_array_equal(case_inputs(case)["t"], [-2, 4])


def test_a_body_shrinks_in_place_when_the_failure_needs_its_node(reference):
    flags = ["--check", f"{holds('Scan')} || {holds('Sqrt')}", "-i", reference.save_inputs(STEPS)]
    assert types_in(reduce(reference, SCAN, *flags)[0]) == ["Scan", "Sqrt", "Mul"]


def test_two_nodes_far_apart(reference):
    case = CASES / "core" / "bert_dynamic"
    flags = ["--check", f"{holds('Tanh')} || {holds('Erf')}"]
    assert types_in(reduce(reference, case / "model.onnx", *flags)[0]) == ["Erf", "Tanh"]


def test_by_default_it_shrinks_while_tenon_is_wrong(cpu):
    model = """g (float[N, 4] x) => (float[N, 4] y) <int64 trips = {3}, bool yes = {1}> {
        a = Exp(x)
        b = Loop(trips, yes, a) <body = b (int64 i, bool go, float[N, 4] h) => (on, next) {
            on = Identity(go)
            twice = Add(h, h)
            bent = Tanh(twice)
            next = Sub(bent, x)
        }>
        y = Neg(b)
    }"""
    small, _, _ = reduce(cpu, model, status=1, env=with_wrong_tanh(cpu))
    assert types_in(small) == ["Tanh"]


def test_awkward_names_and_folders_stay_out_of_the_shell(reference, tmp_path):
    model = as_model("g (float[2] x) => (float[2] y) { a = Neg(x) b = Exp(a) y = Abs(b) }")
    name = "../'; touch made; '$(touch made)"
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    scratch = tmp_path / "it's $(touch made)"
    scratch.mkdir()
    path, env = tmp_path / "case" / "model.onnx", {"TMPDIR": str(scratch)}
    path.parent.mkdir()
    check = f"test -f {{inputs}}/input_0.pb -a -d {{case}} || exit 0; {holds('Exp')}"
    tenon("reduce", reference.save(model), "-o", path, "--check", check, env=env, cwd=tmp_path)
    assert list(case_inputs(path.parent)) == [name]
    assert not list(tmp_path.rglob("made"))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "agrees with the reference"),
        (["--check", "true {}"], "passes on the whole model"),
        (["--check", "no-such-program {}"], "cannot run the check"),
        (["--check", "false"], "needs {}"),
    ],
)
def test_refusals(reference, flags, message):
    model = reference.save("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    path = reference.new_path("small.onnx")
    assert message in reference.tenon("reduce", model, "-o", path, *flags, status=2).stderr
    assert not path.exists() and not path.with_suffix(".case").exists()
