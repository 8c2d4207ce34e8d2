"""Bitmasks: int32 words in which bit `i % 32` of word `i // 32` allows token i."""

import jax
import jax.numpy as jnp

from .axes import with_whole_rows


@jax.jit
def pack(allowed: jax.Array) -> jax.Array:
    *batch, vocab = allowed.shape
    padded = jnp.pad(with_whole_rows(allowed), [(0, 0)] * len(batch) + [(0, -vocab % 32)])
    bits = padded.reshape(*batch, (vocab + 31) // 32, 32).astype(jnp.int32)
    place = jax.lax.broadcast_to_rank(jnp.arange(32, dtype=jnp.int32), bits.ndim)
    return (bits << place).sum(-1, dtype=jnp.int32)


def unpack(bitmask: jax.Array, vocab: int) -> jax.Array:
    """The bits of tokens 0 to `vocab`. For a gather, XLA may transpose what it masks."""
    *batch, words = bitmask.shape
    missing = (vocab + 31) // 32 - words  # Negative padding drops words.
    bitmask = jax.lax.pad(bitmask, jnp.int32(0), [(0, 0, 0)] * len(batch) + [(0, missing, 0)])
    place = jax.lax.broadcast_to_rank(jnp.arange(32, dtype=jnp.int32), bitmask.ndim + 1)
    return jax.lax.collapse(bitmask[..., None] >> place & 1 == 1, -2)[..., :vocab]


def allows(bitmask: jax.Array, tokens: jax.Array) -> jax.Array:
    """The bits of any tokens. The arrays have one rank, and their batch axes broadcast."""
    # Padding the mask instead would make shards exchange words, if XLA has split it like the row.
    exists = (tokens >= 0) & (tokens >> 5 < bitmask.shape[-1])
    if bitmask.shape[-1] == 0:
        return exists
    word = jnp.take_along_axis(bitmask, tokens >> 5, -1, mode="clip")
    return exists & (word >> (tokens & 31) & 1 == 1)


def distinct(tokens: jax.Array, vocab: int) -> tuple[jax.Array, jax.Array]:
    """Each list in ascending order, and which entries are the first of their token in [0, V)."""
    ordered = jnp.sort(tokens, stable=False)
    previous = jnp.pad(ordered, [(0, 0)] * (tokens.ndim - 1) + [(1, 0)], constant_values=-1)
    return ordered, (ordered != previous[..., :-1]) & (ordered >= 0) & (ordered < vocab)


def of_tokens(tokens: jax.Array, is_first: jax.Array, vocab: int) -> jax.Array:
    """The mask of what `distinct` returned. Adding the bits of distinct tokens is an or."""

    def of_row(tokens: jax.Array, is_first: jax.Array) -> jax.Array:
        words = jnp.zeros((vocab + 31) // 32, jnp.int32)
        return words.at[tokens >> 5].add(is_first.astype(jnp.int32) << (tokens & 31), mode="clip")

    row_function = of_row
    for _ in tokens.shape[:-1]:
        row_function = jax.vmap(row_function)
    return row_function(tokens, is_first)
