"""Lays out a native call's operands, for one device or for XLA's partitioner."""

import jax
import jax.numpy as jnp

from ..._math import threefry
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..destination import Destination
from .custom_call import custom_call


def call(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    if destination.partitioned_devices > 1:
        return _call_row_by_row(operands, request, destination.platform)
    return custom_call(operands, request, destination.platform, partitioned_axes=0)


def _call_row_by_row(operands: Arrays, request: Request, platform: str | None) -> Arrays:
    """A call that XLA's partitioner can slice: it cuts every operand alike along the leading axes.

    So each row gets its own copy of what was shared, and is told its place in the noise. Axes that
    only repeat the draw go last, where nothing is cut or copied. On one device all this is left
    out, because it costs a kernel.
    """
    rank = len(request.batch)
    shapes = [operand.shape for name, operand in operands.items() if name != "noise_place"]
    # A walk needs all the nodes of its tree.
    cut = [at for at in range(rank - request.walks) if any(shape[at] != 1 for shape in shapes)]
    order = cut + [at for at in range(rank) if at not in cut]
    if "key" in operands:
        operands = operands | {"noise_place": threefry.place(operands, request)}

    def spread(operand: jax.Array) -> jax.Array:
        shape = [request.batch[at] if at in cut else size for at, size in enumerate(operand.shape)]
        return jnp.moveaxis(jnp.broadcast_to(operand, shape), order, range(rank))

    results = custom_call(
        {name: spread(operand) for name, operand in operands.items()},
        request.but(batch=tuple(request.batch[at] for at in order), noise=request.noise.along(())),
        platform,
        partitioned_axes=len(cut),
    )
    return {name: jnp.moveaxis(result, range(rank), order) for name, result in results.items()}
