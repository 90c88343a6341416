"""The cuda back end's attention kernels at awkward sizes, against NumPy in float64."""

import re
from dataclasses import replace

import numpy as np
import pytest

from support.attention import (
    BIASED,
    CAUSAL,
    GATHERED,
    KEPT,
    LOWEST,
    PADDED,
    PAIRED,
    SCALED,
    Score,
    added,
    check,
    enough_heads,
    filled,
    model_text,
    ranges,
    relative,
    with_sinks,
)


@pytest.mark.parametrize("score", [SCALED, PADDED, CAUSAL, GATHERED])
def test_one_engine_serves_every_length(cuda, score):
    check(cuda, "attention", score, (2, 37, 70), (2, 1, 1), (3, 130, 33), (2, 3, 300))


@pytest.mark.parametrize("form", ["mma 16x", "mma 32x", "2x2 warps"])
def test_warps_share_the_keys(cuda, form):
    check(cuda, form, PADDED, (2, 21, 100), heads=2, bind=True)


@pytest.mark.parametrize("form", ["3x1 warps", "5x1 warps", "wgmma 128x"])
@pytest.mark.parametrize(("score", "keys"), [(PADDED, 197), (CAUSAL, 128)])
def test_many_rows(cuda, form, score, keys):
    check(cuda, form, score, (3, 75, keys), bind=True)


@pytest.mark.parametrize("form", ["mma", "wgmma"])
def test_gathered_biases(cuda, form):
    check(cuda, f"attention {form}", GATHERED, (3, 72, 72), bind=True)


