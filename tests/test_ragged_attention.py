"""ONNX Runtime's attention over pages, sparse blocks and unpadded tokens, and its Attention with
do_rotary. NumPy is the oracle, but for SparseAttention, which ONNX Runtime runs on a CPU."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from support.contrib import check_defined, check_fault, model_of, ms
from support.nodes import given, on_a_gpu_and

H, SHARED, D = 4, 2, 16
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


def attend(q, k, v, bias=0.0, scale=None, softcap=None, sinks=None):
    """Of one sequence's [tokens, heads, width]. The bias is for [heads, queries, keys]."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1).astype("d") for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    weights = np.exp((np.tanh(scores / softcap) * softcap if softcap else scores) + bias)
    total = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / total, v).reshape(len(q), q.shape[1] * v.shape[2])


def rotated(x, cosines, sines, offset=0, interleaved=False):
    pairs, y = np.arange(cosines.shape[1]), x.copy()
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    a, b = x[..., offset + first], x[..., offset + second]
    y[..., offset + first] = a * cosines[:, None] - b * sines[:, None]
    y[..., offset + second] = b * cosines[:, None] + a * sines[:, None]
    return y


# ---- PagedAttention ----

OFFSETS, PASTS, N, PAGE = np.int32([0, 5, 6, 6, 8]), np.int32([0, 9, 2, 3]), 8, 4
PAGES = np.int32([[7, 2, -1], [0, 5, 3], [8, -1, -1], [6, 1, 99]])


class Pool:
    """A cache of "float", "int8", "int4" or "fp8", as its codes. Page 4 is not in use."""

    def __init__(self, kind, heads, scale):
        self.kind, self.scale = kind, 1 if scale is None else scale.reshape(-1, scale.shape[-1])
        self.codes = self.encoded(normal(9 * PAGE, heads, D))
        if kind == "float":
            self.codes[4 * PAGE : 5 * PAGE] = self.codes[3 * PAGE + 2] = np.nan

    def encoded(self, x):
        x = x / self.scale
        if self.kind in ("float", "fp8"):
            return x.astype("f" if self.kind == "float" else ml_dtypes.float8_e4m3fn)
        limit = 8 if self.kind == "int4" else 128
        return np.rint(x).clip(-limit, limit - 1).astype(np.int8)

    def stored(self):
        x = self.codes.reshape(9, PAGE, -1, D).copy()
        if self.kind != "int4":
            return x
        x = (x + 8).astype(np.uint8)
        return x[..., ::2] | x[..., 1::2] << 4


