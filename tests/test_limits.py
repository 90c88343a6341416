"""Models at and past the limits in src/base/limits.h."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Slice(all, zeros, limits, zeros, step)", np.arange(0, 2**34, 2**24)),
        (
            """rows = Reshape(all, square)  part = Slice(rows, zeros, ones, ones)
            y = Squeeze(part)""",
            np.arange(0, 2**34, 2**17),
        ),
    ],
    ids=["strided", "column"],
)
def test_a_small_part_of_a_huge_tensor_that_is_never_stored(device, body, expected):
    numbers = {"zero": 0, "one": 1, "limit": 2**34, "zeros": [0], "ones": [1]}
    numbers |= {"limits": [2**34], "step": [2**24], "square": [2**17, 2**17]}
    model = f"g () => (int64[N] y) {{ all = Range(zero, limit, one)  {body} }}"
    np.testing.assert_array_equal(device.run(model, constants=numbers)["y"], expected)
