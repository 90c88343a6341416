"""The contract with a server: sealed engines, memory under the caller's control, and refitting."""

import ctypes
import threading

import numpy as np
import pytest

import tenon
from helpers import assert_close, dense_layer, dense_output, read_case, rows
from support import as_model
from support.weights import save_weights

MODEL, WEIGHTS = dense_layer()
OTHER_MODEL, OTHER_WEIGHTS = dense_layer(seed=7)
TWO_STEPS = as_model(
    "g (float[N, 8] x) => (float[N, N] y) { t = MatMul(x, w)  y = Gemm<transB = 1>(t, t) }",
    constants={"w": WEIGHTS["w"]},
)


def two_steps(x):
    return {"y": (x @ WEIGHTS["w"]) @ (x @ WEIGHTS["w"]).T}


# ---- Sealed engines ----


def test_a_sealed_engine_neither_compiles_nor_allocates(target, monkeypatch):
    ranges = {"min_shapes": {"x": (2, 8)}, "max_shapes": {"x": (40, 8)}}
    data = tenon.compile(TWO_STEPS, device=target, seal=True, **ranges).serialize()
    monkeypatch.setenv("TENON_NVRTC", "none")
    monkeypatch.setenv("PATH", "/nonexistent")
    context = tenon.load(data, device=target, cache="", trust_host_code=True).context()
    context.run([rows(2)])
    warm = context.statistics
    for count in np.random.default_rng(0).integers(2, 41, 50):
        assert_close(context.run([rows(count)]), two_steps(rows(count)), 1e-3)
    assert context.statistics["allocations"] == warm["allocations"] > 0
    assert context.statistics["compiler_calls"] == 0
    for count in (1, 41):
        message = rf"input 'x' has shape \[{count}, 8\], and .* sealed for \[2, 8\] to \[40, 8\]"
        with pytest.raises(tenon.InvalidArgument, match=message):
            context.run([rows(count)])


def test_a_sealed_engine_serves_the_sizes_that_change_its_program():
    model = as_model("""g (float[N, 3] x, float[M, 3] z) => (y, s)
        { y = Add(x, z)  s = Squeeze(x) }""")
    most = {"x": (4, 3), "z": (4, 3)}
    engine = tenon.compile(model, device="reference", seal=True, max_shapes=most)
    for n, m in ((4, 4), (1, 4), (3, 1), (1, 1), (2, 2)):
        x, z = np.ones((n, 3), np.float32), np.ones((m, 3), np.float32)
        assert_close(engine.run([x, z]), {"y": x + z, "s": x.squeeze()})


def test_bert_is_sealed_over_its_whole_range():
    path, inputs, outputs = read_case("bert_dynamic")
    most = dict.fromkeys(inputs, (8, 40))
    engine = tenon.compile(path, device="reference", seal=True, max_shapes=most)
    assert_close(engine.run(inputs), outputs)
    context = engine.context()
    for size in ((1, 1), (1, 40), (8, 1), (5, 33), (8, 40)):
        ones = dict.fromkeys(inputs, np.ones(size, np.int64))
        assert context.scratch_size(ones) <= engine.scratch_size
    assert engine.scratch_size <= 1.5 * context.scratch_size(ones)


def test_one_file_holds_several_architectures(nvrtc, monkeypatch):
    monkeypatch.setenv("TENON_CUDA_DRIVER", "none")
    monkeypatch.setenv("TENON_NVRTC", nvrtc["TENON_NVRTC"])
    model = as_model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    data = tenon.compile(model, arch=["sm_80", "sm_90"], seal=True, cache="").serialize()
    assert data.count(b"-arch sm_80") == data.count(b"-arch sm_90") > 0
    monkeypatch.setenv("TENON_NVRTC", "none")
    assert "no GPU (sm_80)" in tenon.load(data, device="cuda", cache="").describe()


@pytest.mark.gpu
def test_an_engine_from_a_machine_with_no_gpu_needs_no_compiler(monkeypatch):
    path, inputs, outputs = read_case("bert_dynamic")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TENON_CUDA_DRIVER", "none")
        options = {"seal": True, "max_shapes": dict.fromkeys(inputs, (8, 40)), "precision": "fp16"}
        data = tenon.compile(path, arch=[80, 86, 89, 90], **options).serialize()
    monkeypatch.setenv("TENON_NVRTC", "none")
    assert_close(tenon.load(data, device="cuda", cache="").run(inputs), outputs, 3e-2)


# ---- Memory ----


def test_engines_share_the_callers_scratch(target):
    first, second = (
        tenon.compile(TWO_STEPS, device=target, seal=True, max_shapes={"x": (most, 8)})
        for most in (30, 9)
    )
    scratch = first.empty(max(first.scratch_size, second.scratch_size))
    for context, count in (
        (first.context(scratch=scratch), 30),
        (second.context(scratch=scratch), 9),
    ):
        assert_close(context.run([rows(count)]), two_steps(rows(count)), 1e-3)
    with pytest.raises(tenon.OutOfMemory, match="the limit is 256"):
        first.context(scratch=first.empty(256)).run([rows(30)])
    with pytest.raises(tenon.InvalidArgument, match="no worst case"):
        _ = tenon.compile(TWO_STEPS, device=target).scratch_size


