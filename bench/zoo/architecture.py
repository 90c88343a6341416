"""An architecture, its inputs at several sizes, and its export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
Axes = dict[int, str]


class Wrapped(nn.Module):
    """Calls `function(model, *inputs)`, which gives a tensor or a tuple of them."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


@dataclass
class Architecture:
    model: nn.Module
    function: Callable[..., Any]
    data_sets: Sequence[Inputs]  # the first is the exporters' example
    axes: dict[str, Axes]

    def export(self, path: Path, exporter: str) -> None:
        example = self.data_sets[0]
        options: dict[str, Any] = {"dynamo": False, "dynamic_axes": self.axes, "opset_version": 18}
        if exporter == "dynamo":
            shapes = [dict.fromkeys(self.axes[name], torch.export.Dim.AUTO) for name in example]
            options = {"dynamo": True, "dynamic_shapes": (tuple(shapes),), "external_data": False}
        module = Wrapped(self.model, self.function).eval()
        with torch.no_grad():
            torch.onnx.export(
                module, tuple(example.values()), path, input_names=list(example), **options
            )


ARCHITECTURES: dict[str, Callable[[], Architecture]] = {}


def register(make: Callable[[], Architecture], name: str = "") -> None:
    def seeded() -> Architecture:
        torch.manual_seed(0)
        made = make()
        fill_weights(made.model)
        return made

    ARCHITECTURES[name or make.__name__] = seeded


def fill_weights(model: nn.Module) -> None:
    """Gives each layer a gain near 1 and a bias, so that all of a model shows in its outputs.

    The weights cycle through a prime number of values, which lets the exports compress.
    """
    values = torch.randn(251)
    values -= values.mean()
    for number, (name, weight) in enumerate(model.named_parameters()):
        cycle = values[(torch.arange(weight.numel()) * (1 + number % 7) + number) % len(values)]
        if weight.ndim > 1:
            weight.data = cycle.reshape(weight.shape) * (weight[0].numel() ** -0.5 * 0.9)
        elif name.endswith("bias"):
            weight.data = cycle.reshape(weight.shape) / 8
        else:
            weight.data = weight.data.clamp(min=0.5)


def configured(name: str, model: str = "AutoModel", /, **settings: Any) -> nn.Module:
    """A model of transformers, by the name of its architecture."""
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    made: nn.Module = getattr(transformers, model).from_config(config).float()
    return made
