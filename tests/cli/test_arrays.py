"""The files that `tenon run` reads and writes."""

import io
import os
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

SUBTRACT = "g (float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }"
A, B = np.float32([5, 7]), np.float32([1, 2])


def identity(dtype, rank, source="x", target="y"):
    dtype = np.dtype(dtype)
    code = TensorProto.STRING if dtype.kind in "US" else helper.np_dtype_to_tensor_dtype(dtype)
    ports = [
        [helper.make_tensor_value_info(name, code, [None] * rank)] for name in (source, target)
    ]
    graph = helper.make_graph([helper.make_node("Identity", [source], [target])], "g", *ports)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


def run(device, model, *sources):
    return device.run(model, flags=[f"--inputs={source}" for source in sources])


def refusal(device, model, *sources):
    flags = [f"--inputs={source}" for source in sources]
    return device.tenon("run", device.save(model), *flags, status=2).stderr


def npy(device, array, name="x.npy"):
    np.save(device.folder / name, array)
    return device.folder / name


@pytest.mark.parametrize(
    "code",
    ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "U3"],
)
def test_every_numpy_type_in_any_layout(reference, code):
    array = np.arange(24).reshape(2, 3, 4).astype(code)
    if array.dtype.kind == "c":
        array *= 1 - 2j
    awkward = np.asfortranarray(array.astype(array.dtype.newbyteorder(">")))
    for saved in (array, awkward):
        found = run(reference, identity(code, 3), npy(reference, saved))["y"]
        np.testing.assert_array_equal(found, array)
        assert found.dtype == array.dtype or code == "U3"


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays(reference, shape):
    array = np.full(shape, 3, np.float32)
    found = reference.run(identity("f4", len(shape)), {"x": array})["y"]
    np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(
    "strings",
    [["", "naïve", "日本語", "🙂 a\0b"], [b"\xff\xfe", b"", b"plain"]],
    ids=["text", "bytes"],
)
def test_strings(reference, strings):
    assert run(reference, identity("U", 1), npy(reference, strings))["y"].tolist() == strings


@pytest.mark.parametrize(
    "name, values, saved_as",
    [
        ("bfloat16", [1.5, -2, 256], np.float32),
        ("float8_e4m3fn", [1.5, -2, 448], np.float32),
        ("float8_e5m2", [1.5, -2, 256], np.float32),
        ("float4_e2m1fn", [1.5, -2, 6], np.float32),
        ("int4", [-8, 7, -1], np.int8),
        ("uint4", [15, 0, 9], np.uint8),
    ],
)
def test_types_that_numpy_lacks(reference, tmp_path, name, values, saved_as):
    dtype = getattr(ml_dtypes, name)
    model, saved = reference.save(identity(dtype, 1)), tmp_path / "out.npz"
    for array in (np.array(values, dtype), np.array(values, saved_as)):
        result = reference.tenon("run", model, "-i", npy(reference, array), "-o", saved)
        assert f"'y' is saved as {np.dtype(saved_as)}" in result.stderr
        np.testing.assert_array_equal(np.load(saved)["y"], saved_as(values), strict=True)


def test_kinds_of_archive(reference, tmp_path, monkeypatch):
    np.savez(tmp_path / "stored.npz", b=B, a=A)
    np.savez(tmp_path / "positional.npz", A, B)
    np.savez_compressed(tmp_path / "deflated.npz", a=A, b=B)
    with zipfile.ZipFile(tmp_path / "deflated.npz", "a") as archive:
        archive.comment = b"a comment"
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # as if every size and offset were past 4 GB
    np.savez_compressed(tmp_path / "zip64.npz", a=A, b=B)
    monkeypatch.undo()
    for name in ("stored", "positional", "deflated", "zip64"):
        assert run(reference, SUBTRACT, tmp_path / f"{name}.npz")["y"].tolist() == [4, 5]


def test_ways_to_name_an_input(reference, tmp_path):
    def pb(array, tensor_name, file_name):
        (tmp_path / file_name).write_bytes(
            numpy_helper.from_array(array, tensor_name).SerializeToString()
        )
        return tmp_path / file_name

    for sources in (
        [npy(reference, B, "b.npy"), npy(reference, A, "a.npy")],
        [f"a={npy(reference, A, 'é =.npy')}", f"b={pb(B, 'a', 'other.pb')}"],
        [pb(B, "b", "one.pb"), pb(A, "a", "two.pb")],
        [pb(B, "", "input_1.pb"), pb(A, "", "input_0.pb")],
        [tmp_path],
    ):
        assert run(reference, SUBTRACT, *sources)["y"].tolist() == [4, 5]

    nameless = npy(reference, A, "data.npy")
    assert "give it as NAME=FILE" in refusal(reference, SUBTRACT, nameless)
    assert "inputs are 'a', 'b'" in refusal(reference, SUBTRACT, f"c={nameless}")
    assert "'a' is given twice" in refusal(reference, SUBTRACT, *[f"a={nameless}"] * 2)


def test_an_array_for_no_input_is_pointed_out(reference):
    inputs = reference.save_inputs({"a": A, "b": B, "labels": A})
    assert "labels" in reference.tenon("run", reference.save(SUBTRACT), "-i", inputs).stderr


@pytest.mark.parametrize(
    "given, wanted",
    [("int32", "int64"), ("float64", "float32"), ("int64", "bool"), ("float32", "int32")],
)
def test_conversion_comes_with_a_note(reference, tmp_path, given, wanted):
    model, saved = reference.save(identity(wanted, 1)), tmp_path / "out.npz"
    result = reference.tenon(
        "run", model, "-i", npy(reference, np.array([1, 0], given)), "-o", saved
    )
    assert f"note: input 'x' was converted from {given} to {wanted}" in result.stderr
    np.testing.assert_array_equal(np.load(saved)["y"], np.array([1, 0], wanted), strict=True)


