"""tunix's `sample_top_p`, in both of its signatures."""

import numbers
from typing import Any

import jax

from ... import sample, sample_with_logprobs
from .._common import valid_tokens
from ._casts import without_a_copy


def sample_top_p(
    logits: jax.Array,
    key: jax.Array,
    temperature: float,
    top_p: float,
    top_k: int | None,
    return_logprobs: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Draws from the last position of `[B, T, V]`. The log-probability is the `"tempered"` one.

    A row with a NaN, or with every token forbidden, gives token 0 and a NaN log-probability.
    """

    def draw(rows: jax.Array, **options: Any) -> tuple[jax.Array, jax.Array | None]:
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        if not return_logprobs:
            return valid_tokens(sample(key, rows, **options)), None
        drawn = sample_with_logprobs(key, rows, kind="tempered", **options)
        return valid_tokens(drawn.token), drawn.logprob

    no_top_p = isinstance(top_p, numbers.Real) and top_p >= 1
    no_top_k = isinstance(top_k, numbers.Real) and not 0 < top_k < logits.shape[-1]
    # With a filter tunix sorts, which takes more memory than a copy of the rows.
    if no_top_p and (no_top_k or top_k is None):
        return without_a_copy(draw, logits[:, -1])
    return draw(logits[:, -1])


def gemma_sample_top_p(
    logits: jax.Array, key: jax.Array, temperature: float, top_p: float, top_k: int
) -> jax.Array:
    """The same for `tunix.models.gemma.sampler`, which takes the tokens alone."""
    return sample_top_p(logits, key, temperature, top_p, top_k)[0]
