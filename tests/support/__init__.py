"""What the end-to-end tests share. Most need only the `device` fixture:

def test_sign(device):
    device.check("g (int64[N] x) => (int64[N] y) { y = Sign(x) }", {"x": np.array([-3, 0, 5])})
"""

from .cases import as_model, expected_outputs, write_case
from .command import BUILD, CASES, ROOT, Device, tenon
from .machine import find_nvrtc, has_gpu

__all__ = [
    "BUILD",
    "CASES",
    "ROOT",
    "Device",
    "as_model",
    "expected_outputs",
    "find_nvrtc",
    "has_gpu",
    "tenon",
    "write_case",
]
