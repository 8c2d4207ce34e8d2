"""A row's tokens, or the first of them, and what the rule asks of them as a whole."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..._math.elementwise import take, token_indices
from ..._math.ranking import in_rank_order, logit_of_key, ordered_keys
from ..destination import Destination
from . import search
from .search import Weigh, row_sum

# Smaller groups of tokens would not spare `lax.top_k` enough to pay for finding their maxima.
_LEAST_GROUP = 8


def first_highest(scores: jax.Array) -> jax.Array:
    return jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None]


@dataclasses.dataclass(frozen=True)
class FirstTokens:
    """The first tokens of a row, in rank order."""

    logits: jax.Array
    index: jax.Array

    def index_at(self, positions: jax.Array) -> jax.Array:
        return take(self.index, positions)

    def among_first(self, count: jax.Array) -> jax.Array:
        return token_indices(self.logits) < count

    def prefix(self, weigh: Weigh, threshold: jax.Array) -> jax.Array:
        weights = weigh(self.logits)
        before = jnp.cumsum(weights, -1, dtype=weights.dtype) - weights
        # Rounded sums need not ascend, so counting them is what makes this a prefix.
        return token_indices(weights) < row_sum((before < threshold).astype(jnp.int32))


@dataclasses.dataclass(frozen=True)
class Row:
    """All the tokens, in order of index."""

    logits: jax.Array
    stored_dtype: Any  # The narrowest type that holds them, whose bits a search goes through.
    destination: Destination

    @property
    def index(self) -> jax.Array:
        return token_indices(self.logits)

    def index_at(self, positions: jax.Array) -> jax.Array:
        return positions

    def maximum(self) -> jax.Array:
        """NaN if any logit is. XLA's maximum of floats need not keep a NaN, so this takes keys."""
        keys = ordered_keys(self.logits)
        keys = jnp.where(jnp.isnan(self.logits), ~jnp.zeros_like(keys), keys)
        return logit_of_key(keys.max(-1, keepdims=True), self.logits.dtype)

    def among_first(self, count: jax.Array) -> jax.Array:
        return self.prefix(lambda logits: jnp.ones_like(logits, jnp.int32), count)

    def prefix(self, weigh: Weigh, threshold: jax.Array) -> jax.Array:
        """Whether less than `threshold` of weight is ranked before each token."""
        on_cpu = self.destination.platform == "cpu"
        return search.prefix(self.logits, self.stored_dtype, weigh, threshold, on_cpu)

    def first(self, count: int) -> FirstTokens:
        """The first `count` tokens all lie in the `count` groups with the highest maxima.

        Any other group has that many maxima ranked before it. The size of a group balances the
        number of maxima against the number of tokens in the groups that are chosen.
        """
        size = 1 << (self.logits.shape[-1] // count).bit_length() // 2
        if size < _LEAST_GROUP:
            return FirstTokens(*self._highest(self.logits, count))
        groups = search.in_groups(self.logits.astype(self.stored_dtype), size)
        maxima = groups.astype(self.logits.dtype).max(-1)
        # In order of index, so that of two tokens that tie the earlier still comes first.
        chosen = jnp.sort(self._highest(maxima, count)[1], stable=False)
        members = jnp.take_along_axis(groups, chosen[..., None], -2, mode="clip")
        logits, positions = self._highest(jax.lax.collapse(members, -2).astype(maxima.dtype), count)
        return FirstTokens(logits, take(chosen, positions // size) * size + positions % size)

    def _highest(self, values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        if self.destination.partitioned_devices == 1:
            highest, positions = jax.lax.top_k(jnp.where(values == 0, 0, values), count)
            return highest, positions
        # XLA would gather a sharded batch for `lax.top_k`, and does not for a sort.
        ranked, positions = in_rank_order(values, token_indices(values))
        return ranked[..., :count], positions[..., :count]