@pytest.mark.parametrize(
    "values, wanted",
    [
        ([0, 2**40], "int32"),
        ([0, -1], "uint8"),
        ([0, 1e300], "float32"),
        ([0, 0.5], "int64"),
        ([0, np.nan], "int64"),
        ([0, 2], "bool"),
        ([1j], "float32"),
        (["1"], "float32"),
    ],
)
def test_lossy_conversion_is_refused(reference, values, wanted):
    message = refusal(reference, identity(wanted, 1), npy(reference, values))
    assert f"input 'x' must be {wanted}" in message


def test_sequences_and_optionals(reference):
    model = """g (seq(float[N]) s, optional(float[N]) o) => (seq(float[N]) t, bool present) {
        t = Identity(s)
        present = OptionalHasElement(o)
    }"""
    found = reference.run(model, {"s": [A, B[:1]]})
    assert {name: array.tolist() for name, array in found.items()} == {
        "t/0": [5, 7],
        "t/1": [1],
        "present": False,
    }
    found = reference.run(model, {"s": np.stack([A, B]), "o": A})
    assert found["t/1"].tolist() == [1, 2] and found["present"]
    assert reference.run(model, {"s": np.zeros(0)})["t"].shape == (0,)


@pytest.mark.parametrize("name", ["/encoder/out:0", "../../up", "a.npy", "输出 %s%n", "file"])
def test_any_name_is_a_key_and_never_a_path(reference, name):
    found = reference.run(identity("f4", 1, name + " in", name), {name + " in": A})
    assert list(found) == [name] and found[name].tolist() == [5, 7]


def test_an_element_never_replaces_another_output(reference):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] a) => (seq(float[N]) y, float[N] z) { y = SequenceConstruct(a) z = Neg(a) }""")
    model.graph.node[1].output[0] = model.graph.output[1].name = "y/0"
    found = reference.run(model, {"a": A})
    assert found["y/0"].tolist() == [-5, -7] and found["y/0_"].tolist() == [5, 7]


def npy_with_header(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + bytes(8)


def saved_bytes(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


BAD_FILES = {
    "is not NumPy's": b"1.0, 2.0\n",
    "cut short in its header": saved_bytes(np.save, A)[:40],
    "its shape needs 8": saved_bytes(np.save, A)[:-1],
    "pickled": saved_bytes(np.save, np.array([{}, 1])),
    "structured": saved_bytes(np.save, np.zeros(2, "f4,i4")),
    "type 'M8[s]'": saved_bytes(np.save, np.zeros(2, "M8[s]")),
    "does not name": saved_bytes(np.save, A.astype(ml_dtypes.bfloat16)),
    "header is damaged": npy_with_header("{'descr': '<f4', 'shape': (-1,)}"),
    "impossibly large": npy_with_header(f"{{'descr': '<f4', 'shape': ({2**62}, {2**62})}}"),
    "probably cut short": saved_bytes(np.savez, x=A)[:-30],
    "checksum": saved_bytes(np.savez, x=A).replace(A.tobytes(), B.tobytes()),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_explained(reference, tmp_path, message):
    path = tmp_path / "input.npz"
    path.write_bytes(BAD_FILES[message])
    error = refusal(reference, identity("f4", 1), path)
    assert message in error and str(path) in error


def test_a_damaged_archive_gives_an_error_or_the_right_values(reference, tmp_path):
    whole = saved_bytes(np.savez_compressed, x=A)
    model, path = reference.save(identity("f4", 1)), tmp_path / "input.npz"
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        result = reference.tenon("run", model, "-i", path, status=None)
        assert (result.returncode, "5, 7" in result.stdout) in [(0, True), (2, False)]


def test_a_failure_leaves_old_files_whole(reference, tmp_path):
    model, inputs = reference.save(SUBTRACT), reference.save_inputs({"a": A})
    saved = tmp_path / "out.npz"
    saved.write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    reference.tenon("run", model, "-i", inputs, "-o", saved, status=2)
    assert "overwrite" in reference.tenon("run", model, "-i", inputs, "-o", inputs, status=2).stderr
    assert "overwrite" in reference.tenon("build", model, "-o", model, status=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_outputs_go_through_a_link_and_keep_the_files_mode(reference, tmp_path):
    target, link = tmp_path / "target.npz", tmp_path / "link.npz"
    target.touch(0o600)
    link.symlink_to(target)
    reference.tenon("run", reference.save(SUBTRACT), "-o", link)
    assert link.is_symlink() and os.stat(target).st_mode & 0o777 == 0o600
    assert zipfile.ZipFile(target).testzip() is None and list(np.load(target)) == ["y"]


def test_summary(reference):
    x = np.float32([0, 1, 2, 3, 4, 5, 6, np.nan, -np.inf])
    result = reference.tenon("run", reference.save(identity("f4", 1)), "-i", npy(reference, x))
    assert result.stdout.splitlines() == [
        "y: float32[9]",
        "  0, 1, 2, 3, 4, 5, 6, nan, ...",
        "  min 0, max 6, mean 3; 1 NaN; 1 infinite",
    ]


@pytest.mark.parametrize("last", [np.nan, -np.inf])
def test_a_saved_output_with_a_nan_gets_a_note(reference, last):
    x = np.append(np.zeros(5000), last).astype("f2")
    arguments = ["-i", npy(reference, x), "-o", reference.new_path("y.npz")]
    notes = reference.tenon("run", reference.save(identity("f2", 1)), *arguments).stderr
    assert ("output 'y' has NaNs; `tenon compare --finite`" in notes) == np.isnan(last)
