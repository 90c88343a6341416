"""Matmuls that unpack weights of 8 bits, of 4 bits from a table, or in blocks of 16."""

import ml_dtypes
import numpy as np
import pytest

from support import as_model, tenon
from support.codes import E4M3, check_exactly, forms, powers, rng, small
from support.command import TWIN
from support.devices import without_twin
from support.tilings import RETUNED

HEADER = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>\n'
E2M1 = ml_dtypes.float4_e2m1fn
REALS = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# The type of the codes, whether they have zero points, and what the plan calls them.
KINDS = {
    "int8": (np.int8, False, "8 bits in"),
    "uint8": (np.uint8, True, "8 bits in"),
    "fp8": (E4M3, False, "8 bits of floats in"),
    "fp4": (E2M1, False, "4 bits from a table in"),
    "int4": (ml_dtypes.int4, True, "4 bits in"),
}
DEPTH, WIDTH = 416, 165  # enough weights to be packed


def any_codes(dtype, *shape):
    bits = rng.integers(0, 16 if "4" in np.dtype(dtype).name[:6] else 256, shape, np.uint8)
    return np.where(np.isnan(bits.view(dtype).astype("f")), 0, bits).view(dtype)


def product(kind, real, rows, depth, block, width=WIDTH):
    dtype, has_zeros, _ = KINDS[kind]
    model = f"""{HEADER} g ({real}[{rows}, {depth}] x) => (float[{rows}, {width}] y) {{
        wd = DequantizeLinear <axis = 0, block_size = {block}> (w, s{", z" * has_zeros})
        p = MatMul(x, wd)   y = Cast <to = 1> (p) }}"""
    blocks = -(-depth // block)
    constants = {
        "w": any_codes(dtype, depth, width),
        "s": powers(blocks, width).astype(REALS[real]),
    }
    return model, constants | ({"z": any_codes(dtype, blocks, width)} if has_zeros else {})


def weights_of(constants, block):
    w, s, z = (constants.get(name, np.zeros_like(constants["s"])).astype("d") for name in "wsz")
    return (w - z.repeat(block, 0)[: len(w)]) * s.repeat(block, 0)[: len(w)]


def check_product(device, kind, real, rows, depth, block, label, env):
    """Each row picks a few weights, so that its sums are exact."""
    model, constants = product(kind, real, rows, depth, block)
    x = np.zeros((rows, depth))
    for row in x:
        row[rng.integers(0, depth, 1 if kind == "fp8" else 24)] = rng.choice([-1, 1])
    plan = device.inspect(model, constants=constants, env=env)
    assert f"x {KINDS[kind][2]} groups of" in plan
    assert label in plan or (device.name == "cuda" and "sm_90" not in plan)
    y = device.run(model, {"x": x.astype(REALS[real])}, constants=constants, env=env)["y"]
    expected = (x @ weights_of(constants, block)).astype(REALS[real])
    np.testing.assert_array_equal(y.astype(REALS[real]).astype("f"), expected.astype("f"))


@pytest.mark.parametrize(
    ("label", "kind", "real", "rows", "depth", "block"),
    [
        ("8x32 split 8", "int8", "float16", 8, 1120, 32),
        ("8x32 split 8 warps 24", "int8", "bfloat16", 7, 512, 128),
        ("8x32 split 4", "uint8", "float16", 8, 400, 16),
        ("8x32 split 16 warps 32", "int4", "float16", 8, 400, 16),
        ("16x32", "uint8", "bfloat16", 11, 448, 64),
        ("16x32", "fp8", "float16", 16, 512, 128),
        ("16x32", "fp4", "float", 11, 410, 16),
        ("32x32", "fp8", "float", 20, 416, 32),
        ("32x32", "int8", "float", 20, 416, 416),
        ("64x128 split 2", "fp4", "bfloat16", 70, 512, 128),
        ("staged bytes 1", "int8", "float16", 1, 4224, 128),
        ("staged bytes 8", "uint8", "bfloat16", 8, 432, 16),
        ("staged bytes 11", "fp8", "bfloat16", 11, 448, 64),
        ("staged nibbles 2", "fp4", "float16", 2, 4128, 32),
        ("staged nibbles 2", "int4", "float16", 2, 432, 16),
        ("unpacking 32x64", "int8", "float16", 70, 1696, 32),
        ("unpacking 48x128", "uint8", "bfloat16", 50, 400, 16),
        ("unpacking 48x128", "uint8", "float16", 50, 448, 64),
        ("unpacking 256x128", "fp8", "float16", 200, 512, 128),
        ("unpacking 64x192", "fp8", "bfloat16", 40, 416, 32),
        ("unpacking 144x256", "fp4", "float16", 100, 400, 16),
        ("unpacking 32x64", "fp4", "bfloat16", 20, 512, 128),
        ("unpacking 32x256", "int4", "float16", 20, 400, 16),
    ],
)
def test_gpu_kernels(cuda, label, kind, real, rows, depth, block):
    check_product(cuda, kind, real, rows, depth, block, label, forms(label))


@pytest.mark.parametrize("kind", ["int8", "uint8", "fp4", "int4"])
@pytest.mark.parametrize(
    ("rows", "depth", "block"), [(1, 400, 16), (2, 512, 128), (7, 416, 32), (60, 410, 32)]
)
def test_cpu_kernels(cpu, isa, kind, rows, depth, block):
    check_product(cpu, kind, "float16" if kind == "uint8" else "float", rows, depth, block, "", isa)


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_takes_any_number_of_rows(cuda, kind):
    model, constants = product(kind, "float", "N", DEPTH, 16)
    env = {"TENON_CUDA_ONLY": "cuBLASLt", "TENON_CUDA_TUNE": "0"}
    env |= {"TENON_CUBLASLT": str(TWIN)} if cuda.name == "twin" else {}
    options = {"constants": constants, "env": env, "flags": ["--precision=fp16"]}
    assert "groups of 16 by cuBLASLt" in cuda.inspect(model, **options)
    y = cuda.run(model, {"x": np.eye(DEPTH, dtype="f")[::9]}, **options)["y"]
    np.testing.assert_array_equal(y, weights_of(constants, 16)[::9])


@pytest.mark.parametrize(
    ("label", "kind", "real", "rows", "joined"),
    [
        ("8x32 split 8", "int4", "float", 3, False),
        ("diagonal nibbles 2", "int4", "float16", 2, True),
        ("staged bytes 5", "int8", "bfloat16", 5, False),
        ("unpacking 32x64", "fp4", "float16", 20, True),
        ("unpacking 32x256", "int4", "float16", 20, False),
        ("cuBLASLt", "int8", "float16", "N", True),
    ],
)
def test_a_gated_unit_is_one_matmul(cuda, label, kind, real, rows, joined):
    width, dtype = 168, KINDS[kind][0]
    nodes = "p = MatMul(x, wd)   gate = Add(p, bias)   up = MatMul(x, vd)"
    if joined:
        nodes = "both = Concat <axis = 1> (vd, wd)   p = Gemm(x, both, twice)"
        nodes += " up, gate = Split <axis = 1, num_outputs = 2> (p)"
    model = f"""{HEADER} g ({real}[{rows}, {DEPTH}] x) => ({real}[{rows}, {width}] y) {{
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s)
        vd = DequantizeLinear <axis = 0, block_size = 32> (v, t)
        {nodes}   open = Relu(gate)   y = Mul(open, up) }}"""
    constants = {name: small(dtype, DEPTH, width) for name in "wv"}
    constants |= {name: powers(DEPTH // 32, width).astype(REALS[real]) for name in "st"}
    bias = small("d", width)
    constants |= {
        "bias": bias.astype(REALS[real]),
        "twice": np.r_[0 * bias, bias].astype(REALS[real]),
    }
    env = forms(label) | ({"TENON_CUBLASLT": str(TWIN)} if cuda.name == "twin" else {})
    plan = cuda.inspect(model, constants=constants, env=env)
    assert "; 1 in each run" in plan and (label in plan or "sm_90" not in plan)
    x = small("d", 7 if rows == "N" else rows, DEPTH) * (rng.random(DEPTH) < 0.02)
    gate, up = (x @ weights_of({"w": constants[w], "s": constants[s]}, 32) for w, s in ("ws", "vt"))
    expected = np.maximum(gate + bias, 0) * up
    y = cuda.run(model, {"x": x.astype(REALS[real])}, constants=constants, env=env)["y"]
    y = y.view(REALS[real]) if y.itemsize == 2 else y
    np.testing.assert_array_equal(y.astype("f"), expected.astype(REALS[real]).astype("f"))


@pytest.mark.parametrize(
    ("kind", "depth", "block", "reason"),
    [
        ("int8", 64, 32, "too few"),
        ("int8", 400, 8, "not in blocks of 16"),
        ("uint8", 400, 16, "too few"),
        ("fp8", 400, 16, "unpacks no weights of float8_e4m3fn"),
    ],
)
def test_what_stays_wide_says_why(cpu, kind, depth, block, reason):
    model, constants = product(kind, "float", 3, depth, block)
    check_exactly(cpu, model, {"x": np.eye(3, depth, 7, "f")}, constants, reason)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ("d = DequantizeLinear(w, s)  n = Cast <to = 16> (d)  wd = Cast <to = 1> (n)", "rounded"),
        ("wd = Gather(table, picks)", "table spans more"),
    ],
)
def test_what_packing_would_change_stays_wide(cuda, weights, reason):
    model = f"g (float[3, {DEPTH}] x) => (float[3, {WIDTH}] y) {{ {weights}  y = MatMul(x, wd) }}"
    constants = {"w": any_codes(np.int8, DEPTH, WIDTH), "s": np.float32(0.3)}
    constants["table"] = np.r_[rng.normal(0, 1e-3, 15), 6e4].astype("f")
    constants["picks"] = rng.integers(0, 15, (DEPTH, WIDTH), np.int32)
    options = {"constants": constants, "env": {"TENON_CUDA_TUNE": "0"}}
    assert reason in cuda.inspect(model, **options)
    cuda.check(
        model, {"x": np.eye(3, DEPTH, 5, "f")}, **options, rtol=2e-6, atol=0, oracle="reference"
    )


@pytest.mark.parametrize(
    "device", ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_nan_code_spoils_its_column_alone(device):
    model, constants = product("fp8", "float", 2, DEPTH, 32)
    constants["w"][77, 5] = np.nan
    y = device.run(model, {"x": np.ones((2, DEPTH), "f")}, constants=constants, env=forms("8x32"))[
        "y"
    ]
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(WIDTH) == 5, y.shape))


