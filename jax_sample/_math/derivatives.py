"""Gives results the derivative of a twin.

A twin is a function in plain JAX whose values may mean nothing, but whose derivative is the true
one. `twin(operands, constants)` is differentiated in its operands. The constants are the same
operands and the results, which a further derivative does move. So every order is right.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from .._spec.arrays import Arrays, only

Twin = Callable[[Arrays, Arrays], Arrays]


def nonzero(tangents: dict[str, Any]) -> Arrays:
    return {n: x for n, x in tangents.items() if not isinstance(x, SymbolicZero | ad.Zero)}


def or_zeros(tangents: Arrays, results: Arrays) -> dict[str, Any]:
    zeros = {name: zero_from_primal(x, symbolic_zeros=True) for name, x in results.items()}
    return zeros | tangents


def of_twin(twin: Twin, operands: Arrays, changes: Arrays, results: Arrays) -> Arrays:
    """The results' tangents, for those of some operands. A value that is not finite has none."""

    # Checkpointed, so that the backward pass keeps the logits as they are and no float32 copy.
    @jax.checkpoint
    def twin_at(moved: Arrays, operands: Arrays, results: Arrays) -> Arrays:
        return only(twin(operands | moved, operands | results), *results)

    _, tangents = jax.jvp(
        lambda moved: twin_at(moved, operands, results), (only(operands, *changes),), (changes,)
    )
    return {name: jnp.where(jnp.isfinite(results[name]), x, 0) for name, x in tangents.items()}


def with_twin(function: Callable[[Arrays], Arrays], twin: Twin, operands: Arrays) -> Arrays:
    """`function(operands)`. The twin is traced only if a derivative is taken."""
    differentiable = jax.custom_jvp(lambda operands: function(operands))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def differentiate(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        results = differentiable(*primals)
        return results, or_zeros(of_twin(twin, primals[0], nonzero(*tangents), results), results)

    return differentiable(operands)


def where_finite(values: jax.Array) -> jax.Array:
    """The same values, of which only the finite ones have a gradient."""
    return jnp.where(jnp.isfinite(values), values, jax.lax.stop_gradient(values))


def finite_or_zero(values: jax.Array) -> jax.Array:
    """For a factor of a derivative, since a zero cotangent times a NaN would still be NaN."""
    return jnp.where(jnp.isfinite(values), values, 0)
