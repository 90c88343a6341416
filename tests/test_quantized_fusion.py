"""What lies between quantised products joins them, and gives the standard's very codes."""

import re

import numpy as np
import pytest

from support import as_model, expected_outputs
from support.codes import E4M3, check_exactly, forms, powers, rng, small

UNTUNED = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
FP16 = ["--precision=fp16"]


def steps(plan):
    return re.findall(r"^ +\d+  (\w+) ", plan[plan.index("in each run") :], re.MULTILINE)


def codes(dtype, *shape):
    return rng.integers(0, 256, shape).astype(np.uint8).view(dtype)


def requantised(name, x, number):
    return f"""{name}q = QuantizeLinear({x}, s{number}, z{number})
        {name} = DequantizeLinear({name}q, s{number}, z{number})"""


def quantizers(dtype, *pairs):
    scales = {f"s{i}": np.float32(scale) for i, (scale, _) in enumerate(pairs)}
    return scales | {f"z{i}": np.array(zero, dtype) for i, (_, zero) in enumerate(pairs)}


# ---- Activations ----


@pytest.mark.parametrize("flags", [[], FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("label", ["mma", "teams", "prompt", "streaming"])
@pytest.mark.parametrize(
    ("dtype", "zeros"), [(np.int8, (-6, -128, -117)), (np.uint8, (131, 0, 10))]
)
def test_an_activation_of_codes_is_a_table(cuda, label, dtype, zeros, flags):
    """SiLU, as ONNX Runtime quantises it. A table is exact at any precision."""
    rows = 8 if label == "streaming" else 70
    model = f"""g (int8[{rows}, 48] x) => ({np.dtype(dtype).name}[{rows}, 64] y) {{
        xd = DequantizeLinear(x, one)   wd = DequantizeLinear(w, eighth)
        p = MatMul(xd, wd)              {requantised("a", "p", 0)}
        gate = Sigmoid(a)               {requantised("b", "gate", 1)}
        silu = Mul(a, b)                y = QuantizeLinear(silu, s2, z2) }}"""
    constants = {"one": np.float32(1), "eighth": np.float32(1 / 8), "w": small(np.int8, 48, 64)}
    constants |= quantizers(dtype, *zip((1 / 16, 1 / 255, 0.0317), zeros, strict=True))
    dump = cuda.new_path("kernels")
    env, inputs = forms(label) | {"TENON_DUMP": str(dump)}, {"x": small(np.int8, rows, 48)}
    plan = check_exactly(cuda, model, inputs, constants, label, env=env, flags=flags)
    assert steps(plan) == ["matmul"]
    assert not any("_exp(" in source.read_text() for source in dump.glob("*.cu"))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "nodes",
    [
        "f = Tanh(a)",
        f"e = Exp(a)  {requantised('b', 'e', 2)}  f = Sub(b, a)",
        f"t = Transpose(a)  e = Erf(t)  {requantised('b', 'e', 2)}  u = Transpose(b) f = Mul(u, a)",
        f"t = Transpose(a)  e = Erf(t)  {requantised('b', 'e', 2)}  f = Mul(b, a)",
        "f = Relu(a)",
        "f = Neg(a)",
    ],
    ids=["one", "two ways", "turned and back", "two places", "clamp", "cheap"],
)
def test_a_function_of_a_code_is_right_for_each(device, nodes, dtype):
    kind = np.dtype(dtype).name
    model = f"""g ({kind}[16, 16] x) => ({kind}[16, 16] y) {{
        a = DequantizeLinear(x, s0, z0)   {nodes}   y = QuantizeLinear(f, s1, z1) }}"""
    same = "Relu" in nodes
    constants = quantizers(dtype, (0.0213, 99), (0.0213 if same else 0.0171, 99), (0.0377, 30))
    inputs = {"x": np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)}
    check_exactly(device, model, inputs, constants)


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Min(x, one)   y = Sub(one, f)",
        "f = Greater(x, one)   g = Cast <to = 2> (f)   y = Sub(one, g)",
        "f = Max(x, one)   y = Min(f, x)",
    ],
)
def test_arithmetic_on_bytes_that_looks_like_a_clamp(device, nodes):
    model = f"g (uint8[256] x) => (uint8[256] y) {{ {nodes} }}"
    check_exactly(device, model, {"x": np.arange(256, dtype=np.uint8)}, {"one": np.uint8(1)})


