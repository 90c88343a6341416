"""The targets, and how to lay out their seeds."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from support import BUILD

from . import array_seeds, model_seeds


@dataclass
class Target:
    name: str
    seeds: Callable[[], Iterable[bytes]]
    longest: int  # input, in bytes

    @property
    def program(self):
        return BUILD / "fuzz" / f"fuzz_{self.name}"

    def write_seeds(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for seed in self.seeds():
            if len(seed) <= self.longest:
                (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


TARGETS = {
    target.name: target
    for target in [
        Target("model", model_seeds.models, 8192),
        Target("engine", model_seeds.engines, 16384),
        Target("npy", array_seeds.npy, 1024),
        Target("npz", array_seeds.npz, 2048),
        Target("pb", array_seeds.pb, 1024),
    ]
}
