"""The product of hidden states and a head, and its derivatives.

A hidden state or a column that is not finite gives logits that are not, whose gradient is zero. In
a matmul, that zero times a NaN would still be NaN. So the derivatives take such entries for zeros.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only, parts_of_logits, without
from .._spec.request import Request
from .._spec.table import HEAD
from . import axes, derivatives
from .derivatives import finite_or_zero


def is_in(operands: Arrays) -> bool:
    return not operands.keys().isdisjoint(HEAD)


def with_vocabulary(operands: dict[str, Any]) -> tuple[Any, int]:
    """The array that has the vocabulary's axis, and that axis."""
    name = next((name for name in HEAD if name in operands), None)
    return (operands[name], HEAD[name].vocab_at or 0) if name else (operands["logits"], -1)


def vocabulary_axes(operands: Arrays, prefixes: Iterable[str]) -> dict[str, int]:
    """The arrays of these logits that have an axis of the vocabulary, and that axis."""
    found: dict[str, int] = {}
    for prefix in prefixes:
        parts = parts_of_logits(prefix, operands)
        of_head = {prefix + name: HEAD[name].vocab_at or 0 for name in only(parts, *HEAD)}
        found |= of_head or {prefix + n: x.ndim - 1 for n, x in only(parts, "logits").items()}
    return found


def width(operands: dict[str, Any]) -> int:
    array, axis = with_vocabulary(operands)
    return array.shape[axis]


def applied(operands: Arrays, request: Request) -> Arrays:
    """The same call with stored logits."""
    if not is_in(operands):
        return operands
    logits = _differentiable_product(request, only(operands, "logits", *HEAD))
    # Without the barrier XLA may skip the rounding for those readers that convert back to float32,
    # and they would disagree with the native code.
    return without(operands, *HEAD) | {
        "logits": jax.lax.optimization_barrier(logits.astype(request.head_dtype))
    }


def _product(parts: Arrays, request: Request) -> jax.Array:
    """The logits, summed in float32, before their last rounding."""
    weights, axis = with_vocabulary(parts)
    # XLA sums a bfloat16 product in float32 anyway, and then need not store it in float32 first.
    is_direct = parts["logits"].dtype == weights.dtype == request.head_dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if is_direct and "head_bias" not in parts else jnp.float32
    logits = _matmul(parts["logits"], weights, (-1, 1 - axis), dtype, request)
    if "head_bias" in parts:
        logits += jax.lax.broadcast_to_rank(parts["head_bias"], logits.ndim)
    return logits


def gradient(name: str, parts: Arrays, of_logits: jax.Array, request: Request) -> jax.Array:
    """The float32 gradient of one part, for rows along one axis.

    A copy of the head with no NaN would be as large as the head, so that is left to the caller.
    """
    hidden, (weights, axis) = parts["logits"], with_vocabulary(parts)
    if name == "head_bias":
        return of_logits.sum(0, dtype=jnp.float32)
    if name == "logits":
        return _matmul(of_logits, weights, (1, axis), jnp.float32, request, like=hidden)
    factors = (finite_or_zero(hidden), of_logits) if axis else (of_logits, finite_or_zero(hidden))
    return _matmul(*factors, (0, 0), jnp.float32, request)


def _matmul(
    a: jax.Array, b: jax.Array, summed: Any, dtype: Any, request: Request, like: Any = None
) -> jax.Array:
    common = a.dtype if a.dtype == b.dtype else jnp.float32
    with jax.default_matmul_precision(request.head_precision):
        return jnp.tensordot(
            a.astype(common),
            b.astype(common),
            summed,
            preferred_element_type=dtype,
            out_sharding=axes.sharding_like(like, 0),
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable_product(request: Request, parts: Arrays) -> jax.Array:
    return _product(parts, request)


@functools.partial(_differentiable_product.defjvp, symbolic_zeros=True)
def _product_jvp(request: Request, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    logits, changes = _differentiable_product(request, *primals), derivatives.nonzero(*tangents)
    safe = {name: finite_or_zero(part) for name, part in primals[0].items()}
    _, change = jax.jvp(
        lambda moved: _product(safe | moved, request), (only(safe, *changes),), (changes,)
    )
    return logits, change
