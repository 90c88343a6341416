"""Recurrent and graph networks, from PyTorch's own layers."""

import torch
from torch import Tensor, nn

from .architecture import Architecture, Inputs, register


@register
def lstm_tagger() -> Architecture:
    """Two bidirectional layers over sentences of different lengths."""

    def tag(model: nn.ModuleList, ids: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(model[0](ids), lengths, batch_first=True)
        states, _ = nn.utils.rnn.pad_packed_sequence(model[1](packed)[0], batch_first=True)
        return model[2](states).log_softmax(-1)

    def sentences(*lengths: int) -> Inputs:
        return {
            "ids": torch.randint(50, (len(lengths), lengths[0])),
            "lengths": torch.tensor(lengths),
        }

    layers = [nn.Embedding(50, 8), nn.LSTM(8, 12, 2, bidirectional=True), nn.Linear(24, 5)]
    axes = {"ids": {0: "batch", 1: "length"}, "lengths": {0: "batch"}}
    return Architecture(nn.ModuleList(layers), tag, [sentences(6, 4), sentences(9, 9, 2)], axes)


@register
def crnn() -> Architecture:
    """Convolutions over a line of text, and a GRU along it."""

    def read(model: nn.ModuleList, images: Tensor) -> Tensor:
        columns = model[0](images).flatten(1, 2).permute(2, 0, 1)
        return model[2](model[1](columns)[0]).log_softmax(-1)

    features = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    model = nn.ModuleList([features, nn.GRU(32, 16, bidirectional=True), nn.Linear(32, 11)])
    data_sets = [{"images": torch.randn(2, 1, 8, 14)}, {"images": torch.randn(3, 1, 8, 25)}]
    return Architecture(model, read, data_sets, {"images": {0: "batch", 3: "width"}})


def graph(nodes: int, edges: int) -> Inputs:
    return {"x": torch.randn(nodes, 8), "edges": torch.randint(nodes, (2, edges))}


GRAPH_AXES = {"x": {0: "nodes"}, "edges": {1: "edges"}}


def sum_into(like: Tensor, targets: Tensor, messages: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_add(0, targets[:, None].expand_as(messages), messages)


@register
def graph_convolution() -> Architecture:
    """Kipf and Welling's GCN, over a list of edges."""

    def convolve(model: nn.ModuleList, x: Tensor, edges: Tensor) -> Tensor:
        loops = torch.arange(x.shape[0])
        edges = torch.cat([edges[:, edges[0] != edges[1]], torch.stack([loops, loops])], 1)
        sources, targets = edges[0], edges[1]
        scale = sum_into(x[:, :1], targets, torch.ones_like(x[sources, :1])).rsqrt()
        for layer in model:
            x = layer(x)
            x = sum_into(x, targets, x[sources] * scale[sources] * scale[targets]).relu()
        return x

    model = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 5)])
    return Architecture(model, convolve, [graph(9, 30), graph(40, 70)], GRAPH_AXES)


@register
def graph_attention() -> Architecture:
    """GATv2: a softmax over each node's incoming edges, for each of four heads."""

    def attend(model: nn.ModuleList, x: Tensor, edges: Tensor) -> Tensor:
        sources, targets, values = edges[0], edges[1], model[0](x)
        scores = model[2](nn.functional.leaky_relu(values[sources] + model[1](x)[targets], 0.2))
        index, floor = targets[:, None].expand_as(scores), torch.full_like(x[:, :4], -1e9)
        powers = (scores - floor.scatter_reduce(0, index, scores, "amax")[targets]).exp()
        weights = powers / sum_into(floor, targets, powers)[targets]
        messages = values[sources].reshape(-1, 4, 4) * weights[..., None]
        return nn.functional.elu(sum_into(values, targets, messages.flatten(1)))

    model = nn.ModuleList([nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 4)])
    return Architecture(model, attend, [graph(9, 30), graph(40, 70)], GRAPH_AXES)
