"""RNN, GRU and LSTM."""

import numpy as np
import pytest

from support.devices import without_compiler, without_twin

rng = np.random.default_rng(0)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, FEATURES = 4, 3


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def weights(kind, directions):
    rows = GATES[kind] * WIDTH
    made = {"w": normal(directions, rows, FEATURES), "r": normal(directions, rows, WIDTH) / 2}
    return made | {"b": normal(directions, 2 * rows), "p": normal(directions, 3 * WIDTH)}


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
