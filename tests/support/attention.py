"""Models of attention with various scores, and their check against NumPy in float64."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from support.exact import TYPES

LOWEST = np.finfo(np.float32).min
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float": 4e-6, "tf32": 2e-3}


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
    sinks: object = None  # for each head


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


def relative(*sides, heads=3, depth=64, kind="float16"):
    """Queries, keys or both times a table, gathered by a coarse function of the distance."""
    tables = np.random.default_rng(1).standard_normal((2, heads, depth, 41)).astype(TYPES[kind])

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


SUNK_SOFTMAX = """rows = Shape<end = 3>(score)
    just_one = Constant<value_ints = [1]>()
    column = Concat<axis = 0>(rows, just_one)
    sunk = Expand(sinks, column)
    all = Concat<axis = 3>(score, sunk)
    last = Constant<value_ints = [-1]>()
    peak = ReduceMax(all, last)
    lowered = Sub(all, peak)
    shares = Softmax(lowered)
    start = Constant<value_ints = [0]>()
    weights = Slice(shares, start, last, last)"""


def with_sinks(score, heads=3):
    """As gpt-oss has them. The first is far above every score, and the second far below."""
    sinks = np.float32([150, -150, *np.linspace(1, 5, heads - 2)]).reshape(-1, 1, 1)
    return replace(score, sinks=sinks, constants=score.constants | {"sinks": sinks})


def softmax_of(score):
    if score.sinks is not None:
        return SUNK_SOFTMAX
    return ZEROED_SOFTMAX if score.zeroes_nans else "weights = Softmax(score)"


def model_text(score, kind, heads, sharing, depth, width):
    """Operands are [batch, length, heads, size], so each head is a strided view."""
    narrow = {"float": 1, "float16": 10, "bfloat16": 16}[kind]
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
        {softmax_of(score)}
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
    keys = scores.shape[3]
    if score.sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(score.sinks, (*scores.shape[:3], 1))], 3)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    if score.zeroes_nans:
        weights = np.nan_to_num(weights)
    return np.einsum("bhmn,bnhe->bmhe", weights[..., :keys], v).astype(q.dtype)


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
    tolerance, flags = TOLERANCES[kind], ["--verbose"]
    if kind == "tf32":
        kind, flags = "float", [*flags, "--precision=tf32"]
    data_sets = []
    for batch, rows, keys in sizes:
        shapes = {
            "q": (batch, rows, heads, depth),
            "k": (batch, keys, heads // sharing, 1, depth),
            "v": (batch, keys, heads // sharing, 1, width),
        }
        inputs = {name: random.standard_normal(s).astype(TYPES[kind]) for name, s in shapes.items()}
        data_sets.append(inputs | score.make_inputs(random, (batch, heads, rows, keys)))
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
        rtol=tolerance,
        atol=tolerance,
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
