"""Which mesh axes split a batch."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ..._math import axes
from ..._spec.request import Shape


def explicit_batch_spec(arrays: Iterable[jax.Array], rank: int) -> PartitionSpec:
    """That of the first array whose batch is split over explicit axes."""
    specs = (axes.explicit_spec(array)[:rank] for array in arrays)
    return PartitionSpec(*next((spec for spec in specs if any(spec)), [None] * rank))


def with_likely_axes(
    spec: PartitionSpec, batch: Shape, mesh: Any, vocab_axes: Any
) -> PartitionSpec:
    """Adds each automatic axis but the vocabulary's to the first axis of the batch that it divides.

    How XLA will split an array is not known while it is traced. Models split their batch this way,
    or over the first few of these axes, and a wrong guess costs only one move of the rows.
    """
    entries = [axes.names_in(names) for names in spec]
    for name in mesh.auto_axes:
        for at, size in enumerate(batch):
            devices = math.prod(mesh.shape[own] for own in (*entries[at], name))
            if (
                name not in vocab_axes
                and not jax.export.is_symbolic_dim(size)
                and size % devices == 0
            ):
                entries[at] += (name,)
                break
    return PartitionSpec(*(names or None for names in entries))


def of_rows(spec: PartitionSpec, array: jax.Array, batch: Shape) -> PartitionSpec:
    """The spec of an array that has the batch's axes, each full or 1."""
    sizes = zip(spec, array.shape, batch, strict=False)
    return PartitionSpec(*(names if size == full else None for names, size, full in sizes))
