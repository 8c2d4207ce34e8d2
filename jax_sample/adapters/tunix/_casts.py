"""The choice of an implementation for logits that tunix has just cast, sliced or divided."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def without_a_copy(function: Callable[..., Any], logits: jax.Array) -> Any:
    """Calls `function(logits, implementation=...)` in a way that stores no more than tunix does.

    On an accelerator, XLA fuses those steps into its own reductions, but would store their result
    for a kernel of ours. The cast spares the copy that pins the rounding of 16-bit logits. On the
    CPU, XLA stores them either way.
    """
    return jax.lax.platform_dependent(
        logits,
        cpu=function,
        default=lambda x: function(x.astype(jnp.float32), implementation="xla"),
    )
