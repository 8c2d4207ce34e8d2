"""The ranking of tokens, by logit and then by lower index, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from .uint64 import Uint64

# Up to this many tokens a row, comparing each with the whole row costs less than a sort.
MOST_COMPARED = 256


def ordered_keys(logits: jax.Array) -> jax.Array:
    """Unsigned integers that order as the logits do, all above 1."""
    width = 8 * logits.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), f"uint{width}")
    sign = jnp.array(1 << width - 1, bits.dtype)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def logit_of_key(keys: jax.Array, dtype: Any) -> jax.Array:
    """The inverse. A key below that of -inf gives -inf, and one above that of +inf gives NaN."""
    keys = jnp.maximum(keys, ordered_keys(jnp.array(-jnp.inf, dtype)))
    sign = jnp.array(1 << 8 * keys.dtype.itemsize - 1, keys.dtype)
    return jax.lax.bitcast_convert_type(jnp.where(keys >= sign, keys ^ sign, ~keys), dtype)


def in_rank_order(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, tokens = jnp.broadcast_arrays(logits, tokens)
    _, tokens, logits = jax.lax.sort((~ordered_keys(logits), tokens, logits), num_keys=2)
    return logits, tokens


def first_of_runs(ordered: jax.Array) -> jax.Array:
    """For each entry of a sorted list, the position of the first one that equals it."""
    previous = jnp.concatenate([ordered[..., :1], ordered], -1)[..., :-1]
    position = jax.lax.broadcasted_iota(jnp.int32, ordered.shape, ordered.ndim - 1)
    return jax.lax.cummax(jnp.where(ordered == previous, 0, position), ordered.ndim - 1)


def count_before(
    logits: jax.Array, tokens: jax.Array, given_logits: jax.Array, given_tokens: jax.Array
) -> jax.Array:
    """For each of the given tokens `[..., K]`, how many of `tokens` rank before it."""
    count = given_tokens.shape[-1]
    if jax.export.is_symbolic_dim(count) or count > MOST_COMPARED:
        logits, tokens = in_rank_order(logits, tokens)
        row = Uint64(~ordered_keys(logits), tokens.astype(jnp.uint32) + 1)
        return row.count_up_to(Uint64(~ordered_keys(given_logits), given_tokens.astype(jnp.uint32)))

    def before(given: tuple[jax.Array, jax.Array]) -> jax.Array:
        logit, token = (x[..., None] for x in given)
        earlier = jnp.where(tokens < token, logits >= logit, (tokens > token) & (logits > logit))
        return earlier.sum(-1, dtype=jnp.int32)

    each = jax.lax.map(
        before, (jnp.moveaxis(given_logits, -1, 0), jnp.moveaxis(given_tokens, -1, 0))
    )
    return jnp.moveaxis(each, 0, -1)
