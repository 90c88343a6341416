"""PyTorch's tensors, torch.compile and tenon.torch.compile."""

import warnings

import pytest

import tenon
from helpers import assert_close, dense_layer, dense_output, rows

torch = pytest.importorskip("torch")

import tenon.torch  # noqa: E402

nn, F = torch.nn, torch.nn.functional
MODEL, WEIGHTS = dense_layer()
pytestmark = pytest.mark.filterwarnings("error::tenon.torch.FallbackWarning")


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def place(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        yield request.param


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def aten_calls(function, *arguments):
    """The operators that PyTorch itself runs during a call, less those of Dynamo's guards."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    names -= {"aten::item", "aten::_local_scalar_dense", "aten::lift_fresh", "aten::to"}
    return {name.replace("new_empty", "empty") for name in names}  # the one calls the other


def test_tensors_come_back_as_tensors(place):
    engine, x = tenon.compile(MODEL, device=place), torch.from_numpy(rows(8)).to(place)
    for view in (x, x, x + 1, x.T, x[1::2], x.flatten()[1:9].reshape(1, 8), x[:0]):
        y = engine.run({"x": view})["y"]
        assert y.device == x.device
        assert_close({"y": y.cpu().numpy()}, dense_output(view.cpu().numpy(), WEIGHTS))
    with pytest.raises(tenon.InvalidArgument, match="is float16"):
        engine.run([x.half()])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 4)
        self.register_buffer("positions", torch.randn(64, 32))

    def forward(self, ids, mask):
        x = self.norm(self.embed(ids) + self.positions[: ids.shape[1]])
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())
        return {"scores": self.out(F.gelu(x.transpose(1, 2).flatten(2)))}


def tokens(batch, length, place):
    mask = torch.ones(batch, length, dtype=torch.int64, device=place)
    mask[0, length // 2 :] = 0
    return torch.randint(20, (batch, length), device=place), mask


def test_torch_compile_follows_shapes_and_weights(place):
    model = Block().eval().to(place)
    compiled = torch.compile(model, backend="tenon", dynamic=True)
    for size in ((2, 7), (3, 11)):
        inputs = tokens(*size, place)
        same(compiled(*inputs), model(*inputs))
    assert aten_calls(compiled, *inputs) == {"aten::empty"}
    for _ in range(4):  # refitted at first, and then fed as an input
        model.qkv.weight.mul_(1.5)
        same(compiled(*inputs), model(*inputs))
    other = Block().eval().to(place)
    same(torch.compile(other, backend="tenon", dynamic=True)(*inputs), other(*inputs))


def test_compiling_ahead_serves_other_shapes(place):
    model = Block().eval().to(place)
    compiled = tenon.torch.compile(model, tokens(2, 7, place))
    for size in ((2, 7), (5, 12)):
        inputs = tokens(*size, place)
        same(compiled(*inputs), model(*inputs))
    assert len(compiled.engines) == 1


def test_inputs_that_take_another_branch_are_exported_again(place):
    model = Wrapped(lambda x: x + 1 if x.shape[0] % 2 else x * 3)
    compiled = tenon.torch.compile(model, torch.ones(4, device=place))
    for size in (4, 6, 5, 7):
        same(compiled(torch.ones(size, device=place)), model(torch.ones(size, device=place)))
    assert len(compiled.engines) == 2


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            [
                nn.EmbeddingBag(10, 4),
                nn.EmbeddingBag(10, 4, mode="max", padding_idx=3),
                nn.EmbeddingBag(10, 4, mode="sum", include_last_offset=True),
            ]
        )

    def forward(self, x, indices, offsets):
        bags = [bag(indices, offsets) for bag in self.bags[:2]]
        weighted = self.bags[2](indices, offsets, indices * 0.5)
        return torch.nonzero(x > 0), x[x > 0] * 2, x[x[:, 0] > 0].sum(0), *bags, weighted


@pytest.mark.parametrize("route", ["dynamo", "export"])
def test_nonzero_masks_and_bags_run_inside_the_engine(place, route):
    model = Sparse().eval().to(place)
    calls = [
        (torch.randn(5, 3), torch.tensor([1, 3, 3, 9, 0, 2]), torch.tensor([0, 1, 3, 3, 6])),
        (-torch.ones(4, 3), torch.tensor([4, 4, 5, 6, 7, 8, 3]), torch.tensor([0, 7])),
    ]
    calls = [[x.to(place) for x in call] for call in calls]
    if route == "dynamo":
        compiled = torch.compile(model, backend="tenon", dynamic=True)
    else:
        compiled = tenon.torch.compile(model, calls[0])
    for call in calls:
        same(compiled(*call), model(*call))
    assert aten_calls(compiled, *calls[0]) == {"aten::empty"}


def test_the_rest_runs_in_pytorch_with_one_warning(place):
    def function(x):
        y = torch.special.bessel_j0(x.sin() + 1).reshape(x.shape[0] * 3)
        return torch.lgamma(y * 2).t() + x.shape[0], (x * 2)[1:].as_strided((2, 2), (3, 1))

    compiled = torch.compile(function, backend="tenon", dynamic=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (4, 5):
            x = torch.rand(size, 3, device=place)
            same(compiled(x), function(x))
    [warning] = [str(w.message) for w in caught if w.category is tenon.torch.FallbackWarning]
    assert "bessel_j0" in warning and "lgamma" in warning and "no conversion" in warning


def test_gradients_are_right(place):
    model = nn.Sequential(nn.Linear(8, 80), nn.Tanh()).to(place)
    x = torch.randn(3, 8, device=place)
    with torch.enable_grad():
        found = torch.autograd.grad(torch.compile(model, backend="tenon")(x).sum(), model[0].weight)
        same(found, torch.autograd.grad(model(x).sum(), model[0].weight))


def test_state_changes_in_place(place):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, device=place))

        def forward(self, x):
            self.total += x
            return self.total * 2

    x = torch.ones(3, device=place)
    for compiled in (torch.compile(Counter(), backend="tenon"), tenon.torch.compile(Counter(), x)):
        assert [compiled(x)[0].item() for _ in range(3)] == [2, 4, 6]


def maths(x, n):
    p = x.abs() + 0.5
    yield from (x.neg(), x.exp(), p.log(), p.sqrt(), p.rsqrt(), x.tanh(), x.erf(), n.sigmoid())
    yield from ((x * 3).round(), (x * 3).trunc(), n.floor(), x.sign(), p.log2(), p.log10())
    yield from ((p * 1e-9).log1p() * 1e9, (x * 1e-9).expm1() * 1e9, p.log1p(), x.expm1())
    yield from (F.silu(x), F.elu(x), F.softplus(x), F.hardswish(x), F.leaky_relu(x), F.relu6(x))
    yield from (x.clamp(-0.5, 0.5), n.clamp(min=0), ~n, ~(x > 0), (x > 0) + (n > 0), n & 6)
    yield from (torch.sub(x, n, alpha=2), 2 - x, n / 2, n // 3, x // 0.3, n % 3, x % -0.4, n**2)
    yield from (n.fmod(3), n.div(3, rounding_mode="trunc"), 2**x, n > 0.5, n != 1, x <= n)
    yield from (x.half() * 1e5 / 1e5, torch.where(n > 0, x, 1.0), x.masked_fill(n > 0, -1e9))
    yield from (x.sum(), (n > 0).sum(1), x.mean((0, 2), True), x.prod(1), x.amax(1), x.max())
    yield from (*x.min(1), x.argmax(), x.argmin(1, True), (n > 3).any(0), (n > -5).all())
    yield from (x.var(1), x.std(), x.norm(dim=2), n.cumsum(1), x.softmax(1), x.log_softmax(-1))
    yield from (*x.topk(2), *x.sort(1, True), x.logsumexp(0), F.normalize(x))


def shapes(x, n):
    i, j = n[0, 0].abs() % 2, n[1, 0].abs() % 3
    yield from (x.transpose(0, 2) + 1, x[None, :, 1:, ::2].squeeze(0) + 1, x[:, -1] + 1)
    yield from (torch.cat([x, n], 1), torch.stack(x.unbind(1), -1), x.split(3, 2)[1] + 1)
    yield from (x.repeat(2, 1, 1, 2), x.flip(0, 2), F.pad(x, (1, -1, 0, 2), value=3), x.roll(1, 1))
    yield from (x.triu(), torch.arange(0.5, x.shape[1], 0.25, device=x.device), x.new_ones(2))
    yield from (x[i], x[:, j], x[i, j], x[:, j, j], x[i, :, j], x[i[:, None], j], x[:, n[0] > 0])
    yield from (x.gather(1, n.abs() % 3), x.index_select(2, j), x.masked_select(n[0] > 0))
    yield from (x.scatter(2, n[:, :2, :1].abs() % 4, 7), x.scatter_add(1, n.abs() % 3, x))
    yield x.scatter_reduce(1, n.abs() % 3, x * 2, "amax", include_self=False)
    yield x.index_put((i, j), x[0, 0], accumulate=True)
    y = x.clone()
    y[:, 1:3] *= 2
    y[1] = 5
    y[x > 1] = 0
    y[:, :, torch.tensor([3, 0], device=x.device)] = x[:, :, :2]
    yield y


def layers(x, n):
    image = x.repeat(1, 2, 2).reshape(2, 2, 4, 6)
    w, b = x.reshape(2, 2, 3, 2), x[0, 0, :2]
    yield from (F.conv2d(image, w, b, 2, 1), F.conv_transpose2d(image, w, None, 2, 1, 1))
    yield from (F.conv1d(x, x[:, :, :2]), F.max_pool2d(image, 3, 2, 1, ceil_mode=True))
    yield from (F.avg_pool2d(image[0], 2), F.adaptive_avg_pool2d(image, (3, 4)))
    yield from (F.group_norm(image, 2, b, b), F.batch_norm(image, b, b.abs() + 1, None, b))
    yield from (F.layer_norm(x, [3, 4]), F.rms_norm(x, [4]), F.instance_norm(image))
    yield F.interpolate(image, scale_factor=2.0)
    yield F.interpolate(image, (5, 9), mode="bilinear")
    yield from (F.pad(image, (1, 2, 1, 0), "reflect"), F.grid_sample(image, w, align_corners=True))
    yield from (x @ x.mT, torch.einsum("abc,dbc->ad", x, x), F.linear(x, x[0], x[0, :, 0]))
    q = image.repeat(1, 2, 1, 4)
    yield F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("family", [maths, shapes, layers])
def test_operators_agree_with_pytorch(place, family):
    inputs = torch.randn(2, 3, 4, device=place), torch.randint(-5, 6, (2, 3, 4), device=place)
    model = Wrapped(lambda *arguments: list(family(*arguments)))
    device = {"device": "reference"} if place == "cpu" else {}
    compiled = tenon.torch.compile(model, inputs, dynamic_shapes=False, **device)
    same(compiled(*inputs), model(*inputs))


def test_an_lstms_states_have_their_true_shapes(place):
    module = nn.LSTM(3, 4, batch_first=True, bidirectional=True).to(place).eval()
    x = torch.randn(2, 2, 3, device=place)
    same(tenon.torch.compile(module, x, dynamic_shapes=False)(x), module(x))
