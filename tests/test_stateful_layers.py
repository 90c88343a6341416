"""ONNX Runtime's linear attention, causal convolutions and gates, as its GenAI builder writes them.
ONNX Runtime is the oracle. It has no CPU kernel for a window of states, so there it is run once for
each prefix of the tokens."""

import ml_dtypes
import numpy as np
import pytest

from support.contrib import check_defined, check_fault, ms, needs_recent_oracle, outputs_of
from support.nodes import check_nodes, on_a_gpu_and

pytestmark = needs_recent_oracle

B, S, H, K, V, C = 2, 5, 4, 6, 3, 6
OFFSETS, N = np.int32([0, 1, 6, 8]), 8
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


def gates():
    x, halves = normal(B, S, H * K), [normal(S, C).astype("e") for _ in range(3)]
    return {
        "silu": ms("GatedRMSNorm", x, normal(K), normal(B, S, H * K), epsilon=0.1),
        "sigmoid": ms("GatedRMSNorm", x, normal(H * K), x, activation="sigmoid"),
        "add": ms("GatedAdd", x, normal(B, S, H * K), normal(B, S, 1)),
        "half_add": ms("GatedAdd", *halves[:2], halves[2][:, :1]),
        "both": ms("LinearAttentionGate", x * 40, x[0, 0], x[0, 1], x, outputs=2),
        "decay": ms("LinearAttentionGate", x, x[0, 0], x[0, 1]),
    }


def convolutions():
    def batched(x, past, **attributes):
        weights = normal(C, 1, 3), normal(C)
        return ms("CausalConvWithState", x, *weights, past, outputs=2, **attributes)

    def ragged(history, *more, **attributes):
        inputs = normal(N, C), normal(C, 1, 3), OFFSETS, normal(C), normal(3, C, history), *more
        return ms("VarlenCausalConvWithState", *inputs, outputs=2 + len(more), **attributes)

    return {
        "prompt": batched(normal(B, C, S), None, activation="silu"),
        "step": batched(normal(B, C, 1), normal(B, C, 4), dilation=2),
        "last": batched(normal(B, S, 2, 3), normal(B, 2, 2, 3), channels_last=1),
        "ragged": ragged(2, activation="swish"),
        "captured": ragged(4, np.int32([3, 2, -1]), dilation=2, state_update_capacity=3),
    }


def linear(queries=H, keys=H, tokens=S, decay=H, **attributes):
    rule = attributes.get("update_rule", "gated_delta")
    inputs = [normal(B, tokens, width) / 2 for width in (queries * K, keys * K, H * V)]
    inputs.append(normal(B, H, K, V))
    inputs.append(-abs(normal(B, tokens, decay)) if "gated" in rule else None)
    inputs.append(abs(normal(B, tokens, H)) / 2 if "delta" in rule else None)
    counts = {"q_num_heads": queries, "kv_num_heads": H}
    return ms("LinearAttention", *inputs, outputs=2, **counts, **attributes)


def delta_net(tokens=(B, S), offsets=None, *, decay=(), bias=None, more=(), **attributes):
    rule = attributes.get("update_rule", "gated_delta")
    inputs = [normal(*tokens, *head) / 2 for head in ((2, K), (2, K), (H, V))]
    if attributes.pop("packed", False):
        inputs = [np.concatenate([x.reshape(*tokens, -1) for x in inputs], -1), None, None]
    inputs.append(offsets)
    inputs.append(-abs(normal(*tokens, H, *decay)) if "gated" in rule else None)
    inputs.append(abs(normal(*tokens, H)) / 2 if "delta" in rule else None)
    inputs.append(normal(B if offsets is None else len(offsets) - 1, H, V, K))
    inputs += [normal(H), normal(*bias)] if bias else [None, None]
    return ms("GatedDeltaNet", *inputs, *more, outputs=2 + bool(more), **attributes)


def qwen(*arguments, **attributes):
    fused = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1}
    return delta_net(*arguments, **{"bias": [H]} | fused | attributes)


def recurrences():
    captures = {"state_update_capacity": 3, "more": [np.int32([3, 2, 9])]}
    idle = captures | {"more": [np.int32([1, 1]), np.int32([0])]}
    cases = {rule: linear(update_rule=rule) for rule in ("linear", "gated", "delta")}
    return cases | {
        "more_queries": linear(2 * H, decay=H * K, scale=0.5),
        "fewer_keys": linear(2, 2),
        "plain_net": delta_net(update_rule="linear", scale=2.0),
        "even_net": delta_net([B * S], update_rule="delta"),
        "qwen": qwen(packed=True),
        "kimi": qwen(gate_activation="kda", decay=[K], bias=[H * K], gate_lower_bound=-2.0),
        "an_empty_one": qwen([N], np.int32([0, 3, 3, N]), packed=True),
        "captured": qwen([N], OFFSETS, **captures),
        "captured_by_place": delta_net([N], OFFSETS, decay=[K], **captures),
        "captured_without_decay": delta_net([N], OFFSETS, update_rule="delta", **captures),
        "not_captured": delta_net(**idle),
    }


