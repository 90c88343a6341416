"""Models and arrays as people have them, through the command and through Python."""

import io
import json
import os
import pickle
import re
import warnings
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tenon
from support import as_model
from support import tenon as run_tenon

LOOKUP = """g (int64[N] ids, float[N, 3] x) => (float[N, 3] y) {
    rows = Gather(table, ids)  scaled = Mul(rows, x)  y = Neg(scaled) }"""
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
INPUTS = {"ids": np.int64([3, 1]), "x": np.float32([[1, 2, 3], [4, 5, 6]])}
EXPECTED = -TABLE[INPUTS["ids"]] * INPUTS["x"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 4096\n" % 0


class Refused(Exception):
    pass


class Command:
    def __init__(self, device):
        self.device = device

    def call(self, *arguments):
        result = self.device.tenon(*arguments, status=None)
        if result.returncode == 2:
            raise Refused(result.stderr)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def build(self, model, engine):
        self.call("build", model, "-o", engine)

    def run(self, model, archive):
        """The output, and the notes."""
        outputs = archive.with_suffix(".outputs.npz")
        notes = self.call("run", model, "-i", archive, "-o", outputs)
        return np.load(outputs)["y"], notes


class Python:
    def build(self, model, engine):
        tenon.compile(model, device="reference").save(engine)

    def run(self, model, archive):
        opener = tenon.load if model.suffix == ".tenon" else tenon.compile
        try:
            with warnings.catch_warnings(record=True) as notes, np.load(archive) as arrays:
                warnings.simplefilter("always")
                y = opener(model, device="reference").run(arrays)["y"]
        except tenon.Error as error:
            raise Refused(str(error)) from None
        return y, "\n".join(str(note.message) for note in notes)


@pytest.fixture(params=["command", "python"])
def user(request, reference):
    return Command(reference) if request.param == "command" else Python()


@pytest.fixture
def model():
    return as_model(LOOKUP, constants={"table": TABLE})


@pytest.fixture
def run(user, tmp_path):
    """Asserts the right output of a model or a path, given other arrays. Returns the notes."""

    def run(model, **arrays):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, tmp_path / "model.onnx")
            model = tmp_path / "model.onnx"
        archive = model.with_name(model.stem + ".npz")
        np.savez_compressed(archive, **INPUTS | arrays)
        y, notes = user.run(model, archive)
        np.testing.assert_array_equal(y, EXPECTED, strict=True)
        return notes

    return run


def save_apart(model, path):
    """Returns the path of the weights."""
    data = path.with_name(path.name + ".data")
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    return data


def test_compressed_big_endian_arrays_in_fortran_order(run, model):
    ids, x = INPUTS["ids"].astype(">i8"), np.asfortranarray(INPUTS["x"].astype(">f4"))
    assert "converted" not in run(model, ids=ids, x=x)


@pytest.mark.parametrize("order", "<>")
def test_other_widths_are_converted_with_a_note(run, model, order):
    x = np.asfortranarray(INPUTS["x"].astype(order + "f8"))
    notes = run(model, ids=INPUTS["ids"].astype(order + "i4"), x=x)
    assert "input 'ids' was converted from int32 to int64" in notes
    assert "input 'x' was converted from float64 to float32" in notes


def test_values_that_would_not_fit_are_refused_by_name(run, model):
    with pytest.raises(Refused, match=r"(?s)'x' must be float32.*element 1 is 1.*e\+300"):
        run(model, x=np.float64([[1, 1e300, 3], [4, 5, 6]]))
    with pytest.raises(Refused, match=f"(?s)'ids' must be int64.*element 0 is {2**63}"):
        run(model, ids=np.uint64([2**63, 1]))


@pytest.mark.parametrize("name", ["my model (1)", "модель 模型 🙂", "$x;'a=b' %s", "caf\udce9"])
def test_paths_in_any_script(user, run, model, tmp_path, name):
    folder = tmp_path / name
    plain = tmp_path / "plain"
    plain.mkdir()
    save_apart(model, plain / ((name if name.isprintable() else "model") + ".onnx"))
    os.rename(plain, folder)
    (path,) = folder.glob("*.onnx")
    run(path)
    user.build(path, folder / f"{name}.tenon")
    run(folder / f"{name}.tenon")


@pytest.mark.parametrize("placeholder", ["?", "-1", "None"])
def test_unknown_sizes_need_not_be_equal(placeholder):
    model = as_model("g (float[H, W] x) => (y) { y = Neg(x) }")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        dimension.dim_param = placeholder
    context = tenon.compile(model, device="reference").context()
    assert context.run([np.ones((2, 3), "f")])["y"].shape == (2, 3)
    assert context.statistics["variants"] == 1


def test_unsorted_nodes(run, model):
    model.graph.node.reverse()
    run(model)


