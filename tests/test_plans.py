"""The optimisations that speed rests on are taken, and keep the answers."""

import re

import numpy as np
import pytest

from support import CASES
from support.attention import PADDED, attend, model_text, with_sinks
from support.devices import GPU

GROUP_NORM = """
g (float[N, 8, H, W] x) => (float[N, 16, H, W] y) {
    features = Conv<pads = [1, 1, 1, 1]>(x, weights)
    size = Shape(features)
    groups = Reshape(features, grouped)
    normal = InstanceNormalization(groups, ones, zeros)
    y = Reshape(normal, size)
}"""

PROJECTED_ATTENTION = """
g (float[L, 16] x) => (float[L, 16] y) {
    query = MatMul(x, first)
    biased = Add(query, bias)
    key = MatMul(x, second)
    turned = Transpose(key)
    scores = MatMul(biased, turned)
    weights = Softmax(scores)
    y = MatMul(weights, x)
}"""


def steps_of(plan):
    return re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE)


@pytest.mark.parametrize("name", ["bert_dynamic", "bert_dynamo", "deberta_v3_sign"])
def test_each_encoder_layer_has_one_attention_and_four_matmuls(cpu, name):
    steps = steps_of(cpu.inspect(CASES / "core" / name / "model.onnx"))
    first, second = (i for i, step in enumerate(steps) if step == "attention")
    assert steps[first:second].count("matmul") == 4


@pytest.mark.parametrize("groups", [2, 4, 8])
def test_a_group_norm_between_convolutions(device, groups):
    random = np.random.default_rng(0)
    constants = {
        "weights": random.standard_normal((16, 8, 3, 3), np.float32),
        "grouped": np.int64([0, groups, -1]),
        "ones": np.ones(groups, np.float32),
        "zeros": np.zeros(groups, np.float32),
    }
    images = [random.standard_normal(s, np.float32) for s in [(2, 8, 6, 8), (1, 8, 5, 3)]]
    flags = ["--shape", "x:2x8x6x8"]
    device.check(GROUP_NORM, *({"x": x} for x in images), constants=constants, flags=flags)


def test_a_step_names_the_nodes_that_passes_merged_into_it(cpu):
    first, second = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    constants = {"first": first, "second": second, "bias": first[0]}
    plan = cpu.inspect(PROJECTED_ATTENTION, constants=constants)
    nodes = dict(re.findall(r"^ +\d+  (\w+) .*  (.+)$", plan, re.MULTILINE))
    assert nodes["matmul"] == "query, biased, key"
    assert nodes["attention"] == "scores, weights, y"


@pytest.mark.parametrize(("weight", "gain"), [(0.02, [1e-6]), (0.02, 1e-6), (100, [1000])])
@pytest.mark.parametrize("shift", [0, 0.5])
def test_a_scale_does_not_push_float16_weights_out_of_range(device, weight, gain, shift):
    random = np.random.default_rng(0)
    weights = random.normal(0, weight, (64, 16)).astype(np.float32)
    gains = np.float32(gain) * (random.uniform(1, 2, 16) if np.ndim(gain) else 1)
    x = random.normal(0, 1 / weight, (3, 64)).astype(np.float32)
    model = "g (float[3, 64] x) => (float[3, 16] y) { sums = MatMul(x, w)\n y = Mul(sums, gains) }"
    if shift:
        model = model.replace("y = Mul(sums, gains)", "z = Mul(sums, gains) y = Add(z, shifts)")
    constants = {"w": weights, "gains": np.float32(gains), "shifts": np.float32(shift * gains)}
    y = device.run(model, {"x": x}, constants=constants, flags=["--precision", "fp16"])["y"]
    expected = (x @ weights + shift) * gains
    assert np.linalg.norm(y - expected) < 2e-3 * np.linalg.norm(expected)


def test_an_infinite_scale_stays_out_of_the_weights(device):
    model = "g (float[2, 2] x) => (float[2, 2] y) { sums = MatMul(x, w)\n y = Mul(sums, gain) }"
    constants = {"w": np.float32([[2, -2], [-1, 0]]), "gain": np.float32(np.inf)}
    y = device.run(model, {"x": np.float32([[1, 1], [-1, 3]])}, constants=constants)["y"]
    assert y.tolist() == [[np.inf, -np.inf], [-np.inf, np.inf]]


