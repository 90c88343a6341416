"""The pieces of real models that lie between their matmuls and convolutions, in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Maker = Callable[[], Tensor]


@dataclass
class Fragment:
    function: Callable[..., Tensor]
    inputs: list[Maker]
    captures: bool  # a CUDA graph can hold it, since its sizes do not depend on its data


FRAGMENTS: dict[str, Fragment] = {}


def add(name: str, function: Callable[..., Tensor], *inputs: Maker, captures: bool = True) -> None:
    FRAGMENTS[name] = Fragment(function, list(inputs), captures)


def normal(*shape: int) -> Maker:
    return lambda: torch.randn(shape)


def uniform(*shape: int) -> Maker:
    return lambda: torch.rand(shape)


def below(limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Maker:
    return lambda: torch.randint(limit, shape, dtype=dtype)


# ---- Norms and softmax ----


def channel_norm(x: Tensor, gain: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6) * gain


def response_norm(x: Tensor) -> Tensor:
    sizes = x.pow(2).sum((1, 2), keepdim=True).sqrt()
    return x * (sizes / (sizes.mean(-1, keepdim=True) + 1e-6)) + x


add("channel_norm", channel_norm, normal(16, 256, 64, 64), normal(256, 1, 1))
add("channel_softmax", lambda x: x.softmax(1), normal(4, 150, 128, 128))
add("channel_softmax_few", lambda x: x.softmax(1), normal(4, 19, 512, 512))
add("channel_unit_length", functional.normalize, normal(16, 256, 60, 80))
add("dual_softmax", lambda x: x.softmax(1) * x.softmax(2), normal(1, 4800, 4800))
add("vocabulary_softmax", lambda x: x.softmax(-1), normal(512, 50257))
add("vocabulary_log_softmax", lambda x: x.log_softmax(-1), normal(512, 50257))
add("standardise", lambda x: (x - x.mean()) / x.std(), normal(16, 1024, 1024))
add("response_norm", response_norm, normal(32, 56, 56, 384))
add("local_response", lambda x: functional.local_response_norm(x, 5), normal(64, 96, 55, 55))

# ---- Reduces ----

add("sum_of_middle", lambda x: x.sum(1), normal(64, 512, 768))
add("arg_max_of_columns", lambda x: x.argmax(0), normal(4096, 2048))
add("arg_max_of_rows", lambda x: x.argmax(-1), normal(32, 128256))
add("range_of_rows", lambda x: x.amax(-1) - x.amin(-1), normal(512, 50257))
add("log_sum_exp", lambda x: x.logsumexp(-1), normal(512, 50257))
add("running_sum_long", lambda x: x.cumsum(-1), uniform(64, 131072))
add("running_sum_short", lambda x: x.cumsum(-1), uniform(65536, 128))

# ---- Points and boxes ----


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    def area(boxes: Tensor) -> Tensor:
        return boxes[:, 2] * boxes[:, 3]

    low = torch.max(a[:, None, :2], b[:, :2])
    high = torch.min(a[:, None, :2] + a[:, None, 2:], b[:, :2] + b[:, 2:])
    sides = (high - low).clamp(min=0)
    common = sides[..., 0] * sides[..., 1]
    return common / (area(a)[:, None] + area(b) - common + 1e-6)


def nearest(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, :, None] - b[:, None]).pow(2).sum(-1).amin(2)


def encode_positions(x: Tensor) -> Tensor:
    waves = [wave(x * 2.0**k) for k in range(10) for wave in (torch.sin, torch.cos)]
    return torch.cat([x, *waves], -1)


def render(density: Tensor, colour: Tensor) -> Tensor:
    depth = density / 64
    weights = (1 - torch.exp(-depth)) * torch.exp(depth - depth.cumsum(-1))
    return (weights[..., None] * colour.sigmoid()).sum(1)


add("box_overlaps", overlaps, uniform(4000, 4), uniform(4000, 4))
add("nearest_points", nearest, normal(8, 4096, 3), normal(8, 4096, 3))
add("city_distances", lambda a, b: (a[:, None] - b).abs().sum(-1), *[normal(2048, 128)] * 2)
add("encode_positions", encode_positions, uniform(500000, 3))
add("render_rays", render, uniform(32768, 192), normal(32768, 192, 3))

# ---- Images ----


def prepare(image: Tensor) -> Tensor:
    planes = image.permute(0, 3, 1, 2).float()
    return functional.interpolate(planes, (640, 640), mode="bilinear") / 255 - 0.5


def resize(mode: str) -> Callable[[Tensor], Tensor]:
    return partial(functional.interpolate, scale_factor=2.0, mode=mode)


def label_pixels(x: Tensor) -> Tensor:
    labels: Tensor = functional.interpolate(x, (512, 512), mode="bilinear").argmax(1)
    return labels


def warp(x: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(x, grid, align_corners=False)


def flow_field() -> Tensor:
    line = torch.linspace(-1, 1, 128)
    still = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    return still + torch.randn(8, 128, 128, 2) / 100


add("prepare_image", prepare, below(256, 8, 1080, 1920, 3, dtype=torch.uint8))
add("bilinear", resize("bilinear"), normal(8, 64, 128, 128))
add("bicubic", resize("bicubic"), normal(8, 32, 128, 128))
add("trilinear", resize("trilinear"), normal(1, 32, 48, 48, 48))
add("label_pixels", label_pixels, normal(2, 150, 128, 128))
add("warp", warp, normal(8, 64, 128, 128), flow_field)
add("moving_average", lambda x: functional.avg_pool1d(x, 25, 1, 12), normal(32, 321, 720))
add("volume_pool", lambda x: functional.max_pool3d(x, 3, 2, 1), normal(4, 64, 16, 56, 56))

# ---- Moving ----


def from_patches(x: Tensor) -> Tensor:
    return x.permute(0, 5, 1, 3, 2, 4).reshape(64, 3, 224, 224)


add("transpose", lambda x: x.transpose(1, 2).contiguous(), normal(16, 1024, 1024))
add("transpose_odd", lambda x: x.transpose(1, 2).contiguous(), normal(16, 1023, 1025))
add("from_patches", from_patches, normal(64, 14, 14, 16, 16, 3))

# ---- Order ----


def nucleus(logits: Tensor) -> Tensor:
    chances = logits.sort(-1, descending=True)[0].softmax(-1)
    return chances * (chances.cumsum(-1) - chances < 0.9)


def distinct(x: Tensor) -> Tensor:
    values: Tensor = torch.unique(x)
    return values


add("sort_one", lambda x: x.sort()[0], normal(8 << 20))
add("sort_long_rows", lambda x: x.sort()[0], normal(32, 128256))
add("sort_rows", lambda x: x.sort()[0], normal(512, 4096))
add("nucleus", nucleus, lambda: torch.randn(32, 128256) * 4)
add("unique", distinct, below(100000, 1 << 20), captures=False)

# ---- Scatters ----


def histogram(bins: Tensor) -> Tensor:
    zeros = torch.zeros(256, device=bins.device)
    return zeros.scatter_add(0, bins, torch.ones_like(bins, dtype=torch.float32))


def gather_up(how: str, places: int) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, owners: Tensor) -> Tensor:
        return x.new_zeros(places, x.shape[1]).scatter_reduce(0, owners.expand_as(x), x, how)

    return function


add("histogram", histogram, below(256, 4 << 20))
add("pool_graphs", gather_up("sum", 32), normal(500000, 64), below(32, 500000, 1))
add("sum_of_neighbours", gather_up("sum", 50000), normal(500000, 64), below(50000, 500000, 1))
add("max_of_neighbours", gather_up("amax", 50000), normal(500000, 64), below(50000, 500000, 1))
