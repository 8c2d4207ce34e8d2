"""Inputs, and the checks of whole results against the oracle."""

import functools
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jax_sample
from support import oracle

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]
KINDS = ["raw", "tempered", "filtered"]
MODELS = ["gpt2", "smollm2", "xlm-roberta"]
MODES = {
    "top_k_p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top_p": {"top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "plain": {},
}


def key(seed):
    """A raw key, which tests may use twice under `jax_debug_key_reuse`."""
    return np.array(jax.random.key_data(jax.random.key(seed)))


def keys(seed, *shape):
    return np.array(jax.random.key_data(jax.random.split(jax.random.key(seed), shape)))


def threefry_key(words):
    """The key whose `categorical` we match: the documented fold, if the default is not threefry."""
    if words.shape[-1] == 2:
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    folded = jax.random.key(0, impl="threefry2x32")
    for word in words:
        folded = jax.random.fold_in(folded, word)
    return folded


@functools.partial(jax.jit, static_argnames=("shape", "mode"))
def _categorical(words, logits, shape=None, mode=None):
    if words.ndim > 1:
        return jax.vmap(functools.partial(_categorical, shape=shape, mode=mode))(words, logits)
    logits = logits.astype(jnp.float32)
    return jax.random.categorical(threefry_key(words), logits, shape=shape, mode=mode)


def categorical(words, logits, **options):
    return np.array(_categorical(words, logits, **options))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gumbel(words, shape, mode):
    if words.ndim > 1:
        return jax.vmap(lambda words: _gumbel(words, shape[1:], mode))(words)
    return jax.random.gumbel(threefry_key(words), shape, jnp.float32, mode)


def gumbel(words, shape, mode=None):
    return np.array(_gumbel(words, shape, mode))


@functools.partial(jax.jit, static_argnums=1)
def _bits(words, shape):
    if words.ndim > 1:
        return jax.vmap(lambda words: _bits(words, shape[1:]))(words)
    return jax.random.bits(threefry_key(words), (*shape, 2), jnp.uint32)


def cdf_uniform(words, shape):
    """The numbers of `mode="cdf"`, in float64."""
    return np.array(_bits(words, shape)) @ [2.0**-32, 2.0**-64]


def normal(*shape, seed=0, scale=3, dtype=np.float32):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def real_logits(model, dtype=np.float32):
    default = Path(__file__).parents[3] / "shared" / "logits"
    path = Path(os.environ.get("JAX_SAMPLE_LOGITS", default)) / f"{model}.npy"
    if not path.exists():
        pytest.skip("no real logits; JAX_SAMPLE_LOGITS names their folder")
    return np.load(path).astype(dtype)


def hard_rows(rng, count, vocab, dtype=np.float32):
    """Rows of every kind that has broken a sampler."""

    def sprinkle(row, value, share):
        return np.where(rng.random(vocab) < share, value, row)

    styles = [
        lambda x: 3 * x,
        lambda x: 3 * x + rng.normal() * 50,
        lambda x: sprinkle(x, 12 + x, 3 / vocab),
        lambda x: np.round(x) - 100,
        lambda x: np.round(x / 3) * rng.choice([-1, 1], vocab),  # zeros of both signs
        lambda x: np.full(vocab, x[0]),
        lambda x: 0.01 * x,
        lambda x: np.sort(x),
        lambda x: -np.sort(x),
        lambda x: sprinkle(x, -np.inf, rng.choice([0.5, 0.99, 1])),
        lambda x: sprinkle(x, float(jnp.finfo(dtype).min), 0.9),
        lambda x: sprinkle(x, np.inf, 2 / vocab),
        lambda x: sprinkle(x, rng.choice([np.nan, -np.nan]), 1 / vocab),
        lambda x: np.tanh(x) * min(float(jnp.finfo(dtype).max), 3e38),
    ]
    return np.stack([rng.choice(styles)(rng.normal(size=vocab)) for _ in range(count)]).astype(
        dtype
    )


def mixed_filters(rng, count, vocab):
    def pick(values, dtype=np.float32):
        return rng.choice(values, count).astype(dtype)

    return {
        "temperature": pick([1, 1, 1, 1, 0.7, 0.7, 2.5, 30, 1e-3, 1e-30, 1e30, np.inf, 0]),
        "top_k": pick(
            [0, 0, 0, -1, 1, 2, 7, 50, 600, 3000, vocab // 2, vocab - 1, vocab], np.int32
        ),
        "top_p": pick([1, 1, 1, 2, 0.999, 0.95, 0.9, 0.75, 0.5, 0.1, 1e-9, 0]),
        "min_p": pick([0, 0, 0, 0, 0, 1e-6, 0.05, 0.5, 1]),
    }


def random_bitmask(rng, count, vocab):
    return oracle.pack(rng.random((count, vocab)) < rng.choice([0.01, 0.5, 1], (count, 1)))


def traced(filters):
    """As JAX arrays, whose values Python never looks at."""
    return {n: x if isinstance(x, bool) else jax.device_put(x) for n, x in filters.items()}


def assert_close(got, wanted, **options):
    np.testing.assert_allclose(got, np.float32(wanted), rtol=1e-5, atol=1e-5, **options)


def check_filtered(filtered, rows):
    """Returns how many tokens each row kept."""
    counts = []
    for at, (got, row) in enumerate(zip(np.array(filtered), rows, strict=True)):
        counts.append(np.isfinite(got).sum())
        if not row.valid:
            assert np.isnan(got).all(), at
            continue
        assert row.allows_keeping(counts[-1]), (at, counts[-1], row.num_kept())
        assert_close(got, row.filtered(counts[-1]), err_msg=f"row {at}")
    return counts


def check_tokens(tokens, rows, counts, noise):
    for at, (token, row) in enumerate(zip(np.array(tokens), rows, strict=True)):
        if not row.valid:
            assert token == -1, at
            continue
        scores = row.filtered(counts[at]) + noise[at]
        assert token >= 0, at
        assert scores[token] >= scores.max() - oracle.TOLERANCE, (at, token, scores.argmax())


def check_logprobs(result, rows, counts, kind):
    result = jax.tree.map(np.array, result)
    np.testing.assert_array_equal(result.num_kept, counts)
    for at, row in enumerate(rows):
        if not row.valid:
            assert (result.top_tokens[at] == -1).all()
            assert np.isnan([result.logprob[at], *result.top_logprobs[at]]).all()
            continue
        logprobs, top = row.logprobs(kind, counts[at]), row.order[: result.top_tokens.shape[-1]]
        np.testing.assert_array_equal(result.top_tokens[at], top, err_msg=f"row {at}")
        assert_close(result.logprob[at], logprobs[result.token[at]], err_msg=f"row {at}")
        assert_close(result.top_logprobs[at], logprobs[top], err_msg=f"row {at}")


def check_cdf_tokens(tokens, rows, counts, u):
    for at, (token, row) in enumerate(zip(np.array(tokens), rows, strict=True)):
        assert (
            (token >= 0 and row.cdf_allows(token, u[at], counts[at])) if row.valid else token == -1
        ), at


def check_scores(result, tokens, rows, counts, kind):
    """`score`'s result for `tokens[B, K]`."""
    result = jax.device_get(result)
    for at, (row, own) in enumerate(zip(rows, tokens, strict=True)):
        logprobs, ranks = np.where(own < 0, 0, np.nan), np.zeros_like(own)
        top, top_logprobs, entropy = -1, np.nan, np.nan
        if row.valid:
            everything, exists = (
                row.logprobs(kind, counts[at]),
                (own >= 0) & (own < len(row.logits)),
            )
            logprobs[exists], ranks[exists] = everything[own[exists]], row.ranks()[own[exists]]
            top = row.order[: result.top_tokens.shape[-1]]
            top_logprobs, entropy = everything[top], row.entropy(kind, counts[at])
        assert_close(result.logprob[at], logprobs, err_msg=f"row {at}")
        assert_close(result.entropy[at], entropy, err_msg=f"row {at}")
        assert_close(result.top_logprobs[at], top_logprobs, err_msg=f"row {at}")
        np.testing.assert_array_equal(result.rank[at], ranks, err_msg=f"row {at}")
        np.testing.assert_array_equal(result.top_tokens[at], top, err_msg=f"row {at}")


def check_everything(logits, filters, implementation, words, mode=None, kind="filtered", top_n=3):
    """`filter_logits`, `sample` and `sample_with_logprobs` on `[B, V]`, against the oracle.

    Returns the oracle's rows, and how many tokens each kept.
    """
    rows = oracle.rows(logits, **filters)
    options = {**traced(filters), "implementation": implementation}
    counts = check_filtered(jax_sample.filter_logits(logits, **options), rows)
    if mode == "cdf":
        check_draws = functools.partial(check_cdf_tokens, u=cdf_uniform(words, logits.shape[:-1]))
    else:
        check_draws = functools.partial(check_tokens, noise=gumbel(words, logits.shape, mode))
    check_draws(jax_sample.sample(words, logits, mode=mode, **options), rows, counts)
    top_n = min(top_n, logits.shape[-1])
    result = jax_sample.sample_with_logprobs(
        words, logits, kind=kind, top_n=top_n, mode=mode, **options
    )
    check_draws(result.token, rows, counts)
    check_logprobs(result, rows, counts, kind)
    return rows, counts


def check_random_sample(logits, random_val, filters, implementation):
    tokens = jax_sample.random_sample(
        logits, random_val, **traced(filters), implementation=implementation
    )
    for at, row in enumerate(oracle.rows(logits, wide=True, **filters)):
        choices = row.random_sample_choices(random_val[at]) if row.valid else [-1]
        assert np.array(tokens)[at] in choices, at


def assert_distributed(tokens, probabilities):
    """The support both ways, then a G-test."""
    probabilities = np.asarray(probabilities, np.float64)
    counts = np.bincount(np.array(tokens).ravel(), minlength=len(probabilities))
    np.testing.assert_array_equal(counts > 0, probabilities > 0)
    expected = probabilities[counts > 0] / probabilities.sum() * counts.sum()
    if len(expected) > 1:
        assert scipy.stats.power_divergence(counts[counts > 0], expected, lambda_=0).pvalue > 1e-4


def assert_same(got, wanted):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(got), jax.device_get(wanted))


def scratch_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def custom_calls(function, *arguments, platform=None):
    platforms = (platform,) if platform else None
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=platforms).as_text()
    return re.findall(r"custom_call @(jax_sample\w+)", text)
