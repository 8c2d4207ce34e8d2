"""Some of a row's tokens, and the few things that the rule asks of them as a whole."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..._ranks import in_rank_order, ordered_keys
from ..._rows import take


def row_sum(values: jax.Array) -> jax.Array:
    return values.sum(-1, keepdims=True, dtype=values.dtype)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Tokens along the last axis. Those that tie are in order of index."""

    logits: jax.Array
    index: jax.Array

    def best(self, scores: jax.Array) -> jax.Array:
        """The index of the first token with a NaN, or else with the highest score."""
        return take(self.index, jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None])

    def first(self, count: int) -> "Tokens":
        """The first `count` in rank order."""
        logits, positions = jax.lax.top_k(jnp.where(self.logits == 0, 0, self.logits), count)
        return Tokens(logits, take(self.index, positions))

    def in_order_of_index(self) -> "Tokens":
        index, logits = jax.lax.sort(jnp.broadcast_arrays(self.index, self.logits), num_keys=1)
        return Tokens(logits, index)

    def prefix(self, kept: jax.Array, weights: jax.Array, threshold: jax.Array) -> jax.Array:
        """Of the `kept` tokens, those before which less than `threshold` of `weights` is ranked."""
        keys, weights = jnp.where(kept, ordered_keys(self.logits), 0), jnp.where(kept, weights, 0)
        last = jnp.maximum(_search(keys, weights, threshold), 1)
        above = row_sum(jnp.where(keys > last, weights, 0))
        earlier_ties = jnp.cumsum(keys == last, -1, dtype=jnp.int32) - 1
        ties_kept = above + earlier_ties.astype(weights.dtype) * weights < threshold
        return (keys > last) | ((keys == last) & ties_kept)


class BatchShardedTokens(Tokens):
    """For a batch that XLA may split among devices, which it would gather for `lax.top_k`."""

    def first(self, count: int) -> Tokens:
        everything = jnp.ones_like(self.logits, bool)
        kept = self.prefix(everything, everything.astype(jnp.int32), jnp.int32(count))
        numbers = jax.lax.broadcast_to_rank(jnp.arange(1, count + 1, dtype=jnp.int32), kept.ndim)
        search = jnp.vectorize(jnp.searchsorted, signature="(v),(n)->(n)")
        positions = search(jnp.cumsum(kept, -1, dtype=jnp.int32), numbers)
        return Tokens(*in_rank_order(take(self.logits, positions), take(self.index, positions)))


def _search(keys: jax.Array, weights: jax.Array, threshold: jax.Array) -> jax.Array:
    """The greatest key that, with those above, weighs at least `threshold`. 0 if none does."""

    def try_bit(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        found, bit = state
        reaches = row_sum(jnp.where(keys >= found | bit, weights, 0)) >= threshold
        return jnp.where(reaches, found | bit, found), bit >> 1

    width = 8 * keys.dtype.itemsize
    found = jnp.zeros_like(keys[..., :1] + (weights[..., :1] >= threshold).astype(keys.dtype))
    top_bit = jnp.array(1 << width - 1, keys.dtype)
    return jax.lax.fori_loop(0, width, try_bit, (found, top_bit))[0]
