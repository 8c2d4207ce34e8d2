"""`mode="cdf"` in plain JAX: the first token at which the running weight exceeds u times the total.

Weights are summed in 64-bit fixed point. In float32, a token of share 1e-8 would add nothing to
the sum before it, and could never be drawn. Both functions give the same tokens.
"""

import jax
import jax.numpy as jnp

from .uint64 import Uint64

_BLOCK = 256


def search_many(weights: jax.Array, u: Uint64) -> jax.Array:
    """A position for each of a row's numbers `u[..., n]`. The row's greatest weight must be 1."""
    running = _fixed_point(weights, weights.shape[-1]).running_sums()
    return running.count_up_to(_threshold(running, u))


def search_once(weights: jax.Array, u: Uint64) -> jax.Array:
    """The same for `u[..., 1]`. It finds the block first, and so stores no sum for each token."""
    *rows, vocab = weights.shape
    padded = jnp.pad(weights, [(0, 0)] * len(rows) + [(0, -vocab % _BLOCK)])
    blocks = padded.reshape(*rows, padded.shape[-1] // _BLOCK, _BLOCK)
    running = _fixed_point(blocks, vocab).sum().running_sums()
    threshold = _threshold(running, u)
    block = running.at_most(threshold).sum(-1, keepdims=True, dtype=jnp.int32)

    before = Uint64(*(jnp.where(block > 0, words, 0) for words in running.take(block - 1)))
    own = jnp.take_along_axis(blocks, block[..., None], -2, mode="clip")[..., 0, :]
    running = _fixed_point(own, vocab).running_sums().plus(before)
    return block * _BLOCK + running.at_most(threshold).sum(-1, keepdims=True, dtype=jnp.int32)


def _fixed_point(weights: jax.Array, vocab: int) -> Uint64:
    """Scales weights from 0 to 1 by the greatest power of two at which `vocab` of them fit."""
    return Uint64.of_float(weights * 2.0 ** (32 - vocab.bit_length()))


def _threshold(running: Uint64, u: Uint64) -> Uint64:
    return Uint64(running.high[..., -1:], running.low[..., -1:]).times_fraction(u)
