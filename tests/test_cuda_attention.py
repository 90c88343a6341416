"""The cuda back end's attention kernels at awkward sizes, against NumPy in float64."""

import re
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import pytest

LOWEST = np.finfo(np.float32).min
TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}


@dataclass
class Score:
    """ONNX nodes that make `score` of `product`, both float32, and the same in NumPy."""

    nodes: str = "score = Mul(product, eighth)"
    ports: str = ""
    make_inputs: object = lambda random, shape: {}
    apply: object = lambda product: product / 8
    constants: dict = field(default_factory=lambda: {"eighth": np.float32(0.125)})
    reads_operands: bool = False
    zeroes_nans: bool = False


def padding(random, shape):
    """The first sample's rows are wholly masked, and the second's begin with -infinity."""
    bias = np.where(random.random((shape[0], 1, 1, shape[3])) < 0.7, 0, LOWEST).astype(np.float32)
    bias[0] = LOWEST
    bias[1, ..., : shape[3] * 2 // 3] = -np.inf
    bias[1, ..., -1] = 0
    return {"bias": bias}


def relative_positions(random, shape):
    batch, heads, rows, keys = shape
    return {
        "by_row": random.standard_normal((batch, heads, rows, 10)).astype(np.float32),
        "by_key": random.standard_normal((batch, heads, keys, 10)).astype(np.float32),
        "row_places": random.integers(0, 10, shape),
        "key_places": random.integers(0, 10, (batch, heads, keys, rows)),
        "keep": (random.random((batch, 1, rows, keys)) < 0.8) & (np.arange(rows) != 2)[:, None],
    }


def add_gathered(product, by_row, by_key, row_places, key_places, keep):
    biases = np.take_along_axis(by_row, row_places, 3)
    biases = biases + np.take_along_axis(by_key, key_places, 3).swapaxes(2, 3)
    return np.where(keep, (product + biases) / 8, LOWEST)


SCALED = Score()
PADDED = Score(
    "scaled = Mul(product, eighth) score = Add(scaled, bias)",
    ", float[B, 1, 1, N] bias",
    padding,
    lambda product, bias: product / 8 + bias,
)
KEPT = Score(
    """scaled = Mul(product, eighth)
    bias = Where(keep, nothing, never)
    score = Add(scaled, bias)""",
    ", bool[B, 1, 1, N] keep",
    lambda random, shape: {"keep": random.random((shape[0], 1, 1, shape[3])) < 0.5},
    lambda product, keep: np.where(keep, product / 8, -np.inf),
    SCALED.constants | {"nothing": np.float32(0), "never": np.float32(-np.inf)},
)
PAIRED = Score(
    """pairs = Mul(row_marks, key_marks)
    keep = Cast<to = 9>(pairs)
    scaled = Mul(product, eighth)
    score = Where(keep, scaled, lowest)""",
    ", int64[B, 1, M, 1] row_marks, int64[B, 1, 1, N] key_marks",
    lambda random, shape: {
        "row_marks": random.integers(0, 5, (shape[0], 1, shape[2], 1)),
        "key_marks": random.integers(0, 3, (shape[0], 1, 1, shape[3])),
    },
    lambda product, row_marks, key_marks: np.where(row_marks * key_marks, product / 8, LOWEST),
    SCALED.constants | {"lowest": LOWEST},
)
CAUSAL = Score(
    """size = Shape<start = 2>(product)
    ones = Expand(true, size)
    seen = Trilu<upper = 0>(ones)
    scaled = Mul(product, eighth)
    score = Where(seen, scaled, never)""",
    apply=lambda product: np.where(np.tri(*product.shape[2:]), product / 8, -np.inf),
    constants=SCALED.constants | {"true": np.True_, "never": np.float32(-np.inf)},
)
GATHERED = Score(
    """first = GatherElements<axis = 3>(by_row, row_places)
    across = GatherElements<axis = 3>(by_key, key_places)
    second = Transpose<perm = [0, 1, 3, 2]>(across)
    biases = Add(first, second)
    biased = Add(product, biases)
    scaled = Mul(biased, eighth)
    score = Where(keep, scaled, lowest)""",
    """, float[B, H, M, 10] by_row, float[B, H, N, 10] by_key, int64[B, H, M, N] row_places,
    int64[B, H, N, M] key_places, bool[B, 1, M, N] keep""",
    relative_positions,
    add_gathered,
    SCALED.constants | {"lowest": LOWEST},
)


BIASED = Score(
    PADDED.nodes,
    ", float[B, H, 1, N] bias",
    lambda random, shape: {"bias": padding(random, shape)["bias"].repeat(shape[1], 1)},
    PADDED.apply,
)


def ranges(random, shape):
    """By sample: a window; a causal mask with padding on the left, whose first rows see nothing;
    padding on the right; and two ranges with a hole between them."""
    rows, keys = np.indices(shape[2:])
    own = rows * shape[3] // shape[2]
    masks = [
        abs(keys - own) < 21,
        (keys <= own) & (keys >= shape[3] // 5),
        keys <= shape[3] // 3,
        (abs(keys - own) < 9) | (keys == 0),
    ]
    return np.stack([masks[i % 4] for i in range(shape[0])])[:, None]


def added(level):
    return Score(
        PADDED.nodes,
        ", float[B, 1, M, N] bias",
        lambda random, shape: {"bias": np.where(ranges(random, shape), 0, level).astype("f4")},
        PADDED.apply,
    )


def filled(level):
    return Score(
        "scaled = Mul(product, eighth) score = Where(keep, scaled, level)",
        ", bool[B, 1, M, N] keep",
        lambda random, shape: {"keep": ranges(random, shape)},
        lambda product, keep: np.where(keep, product / 8, level),
        SCALED.constants | {"level": np.float32(level)},
    )


def relative(*sides, heads=3, depth=64):
    """Queries, keys or both times a table, gathered by a coarse function of the distance."""
    tables = np.random.default_rng(1).standard_normal((2, heads, depth, 41)).astype(np.float16)

    def apply(product, q, k, keep):
        rows, keys = np.indices(product.shape[2:])
        place = np.clip(np.trunc((keys - rows) / 3).astype(int), -20, 20) + 20
        if "query" in sides:
            product = product + np.einsum("bmhd,hdp->bhmp", q, tables[0])[:, :, rows, place]
        if "key" in sides:
            product = product + np.einsum("bnhd,hdp->bhnp", k, tables[1])[:, :, keys, place] / 2
        return np.where(keep, product / 8, LOWEST)

    nodes = f"""size = Shape(product)
    row_count = Gather(size, two)
    key_count = Gather(size, three)
    row_list = Range(zero, row_count, one)
    key_list = Range(zero, key_count, one)
    rows = Unsqueeze(row_list, last)
    distance = Sub(key_list, rows)
    coarse = Div(distance, three)
    shifted = Add(coarse, twenty)
    place = Clip(shifted, zero, forty)
    places = Expand(place, size)
    by_query = MatMul(queries, query_table)
    narrow_query_term = GatherElements<axis = 3>(by_query, places)
    query_term = Cast<to = 1>(narrow_query_term)
    key_rows = Transpose<perm = [0, 2, 1, 3]>(all_k)
    by_key = MatMul(key_rows, key_table)
    key_places = Transpose<perm = [0, 1, 3, 2]>(places)
    across = GatherElements<axis = 3>(by_key, key_places)
    narrow_key_term = Transpose<perm = [0, 1, 3, 2]>(across)
    twice_key_term = Cast<to = 1>(narrow_key_term)
    key_term = Mul(twice_key_term, half)
    biased = Sum(product, {", ".join(side + "_term" for side in sides)})
    scaled = Mul(biased, eighth)
    score = Where(keep, scaled, lowest)"""
    integers = {"zero": 0, "one": 1, "two": 2, "three": 3, "twenty": 20, "forty": 40, "last": [-1]}
    return Score(
        nodes,
        ", bool[B, 1, M, N] keep",
        lambda random, shape: {"keep": relative_positions(random, shape)["keep"]},
        apply,
        GATHERED.constants
        | {name: np.int64(value) for name, value in integers.items()}
        | {"half": np.float32(0.5), "query_table": tables[0], "key_table": tables[1]},
        reads_operands=True,
    )


ZEROED_SOFTMAX = """shares = Softmax(score)
    undefined = IsNaN(shares)
    none = Constant<value_float = 0.0>()
    weights = Where(undefined, none, shares)"""


def model_text(score, kind, heads, sharing, depth, width):
    """Operands are [batch, length, heads, size], so each head is a strided view."""
    narrow = 10 if kind == "float16" else 16
    ports = re.sub(r"\bH\b", str(heads), score.ports)
    return f"""g ({kind}[B, M, {heads}, {depth}] q, {kind}[B, N, {heads // sharing}, 1, {depth}] k,
            {kind}[B, N, {heads // sharing}, 1, {width}] v {ports})
            => ({kind}[B, M, {heads}, {width}] y) {{
        repeats = Constant<value_ints = [1, 1, 1, {sharing}, 1]>()
        key_shape = Constant<value_ints = [0, 0, {heads}, {depth}]>()
        value_shape = Constant<value_ints = [0, 0, {heads}, {width}]>()
        repeated_k = Expand(k, repeats)
        repeated_v = Expand(v, repeats)
        all_k = Reshape(repeated_k, key_shape)
        all_v = Reshape(repeated_v, value_shape)
        queries = Transpose<perm = [0, 2, 1, 3]>(q)
        keys = Transpose<perm = [0, 2, 3, 1]>(all_k)
        values = Transpose<perm = [0, 2, 1, 3]>(all_v)
        narrow_product = MatMul(queries, keys)
        product = Cast<to = 1>(narrow_product)
        {score.nodes}
        {ZEROED_SOFTMAX if score.zeroes_nans else "weights = Softmax(score)"}
        narrow_weights = Cast<to = {narrow}>(weights)
        mixed = MatMul(narrow_weights, values)
        y = Transpose<perm = [0, 2, 1, 3]>(mixed)
    }}"""


def attend(score, q, k, v, **others):
    sharing = q.shape[2] // k.shape[2]
    k, v = (x[:, :, :, 0].astype(np.float64).repeat(sharing, 2) for x in (k, v))
    if score.reads_operands:
        others |= {"q": q.astype(np.float64), "k": k}
    scores = score.apply(np.einsum("bmhd,bnhd->bhmn", q.astype(np.float64), k), **others)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    if score.zeroes_nans:
        weights = np.nan_to_num(weights)
    return np.einsum("bhmn,bnhe->bmhe", weights, v).astype(q.dtype)


def check(
    cuda,
    form,
    score,
    *sizes,
    kind="float16",
    heads=3,
    sharing=1,
    depth=64,
    width=64,
    bind=False,
    skip="",
):
    """Runs the candidate whose label has `form` in it, at each of `sizes`: (batch, rows, keys)."""
    random = np.random.default_rng(0)
    data_sets = []
    for batch, rows, keys in sizes:
        shapes = {
            "q": (batch, rows, heads, depth),
            "k": (batch, keys, heads // sharing, 1, depth),
            "v": (batch, keys, heads // sharing, 1, width),
        }
        inputs = {name: random.standard_normal(s).astype(TYPES[kind]) for name, s in shapes.items()}
        data_sets.append(inputs | score.make_inputs(random, (batch, heads, rows, keys)))
    flags = ["--verbose"]
    for name, value in data_sets[0].items() if bind else ():
        flags += ["--shape", f"{name}:{'x'.join(map(str, value.shape))}"]
    env = {"TENON_CUDA_ONLY": form, "TENON_CUDA_SKIP": skip, "TENON_PRINT_IR": "1"}
    if re.search("wgmma|pipeline", form):
        env["TENON_TWIN_ARCH"] = "90"
    result = cuda.check(
        model_text(score, kind, heads, sharing, depth, width),
        *data_sets,
        constants=score.constants,
        expected=[[attend(score, **inputs)] for inputs in data_sets],
        rtol=TOLERANCES[kind],
        atol=TOLERANCES[kind],
        flags=flags,
        env=env,
    )
    if (
        cuda.name == "twin" or "pipeline" in form
    ):  # a GPU has its own multiprocessors, and so its own candidates
        assert re.search(f"(?=attention).*{form}", result.stderr)
    return result.stderr


def enough_heads(cuda):
    """To give each multiprocessor more than one job."""
    return 3 if cuda.name == "twin" else 96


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
        (["query", "key"], "split", (1, 9, 300), 64),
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


@pytest.mark.parametrize("kind", TYPES)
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