@pytest.mark.parametrize("device", ["cpu", "twin", GPU], indirect=True)
def test_attention_zeroes_a_masked_row_but_shows_a_nan(device):
    model = """g (float16[1, 3, 16] q, float16[1, 16, 4] k, float16[1, 4, 16] v, float16[3, 4] mask)
        => (float16[1, 3, 16] y) {
        products = MatMul(q, k) scores = Add(products, mask) weights = Softmax(scores)
        lost = IsNaN(weights) kept = Where(lost, zero, weights) y = MatMul(kept, v) }"""
    shapes = {"q": (1, 3, 16), "k": (1, 16, 4), "v": (1, 4, 16)}
    inputs = {name: np.ones(shape, np.float16) for name, shape in shapes.items()}
    inputs["mask"] = np.float16([[0] * 4, [-np.inf] * 4, [0, np.nan, 0, 0]])
    for flags, last in [([], np.nan), (["--no-optimize"], 0)]:
        y = device.run(model, inputs, constants={"zero": np.float16(0)}, flags=flags)["y"]
        np.testing.assert_array_equal(y[0].T, [[1, 0, last]] * 16)


@pytest.mark.parametrize(
    "hot",
    [
        "hot = OneHot(ids, count, levels)",
        "each = Unsqueeze(ids, last) same = Equal(each, table) hot = Cast<to = 1>(same)",
        """each = Unsqueeze(ids, last) all = Range(zero, count, one) same = Equal(all, each)
           hot = Cast<to = 1>(same)""",
    ],
    ids=["OneHot", "table", "range"],
)
def test_a_matmul_of_one_hot_rows_is_a_gather(device, hot):
    model = f"g (int64[B, 4] ids) => (float[B, 4, 8] y) {{ {hot} y = MatMul(hot, w) }}"
    constants = {"count": 90, "zero": 0, "one": 1, "last": [-1], "table": np.arange(90)}
    constants |= {"levels": np.float32([0, 1]), "w": np.arange(720, dtype="f").reshape(90, 8)}
    ids = np.int64([[0, 89, 90, 7], [-1, -90, -91, 2**32 + 5]])
    device.check(model, {"ids": ids}, constants=constants)
    assert "matmul" not in steps_of(device.inspect(model, constants=constants))


def test_attention_with_sinks_is_one_step_at_any_size(cpu):
    score, random = with_sinks(PADDED, 70), np.random.default_rng(0)
    model = model_text(score, "float", 70, 1, 16, 16)
    inputs = {name: random.standard_normal((2, 70, 70, 1, 16), "f") for name in "kv"}
    inputs |= {"q": random.standard_normal((2, 5, 70, 16), "f")}
    inputs |= score.make_inputs(random, (2, 70, 5, 70))
    cpu.check(model, inputs, constants=score.constants, expected=[[attend(score, **inputs)]])
    steps = steps_of(cpu.inspect(model, constants=score.constants))
    assert steps == ["map", "attention"]  # the map finds the mask's spans


def test_attention_is_found_beyond_earlier_softmaxes(cpu):
    layer = """s{i} = MatMul(x{i}, k) w{i} = Softmax(s{i}) m{i} = MatMul(w{i}, k)
        x{j} = Add(x{i}, m{i})"""
    layers = " ".join(layer.format(i=i, j=i + 1) for i in range(6))
    model = f"g (float[2, 16, 16] x0, float[2, 16, 16] k) => (float[2, 16, 16] x6) {{ {layers} }}"
    assert steps_of(cpu.inspect(model)).count("attention") == 6


def test_a_norm_and_a_rotation_of_its_halves_are_one_step(device):
    model = """g (float[N, 8, 64] x, float[N, 1, 64] sines) => (float[N, 8, 64] y) {
        normed = LayerNormalization(x, gains)
        low, high = Split<axis = 2, num_outputs = 2>(normed)
        negated = Neg(high)
        turned = Concat<axis = 2>(negated, low)
        moved = Mul(turned, sines)
        y = Add(normed, moved)
    }"""
    random = np.random.default_rng(0)
    constants = {"gains": random.random(64, np.float32)}
    inputs = {"x": random.random((5, 8, 64), np.float32), "sines": random.random((5, 1, 64), "f4")}
    device.check(model, inputs, constants=constants)
    if device.flag != "reference":
        assert steps_of(device.inspect(device.save(model, constants=constants))).count("map") == 1


ROLL = """normed = LayerNormalization(x, gains)
    top, bottom = Split<axis = 1>(normed, rows)
    rolled = Concat<axis = 1>(bottom, top)
    left, right = Split<axis = 2>(rolled, columns)
    y = Concat<axis = 2>(right, left)"""

PATCHES = """normed = LayerNormalization(x, gains)
    image = Transpose<perm = [0, 3, 1, 2]>(normed)
    smaller = Conv<strides = [2, 2]>(image, filters)
    y = Transpose<perm = [0, 2, 3, 1]>(smaller)"""

JOINED_HEADS = """normed = LayerNormalization(x, gains)
    joined = Reshape(normed, wide)
    gated = Tanh(joined)
    projected = MatMul(gated, weights)
    y = Reshape(projected, square)"""