def test_wrong_value_info(run, model):
    model.graph.value_info.extend(
        [
            helper.make_tensor_value_info("rows", TensorProto.INT8, [7]),
            helper.make_tensor_value_info("scaled", TensorProto.FLOAT, [1, 3]),
            helper.make_tensor_value_info("table", TensorProto.FLOAT16, [2, 2]),
            helper.make_tensor_value_info("gone", TensorProto.FLOAT, []),
        ]
    )
    run(model)


@pytest.mark.parametrize(
    ("code", "shape"),
    [(TensorProto.FLOAT, [1, 3]), (TensorProto.FLOAT, [6]), (TensorProto.FLOAT16, ["N", 3])],
)
def test_a_wrongly_declared_output(run, model, code, shape):
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", code, shape))
    run(model)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_initializers_listed_as_inputs(run, model, ir_version):
    model.ir_version = ir_version
    model.graph.input.insert(0, helper.make_tensor_value_info("table", TensorProto.FLOAT, [4, 3]))
    run(model)


def zipped(*names):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in names:
            archive.writestr(name, pickle.dumps({}, 2))
    return stream.getvalue()


def with_metadata(engine):
    text = json.dumps({"description": "Ultralytics YOLO model"}).encode()
    return len(text).to_bytes(4, "little") + text + engine


NOT_MODELS = {
    "lfs": (LFS_POINTER, "is a Git LFS pointer.*git lfs pull"),
    "torch": (zipped("model/data.pkl", "model/data/0"), "is a PyTorch checkpoint.*onnx.export"),
    "old_torch": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "is a PyTorch checkpoint.*onnx.export"),
    "tensorrt_8": (b"ptrt" + bytes(60), "is a TensorRT engine.*ONNX model"),
    "tensorrt_10": (b"ftrt" + bytes(60), "is a TensorRT engine.*ONNX model"),
    "wrapped_tensorrt": (with_metadata(b"ftrt" + bytes(60)), "is a TensorRT engine"),
    "array": (b"\x93NUMPY\1\0", "is a NumPy array"),
}


@pytest.mark.parametrize("suffix", [".onnx", ".tenon"])
@pytest.mark.parametrize("kind", NOT_MODELS)
def test_what_is_not_a_model_is_named(run, tmp_path, kind, suffix):
    path = tmp_path / f"model{suffix}"
    contents, message = NOT_MODELS[kind]
    path.write_bytes(contents)
    with pytest.raises(Refused, match=f"(?s)model{suffix} {message}"):
        run(path)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
def test_a_model_written_as_text(run, model, tmp_path, suffix):
    onnx.save(model, tmp_path / f"model{suffix}")
    with pytest.raises(Refused, match="(?s)is a model written as text.*onnx.load"):
        run(tmp_path / f"model{suffix}")


def test_weights_that_were_left_behind(run, model, tmp_path):
    path = tmp_path / "model.onnx"
    data = save_apart(model, path)
    data.write_bytes(LFS_POINTER)
    with pytest.raises(Refused, match="model.onnx.data is a Git LFS pointer"):
        run(path)
    data.unlink()
    with pytest.raises(Refused, match="model.onnx.data is missing"):
        run(path)


@pytest.mark.parametrize(
    "words",
    [
        "build {model} -o {data}",
        "run {model} -o {data}",
        "bench {model} --json {data}",
        "sanitize {model} -o {data}",
        "sanitize {model} -o {old_name}",
        "refit {engine} --weights {model} -o {data}",
        "exec --onnx={model} --saveEngine={data}",
        "run {model} -i ids={ids} -o {ids}",
    ],
)
def test_no_output_replaces_weights_or_inputs(model, tmp_path, words):
    old_name, path = tmp_path / "old.onnx", tmp_path / "model.onnx"
    engine, ids = tmp_path / "model.tenon", tmp_path / "ids.npy"
    data = save_apart(model, old_name)
    old_name.rename(path)
    np.save(ids, INPUTS["ids"])
    Python().build(path, engine)
    before = data.read_bytes(), ids.read_bytes()
    names = {"model": path, "data": data, "old_name": old_name, "engine": engine, "ids": ids}
    error = run_tenon(*(word.format(**names) for word in words.split()), status=2)
    assert re.search("overwrite.* the (weights of .*model.onnx|inputs)", error.stderr)
    assert (data.read_bytes(), ids.read_bytes()) == before


@pytest.mark.parametrize("name", ["inputs.npz", "input_0.pb"])
def test_inputs_that_were_never_fetched(reference, model, tmp_path, name):
    (tmp_path / name).write_bytes(LFS_POINTER)
    source = tmp_path if name.endswith(".pb") else tmp_path / name
    with pytest.raises(Refused, match=f"(?s)Git LFS pointer.*{name}"):
        Command(reference).call("run", reference.save(model), "-i", source)
