"""tenon.compile, engines and NumPy."""

import gc
import logging
import pickle
import textwrap
import threading
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenon
from helpers import assert_close, dense_layer, dense_output, read_case, rows, run_python
from support import as_model

MODEL, WEIGHTS = dense_layer()
NONZERO = as_model("g (float[N, M] x) => (int64[2, K] y) { y = NonZero(x) }")


def on_reference(model, **options):
    return tenon.compile(as_model(model, options.pop("opset", 21)), device="reference", **options)


@pytest.mark.parametrize("form", [lambda p: p, str, lambda p: p.read_bytes(), onnx.load])
def test_a_model_compiles_from_each_form(form):
    path, inputs, outputs = read_case("deberta_v3_sign")
    assert_close(tenon.compile(form(path), device="reference").run(inputs), outputs)


def test_bytes_find_their_external_data():
    path, inputs, outputs = read_case("bert_dynamo")
    engine = tenon.compile(path.read_bytes(), device="reference", data_folder=path.parent)
    assert_close(engine.run(inputs), outputs)


def test_sizes_vary_and_outputs_are_the_callers_own(target):
    engine = tenon.compile(MODEL, device=target)
    assert engine.device == target
    assert engine.inputs == (tenon.Port("x", np.dtype("float32"), ("N", 8)),)
    batches = [rows(count, seed) for seed, count in enumerate((3, 3, 3, 1, 0, 17))]
    results = [engine.run({"x": x}) for x in batches]
    for x, result in zip(batches, results, strict=True):
        assert_close(result, dense_output(x, WEIGHTS))


def test_a_repeated_run_notices_what_differs(target):
    engine, x = tenon.compile(MODEL, device=target), rows(8)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for other in (rows(8, seed=2), x.T, x[:4], unaligned, x.astype(">f4"), x.tolist()):
        for _ in range(3):
            engine.run({"x": x})
        assert engine._repeat({"x": x}) is not None
        assert_close(engine.run({"x": other}), dense_output(np.float32(other), WEIGHTS))
    for wrong in ({"x": x.view(np.int32)}, {"x": x, "z": x}, {"z": x}):
        for _ in range(3):
            engine.run({"x": x})
        with pytest.raises(tenon.InvalidArgument):
            engine.run(wrong)


def test_a_repeated_run_follows_new_sizes(target):
    engine = tenon.compile(MODEL, device=target)
    for _ in range(2):
        engine.run([rows(8)])
    for count in (9, 9, 0, 3, 8):
        x, y = rows(count), np.empty_like(dense_output(rows(count), WEIGHTS)["y"], np.float32)
        assert_close(engine._repeat([x]), dense_output(x, WEIGHTS))
        assert engine._repeat([-x], {"y": y})["y"] is y
        assert_close({"y": y}, dense_output(-x, WEIGHTS))
    assert_close(engine.run([rows(5)], stream=0), dense_output(rows(5), WEIGHTS))


def test_a_repeated_run_checks_sizes_and_the_caller_s_arrays(target):
    engine, x = tenon.compile(MODEL, device=target), rows(8)
    y = engine.run([x])["y"]
    locked = y.copy()
    locked.flags.writeable = False
    wrong = [{"y": y[:4]}, {"y": y.view(np.int32)}, {"y": locked}, {"y": y, "z": y}]
    for given, out in [(x, out) for out in wrong] + [(x[:, :7].copy(), None), (x[None], None)]:
        for _ in range(2):
            assert_close(engine.run([x]), dense_output(x, WEIGHTS))
        with pytest.raises(tenon.InvalidArgument):
            engine.run([given], out=out)


def test_outputs_that_depend_on_data_have_their_true_size(target):
    engine = tenon.compile(NONZERO, device=target)
    for x in (np.eye(3, dtype=np.float32), np.zeros((3, 3), np.float32), rows(2)):
        np.testing.assert_array_equal(engine.run([x])["y"], np.array(x.nonzero()), strict=True)


