"""Log-probabilities and entropies that are finite, because tunix masks by multiplying with 0."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ... import Logits, score
from ._casts import without_a_copy

# This is what tunix's own function gives a token of no weight.
_LEAST_LOGPROB = -1e9


def selective_log_softmax(logits: jax.Array | Logits, input_ids: jax.Array) -> jax.Array:
    """The log-probabilities of `input_ids`, `[B, L]` or `[B, L, K]`, in float32.

    A negative id gives 0. A row with a NaN, or with no logit above -inf, counts as uniform, and has
    no gradient.
    """
    if isinstance(logits, Logits):
        return finite_scores(logits, input_ids, vocab_axis=vocab_axis(logits))[0]
    return without_a_copy(functools.partial(finite_scores, tokens=input_ids), logits)[0]


def compute_entropy_from_logits(logits: jax.Array) -> jax.Array:
    """The entropy of each row. One with a NaN, or with no logit above -inf, counts as uniform."""
    return without_a_copy(functools.partial(finite_scores, tokens=None), logits)[1]


def finite_scores(logits: jax.Array | Logits, tokens: jax.Array | None, **options: Any) -> Any:
    """The tokens' log-probabilities, and the entropies.

    A bad row may be padding, so it cannot give NaN. It may be a diverged model's, so it must not
    look certain. tunix's own scoring in chunks makes it uniform too.
    """
    scores, vocab = score(logits, tokens, kind="tempered", **options), _width(logits)
    entropy = jnp.where(jnp.isnan(scores.entropy), math.log(vocab), scores.entropy)
    if tokens is None:
        return None, entropy
    in_bad_row = jnp.isnan(scores.logprob) & (tokens < vocab)
    logprobs = jnp.maximum(scores.logprob, _LEAST_LOGPROB)
    return jnp.where(in_bad_row, -math.log(vocab), logprobs), entropy


def vocab_axis(logits: Logits) -> str | None:
    """tunix's models split their heads over "tp". If it were not named, they would be gathered."""
    mesh = jax.typeof(logits.values).sharding.mesh
    size = mesh.shape["tp"] if "tp" in mesh.auto_axes else 1
    return "tp" if size > 1 and _width(logits) % size == 0 else None


def _width(logits: jax.Array | Logits) -> int:
    return (jax.eval_shape(logits.array) if isinstance(logits, Logits) else logits).shape[-1]
