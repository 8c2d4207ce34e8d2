"""The filters that `sample` lacks: top-h, typical-p, and the epsilon and eta cutoffs."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ... import Logits, filter_logits, score
from ._config import Settings
from ._history import for_each_row

# transformers' top-h looks at this many tokens, and drops the rest.
_TOP_H_TOKENS = 100
# Up to this top-k, the later filters work on a list of the first tokens and not on the row.
_LONGEST_LIST = 256


def top_h_count(settings: Settings, logits: Logits) -> jax.Array:
    """How many of each row's first tokens top-h and then top-k keep."""
    assert settings.top_h is not None
    count = min(_TOP_H_TOKENS, _vocab(logits))
    first = _first_tokens(logits, count, kind="tempered", temperature=settings.temperature)
    probabilities = jax.nn.softmax(first.top_logprobs)
    entropy = jnp.cumsum(_entropy_terms(probabilities), -1)
    kept = (entropy <= settings.top_h * entropy[..., -1:]) & (probabilities > 0)
    return jnp.clip(kept.sum(-1, jnp.int32), 1, settings.top_k or None)


def bitmask(settings: Settings, logits: Logits, filters: dict[str, Any]) -> jax.Array:
    """The tokens that are left after `filters`, and then after typical-p and the two cutoffs."""
    vocab = _vocab(logits)
    most = min(settings.top_k or vocab, vocab if settings.top_h is None else _TOP_H_TOKENS)
    if most > _LONGEST_LIST or most >= vocab:
        return _kept(settings, filter_logits(jax.lax.stop_gradient(logits), **filters))
    first = _first_tokens(logits, most, kind="filtered", **filters)
    return _packed(first.top_tokens, _kept(settings, first.top_logprobs), vocab)


def _packed(tokens: jax.Array, is_kept: jax.Array, vocab: int) -> jax.Array:
    """A bitmask from lists of distinct tokens, the sum of whose bits is therefore their union."""
    bits = jnp.where(is_kept, 1 << (tokens & 31), 0)
    (empty,) = for_each_row([jnp.zeros(-(-vocab // 32), jnp.int32)], like=bits)
    add = jnp.vectorize(lambda words, at, x: words.at[at].add(x), signature="(w),(k),(k)->(w)")
    return add(empty, tokens >> 5, bits)


def _vocab(logits: Logits) -> int:
    return jax.eval_shape(Logits.array, logits).shape[-1]


def _first_tokens(logits: Logits, count: int, **options: Any) -> Any:
    any_tokens = jnp.zeros(jnp.shape(logits.values)[:-1], jnp.int32)
    return score(jax.lax.stop_gradient(logits), any_tokens, top_n=count, **options)


def _kept(settings: Settings, z: jax.Array) -> jax.Array:
    """Each filter sees the distribution that the one before it left. A row of NaN keeps nothing."""
    if settings.typical_p < 1:
        z = jnp.where(_is_typical(z, settings.typical_p), z, -jnp.inf)
    if settings.epsilon_cutoff:
        z = _without_rarer_than(z, settings.epsilon_cutoff)
    if eta := settings.eta_cutoff:
        entropy = _entropy_terms(jax.nn.softmax(z)).sum(-1, keepdims=True)
        z = _without_rarer_than(z, jnp.minimum(eta, math.sqrt(eta) * jnp.exp(-entropy)))
    return z > -jnp.inf


def _entropy_terms(probabilities: jax.Array) -> jax.Array:
    """`jax.scipy.special.entr` makes a NaN on its way to 0, which `checkify` would report."""
    return -probabilities * jnp.log(jnp.where(probabilities > 0, probabilities, 1))


def _without_rarer_than(z: jax.Array, probability: float | jax.Array) -> jax.Array:
    is_first = z == z.max(-1, keepdims=True)
    return jnp.where((jax.nn.softmax(z) >= probability) | is_first, z, -jnp.inf)


def _is_typical(z: jax.Array, share: float) -> jax.Array:
    """The tokens whose surprise is nearest to the entropy, until they hold `share` of the weight.

    Floats above zero are ordered as their bits are. So the distance at which to cut can be found
    a bit at a time, in 31 sums, where transformers sorts.
    """
    probabilities = jax.nn.softmax(z)
    # The normaliser is in both the surprise and the entropy, and cancels.
    mean = (probabilities * jnp.where(probabilities > 0, z, 0)).sum(-1, keepdims=True)
    distance = jax.lax.bitcast_convert_type(jnp.abs(z - mean), jnp.int32)
    # The cut is one token's exact distance. XLA would work that out again for the comparison with
    # the cut, and might round it otherwise.
    distance = jax.lax.optimization_barrier(distance)

    def with_bit(cut: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        nearer = jnp.where(distance < (cut | bit), probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(nearer < share, cut | bit, cut), None

    nearest = distance.min(-1, keepdims=True)
    bits = 1 << jnp.arange(30, -1, -1, dtype=jnp.int32)
    cut, _ = jax.lax.scan(with_bit, jnp.zeros_like(nearest), bits)
    return distance <= jnp.maximum(cut, nearest)