@pytest.mark.parametrize("weights", [np.int8, E4M3])
@pytest.mark.parametrize(
    "activation",
    [
        "g = HardSigmoid <alpha = 0.25> (p)   f = Mul(p, g)",
        "a = Abs(p)   b = Neg(p)   c = Floor(b)   f = Add(a, c)",
    ],
)
def test_an_activation_that_reads_a_product_twice_is_its_epilogue(cuda, activation, weights):
    model = f"""g (float[40, 32] x) => (float[40, 32] y) {{
        {requantised("xd", "x", 0)}   wd = DequantizeLinear(w, s0)
        p = MatMul(xd, wd)   {activation}   {requantised("h", "f", 1)}   y = MatMul(h, wd) }}"""
    constants = {"w": small(weights, 32, 32)} | quantizers(weights, (0.5, 0), (2, 0))
    if weights == E4M3:
        constants["w"] = rng.integers(-1, 2, (32, 32)).astype(E4M3)
        constants["s1"] = np.float32(256)
    inputs = {"x": small("f", 40, 32)}
    plan = check_exactly(cuda, model, inputs, constants, env=UNTUNED, flags=FP16)
    assert steps(plan) == ["map", "matmul", "matmul"]


def test_the_same_quantiser_again_is_no_step(cuda):
    model = f"""g (int8[2, 64, 6, 5] x) => (float[2, 16, 6, 5] y) {{
        xd = DequantizeLinear(x, s0, z0)   wd = DequantizeLinear(w, one)
        c = Conv(xd, wd)                   {requantised("a", "c", 1)}
        left, right = Split <axis = 1, num_outputs = 2> (a)
        {requantised("b", "right", 1)}     vd = DequantizeLinear(v, one)
        y = Conv <pads = [1, 1, 1, 1]> (b, vd) }}"""
    constants = {"w": small(np.int8, 64, 64, 1, 1), "v": small(np.int8, 16, 32, 3, 3)}
    constants |= {"one": np.float32(1)} | quantizers(np.int8, (0.25, 1), (0.5, -9))
    inputs = {"x": small(np.int8, 2, 64, 6, 5)}
    for label in "mma", "teams", "prompt":
        plan = check_exactly(cuda, model, inputs, constants, label, env=forms(label))
        assert steps(plan) == ["map", "matmul", "conv", "map"]


# ---- Convolutions ----


def two_convolutions(image, channels, kernel, attributes, dtype, zero, groups=1):
    """The second reads what the first one's epilogue writes."""
    filters = channels if groups > 1 else 16
    model = f"""g (int8[N, 16, {image}] x) => (float[N, {filters}, A, B] y) {{
        xd = DequantizeLinear(x, one)   wd = DequantizeLinear(w, one)
        c = Conv(xd, wd)                {requantised("a", "c", 0)}
        vd = DequantizeLinear <axis = 0> (v, sv)
        y = Conv <group = {groups}, {attributes}> (a, vd, bias) }}"""
    constants = {"one": np.float32(1), "w": small(np.int8, channels, 16, 1, 1)}
    constants |= {"v": codes(np.int8, filters, channels // groups, *kernel), "sv": powers(filters)}
    return model, constants | {"bias": small("f", filters)} | quantizers(dtype, (0.25, zero))


@pytest.mark.parametrize("label", ["mma", "teams", "halo"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3, 3), "pads = [1, 1, 1, 1]"),
        ((3, 3), "pads = [1, 0, 2, 1], strides = [2, 2]"),
        ((5, 2), "pads = [4, 3, 3, 4], dilations = [2, 3]"),
        ((1, 2), "pads = [2, 3, 1, 0]"),
    ],
)
def test_padding_with_a_zero_point_needs_no_copy(cuda, label, kernel, attributes):
    model, constants = two_convolutions("H, W", 32, kernel, attributes, np.int8, -37)
    for image in (9, 12), (2, 2):
        inputs = {"x": small(np.int8, 2, 16, *image)}
        plan = check_exactly(cuda, model, inputs, constants, env=forms(label))
    assert steps(plan) == ["map", "matmul", "conv", "map"]


def test_padding_where_pixels_are_joined(cuda):
    model, constants = two_convolutions("6, 8", 16, (3, 3), "pads = [1, 1, 1, 1]", np.uint8, 77)
    check_exactly(cuda, model, {"x": small(np.int8, 3, 16, 6, 8)}, constants, env=forms("teams"))


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -128), (np.int8, 21), (np.uint8, 99)])
@pytest.mark.parametrize(
    ("channels", "lanes", "kernel", "stride"),
    [(32, 8, 3, 1), (32, 4, 5, 2), (10, 2, 3, 2), (9, 1, 3, 1)],
)
def test_a_depthwise_convolution_reads_codes(cuda, channels, lanes, kernel, stride, dtype, zero):
    attributes = f"pads = [1, 2, 2, 1], strides = [{stride}, {stride}]"
    model, constants = two_convolutions(
        "9, 7", channels, (kernel, kernel), attributes, dtype, zero, groups=channels
    )
    inputs, label = {"x": small(np.int8, 2, 16, 9, 7)}, f"of {lanes} channels"
    plan = check_exactly(cuda, model, inputs, constants, env=forms(label))
    assert "int8 x int8 by depthwise" in plan
    assert steps(plan) == ["map", "matmul", "conv", "map"]


