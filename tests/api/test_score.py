"""`score` on stored logits. test_contract.py also holds it against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import KINDS, assert_close, assert_same, key, normal, oracle

from jax_sample import (
    Logits,
    export_checks,
    filter_logits,
    log_prob,
    pack_bitmask,
    sample_with_logprobs,
    score,
)

FILTERS = {"temperature": 0.7, "top_k": 30, "top_p": 0.9}


@pytest.mark.parametrize(
    ("count", "vocab", "top_n"), [(0, 300, 4), (1, 8192, 0), (40, 9001, 0), (300, 300, 4)]
)
def test_any_number_of_tokens(route, count, vocab, top_n):
    rng = np.random.default_rng(0)
    logits = support.hard_rows(rng, 30, vocab, jnp.bfloat16)
    tokens = rng.integers(-5, vocab + 5, (30, count), np.int32)
    result = score(logits, tokens, kind="raw", top_n=top_n, implementation=route)
    assert result.logprob.shape == result.rank.shape == (30, count)
    support.check_scores(result, tokens, oracle.rows(logits), [None] * 30, "raw")


def test_one_token_a_row_has_no_last_axis(implementation):
    logits, tokens = normal(2, 3, 50), np.int32([[1, -100, 3], [4, 5, 50]])
    one, listed = (
        score(logits, x, kind="raw", implementation=implementation)
        for x in (tokens, tokens[..., None])
    )
    assert_same((one.logprob, one.rank), (listed.logprob[..., 0], listed.rank[..., 0]))
    assert (one.entropy.shape, one.top_tokens.shape) == ((2, 3), (2, 3, 0))


@pytest.mark.parametrize("mode", ["low", "cdf"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_samplers_value_bit_for_bit_in_any_batch(native, kind, mode):
    logits = support.hard_rows(np.random.default_rng(0), 40, 9001, jnp.bfloat16)
    filters = {"top_p": 0.9} if kind == "filtered" else {}
    options = {"kind": kind, "temperature": 0.7, **filters, "implementation": native}
    rollout = jax.jit(lambda *given: sample_with_logprobs(*given, mode=mode, **options)[:2])
    tokens, logprobs = jax.device_get(rollout(key(0), logits))
    for rows in (slice(None), slice(3, 4)):
        scored = score(logits[rows], tokens[rows], **options).logprob
        assert_same(scored, np.where(tokens < 0, 0, logprobs)[rows])


def exact_gradient(row, tokens, kind, of_logprobs, of_entropy):
    """Of `of_logprobs @ logprob + of_entropy * entropy` by the logits, in float64."""
    if not row.valid:
        return np.zeros(len(row.logits))
    logprobs = row.logprobs(kind)
    p = np.exp(logprobs)
    gradient = -of_entropy * p * (np.where(p > 0, logprobs, 0) + row.entropy(kind))
    for token, weight in zip(tokens, of_logprobs, strict=True):
        if 0 <= token < len(p) and logprobs[token] > -np.inf:
            gradient += weight * ((np.arange(len(p)) == token) - p)
    return gradient / (1 if kind == "raw" else row.temperature)


@pytest.mark.parametrize(("count", "dtype"), [(1, jnp.float32), (5, jnp.bfloat16)])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_against_float64(implementation, kind, count, dtype):
    logits = normal(9, 200, dtype=dtype)
    tokens = np.int32(np.argsort(-np.float32(logits))[:, [1, 0, 0, 150, 2][:count]])
    logits[0, tokens[0, 0]] = 18  # The gradient of a token this likely is a small difference.
    tokens[1, 0], tokens[2, 0], logits[3, 7], logits[4] = -100, 200, np.nan, -np.inf
    logits[5, ::2], logits[6, :50] = -np.inf, jnp.finfo(dtype).min
    filters = FILTERS | {"top_p": np.float32([0.9] * 8 + [np.nan])}
    weights = normal(9, count, seed=1), normal(9, seed=2)

    def scores(logits):
        result = score(
            logits, tokens, kind=kind, **support.traced(filters), implementation=implementation
        )
        return result.logprob, result.entropy

    got = np.float32(jax.jit(lambda x: jax.vjp(scores, x)[1](weights)[0])(logits))
    rows = zip(oracle.rows(logits, **filters), tokens, *weights, strict=True)
    exact = np.array([exact_gradient(row, own, kind, *rest) for row, own, *rest in rows])
    np.testing.assert_allclose(got, exact, rtol=1e-4 if dtype == jnp.float32 else 2**-8, atol=2e-5)

    direction = normal(9, 200, seed=3, dtype=dtype)
    changes = jax.device_get(jax.jit(lambda x: jax.jvp(scores, (x,), (direction,))[1])(logits))
    total = (changes[0] * weights[0]).sum(-1) + changes[1] * weights[1]
    np.testing.assert_allclose(total, (exact * np.float64(direction)).sum(-1), rtol=1e-4, atol=1e-3)


def test_the_second_derivative_of_entropy(implementation):
    def ours(x):
        return score(x, 0, kind="tempered", temperature=0.7, implementation=implementation).entropy

    def plain(x):
        return -(jax.nn.softmax(x / 0.7) * jax.nn.log_softmax(x / 0.7)).sum()

    assert_close(*(np.array(jax.jit(jax.hessian(f))(normal(6, scale=1))) for f in (ours, plain)))


@pytest.mark.parametrize("differentiate", [False, True])
def test_a_field_that_nothing_reads_is_not_computed(native, differentiate):
    def loss(logits):
        options = {"kind": "tempered", "top_n": 3, **FILTERS, "implementation": native}
        return score(logits, np.int32([1, 2]), **options).logprob.sum()

    text = jax.jit(jax.grad(loss) if differentiate else loss).lower(normal(2, 50)).as_text()
    assert text.count("@jax_sample") == 1
    for name in ("entropy", "scored_ranks", "top_tokens", "top_k", "top_p"):
        assert name not in text


@pytest.mark.parametrize("tokens", [(16,), (64, 16)], ids=["one-token", "64-tokens"])
def test_the_gradient_takes_at_most_one_copy_of_the_logits(tokens):
    logits = jax.ShapeDtypeStruct((16, 32000), jnp.bfloat16)

    def loss(logits, tokens):
        return log_prob(
            logits, tokens, kind="tempered", temperature=0.7, implementation="fused"
        ).sum()

    copies = support.scratch_bytes(jax.grad(loss), logits, np.zeros(tokens, np.int32)) / (
        2 * logits.size
    )
    # Many tokens take a scatter, which some versions of XLA do in float32 on the CPU.
    assert copies < (0.1 if len(tokens) == 1 else 2.2)


@pytest.mark.parametrize("record", ["ids", "mask"])
def test_replaying_a_kept_set(implementation, record):
    logits, options = normal(20, 300), {"temperature": 0.7, "implementation": implementation}
    filters = {"top_k": 30, "top_p": 0.8} if record == "ids" else {"top_p": 0.99}
    rollout = sample_with_logprobs(key(0), logits, kind="filtered", top_n=30, **filters, **options)
    ids = np.where(np.isfinite(np.array(rollout.top_logprobs)), np.array(rollout.top_tokens), -1)
    mask = pack_bitmask(np.isfinite(np.array(filter_logits(logits, **filters, **options))))

    def replay(logits):
        if record == "ids":
            return score(Logits(logits, allowed=ids), rollout.token, kind="tempered", **options)
        return score(logits, rollout.token, kind="tempered", bitmask=mask, **options)

    assert_close(np.array(replay(logits).logprob), np.array(rollout.logprob))
    assert np.isfinite(np.array(replay(normal(20, 300, seed=1)).logprob)).all()


def test_recording_a_kept_set_stores_no_float32_copy():
    logits = jax.ShapeDtypeStruct((16, 32001), jnp.bfloat16)
    kept = functools.partial(filter_logits, top_p=0.9, implementation="fused")
    scratch = support.scratch_bytes(lambda x: pack_bitmask(jnp.isfinite(kept(x))), logits)
    assert scratch < 2 * logits.size


def test_under_vmap_and_export(implementation):
    def scores(logits, tokens):
        return score(
            logits, tokens, kind="filtered", top_n=2, **FILTERS, implementation=implementation
        )

    logits, tokens = Logits(normal(3, 50), soft_cap=9), np.int32([[1, 2], [3, -1], [5, 6]])
    expected = jax.device_get(scores(logits, tokens))
    jax.tree.map(assert_close, jax.device_get(jax.jit(jax.vmap(scores))(logits, tokens)), expected)

    shapes = jax.export.symbolic_args_specs((logits, tokens), ("rows, _", "rows, k"))
    checks = export_checks()
    stored = jax.export.export(jax.jit(scores), disabled_checks=checks)(*shapes).serialize()
    loaded = jax.export.deserialize(stored).call(logits, tokens)
    jax.tree.map(assert_close, jax.device_get(loaded), expected)
