"""Checks a model in fp16 or float32, and reads the steps of its plan."""

import re
from typing import NamedTuple

from .exact import integers

FP16 = ["--precision=fp16"]


class Step(NamedTuple):
    primitive: str
    text: str


def whole_numbers(**shapes):
    return {name: integers(*shape, kind="float") for name, shape in shapes.items()}


def checked_steps(device, model, constants, *data_sets, tolerance=0, flags=FP16, **options):
    """The steps of each run, those of loops among them."""
    shared = {"constants": constants, "flags": flags, "env": {"TENON_CUDA_TUNE": "0"}}
    device.check(model, *data_sets, rtol=tolerance, atol=tolerance, **shared, **options)
    listing = device.inspect(model, **shared)
    return [Step(*found) for found in re.findall(r"^ +\d+  (\w+) +(.*)$", listing, re.M)]


def count(steps, *primitives):
    return sum(step.primitive in primitives for step in steps)