@pytest.mark.parametrize("scale", [1e-5, 1])
@pytest.mark.parametrize("kind", ["int8", "fp8", "fp4"])
def test_rounded_weights_lose_about_what_float16_weights_do(cuda, kind, scale):
    model, constants = product(kind, "float", 32, DEPTH, 32)
    constants["s"] = (rng.uniform(1, 2, constants["s"].shape) * scale).astype("f")
    x, weights = small("f", 32, DEPTH), weights_of(constants, 32)
    options = {"constants": constants, "env": forms("unpacking"), "flags": ["--precision=fp16"]}
    found = cuda.run(model, {"x": x}, **options)["y"]
    rounding = np.linalg.norm(x @ (weights.astype(np.float16) - weights))
    assert np.linalg.norm(found - x @ weights) <= 2.5 * rounding


def bitsandbytes(kind, depth, width, block, names=("y",)):
    sizes = f"K = {depth}, N = {width}, block_size = {block}"
    nodes = [
        f"{y} = com.microsoft.MatMulBnb4 <quant_type = {kind}, {sizes}> (x, w{y}, s{y})"
        for y in names
    ]
    constants = {f"w{y}": rng.integers(0, 256, -(-depth * width // 2), np.uint8) for y in names}
    constants |= {
        f"s{y}": rng.uniform(0.1, 0.2, -(-depth * width // block)).astype("f") for y in names
    }
    return " ".join(nodes), constants


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes_weights_stay_packed_and_keep_float32_s_accuracy(device, kind):
    nodes, constants = bitsandbytes(kind, 448, 160, 64, ("q", "k"))
    model = f"""{HEADER} g (float[N, 448] x) => (float[N, N] y) {{
        {nodes}  t = Transpose(k)  y = MatMul(q, t) }}"""
    env = {"TENON_CUDA_TUNE": "0"}
    inputs = {"x": rng.normal(0, 0.05, (5, 448)).astype("f")}
    device.check(model, inputs, constants=constants, rtol=2e-6, atol=1e-6, env=env)
    plan = device.inspect(model, constants=constants, env=env)
    assert device.name == "reference" or plan.count("4 bits from a table in groups of 64") == 1


@without_twin
def test_bitsandbytes_blocks_run_on_across_rows(device):
    nodes, constants = bitsandbytes(1, 27, 27, 16)
    model = f"{HEADER} g (float[2, N, 27] x) => (float[2, N, 27] y) {{ {nodes} }}"
    device.check(model, {"x": small("f", 2, 3, 27)}, constants=constants)
    inputs = {"x": np.stack([np.eye(27, dtype="f")] * 2)}
    forms = [model, model.replace("block_size", "transB = 0, block_size")]
    turned, plain = (device.run(form, inputs, constants=constants)["y"][0] for form in forms)
    np.testing.assert_array_equal(plain, turned.T)


@without_twin
def test_onnx_runtime_s_matmuls_of_small_floats(device):
    model = f"""{HEADER} g (float16[N, 416] x)
        => (float16[N, 165] a, float16[N, 165] b, float16[N, 165] c) {{
        a = com.microsoft.MatMulBlockQuantizedFp4Weight(x, nibbles, bytes, half, , bias)
        b = com.microsoft.MatMulBlockQuantizedFp8Weight(x, w, s)
        c = com.microsoft.MatMulBlockQuantizedFp8Weight(x, w, s, half, bias) }}"""
    fp4, own, w = any_codes(E2M1, WIDTH, DEPTH), powers(WIDTH, 26), small(E4M3, WIDTH, DEPTH)
    pairs, s, bias = fp4.view("B"), powers(WIDTH, 4), small("e", WIDTH)
    constants = {
        "nibbles": pairs[:, ::2] | pairs[:, 1::2] << 4,
        "bytes": own.astype(E4M3).view("B"),
    }
    constants |= {"half": np.float32(0.5), "bias": bias, "w": w, "s": s}
    x = (rng.integers(-20, 21, (3, DEPTH)) / 16).astype("e")
    wide, rounded = (
        (w.astype("d") * s.repeat(128, 1)[:, :DEPTH]).T,
        (2 * x).astype(E4M3).astype("d") / 2,
    )
    expected = {
        "a": x @ (fp4.astype("d") * own.repeat(16, 1) / 2).T + bias,
        "b": x @ wide,
        "c": rounded @ wide + bias,
    }
    options = {"constants": constants, "env": {"TENON_CUDA_TUNE": "0"}}
    for name, found in device.run(model, {"x": x}, **options).items():
        np.testing.assert_allclose(found, expected[name], rtol=2e-3, atol=4e-3)
    assert device.inspect(model, **options).count("widened") == 2 * (device.name == "cpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("quant_type = 1", "quant_type = 2", "quant_type is 2"),
        ("N = 8", "N = 9", "weights have shape"),
        ("block_size = 16", "block_size = 32", "scales have shape"),
        ("block_size = 16", "block_size = 0", "block_size is 0"),
        ("(x, wy", "(x, sy", "to be uint8"),
    ],
)
def test_bad_bitsandbytes_nodes_are_refused(reference, old, new, message):
    nodes, constants = bitsandbytes(1, 32, 8, 16)
    model = f"{HEADER} g (float[2, 32] x) => (float[2, 8] y) {{ {nodes.replace(old, new)} }}"
    error = reference.tenon("run", reference.save(model, constants=constants), status=2).stderr
    assert message in error and "at node y" in error


@pytest.mark.parametrize("kind", ["int8", "uint8", "fp8", "nf4"])
@pytest.mark.parametrize(
    ("precision", "after", "rows"), [("fp16", "Reciprocal", 1), ("bf16", "Sign", 24)]
)
def test_every_kernel_that_is_timed(cuda, kind, precision, after, rows):
    """The tuner compares each with plain loops, and these epilogues magnify any rounding."""
    model, constants = product(kind.replace("nf4", "fp4"), "float", rows, 512, 32, 128)
    if kind == "nf4":
        nodes, constants = bitsandbytes(1, 512, 128, 64, "p")
        model = f"{HEADER} g (float[{rows}, 512] x) => (y) {{ {nodes} y = Cast <to = 1> (p) }}"
    path = cuda.save(model.replace("Cast <to = 1>", after), constants=constants)
    flags = ["-o", cuda.new_path("model.tenon"), f"--precision={precision}", "--verbose"]
    env = RETUNED | {"TENON_TWIN_ARCH": "90"}
    if cuda.name == "twin":
        env |= {"TENON_CUDA_TILINGS": "1", "TENON_CUDA_SKIP": "warps 16"}
    log = cuda.tenon("build", path, *flags, env=env).stderr
    assert (" nibbles " if kind == "nf4" else " bytes ") in log
    assert "WRONG" not in log
    assert "dropped" not in log


@pytest.mark.parametrize("kind", ["uint8", "fp8", "fp4"])
@pytest.mark.parametrize(
    ("architecture", "real", "rows"),
    [(80, "bfloat16", 1), (90, "float16", 1), (90, "bfloat16", 64)],
)
def test_nvrtc_compiles_them(nvrtc, reference, kind, architecture, real, rows):
    model, constants = product(kind, real, rows, DEPTH, 16)
    env = nvrtc | {"CUDA_VISIBLE_DEVICES": "", "TENON_CUDA_TUNE": "0"}
    path = reference.save(as_model(model, constants=constants))
    result = tenon("inspect", path, f"--arch=sm_{architecture}", env=env)
    assert KINDS[kind][2] in result.stdout and "plain loops" not in result.stdout
    assert "dropped" not in result.stderr


@pytest.mark.parametrize(
    ("bits", "zeros", "real", "depth"),
    [(8, "whole", "float", 1024), (4, "any", "float", 1000), (8, "any", "float16", 1024)],
)
@without_twin
def test_zero_points_that_the_packed_form_cannot_hold(device, bits, zeros, real, depth):
    width, blocks, dtype = 1050, -(-depth // 32), REALS[real]
    model = f"""{HEADER} g ({real}[M, {depth}] x) => ({real}[M, {width}] y) {{
        y = com.microsoft.MatMulNBits <K = {depth}, N = {width}, bits = {bits}, block_size = 32>
            (x, w, s, z, , b) }}"""
    codes = rng.integers(0, 2**bits, (width, blocks, 32), np.uint8)
    points = rng.uniform(-0.1, 1.1, (width, blocks)) * 2**bits
    constants = {
        "w": codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4,
        "s": (rng.uniform(0.02, 0.05, (width, blocks)) / 2**bits).astype(dtype),
        "z": points.clip(0, 255).astype(np.uint8) if zeros == "whole" else points.astype(dtype),
        "b": rng.normal(size=width).astype(dtype),
    }
    weights = (codes - constants["z"].astype("d")[..., None]) * constants["s"][..., None]
    x = rng.normal(0.2, 1, (5, depth)).astype(dtype)
    expected = x @ weights.reshape(width, -1)[:, :depth].T + constants["b"]
    y = device.run(model, {"x": x}, constants=constants)["y"]
    assert np.linalg.norm(y - expected) < (1e-6 if real == "float" else 6e-4) * np.linalg.norm(y)
    is_packed = f"x {bits} bits in groups of 32" in device.inspect(model, constants=constants)
    assert is_packed or device.name == "reference"


@without_twin
def test_a_zero_point_far_from_the_middle_costs_no_accuracy(device):
    model = f"""{HEADER} g (float[M, 1000] x) => (float[M, 1050] y) {{
        weights = DequantizeLinear(w, s, z) y = MatMul(x, weights) }}"""
    codes = rng.integers(10, 15, (1000, 1050), np.uint8)
    codes[0, 0] = 255
    constants = {"w": codes, "s": np.float32(0.01), "z": np.uint8(12)}
    x = rng.random((3, 1000), "f")
    expected = x @ ((codes - 12.0) * constants["s"])
    y = device.run(model, {"x": x}, constants=constants)["y"]
    assert np.linalg.norm(y - expected) < 1e-5 * np.linalg.norm(y)


def test_zero_points_that_are_not_whole_leave_their_siblings_merged(cpu):
    form = "com.microsoft.MatMulNBits <K = 1024, N = 1024, bits = 4, block_size = 32>"
    model = f"""{HEADER} g (float[8, 1024] x) => (float[8, 1024] y) {{
        q = {form} (x, wq, s) k = {form} (x, wk, s, z) v = {form} (x, wv, s)
        t = Transpose(k) scores = MatMul(q, t) y = MatMul(scores, v) }}"""
    constants = {
        name: rng.integers(0, 256, (1024, 32, 16), np.uint8) for name in ("wq", "wk", "wv")
    }
    constants |= {"s": rng.random((1024, 32), "f"), "z": rng.random((1024, 32), "f") * 15}
    assert cpu.inspect(model, constants=constants).count("x 4 bits in groups of 32") == 2
