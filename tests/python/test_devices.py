"""Tensors on a GPU: DLPack, streams and the caller's CUDA graph."""

import gc
import weakref

import numpy as np
import pytest

import tenon
from helpers import assert_close, dense_layer, dense_output, rows
from support import as_model, expected_outputs

MODEL, WEIGHTS = dense_layer()


def test_device_arrays_pass_from_run_to_run(target):
    engine = tenon.compile(MODEL, device=target)
    negate = tenon.compile(as_model("g (float[N, 8] x) => (y) { y = Neg(x) }"), device=target)
    x = negate.run([rows(3)], out={"y": engine.empty((3, 8), np.float32)})["y"]
    y = engine.run([x])["y"]
    assert isinstance(y, tenon.DeviceArray if target == "cuda" else np.ndarray)
    assert_close({"y": y.numpy() if target == "cuda" else y}, dense_output(-rows(3), WEIGHTS))


def test_a_device_array_lives_as_long_as_its_consumer():
    array = tenon.compile(MODEL, device="reference").empty((2, 3), np.int32)
    view, alive = np.from_dlpack(array), weakref.ref(array)
    assert (view.shape, view.dtype, view.ctypes.data) == ((2, 3), np.int32, array.address)
    array.__dlpack__()  # a capsule that nobody takes
    del array
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


class OnlyDLPack:
    """A tensor of some other library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def late_rows(torch, count):
    """Rows that the current stream writes only after a delay, so a run out of order misses them."""
    x, final = torch.zeros(count, 8, device="cuda"), torch.from_numpy(rows(count)).cuda()
    torch.cuda._sleep(100_000_000)
    return x.copy_(final)


@pytest.mark.gpu
def test_runs_are_ordered_on_the_callers_stream(torch):
    engine, stream = tenon.compile(MODEL, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(3):
            y = engine.run([late_rows(torch, 4)])["y"]
            was_queued = not stream.query()
            assert_close({"y": y.cpu().numpy()}, dense_output(rows(4), WEIGHTS))
        x = late_rows(torch, 4)
    y = engine.run([x], stream=stream)["y"]
    engine.wait()
    assert_close({"y": y.cpu().numpy()}, dense_output(rows(4), WEIGHTS))
    assert was_queued


@pytest.mark.gpu
def test_any_dlpack_tensor_is_ordered_and_may_be_strided(torch):
    engine = tenon.compile(MODEL, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for view in (lambda x: x, lambda x: x.T, lambda x: x[1::3]):
            y = torch.from_dlpack(engine.run([OnlyDLPack(view(late_rows(torch, 8)))])["y"])
            assert y.is_cuda
            assert_close({"y": y.cpu().numpy()}, dense_output(view(rows(8)), WEIGHTS))


@pytest.mark.gpu
def test_a_late_error_reaches_the_caller(torch):
    text = "g (float[4] x, int64[N] i) => (float[N] y) { y = Gather(x, i) }"
    engine = tenon.compile(as_model(text), device="cuda")
    engine.run([torch.ones(4, device="cuda"), torch.tensor([9], device="cuda")])
    with pytest.raises(tenon.InvalidArgument, match="index 9"):
        engine.wait()


@pytest.mark.gpu
def test_a_run_is_captured_in_the_callers_graph(torch):
    class Caching:
        allocate = staticmethod(torch.cuda.caching_allocator_alloc)
        release = staticmethod(torch.cuda.caching_allocator_delete)

    engine = tenon.compile(MODEL, device="cuda", precision="fp16", allocator=Caching())
    context, x, graph = engine.context(), torch.zeros(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        context.run([x])
    with torch.cuda.graph(graph):
        y = context.run([x + 1])["y"] * 2
    for seed in (1, 2):
        x.copy_(torch.from_numpy(rows(4, seed)))
        graph.replay()
        assert_close({"y": y.cpu().numpy() / 2}, dense_output(rows(4, seed) + 1, WEIGHTS), 2e-2)


SPREAD = "size = Reshape(count, last)  zeros = ConstantOfShape(size)  square = Add(column, zeros)"
SUMMED = "sums = CumSum(square, one)  y = ReduceMax(sums, last)"
# Each holds a square of the input's length.
SQUARES = {
    "scratch": f"row = Transpose(column)  square = Add(column, row)  {SUMMED}",
    "sized_by_data": f"{SPREAD}  {SUMMED}",
    "output": f"{SPREAD}  y = Neg(square)",
}


@pytest.mark.parametrize("body", SQUARES.values(), ids=SQUARES)
def test_running_out_of_device_memory_leaves_the_engine_usable(target, body):
    if target != "cuda":
        pytest.skip("the host may promise memory that it does not have")
    model = as_model(f"""g (float[N, 1] column, int64 count) => (float[N, ?] y)
        <int64 one = {{1}}, int64[1] last = {{-1}}> {{ {body} }}""")
    engine = tenon.compile(model, device=target)
    context = engine.context()

    def inputs(length):
        return {"column": np.arange(length, dtype=np.float32)[:, None], "count": np.array(length)}

    [expected] = expected_outputs(model, inputs(5))
    held = set()
    for _ in range(3):
        with pytest.raises(tenon.OutOfMemory, match="out of device memory"):
            context.run(inputs(1 << 20))
        with pytest.raises(tenon.OutOfMemory, match="out of device memory"):
            engine.empty(1 << 42)
        # Launched, recorded and replayed.
        for _ in range(3):
            assert_close(context.run(inputs(5)), {"y": expected})
        held.add(context.statistics["context_bytes"])
    assert len(held) == 1