@on_a_gpu_and("reference")
@pytest.mark.parametrize("cases", [gates, convolutions, recurrences])
def test_against_onnx_runtime(device, cases):
    check_nodes(device, cases())


def test_a_known_count_of_tokens(reference):
    """The loop is then unrolled."""
    cases = {
        name: (*case[:3], case[3] | {"fixed": case[1]}) for name, case in recurrences().items()
    }
    check_nodes(reference, cases)


@on_a_gpu_and("cpu")
def test_ragged_sequences_in_kernels(device):
    check_nodes(device, {"conv": convolutions()["captured"], "net": qwen([N], OFFSETS)})


def with_window(case, token_axis, sliced, window=3):
    """The case with a window of states, and what it must give."""
    operator, inputs, outputs, attributes = case
    tokens = inputs["x0"].shape[token_axis]

    def state_after(count):
        first = {name: inputs[name].take(range(count), token_axis) for name in sliced}
        return outputs_of((operator, inputs | first, outputs, attributes))[1]

    counts = range(tokens - window + 1, tokens + 1)
    states = np.stack([state_after(n) if n > 0 else inputs["x3"] * 0 for n in counts])
    past = np.concatenate([normal(window - 1, *inputs["x3"].shape), inputs["x3"][None]])
    wide = operator, inputs | {"x3": past}, outputs, attributes | {"state_window": window}
    return wide, outputs_of(case)[0], states


@on_a_gpu_and("reference")
def test_a_window_holds_the_last_states(device):
    per_token = ["x0", "x1", "x2", "x4", "x5"]
    cases = {f"linear{n}": with_window(linear(tokens=n), 1, per_token) for n in (2, S)}
    cases["step"] = with_window(convolutions()["step"], 2, ["x0"])
    cases["last"] = with_window(convolutions()["last"], 1, ["x0"])
    check_defined(device, cases)


def test_a_projected_gate_rounds_at_each_step(reference):
    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype("f")

    x, y, z, weights = (rounded(normal(*shape)) for shape in [(S, C), (S, C), (S, K), (K, 1)])
    gate = rounded(1 / (1 + np.exp(-rounded(z @ weights))))
    *inputs, total = (
        a.astype(ml_dtypes.bfloat16) for a in (x, y, z, weights, x + rounded(y * gate))
    )
    check_defined(reference, {"projected": (ms("GatedAdd", *inputs), total)}, rtol=0, atol=0)


def faults():
    x, step, ragged = normal(S, C), convolutions()["step"], convolutions()["ragged"]
    return [
        (ms("GatedRMSNorm", x, normal(4), x), {}, "into heads of 4"),
        (ms("GatedRMSNorm", x, normal(0), x), {}, "into heads of 0"),
        (ms("GatedAdd", x, x, x), {}, "one gate for each row"),
        (ms("LinearAttentionGate", x, normal(2), x[0]), {}, "to equal dimension"),
        (step, {"ndim": 2}, "with ndim=2"),
        (step, {"state_window": 9}, "state_window is 9"),
        (step, {"state_window": 2, "x3": normal(3, B, C, 4)}, "its past is [3,"),
        (ragged, {"x2": np.int32([0, 6, 1, N])}, "must rise from 0 to its 8"),
        (ragged, {"x2": np.int32([0, 1, 6, 7])}, "must rise from 0 to its 8"),
        (ragged, {"x2": np.int32([0])}, "at least two offsets"),
        (ragged, {"dilation": 2}, "a state of 4 samples"),
        (ragged, {"state_update_capacity": 2}, "needs a capture_count"),
        (linear(keys=3), {}, "cannot share the 3 heads"),
        (delta_net(), {"update_rule": "gated"}, "does not take input 5"),
        (delta_net([7]), {}, "7 tokens among 2"),
        (delta_net(offsets=OFFSETS), {}, "cannot take cu_seqlens"),
        (delta_net(decay=[2]), {}, "cannot take the gate"),
        (delta_net(bias=[H]), {}, "only with a gate_activation"),
        (delta_net(), {"x6": normal(B, H, K, V)}, "to equal dimension"),
        (qwen(bias=[H * K]), {}, "cannot apply [24]"),
        (qwen(packed=True), {"x0": normal(B, S, 35)}, "cannot split"),
    ]


@pytest.mark.parametrize(
    "case, changes, words", faults(), ids=lambda x: x if type(x) is str else ""
)
def test_a_fault_is_reported_at_its_node(reference, case, changes, words):
    check_fault(reference, case, words, changes)
