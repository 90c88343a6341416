"""Branches of short steps run side by side, once their sizes have come before. The twin runs them
in the order least like the plan's."""

import json
import re

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
UNTUNED = {"TENON_CUDA_TUNE": "0"}


class Branches:
    """The text of a model's nodes, and their weights."""

    def __init__(self, width=32, dtype=np.float32):
        self.width, self.dtype, self.lines, self.constants = width, dtype, [], {}

    def chain(self, x, y, length):
        for i in range(length):
            weights = RANDOM.normal(0, 1.5 * self.width**-0.5, (self.width, self.width))
            self.constants[f"{y}_w{i}"] = weights.astype(self.dtype)
            made = y if i == length - 1 else f"{y}_{i}"
            self.lines.append(f"{made}_p = MatMul({x}, {y}_w{i}) {made} = {self.bend(y)}({made}_p)")
            x = made
        return self

    @staticmethod
    def bend(y):
        """Chains that start alike would be merged."""
        return ["Tanh", "Sin", "Softsign"][sum(y.encode()) % 3]

    def add(self, line):
        self.lines.append(line)
        return self

    def model(self, signature):
        return f"g {signature} {{ {' '.join(self.lines)} }}"


def towers(count, length, **options):
    net, names = Branches(**options), [f"t{i}" for i in range(count)]
    for name in names:
        net.chain("x", name, length)
    return net.add(f"y = Sum({', '.join(names)})")


def rows(count, width=32, dtype=np.float32):
    return RANDOM.normal(size=(count, width)).astype(dtype)


def lanes_of(cuda, model, constants, **options):
    plan = cuda.inspect(model, constants=constants, **{"env": UNTUNED} | options)
    return [int(lane) for lane in re.findall(r" in lane (\d+)", plan)]


def check(cuda, net, signature, *data_sets, **options):
    model = net.model(signature)
    assert max(lanes_of(cuda, model, net.constants, **options)) > 0
    cuda.check(model, *data_sets, constants=net.constants, **{"env": UNTUNED} | options)


@pytest.mark.parametrize("count", [2, 3, 11])
def test_towers_at_sizes_that_come_again(cuda, count):
    sizes = [4, 4, 9, 4, 0, 9, 0, 9]
    signature = "(float[N, 32] x) => (float[N, 32] y)"
    check(cuda, towers(count, 6), signature, *({"x": rows(n)} for n in sizes))


def test_branches_that_exchange_their_results(cuda):
    net = Branches().chain("x", "a0", 5).chain("x", "b0", 6).chain("x", "c0", 4)
    for i in range(3):
        for own, other in "ab", "bc", "ca":
            net.add(f"{own}{i}_in = Add({own}{i}, {other}{i})")
            net.chain(f"{own}{i}_in", f"{own}{i + 1}", 4 + i)
    signature = (
        "(float[4, 32] x) => (float[4, 32] a3, float[4, 32] b3, float[4, 32] c1, float[4, 32] c3)"
    )
    check(cuda, net, signature, *({"x": rows(4)} for _ in range(3)))


def test_a_branch_with_nothing_to_do(cuda):
    net = Branches().chain("x", "start", 1).chain("start", "a", 6).chain("z", "b", 6)
    net.add("both = Concat<axis = 0>(a, b)").chain("both", "y", 2)
    signature = "(float[N, 32] x, float[M, 32] z) => (float[K, 32] y)"
    sizes = [(3, 0), (0, 3), (3, 0), (0, 3), (2, 2), (2, 2)]
    check(cuda, net, signature, *({"x": rows(n), "z": rows(m)} for n, m in sizes))


def test_a_scatter_waits_for_all_that_read_its_base(cuda):
    net = Branches().chain("x", "base", 1).chain("x", "early", 6)
    net.add("seen = Add(early, base)").chain("seen", "a", 1).chain("z", "news", 5)
    net.add("changed = ScatterND(base, at, news)").chain("changed", "b", 5)
    net.constants["at"] = np.int64([[2], [0]])
    signature = "(float[4, 32] x, float[2, 32] z) => (float[4, 32] a, float[4, 32] b)"
    check(cuda, net, signature, *({"x": rows(4), "z": rows(2)} for _ in range(3)))


