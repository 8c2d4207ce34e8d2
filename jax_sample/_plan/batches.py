"""Rearranges a call's batch: its rows into one axis, or the repeats of each row into one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._math import threefry
from .._spec.arrays import Arrays
from .._spec.request import Request, Shape


@dataclasses.dataclass(frozen=True)
class Repeats:
    """The batch axes along which a call uses each row of logits again, as under `shape`."""

    batch: Shape
    axes: tuple[int, ...]

    @classmethod
    def of(cls, operands: Arrays, request: Request) -> "Repeats":
        sizes = zip(request.batch, operands["logits"].shape, strict=False)
        return cls(request.batch, tuple(at for at, (full, own) in enumerate(sizes) if full != own))

    @property
    def count(self) -> Any:
        return math.prod(self.batch[at] for at in self.axes)

    @property
    def rows(self) -> Shape:
        """The batch with each row once."""
        return tuple(1 if at in self.axes else size for at, size in enumerate(self.batch))

    def to_last_axis(self, array: jax.Array) -> jax.Array:
        """From the batch's shape to `[*rows, count]`."""
        array = jnp.broadcast_to(array, self.batch)
        return jnp.moveaxis(array, self.axes, self._last_axes).reshape(*self.rows, self.count)

    def from_last_axis(self, array: jax.Array) -> jax.Array:
        others = [size for at, size in enumerate(self.batch) if at not in self.axes]
        array = array.reshape((*others, *(self.batch[at] for at in self.axes)))
        return jnp.moveaxis(array, self._last_axes, self.axes)

    @property
    def _last_axes(self) -> range:
        return range(-len(self.axes), 0)


def deal_rows(
    operands: Arrays, request: Request, groups: int
) -> tuple[Arrays, Request, Callable[[jax.Array], jax.Array]]:
    """Deals the rows out into equal groups, which rows of zeros fill up.

    Row i goes to group `i % groups`. So a batch that is sharded in blocks stays where it is.

    Returns:
        The operands as `[rows in a group, groups, *repeats, ...]`, with size 1 along the first two
        axes where all rows share one. Then the request for one group, with no axis for the groups.
        Then a function from a result in the operands' layout to one in the batch's.
    """
    rank, repeats = len(request.batch), Repeats.of(operands, request)
    row_axes = [at for at in range(rank) if at not in repeats.axes]
    sizes, leading = [request.batch[at] for at in row_axes], range(len(row_axes))
    rows = math.prod(sizes)
    in_group = (rows + groups - 1) // groups
    if "key" in operands:
        operands = operands | {"noise_place": threefry.place(operands, request)}

    def deal(name: str, operand: jax.Array) -> jax.Array:
        operand = jnp.moveaxis(operand, row_axes, leading)
        rest = operand.shape[len(sizes) :]
        if name != "logits" and all(operand.shape[at] == 1 for at in leading):
            return operand.reshape(1, 1, *rest)
        flat = jnp.broadcast_to(operand, (*sizes, *rest)).reshape(rows, *rest)
        padding = [(0, in_group * groups - rows, 0)] + [(0, 0, 0)] * len(rest)
        return jax.lax.pad(flat, jnp.zeros((), flat.dtype), padding).reshape(
            in_group, groups, *rest
        )

    def restore(result: jax.Array) -> jax.Array:
        flat = jax.lax.slice_in_dim(jax.lax.collapse(result, 0, 2), 0, rows)
        return jnp.moveaxis(flat.reshape((*sizes, *flat.shape[1:])), leading, row_axes)

    batch = (in_group, *(request.batch[at] for at in repeats.axes))
    dealt = {name: deal(name, operand) for name, operand in operands.items()}
    return dealt, request.but(batch=batch, noise=request.noise.along(())), restore


def one_group(dealt: Arrays, group: jax.Array) -> Arrays:
    """An operand that all rows share has one group, to which the index is clamped."""
    return {
        name: jax.lax.dynamic_index_in_dim(operand, group, 1, keepdims=False)
        for name, operand in dealt.items()
    }
