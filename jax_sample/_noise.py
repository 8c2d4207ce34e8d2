"""JAX's partitionable threefry stream, at any chosen places in it.

Keys are their two words, `uint32[..., 2]`. The noise array is `[rows, width]`, flattened.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from ._request import Request
from ._rows import TINY


def _hash(key: jax.Array, high: Any, low: Any) -> list[jax.Array]:
    words = (
        key[..., :1],
        key[..., 1:],
        jnp.asarray(high, jnp.uint32),
        jnp.asarray(low, jnp.uint32),
    )
    # Threefry's CPU lowering needs its operands alike in shape, and under vmap and shard_map.
    # Mixing them into one array of zeros gives that, and XLA folds it away.
    zeros = (words[0] | words[2] | words[3]) & 0
    return list(threefry2x32_p.bind(*(word | zeros for word in words)))


def fold_in(key: jax.Array, word: Any) -> jax.Array:
    """`jax.random.fold_in`, which is also key number `word` of `jax.random.split`."""
    return jnp.concatenate(_hash(key, 0, word), -1)


def threefry_words(key: jax.Array) -> jax.Array:
    """A key's two words. Any other kind of key is folded, word by word, into threefry's key 0."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if words.shape[-1] == 2 and (not typed or jax.random.key_impl(key) == "threefry2x32"):
        return words
    folded = jnp.zeros((1,) * (words.ndim - 1) + (2,), jnp.uint32)
    for at in range(words.shape[-1]):
        folded = fold_in(folded, words[..., at : at + 1])
    return folded


def noise_rows(request: Request) -> tuple[jax.Array, jax.Array]:
    """Each row's number in the noise array, and how many rows that has."""
    shape = [size if at in request.noise_axes else 1 for at, size in enumerate(request.batch)]
    row, rows = jnp.zeros(shape, jnp.uint32), 1
    for axis in reversed(request.noise_axes):
        row += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.array(rows, jnp.uint32)
        rows *= shape[axis]
    return row, jnp.array(rows, jnp.uint32)


def uniform(key: jax.Array, row: jax.Array, column: jax.Array, width: int) -> jax.Array:
    """Elements `[row, column]` of `jax.random.uniform`. `column` has one more axis than `row`."""
    # The counter is row * width + column in 64 bits, which JAX may not have.
    row = row[..., None]
    row_high, row_low, width_high, width_low = row >> 16, row & 0xFFFF, width >> 16, width & 0xFFFF
    middle = row_high * width_low + (row_low * width_low >> 16)
    high = row_high * width_high + (middle >> 16) + ((middle & 0xFFFF) + row_low * width_high >> 16)
    low = row * width + column.astype(jnp.uint32)
    first, second = _hash(key, high + (low < row * width).astype(jnp.uint32), low)
    return jax.lax.bitcast_convert_type((first ^ second) >> 9 | 0x3F800000, jnp.float32) - 1


def gumbel(key: jax.Array, token: jax.Array, vocab: int, request: Request) -> jax.Array:
    """The noise that `jax.random.categorical` gives these tokens."""
    row, rows = noise_rows(request)
    u = uniform(key, row, token, vocab)
    if not request.high_noise:
        return -jnp.log(-jnp.log(jnp.maximum(u, TINY)))
    u = jnp.where(u >= 0.5, u, u + 2**-23 * uniform(key, row + rows, token, vocab) + TINY)
    return -jnp.log(-jnp.log1p(-u))
