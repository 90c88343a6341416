"""Tensors of more than 2^31 elements on a GPU. They are made and compared there, by PyTorch."""

import pytest

import tenon
from support import as_model

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
ROWS, COLUMNS = 2**16 + 24, 2**15
NEEDED_BYTES = 24 << 30


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip("the GPU has too little free memory")
    torch.manual_seed(0)
    yield torch
    torch.cuda.empty_cache()


def integers(torch, shape, dtype, low=0, high=200):
    return torch.randint(low, high, shape, dtype=dtype, device=DEVICE)


def bands(rows=None):
    """Slices of the rows, so that the expected values take little memory."""
    rows = rows or ROWS
    step = -(-rows // 16)
    return [slice(first, first + step) for first in range(0, rows, step)]


def run(text, *inputs):
    """The outputs of an engine whose sizes are symbols, and which has not seen these before."""
    engine = tenon.compile(as_model(text), device=DEVICE)
    outputs = list(engine.run(list(inputs)).values())
    engine.wait()
    return outputs


@pytest.mark.parametrize("shape", ["N, C", f"{ROWS}, {COLUMNS}"])
def test_elementwise(torch, shape):
    x, b = integers(torch, (ROWS, COLUMNS), torch.uint8), integers(torch, (ROWS, 1), torch.uint8)
    (y,) = run(
        f"g (uint8[{shape}] x, uint8[N, 1] b) => (y) {{ s = Add(x, b) y = Mul(s, x) }}", x, b
    )
    assert y.shape == x.shape
    assert all(torch.equal(y[at], (x[at] + b[at]) * x[at]) for at in bands())


def test_reduces(torch):
    x = integers(torch, (ROWS, COLUMNS), torch.uint8)
    x[-2, -3] = 255
    by_row, by_column, total, place = run(
        """g (uint8[N, C] x) => (by_row, by_column, total, place)
        <int64[1] first = {0}, int64[1] last = {-1}> {
            wide = Cast <to = 7> (x)
            by_row = ReduceSum <keepdims = 0> (wide, last)
            by_column = ReduceSum <keepdims = 0> (wide, first)
            total = ReduceSum <keepdims = 0> (wide)
            flat = Reshape(x, last)
            place = ArgMax <keepdims = 0> (flat) }""",
        x,
    )
    assert torch.equal(by_row, torch.cat([x[at].sum(1) for at in bands()]))
    assert torch.equal(by_column, sum(x[at].sum(0) for at in bands()))
    assert total.item() == by_row.sum().item()
    assert place.item() == (ROWS - 1) * COLUMNS - 3


def test_transpose_slice_and_gather(torch):
    x = integers(torch, (ROWS, COLUMNS), torch.uint8)
    places = [0, 5, x.numel() // 2, x.numel() - 7, -1, -x.numel()]
    turned, backwards, picked = run(
        """g (uint8[N, C] x, int64[K] places) => (turned, backwards, picked)
        <int64[1] last = {-1}, int64[1] before = {-9223372036854775807}, int64[1] axis = {0}> {
            turned = Transpose(x)
            flat = Reshape(x, last)
            backwards = Slice(flat, last, before, axis, last)
            picked = Gather(flat, places) }""",
        x,
        torch.tensor(places, device=DEVICE),
    )
    assert all(torch.equal(turned[:, at], x[at].T) for at in bands())
    backwards = backwards.view(ROWS, COLUMNS)
    for at in bands():
        assert torch.equal(backwards[max(ROWS - at.stop, 0) : ROWS - at.start], x[at].flip(0, 1))
    assert picked.tolist() == [x.view(-1)[place].item() for place in places]


def test_scan(torch):
    x = integers(torch, (ROWS * COLUMNS,), torch.int8, -3, 4)
    (y,) = run(
        """g (int8[N] x) => (y) <int64 axis = {0}> {
            wide = Cast <to = 6> (x)  y = CumSum(wide, axis) }""",
        x,
    )
    before = 0
    for at in bands(x.numel()):
        sums = x[at].cumsum(0, dtype=torch.int32) + before
        assert torch.equal(y[at], sums)
        before = sums[-1].item()


def test_nonzero_and_scatter(torch):
    x = torch.zeros(ROWS * COLUMNS, dtype=torch.uint8, device=DEVICE)
    places = [3, x.numel() // 2, x.numel() - 40, x.numel() - 1]
    (found,) = run(
        """g (uint8[N] x, int64[K] places, uint8[K] updates) => (found) {
            marked = ScatterElements(x, places, updates)  found = NonZero(marked) }""",
        x,
        torch.tensor(places, device=DEVICE),
        integers(torch, (len(places),), torch.uint8, 1),
    )
    assert found.tolist() == [places]


@pytest.mark.parametrize("kernels", ["wgmma", "mma ", "cuBLASLt"])
@pytest.mark.parametrize("depth, width", [(COLUMNS, 64), (64, COLUMNS)], ids=["operand", "result"])
def test_matmul(torch, monkeypatch, kernels, depth, width):
    monkeypatch.setenv("TENON_CUDA_ONLY", kernels)
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")
    if kernels != "wgmma":
        monkeypatch.setenv("TENON_CUDA_SKIP", "wgmma")
    # The sums are small integers, and so exact in any order.
    a = integers(torch, (ROWS, depth), torch.float16, -1, 2)
    b = integers(torch, (depth, width), torch.float16, -1, 2)
    signature = f"(float16[N, {depth}] a, float16[{depth}, {width}] b) => (y)"
    (y,) = run(f"g {signature} {{ y = MatMul(a, b) }}", a, b)
    assert all(torch.equal(y[at].float(), a[at].float() @ b.float()) for at in bands())


def test_attention_on_fp8_codes(torch):
    batch = 2**17 + 8
    x = integers(torch, (batch, 256, 64), torch.int8, -6, 7)
    v = integers(torch, (batch, 256, 8), torch.float16, -2, 3)
    (y,) = run(
        """g (int8[B, 256, 64] x, float16[B, 256, 8] v) => (y) <float s = {0.125}> {
            wide = Cast <to = 1> (x)   codes = Cast <to = 17> (wide)   q = Cast <to = 10> (codes)
            k = Transpose <perm = [0, 2, 1]> (q)   r = MatMul(q, k)   eighth = Cast <to = 10> (s)
            t = Mul(r, eighth)   u = Mul(t, eighth)   w = Mul(u, eighth)
            p = Softmax(w)   y = MatMul(p, v) }""",
        x,
        v,
    )
    for at in (slice(0, 4), slice(batch // 2 - 8, batch // 2), slice(batch - 12, batch)):
        scores = x[at].float() @ x[at].float().transpose(1, 2) / 512
        assert torch.allclose(y[at].float(), scores.softmax(2) @ v[at].float(), atol=1e-3)