def paged(kind="float", scale_shape=None, *, pages=PAGES, slots=None, extras=False, **attributes):
    """The node and its outputs. `extras` are sinks and norms, and one input for all three."""
    option = attributes.get
    latent = option("kv_cache_layout") == "LATENT"
    shared, count = (1, 1) if latent else (SHARED, 2)
    q, k, v = normal(N, H, D), normal(N, shared, D), normal(N, shared, D)
    fed = [x.reshape(N, -1) for x in (q, k, v)][: 1 + count] + [None] * latent
    sinks, norms, tables, scales = None, [None] * 2, [None] * 2, [None] * 2
    sequences = np.repeat(range(len(PASTS)), np.diff(OFFSETS))
    places = np.arange(N) - OFFSETS[sequences] + PASTS[sequences]
    if extras:
        fed, sinks, norms = [np.concatenate(fed, 1), None, None], normal(H), normal(2, D)
        q, k = (
            x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-6) * gain
            for x, gain in zip((q, k), norms, strict=True)
        )
    if option("do_rotary"):
        tables, how = normal(2, 10, 4), (option("rotary_offset", 0), option("rotary_interleaved"))
        q, k = (rotated(x, *tables[:, places], *how) for x in (q, k))
    if scale_shape:
        scales = 2.0 ** RNG.integers(-2, 0, (2, *scale_shape)).astype("f")
        granularity = "PER_TENSOR" if scale_shape == [1] else "PER_CHANNEL"
        attributes |= {"k_quant_type": granularity, "v_quant_type": granularity}
    if kind == "int4":
        attributes |= {"k_cache_dtype": kind, "v_cache_dtype": kind}
    pools = [Pool(kind, shared, scale) for scale in scales[:count]]
    inputs = fed + [pool.stored() for pool in pools] + [None] * latent
    inputs += [OFFSETS, PASTS, pages, *tables, slots, sinks, *norms, *scales]

    rows = pages[sequences, places // PAGE] * PAGE + places % PAGE if slots is None else slots
    for pool, x in zip(pools, (k, v), strict=False):
        pool.codes[rows[rows >= 0]] = pool.encoded(x)[rows >= 0]
    keys, values = (pool.codes.astype("f") * pool.scale for pool in (pools[0], pools[-1]))
    ys = []
    for token, (b, place) in enumerate(zip(sequences, places, strict=True)):
        seen = np.arange(place + 1 if option("is_causal", 1) else PASTS[b] + np.diff(OFFSETS)[b])
        seen = seen[seen > place - option("local_window_size", 99)]
        seen = pages[b, seen // PAGE] * PAGE + seen % PAGE
        seen = seen[seen >= 0]
        held = keys[seen], values[seen][..., : option("v_head_size")]
        ys.append(attend(q[token, None], *held, 0, option("scale"), option("softcap"), sinks))
    counts = {"num_heads": H, "kv_num_heads": shared, "outputs": 1 + count}
    case = ms("PagedAttention", *inputs, **counts, **attributes)
    return case, np.concatenate(ys), *(pool.stored() for pool in pools)


@on_a_gpu_and("reference")
def test_paged_attention(device):
    unmapped = PAGES.copy()
    unmapped[1, 0] = -1
    latent = {"kv_cache_layout": "LATENT", "v_head_size": 8, "scale": 0.2}
    cases = {
        "plain": paged(),
        "extras": paged(extras=True, do_rotary=1, softcap=2.0, local_window_size=3),
        "both_ways": paged(is_causal=0, local_window_size=2, do_rotary=1, rotary_interleaved=1),
        "unmapped": paged(pages=unmapped),
        "slots": paged(slots=np.int32([28, -1, 30, 31, 8, 13, -1, 4])),
        "latent": paged(do_rotary=1, rotary_offset=8, **latent),
        "int8": paged("int8", [1]),
        "int4": paged("int4", [SHARED, 1, D]),
        "fp8": paged("fp8", [SHARED, 1, D]),
    }
    check_defined(device, cases)


@on_a_gpu_and("cpu", "twin")
def test_paged_attention_becomes_the_primitive(device):
    (operator, inputs, outputs, attributes), *expected = paged(do_rotary=1)
    case = operator, inputs, outputs, attributes | {"fixed": inputs}
    check_defined(device, {"fixed": (case, *expected)})
    plan = device.inspect(model_of(case))
    assert " attention " in plan and " matmul " not in plan


# ---- SparseAttention ----

STARTS = np.int32([[0, 1, 2, 4], [0, 1, 3, 5]])
COLUMNS = np.int32([[0, 1, 0, 2, -1], [0, 0, 1, 1, 2]])


def sparse(tokens, lengths, packed=False, **attributes):
    fed = [normal(2, tokens, heads * D) for heads in (H, SHARED, SHARED)]
    fed = [np.concatenate(fed, 2), None, None] if packed else fed
    pasts = normal(2, 2, SHARED, 48, D)
    for sample, length in enumerate(lengths):
        pasts[:, sample, :, length - tokens :] = 0
    inputs = [*fed, *pasts, STARTS, COLUMNS, np.int32(max(lengths)), np.int32(lengths)]
    counts = {"num_heads": H, "kv_num_heads": SHARED, "sparse_block_size": 16}
    tables = normal(2, 48, D // 2) if attributes.get("do_rotary") else []
    return ms("SparseAttention", *inputs, *tables, outputs=3, **counts, **attributes)


def in_place(case, sample):
    """ONNX Runtime's outputs, which it gives only into the memory of the past. It is asked for one
    sample, since it misplaces the weights of one that is shorter than the longest."""
    operator, fed, *rest = case
    own = {k: x[sample, None] for k, x in given(fed).items() if x.ndim > 2 or k == "x8"}
    case = operator, fed | own | {"x7": own["x8"][0]}, *rest
    session = onnxruntime.InferenceSession(model_of(case).SerializeToString())
    inputs = {
        k: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for k, x in given(case[1]).items()
    }
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for i in (1, 2):
        binding.bind_ortvalue_output(f"y{i}", inputs[f"x{2 + i}"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@on_a_gpu_and("reference")
def test_sparse_attention(device):
    cases = {
        "prompt": sparse(40, [40, 40], do_rotary=1),
        "step": sparse(1, [35, 17], packed=True, do_rotary=1, rotary_interleaved=1, scale=0.1),
    }
    for name, case in cases.items():
        samples = in_place(case, 0), in_place(case, 1)
        cases[name] = case, *map(np.concatenate, zip(*samples, strict=True))
    check_defined(device, cases)


# ---- Packing mode ----

COUNTS, LENGTH = np.int32([1, 2, 4]), 4
PLACES, ENDS = np.int32([[0, 4, 5, 8], [9, 10, 11, 1], [2, 3, 6, 7]]), np.int32([0, 1, 3, 7])


def each_attends(q, k, v, bias):
    spans = [slice(*ENDS[b : b + 2]) for b in range(len(COUNTS))]
    q, k, v = (x.reshape(len(x), H, -1) for x in (q, k, v))
    biases = [bias[b, :, :n, :n] for b, n in enumerate(COUNTS)]
    return np.concatenate([attend(q[s], k[s], v[s], biases[b]) for b, s in enumerate(spans)])


def unpadded():
    x, bias = normal(3, LENGTH, D), normal(3, H, LENGTH, LENGTH)
    is_real = np.arange(LENGTH) < COUNTS[:, None]
    tokens, weights, shift = x[is_real], normal(D, 40) / 4, normal(40)
    parts, shifted = (np.split(tokens @ weights + s, [16, 32], 1) for s in (0, shift))
    joined, where = normal(7, H, 3, D), (PLACES, ENDS)
    sizes = {"num_heads": H, "qkv_hidden_sizes": [16, 16, 8]}
    return {
        "remove": (ms("RemovePadding", x, COUNTS, outputs=4), tokens, *where, COUNTS[2:]),
        "restore": (ms("RestorePadding", tokens, PLACES), x * is_real[..., None]),
        "projecting": (
            ms("PackedAttention", tokens, weights, shift, *where, bias, **sizes),
            each_attends(*shifted, bias),
        ),
        "apart": (
            ms("PackedMultiHeadAttention", *parts, shift, *where, bias, num_heads=H),
            each_attends(*shifted, bias),
        ),
        "joined": (
            ms("PackedMultiHeadAttention", joined, None, None, None, *where, num_heads=H),
            each_attends(*np.moveaxis(joined, 2, 0), bias * 0),
        ),
    }


@on_a_gpu_and("reference")
def test_packing_mode(device):
    check_defined(device, unpadded())


# ---- Attention's do_rotary ----


def neox(tokens, earlier, width=D):
    x, weights, shift = normal(1, tokens, 8), normal(8, 3 * H * D) / 3, normal(3 * H * D)
    past = normal(2, 1, H, earlier, D)
    q, k, v = (x[0] @ weights + shift).reshape(tokens, 3, H, D).swapaxes(0, 1)
    places = np.arange(earlier, earlier + tokens)[:, None]
    angles = places / 10000 ** (np.arange(0, width, 2) / width)
    q, k = (rotated(each, np.cos(angles), np.sin(angles)) for each in (q, k))
    held = np.concatenate([past[:, 0].swapaxes(1, 2), np.stack([k, v])], 1)
    y = attend(q, *held, np.where(np.arange(earlier + tokens) <= places, 0, -np.inf))
    attributes = {"num_heads": H, "do_rotary": 1, "unidirectional": 1}
    attributes |= {"rotary_embedding_dim": width} if width != D else {}
    case = ms("Attention", x, weights, shift, None, past, outputs=2, **attributes)
    return case, y[None], held.swapaxes(1, 2)[:, None]


@on_a_gpu_and("reference")
def test_attention_turns_its_heads_by_their_places(device):
    check_defined(device, {"prompt": neox(5, 0), "step": neox(1, 7, width=8)})


# ---- Faults ----


def faults():
    plain, turning, blocks = paged()[0], paged(do_rotary=1)[0], sparse(1, [35, 17])
    packing = {name: case for name, (case, *_) in unpadded().items()}
    return [
        (plain, {"x6": np.int32([0, 12, 2, 3])}, "passes the 12 tokens"),
        (plain, {"x6": np.int32([-1, 9, 2, 3])}, "past_seqlens are negative"),
        (plain, {"x6": PASTS[:3]}, "needs 4 entries"),
        (plain, {"x5": OFFSETS + 1}, "must rise from 0"),
        (plain, {"x4": normal(9, PAGE, SHARED, 8)}, "cannot keep heads of 16"),
        (plain, {"x3": normal(9, 0, SHARED, D)}, "blocks that hold tokens"),
        (plain, {"k_quant_type": "PER_TENSOR"}, "needs a scale"),
        (plain, {"k_cache_dtype": "int4"}, "does not suit"),
        (plain, {"v_head_size": 8}, "needs a LATENT cache"),
        (plain, {"kv_cache_layout": "LATENT"}, "takes no values"),
        (plain, {"qk_rotation": "HADAMARD"}, "a rotated cache"),
        (turning, {"x8": normal(9, 4), "x9": normal(9, 4)}, "cos_cache has 9 rows"),
        (turning, {"rotary_offset": 24}, "rotary_offset is 24"),
        (blocks, {"x7": np.int32(49)}, "cover 48 tokens"),
        (blocks, {"x6": COLUMNS + 2}, "out of range"),
        (blocks, {"x5": STARTS[[0, 1, 1]], "x6": COLUMNS[[0, 1, 1]]}, "layouts for 4 heads"),
        (blocks, {"sparse_block_size": 0}, "sparse_block_size is 0"),
        (packing["restore"], {"x1": PLACES[:1]}, "no room"),
        (packing["apart"], {"x4": PLACES[:, :3], "x6": None}, "of up to 4 tokens"),
        (packing["projecting"], {"qkv_hidden_sizes": [16, 16, 4]}, "cannot divide 40"),
        (neox(1, 7)[0], {"rotary_embedding_dim": 32}, "cannot rotate 32"),
    ]


@pytest.mark.parametrize(
    "case, changes, words", faults(), ids=lambda x: x if type(x) is str else ""
)
def test_a_fault_is_reported_at_its_node(reference, case, changes, words):
    check_fault(reference, case, words, changes)