def test_arrays_of_any_layout():
    engine, x = on_reference(MODEL), rows(16)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    layouts = [x[::-2], x[:8].T, np.broadcast_to(x[0], (4, 8)), x.astype(">f4"), unaligned]
    for view in layouts:
        assert_close(engine.run({"x": view}), dense_output(view.astype(np.float32), WEIGHTS))
    assert_close(engine.run({"x": x.tolist()}), dense_output(x, WEIGHTS))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("string", np.array(["añb", "", "c\0d"], object)),
        ("bool", np.array([True, False, False])),
        ("bfloat16", np.array([1.5, -2, 3], ml_dtypes.bfloat16)),
        ("float8e4m3fn", np.array([1.5, -2, 3], ml_dtypes.float8_e4m3fn)),
        ("int4", np.array([-8, 7, -1], ml_dtypes.int4)),
        ("uint4", np.array([15, 0, 9], ml_dtypes.uint4)),
        ("uint64", np.array([2**64 - 1, 0, 1], np.uint64)),
    ],
)
def test_types_come_and_go(name, values):
    engine = on_reference(f"g ({name}[1, N] x) => ({name}[N, 1] y) {{ y = Transpose(x) }}")
    for count in (3, 0):
        found = engine.run({"x": values[None, :count]})["y"]
        assert (found.dtype, found.shape) == (values.dtype, (count, 1))
        assert found[:, 0].tolist() == values[:count].tolist()


def test_sequences_and_optionals():
    engine = on_reference("""g (seq(float[N]) s, optional(float[N]) o)
        => (seq(float[N]) t, bool has) { t = Identity(s)  has = OptionalHasElement(o) }""")
    items = [np.ones(2, np.float32), np.arange(3, dtype=np.float32)]
    found = engine.run({"s": items})
    assert [item.tolist() for item in found["t"]] == [[1, 1], [0, 1, 2]]
    assert not found["has"]
    assert engine.run({"s": [], "o": items[0]}) == {"t": [], "has": True}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"x": rows(1), "z": rows(1)}, "no input named 'z'"),
        ([rows(1), rows(1)], "takes 1 inputs"),
        ({"x": np.zeros((1, 8), int)}, "input 'x' is int64, but the model takes float32"),
        ({"x": rows(1)[:, :7]}, r"has shape \[1, 7\], but the model takes \[N, 8\]"),
        ({"x": np.zeros((1,) * 17, np.float32)}, "0 to 16 dimensions"),
        ({"x": [[1], [2, 3]]}, "cannot be made an array"),
        ({"x": np.zeros((1, 8), "M8[s]")}, "no type for"),
    ],
)
def test_bad_inputs_are_refused_and_the_engine_goes_on(inputs, message):
    engine = on_reference(MODEL)
    engine.run([rows(1)])
    with pytest.raises(tenon.InvalidArgument, match=message):
        engine.run(inputs)
    assert_close(engine.run([rows(1)]), dense_output(rows(1), WEIGHTS))


def test_a_fault_on_the_device_is_raised_by_its_own_run(target):
    text = "g (float[4] x, int64[N] i) => (float[N] y) { y = Gather(x, i) }"
    engine, x = tenon.compile(as_model(text), device=target), np.arange(4, dtype=np.float32)
    for _ in range(2):
        with pytest.raises(tenon.InvalidArgument, match="index 9 is out of range"):
            engine.run([x, np.int64([1, 9])])
        for _ in range(3):
            assert engine.run([x, np.int64([1, 3])])["y"].tolist() == [1, 3]


def test_failures_are_exceptions_of_their_kind(tmp_path):
    with pytest.raises(OSError, match="nowhere.onnx"):
        tenon.compile(tmp_path / "nowhere.onnx")
    with pytest.raises(tenon.InvalidModel):
        tenon.compile(b"not a model")
    with pytest.raises(tenon.Unsupported, match="Frobnicate"):
        on_reference("g (float[2] x) => (float[2] y) { y = Frobnicate(x) }")
    with pytest.raises(ValueError, match="'tf32', 'fp16', 'bf16'"):
        tenon.compile(MODEL, precision="half")
    with pytest.raises(TypeError, match="ModelProto"):
        tenon.compile(3)
    with pytest.raises(tenon.InvalidModel, match="truncated"):
        tenon.load(on_reference(MODEL).serialize()[:-1])


def test_outputs_go_to_the_callers_arrays(target):
    engine, y = tenon.compile(MODEL, device=target), np.zeros((2, 96), np.float32)
    assert engine.run([rows(2)], out={"y": y})["y"] is y
    assert_close({"y": y}, dense_output(rows(2), WEIGHTS))
    with pytest.raises(tenon.InvalidArgument, match=r"is float32\[3, 96\], and its array"):
        engine.run([rows(3)], out={"y": y})
    with pytest.raises(tenon.InvalidArgument, match="dense"):
        engine.run([rows(2)], out={"y": y[::-1]})


