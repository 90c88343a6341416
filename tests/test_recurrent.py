"""RNN, GRU and LSTM."""

import numpy as np
import pytest

from support import tenon
from support.devices import without_compiler, without_twin
from support.exact import TYPES
from support.tilings import runs_on_hopper

rng = np.random.default_rng(0)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, FEATURES = 4, 3


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def weights(kind, directions, width=WIDTH):
    rows = GATES[kind] * width
    r = normal(directions, rows, width) / np.float32(np.sqrt(width))
    made = {"w": normal(directions, rows, FEATURES), "r": r}
    return made | {"b": normal(directions, 2 * rows), "p": normal(directions, 3 * width)}


@pytest.mark.parametrize(
    "kind, direction, attributes",
    [
        ("RNN", "reverse", 'activations = ["LeakyRelu"], activation_alpha = [0.3], clip = 1.5'),
        ("GRU", "bidirectional", "linear_before_reset = 1"),
        ("GRU", "forward", 'activations = ["Sigmoid", "Softsign"]'),
        ("LSTM", "forward", "input_forget = 1"),
        (
            "LSTM",
            "bidirectional",
            'activations = ["HardSigmoid", "Tanh", "Elu", "Sigmoid", "ScaledTanh", "Softplus"], '
            "activation_alpha = [0.2, 0.5, 0.7], activation_beta = [0.4, 1.2]",
        ),
    ],
)
@without_compiler
def test_with_states_and_lengths(device, kind, direction, attributes):
    directions = 1 + (direction == "bidirectional")
    state, lstm = f"float[{directions}, B, {WIDTH}]", kind == "LSTM"
    model = f"""g (float[T, B, {FEATURES}] x, int32[B] lengths, {state} h0, {state} c0)
        => (float[T, {directions}, B, {WIDTH}] y, {state} h {f", {state} c" * lstm}) {{
        y, h {", c" * lstm} = {kind}<hidden_size = {WIDTH}, direction = "{direction}", {attributes}>
            (x, w, r, b, lengths, h0 {", c0, p" * lstm})
    }}"""

    def inputs(steps, lengths):
        states = {name: normal(directions, len(lengths), WIDTH) for name in ("h0", "c0")}
        return {"x": normal(steps, len(lengths), FEATURES), "lengths": np.int32(lengths)} | states

    sets = [inputs(5, [5, 2, 0]), inputs(5, [1, 4, 5]), inputs(5, [5] * 3), inputs(1, [1])]
    device.check(model, *sets, constants=weights(kind, directions))


HOPPER = {"TENON_TWIN_ARCH": "90"}


def layer(kind, width, directions, dtype="float"):
    """It has every input and every output."""
    state, lstm = f"{dtype}[{directions}, B, {width}]", kind == "LSTM"
    direction = "bidirectional" if directions == 2 else "reverse"
    after = ", linear_before_reset = 1" * (kind == "GRU")
    return f"""g ({dtype}[T, B, {FEATURES}] x, int32[B] lengths, {state} h0, {state} c0)
        => ({dtype}[T, {directions}, B, {width}] y, {state} h {f", {state} c" * lstm}) {{
        y, h {", c" * lstm} = {kind}<hidden_size = {width}, direction = "{direction}" {after}>
            (x, w, r, b, lengths, h0 {", c0, p" * lstm})
    }}"""


def layer_inputs(steps, batch, width, directions):
    lengths = np.int32([steps, *rng.integers(0, steps + 1, batch - 1)])
    states = {name: normal(directions, batch, width) for name in ("h0", "c0")}
    return {"x": normal(steps, batch, FEATURES), "lengths": lengths} | states


@pytest.mark.parametrize(
    ("kind", "width", "directions"),
    [
        ("LSTM", 1, 1),
        ("GRU", 37, 2),
        ("LSTM", 64, 2),
        ("RNN", 65, 1),
        ("GRU", 150, 1),
        ("LSTM", 256, 2),
    ],
)
def test_a_narrow_layer_is_one_kernel(cuda, kind, width, directions):
    """The batches reach each number of rows that a block takes."""
    if width > 64 and cuda.name != "twin" and not runs_on_hopper(cuda):
        pytest.skip("this GPU has no clusters")
    batches = [1, 3, 6, 13] if cuda.name == "twin" else [1, 9, 19, 50, 100, 170, 400, 1100]
    sets = [layer_inputs(5, batch, width, directions) for batch in batches]
    sets += [layer_inputs(1, 2, width, directions), layer_inputs(40, 1, width, directions)]
    model, options = layer(kind, width, directions), {"env": HOPPER}
    options["constants"] = weights(kind, directions, width)
    cuda.check(model, *sets, rtol=2e-5, atol=2e-5, **options)
    plan = cuda.inspect(model, **options)
    assert "by resident weights" in plan and " loop " not in plan


