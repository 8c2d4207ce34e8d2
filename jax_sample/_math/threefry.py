"""JAX's partitionable threefry stream, at any chosen places in it.

Keys are their two words, `uint32[..., 2]`. A key's stream fills an array `[rows, width]`, row by
row, and a place is `uint32[..., 2]` too: a row's number in that array, and its count of rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays
from .._spec.request import Noise, Request
from .._spec.table import TINY
from .uint64 import Uint64

_KEY_PARITY, _ROTATIONS = 0x1BD11BDA, ((13, 15, 26, 6), (17, 29, 16, 24))


def place(operands: Arrays, request: Request) -> jax.Array:
    """Each row's place, with size 1 along the batch axes that do not change it."""
    if "noise_place" in operands:  # Rows that were taken out of a larger batch bring theirs.
        return operands["noise_place"]
    noise, batch = request.noise, request.batch
    shape = [size if axis in noise.axes else 1 for axis, size in enumerate(batch)]
    row, rows = jnp.zeros(shape, jnp.uint32), 1
    for axis in reversed(noise.axes):
        row += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.array(rows, jnp.uint32)
        rows *= shape[axis]
    return jnp.stack([row, jnp.full_like(row, jnp.array(rows, jnp.uint32))], -1)


def uniform(
    noise: Noise, key: jax.Array, row: jax.Array, column: jax.Array, width: int
) -> jax.Array:
    """Elements `[row, column]` of `jax.random.uniform`."""
    leading = bits(key, row, column, width) >> 32 - noise.uniform_bits
    return leading.astype(jnp.float32) * 2.0**-noise.uniform_bits


def gumbel(
    noise: Noise, key: jax.Array, place: jax.Array, token: jax.Array, vocab: int
) -> jax.Array:
    """The noise that `jax.random.categorical` gives these tokens."""
    row, rows = place[..., :1], place[..., 1:]
    u = uniform(noise, key, row, token, vocab)
    if noise.mode == "low":
        return -jnp.log(-jnp.log(jnp.maximum(u, TINY)))
    # A small number gets more digits from a second array, which follows the first.
    step = 2.0**-noise.uniform_bits
    refined = u + step * uniform(noise, key, row + rows, token, vocab) + step * step / 2
    return -jnp.log(-jnp.log1p(-jnp.where(u >= 0.5, u, refined)))


def fraction(noise: Noise, key: jax.Array, place: jax.Array) -> Uint64:
    """The 64 bits of the uniform number that "cdf" gives each row, with a last axis of 1."""
    row = place[..., :1]
    return Uint64(*(bits(key, row, jnp.uint32(word), 2) for word in (0, 1)))


def bits(key: jax.Array, row: jax.Array, column: jax.Array, width: int) -> jax.Array:
    """Elements `[row, column]` of `jax.random.bits`. The last axis of `row` has size 1."""
    counter = Uint64.product(row, jnp.array(width, jnp.uint32)).plus(Uint64.of(column))
    first, second = _hash(key, *counter)
    return first ^ second


def fold_in(key: jax.Array, word: Any) -> jax.Array:
    """`jax.random.fold_in`, which is also key number `word` of `jax.random.split`."""
    return jnp.concatenate(_hash(key, 0, word), -1)


def threefry_words(key: jax.Array) -> jax.Array:
    """A key's two words. Any other kind of key is folded, word by word, into threefry's key 0."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if typed:
        _mark_as_used(key)
    words = jax.random.key_data(key) if typed else key
    if words.shape[-1] == 2 and (not typed or jax.random.key_impl(key) == "threefry2x32"):
        return words
    folded = jnp.zeros((1,) * (words.ndim - 1) + (2,), jnp.uint32)
    for at in range(words.shape[-1]):
        folded = fold_in(folded, words[..., at : at + 1])
    return folded


def _mark_as_used(key: jax.Array) -> None:
    """`jax_debug_key_reuse` does not count reading a key's words, so this draws nothing from it."""
    if key.ndim:
        jax.vmap(_mark_as_used)(key)
    else:
        jax.random.bits(key, (0,), jnp.uint32)


@functools.partial(jax.jit, inline=True)
def _hash(key: jax.Array, high: Any, low: Any) -> list[jax.Array]:
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers" (2011).

    On a CPU, JAX's own primitive is a loop that goes through memory in every turn. This one fuses.
    """
    words = key[..., :1], key[..., 1:], key[..., :1] ^ key[..., 1:] ^ _KEY_PARITY
    first = jnp.asarray(high, jnp.uint32) + words[0]
    second = jnp.asarray(low, jnp.uint32) + words[1]
    for turn in range(1, 6):
        for rotation in _ROTATIONS[(turn - 1) % 2]:
            first += second
            second = (second << rotation | second >> 32 - rotation) ^ first
        first, second = first + words[turn % 3], second + (words[(turn + 1) % 3] + turn)
    return [first, second]
