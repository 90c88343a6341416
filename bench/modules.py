"""Architectures for workloads.py, written out as their usual implementations spell them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class RootMeanSquareNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, groups: int, inner: int) -> None:
        super().__init__()
        self.size, self.sharing = width // heads, heads // groups
        self.norms = nn.ModuleList(RootMeanSquareNorm(width) for _ in range(2))
        self.query, self.mix = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, groups * self.size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def repeated(self, x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, self.sharing, -1, -1).flatten(1, 2)

    def forward(
        self, x: Tensor, angles: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.norms[0](x)
        q, k, v = (
            project(normed).reshape(x.shape[0], 1, -1, self.size).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        keys, values = torch.cat([keys, rotated(k, angles)], 2), torch.cat([values, v], 2)
        mixed = functional.scaled_dot_product_attention(
            rotated(q, angles), self.repeated(keys), self.repeated(values)
        )
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed)), keys, values


class DecoderStep(nn.Module):
    """One token of a Llama-style decoder. It returns the logits, and then the longer cache."""

    def __init__(
        self, layers: int, width: int, heads: int, groups: int, inner: int, vocabulary: int
    ) -> None:
        super().__init__()
        self.size = width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, heads, groups, inner) for _ in range(layers)
        )
        self.norm = RootMeanSquareNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        exponents = torch.arange(0, self.size, 2, device=tokens.device).float() / self.size
        angles = positions[:, None, :, None].float() / 10000.0**exponents
        angles = torch.cat([angles, angles], -1)
        x, longer = self.embedding(tokens), []
        for index, layer in enumerate(self.layers):
            x, *pair = layer(x, angles, cache[2 * index], cache[2 * index + 1])
            longer += pair
        return self.head(self.norm(x)), *longer


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1),
            nn.GroupNorm(32, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1),
        )  # fmt: skip
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.shortcut(x) + self.body(x)
        return total


class UNet(nn.Module):
    """A diffusion model's convolutional U-Net, with GroupNorm."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        pairs = list(zip(widths, widths[1:], strict=False))
        self.first = nn.Conv2d(4, widths[0], 3, padding=1)
        self.falling = nn.ModuleList(ResidualBlock(a, a) for a, _ in pairs)
        self.down = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairs)
        self.middle = nn.Sequential(*(ResidualBlock(widths[-1], widths[-1]) for _ in range(2)))
        self.up = nn.ModuleList(nn.Conv2d(b, b, 3, padding=1) for _, b in pairs[::-1])
        self.rising = nn.ModuleList(ResidualBlock(a + b, a) for a, b in pairs[::-1])
        self.last = nn.Sequential(
            nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 4, 3, padding=1)
        )

    def forward(self, latents: Tensor) -> Tensor:
        x, skips = self.first(latents), []
        for block, down in zip(self.falling, self.down, strict=True):
            skips.append(block(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, block in zip(self.up, self.rising, strict=True):
            x = block(torch.cat([up(functional.interpolate(x, scale_factor=2.0)), skips.pop()], 1))
        output: Tensor = self.last(x)
        return output


def activated(before: int, after: int, side: int = 1, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.SiLU())


class PartialStage(nn.Module):
    """Half of the channels go through the blocks, and a last layer sees every block's result."""

    def __init__(self, before: int, after: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = after // 2, residual
        self.first, self.last = activated(before, after), activated((2 + depth) * half, after)
        self.blocks = nn.ModuleList(
            nn.Sequential(activated(half, half, 3), activated(half, half, 3)) for _ in range(depth)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = list(self.first(torch.cat(inputs, 1)).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        output: Tensor = self.last(torch.cat(parts, 1))
        return output


class Detector(nn.Module):
    """A one-stage detector in the shape of YOLOv8-s: distances to a box's sides, and 80 scores."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = activated(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(activated(n // 2, n, 3, 2), PartialStage(n, n, depth, True))
            for n, depth in [(64, 1), (128, 2), (256, 2), (512, 1)]
        )
        self.narrow, self.pooled = activated(512, 256), activated(1024, 512)
        self.rising = nn.ModuleList(PartialStage(3 * n, n) for n in (256, 128))
        self.down = nn.ModuleList(activated(n, n, 3, 2) for n in (128, 256))
        self.falling = nn.ModuleList(PartialStage(3 * n, 2 * n) for n in (128, 256))
        self.heads = nn.ModuleList(
            nn.Sequential(activated(n, m, 3), activated(m, m, 3), nn.Conv2d(m, outputs, 1))
            for n in (128, 256, 512)
            for m, outputs in [(64, 64), (128, 80)]
        )

    def forward(self, images: Tensor) -> Tensor:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pools = [self.narrow(features.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = [self.pooled(torch.cat(pools, 1))]
        for stage in self.rising:
            larger = functional.interpolate(coarse[-1], scale_factor=2.0)
            coarse.append(stage(larger, features.pop()))
        levels = [coarse.pop()]
        for down, stage in zip(self.down, self.falling, strict=True):
            levels.append(stage(down(levels[-1]), coarse.pop()))
        results = [head(levels[i // 2]) for i, head in enumerate(self.heads)]
        places = torch.cat([torch.cat(results[i : i + 2], 1).flatten(2) for i in (0, 2, 4)], 2)
        bins = places[:, :64].unflatten(1, (4, 16)).softmax(2)
        distances = (bins * torch.arange(16, device=bins.device).to(bins.dtype)[:, None]).sum(2)
        return torch.cat([distances, places[:, 64:].sigmoid()], 1)


def volume_stage(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(before, after, 3, stride, 1), nn.InstanceNorm3d(after, affine=True),
        nn.LeakyReLU(),
        nn.Conv3d(after, after, 3, 1, 1), nn.InstanceNorm3d(after, affine=True),
        nn.LeakyReLU(),
    )  # fmt: skip


class VolumeUNet(nn.Module):
    """A segmenter of medical scans, in the shape of nnU-Net's."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        pairs = list(zip(widths, widths[1:], strict=False))
        self.first = volume_stage(1, widths[0])
        self.falling = nn.ModuleList(volume_stage(a, b, 2) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.rising = nn.ModuleList(volume_stage(2 * a, a) for a, _ in pairs[::-1])
        self.last = nn.Conv3d(widths[0], classes, 1)

    def forward(self, scans: Tensor) -> Tensor:
        skips = [self.first(scans)]
        for stage in self.falling:
            skips.append(stage(skips[-1]))
        x = skips.pop()
        for up, stage in zip(self.up, self.rising, strict=True):
            x = stage(torch.cat([up(x), skips.pop()], 1))
        output: Tensor = self.last(x)
        return output


class DenseBlock(nn.Module):
    """Each convolution sees the input and all that came before it."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(
            nn.Conv2d(width + i * growth, growth, 3, padding=1) for i in range(4)
        )
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for convolution in self.growing:
            parts.append(functional.leaky_relu(convolution(torch.cat(parts, 1)), 0.2))
        output: Tensor = x + 0.2 * self.last(torch.cat(parts, 1))
        return output


class Upscaler(nn.Module):
    """Four times the size, in the shape of ESRGAN with `depth` groups of three dense blocks."""

    def __init__(self, depth: int, width: int = 64) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.groups = nn.ModuleList(
            nn.Sequential(*(DenseBlock(width, width // 2) for _ in range(3))) for _ in range(depth)
        )
        self.body, self.fine = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.up = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        x = start = self.first(images)
        for group in self.groups:
            x = x + 0.2 * group(x)
        x = start + self.body(x)
        for up in self.up:
            x = functional.leaky_relu(up(functional.interpolate(x, scale_factor=2.0)), 0.2)
        output: Tensor = self.last(functional.leaky_relu(self.fine(x), 0.2))
        return output
