"""A loop over the rows that count, a slice at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._math import axes, elementwise
from .._spec.arrays import Arrays
from .._spec.request import Shape

# From a slice's arrays, which of its rows count, and the sums so far, to its rows' results and the
# new sums. The rows that do not count are copies of one that does, so that they hold no garbage.
Step = Callable[[Arrays, jax.Array, Arrays], tuple[Arrays, Arrays]]

# The name of an array that counts the rows of the device that has the most, if all must keep in
# step.
MOST_ROWS = "most rows"

# With `where`, the last rows go in slices this many times shorter, so that few are wasted.
_SHORT_IN_LONG = 4


@dataclasses.dataclass(frozen=True)
class Slices:
    batch: Shape
    length: int

    @classmethod
    def of(cls, batch: Shape, most: int) -> "Slices":
        """Slices of about equal length. A multiple of 128 rows suits a matmul."""
        rows = math.prod(batch)
        if jax.export.is_symbolic_dim(rows):
            return cls(batch, most)
        length = math.ceil(rows / math.ceil(rows / most))
        return cls(batch, min(math.ceil(length / 128) * 128, most) if rows > most else length)

    def lengths(self, where: jax.Array | None) -> tuple[int, ...]:
        short = self.length // _SHORT_IN_LONG
        return (self.length, short) if where is not None and short else (self.length,)

    def take(self, arrays: Arrays, numbers: jax.Array) -> Arrays:
        """These rows, along one axis. The arrays have the batch's axes, each full or 1."""
        places: list[jax.Array] = []
        for size in reversed(self.batch):
            numbers, place = jnp.divmod(numbers, jnp.int32(size))
            places.insert(0, place)

        def rows_of(array: jax.Array) -> jax.Array:
            sharding = axes.sharding_like(array, 1, len(self.batch))
            return (
                array[None]
                .at[jnp.zeros_like(numbers), *places]
                .get(mode="clip", out_sharding=sharding)
            )

        return jax.tree.map(rows_of, arrays)

    def run(
        self, step: Step, arrays: Arrays, sums: Arrays, skipping: Arrays, exchanges: bool
    ) -> tuple[Arrays, Arrays]:
        """The results in the batch's shape, with zeros where a row does not count, and the sums.

        `skipping` may have "where" and `MOST_ROWS`. Inside `shard_map`, each device stops when its
        own rows end, unless the step `exchanges` something among devices that have different rows.
        """
        rows, where, step = math.prod(self.batch), skipping.get("where"), jax.jit(step)
        order, count = jnp.arange(rows, dtype=jnp.int32), jnp.int32(rows)
        if where is not None:
            where = jnp.broadcast_to(where, self.batch).ravel()
            order, count = jnp.argsort(~where, dtype=jnp.int32), where.sum(dtype=jnp.int32)
        filler, end = None, skipping.get(MOST_ROWS, count)
        if exchanges and (devices := tuple(axes.varying(count))):
            end = jax.lax.pmax(end, devices)
            # A device that has no row to copy takes one from the device that has the most.
            donor = jax.lax.all_gather(count, devices).argmax()
            first_rows = jax.lax.all_gather(self.take(arrays, order[:1]), devices)
            filler = {name: x[donor] for name, x in first_rows.items()}

        def slice_at(start: jax.Array, length: int) -> tuple[Arrays, jax.Array, jax.Array]:
            positions = start + jnp.arange(length, dtype=jnp.int32)
            counts = positions < count
            numbers = order.at[jnp.where(counts, positions, 0)].get(mode="clip")
            own = self.take(arrays, numbers)
            if filler is not None:
                own = {
                    name: elementwise.in_rows(counts, x, filler[name]) for name, x in own.items()
                }
            return own, counts, jnp.where(counts, numbers, rows)

        def add_slice(length: int, state: Any, start: jax.Array) -> Any:
            own, counts, numbers = slice_at(start, length)
            found, sums = step(own, counts, state[1])
            return {
                n: x.at[numbers].set(found[n], mode="drop", out_sharding=axes.sharding_like(x, 0))
                for n, x in state[0].items()
            }, sums

        def add_slices(state: Any, length: int, first: Any, most: Any, limit: jax.Array) -> Any:
            def add_if_needed(state: Any, number: jax.Array) -> tuple[Any, None]:
                start, add = first + number * length, functools.partial(add_slice, length)
                # Even if no slice can be skipped, a `cond` keeps JAX from moving the step's large
                # constants out of the loop, where XLA would have to store them. XLA then sees that
                # it always holds and drops it, so a GPU need not wait for the host at each slice.
                is_needed = start < limit if skipping else start == start
                return jax.lax.cond(is_needed, add, lambda state, _: state, state, start), None

            return jax.lax.scan(add_if_needed, state, jnp.arange(most, dtype=jnp.int32))[0]

        long, *short = self.lengths(where)
        types = axes.types_of(lambda: step(*slice_at(jnp.int32(0), long)[:2], sums)[0])
        state = {name: axes.zeros((rows,), x) for name, x in types.items()}, sums
        # The long slices leave the short ones at most this many rows.
        left = (_SHORT_IN_LONG - 1) * sum(short)
        state = add_slices(state, long, 0, (rows + long - 1) // long, end - left)
        for length in short:
            first = (end - left + long - 1) // long * long
            state = add_slices(state, length, first, _SHORT_IN_LONG - 1, end)
        results, sums = state
        if MOST_ROWS in skipping and filler is None:  # With no row to copy, it summed garbage.
            sums = {name: jnp.where(count > 0, x, 0) for name, x in sums.items()}
        return {n: x.reshape(*self.batch, *x.shape[1:]) for n, x in results.items()}, sums
