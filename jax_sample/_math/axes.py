"""What an array's type says about the mesh axes that split it."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._spec.request import Shape

_Typed = jax.Array | jax.ShapeDtypeStruct


def mesh_of(*arrays: Any) -> Any:
    """The mesh in force, or else the arrays'. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, _Typed)]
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
    spec = tuple(jax.typeof(array).sharding.spec) if isinstance(array, _Typed) else ()
    return spec + (None,) * (array.ndim - len(spec))


def with_whole_rows(array: jax.Array) -> jax.Array:
    """Gathers the last axis, if an explicit mesh axis splits it."""
    *batch_spec, last = explicit_spec(array)
    if last is None:
        return array
    return jax.reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec(*batch_spec)))


def varying(*arrays: Any) -> frozenset[Hashable]:
    """Inside `shard_map`, the mesh axes over which any of the arrays' types says that it varies."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary_over(names: frozenset[Hashable], array: jax.Array) -> jax.Array:
    """Marks it so. The transpose of that sums its gradient over the devices that share it."""
    missing = tuple(sorted(names - varying(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def vary_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    return [vary_over(varying(*arrays), array) for array in arrays]


def has_types(axis: Hashable) -> bool:
    """Whether types tell what varies over a bound axis. Under `vmap` they do not."""
    return axis in varying(jax.lax.axis_index(axis))


def types_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.eval_shape`, whose own results lose their sharding if any mesh axis is automatic."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves, tree = jax.tree.flatten(shapes)
    types: Any = traced.out_avals
    placed = [
        x if own.sharding.mesh.empty else x.update(sharding=own.sharding)
        for x, own in zip(leaves, types, strict=True)
    ]
    return jax.tree.unflatten(tree, placed)


def zeros(rows: Shape, like: Any, rank: int = 1) -> jax.Array:
    """Zeros that have the type of `like`, with `rows` in place of its first `rank` axes."""
    sharding = sharding_like(like, len(rows), rank)
    array = jnp.zeros((*rows, *like.shape[rank:]), like.dtype, out_sharding=sharding)
    return vary_over(varying(like), array)


def sharding_like(array: Any, unsplit: int, dropped: int = 0) -> NamedSharding | None:
    """For an `out_sharding`: some unsplit axes, and then the array's without its first few.

    It is None unless there are explicit axes, and an array.
    """
    if array is None or not (mesh := mesh_of(array)).explicit_axes:
        return None
    return NamedSharding(mesh, PartitionSpec(*[None] * unsplit, *explicit_spec(array)[dropped:]))