def test_what_a_widened_convolution_reads_is_dequantised_where_it_is_made(cuda):
    model, constants = two_convolutions("9, 7", 16, (5, 5), "pads = [2, 2, 2, 2]", np.int8, 3, 16)
    plan = check_exactly(cuda, model, {"x": small(np.int8, 2, 16, 9, 7)}, constants, env=UNTUNED)
    assert "widened" in plan
    plan = cuda.inspect(model, constants=constants, env=UNTUNED, flags=FP16)
    assert steps(plan) == ["map", "matmul", "conv", "map"]


@pytest.mark.parametrize(
    ("rows", "depth", "width", "count"),
    [(130, 24, 40, 1), (131, 24, 40, 2), (130, 24, 600, 2), (8192, 16, 24, 1), (8194, 32, 16, 1)],
)
def test_short_rows_are_joined(cuda, rows, depth, width, count):
    """An odd number of them is padded instead, and so are those for many weights."""
    model = f"""g (int8[{rows}, {depth}] x, int8[{rows}, {width}] skip)
        => (int8[{rows}, {width}] y) {{
        xd = DequantizeLinear(x, s0, z0)   wd = DequantizeLinear(w, sw)   p = Gemm(xd, wd, bias)
        kept = DequantizeLinear(skip, s0, z0)   sum = Add(p, kept)
        y = QuantizeLinear(sum, s1, z1) }}"""
    constants = {"w": small(np.int8, depth, width), "sw": powers(width), "bias": small("f", width)}
    constants |= quantizers(np.int8, (0.5, 2), (0.25, -4))
    inputs = {"x": small(np.int8, rows, depth), "skip": small(np.int8, rows, width)}
    plan = check_exactly(cuda, model, inputs, constants, env=forms("teams"))
    assert len(steps(plan)) == count or "sm_90" not in plan


# ---- Maps ----


@pytest.mark.parametrize("flags", [[], FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.int8, -7), (np.uint8, 130)])
def test_a_quantiser_rounds_and_saturates(cuda, dtype, zero, flags):
    x = np.arange(-1024, 1024, dtype=np.float32) / 8
    x[:6] = np.inf, -np.inf, 3e38, -3e38, 2**23 + 2, -(2**22) - 1
    model = (
        f"g (float[2048] x) => ({np.dtype(dtype).name}[2048] y) {{ y = QuantizeLinear(x,s0,z0) }}"
    )
    y = cuda.run(model, {"x": x}, constants=quantizers(dtype, (0.5, zero)), flags=flags)["y"]
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint(x.astype("d") * 2) + zero, limits.min, limits.max)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("flags", [[], FP16, [*FP16, "--keep-fp32=*"]], ids=str)
def test_a_quantiser_takes_halves_to_even_before_its_zero_point(cuda, flags):
    model = f"g (float[256] x) => (float[256] y) {{ {requantised('y', 'x', 0)} }}"
    halves = np.arange(-120, 136, dtype=np.float32) / 2
    x = np.where(np.arange(256) == 9, np.nan, halves * 0.75).astype("f")
    y = cuda.run(model, {"x": x}, constants=quantizers(np.int8, (0.75, -7)), flags=flags)["y"]
    np.testing.assert_array_equal(y, np.where(np.isnan(x), 7, np.rint(halves)) * 0.75)