@pytest.mark.parametrize("nodes", [ROLL, PATCHES, JOINED_HEADS], ids=["roll", "patches", "heads"])
def test_a_norm_whose_rows_are_moved_is_one_step(device, nodes):
    model = f"g (float[N, 6, 10, 48] x) => (float[N, H, W, C] y) {{ {nodes} }}"
    random = np.random.default_rng(0)
    constants = {
        "gains": random.random(48, np.float32),
        "rows": np.int64([2, 4]),
        "columns": np.int64([3, 7]),
        "filters": random.standard_normal((16, 48, 2, 2), np.float32),
        "wide": np.int64([0, 6, 480]),
        "weights": random.standard_normal((480, 16), np.float32),
        "square": np.int64([0, 6, 4, 4]),
    }
    inputs = [{"x": random.standard_normal((n, 6, 10, 48), np.float32)} for n in (3, 1)]
    device.check(model, *inputs, constants=constants)
    if device.flag != "reference":
        assert steps_of(device.inspect(device.save(model, constants=constants))).count("map") == 1


def test_a_sum_that_is_normed_keeps_its_rows_contiguous(cpu):
    model = """g (float[2, 40, 64] x) => (float[2, 40, 64] y, float[2, 40, 64] sum) {
        turned = Transpose<perm = [0, 2, 1]>(x)
        mixed = MatMul(turned, weights)
        back = Transpose<perm = [0, 2, 1]>(mixed)
        sum = Add(x, back)
        y = LayerNormalization(sum, gains)
    }"""
    random = np.random.default_rng(0)
    constants = {"weights": random.random((40, 40), "f4"), "gains": random.random(64, "f4")}
    cpu.check(model, {"x": random.random((2, 40, 64), np.float32)}, constants=constants)
    assert "[2, 64, 40]" not in cpu.inspect(cpu.save(model, constants=constants))


def test_projections_merge_though_one_goes_to_an_rms_norm(cpu):
    model = """g (float[5, 16] x) => (float[5, 5] y) {
        query = MatMul(x, first)
        squares = Mul(query, query)
        mean = ReduceMean(squares, last)
        normed = Div(query, mean)
        key = MatMul(x, second)
        turned = Transpose(key)
        y = MatMul(normed, turned)
    }"""
    first, second, x = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32)
    constants = {"first": first, "second": second, "last": np.int64([-1])}
    cpu.check(model, {"x": x[:5]}, constants=constants)
    assert steps_of(cpu.inspect(cpu.save(model, constants=constants))).count("matmul") == 2


@pytest.mark.parametrize("size", ["3, 20", "N, L"])
def test_sequence_first_layers_copy_nothing(device, size):
    """As torch.nn.MultiheadAttention has them."""
    model = f"""g (float[{size}, 16] x) => (float[{size}, 16] y) {{
        steps = Transpose<perm = [1, 0, 2]>(x)
        projected = MatMul(steps, first)
        heads = Reshape(projected, by_head)
        queries = Transpose<perm = [1, 2, 0, 3]>(heads)
        keys = Transpose<perm = [1, 2, 3, 0]>(heads)
        scores = MatMul(queries, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, queries)
        by_step = Transpose<perm = [2, 0, 1, 3]>(mixed)
        joined = Reshape(by_step, whole)
        result = MatMul(joined, second)
        back = Transpose<perm = [1, 0, 2]>(result)
        y = Add(x, back)
    }}"""
    random = np.random.default_rng(0)
    first, second = random.standard_normal((2, 16, 16), np.float32) / 4
    constants = {"first": first, "second": second}
    constants |= {"by_head": np.int64([0, 0, 2, 8]), "whole": np.int64([0, 0, 16])}
    device.check(model, {"x": random.standard_normal((3, 20, 16), "f4")}, constants=constants)
    if device.flag == "cpu":
        steps = steps_of(device.inspect(device.save(model, constants=constants)))
        assert steps == ["matmul", "attention", "matmul"]


def test_attention_with_one_head_is_projected_where_it_lies(cpu):
    model = """g (float[3, 20, 16] x) => (float[3, 20, 16] y) {
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        y = MatMul(mixed, first)
    }"""
    random = np.random.default_rng(0)
    constants = {"first": random.random((16, 16), np.float32)}
    cpu.check(model, {"x": random.random((3, 20, 16), np.float32)}, constants=constants)
    assert steps_of(cpu.inspect(cpu.save(model, constants=constants))) == ["attention", "matmul"]


def test_many_small_products_with_vectors_are_a_map(device):
    model = """g (float[300, 24, 9] a, float[300, 9, 1] b) => (float[300, 24, 1] y) {
        y = MatMul(a, b) }"""
    random = np.random.default_rng(0)
    device.check(
        model, {"a": random.random((300, 24, 9), "f4"), "b": random.random((300, 9, 1), "f4")}
    )
    if device.flag != "reference":
        assert steps_of(device.inspect(model)) == ["map"]


