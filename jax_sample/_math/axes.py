"""What an array's type says about the mesh axes that split it."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def mesh_of(*arrays: Any) -> Any:
    """The mesh in force, or else the arrays'. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.Array)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def is_bound(axis: Hashable) -> bool:
    """Whether an enclosing `shard_map` has taken this axis, so that arrays are shards along it."""
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True


def names_in(axes: Any) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def explicit_spec(array: Any) -> tuple[Any, ...]:
    """The explicit mesh axes that split each of the array's axes."""
    spec = tuple(jax.typeof(array).sharding.spec) if isinstance(array, jax.Array) else ()
    return spec + (None,) * (array.ndim - len(spec))


def with_whole_rows(array: jax.Array) -> jax.Array:
    """Gathers the last axis, if an explicit mesh axis splits it."""
    *batch_spec, last = explicit_spec(array)
    if last is None:
        return array
    return jax.reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec(*batch_spec)))


def vary_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that any does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [
        array if axes == every else jax.lax.pcast(array, tuple(every - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]