@pytest.mark.parametrize("flags", [[], FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("rows", [16, 33, 16384])
def test_a_concatenation_of_codes_with_several_scales(cuda, rows, flags):
    model = f"""g (int8[{rows}, 32] a, int8[{rows}, 64] b) => (int8[{rows}, 128] y) {{
        ad = DequantizeLinear(a, s0, z0)   bd = DequantizeLinear(b, s1, z1)
        all = Concat <axis = 1> (ad, bd, ad)   y = QuantizeLinear(all, s2, z2) }}"""
    inputs = {"a": codes(np.int8, rows, 32), "b": codes(np.int8, rows, 64)}
    constants = quantizers(np.int8, (0.5, 3), (0.125, -100), (0.5, -11))
    check_exactly(cuda, model, inputs, constants, flags=flags)


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 5), (np.int8, -7)])
@pytest.mark.parametrize("channels", [4, 32])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]",
        "kernel_shape = [2, 2], dilations = [1, 10], pads = [0, 4, 0, 4]",
        "kernel_shape = [2, 3]",
    ],
    ids=["padded", "some windows empty", "unpadded"],
)
@pytest.mark.parametrize("last", ["QuantizeLinear(back, s0, z0)", "Identity(back)"])
def test_a_pool_of_codes_with_channels_last(cuda, last, window, channels, dtype, zero):
    kind = np.dtype(dtype).name
    result = kind if "Quantize" in last else "float"
    model = f"""g ({kind}[2, 9, 7, {channels}] x) => ({result}[2, H, W, {channels}] y) {{
        xd = DequantizeLinear(x, s0, z0)   image = Transpose <perm = [0, 3, 1, 2]> (xd)
        pool = MaxPool <{window}> (image)  back = Transpose <perm = [0, 2, 3, 1]> (pool)
        y = {last} }}"""
    path = cuda.save(model, constants=quantizers(dtype, (0.3, zero)))
    inputs, dump = {"x": codes(dtype, 2, 9, 7, channels)}, cuda.new_path("kernels")
    found = cuda.run(path, inputs, env={"TENON_DUMP": str(dump)})["y"]
    np.testing.assert_array_equal(found, cuda.run(path, inputs, flags=["--no-optimize"])["y"])
    assert any("signed_pairs" in source.read_text() for source in dump.glob("*.cu"))


def test_a_dynamic_quantiser_finds_its_scale_and_zero_point_in_one_step(cuda):
    model = """g (float[400, 256] x) => (float[400, 256] y) {
        q, s, z = DynamicQuantizeLinear(x)   y = DequantizeLinear(q, s, z) }"""
    inputs = {"x": rng.normal(1, 2, (400, 256)).astype("f")}
    assert steps(check_exactly(cuda, model, inputs, {})) == ["map", "map", "map"]


@pytest.mark.parametrize("columns", [(), (48,)], ids=["per tensor", "per column"])
@pytest.mark.parametrize("weights", [np.int8, np.uint8])
def test_the_products_of_a_dynamic_quantiser_are_one(device, weights, columns):
    """As ONNX Runtime writes attention's projections."""
    nodes, constants = "", {"rows": np.int64([0])}
    for name in "abc":
        nodes += f"""{name}i = MatMulInteger(q, {name}w, z, {name}z)
            {name}f = Cast <to = 1> ({name}i)
            {name}t = Mul(s, {name}s)   {name}p = Mul({name}f, {name}t)
            {name}b = Add({name}p, {name}shift)   {name} = ReduceMax({name}b, rows)
            """
        zero = 128 * (weights == np.uint8)
        constants |= {
            f"{name}w": small(weights, 256, 48, around=zero),
            f"{name}s": powers(*columns),
        }
        constants[f"{name}z"] = np.asarray(small(weights, *columns, around=zero) * bool(zero))
        constants[f"{name}shift"] = small("f", 48)
    model = f"""g (float[200, 256] x) => (float[1, 48] a, float[1, 48] b, float[1, 48] c) {{
        q, s, z = DynamicQuantizeLinear(x)   {nodes} }}"""
    x = rng.integers(-55, 201, (200, 256)).astype("f") / 4
    plan = check_exactly(device, model, {"x": x}, constants, env=UNTUNED)
    if device.name in ("twin", "cuda"):
        assert steps(plan).count("matmul") == 1
        dump = device.new_path("kernels")
        env = UNTUNED | {"TENON_DUMP": str(dump)}
        narrow = device.inspect(model, constants=constants, env=env, flags=FP16)
        assert not any("tn_truncate" in source.read_text() for source in dump.glob("matmul*.cu"))
        assert "matmul    float16[1, 200, 144] from uint8 x int8" in narrow


def dynamic_products(kinds, ending):
    """Each result is p0, p1 and so on, and `ending` makes y0, y1 and so on of it."""
    nodes, constants = "", {"ws": np.float32(0.5), "shift": small("f", 32), "g": np.ones(32, "f")}
    for i, kind in enumerate(kinds):
        nodes += f"""i{i} = MatMulInteger(q, w{i}, z)   f{i} = Cast <to = 1> (i{i})
            m{i} = Mul(f{i}, t)   p{i} = Add(m{i}, shift)   {ending.format(i=i)}\n"""
        constants[f"w{i}"] = rng.integers(0, 128, (256, 32)).astype(kind)
    results = ", ".join(f"float[8, 32] y{i}" for i in range(len(kinds)))
    model = f"""g (float[8, 256] x) => ({results}) {{
        q, s, z = DynamicQuantizeLinear(x)   t = Mul(s, ws)   {nodes} }}"""
    return as_model(model, constants=constants)


