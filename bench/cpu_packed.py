"""Time matmuls with packed weights on the cpu device, in turn with float32 weights of that size.

Each figure is the packed matmul's time over the wide one's: the least of many turns, on one thread.
TENON_CPU_ISA picks the instruction set. The tenon package must be importable.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import tenon
from quantized_models import Graph

# Bits of a code, and codes in a block.
FORMS = {"INT8": (8, 128), "INT8_32": (8, 32), "INT4_32": (4, 32), "NF4": (4, 64)}
LAYERS = 8  # which share their weights, so that a call's own cost is small


def write(path: Path, form: str, size: int) -> None:
    g, random = Graph(), np.random.default_rng(0)
    bits, block = FORMS.get(form, (8, 128))
    codes = random.integers(0, 256, (size, size // block, block * bits // 8), np.uint8)
    gain = (1 if form == "NF4" else 2 ** (1 - bits)) * (3 / size) ** 0.5
    scales = (gain * random.uniform(0.9, 1.1, size * size // block)).astype(np.float32)
    sizes = {"domain": "com.microsoft", "K": size, "N": size, "block_size": block}
    wide = (random.standard_normal((size, size)) / size**0.5).astype(np.float32)
    arrays = [wide] if form == "wide" else [codes.ravel() if form == "NF4" else codes, scales]
    weights = [g.node("Identity", array) for array in arrays]
    x = g.input("rows", size)
    for _ in range(LAYERS):
        if form == "wide":
            x = g.node("MatMul", x, *weights)
        elif form == "NF4":
            x = g.node("MatMulBnb4", x, *weights, quant_type=1, **sizes)
        else:
            x = g.node("MatMulNBits", x, *weights, bits=bits, **sizes)
    g.save([x], path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=384, help="of the square weights")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 6, 8, 16, 64])
    parser.add_argument("--turns", type=int, default=100)
    options = parser.parse_args()
    engines = {}
    with tempfile.TemporaryDirectory() as folder:
        for form in ["wide", *FORMS]:
            path = Path(folder) / f"{form}.onnx"
            write(path, form, options.size)
            engines[form] = tenon.compile(path, device="cpu", threads=1)
    print("rows  wide, us", *(f"{form:>8}" for form in FORMS))
    for rows in options.rows:
        inputs = {"x0": np.random.default_rng(1).standard_normal((rows, options.size), np.float32)}
        least = dict.fromkeys(engines, float("inf"))
        for _ in range(options.turns):
            for form, engine in engines.items():
                engine.run(inputs)
                start = time.perf_counter()
                engine.run(inputs)
                least[form] = min(least[form], time.perf_counter() - start)
        ratios = (f"{least[form] / least['wide']:8.2f}" for form in FORMS)
        print(f"{rows:4} {least['wide'] / LAYERS * 1e6:9.1f}", *ratios)


if __name__ == "__main__":
    main()
