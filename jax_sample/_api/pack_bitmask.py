"""`pack_bitmask`."""

import jax
from jax.typing import ArrayLike

from .._math import bitmasks
from .arguments import checks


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
    return bitmasks.pack(mask)