def windows(count, heads, rows, keys):
    """Swin's score: a fixed bias for each head, and a fixed mask for each of a sample's windows."""
    random = np.random.default_rng(2)
    bias = random.standard_normal((heads, rows, keys), np.float32)
    mask = np.where(random.random((count, 1, rows, keys)) < 0.3, -100, 0).astype(np.float32)
    return Score(
        """size = Shape(product) scaled = Mul(product, eighth) biased = Add(scaled, bias)
        by_window = Reshape(biased, grouped) masked = Add(by_window, mask)
        score = Reshape(masked, size)""",
        apply=lambda product: product / 8 + bias + np.tile(mask, (len(product) // count, 1, 1, 1)),
        constants=SCALED.constants
        | {"bias": bias, "mask": mask, "grouped": np.int64([-1, count, heads, rows, keys])},
    )


@pytest.mark.parametrize("form", ["mma", "wgmma"])
@pytest.mark.parametrize("keys", [3, 49, 70])
def test_fixed_biases_become_one_table_with_padded_rows(cuda, form, keys):
    sizes = (4, 49, keys)
    log = check(cuda, f"attention {form}", windows(2, 3, 49, keys), sizes, depth=32, bind=True)
    assert f"float32[6, 49, {-(-keys // 8) * 8}]" in log


def test_a_bias_that_layers_share_has_padded_rows_at_any_length(cuda):
    layer = """q{i} = Transpose<perm = [1, 0, 2]>(x{i})
        s{i} = MatMul(q{i}, keys) b{i} = Add(s{i}, bias) w{i} = Softmax(b{i})
        m{i} = MatMul(w{i}, q0) t{i} = Transpose<perm = [1, 0, 2]>(m{i}) x{j} = Abs(t{i})"""
    model = f"""g (float[L, 2, 16] x0, float[2, L, L] given) => (float[L, 2, 16] x2) {{
        bias = Tanh(given) keys = Transpose<perm = [1, 2, 0]>(x0)
        {layer.format(i=0, j=1)} {layer.format(i=1, j=2)} }}"""
    random = np.random.default_rng(0)
    data_sets = [
        {"x0": random.random((n, 2, 16), "f4"), "given": random.standard_normal((2, n, n), "f4")}
        for n in (37, 1, 64, 75)
    ]
    options = {"flags": ["--precision=fp16", "--verbose"], "env": {"TENON_PRINT_IR": "1"}}
    log = cuda.check(model, *data_sets, rtol=2e-3, atol=2e-3, **options).stderr
    assert re.search(r"\[2, L, 8\*\(\(L \+ 7\) / 8\)\]", log)


@pytest.mark.parametrize("rows", [1, 3])
def test_decoding_splits_the_keys_among_blocks(cuda, rows):
    check(cuda, "split", PADDED, (2, rows, 700), heads=4, sharing=4, depth=128, bind=True)


@pytest.mark.parametrize(
    ("form", "score", "kind"),
    [("pipeline", SCALED, "float16"), ("mma", PADDED, "bfloat16"), ("3xtf32", PADDED, "float")],
)
def test_an_engine_for_every_size_splits_a_decoder_s_keys_too(cuda, tmp_path, form, score, kind):
    cuda.env |= {"TENON_DUMP": str(tmp_path), "TENON_CACHE": ""}
    sizes = (2, 1, 700), (2, 1, 200), (2, 9, 600), (9, 2, 300), (2, 40, 70)
    check(cuda, form, score, *sizes, heads=2, sharing=2, kind=kind)
    assert any("SPLITS_KEYS = 1" in file.read_text() for file in tmp_path.glob("attention*.cu"))


@pytest.mark.parametrize("form", ["split", "1x7 warps"])
@pytest.mark.parametrize("score", [filled(-np.inf), added(LOWEST)], ids=["filled", "added"])
def test_a_few_queries_keep_to_their_span_of_a_long_cache(cuda, form, score):
    log = check(cuda, form, score, (4, 2, 1300), heads=1, depth=32, width=32, bind=True)
    assert "int64[4, 2] = map" in log


@pytest.mark.parametrize(
    ("form", "score", "kind", "size"),
    [
        ("pipeline", SCALED, "float16", (4, 140, 200)),
        ("pipeline", filled(-np.inf), "bfloat16", (4, 140, 200)),
        ("attention wgmma", added(LOWEST), "float16", (4, 70, 130)),
        ("split", filled(-np.inf), "float16", (1, 1, 700)),
        ("3xtf32", PADDED, "float", (2, 37, 70)),
    ],
)
def test_each_head_has_a_sink(cuda, form, score, kind, size):
    heads = enough_heads(cuda) if form == "pipeline" else 3
    log = check(cuda, form, with_sinks(score, heads), size, kind=kind, heads=heads, bind=True)
    assert "= attention" in log


@pytest.mark.parametrize(("rows", "form"), [(50, "4x1 warps"), (100, "8x1 warps")])
def test_a_few_queries_share_each_part_of_many_keys(cuda, rows, form):
    check(cuda, f"{form}, 2x64 keys, split", PADDED, (2, rows, 2100), heads=1, depth=32, bind=True)


@pytest.mark.parametrize(("depth", "width"), [(8, 8), (30, 3), (24, 72), (136, 40), (256, 256)])
@pytest.mark.parametrize("form", ["mma", "wgmma"])
def test_head_sizes(cuda, form, depth, width):
    sizes = {"depth": depth, "width": width, "heads": 4, "sharing": 2}
    check(cuda, f"attention {form}", SCALED, (2, 35, 67), kind="bfloat16", bind=True, **sizes)


@pytest.mark.parametrize(
    ("sides", "form", "size", "depth"),
    [
        (["query", "key"], "mma 96x32, 3x1", (3, 170, 150), 64),
        (["query", "key"], "2x2 warps", (2, 37, 100), 24),
        (["query", "key"], "split", (1, 9, 600), 64),
        (["query"], "mma 16x", (2, 21, 70), 136),
        (["key"], "2x64 keys", (3, 170, 99), 32),
    ],
)
def test_relative_positions_need_no_matmul_of_their_own(cuda, sides, form, size, depth):
    log = check(cuda, form, relative(*sides, depth=depth), size, depth=depth, bind=True)
    assert "a variant of 1 steps" in log


def test_relative_positions_at_every_length(cuda):
    check(cuda, "attention", relative("query", "key"), (2, 37, 70), (2, 1, 1), (3, 130, 33))


@pytest.mark.parametrize("form", ["attention mma 1", "wgmma 128x"])
def test_a_mask_whose_rows_end_inside_a_vector(cuda, form):
    check(cuda, form, KEPT, (2, 300, 300), heads=enough_heads(cuda), bind=True)


@pytest.mark.parametrize("keys", [96, 128])
def test_a_computed_mask_is_read_as_bits(cuda, keys):
    log = check(cuda, "mma 32x", PAIRED, (2, 21, keys), heads=2, bind=True)
    assert f"uint32[2, 1, 21, {keys // 32}]" in log


@pytest.mark.parametrize("score", [PADDED, relative("query", "key")])
def test_the_plain_loops_that_check_the_candidates(cuda, score):
    log = check(cuda, "plain loops", score, (2, 9, 20), (3, 1, 7), skip="attention")
    assert "plain loops" in log and "attention mma" not in log


# ---- Spans, and the pipeline ----

SPAN = "int64[4, 200] = map"


@pytest.mark.parametrize("form", ["pipeline 128x", "pipeline 192x", "wgmma 64x", "mma 128x"])
@pytest.mark.parametrize("score", [added(LOWEST), filled(-np.inf)])
def test_hidden_keys_are_passed_over(cuda, form, score):
    log = check(cuda, form, score, (4, 200, 333), heads=enough_heads(cuda), bind=True)
    assert SPAN in log


@pytest.mark.parametrize("form", ["pipeline 128x", "pipeline 256x", "wgmma 64x"])
@pytest.mark.parametrize("keys", [352, 384])
@pytest.mark.parametrize("picked", [False, True])
def test_a_given_mask_with_holes_is_read_as_bits(cuda, form, keys, picked):
    def make_inputs(random, shape):
        holes = random.random((shape[0], 1, *shape[2:])) < 0.3
        return {"keep": ranges(random, shape) & ~holes | (np.arange(keys) == 75)}

    score = replace(filled(-np.inf), make_inputs=make_inputs)
    if picked:
        score = replace(score, nodes=KEPT.nodes, constants=KEPT.constants)
    log = check(cuda, form, score, (4, 200, keys), heads=enough_heads(cuda) + 1, bind=True)
    assert SPAN in log and f"uint32[4, 1, 200, {keys // 32}]" in log


@pytest.mark.parametrize("score", [added(-3.0), added(2.0), filled(-1.0), filled(-1e9)])
def test_keys_that_a_mask_only_lowers_still_count(cuda, score):
    assert SPAN in check(
        cuda, "pipeline", score, (4, 200, 160), heads=enough_heads(cuda), bind=True
    )


@pytest.mark.parametrize("form", ["pipeline 128x", "pipeline 256x", "mma 128x"])
def test_padded_queries_that_see_nothing_give_zeros(cuda, form):
    """Whole blocks and whole teams of them, at either end."""

    def make_inputs(random, shape):
        rows, keys = np.indices(shape[2:])
        window = abs(rows - keys) < 9
        return {"keep": np.stack([window & (keys < 50), window & (keys >= 280)])[:, None]}

    score = replace(filled(-np.inf), make_inputs=make_inputs, zeroes_nans=True)
    check(cuda, form, score, (2, 320, 320), heads=enough_heads(cuda), bind=True)


def test_a_score_that_peaks_at_zero_hides_nothing(cuda):
    score = replace(
        filled(0),
        nodes="""size = Abs(product) apart = Add(size, tiny) peak = Div(tiny, apart)
        scaled = Mul(peak, huge) score = Where(keep, scaled, level)""",
        apply=lambda product, keep: np.where(keep, 1 / (abs(product) + 2.0**-20), 0),
    )
    score.constants |= {"tiny": np.float32(2.0**-20), "huge": np.float32(2.0**20)}
    check(cuda, "attention", score, (2, 40, 150), depth=8)


def test_a_capped_score_under_two_masks(cuda):
    score = Score(
        """scaled = Mul(product, eighth)
        capped = Tanh(scaled)
        chosen = Where(keep, capped, lowest)
        sum = Add(chosen, bias)
        score = Max(sum, lowest)""",
        ", bool[B, 1, M, N] keep, float[B, 1, 1, N] bias",
        lambda random, shape: {
            "keep": ranges(random, shape),
            "bias": np.tile(np.where(np.arange(shape[3]) < 150, 0, LOWEST), (4, 1, 1, 1)),
        },
        lambda product, keep, bias: np.where(keep & (bias == 0), np.tanh(product / 8), LOWEST),
        PAIRED.constants,
    )
    assert SPAN in check(
        cuda, "pipeline", score, (4, 200, 200), heads=enough_heads(cuda), bind=True
    )


def test_a_causal_mask_takes_no_step_and_no_memory(cuda):
    log = check(cuda, "pipeline", CAUSAL, (1, 300, 300), heads=enough_heads(cuda), bind=True)
    assert "a variant of 1 steps" in log


@pytest.mark.parametrize("score", [SCALED, BIASED, added(-np.inf)])
def test_one_pipeline_serves_every_length(cuda, score):
    sizes = (2, 137, 270), (2, 1, 1), (3, 130, 33), (2, 3, 300)
    check(cuda, "pipeline", score, *sizes, heads=enough_heads(cuda))


@pytest.mark.parametrize(("depth", "width"), [(8, 8), (24, 72), (80, 80), (136, 40), (256, 256)])
def test_head_sizes_in_the_pipeline(cuda, depth, width):
    sizes = {"depth": depth, "width": width, "heads": 2 * enough_heads(cuda), "sharing": 2}
    check(cuda, "pipeline", SCALED, (2, 70, 150), kind="bfloat16", bind=True, **sizes)


def test_huge_scores_pick_their_key(cuda):
    score = Score(constants={"eighth": np.float32(2.0**40)}, apply=lambda product: product * 2**40)
    check(cuda, "pipeline", score, (1, 70, 150), heads=enough_heads(cuda), depth=8, bind=True)


def slopes(random, shape):
    """By row: level, rising, falling, far below zero, with a step up, and with one beyond exp."""
    key = np.arange(shape[3])
    late = key > shape[3] * 0.7
    kinds = [0 * key, key / 9, key / 50, -key / 3, 0 * key - 200, late * 9, late * 12, late * 300]
    kinds += [key / 4 - 900, late * 2000.0 - 2000]
    picks = random.integers(0, len(kinds), (shape[0], 1, shape[2]))
    picks[:, :, :16] %= 8  # so that one warp has moderate scores alone
    return {"bias": np.array(kinds, "f")[picks]}


SLOPED = replace(PADDED, ports=", float[B, 1, M, N] bias", make_inputs=slopes)
KEEPERS = ["pipeline 128x", "pipeline 256x", "wgmma 64x"]


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize("form", KEEPERS)
def test_scores_that_outgrow_the_maximum_so_far(cuda, form, kind):
    check(cuda, form, SLOPED, (2, 70, 420), heads=enough_heads(cuda), kind=kind, bind=True)


@pytest.mark.parametrize("form", KEEPERS)
def test_a_query_owes_no_bit_to_its_neighbours(cuda, form):
    heads, random = enough_heads(cuda), np.random.default_rng(0)
    q = random.standard_normal((2, 70, heads, 64)).astype(np.float16)
    k, v = random.standard_normal((2, 2, 420, heads, 1, 64)).astype(np.float16)
    loud = q * np.resize(np.float16([1, 40, 1, 1, 2000]), 70)[:, None, None]
    model = model_text(SCALED, "float16", heads, 1, 64, 64)
    env = {"TENON_CUDA_ONLY": form, "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    first, second = (
        cuda.run(model, {"q": x, "k": k, "v": v}, constants=SCALED.constants, env=env)["y"]
        for x in (q, loud)
    )
    same = (q == loud).all((0, 2, 3))
    assert same.sum() == 42
    np.testing.assert_array_equal(first[:, same], second[:, same])


@pytest.mark.parametrize(
    ("device", "form"),
    [
        ("cpu", ""),
        ("twin", "pipeline"),
        ("twin", "mma"),
        pytest.param("cuda", "", marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
@pytest.mark.parametrize(("first", "end"), [(1, 2**63 - 1), (-100, 2**63 - 1), (0, -1), (2, 90)])
def test_keys_that_are_a_slice_of_an_open_length(device, form, first, end):
    """With no keys, the product is of nothing."""
    model = f"""g (float[2, M, 16] q, float[2, N, 16] x) => (y)
        <int64[1] first = {{{first}}}, int64[1] end = {{{end}}}, int64[1] axis = {{1}}> {{
        v = Slice(x, first, end, axis)   k = Transpose <perm = [0, 2, 1]> (v)
        r = MatMul(q, k)   p = Softmax(r)   y = MatMul(p, v) }}"""
    random, data_sets, expected = np.random.default_rng(0), [], []
    for length in (150, 1, 2, 3):
        q, x = (random.integers(-4, 5, (2, n, 16)).astype("f") / 8 for n in (70, length))
        powers = np.exp(q @ x[:, first:end].swapaxes(1, 2))
        data_sets.append({"q": q, "x": x})
        expected.append([powers / powers.sum(2, keepdims=True) @ x[:, first:end]])
    env = {"TENON_CUDA_ONLY": form, "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    settings = {"env": env, "flags": ["--precision=fp16"]}
    device.check(model, *data_sets, expected=expected, rtol=2e-3, atol=2e-3, **settings)
    assert " attention " in device.inspect(model, **settings)
