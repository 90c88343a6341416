"""Times attention in float16 on the GPU, beside the fastest of PyTorch's fused kernels.

A model is four layers that share keys, values and a mask, spelt as PyTorch's exporters spell them.
Times are of one layer. The peer is told when a mask is causal, and is given any other as a tensor.
The error is Tenon's relative L2 distance from PyTorch's float32 result.
"""

import argparse
import fnmatch
import statistics
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import tenon
from common import Array, markdown_row, markdown_table, relative_error

LAYERS, RUNS, REACH = 4, 30, 128

# Each makes `keep` from `padding` [B, 1, 1, N], `pattern` [B, 1, M, N] or `distance` [M, N].
MASKS = {
    "padded": "keep = Identity(padding)",
    "causal": "earlier = LessOrEqual(distance, zero) keep = And(earlier, padding)",
    "window": "far = Abs(distance) keep = LessOrEqual(far, reach)",
    "random": "keep = Identity(pattern)",
}


@dataclass
class Case:
    batch: int
    heads: int
    length: int
    depth: int
    mask: str = "none"

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.heads}x{self.length}x{self.depth} {self.mask}"

    def model(self) -> onnx.ModelProto:
        batch, length = self.batch, self.length
        operand = f"float16[{batch}, {length}, {self.heads}, {self.depth}]"
        ports = [f"{operand} {name}" for name in ("x0", "k", "v")]
        ports += [f"bool{list(mask.shape)} {name}" for name, mask in self.masks().items()]
        nodes = f"""zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
            length = Constant<value_int = {length}>() reach = Constant<value_int = {REACH}>()
            last = Constant<value_ints = [-1]>() nothing = Constant<value_float = 0.0>()
            lowest = Constant<value_float = -3.4028234e38>()
            scale = Constant<value_float = {self.depth**-0.5}>()
            columns = Range(zero, length, one) rows = Unsqueeze(columns, last)
            distance = Sub(columns, rows)
            keys = Transpose<perm = [0, 2, 3, 1]>(k) values = Transpose<perm = [0, 2, 1, 3]>(v)
            """
        if self.mask in MASKS:
            nodes += f"{MASKS[self.mask]} bias = Where(keep, nothing, lowest)\n"
        for i in range(LAYERS):
            score = f"Add(scaled{i}, bias)" if self.mask in MASKS else f"Identity(scaled{i})"
            nodes += f"""q{i} = Transpose<perm = [0, 2, 1, 3]>(x{i})
                product{i} = MatMul(q{i}, keys) wide{i} = Cast<to = 1>(product{i})
                scaled{i} = Mul(wide{i}, scale) score{i} = {score}
                weights{i} = Softmax(score{i}) narrow{i} = Cast<to = 10>(weights{i})
                mixed{i} = MatMul(narrow{i}, values)
                x{i + 1} = Transpose<perm = [0, 2, 1, 3]>(mixed{i})
                """
        return onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["": 21]>
            attention ({", ".join(ports)}) => ({operand} x{LAYERS}) {{ {nodes} }}"""
        )

    def masks(self) -> dict[str, Array]:
        """Padded samples keep from half to all of their keys; causal ones keep all."""
        random = np.random.default_rng(0)
        if self.mask == "random":
            return {"pattern": random.random((self.batch, 1, self.length, self.length)) < 0.8}
        least = {"padded": self.length // 2, "causal": self.length}.get(self.mask)
        if least is None:
            return {}
        kept = random.integers(least, self.length + 1, (self.batch, 1, 1, 1))
        return {"padding": np.arange(self.length) < kept}

    def inputs(self) -> dict[str, Array]:
        random, shape = np.random.default_rng(1), (self.batch, self.length, self.heads, self.depth)
        operands = {n: 2 * random.standard_normal(shape, np.float32) for n in ("x0", "k", "v")}
        operands["k"] /= 2
        return {name: x.astype(np.float16) for name, x in operands.items()} | self.masks()


CASES = [
    Case(32, 12, 128, 64, "padded"),
    Case(32, 12, 197, 64),
    Case(4, 12, 256, 64, "causal"),
    Case(16, 12, 512, 64, "padded"),
    Case(1, 8, 1500, 64),
    Case(2, 16, 1024, 72),
    Case(2, 8, 4096, 40),
    Case(2, 16, 4096, 64),
    Case(1, 24, 4608, 128),
    Case(4, 12, 1024, 64, "causal"),
    Case(1, 32, 4096, 128, "causal"),
    Case(2, 8, 2048, 256, "causal"),
    Case(2, 12, 4096, 64, "window"),
    Case(2, 16, 2048, 64, "random"),
]


def in_torch(case: Case, inputs: dict[str, Array]) -> tuple[Array, float, str]:
    """The float32 result, and the least time in milliseconds with its kernel's name."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    given = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    places = torch.arange(case.length, device="cuda")
    window = (places - places[:, None]).abs() <= REACH
    keep = {"padded": given.get("padding"), "random": given.get("pattern"), "window": window}
    mask = keep.get(case.mask)
    bias = None if mask is None else torch.where(mask, 0.0, -torch.inf).half()

    def run(dtype: Any) -> Any:
        x, k, v = (given[name].to(dtype).transpose(1, 2) for name in ("x0", "k", "v"))
        for _ in range(LAYERS):
            x = torch.nn.functional.scaled_dot_product_attention(
                x, k, v, None if bias is None else bias.to(dtype), is_causal=case.mask == "causal"
            )
        return x.transpose(1, 2)

    times = []
    for name in ("FLASH", "CUDNN", "EFFICIENT"):
        graph = torch.cuda.CUDAGraph()
        with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
            try:
                run(torch.float16)
            except RuntimeError:  # it does not take this case
                continue
            with torch.cuda.graph(graph):
                run(torch.float16)
        events = [torch.Event(enable_timing=True) for _ in range(RUNS + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        laps = [events[i].elapsed_time(events[i + 1]) for i in range(RUNS)]
        times.append((statistics.median(laps), name.lower()))
    return run(torch.float32).cpu().numpy(), *min(times)


def measure(case: Case) -> list[str]:
    inputs = case.inputs()
    expected, peer, kernel = in_torch(case, inputs)
    engine = tenon.compile(case.model().SerializeToString(), device="cuda")
    error = relative_error(engine.run(inputs)[f"x{LAYERS}"], expected)
    own = statistics.median(engine.context().time(inputs, runs=RUNS))
    times = [f"{1000 * time / LAYERS:.1f}" for time in (own, peer)]
    return [case.name, *times, kernel, f"{peer / own:.2f}", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="such as '*causal'; default: all")
    options = parser.parse_args()
    cases = [c for c in CASES if any(fnmatch.fnmatch(c.name, name) for name in options.names)]
    if not cases:
        parser.error(f"no case matches; there are {', '.join(c.name for c in CASES)}")
    warnings.simplefilter("ignore")  # PyTorch says why each kernel declines
    heads = ["batch x heads x length x depth, mask", "Tenon, us", "PyTorch, us", "its kernel"]
    print(markdown_table([*heads, "speed-up", "error"], []))
    for case in cases:
        print(markdown_row(measure(case)), flush=True)


if __name__ == "__main__":
    main()
