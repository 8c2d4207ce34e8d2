"""What all the adapters do alike."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import filter_logits


def valid_tokens(tokens: jax.Array) -> jax.Array:
    """Replaces a bad row's -1, which these loops would read as the vocabulary's last token.

    Token 0 is what their own samplers give for a row of NaN, or of -inf.
    """
    return jnp.maximum(tokens, 0)


def check_settings(**settings: Any) -> None:
    """Raises the sampler's own error now, before the library spends minutes loading a model."""
    row = jax.ShapeDtypeStruct((2,), jnp.float32)
    jax.eval_shape(functools.partial(filter_logits, **settings), row)