def test_the_limit_holds_for_sizes_that_depend_on_data():
    model = as_model(
        """g (int64 n) => (float y) <float zero = {0}, float one = {1}> {
        end = Cast<to = 1>(n)  all = Range(zero, end, one)  sums = CumSum(all, axis)
        y = ReduceMax<keepdims = 0>(sums) }""",
        constants={"axis": np.int64(0)},
    )
    context = tenon.compile(model, device="reference").context(scratch_limit=1 << 16)
    with pytest.raises(tenon.OutOfMemory, match="limit"):
        context.run([1 << 20])
    assert context.run([5])["y"] == 10


def test_all_memory_comes_from_the_callers_allocator_and_goes_back():
    class Counting:
        live = {}

        def allocate(self, size):
            block = ctypes.create_string_buffer(size + 256)
            address = -(-ctypes.addressof(block) // 256) * 256
            self.live[address] = block
            return address

        def release(self, address):
            del self.live[address]

    context = tenon.compile(TWO_STEPS, device="cpu", allocator=Counting()).context()
    assert_close(context.run([rows(5)]), two_steps(rows(5)), 1e-3)
    held = context.statistics["weight_bytes"] + context.statistics["context_bytes"]
    assert sum(len(block) - 256 for block in Counting.live.values()) == held > 0
    del context
    assert Counting.live == {}


# ---- Refitting ----


def test_a_refit_compiles_nothing_and_gives_a_fresh_builds_outputs(target):
    engine, x = tenon.compile(MODEL, device=target), rows(3)
    context = engine.context()
    for _ in range(3):
        context.run([x])
    before = context.statistics
    assert [(w.name, w.shape) for w in engine.weights] == [("w", (8, 96)), ("b", (96,))]
    engine.refit({"w": OTHER_WEIGHTS["w"].astype(np.float64)})
    assert_close(context.run([x]), dense_output(x, WEIGHTS | {"w": OTHER_WEIGHTS["w"]}))
    engine.refit(OTHER_MODEL)
    expected = tenon.compile(OTHER_MODEL, device=target).run([x])
    assert_close(context.run([x]), expected, 0)
    assert_close(tenon.load(engine.serialize()).run([x]), expected, 0)
    for figure in ("compiler_calls", "weight_bytes"):
        assert context.statistics[figure] == before[figure]


def test_a_large_table_is_replaced_whole():
    table = np.arange(300_001, dtype=np.float32)
    model = as_model("g (int64[N] i) => (y) { y = Gather(t, i) }", constants={"t": table})
    engine = tenon.compile(model, device="reference")
    engine.refit({"t": -table})
    np.testing.assert_array_equal(engine.run([np.arange(table.size)])["y"], -table)


def test_weights_that_kernels_hold_are_refitted_too(target):
    text = "g (float[N] x) => (float[N] y) { t = Mul(x, gain)  y = Add(t, offset) }"
    model = as_model(text, constants={"gain": np.float32(2), "offset": np.float32(2)})
    engine = tenon.compile(model, device=target)
    engine.refit({"gain": np.float32(5)})
    assert engine.run([[1.0, 2.0]])["y"].tolist() == [7, 12]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bias": WEIGHTS["b"]}, "no weight named 'bias'"),
        ({"b": WEIGHTS["b"][1:]}, r"weight 'b' has shape \[95\], but the engine's has \[96\]"),
        ({"b": np.zeros(96, np.int32)}, "weight 'b' is int32"),
        ({"b": np.full(96, 1e300)}, "in weight 'b'"),
    ],
)
def test_a_wrong_weight_is_refused_by_name_and_changes_nothing(wrong, message):
    engine = tenon.compile(MODEL, device="reference")
    before = engine.serialize()
    with pytest.raises(tenon.InvalidArgument, match=message):
        engine.refit({"w": OTHER_WEIGHTS["w"]} | wrong)
    assert engine.serialize() == before
    assert_close(engine.run([rows(2)]), dense_output(rows(2), WEIGHTS))


def test_a_refit_that_breaks_the_model_changes_nothing():
    text = "g (float[6] x) => (y) { y = Reshape(x, shape) }"
    engine = tenon.compile(as_model(text, constants={"shape": [2, 3]}), device="reference")
    with pytest.raises(tenon.InvalidModel, match="Reshape"):
        engine.refit({"shape": np.int64([4, 4])})
    for _ in range(3):
        assert engine.run([np.zeros(6, np.float32)])["y"].shape == (2, 3)
    engine.refit({"shape": np.int64([3, 2])})
    assert engine.run([np.zeros(6, np.float32)])["y"].shape == (3, 2)


def test_runs_during_a_refit_have_the_old_weights_or_the_new(target):
    engine, x = tenon.compile(MODEL, device=target), rows(4)
    answers = [dense_output(x, weights)["y"] for weights in (WEIGHTS, OTHER_WEIGHTS)]
    seen, done = set(), threading.Event()

    def serve():
        while not done.is_set():
            y = engine.run([x])["y"]
            seen.add(sum(np.allclose(y, answer, atol=1e-4) for answer in answers))

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for weights in (OTHER_WEIGHTS, WEIGHTS) * 5:
            engine.refit(weights)
            assert_close(engine.run([x]), dense_output(x, weights))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen == {1}


@pytest.mark.parametrize("form", ["onnx", "npz", "safetensors"])
def test_weights_come_from_each_kind_of_file(form, tmp_path):
    path = save_weights(tmp_path / f"weights.{form}", OTHER_WEIGHTS)
    engine = tenon.compile(MODEL, device="reference")
    engine.refit(path)
    assert_close(engine.run([rows(2)]), dense_output(rows(2), OTHER_WEIGHTS))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(tenon.Error, match=path.name):
        engine.refit(path)