def test_forks_on_both_sides_of_a_loop_and_a_read(cuda):
    net = (
        Branches()
        .chain("x", "a", 6)
        .chain("x", "b", 6)
        .add("""s = Add(a, b)
        looped = Loop(turns, , s) <body = step (int64 i, bool go, float[4, 32] p)
            => (bool more, float[4, 32] q) { more = Identity(go) q = MatMul(p, a_w0) }>
        positive = Greater(looped, x)
        found = NonZero(positive)""")
    )
    net.chain("looped", "c", 6).chain("looped", "d", 6).add("y = Add(c, d)")
    signature = "(float[4, 32] x, int64 turns) => (int64[2, K] found, float[4, 32] y)"
    check(cuda, net, signature, *({"x": rows(4), "turns": np.array(n)} for n in (1, 2, 2, 0)))


@pytest.mark.parametrize("cuda", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("only", ["split", "cuBLASLt", "prompt"])
def test_lanes_have_their_own_workspaces(cuda, only):
    net = towers(4, 8, width=1024, dtype=np.float16)
    model = net.model("(float16[64, 1024] x) => (float16[64, 1024] y)")
    env = UNTUNED | {"TENON_CUDA_ONLY": only, "TENON_CUDA_TILINGS": "999"}
    assert only in cuda.inspect(model, constants=net.constants, env=env)
    assert max(lanes_of(cuda, model, net.constants, env=env)) > 1
    data_sets = [{"x": rows(64, 1024, np.float16)} for _ in range(2)]
    alone = [[cuda.run(model, x, constants=net.constants, env=env)["y"]] for x in data_sets]
    options = {"constants": net.constants, "env": env, "rtol": 0, "atol": 0}
    cuda.check(model, *data_sets * 50, expected=alone * 50, **options)


@pytest.mark.parametrize(
    ("count", "size", "options"),
    [
        (1, 4, {}),
        (3, 1 << 22, {}),
        (3, 4, {"flags": ["--no-optimize"]}),
        (3, 4, {"env": UNTUNED | {"TENON_CUDA_LANES": "1"}}),
    ],
)
def test_where_there_are_no_lanes(cuda, count, size, options):
    net = towers(count, 6)
    model = net.model(f"(float[{size}, 32] x) => (float[{size}, 32] y)")
    assert not lanes_of(cuda, model, net.constants, **options)


def scratch_tensors(cuda, net, signature):
    """How many tensors of 8 rows the scratch memory would hold."""
    path, report = cuda.save(net.model(signature), constants=net.constants), cuda.new_path("json")
    cuda.tenon("bench", path, "--runs=1", "--json", report, env=UNTUNED)
    return json.loads(report.read_text())["scratch_bytes"] / rows(8).nbytes


def test_a_lane_reuses_its_own_memory(cuda):
    assert scratch_tensors(cuda, towers(3, 20), "(float[8, 32] x) => (float[8, 32] y)") <= 8


def test_a_lane_runs_only_so_far_ahead(cuda):
    net, turns = Branches(), 60
    for i in range(turns):
        net.chain(f"x{i}", f"seen{i}", 2).add(f"sum{i} = Add(h{i}, seen{i})")
        net.chain(f"sum{i}", f"h{i + 1}", 2)
    names = ["h0", *(f"x{i}" for i in range(turns))]
    inputs = ", ".join(f"float[8, 32] {name}" for name in names)
    signature = f"({inputs}) => (float[8, 32] h{turns})"
    assert scratch_tensors(cuda, net, signature) <= 30
    check(cuda, net, signature, *({name: rows(8) for name in names} for _ in range(2)))


def test_a_count_of_lanes_that_there_cannot_be(cuda):
    path = cuda.save("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    refusal = cuda.tenon("run", path, env={"TENON_CUDA_LANES": "0"}, status=2).stderr
    assert "TENON_CUDA_LANES is '0'" in refusal
