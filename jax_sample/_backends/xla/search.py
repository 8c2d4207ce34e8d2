"""Finds where a row's ranking reaches a given weight, without a sort.

It is a radix search for the logit at which that happens, from the highest bits down, and then a
count of the tokens that tie with it. Each pass compares and sums, which any accelerator does well.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._math import sums
from ..._math.elementwise import token_indices
from ..._math.ranking import logit_of_key

Weigh = Callable[[jax.Array], jax.Array]  # From logits to their weights, one by one.

# A pass tries three cuts. That is about as much arithmetic as the read of a logit can hide.
_BITS_A_PASS = 2
_TIE_BLOCK = 512
_CPU_STRETCHES = 8


def row_sum(values: jax.Array) -> jax.Array:
    return values.sum(-1, keepdims=True, dtype=values.dtype)


def in_groups(row: jax.Array, size: int) -> jax.Array:
    """From `[..., V]` to `[..., groups, size]`. The last group is filled up with -inf."""
    *rows, vocab = row.shape
    padded = jnp.pad(row, [(0, 0)] * len(rows) + [(0, -vocab % size)], constant_values=-jnp.inf)
    return padded.reshape(*rows, padded.shape[-1] // size, size)


def prefix(
    logits: jax.Array, dtype: Any, weigh: Weigh, threshold: jax.Array, on_cpu: bool
) -> jax.Array:
    """The tokens before which less than `threshold` is ranked. `dtype` holds every logit."""
    stored = logits.astype(dtype)
    last, above = _last_logit(stored, lambda x: weigh(x.astype(logits.dtype)), threshold, on_cpu)

    def keeps_a_tie_after(ties: jax.Array) -> jax.Array:
        return above + ties.astype(above.dtype) * weigh(last.astype(logits.dtype)) < threshold

    end = _end_of_ties(stored, last, keeps_a_tie_after)
    return jnp.where(token_indices(stored) < end, stored >= last, stored > last)


def _last_logit(
    logits: jax.Array, weigh: Weigh, threshold: jax.Array, on_cpu: bool
) -> tuple[jax.Array, jax.Array]:
    """The greatest logit that, with those above, weighs at least `threshold`, or else -inf.

    Also the weight of those above it. A pass weighs its logits anew, which is cheaper than
    reading weights from memory.
    """
    width = 8 * logits.dtype.itemsize
    if on_cpu:
        logits = jax.lax.collapse(in_groups(logits, _CPU_STRETCHES), -2)

    def one_pass(_: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        low, step, above = state
        weights, found = weigh(logits), low
        keys = [low + digit * step for digit in range(1, 2**_BITS_A_PASS)]
        terms = [jnp.where(logits >= logit_of_key(key, logits.dtype), weights, 0) for key in keys]
        totals = map(row_sum, sums.of_stretches(terms, _CPU_STRETCHES) if on_cpu else terms)
        for key, weight in zip(keys, totals, strict=True):
            reaches = weight >= threshold
            found = jnp.where(reaches, key, found)
            # In the end, the lowest cut that fell short is the one just above the answer.
            above = jnp.where(reaches, above, jnp.maximum(above, weight))
        return found, step >> _BITS_A_PASS, above

    above = jnp.zeros_like(weigh(logits[..., :1]) + threshold)
    first_step = jnp.array(1 << width - _BITS_A_PASS, f"uint{width}")
    start = jnp.zeros_like(above, first_step.dtype), first_step, above
    found, _, above = jax.lax.fori_loop(0, width // _BITS_A_PASS, one_pass, start)
    return logit_of_key(found, logits.dtype), above


def _end_of_ties(
    logits: jax.Array, last: jax.Array, keeps_a_tie_after: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The index below which the tokens that equal `last` are kept.

    It finds the block first, since a running count along the whole row takes several passes.
    """

    def count_kept(ties: jax.Array, earlier: Any) -> tuple[jax.Array, jax.Array]:
        before = earlier + jnp.cumsum(ties, -1, dtype=jnp.int32) - ties
        return row_sum(keeps_a_tie_after(before).astype(jnp.int32)), before

    size = min(_TIE_BLOCK, logits.shape[-1])
    blocks = in_groups(logits, size)
    count, before = count_kept((blocks == last[..., None]).sum(-1, dtype=jnp.int32), 0)
    block = jnp.maximum(count - 1, 0)
    own = jnp.take_along_axis(blocks, block[..., None], -2, mode="clip")[..., 0, :]
    earlier = jnp.take_along_axis(before, block, -1, mode="clip")
    return block * size + count_kept((own == last).astype(jnp.int32), earlier)[0]
