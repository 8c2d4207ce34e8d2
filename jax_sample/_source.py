"""Turns the parts of a `Logits` that the primitive does not take into operands that it does."""

import jax
import jax.numpy as jnp

from . import _bitmask
from ._request import Arrays, Request


def whole_vocab(operands: Arrays, request: Request) -> int:
    own = operands.get("head", operands["logits"]).shape[-1]
    return own if request.vocab_axis is None else own * jax.lax.axis_size(request.vocab_axis)


def project(hidden: jax.Array, head: jax.Array, request: Request) -> jax.Array:
    """`hidden @ head`, summed in float32 and rounded to the request's type."""
    common = jnp.promote_types(hidden.dtype, head.dtype)
    # XLA sums a bfloat16 product in float32 anyway, and then need not store it in float32 first.
    direct = common == request.head_dtype == jnp.bfloat16
    logits = jnp.tensordot(
        hidden.astype(common),
        head.astype(common),
        1,
        preferred_element_type=jnp.bfloat16 if direct else jnp.float32,
    )
    # Without the barrier XLA may skip the rounding for those readers that convert back to float32,
    # and they would disagree with the native code.
    return jax.lax.optimization_barrier(logits.astype(request.head_dtype))


def with_head_applied(operands: Arrays, request: Request) -> Arrays:
    if "head" not in operands:
        return operands
    logits = project(operands["logits"], operands["head"], request)
    return without(operands, "head") | {"logits": logits}


def with_allowed_in_bitmask(operands: Arrays, request: Request) -> Arrays:
    if "allowed" not in operands:
        return operands
    vocab = whole_vocab(operands, request)
    tokens, is_first = _bitmask.distinct(operands["allowed"], vocab)
    listed = _bitmask.of_tokens(tokens, is_first, vocab)
    bitmask = jnp.where(is_first.any(-1, keepdims=True), listed, -1)
    if "bitmask" in operands:
        words = min(bitmask.shape[-1], operands["bitmask"].shape[-1])
        bitmask = bitmask[..., :words] & operands["bitmask"][..., :words]
    return without(operands, "allowed") | {"bitmask": bitmask}


def only(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name in names}


def without(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name not in names}