def test_swapped_rows_are_copied_before_a_product_that_is_a_result(cpu):
    model = """g (float[8, 64, 32] x) => (float[64, 8, 256] y) {
        steps = Transpose<perm = [1, 0, 2]>(x)
        product = MatMul(steps, weights)
        y = Relu(product) }"""
    constants = {"weights": np.ones((32, 256), np.float32)}
    assert steps_of(cpu.inspect(model, constants=constants)) == ["map", "matmul"]


def test_a_rolled_norm_that_is_read_transposed_keeps_its_statistics(cpu):
    model = f"""g (float[2, 6, 10, 48] x) => (float[2, 48, 6, 10] turned) {{
        {ROLL} turned = Transpose<perm = [0, 3, 1, 2]>(y) }}"""
    constants = {"gains": np.ones(48, "f4"), "rows": np.int64([2, 4]), "columns": np.int64([3, 7])}
    assert steps_of(cpu.inspect(model, constants=constants)) == ["map", "map"]


def test_a_resize_between_convolutions_stays_channels_last(cpu):
    model = """g (float[1, 8, 20, 20] x) => (float[1, 16, 40, 40] y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, first)
        larger = Resize<mode = "linear">(features, , scales)
        y = Conv(larger, second)
    }"""
    random = np.random.default_rng(0)
    constants = {
        "first": random.random((24, 8, 3, 3), np.float32),
        "second": random.random((16, 24, 1, 1), np.float32),
        "scales": np.float32([1, 1, 2, 2]),
    }
    cpu.check(model, {"x": random.random((1, 8, 20, 20), np.float32)}, constants=constants)
    assert "[1, 24, 40, 40]" not in cpu.inspect(cpu.save(model, constants=constants))


def test_a_softmax_that_is_read_at_two_places_takes_its_powers_once(cpu):
    model = """g (float[64, 256] x) => (float[64, 256] y) {
        shares = Softmax(x)
        low, high = Split<axis = 1, num_outputs = 2>(shares)
        turned = Concat<axis = 1>(high, low)
        y = Add(shares, turned)
    }"""
    cpu.check(model, {"x": np.random.default_rng(0).random((64, 256), np.float32)})
    assert steps_of(cpu.inspect(model)).count("map") == 2


CACHED_HEADS = """g (float[B, S, 384] x, float[B, 2, P, 32] past_k, float[B, 2, P, 32] past_v)
    => (float[B, 8, S, 32] y, float[B, 2, T, 32] k, float[B, 2, T, 32] v) {
    all = MatMul(x, w)   split = Reshape(all, heads)
    turned = Transpose <perm = [0, 2, 1, 3]> (split)
    q, new_k, new_v = Split <axis = 1> (turned, counts)
    k = Concat <axis = 2> (past_k, new_k)   v = Concat <axis = 2> (past_v, new_v)
    y = Attention(q, k, v) }"""


@pytest.mark.parametrize("device", ["cpu", "twin", GPU], indirect=True)
def test_a_cache_is_written_once(device):
    random = np.random.default_rng(0)
    constants = {"w": random.normal(0, 0.03, (384, 384)).astype("f")}
    constants |= {"heads": np.int64([0, 0, 12, 32]), "counts": np.int64([8, 2, 2])}
    inputs = {name: random.normal(size=(2, 2, 5, 32)).astype("f") for name in ("past_k", "past_v")}
    inputs["x"] = random.normal(size=(2, 3, 384)).astype("f")
    options = {"constants": constants, "opset": 23, "env": {"TENON_CUDA_TUNE": "0"}}
    options["flags"] = ["--precision=fp16"] * (device.flag == "cuda")
    device.check(CACHED_HEADS, inputs, **options, atol=5e-3 if options["flags"] else None)
    plan = device.inspect(CACHED_HEADS, **options)
    assert len(re.findall(r"  map .*S \+ P", plan)) == (1 if device.flag == "cuda" else 2)


def test_shared_heads_are_converted_without_their_repeats(cpu):
    model = """g (float16[B, 8, S, 32] q, float16[B, 2, T, 32] k, float16[B, 2, T, 32] v)
        => (float16[B, 8, S, 32] y) { y = Attention(q, k, v) }"""
    random = np.random.default_rng(0)
    shapes = {"q": (2, 8, 3, 32), "k": (2, 2, 9, 32), "v": (2, 2, 9, 32)}
    cpu.check(model, {k: random.normal(size=s).astype("e") for k, s in shapes.items()}, opset=23)
    assert cpu.inspect(model, opset=23).count("map       float32[B, 2, T, 32]") == 2