@pytest.mark.parametrize("kinds", [[np.int8, np.uint8, np.int8], [np.int8] * 40], ids=len)
def test_siblings_stay_apart_sooner_than_lose_their_codes(cuda, kinds):
    model = dynamic_products(kinds, "y{i} = LayerNormalization(p{i}, g)")
    assert "widened" not in cuda.inspect(model, env=UNTUNED, flags=FP16)


@pytest.mark.parametrize("kept", ["m0,p0", "p0", "*0"])
def test_a_dynamic_product_is_kept_in_float32_when_asked(device, kept):
    model = dynamic_products([np.int8], "y{i} = LayerNormalization(p{i}, g)")
    inputs = {"x": rng.integers(-55, 201, (8, 256)).astype("f") * 64}
    inputs["x"][0, :2] = -55 * 64, 200 * 64
    [expected] = expected_outputs(model, inputs, "reference")
    flags = [*FP16, f"--keep-fp32={kept}"]
    found = device.run(model, inputs, env=UNTUNED, flags=flags)["y0"]
    np.testing.assert_allclose(found, expected, atol=4e-3)


@pytest.mark.parametrize("shape", [(70001,), (3, 131, 401)])
def test_two_reduces_of_the_same_elements_share_a_sweep(device, shape):
    axes = ", ".join("ABC"[: len(shape)])
    model = f"""g (float[{axes}] x) => (float low, float high, float sum) {{
        low = ReduceMin <keepdims = 0> (x)   sum = ReduceSum <keepdims = 0> (x)
        high = ReduceMax <keepdims = 0> (x) }}"""
    x, flags = small("f", *shape), [f"--shape=x:{'x'.join(map(str, shape))}"]
    x.flat[[-1, 5]] = -9, 11
    plan = check_exactly(device, model, {"x": x}, {}, flags=flags)
    assert re.search(r"float32\[\d+, (1, )*2\]", plan) or device.name == "reference"


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_dynamic_scale_stays_float32(device, size):
    model = """g (float[2, 4] x) => (uint8[2, 4] q, float s, uint8 z) {
        q, s, z = DynamicQuantizeLinear(x) }"""
    x = np.float32([[-55, 200, 3, 17], [0, -9, 120, 64]])
    found = device.run(model, {"x": x * np.float32(size)}, flags=FP16)
    np.testing.assert_array_equal(found["q"], x + 55)
    assert found["z"] == 55 and found["s"] == pytest.approx(size, rel=1e-6)


# ---- Attention ----


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -3), (E4M3, 0)])
@pytest.mark.parametrize(
    ("label", "queries", "keys"), [("", 37, 50), ("", 1, 700), ("pipeline", 200, 130)]
)
def test_attention_quantises_its_results(cuda, label, queries, keys, dtype, zero, precision):
    heads = 140 if label and cuda.name == "cuda" else 2  # a job for each multiprocessor

    def attention(ending):
        return f"""g (float[{heads}, {queries}, 64] q, float[{heads}, 64, {keys}] k,
            float[{heads}, {keys}, 64] v) => (float[{heads}, {queries}, 64] y) {{
            scores = MatMul(q, k)   weights = Softmax(scores)   mixed = MatMul(weights, v)
            {ending} }}"""

    constants = quantizers(dtype, (2**-6, zero))
    shapes = {"q": (queries, 64), "k": (64, keys), "v": (keys, 64)}
    inputs = {
        name: rng.normal(0, 0.7, (heads, *shape)).astype("f") for name, shape in shapes.items()
    }
    settings = {"env": forms(label) if label else UNTUNED, "flags": [f"--precision={precision}"]}
    model = as_model(attention(requantised("y", "mixed", 0)), constants=constants)
    plan = cuda.inspect(model, **settings)
    assert f"attention {np.dtype(dtype).name}[" in plan
    assert label in plan or "sm_90" not in plan

    mixed = cuda.run(attention("y = Identity(mixed)"), inputs, **settings)["y"]
    alone = f"g (float[A, B, C] x) => (float[A, B, C] y) {{ {requantised('y', 'x', 0)} }}"
    [expected] = expected_outputs(as_model(alone, constants=constants), {"x": mixed}, "reference")
    np.testing.assert_array_equal(cuda.run(model, inputs, **settings)["y"], expected)
