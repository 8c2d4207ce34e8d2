"""Repetition, presence and frequency penalties, in plain JAX that XLA fuses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._math import edits
from .._spec.arrays import Arrays
from .._spec.request import Shape
from .._spec.table import PENALTIES
from .arguments import checks
from .arguments.convert import sending_settings


def apply_penalties(
    logits: ArrayLike,
    output_counts: ArrayLike,
    prompt_mask: ArrayLike | None = None,
    *,
    repetition: ArrayLike | None = 1.0,
    presence: ArrayLike | None = 0.0,
    frequency: ArrayLike | None = 0.0,
) -> jax.Array:
    """Returns float32 logits that discourage the tokens already seen.

    Args:
        logits: `[..., V]`.
        output_counts: integers `[..., V]`: how often each token has been generated.
        prompt_mask: booleans `[..., V]`: the prompt's tokens, which only `repetition` affects.
        repetition: divides the positive logits of seen tokens, and multiplies their others.
        presence: then subtracted from each generated token.
        frequency: then subtracted for each time that a token was generated.

    Each penalty is a scalar or per row, and None is off. An invalid traced one makes its row NaN.
    The two arrays may be `[V]`, or have batch axes of size 1.
    """
    shape = checks.logits("logits", logits).shape
    _check_per_token("output_counts", output_counts, shape, "iu", "an integer type")
    if prompt_mask is not None:
        _check_per_token("prompt_mask", prompt_mask, shape, "b", "bool")
    given = {"repetition": repetition, "presence": presence, "frequency": frequency}
    penalties = checks.penalties(given, shape[:-1], len(shape))
    with sending_settings([logits, output_counts, prompt_mask]):
        return _apply(logits, output_counts, prompt_mask, penalties)


def _check_per_token(name: str, value: Any, shape: Shape, kinds: str, wanted: str) -> None:
    if getattr(checks.array(name, value).dtype, "kind", "?") not in kinds:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {wanted}")
    if value.shape[-1:] != shape[-1:] or not (
        value.ndim == 1 or checks.broadcasts(value.shape, shape)
    ):
        raise ValueError(
            f"{name} has shape {value.shape}; it must be [V] or the logits' shape {shape}, with "
            "every batch axis full or 1"
        )


@jax.jit
def _apply(
    logits: jax.Array, counts: jax.Array, prompt_mask: jax.Array | None, given: Arrays
) -> jax.Array:
    penalties = {
        name: jax.lax.broadcast_to_rank(jnp.asarray(x, jnp.float32)[..., None], logits.ndim)
        for name, x in given.items()
    }
    # Under explicit mesh axes, this also gives all of them one sharding, which `where` needs.
    logits, counts, in_prompt, valid, *amounts = jnp.broadcast_arrays(
        logits.astype(jnp.float32),
        counts.astype(jnp.float32),
        jnp.array(False) if prompt_mask is None else prompt_mask,
        edits.are_valid(penalties),
        *(penalties[name] for name in PENALTIES),
    )
    # An invalid penalty would turn its row's zero gradient into NaN.
    amounts = [jnp.where(valid, amount, 1) for amount in amounts]
    penalised = edits.penalised(logits, counts, (counts > 0) | in_prompt, *amounts)
    return jnp.where(valid, penalised, jnp.nan)
