"""Levanter's cross-entropy that makes its gradients in the forward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def _summed(block: int, dtype: str, hidden: jax.Array, head: jax.Array, batch: Any) -> jax.Array:
    from levanter.kernels.pallas.fused_cross_entropy_loss import grad_in_forward

    weights = jnp.ones(len(hidden)) if batch.mask is None else batch.mask.astype(jnp.float32)
    return grad_in_forward.linear_softmax_cross_entropy_weighted_sum(
        hidden, batch.tokens, head, weights,
        logsumexp_weight=None, token_block_size=min(block, len(hidden)), dtype=jnp.dtype(dtype),
    )  # fmt: skip


# The rows of a slice, and the type to which it rounds the logits.
ROUTES = {
    f"{block} {dtype}": functools.partial(_summed, block, dtype)
    for block, dtype in ((2048, "float32"), (2048, "bfloat16"), (4096, "bfloat16"))
}
