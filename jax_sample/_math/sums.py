"""Sums along a row whose terms are never stored."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.request import Request

_STRETCHES = 32


def of_stretches(terms: list[jax.Array], count: int) -> list[jax.Array]:
    """Shorter rows with the same sums, each of which adds up `count` equal stretches of its row.

    XLA's CPU backend stores the terms of an ordinary sum before it adds them, but fuses a reduction
    of several arrays. That one adds in sequence, so it is accurate only for a few terms.
    """
    *rows, vocab = terms[0].shape
    padded = [jnp.pad(x, [(0, 0)] * len(rows) + [(0, -vocab % count)]) for x in terms]
    stretches = [x.reshape(*rows, count, x.shape[-1] // count) for x in padded]
    zeros = [jnp.zeros((), x.dtype) for x in terms]
    return jax.lax.reduce(stretches, zeros, lambda a, b: [*map(jnp.add, a, b)], [len(rows)])


def of_rows(make_terms: Callable[[], list[jax.Array]], request: Request) -> list[jax.Array]:
    """The sums of two or more arrays over whole rows, with a last axis of 1.

    The terms are made here, so that they are in the platform's branch and can fuse with its sum.
    """

    def add(terms: list[jax.Array]) -> list[jax.Array]:
        return [x.sum(-1, keepdims=True, dtype=x.dtype) for x in terms]

    own = jax.lax.platform_dependent(
        cpu=lambda: add(of_stretches(make_terms(), _STRETCHES)), default=lambda: add(make_terms())
    )
    return over_shards(own, request)


def over_shards(tree: Any, request: Request) -> Any:
    return tree if request.vocab_axis is None else jax.lax.psum(tree, request.vocab_axis)
