"""Some of a row's tokens, and the few things that the rule asks of them as a whole."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp


def ordered_keys(logits: jax.Array) -> jax.Array:
    """Unsigned integers that order as the logits do, all above 1."""
    width = 8 * logits.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), f"uint{width}")
    sign = jnp.array(1 << width - 1, bits.dtype)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def count_up_to(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """How many of each row's values are at most each of its limits."""
    search = functools.partial(jnp.searchsorted, side="right")
    return jnp.vectorize(search, signature="(v),(n)->(n)")(ascending, limits)


def take(array: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, positions, axis=-1, mode="clip")


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Tokens along the last axis, all on this device. Those that tie are in order of index."""

    logits: jax.Array
    index: jax.Array

    def sum(self, values: jax.Array) -> jax.Array:
        return values.sum(-1, keepdims=True, dtype=values.dtype)

    def best(self, scores: jax.Array) -> "Tokens":
        """The first token with the highest score or a NaN, with that score for its logit."""
        position = jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None]
        return Tokens(scores.max(-1, keepdims=True), take(self.index, position))

    def logit_of(self, token: jax.Array) -> jax.Array:
        return self.sum(jnp.where(self.index == token, self.logits, 0))

    def first(self, count: int) -> "Tokens":
        """The first `count` in rank order."""
        logits, positions = jax.lax.top_k(jnp.where(self.logits == 0, 0, self.logits), count)
        return Tokens(logits, take(self.index, positions))

    def search(self, keys: jax.Array, weights: jax.Array, threshold: jax.Array) -> jax.Array:
        """The greatest key that, with those above, weighs at least `threshold`. 0 if none does."""

        def try_bit(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            found, bit = state
            reaches = self.sum(jnp.where(keys >= found | bit, weights, 0)) >= threshold
            return jnp.where(reaches, found | bit, found), bit >> 1

        width = 8 * keys.dtype.itemsize
        found = jnp.zeros_like(keys[..., :1] + (weights[..., :1] >= threshold).astype(keys.dtype))
        top_bit = jnp.array(1 << width - 1, keys.dtype)
        return jax.lax.fori_loop(0, width, try_bit, (found, top_bit))[0]

    def before_ties(self, above: jax.Array, tied: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sum of the weights `above`, and for each tied token the number of earlier ones."""
        return self.sum(above), jnp.cumsum(tied, -1, dtype=jnp.int32) - 1

    def prefix(self, kept: jax.Array, weights: jax.Array, threshold: jax.Array) -> jax.Array:
        """Of the `kept` tokens, those before which less than `threshold` of `weights` is ranked."""
        keys, weights = jnp.where(kept, ordered_keys(self.logits), 0), jnp.where(kept, weights, 0)
        last = jnp.maximum(self.search(keys, weights, threshold), 1)
        above, earlier = self.before_ties(jnp.where(keys > last, weights, 0), keys == last)
        ties_kept = above + earlier.astype(weights.dtype) * weights < threshold
        return (keys > last) | ((keys == last) & ties_kept)


class BatchShardedTokens(Tokens):
    """For a batch that XLA may split among devices, which it would gather for `lax.top_k`."""

    def first(self, count: int) -> Tokens:
        everything = jnp.ones_like(self.logits, bool)
        kept = self.prefix(everything, everything.astype(jnp.int32), jnp.int32(count))
        numbers = jax.lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), kept.ndim)
        positions = count_up_to(jnp.cumsum(kept, -1, dtype=jnp.int32), numbers)
        logits, index = take(self.logits, positions), take(self.index, positions)
        _, logits, index = jax.lax.sort((~ordered_keys(logits), logits, index), num_keys=1)
        return Tokens(logits, index)