@pytest.mark.parametrize(
    ("kind", "width", "dtype", "precision", "architecture"),
    [
        ("LSTM", 40, "float16", "fp32", 90),
        ("GRU", 77, "float", "fp16", 90),
        ("RNN", 5, "float", "bf16", 80),
        ("LSTM", 128, "float", "fp16", 80),
        ("LSTM", 250, "float", "fp16", 90),
        ("GRU", 300, "float", "fp16", 90),
        ("LSTM", 512, "float16", "fp32", 90),
    ],
)
def test_one_kernel_in_16_bits(cuda, reference, kind, width, dtype, precision, architecture):
    """Its weights are inputs."""
    if width > 128 and cuda.name != "twin" and not runs_on_hopper(cuda):
        pytest.skip("this GPU has no clusters")
    given = layer_inputs(7, 11, width, 2) | weights(kind, 2, width)
    given = {name: x if name == "lengths" else x.astype(np.float16) for name, x in given.items()}
    ports = "".join(f"TYPE{list(given[name].shape)} {name}, " for name in "wrbp")

    def case(dtype):
        model = layer(kind, width, 2, dtype).replace("(", f"({ports}", 1).replace("TYPE", dtype)
        return model, {k: x if k == "lengths" else x.astype(TYPES[dtype]) for k, x in given.items()}

    expected = reference.run(*case("float"))
    flags = [f"--precision={precision}"] + ["--arch=sm_80"] * (architecture == 80)
    options = {"flags": flags, "env": HOPPER}
    for name, y in cuda.run(*case(dtype), **options).items():
        error = np.linalg.norm(y - expected[name]) / np.linalg.norm(expected[name])
        assert error < (1e-2 if precision == "bf16" else 2e-3)
    assert "by resident weights mma" in cuda.inspect(case(dtype)[0], **options)


def test_a_layer_that_is_kept_in_float32_and_too_wide_for_that_is_a_loop(cuda):
    flags = ["--arch=sm_80", "--precision=fp16", "--keep-fp32=y"]
    options = {"constants": weights("RNN", 1, 100), "env": {"TENON_CUDA_TUNE": "0"}}
    assert " loop " in cuda.inspect(layer("RNN", 100, 1), flags=flags, **options)


def test_no_steps_leave_the_state_as_it_was(cuda):
    model = f"""g (float[T, 2, {FEATURES}] x, float[1, 2, {WIDTH}] h0) => (y, h) {{
        y, h = RNN<hidden_size = {WIDTH}>(x, w, r, b, , h0) }}"""
    inputs = {"x": normal(0, 2, FEATURES), "h0": normal(1, 2, WIDTH)}
    outputs = cuda.run(model, inputs, constants=weights("RNN", 1))
    assert outputs["y"].shape == (0, 1, 2, WIDTH)
    np.testing.assert_array_equal(outputs["h"], inputs["h0"])


def test_the_loop_holds_one_matmul_and_one_map(cpu):
    model = f"""g (float[T, B, {FEATURES}] x) => (float[T, 2, B, {WIDTH}] y) {{
        y = LSTM<hidden_size = {WIDTH}, direction = "bidirectional">(x, w, r, b)
    }}"""
    plan = cpu.inspect(model, constants=weights("LSTM", 2))
    inner = [line.split()[1] for line in plan.splitlines() if line.startswith(" " * 10)]
    assert inner == ["matmul", "map"] and "waits" not in plan


@without_twin
def test_with_the_batch_first_in_half_precision(device):
    model = f"""g (float[B, T, {FEATURES}] x)
        => (float[B, T, 1, {WIDTH}] y, float[B, 1, {WIDTH}] h) {{
        y, h = GRU<hidden_size = {WIDTH}, layout = 1>(x, w, r, b)
    }}"""
    sets = [{"x": normal(2, 3, FEATURES)}] * 3
    options = {"constants": weights("GRU", 1), "oracle": "reference"}
    device.check(model, *sets, flags=["--precision=fp16"], atol=5e-3, **options)


@pytest.mark.parametrize("kind", GATES)
def test_sanitize_lowers_a_layer_for_no_device(reference, kind):
    inputs, written = layer_inputs(7, 2, WIDTH, 1), reference.new_path("written.onnx")
    model = reference.save(layer(kind, WIDTH, 1), constants=weights(kind, 1))
    tenon("sanitize", model, "-o", written)
    outputs = [reference.run(path, inputs)["y"] for path in (model, written)]
    np.testing.assert_array_equal(*outputs)
