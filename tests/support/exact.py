"""Operands that are small integers, so that every sum is exact and any wrong element shows."""

import ml_dtypes
import numpy as np

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}
RANDOM = np.random.default_rng(0)


def integers(*shape, kind="float16"):
    return RANDOM.integers(-1, 2, shape).astype(TYPES[kind])


def wide(array):
    return array.astype(np.float64)


def convolve(x, w, strides, dilations, pads):
    """The shapes tell how many groups there are."""
    rank = len(strides)
    x = np.pad(wide(x), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    groups = x.shape[1] // w.shape[1]
    pairs = zip(np.split(windows, groups, 1), np.split(wide(w), groups), strict=True)
    places, taps = "dhw"[:rank], "trs"[:rank]
    rule = f"nc{places}{taps},kc{taps}->nk{places}"
    return np.concatenate([np.einsum(rule, *pair, optimize=True) for pair in pairs], 1)
