"""`vocab_axis`: the plain-JAX rule, on a row whose tokens are spread over a mesh axis.

Shards exchange only summaries whose size does not depend on the vocabulary's.
"""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from . import _primitive, _rows
from ._backends.xla import rule
from ._backends.xla.tokens import Tokens, count_up_to, take
from ._request import Arrays, Request

# A round of the search settles this many bits of the cut, with one collective.
_BITS_PER_ROUND = 8


def solve(operands: Arrays, request: Request) -> Arrays:
    axis = request.vocab_axis
    operands = jax.lax.stop_gradient(operands)
    size = operands["logits"].shape[-1]
    first_token = jax.lax.axis_index(axis) * size
    logits = _rows.allowed_logits(operands, first_token)
    row = SplitTokens(logits, _rows.token_indices(logits) + first_token, axis, request)
    return rule.solve_row(row, size * jax.lax.axis_size(axis), operands, request)


@dataclasses.dataclass(frozen=True)
class SplitTokens(Tokens):
    """This shard's tokens. Each method answers for the whole row, with one collective a step."""

    axis: Hashable
    request: Request

    def sum(self, values: jax.Array) -> jax.Array:
        return jax.lax.psum(super().sum(values), self.axis)

    def best(self, scores: jax.Array) -> Tokens:
        own = super().best(scores)
        winners = Tokens(*self._gather(own.logits, own.index))
        return winners.best(winners.logits)

    def first(self, count: int) -> Tokens:
        own_count = min(count, self.logits.shape[-1])
        request = Request(
            self.logits.shape[:-1],
            ("logprob", "top_tokens", "top_logprobs"),
            self.request.implementation,
            kind="raw",
            top_n=own_count,
        )
        any_token = jnp.zeros(request.batch, jnp.int32)
        ranked = _primitive.solve({"logits": self.logits, "given_token": any_token}, request)
        # A shard with nothing above -inf is invalid by itself. Its tokens rank by index.
        positions = ranked["top_tokens"]
        positions = jnp.where(positions < 0, _rows.token_indices(positions), positions)
        own = take(self.logits, positions), take(self.index, positions)
        return Tokens(*self._gather(*own)).first(count)

    def search(self, keys: jax.Array, weights: jax.Array, threshold: jax.Array) -> jax.Array:
        # One local sort gives the weight above any key, with no histogram's rounding.
        flipped, weights = jax.lax.sort(tuple(jnp.broadcast_arrays(~keys, weights)), num_keys=1)
        running = jnp.cumsum(weights, -1, dtype=weights.dtype)
        digits = jnp.arange(1 << _BITS_PER_ROUND, dtype=keys.dtype)
        digits = jax.lax.broadcast_to_rank(digits, keys.ndim)
        found = jnp.zeros_like(digits[..., :1])
        for shift in reversed(range(0, 32, _BITS_PER_ROUND)):
            trials = found | digits << shift
            count = count_up_to(flipped, ~trials)
            own = jnp.where(count > 0, take(running, count - 1), 0)
            reaches = jax.lax.psum(own, self.axis) >= threshold
            found = jnp.where(reaches, trials, found).max(-1, keepdims=True)
        return found

    def before_ties(self, above: jax.Array, tied: jax.Array) -> tuple[jax.Array, jax.Array]:
        earlier = jnp.cumsum(tied, -1, dtype=jnp.int32)
        aboves, ties = self._gather(super().sum(above), earlier[..., -1:])
        ties = jnp.where(_rows.token_indices(ties) < jax.lax.axis_index(self.axis), ties, 0)
        return super().sum(aboves), super().sum(ties) + earlier - 1

    def _gather(self, values: jax.Array, integers: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both arrays, joined over the shards along the last axis.

        It is a sum of disjoint parts, because `shard_map` knows that all shards share a sum.
        """
        bits = jax.lax.bitcast_convert_type(values, jnp.int32)
        own = jnp.stack(jnp.broadcast_arrays(bits, integers))[..., None, :]
        shards = jax.lax.axis_size(self.axis)
        shard = jax.lax.broadcast_to_rank(jnp.arange(shards, dtype=jnp.int32)[:, None], own.ndim)
        parts = jax.lax.psum(jnp.where(shard == jax.lax.axis_index(self.axis), own, 0), self.axis)
        bits, integers = jax.lax.collapse(parts, -2)
        return jax.lax.bitcast_convert_type(bits, values.dtype), integers
