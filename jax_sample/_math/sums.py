"""Sums along a row whose terms are never stored."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.request import Request

_STRETCHES = 32


def _added(terms: list[jax.Array], axis: int) -> list[jax.Array]:
    zeros = [jnp.zeros((), x.dtype) for x in terms]
    return jax.lax.reduce(terms, zeros, lambda a, b: [*map(jnp.add, a, b)], [axis])


def of_stretches(terms: list[jax.Array], count: int) -> list[jax.Array]:
    """Shorter rows with the same sums, each of which adds up `count` equal stretches of its row.

    XLA's CPU backend stores the terms of an ordinary sum before it adds them, but fuses a reduction
    of several arrays. That one adds in sequence, so it is accurate only for a few terms.
    """
    *rows, vocab = terms[0].shape
    padded = [jnp.pad(x, [(0, 0)] * len(rows) + [(0, -vocab % count)]) for x in terms]
    return _added([x.reshape(*rows, count, x.shape[-1] // count) for x in padded], len(rows))


def _on_a_gpu(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Shorter rows with the same sums, in the form that XLA's GPU backend fuses best."""
    if first.dtype == second.dtype:
        # It would store a costly part that two arrays of floats share, but not two halves of one.
        both = jax.lax.complex(first, second).sum(-1, keepdims=True)
        return [both.real, both.imag]
    # Left to itself, it cuts a long row at odd places, and then loads the tokens singly.
    *rows, vocab = first.shape
    count = math.gcd(vocab, 16)
    return _added([x.reshape(*rows, count, vocab // count) for x in (first, second)], len(rows) + 1)


def of_rows(make_terms: Callable[[], list[jax.Array]], request: Request) -> list[jax.Array]:
    """The sums of two arrays over whole rows, with a last axis of 1.

    The terms are made here, so that they are in the platform's branch and can fuse with its sum.
    """

    def add(terms: list[jax.Array]) -> list[jax.Array]:
        return [x.sum(-1, keepdims=True, dtype=x.dtype) for x in terms]

    own = jax.lax.platform_dependent(
        cpu=lambda: add(of_stretches(make_terms(), _STRETCHES)),
        cuda=lambda: add(_on_a_gpu(*make_terms())),
        default=lambda: add(make_terms()),
    )
    return over_shards(own, request)


def over_shards(tree: Any, request: Request) -> Any:
    return tree if request.vocab_axis is None else jax.lax.psum(tree, request.vocab_axis)
