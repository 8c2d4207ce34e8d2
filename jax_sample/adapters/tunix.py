"""Replacements for three functions of `tunix`, with their signatures.

Put them in place before tunix first samples or trains:

    from jax_sample.adapters import tunix as adapter
    from tunix.generate import sampler
    from tunix.rl import common

    sampler.sample_top_p = adapter.sample_top_p
    common.selective_log_softmax = adapter.selective_log_softmax
    common.compute_entropy_from_logits = adapter.compute_entropy_from_logits
"""

import jax
import jax.numpy as jnp

from .. import sample, sample_with_logprobs, score
from ._common import valid_tokens

__all__ = ["compute_entropy_from_logits", "sample_top_p", "selective_log_softmax"]

# tunix's losses mask a position by multiplying it by 0, so its scores must be finite. This is what
# its own function gives a token of no weight.
_LEAST_LOGPROB = -1e9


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
    last = logits[:, -1]
    if not return_logprobs:
        tokens = sample(key, last, temperature=temperature, top_k=top_k, top_p=top_p)
        return valid_tokens(tokens), None
    drawn = sample_with_logprobs(
        key, last, kind="tempered", temperature=temperature, top_k=top_k, top_p=top_p
    )
    return valid_tokens(drawn.token), drawn.logprob


def selective_log_softmax(logits: jax.Array, input_ids: jax.Array) -> jax.Array:
    """The log-probabilities of `input_ids`, `[B, L]` or `[B, L, K]`, in float32.

    A negative id, or a row with a NaN or with no logit above -inf, gives 0 and no gradient.
    """
    logprobs = score(logits, input_ids, kind="raw").logprob
    bad_row = jnp.isnan(logprobs) & (input_ids < logits.shape[-1])
    return jnp.where(bad_row, 0, jnp.maximum(logprobs, _LEAST_LOGPROB))


def compute_entropy_from_logits(logits: jax.Array) -> jax.Array:
    """The entropy of each row. One with a NaN, or no logit above -inf, gives 0 and no gradient."""
    entropy = score(logits, jnp.zeros_like(logits[..., 0], jnp.int32), kind="raw").entropy
    return jnp.where(jnp.isnan(entropy), 0, entropy)
