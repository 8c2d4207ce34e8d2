"""A sum over rows on a mesh. Each device loops over its own, with the head gathered beforehand.

The body holds the user's code, which may close over sharded arrays and name the mesh's axes. In a
`shard_map` it could do neither. So the devices' rows are an axis of a `vmap`, which the mesh
splits.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ..._math import axes
from ..._spec.arrays import Arrays, without
from ..._spec.request import Shape
from ..slices import MOST_ROWS
from .batch_specs import explicit_batch_spec, of_rows, with_likely_axes

# From a device's arrays and their batch's shape, to a scalar and to arrays with the batch's axes.
SummingBody = Callable[[Arrays, Shape], tuple[jax.Array, Arrays]]


def run(
    body: SummingBody,
    arrays: Arrays,
    batch: Shape,
    whole: frozenset[str],
    vocabularies: dict[str, int],
    vocab_axes: tuple[Hashable, ...] | None,
) -> tuple[jax.Array, Arrays]:
    """The sum over all devices, and the other results.

    The `whole` arrays have no batch axes, and `vocabularies` has each array's axis of the
    vocabulary. `vocab_axes` are the automatic axes that split that. None leaves them all to XLA.
    """
    mesh = axes.mesh_of(*arrays.values())
    spec = explicit_batch_spec(without(arrays, *whole).values(), len(batch))
    if vocab_axes is not None:
        spec = with_likely_axes(spec, batch, mesh, vocab_axes)
    row_axes = [name for names in spec for name in axes.names_in(names)]

    def placed(name: str, array: jax.Array) -> jax.Array:
        entries = [] if name in whole else [*of_rows(spec, array, batch)]
        entries += [None] * (array.ndim - len(entries))
        if (at := vocabularies.get(name)) is not None:
            names = axes.names_in(axes.explicit_spec(array)[at]) + (vocab_axes or ())
            entries[at] = tuple(name for name in names if name not in row_axes)

        def over(kind: tuple[Hashable, ...]) -> NamedSharding:
            own = (tuple(n for n in axes.names_in(names) if n in kind) or None for names in entries)
            return NamedSharding(mesh, PartitionSpec(*own))

        if mesh.explicit_axes:
            array = jax.reshard(array, over(mesh.explicit_axes))
        if vocab_axes is not None:
            array = jax.lax.with_sharding_constraint(array, over(mesh.auto_axes))
        return array

    def on_devices(function: SummingBody, arrays: Arrays, own: Shape = ()) -> tuple[Any, Arrays]:
        """Maps over the devices along each axis of the batch after those that `own` has."""
        at = len(own)
        if at == len(batch):
            return function(arrays, own)
        if not spec[at]:
            return on_devices(function, arrays, (*own, batch[at]))
        size = batch[at] // math.prod(mesh.shape[name] for name in axes.names_in(spec[at]))
        split = {
            name: x.reshape(*x.shape[:at], batch[at] // size, size, *x.shape[at + 1 :])
            for name, x in without(arrays, MOST_ROWS, *whole).items()
            if x.shape[at] == batch[at]
        }
        scalars, results = jax.vmap(
            lambda part: on_devices(function, arrays | part, (*own, size)), at, (0, at)
        )(split)
        return scalars, {name: jax.lax.collapse(x, at, at + 2) for name, x in results.items()}

    def count_rows(own: Arrays, rows: Shape) -> tuple[jax.Array, Arrays]:
        return jnp.broadcast_to(own["where"], rows).sum(dtype=jnp.int32), {}

    def on_mesh(arrays: Arrays) -> tuple[jax.Array, Arrays]:
        arrays = {name: placed(name, array) for name, array in arrays.items()}
        if row_axes and "where" in arrays:
            # A `vmap` can skip a slice only on all devices together.
            arrays[MOST_ROWS] = on_devices(count_rows, arrays)[0].max()
        totals, results = on_devices(body, arrays)
        return totals.sum(), results

    # `vmap` over an explicit axis needs the mesh in force, even if the arrays name it.
    with jax.sharding.use_abstract_mesh(
        mesh if mesh.explicit_axes else jax.sharding.get_abstract_mesh()
    ):
        return jax.jit(on_mesh)(arrays)
