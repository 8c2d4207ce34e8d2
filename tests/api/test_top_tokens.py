"""`top_tokens`, and `sample` with `replace=False`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_same, key, keys, normal, oracle

from jax_sample import filter_logits, sample, top_tokens


@pytest.mark.parametrize("n", [0, 8, 5003])
def test_top_tokens(route, n):
    rng = np.random.default_rng(n)
    logits = support.hard_rows(rng, 30, 5003, jnp.bfloat16)
    bitmask = support.random_bitmask(rng, 30, 5003)
    rows = oracle.rows(logits, bitmask=bitmask)
    tokens = top_tokens(logits, n, bitmask=bitmask, implementation=route)
    assert (tokens.dtype, tokens.shape) == (np.int32, (30, n))
    assert_same(tokens, np.stack([row.order[:n] if row.valid else np.full(n, -1) for row in rows]))


def categorical(words, logits, **options):
    return jax.random.categorical(support.threefry_key(words), logits, replace=False, **options)


@pytest.mark.parametrize(
    ("batch", "shape", "mode"),
    [((), (5,), "low"), ((4,), None, "low"), ((2, 4), (3, 2, 2, 4), "high"), ((4,), (0, 4), "low")],
)
def test_distinct_tokens_are_categoricals(implementation, batch, shape, mode):
    logits, options = normal(*batch, 301), {"top_k": 40, "implementation": implementation}
    tokens = sample(key(0), logits, shape=shape, replace=False, mode=mode, **options)
    assert tokens.shape == (shape or batch)
    assert_same(
        tokens, categorical(key(0), filter_logits(logits, **options), shape=shape, mode=mode)
    )


def test_distinct_tokens_with_a_key_for_each_row(implementation):
    logits, words = normal(4, 301), keys(0, 4)
    tokens = sample(words, logits, shape=(5, 4), replace=False, implementation=implementation)
    expected = jax.vmap(functools.partial(categorical, shape=(5,)), out_axes=1)(words, logits)
    assert_same(tokens, expected)


def test_rows_that_keep_too_few_tokens(implementation):
    logits = np.float32([[0, 1, 2, 3], [0, -np.inf, 1, -np.inf], [0, 1, np.nan, 3]])
    options = {"top_k": 3, "implementation": implementation}
    tokens = np.array(sample(key(0), logits, shape=(4, 3), replace=False, **options)).T
    assert np.sort(tokens).tolist() == [[-1, 1, 2, 3], [-1, -1, 0, 2], [-1] * 4]
    assert (tokens >= 0).tolist() == [[True] * 3 + [False], [True] * 2 + [False] * 2, [False] * 4]


@pytest.mark.parametrize(
    "wrong", [{"mode": "cdf"}, {"shape": (6, 3)}, {"shape": (3, 2)}, {"shape": ()}]
)
def test_what_does_not_go_with_it(wrong):
    with pytest.raises(ValueError, match=rf"{next(iter(wrong))} is.*replace=False"):
        sample(key(0), normal(3, 5), replace=False, **wrong)
