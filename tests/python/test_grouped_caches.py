"""GroupQueryAttention's windowed and quantised caches, through the steps of a decoder."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tenon
from support import as_model, expected_outputs
from support.contrib import check_fault, needs_recent_oracle
from support.nodes import given, node_model
from test_overwriting import resident

pytestmark = needs_recent_oracle

OPERATOR = "com.microsoft/GroupQueryAttention"
PORTS = "q k v keys values last total cos sin positions bias sinks k_scale v_scale q_gain k_gain"
B, HEADS, SHARED, D, WINDOW, LONGEST = 2, 4, 2, 32, 4, 32
WINDOWED = {"sliding_window_cache": 1, "local_window_size": WINDOW}
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def normal(*shape):
    return rng.normal(size=shape).astype("f")


class Decoder:
    """One node, with the caches that its steps so far have left. `extras` name optional inputs."""

    def __init__(self, capacity, *extras, codes=None, scales="PER_CHANNEL", **attributes):
        self.extras, self.ends = extras, np.zeros(B, np.int32)
        self.attributes = {"num_heads": HEADS, "kv_num_heads": SHARED} | attributes
        self.inputs = dict.fromkeys([*PORTS.split(), "counts"])
        shape = (B, SHARED, capacity, D // 2 if codes == np.uint8 else D)
        self.inputs |= {name: np.zeros(shape, codes or "f") for name in ("keys", "values")}
        if "rotary" in extras:
            angles = normal(LONGEST, D // 2) * 3
            self.inputs |= {"cos": np.cos(angles), "sin": np.sin(angles)}
            self.attributes["do_rotary"] = 1
        if "sinks" in extras:
            self.inputs["sinks"] = normal(HEADS)
        if codes:
            bits, shape = 4 if codes == np.uint8 else 8, (1, SHARED, 1, D)
            for side in "kv":
                scale = rng.uniform(3, 6, shape if scales == "PER_CHANNEL" else 1) / 2**bits
                self.inputs[f"{side}_scale"] = scale.astype("f")
                self.attributes |= {f"{side}_quant_type": scales, "kv_cache_bit_width": bits}

    def step(self, length, counts=None):
        """The inputs for `length` more tokens, of which `counts` are no padding."""
        self.counts = np.int32(counts or [length] * B)
        self.ends = self.ends + self.counts
        total = self.ends.max()
        self.inputs |= {"q": normal(B, length, HEADS * D), "last": self.ends - 1}
        self.inputs |= {name: normal(B, length, SHARED * D) for name in "kv"}
        self.inputs["total"] = np.array(total, np.int32)
        if "counts" in self.extras:
            self.inputs["counts"] = self.counts
        if "bias" in self.extras:
            self.inputs["bias"] = normal(B, 1, length, total)
        return given(self.inputs)

    def case(self):
        return OPERATOR, self.inputs, 3, self.attributes

    def model(self, fixed=()):
        return node_model(OPERATOR, self.inputs, 3, fixed=fixed, **self.attributes)

    def bound_model(self):
        """For the sizes at hand, and any total_sequence_length up to 16."""
        model = self.model(fixed=self.inputs)
        model.graph.input.remove(next(port for port in model.graph.input if port.name == "total"))
        return as_model(model, constants={"total": np.array(16, np.int32)})

    def held(self, end):
        capacity = self.inputs["keys"].shape[2]
        while "sliding_window_cache" in self.attributes and end > capacity:
            end -= capacity - WINDOW + 1
        return end

    def check(self, found, due=None):
        """Compares what is specified, by default with ONNX Runtime, and keeps the caches."""
        due = due or expected_outputs(self.model(), given(self.inputs))
        for sample, (count, end) in enumerate(zip(self.counts, self.ends, strict=True)):
            np.testing.assert_allclose(found[0][sample, :count], due[0][sample, :count], atol=2e-5)
            for caches in zip(found[1:], due[1:], strict=True):
                assert caches[0].shape == caches[1].shape
                rows = [cache[sample, :, : self.held(end)].astype("f") for cache in caches]
                np.testing.assert_allclose(*rows, atol=1e-5)
        self.inputs |= {"keys": due[1], "values": due[2]}

    def run(self, device, steps):
        context = None
        for step in steps:
            inputs = self.step(*step)
            if not context:
                context = tenon.compile(self.model(), device=device).context()
            self.check(list(context.run(inputs).values()))
        return context


PLAIN = [(9,), (1,), (1,), (1,), (1,)]
RAGGED = [(3, [1, 3]), (1, [1, 0]), (11, [11, 2]), (1,), (1,), (5, [0, 4]), (2,), (9, [8, 1])]


@pytest.mark.parametrize("capacity", [WINDOW, WINDOW + 3])
@pytest.mark.parametrize("extras", [(), ("rotary", "sinks"), ("rotary", "bias")])
def test_a_window_slides(capacity, extras):
    Decoder(capacity, *extras, **WINDOWED).run("reference", PLAIN)
    Decoder(capacity, "counts", *extras, **WINDOWED).run("reference", RAGGED)


def test_padding_may_lie_past_the_rotary_tables():
    decoder = Decoder(WINDOW, "counts", "rotary", **WINDOWED)
    decoder.run("reference", [(LONGEST - 2,), (6, [2, 1])])


def test_a_window_s_scores_are_no_output(reference):
    decoder = Decoder(WINDOW, qk_output=1, **WINDOWED)
    decoder.step(1)
    check_fault(reference, (OPERATOR, decoder.inputs, 4, decoder.attributes), "both qk_output")


def test_one_variant_serves_steps_of_every_length_within_one_buffer(target):
    decoder, context = Decoder(WINDOW + 2, "counts", "rotary", "bias", **WINDOWED), None
    for step in RAGGED:
        inputs = decoder.step(*step)
        if not context:
            engine = tenon.compile(decoder.model(), device=target)
            context = engine.context()
            caches = {name: resident(engine, inputs[name]) for name in ("keys", "values")}
        out = {"y0": np.empty_like(inputs["q"]), "y1": caches["keys"], "y2": caches["values"]}
        context.run(inputs | caches, out=out)
        decoder.check([out["y0"], out["y1"].numpy(), out["y2"].numpy()])
        if step == RAGGED[0]:
            variants = context.statistics["variants"]
    assert context.statistics["variants"] == variants


@pytest.mark.parametrize(
    ("codes", "attributes"), [(None, WINDOWED), (np.int8, {}), (np.uint8, WINDOWED)]
)
def test_single_tokens_within_one_buffer(target, codes, attributes):
    decoder = Decoder(WINDOW + 1 if attributes else 16, "rotary", codes=codes, **attributes)
    decoder.run("reference", [(3,)])
    inputs = decoder.step(1)
    engine = tenon.compile(decoder.bound_model(), device=target)
    caches = {name: resident(engine, inputs[name]) for name in ("keys", "values")}
    out = {"y0": np.empty_like(inputs["q"]), "y1": caches["keys"], "y2": caches["values"]}
    for _ in range(6):
        del inputs["total"]
        engine.run(inputs | caches, out=out)
        decoder.check([out["y0"], out["y1"].numpy(), out["y2"].numpy()])
        inputs = decoder.step(1)


@pytest.mark.parametrize("scales", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("codes", [np.int8, np.uint8])
def test_integer_codes(codes, scales):
    options = {"codes": codes, "scales": scales}
    Decoder(0, "rotary", "bias", softcap=2.0, **options).run("reference", PLAIN)
    Decoder(WINDOW + 1, "counts", "sinks", **options, **WINDOWED).run("reference", RAGGED)


def test_float8_codes_stand_for_their_values(target):
    """ONNX Runtime has them only for CUDA, so it is given the rounded keys and values."""
    decoder, engine = Decoder(12, codes=float8_e4m3fn), None
    plain, sides = Decoder(12), {"k": "keys", "v": "values"}
    scales = {side: decoder.inputs[f"{side}_scale"] for side in sides}
    for length in (5, 1, 1):
        inputs = decoder.step(length)
        inputs["v"][0, 0, 0] = 100  # which saturates
        plain.step(length)
        plain.inputs["q"] = inputs["q"]
        for side, name in sides.items():
            inputs[name][:, :, decoder.ends[0] - length :] = np.nan
            scale = scales[side].ravel()
            nearest = np.clip(inputs[side] / scale, -448, 448).astype(float8_e4m3fn)
            plain.inputs[side] = nearest.astype("f") * scale
        y, *caches = expected_outputs(plain.model(), given(plain.inputs))
        plain.inputs |= dict(zip(sides.values(), caches, strict=True))
        codes = [(x / scales[s]).astype(float8_e4m3fn) for s, x in zip(sides, caches, strict=True)]
        engine = engine or tenon.compile(decoder.model(), device=target)
        decoder.check(list(engine.run(inputs).values()), [y, *codes])


def test_a_padding_token_s_rows_are_kept():
    decoder = Decoder(12)
    inputs = decoder.step(6, [6, 3])
    found = tenon.compile(decoder.model(), device="reference").run(inputs)
    np.testing.assert_array_equal(found["y1"], expected_outputs(decoder.model(), inputs)[1])


@pytest.mark.parametrize(
    ("codes", "padding", "precision"),
    [(None, np.nan, None), (float8_e4m3fn, np.nan, None), (None, 1e5, "fp16")],
)
def test_padding_may_hold_anything(target, codes, padding, precision):
    decoder = Decoder(12, codes=codes)
    inputs = decoder.step(8, [8, 5])
    engine = tenon.compile(decoder.model(), device=target, precision=precision)
    due = engine.run(inputs)["y0"]
    inputs["k"][1, 5:] = inputs["v"][1, 5:] = padding
    assert np.isfinite(due).all()
    np.testing.assert_array_equal(engine.run(inputs)["y0"][1, :5], due[1, :5])


def test_scores_past_the_end_are_zero():
    decoder = Decoder(8, codes=np.uint8, qk_output=1)
    inputs = decoder.step(2)
    model = node_model(OPERATOR, decoder.inputs, 4, **decoder.attributes)
    scores = tenon.compile(model, device="reference").run(inputs)["y3"]
    assert scores[..., :2].all() and not scores[..., 2:].any()


@pytest.mark.parametrize("codes", [None, np.int8])
def test_a_layer_reads_another_s_cache(codes):
    decoder = Decoder(8, "rotary", codes=codes)
    decoder.run("reference", [(5,)])
    decoder.ends -= 1
    decoder.step(1)
    decoder.inputs |= {name: normal(B, 0, SHARED * D) for name in "kv"}
    engine = tenon.compile(decoder.model(), device="reference")
    decoder.check(list(engine.run(given(decoder.inputs)).values()))


@pytest.mark.parametrize(
    ("codes", "attributes"),
    [(None, WINDOWED), (np.int8, {}), (np.uint8, {}), (float8_e4m3fn, {})],
)
def test_a_step_is_one_attention(cuda, codes, attributes):
    decoder = Decoder(32, "rotary", codes=codes, **attributes)
    for name, x in decoder.step(1).items():
        if x.dtype == "f" and "scale" not in name:
            decoder.inputs[name] = x.astype("e")
    plan = cuda.inspect(decoder.bound_model())
    assert plan.count(" attention float") == 1 and " matmul " not in plan
    assert ("only the new rows" in plan) == (not attributes)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("has 5 rows, and needs at least the 6", {"local_window_size": 6}),
        ("a local_window_size from 1", {"local_window_size": -1}),
        ("needs past_key and past_value", {"values": None}),
        ("cache of int8 with a kv_cache_bit_width of 4", {"kv_cache_bit_width": 4}),
        ("a scale for a cache just if", {"k_scale": None}),
        ("a scale for each of [2, 32] channels", {"v_scale": np.ones(D, "f")}),
        ("[2, 2, 5, 8]", {"keys": np.zeros((B, SHARED, 5, 8), np.int8)}),
    ],
)
def test_faults_name_the_node(reference, words, changes):
    decoder = Decoder(5, codes=np.int8, **WINDOWED)
    decoder.step(1)
    check_fault(reference, decoder.case(), words, changes)
