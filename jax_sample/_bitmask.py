"""Bitmasks: int32 words in which bit `i % 32` of word `i // 32` allows token i."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ._arguments import checks
from ._mesh import with_whole_rows


def pack_bitmask(allowed: ArrayLike) -> jax.Array:
    """Packs booleans `[..., V]` into the int32 `[..., ceil(V / 32)]` that `bitmask` takes.

    Under `jit` it fuses with what computes `allowed`. So
    `pack_bitmask(jnp.isfinite(filter_logits(...)))` records a kept set without storing the row.
    """
    mask = checks.array("allowed", allowed)
    if mask.dtype != bool or not mask.ndim:
        raise TypeError(
            f"allowed is {checks.describe(mask)}; it must be booleans of shape [..., V]"
        )
    return pack(mask)


@jax.jit
def pack(allowed: jax.Array) -> jax.Array:
    *batch, vocab = allowed.shape
    padded = jnp.pad(with_whole_rows(allowed), [(0, 0)] * len(batch) + [(0, -vocab % 32)])
    bits = padded.reshape(*batch, (vocab + 31) // 32, 32).astype(jnp.int32)
    place = jax.lax.broadcast_to_rank(jnp.arange(32, dtype=jnp.int32), bits.ndim)
    return (bits << place).sum(-1, dtype=jnp.int32)
