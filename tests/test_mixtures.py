"""Mixtures of experts: ONNX Runtime's MoE and QMoE, and GroupedMatMul."""

import json

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from support import write_case
from support.contrib import prepacked
from support.nodes import given, node_model, on_a_gpu_and, refusal

E, H, INNER = 4, 32, 64
FEW, MANY = 2, 23  # tokens
RNG = np.random.default_rng(0)
SLOTS = {
    "MoE": "x logits w1 b1 w2 b2 w3 b3",
    "QMoE": "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 mixing g1 g2 a1",
}
GPT_OSS = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.0}
GPT_OSS |= {"activation_alpha": 1.702, "activation_beta": 1.0, "normalize_routing_weights": 1}


def packed(codes, bits):
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    return sum(codes[..., i::each] << i * bits for i in range(each)).astype(np.uint8)


def quantized(shape, attributes, bits, zeros, dtype):
    """One layer's inputs, and the weights that they stand for."""
    experts, columns, depth = shape
    kind, block = attributes.get("quant_type", "int"), attributes.get("block_size")
    gains = RNG.uniform(0.5, 1, experts).astype("f") / 16
    if kind == "fp8":
        codes = RNG.normal(0, 3, shape).astype(ml_dtypes.float8_e4m3fn)
        if not block:
            return {"w": codes, "g": gains}, codes.astype("d") * gains[:, None, None]
        scales = RNG.uniform(0.02, 0.06, (experts, -(-columns // block), -(-depth // block)))
        whole = scales.astype("f").repeat(block, 1).repeat(block, 2)[:, :columns, :depth]
        return {"w": codes, "s": scales.astype("f")}, codes.astype("d") * whole
    codes = RNG.integers(0, 2**bits, shape, np.uint8)
    if kind != "int":
        block = {"fp4": 32, "nvfp4": 16}[kind]
        scale_type = ml_dtypes.float8_e8m0fnu if kind == "fp4" else ml_dtypes.float8_e4m3fn
        scales = RNG.uniform(0.3, 2, (experts, columns, depth // block)).astype(scale_type)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
        order = codes if attributes.get("weights_prepacked") == 1 else codes.swapaxes(1, 2)
        inputs = {"w": packed(order, 4).reshape(experts, depth, -1), "s": scales, "g": gains}
        return inputs, values * scales.astype("d").repeat(block, 2) * gains[:, None, None]
    places = (experts, columns, depth // block) if block else (experts, columns)
    scales = (RNG.uniform(0.2, 0.4, places) / 2**bits).astype(dtype)
    middles = RNG.integers(0, 2**bits, places, np.uint8) if zeros else np.full(places, 2**bits / 2)
    inputs = {"w": packed(codes, bits), "s": scales, "z": packed(middles, bits) if zeros else None}
    scales, middles = (
        each.astype("d").reshape(experts, columns, -1).repeat(block or depth, 2)
        for each in (scales, middles)
    )
    return inputs, (codes - middles) * scales


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


class Layer:
    """A node with random weights, and its definition. With `bits` it is a QMoE."""

    def __init__(
        self, bits=0, *, third=False, bias=True, zeros=False, mixing=False, dtype="f", **attributes
    ):
        self.sizes = experts, hidden, inner = attributes.pop("sizes", (E, H, INNER))
        self.operator = "QMoE" if bits else "MoE"
        self.dtype, self.mixing = np.dtype(dtype), mixing
        self.attributes = {"k": 2} | attributes | ({"expert_weight_bits": bits} if bits else {})
        is_fused = attributes.get("activation_type", "").endswith("glu") and not third
        shapes = {1: (inner * (1 + is_fused), hidden), 2: (hidden, inner)}
        self.constants, self.real = {}, {}
        for n, shape in (shapes | ({3: shapes[1]} if third else {})).items():
            if bits:
                own = attributes.get(f"fc{n}_expert_weight_bits", bits)
                inputs, weights = quantized((experts, *shape), attributes, own, zeros, dtype)
            else:
                weights = RNG.normal(0, shape[1] ** -0.5, (experts, *shape)).astype(dtype)
                inputs = {"w": weights}
            shift = (RNG.normal(size=(experts, shape[0])) * bias).astype(dtype)
            inputs["b"] = shift if bias else None
            self.constants |= {f"{name}{n}": array for name, array in given(inputs).items()}
            self.real[n] = weights.astype("d"), shift.astype("d")

    def tokens(self, *shape, spread=2.0):
        """No two of a token's logits are equal. Among many tokens, one expert gets none."""
        experts, hidden, _ = self.sizes
        count = int(np.prod(shape))
        logits = RNG.permuted(np.tile(np.linspace(-spread, spread, experts), (count, 1)), axis=1)
        logits[:, 1:2] -= 9 * (count > FEW)
        inputs = {"x": RNG.normal(size=(*shape, hidden)), "logits": logits + 1}
        if self.mixing:
            inputs["mixing"] = RNG.uniform(0.1, 1, logits.shape)
        return {name: array.astype(self.dtype) for name, array in inputs.items()}

    def slots(self, inputs):
        arrays = self.constants | inputs
        names = SLOTS[self.operator].split()
        while arrays.get(names[-1]) is None:
            names.pop()
        return {name: arrays.get(name) for name in names}

    def model(self, inputs):
        """Its weights are constants, unless they are among the inputs."""
        model = node_model(f"com.microsoft/{self.operator}", self.slots(inputs), **self.attributes)
        for port in list(model.graph.input):
            if port.name in inputs:
                port.type.tensor_type.shape.dim[-1].dim_value = inputs[port.name].shape[-1]
                continue
            model.graph.input.remove(port)
            constant = numpy_helper.from_array(self.constants[port.name], port.name)
            model.graph.initializer.append(constant)
        return model

    def routing(self, inputs):
        logits, get = inputs["logits"].astype("d"), self.attributes.get
        choices = np.argsort(-logits, axis=1, kind="stable")[:, : get("k")]
        if get("use_sparse_mixer"):
            weights = np.empty(choices.shape)
            for token, place in np.ndindex(*choices.shape):
                rivals = np.delete(logits[token], choices[token, :place])
                peak = rivals.max()
                near = rivals[peak - rivals <= 0.02 * np.maximum(abs(rivals), peak)]
                weights[token, place] = np.exp(peak) / np.exp(near).sum()
            return choices, weights
        shares = inputs.get("mixing", np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
        weights = np.take_along_axis(shares.astype("d"), choices, 1)
        totals = weights.sum(1, keepdims=True) if get("normalize_routing_weights") else 1
        return choices, weights / totals

    def definition(self, inputs):
        get = self.attributes.get
        choices, weights = self.routing(inputs)

        def project(n, rows):
            return (self.real[n][0][choices] @ rows[..., None])[..., 0] + self.real[n][1][choices]

        x = inputs["x"].astype("d").reshape(-1, 1, self.sizes[1])
        kind, gate = get("activation_type", "relu"), project(1, x)
        linear = project(3, x) if 3 in self.real else 1
        if kind.endswith("glu") and 3 not in self.real:
            in_halves = get("swiglu_fusion") == 2
            gate, linear = np.split(gate, 2, -1) if in_halves else (gate[..., ::2], gate[..., 1::2])
        if kind == "swiglu":
            limit, after = get("swiglu_limit", np.inf), get("swiglu_limit_after_activation")
            gate = gate if after else np.minimum(gate, limit)
            gate = gate * sigmoid(get("activation_alpha", 1) * gate)
            gate = np.minimum(gate, limit) if after else gate
            linear = np.clip(linear, -limit, limit) + get("activation_beta", 0)
        else:
            positive = np.maximum(gate, 0)
            forms = {"relu": positive, "relu2": positive**2, "silu": gate * sigmoid(gate)}
            gate = (forms | {"gelu": gelu(gate), "geglu": gelu(gate), "identity": gate})[kind]
        y = (project(2, gate * linear) * weights[..., None]).sum(1)
        return y.reshape(inputs["x"].shape).astype(self.dtype)

    def case(self, device, name="case", data_sets=None, by_onnxruntime=False):
        data_sets = data_sets or [self.tokens(FEW), self.tokens(MANY)]
        expected = None if by_onnxruntime else [[self.definition(each)] for each in data_sets]
        model = self.model(data_sets[0])
        return write_case(device.new_path(name), model, *data_sets, expected=expected)


# Sums of some tens of terms of about 1.
SINGLE, HALF = {"rtol": 1e-4, "atol": 2e-5}, {"rtol": 1e-2, "atol": 1e-2}
NORMALIZED = {"normalize_routing_weights": 1}


def test_forms_that_onnxruntime_runs(reference):
    layers = {name: Layer(activation_type=name) for name in ["relu", "gelu", "silu", "identity"]}
    layers |= {"gpt_oss": Layer(**GPT_OSS), "one": Layer(k=1, bias=False), "all": Layer(k=E)}
    for bits in (2, 4, 8):
        layers[f"columns_{bits}"] = Layer(bits, **GPT_OSS)
        layers[f"column_zeros_{bits}"] = Layer(bits, zeros=True, **NORMALIZED)
    for bits in (2, 4):
        layers[f"blocks_{bits}"] = Layer(bits, block_size=16, **GPT_OSS)
        layers[f"block_zeros_{bits}"] = Layer(bits, block_size=16, zeros=True, **GPT_OSS)
    layers["mixing"] = Layer(4, mixing=True, weights_prepacked=0)
    layers["normalized_mixing"] = Layer(4, mixing=True, **NORMALIZED)
    old = layers["old_shapes"] = Layer()
    old.constants["w1"] = old.constants["w1"].reshape(E, H, INNER)
    old.constants["w2"] = old.constants["w2"].reshape(E, INNER, H)
    cases = [layer.case(reference, name, by_onnxruntime=True) for name, layer in layers.items()]
    reference.check_cases(*cases, **SINGLE)


def test_weights_that_are_prepacked_for_cuda(reference):
    """The first layer's second projection is square, and so is the last layer's every one."""
    layers = {
        "by_default": Layer(4, block_size=32, sizes=(E, 64, 64), **GPT_OSS),
        "bytes": Layer(8, third=True, sizes=(E, 128, 64)),
        "as_said": Layer(2, sizes=(E, 128, 128), weights_prepacked=1),
    }
    for layer in layers.values():
        for name in {"w1", "w2", "w3"} & layer.constants.keys():
            rows, bits = layer.constants[name], layer.attributes["expert_weight_bits"]
            layer.constants[name] = prepacked(rows, bits).reshape(E, rows.shape[2] * 8 // bits, -1)
    reference.check_cases(*(x.case(reference, name) for name, x in layers.items()), **SINGLE)


def test_forms_that_only_the_definition_gives(reference):
    after = GPT_OSS | {"swiglu_limit_after_activation": 1}
    layers = {
        "relu2": Layer(activation_type="relu2"),
        "halves": Layer(**GPT_OSS | {"swiglu_fusion": 2}),
        "apart": Layer(third=True, **GPT_OSS | {"swiglu_fusion": 0}),
        "fusion_left_out": Layer(4, **GPT_OSS | {"swiglu_fusion": 0}),
        "limit_after": Layer(**after),
        "geglu": Layer(activation_type="geglu", swiglu_fusion=1),
        "geglu_halves": Layer(4, zeros=True, activation_type="geglu", swiglu_fusion=2),
        "mixtral": Layer(third=True, activation_type="silu"),
        "mixed_bits": Layer(4, third=True, zeros=True, block_size=16, fc3_expert_weight_bits=2),
        "not_normalized": Layer(4),
        # ONNX Runtime quantises the activations for these.
        "blocks_8": Layer(8, block_size=16, zeros=True, **GPT_OSS),
        "short_words": Layer(4, zeros=True, sizes=(3, 6, 12)),
        "one_expert": Layer(4, k=1, sizes=(1, 2, 2)),
        "fp4": Layer(4, quant_type="fp4", **GPT_OSS),
        "nvfp4": Layer(4, quant_type="nvfp4", block_size=16, **GPT_OSS),
        "nvfp4_by_depth": Layer(4, quant_type="nvfp4", weights_prepacked=1, **GPT_OSS),
        "fp8": Layer(8, quant_type="fp8", **GPT_OSS),
        "fp8_blocks": Layer(8, quant_type="fp8", block_size=24, **GPT_OSS),
        "fp8_apart": Layer(8, quant_type="fp8", block_size=16, third=True),
        "blocks_unsaid": Layer(4, block_size=16),
    }
    del layers["blocks_unsaid"].attributes["block_size"]
    cases = [layer.case(reference, name) for name, layer in layers.items()]
    reference.check_cases(*cases, **SINGLE)


@on_a_gpu_and("reference")
def test_the_sparse_mixer(device):
    layer = Layer(third=True, activation_type="silu", use_sparse_mixer=1)
    close = layer.tokens(MANY, spread=0.012)
    assert layer.routing(close)[1].min() < 0.6
    device.check_cases(layer.case(device, data_sets=[close, layer.tokens(MANY)]), **SINGLE)


def test_a_tie_goes_to_the_first_experts(reference):
    layer = Layer()
    inputs = layer.tokens(MANY) | {"logits": np.zeros((MANY, E), "f")}
    reference.check_cases(layer.case(reference, data_sets=[inputs]), **SINGLE)


@pytest.mark.parametrize("bits", [0, 4])
def test_one_engine_takes_any_number_of_tokens(device, bits):
    extra = {"block_size": 32, "zeros": True} if bits else {}
    layer = Layer(bits, dtype="e", sizes=(E, 64, 96), **extra, **GPT_OSS)
    data_sets = [layer.tokens(*shape) for shape in [(2, 11), (1, 1), (3, 30), (1, 2)]]
    device.check_cases(layer.case(device, data_sets=data_sets), **HALF)


@on_a_gpu_and("cpu")
def test_each_kind_of_code_is_compiled(device):
    layers = [
        Layer(2, third=True, zeros=True, fc3_expert_weight_bits=8, sizes=(E, 12, 20)),
        Layer(4, quant_type="fp4"),
        Layer(8, quant_type="fp8", block_size=24),
    ]
    device.check_cases(*[layer.case(device) for layer in layers], **SINGLE)


@on_a_gpu_and("reference", "cpu")
def test_no_tokens(device):
    layer = Layer(4)
    device.check_cases(layer.case(device, data_sets=[layer.tokens(0)]))


def test_bfloat16(reference):
    layer = Layer(4, dtype=ml_dtypes.bfloat16, **GPT_OSS)
    reference.check_cases(layer.case(reference), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("bits", [0, 4])
def test_weights_that_are_inputs(reference, bits):
    layer = Layer(bits, **GPT_OSS)
    data_sets = [given(layer.slots(layer.tokens(count))) for count in (FEW, MANY)]
    reference.check_cases(layer.case(reference, data_sets=data_sets), **SINGLE)


@on_a_gpu_and("reference", "twin")
def test_a_sealed_engine_holds_both_ways(device):
    flags = ["--seal", "--max-shape", f"x:64x{H}", "--max-shape", f"logits:64x{E}"]
    device.check_cases(Layer(8).case(device), flags=flags, **SINGLE)


@on_a_gpu_and("reference")
def test_a_count_of_tokens_that_depends_on_data(device):
    layer = Layer(4)
    inputs = layer.tokens(MANY)
    model = layer.model(inputs)
    for place, name in enumerate(inputs):
        model.graph.node.insert(0, helper.make_node("Compress", [name, "keep"], [name * 2], axis=0))
        model.graph.node[-1].input[place] = name * 2
    model.graph.input.append(helper.make_tensor_value_info("keep", 9, [None]))
    keeps = [np.arange(MANY) < count for count in (0, FEW, MANY - 1)]
    expected = [[layer.definition(inputs)[keep]] for keep in keeps]
    device.check(model, *[inputs | {"keep": keep} for keep in keeps], expected=expected, **SINGLE)


def weight_bytes(device, model, inputs, *flags):
    figures = device.new_path("figures.json")
    arguments = ["--inputs", device.save_inputs(inputs), "--runs", 1, "--json", figures, *flags]
    device.tenon("bench", device.save(model), *arguments)
    return json.loads(figures.read_text())["weight_bytes"]


@pytest.mark.parametrize("tokens", [1, 40])
@on_a_gpu_and("cpu")
def test_weights_are_held_at_their_small_size(device, tokens):
    layer = Layer(4, block_size=32, sizes=(E, 128, 128), **GPT_OSS)
    inputs = layer.tokens(tokens)
    stored = sum(array.nbytes for array in layer.constants.values())
    codes = layer.constants["w1"].nbytes + layer.constants["w2"].nbytes
    assert codes <= weight_bytes(device, layer.model(inputs), inputs) < 1.1 * stored


@on_a_gpu_and("twin")
def test_both_ways_share_the_narrow_weights(device):
    layer = Layer(sizes=(E, 128, 128), **GPT_OSS)
    flags = ["--precision", "fp16", "--seal", "--max-shape", "x:64x128", "--max-shape"]
    flags += [f"logits:64x{E}"]
    case = layer.case(device)
    device.check_cases(case, flags=flags, **HALF)
    stored = sum(array.nbytes for array in layer.constants.values())
    assert weight_bytes(device, case / "model.onnx", layer.tokens(MANY), *flags) < 0.55 * stored


def test_only_many_tokens_wait_for_the_device(reference):
    layer = Layer(4)
    model = layer.model(layer.tokens(1))
    for count, waits in [(1, False), (MANY, True)]:
        flags = ["--shape", f"x:{count}x{H}", "--shape", f"logits:{count}x{E}"]
        plan = reference.inspect(model, flags=flags)
        assert ("waits for the device" in plan) == (" matmul " in plan) == waits


def zeros(*shape, dtype="f"):
    return np.zeros(shape, dtype)


FP4 = {"bits": 4, "quant_type": "fp4"}
FAULTS = [
    ({}, {"x": zeros(H)}, {}, "at least 2 dimensions"),
    ({}, {"x": zeros(FEW, H, dtype="d")}, {}, "cannot take float64"),
    ({}, {"x": zeros(FEW, 0)}, {}, "no features"),
    ({}, {"logits": zeros(1, FEW, E)}, {}, "input 1 to have 2 dimensions"),
    ({}, {"logits": zeros(3, E)}, {}, "router_probs has shape [3, 4], and needs [2, 4]"),
    ({}, {"logits": zeros(FEW, E, dtype="e")}, {}, "router_probs is float16"),
    ({}, {"logits": zeros(FEW, 0)}, {}, "k is 2, and it has 0 experts"),
    ({}, {"w1": zeros(E, INNER + 1, H)}, {}, "fc1_experts_weights has shape [4, 65, 32]"),
    ({}, {"w1": zeros(E * INNER, H)}, {}, "fc1_experts_weights has shape [256, 32]"),
    ({}, {"w1": None}, {}, "lacks its fc1_experts_weights"),
    ({}, {"w2": zeros(E, H, 0)}, {}, "does not fit 4 experts"),
    ({}, {"w2": zeros(E, H, INNER, dtype="i")}, {}, "fc2_experts_weights is int32"),
    ({}, {"b2": zeros(H)}, {}, "fc2_experts_bias has shape [32], and needs [4, 32]"),
    ({}, {"b3": zeros(E, INNER)}, {}, "lacks its fc3_experts_weights"),
    ({}, {}, {"k": E + 1}, "k is 5, and it has 4 experts"),
    ({}, {}, {"k": 0}, "k is 0"),
    ({}, {}, {"k": 1.5}, "'k'"),
    ({}, {}, {"activation_type": "tanh"}, "'tanh', not one of"),
    ({}, {}, {"activation_type": "swiglu"}, "needs [4, 128, 32]"),
    ({}, {}, {"activation_type": "geglu"}, "geglu needs a swiglu_fusion"),
    ({}, {}, {"swiglu_fusion": 3}, "swiglu_fusion is 3"),
    ({}, {}, {"swiglu_limit_after_activation": 1}, "without swiglu"),
    ({}, {}, {"normalize_routing_weights": 2}, "not 0 or 1"),
    ({}, {}, {"use_sparse_mixer": 1, "k": 3}, "sparse mixer needs a k of 2"),
    ({"third": True}, {}, GPT_OSS, "has fc3 weights"),
    ({"bits": 4}, {"s1": None}, {}, "lacks its fc1_scales"),
    ({"bits": 4}, {"s1": zeros(E, INNER, dtype="i")}, {}, "fc1_scales is int32"),
    ({"bits": 4}, {"s2": zeros(E, H) + np.nan}, {}, "must be a number"),
    ({"bits": 4}, {"s2": zeros(E, H, 0)}, {}, "fc2_scales has shape [4, 32, 0]"),
    ({"bits": 4}, {"z1": zeros(E, INNER, dtype="B")}, {}, "fc1_zero_points has shape [4, 64]"),
    ({"bits": 4}, {"mixing": zeros(FEW, 2)}, {}, "router_weights has shape [2, 2]"),
    ({"bits": 4}, {"a1": zeros(1)}, {}, "scales for its activations is not supported"),
    ({"bits": 4}, {"w1": zeros(E, H, INNER // 2, dtype="B")}, {}, "are not whole tiles"),
    ({"bits": 4}, {}, {"weights_prepacked": 1}, "are not whole tiles"),
    ({"bits": 4}, {}, {"weights_prepacked": 2}, "weights_prepacked is 2"),
    ({"bits": 4}, {}, {"expert_weight_bits": 3}, "3 bits is not supported"),
    ({"bits": 4}, {}, {"fc1_expert_weight_bits": 0}, "cannot have 0 bits"),
    ({"bits": 4}, {}, {"quant_type": "wfp4afp8"}, "'wfp4afp8' is not supported"),
    ({"bits": 4, "sizes": (E, 3, 4)}, {}, {}, "not whole bytes"),
    ({"bits": 4, "block_size": 16}, {}, {"block_size": 24}, "blocks of 24 do not divide"),
    ({"bits": 4, "block_size": 16}, {}, {"block_size": 32}, "needs [4, 64, 1]"),
    (FP4, {"g2": None}, {}, "lacks its fc2_global_scale"),
    (FP4, {"z1": zeros(E, dtype="B")}, {}, "takes no fc1_zero_points"),
    (FP4, {}, {"block_size": 16}, "has blocks of 32"),
    (FP4 | {"third": True}, {}, {}, "fc3 weights that need a global scale"),
]


@pytest.mark.parametrize("form, arrays, attributes, message", FAULTS, ids=[f[3] for f in FAULTS])
def test_a_fault_is_named(reference, form, arrays, attributes, message):
    layer = Layer(**form)
    inputs = layer.tokens(FEW)
    for name, array in arrays.items():
        (inputs if name in inputs else layer.constants)[name] = array
    layer.attributes |= attributes
    arguments = [reference.save(layer.model(inputs)), "--inputs", reference.save_inputs(inputs)]
    said = reference.tenon("run", *arguments, status=2).stderr
    assert message in said and f"at node y0 ({layer.operator})" in said


# ---- GroupedMatMul ----


def grouped(rows, groups=E, dtype="f"):
    """A row may choose a group more than once, and the last group is never chosen."""
    return {
        "x": RNG.integers(-4, 5, (rows, 24)).astype(dtype),
        "w": RNG.integers(-4, 5, (groups, 24, 40)).astype(dtype),
        "choices": RNG.integers(0, max(groups - 1, 1), (rows, 3)),
        "bias": RNG.integers(-4, 5, (groups, 40)).astype(dtype),
    }


def check_grouped(device, *data_sets, fixed=("w", "bias")):
    model = node_model("GroupedMatMul", data_sets[0], versions={"": 29}, fixed=fixed)
    expected = [
        [np.einsum("rd,rkdn->rkn", d["x"], d["w"][d["choices"]]) + d["bias"][d["choices"]]]
        for d in data_sets
    ]
    device.check(model, *data_sets, expected=expected, rtol=0, atol=0)


def test_grouped_matmul_of_few_rows_and_of_many(device):
    crowded = grouped(MANY) | {"choices": np.ones((MANY, 3), np.int64)}
    check_grouped(device, grouped(MANY), crowded, grouped(1))


@on_a_gpu_and("reference", "twin")
def test_grouped_matmul_of_integers_in_one_group(device):
    check_grouped(device, grouped(MANY, 1, "i"))


@pytest.mark.parametrize(
    "rows, groups, depth, columns", [(0, 0, 3, 2), (MANY, E, 0, 2), (MANY, E, 3, 0)]
)
@on_a_gpu_and("reference")
def test_grouped_matmul_with_an_empty_dimension(device, rows, groups, depth, columns):
    inputs = grouped(rows, groups)
    inputs |= {"x": inputs["x"][:, :depth], "w": inputs["w"][:, :depth, :columns]}
    check_grouped(device, inputs | {"bias": inputs["bias"][:, :columns]}, fixed=list(inputs))


@pytest.mark.parametrize("rows, groups", [(1, E), (MANY, E), (MANY, 1)])
@on_a_gpu_and("reference")
def test_a_group_that_is_out_of_range(device, rows, groups):
    inputs = grouped(rows, groups) | {"bias": None}
    inputs["choices"][-1, 1] = 7
    said = refusal(device, "GroupedMatMul", inputs, versions={"": 29}, fixed=["w"])
    assert "index 7 is out of range" in said
