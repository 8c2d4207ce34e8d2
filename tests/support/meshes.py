"""Meshes of CPU devices, and the collectives in a compiled program."""

import math
import re
from typing import NamedTuple

import jax
import pytest
from jax.sharding import AxisType

import support

ON_THE_CPU = [
    pytest.mark.usefixtures("_on_the_cpu"),
    pytest.mark.parametrize("implementation", ["fused", "xla"]),
]

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


class Collective(NamedTuple):
    kind: str
    elements: int  # That one device receives.


def make_mesh(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def run(function, *arguments):
    """The results, and the program's collectives."""

    def elements(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return sum(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes)

    compiled = jax.jit(function).lower(*arguments).compile()
    found = COLLECTIVE.findall(compiled.as_text())
    return compiled(*arguments), [Collective(kind, elements(types)) for types, kind in found]


def assert_agree(got, wanted):
    jax.tree.map(support.assert_close, jax.device_get(got), jax.device_get(wanted))
