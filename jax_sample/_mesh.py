"""What the primitives' operands need under `shard_map` and under explicit mesh axes."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ._request import Arrays

Result = TypeVar("Result")


def vary_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that any does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [
        array if axes == every else jax.lax.pcast(array, tuple(every - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]


def with_automatic_axes(body: Callable[[Arrays], Result], operands: Arrays, rank: int) -> Result:
    """Under explicit mesh axes, lets XLA place the inside, and shards results as the batch is."""
    shardings = [jax.typeof(x).sharding for x in operands.values()]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return body(operands)
    logits_first = [jax.typeof(operands["logits"]).sharding, *shardings]
    specs = (sharding.spec[:rank] for sharding in logits_first)
    spec = next((spec for spec in specs if any(spec)), ())
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    result: Result = jax.sharding.auto_axes(body, axes=mesh.explicit_axes, out_sharding=sharding)(
        operands
    )
    return result
