"""Runs a function of logits on `hidden @ head`, whose logits never exist whole in either pass."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._math import axes, derivatives, elementwise, heads, transposes
from .._math.derivatives import finite_or_zero
from .._spec.arrays import Arrays, only, parts_of_logits, prefixed, without
from .._spec.request import Request, Shape
from .._spec.table import HEAD, INPUTS
from .._spec.tuning import Tuning
from .slices import MOST_ROWS, Slices

# From some rows' arrays, with their logits stored, and their batch's shape, to those rows' results.
Function = Callable[[Arrays, Shape], Arrays]


def pay(batch: Shape, tuning: Tuning) -> bool:
    """Whether there are enough rows to slice. Fewer take one plain matmul."""
    rows = math.prod(batch)
    return jax.export.is_symbolic_dim(rows) or rows > tuning.least_slice_rows


def solve(function: Function, operands: Arrays, requests: dict[str, Request]) -> Arrays:
    """The function's results and their derivatives. The backward pass makes the logits again.

    `requests` has that of each of the call's logits, by the prefix of their parts' names.
    """
    request = requests[""]
    whole = frozenset(name for name in operands if INPUTS[name].vocab_at is not None)
    passes = SlicedHeads(function, request.batch, requests, whole)
    if not whole or not pay(request.batch, request.tuning):
        return function(passes.with_logits(without(operands, "where")), request.batch)

    @jax.custom_jvp
    def run(arrays: Arrays) -> Arrays:
        return transposes.mapped_like_tangents(passes.forward(arrays, passes.slices(arrays)))

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def differentiate(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        results, changes = run(*primals), derivatives.nonzero(*tangents)
        floats = transposes.floats_of(results)
        found = passes.tangents(primals[0], changes, floats, passes.slices(primals[0], changes))
        return results, derivatives.or_zeros(found, results)

    return run(passes.vary_with_rows(operands))


@dataclasses.dataclass(frozen=True)
class SlicedHeads:
    """The passes over a batch. Arrays have the batch's axes, each full or 1, unless `whole`.

    If there is one called "where", the rows in which it is False are skipped, and give zeros.
    """

    function: Function
    batch: Shape
    requests: dict[str, Request]
    whole: frozenset[str]
    exchanges: bool = False  # See `Slices.run`.

    def slices(self, arrays: Arrays, moving: Iterable[str] = ()) -> Slices:
        """The longest slice's 16-bit logits are as large as the float32 sum of a head's gradient.

        Without that sum, the logits are all the memory, and shorter slices cost little time.
        """
        tuning, rows = next(iter(self.requests.values())).tuning, math.prod(self.batch)
        features = [parts["logits"].shape[-1] for parts in self._heads(arrays).values()]
        most = min([tuning.most_slice_rows, *(2 * size for size in features)])
        trains = not {p + name for p in self.requests for name in HEAD}.isdisjoint(moving)
        if not trains and not jax.export.is_symbolic_dim(rows):
            most = min(most, rows // 8)
        return Slices.of(self.batch, max(most, tuning.least_slice_rows))

    def vary_with_rows(self, arrays: Arrays) -> Arrays:
        """Inside `shard_map`, devices then sum their gradients once, and not for each slice."""
        of_rows = axes.varying(*only(arrays, "where").values())
        for prefix, parts in self._heads(arrays).items():
            of_rows |= axes.varying(parts["logits"])
            alike = dict(zip(parts, axes.vary_alike([*parts.values()]), strict=True))
            arrays = arrays | prefixed(prefix, alike)
        return {name: axes.vary_over(of_rows, array) for name, array in arrays.items()}

    def forward(self, arrays: Arrays, slices: Slices) -> Arrays:
        rows, shared = self._rows_and_shared(arrays)

        def step(own: Arrays, counts: jax.Array, _: Arrays) -> tuple[Arrays, Arrays]:
            return self.function(self.with_logits(own | shared), counts.shape), {}

        return slices.run(step, rows, {}, only(arrays, "where", MOST_ROWS), self.exchanges)[0]

    def backward(
        self,
        arrays: Arrays,
        slices: Slices,
        cotangents: Arrays,
        moving: Sequence[str],
    ) -> tuple[Arrays, Arrays]:
        """The results and the gradients of the `moving` arrays, from one product of each slice.

        What is summed, by a matmul or over the slices, stays in float32.
        """
        rows, shared = self._rows_and_shared(arrays)
        # The sum of zeros times NaN in a head's padding would be NaN.
        cleaned = {
            prefix: jax.tree.map(finite_or_zero, only(parts, *HEAD))
            for prefix, parts in self._heads(arrays).items()
            if self.requests[prefix].vocab_size is not None
        }

        def step(own: Arrays, counts: jax.Array, sums: Arrays) -> tuple[Arrays, Arrays]:
            given = {name: own.pop(f"cotangent {name}") for name in cotangents}
            products = self._heads(own | shared)
            trained = [p for p, parts in products.items() if prefixed(p, parts).keys() & moving]
            inputs = self.with_logits(own | shared)

            def of_moved(moved: Arrays) -> tuple[Arrays, Arrays]:
                results = self.function(inputs | moved, counts.shape)
                return only(results, *given), results

            moved = only(inputs, *moving, *(f"{prefix}logits" for prefix in trained))
            pulled, pull, results = jax.vjp(of_moved, moved, has_aux=True)
            (found,) = pull(
                {
                    n: elementwise.in_rows(counts, jnp.zeros_like(x) + given[n])
                    for n, x in pulled.items()
                }
            )
            for prefix in trained:
                # The barrier keeps XLA from storing it in a wider type.
                of_logits = jax.lax.optimization_barrier(found.pop(f"{prefix}logits"))
                parts = products[prefix] | cleaned.get(prefix, {})
                for name in parts:
                    if prefix + name in moving:
                        request = self.requests[prefix]
                        found[prefix + name] = heads.gradient(name, parts, of_logits, request)
            sums = {name: x + found.pop(name).astype(x.dtype) for name, x in sums.items()}
            return results | prefixed("gradient ", found), sums

        zeros = {
            n: axes.zeros((), x, 0).astype(_sum_type(x)) for n, x in only(shared, *moving).items()
        }
        rows |= prefixed("cotangent ", cotangents)
        results, sums = slices.run(
            step, rows, zeros, only(arrays, "where", MOST_ROWS), self.exchanges
        )
        gradients = {name: x.reshape(arrays[name].shape) for name, x in sums.items()}
        for name in only(rows, *moving):
            of_rows = results.pop(f"gradient {name}")
            ones = [at for at, size in enumerate(self.batch) if arrays[name].shape[at] != size]
            gradients[name] = of_rows.sum(ones, keepdims=True) if ones else of_rows
        return results, gradients

    def tangents(self, arrays: Arrays, changes: Arrays, results: Arrays, slices: Slices) -> Arrays:
        """Those of the float `results`. Their transpose is `backward`."""
        moving, names = list(changes), list(results)

        def push(arrays: Arrays, changes: Arrays) -> Arrays:
            def of_moved(moved: Arrays) -> Arrays:
                return only(self.forward(arrays | moved, slices), *names)

            return jax.jvp(of_moved, (only(arrays, *moving),), (changes,))[1]

        def pull(arrays: Arrays, cotangents: Arrays) -> Arrays:
            gradients = self.backward(arrays, slices, cotangents, moving)[1]
            return {name: x.astype(arrays[name].dtype) for name, x in gradients.items()}

        return transposes.linear(push, pull, arrays, changes, results)

    def example(self, arrays: Arrays, length: int) -> Arrays:
        """The types of what the function gets for a slice of this length."""

        def first_slice() -> Arrays:
            rows, shared = self._rows_and_shared(arrays)
            own = Slices(self.batch, length).take(rows, jnp.zeros(length, jnp.int32))
            return self.with_logits(own | shared)

        return axes.types_of(first_slice)

    def with_logits(self, arrays: Arrays) -> Arrays:
        for prefix, parts in self._heads(arrays).items():
            made = prefixed(prefix, heads.applied(parts, self.requests[prefix]))
            arrays = without(arrays, *prefixed(prefix, parts)) | made
        return arrays

    def _heads(self, arrays: Arrays) -> dict[str, Arrays]:
        """The hidden states and the head of each logits that has one, by prefix."""
        parts = {p: only(parts_of_logits(p, arrays), "logits", *HEAD) for p in self.requests}
        return {prefix: own for prefix, own in parts.items() if heads.is_in(own)}

    def _rows_and_shared(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The arrays to take rows from, and those that every slice gets."""
        rank, logits = len(self.batch), [f"{prefix}logits" for prefix in self.requests]
        rows, shared = {}, only(arrays, *self.whole)
        for name, array in without(arrays, "where", MOST_ROWS, *self.whole).items():
            if name in logits or array.shape[:rank] != (1,) * rank:
                rows[name] = array
            else:
                shared[name] = array.reshape(1, *array.shape[rank:])
        return rows, shared


def _sum_type(array: jax.Array) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32
