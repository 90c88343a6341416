"""A model that is nearly all one If on an input, as a merged decoder is."""

from itertools import pairwise

import numpy as np
import pytest

import tenon
import tenon.trt as trt
from support import as_model, expected_outputs

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def normal(*shape):
    return rng.normal(0, 0.25, shape).astype(np.float32)


def layers(x, y):
    names = [x, *(f"{y}{i}" for i in range(17)), y]
    return " ".join(f"{b}_p = MatMul({a}, w) {b} = Tanh({b}_p)" for a, b in pairwise(names))


def merged(first="late = Identity(x)"):
    return as_model(
        f"""g (float[S, 16] x, float[P, 16] past, bool[1] cached) => (y, present) {{
        flag = Identity(cached)
        y, present = If(flag) <then_branch = t () => (a, grown) {{
            {layers("x", "a")}  grown = Concat<axis = 0>(past, a)
        }}, else_branch = e () => (b, fresh) {{
            {first} {layers("late", "c")}  b = Neg(c)  fresh = Identity(c) }}> }}""",
        constants={"w": normal(16, 16) * 2, "pairs": np.array([2, 16])},
    )


def step(count, past, cached):
    return {"x": normal(count, 16), "past": normal(past, 16), "cached": np.array([cached])}


def check(runner, model, inputs):
    for found, due in zip(
        runner.run(inputs).values(), expected_outputs(model, inputs), strict=True
    ):
        assert found.shape == due.shape
        np.testing.assert_allclose(found, due, atol=1e-4)


def test_each_branch_is_a_plan_of_its_own(target):
    model = merged()
    engine = tenon.compile(model, device=target)
    plan, context = engine.describe(), engine.context()
    assert "while cached is true" in plan and "while cached is false" in plan
    assert "waits for the device" not in plan
    for sizes in [(3, 0, False), (3, 0, True), *[(1, 4, n % 3 > 0) for n in range(7)]]:
        check(context, model, step(*sizes))
    assert context.statistics["variants"] == 2


def test_a_switch_in_the_device_s_memory_is_read_in_each_run(target):
    model = merged()
    engine = tenon.compile(model, device=target)
    negate = tenon.compile(as_model("g (bool[1] x) => (y) { y = Not(x) }"), device=target)
    flag, inputs = engine.empty(1, bool), step(1, 4, True)
    for cached in (True, False, False, True):
        negate.run([np.array([not cached])], out={"y": flag})
        assert engine.run(inputs | {"cached": flag})["present"].shape == (5 if cached else 1, 16)


def test_tensorrt_s_shapes_hold_for_either_setting(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_DRIVER", "none")
    plan = tenon.compile(merged(), device="cpu").serialize()
    context = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan).create_execution_context()
    arrays = step(1, 4, False) | {"y": normal(1, 16), "present": normal(5, 16)}
    for name in ("x", "past"):
        context.set_input_shape(name, arrays[name].shape)
    for name, array in arrays.items():
        assert context.get_tensor_shape("y") == (1, 16)
        assert context.get_tensor_shape("present") == (-1, 16)
        assert context.get_max_output_size("present") == arrays["present"].nbytes
        context.set_tensor_address(name, array.ctypes.data)
    for cached in (False, True):
        arrays["cached"][0] = cached
        assert context.execute_async_v3(0)
        assert context.get_tensor_shape("present") == (5 if cached else 1, 16)


def test_a_sealed_engine_has_both_branches():
    model = merged()
    ranges = {"min_shapes": {"past": (0, 16)}, "max_shapes": {"x": (8, 16), "past": (30, 16)}}
    engine = tenon.compile(model, device="cpu", seal=True, **ranges)
    for sizes in [(8, 0, False), (1, 30, True), (1, 0, True), (1, 1, False)]:
        check(engine, model, step(*sizes))


def test_a_sealed_engine_s_first_run_takes_the_memory_of_both_branches(target):
    model = merged()
    ranges = {"min_shapes": {"past": (0, 16)}, "max_shapes": {"x": (8, 16), "past": (300, 16)}}
    context = tenon.compile(model, device=target, seal=True, **ranges).context()
    check(context, model, step(8, 0, False))
    first = context.statistics["allocations"]
    check(context, model, step(1, 300, True))
    assert context.statistics["allocations"] == first


@pytest.mark.parametrize("sealed", [False, True])
def test_sizes_that_suit_only_one_branch(sealed):
    model, shapes = merged("late = Reshape(x, pairs)"), {"x": (1, 16), "past": (4, 16)}
    engine = tenon.compile(model, device="cpu", shapes=shapes, seal=sealed)
    check(engine, model, step(1, 4, True))
    with pytest.raises(tenon.Error, match="would need it to compile" if sealed else "Reshape"):
        engine.run(step(1, 4, False))


def test_a_cache_may_start_empty_without_compiling():
    model = as_model("""g (float[S, 16] x, float[P, 16] past) => (y, present) {
        present = Concat<axis = 0>(past, x)  y = ReduceSum(present) }""")
    context = tenon.compile(model, device="cpu").context()
    for past in (0, 3):
        check(context, model, {"x": normal(2, 16), "past": normal(past, 16)})
    assert context.statistics["variants"] == 1
