"""InfiniCore's operator. test_contract.py also holds it against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_same, normal

from jax_sample import random_sample, workspace_size

INDEX_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_the_last_token_keeps_part_of_its_weight(implementation):
    logits = np.tile(np.log(np.float32([0.5, 0.3, 0.15, 0.05])), (600, 1))
    spread = (np.arange(600, dtype=np.float32) + 0.5) / 600
    tokens = random_sample(logits, spread, 0.6, implementation=implementation)
    assert np.bincount(np.array(tokens)).tolist() == [500, 100]


@pytest.mark.parametrize("dtype", [*support.DTYPES, jnp.float64])
def test_every_pair_of_types(implementation, dtype):
    logits = np.array([[0] * 126 + [9], [np.nan] * 127], dtype)

    @jax.jit
    def pick(logits):
        return [
            random_sample(logits, 0.5, index_dtype=t, implementation=implementation)
            for t in INDEX_DTYPES
        ]

    with jax.enable_x64():
        for index_dtype, tokens in zip(INDEX_DTYPES, jax.device_get(pick(logits)), strict=True):
            np.testing.assert_array_equal(
                tokens, np.array([126, -1]).astype(index_dtype), strict=True
            )


def test_index_types_that_cannot_work():
    with pytest.raises(ValueError, match=r"index_dtype is int8.*V = 128"):
        random_sample(normal(128), 0.5, index_dtype=jnp.int8)
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        random_sample(normal(128), 0.5, index_dtype=jnp.int64)


def test_float64_is_ranked_as_float64(route):
    rng = np.random.default_rng(0)
    close = 1 + 1e-12 * rng.permutation(5003)
    logits = np.stack([close, close * 1e300, -close, *support.hard_rows(rng, 97, 5003, np.float64)])
    filters = support.mixed_filters(rng, 100, 5003)
    del filters["min_p"]
    with jax.enable_x64():
        support.check_random_sample(logits, np.float32(rng.random(100)), filters, route)
        assert_same(
            random_sample(close, 1, top_k=3000, implementation=route), np.argsort(-close)[2999]
        )
        assert_same(random_sample(close, 0, implementation=route), close.argmax())


@pytest.mark.parametrize(
    "greedy", [{"random_val": 0}, {"top_p": 0}, {"top_k": 1}, {"temperature": 0}]
)
def test_greedy_takes_the_lowest_index(implementation, greedy):
    logits = np.round(normal(5, 3001, scale=0.5))
    logits[1], logits[2, 9], logits[3] = (
        -np.abs(logits[1]) * np.sign(normal(3001)) ** 2,
        np.nan,
        -np.inf,
    )
    logits[1, -1] = 0
    expected = np.where([0, 0, 1, 1, 0], -1, logits.argmax(-1))
    settings = {"random_val": 0.7} | greedy
    assert_same(random_sample(logits, **settings, implementation=implementation), expected)
    assert_same(
        random_sample(logits, **support.traced(settings), implementation=implementation), expected
    )


def test_an_invalid_traced_random_val(implementation):
    random_val = jax.device_put(np.float32([-0.1, 1.1, np.nan, 0.5]))
    tokens = random_sample(
        np.float32([[0, 99]] * 4), random_val, top_k=1, implementation=implementation
    )
    assert_same(tokens, np.array([-1, -1, -1, 1]))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_real_rows(implementation, dtype):
    logits = np.tile(support.real_logits("gpt2", dtype), (3, 1))
    filters = {
        "top_k": np.repeat(np.int32([50, 0, 0]), 16),
        "top_p": np.repeat(np.float32([0.9, 0.9, 1]), 16),
    }
    support.check_random_sample(
        logits, np.float32(np.random.default_rng(0).random(48)), filters, implementation
    )


@pytest.mark.parametrize(
    "shape", [(1,), (50257,), (128, 50257), (4, 5, 7), (10**6, 1), (8200, 262144)]
)
def test_the_workspace_is_bounded(shape):
    rows, size = int(np.prod(shape[:-1])), workspace_size(shape, jnp.float32)
    assert 24 * min(rows * shape[-1], 2**28) < size < 32 * rows * shape[-1] + 2**20 + rows * 2**16
    assert size <= rows * workspace_size(shape[-1:], jnp.float32)
    assert workspace_size(shape, jnp.float32, implementation="fused") == 0


def test_xla_shows_the_workspace(native):
    pick = jax.jit(functools.partial(random_sample, top_k=50, implementation=native))
    logits = jax.ShapeDtypeStruct((128, 50257), jnp.bfloat16)
    planned = pick.lower(logits, np.float32(0.5)).compile().memory_analysis().temp_size_in_bytes
    assert 0 <= planned - workspace_size(logits.shape, logits.dtype, implementation=native) < 4096
