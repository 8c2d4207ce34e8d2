"""The product of hidden states and a head."""

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, without
from .._spec.request import Request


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


def applied(operands: Arrays, request: Request) -> Arrays:
    if "head" not in operands:
        return operands
    logits = project(operands["logits"], operands["head"], request)
    return without(operands, "head") | {"logits": logits}