def test_engines_save_serialize_and_pickle(target, tmp_path):
    engine = tenon.compile(MODEL, device=target, cache="")
    engine.save(tmp_path / "a.tenon")
    assert engine.serialize() == (tmp_path / "a.tenon").read_bytes()
    copies = [tenon.load(source) for source in (tmp_path / "a.tenon", engine.serialize())]
    for copy in (*copies, pickle.loads(pickle.dumps(engine))):
        assert copy.device == target
        assert_close(copy.run([rows(2)]), dense_output(rows(2), WEIGHTS))


def test_taps_join_the_outputs(target):
    engine, x = tenon.compile(MODEL, device=target), rows(2)
    expected = dense_output(x, WEIGHTS) | {"product": x @ WEIGHTS["w"]}
    assert_close(engine.run([x], taps=["product"]), expected)
    taps = engine.tap([x])
    assert taps["total"].operation == "Add"
    assert {"x", "product", "y"} <= taps.keys()


def test_compare_names_the_first_wrong_node(target):
    engine, x = tenon.compile(MODEL, device=target), rows(2)
    assert engine.compare([x])
    wrong = engine.run([x], taps="all")
    wrong["total"][0, 0] += 1
    wrong["y"] += 1
    comparison = engine.compare([x], wrong)
    assert not comparison
    assert comparison.node == comparison.details["node"] == "total"


def test_a_context_times_each_run_and_still_runs(target):
    context, x = tenon.compile(MODEL, device=target).context(), rows(2)
    times = context.time([x], 3)
    assert len(times) == 3 and min(times) > 0
    np.testing.assert_allclose(context.run([x])["y"], dense_output(x, WEIGHTS)["y"], atol=1e-4)


def test_threads_share_an_engine():
    engine, wrong = tenon.compile(MODEL, device="cpu"), []

    def work(seed):
        for count in range(1, 40):
            x = rows(count, seed)
            if not np.allclose(engine.run([x])["y"], dense_output(x, WEIGHTS)["y"], atol=1e-4):
                wrong.append((seed, count))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []


def test_dropping_an_engine_frees_it_with_no_collection():
    gc.disable()
    try:
        engine = on_reference(MODEL, progress=lambda *_: None)
        engine.run([rows(1)])
        handle = weakref.ref(engine._handle)
        del engine
        assert handle() is None
    finally:
        gc.enable()


def test_the_log_and_the_progress_reach_python(caplog):
    phases = []
    with caplog.at_level(logging.INFO, "tenon"):
        on_reference(MODEL, progress=lambda phase, *_: phases.append(phase))
    assert "optimising" in phases and "a variant of" in caplog.text
    with pytest.raises(tenon.Cancelled):
        on_reference(MODEL, progress=lambda *_: False)
    with pytest.raises(ZeroDivisionError):
        on_reference(MODEL, progress=lambda *_: 1 / 0)


# The run would take many minutes. That a thread gets to stop it shows that the GIL was released.
ENDLESS = """
import os, signal, threading, numpy as np, onnx.parser, tenon
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
steps = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(4000))
model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>'
    f"g (float[N, N] x0) => (float[N, N] x4000) {{ {steps} }}")
context = tenon.compile(model, device="reference").context()
for stop, error in ((lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
                    (context.cancel, tenon.Cancelled)):
    assert context.run([np.ones((1, 1), np.float32)])["x4000"] == 1
    threading.Timer(0.5, stop).start()
    try:
        context.run([np.eye(128, dtype=np.float32)])
    except error:
        print("stopped by", error.__name__)
"""


def test_ctrl_c_and_another_thread_stop_a_run():
    output = run_python("-c", textwrap.dedent(ENDLESS), timeout=120)
    assert output.split("\n")[:2] == ["stopped by KeyboardInterrupt", "stopped by Cancelled"]


def test_a_dict_stands_for_a_map():
    engine = on_reference("""<ir_version: 10, opset_import: ["ai.onnx.ml" : 3]>
    g (map(string, double) x) => (y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
    }""")
    assert [port.name for port in engine.inputs] == ["x.keys", "x.values"]
    assert engine.run({"x": {"b": 0.1, "c": 2}})["y"].tolist() == [[0, 0.1]]
    assert engine.run({"x": {}})["y"].tolist() == [[0, 0]]
    assert engine.run({"x.keys": ["a"], "x.values": [3]})["y"].tolist() == [[3, 0]]
    for inputs in {"x": [1.0]}, {"x": {}, "x.keys": ["a"]}:
        with pytest.raises(tenon.InvalidArgument, match="takes either a dict"):
            engine.run(inputs)
