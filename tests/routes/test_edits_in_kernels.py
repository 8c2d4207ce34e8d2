"""Edits on every route: `f(L)` is `f(L.array())`, and the oracle's, with no copy of the logits."""

import functools

import hypothesis
import hypothesis.extra.numpy
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import DTYPES, assert_close, assert_same, key, keys, normal, oracle

import jax_sample
from jax_sample import (
    Logits,
    Penalties,
    sample,
    sample_with_logprobs,
    score,
    top_tokens,
    verify_draft,
)


def exact_edits(rng, logits, length):
    """Edits that float32 makes without rounding, so that every implementation has the same ties.

    The lists hold repeats, padding, each row's best tokens and its worst.
    """
    *rows, vocab = logits.shape
    order = np.argsort(np.float32(logits), -1)
    ends = np.concatenate([order[..., :3], order[..., -6:]], -1)

    def tokens(count):
        anywhere = rng.integers(-2, vocab + 2, (*rows, count))
        return rng.permuted(np.concatenate([anywhere, ends, ends[..., ::2]], -1), axis=-1)

    def pick(*values, shape=rows):
        return rng.choice(np.float32(values), shape)

    biased = tokens(length // 4)
    biased[rng.random(rows) < 0.2] = -1
    return {
        "bias": (np.int32(biased), pick(-np.inf, -4, -0.5, 0, 0.5, 1, 30, shape=biased.shape)),
        "penalties": Penalties(
            np.int32(tokens(length)),
            np.int32(tokens(length // 2)),
            repetition=pick(1, 2, 0.5),
            presence=pick(0, -1, 2),
            frequency=pick(0, 0.5),
        ),
    }


def quarters(*shape, seed, dtype):
    return (np.round(4 * normal(*shape, seed=seed)) / 4).astype(dtype)


def check_edited(values, fields, filters, implementation, words, mode):
    final = oracle.final_logits(values, **fields)
    logits, rows = jax.device_put(Logits(values, **fields)), oracle.rows(final, **filters)
    options = {**support.traced(filters), "implementation": implementation}
    scored = fields["bias"][0][:, :3]

    @jax.jit
    def everything(logits):
        top_n = min(5, values.shape[-1])
        return (
            sample(words, logits, mode=mode, **options),
            sample_with_logprobs(words, logits, kind="filtered", top_n=top_n, mode=mode, **options),
            score(logits, scored, kind="tempered", **options),
        )

    token, result, scores = jax.device_get(everything(logits))
    counts = result.num_kept
    assert all(row.allows_keeping(n) for row, n in zip(rows, counts, strict=True) if row.valid)
    for drawn in (token, result.token):
        if mode == "cdf":
            support.check_cdf_tokens(drawn, rows, counts, support.cdf_uniform(words, counts.shape))
        else:
            support.check_tokens(drawn, rows, counts, support.gumbel(words, values.shape, mode))
    support.check_logprobs(result, rows, counts, "filtered")
    support.check_scores(scores, scored, rows, counts, "tempered")


def check_mixed_batch(count, vocab, dtype, mode, implementation):
    rng = np.random.default_rng(vocab)
    values = quarters(count, vocab, seed=vocab, dtype=dtype)
    values[rng.random(values.shape) < 0.05] = -np.inf
    fields = exact_edits(rng, values, min(vocab, 600))
    # One row is banned whole, and one has a NaN in its bias.
    values[0, 3:], fields["bias"][0][0, :3], fields["bias"][1][0, :3] = -np.inf, [0, 1, 2], -np.inf
    fields["bias"][0][1, 0], fields["bias"][1][1, 0] = 0, np.nan
    filters = support.mixed_filters(rng, count, vocab)
    if mode == "high":
        filters["bitmask"] = support.random_bitmask(rng, count, vocab)
    check_edited(values, fields, filters, implementation, keys(vocab, count), mode)


@pytest.mark.parametrize(
    ("vocab", "dtype", "mode"),
    [(37, jnp.float32, "high"), (5003, jnp.float16, "cdf"), (20011, jnp.bfloat16, "low")],
)
def test_unaligned_rows_under_mixed_settings(route, vocab, dtype, mode):
    check_mixed_batch(60, vocab, dtype, mode, route)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["low", "high", "cdf"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "vocab"), [(1000, 701), (200, 6007), (40, 70001)])
def test_sweep(count, vocab, dtype, mode):
    check_mixed_batch(count, vocab + DTYPES.index(dtype), dtype, mode, "fused")


def array_of(dtype, shape, elements):
    return hypothesis.extra.numpy.arrays(dtype, shape, elements=elements)


halves = st.integers(-8, 8).map(lambda x: x / 2)
some_tokens = array_of(np.int32, (2, 12), st.integers(-1, 11))


@functools.partial(jax.jit, static_argnums=3)
def report(words, logits, filters, implementation):
    options = {**filters, "implementation": implementation}
    return sample_with_logprobs(words, logits, kind="filtered", top_n=11, **options)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    values=array_of(np.float32, (2, 11), halves | st.sampled_from([-np.inf, np.inf, -1e4])),
    bias=st.tuples(
        some_tokens, array_of(np.float32, (2, 12), halves | st.sampled_from([-np.inf, 2e4]))
    ),
    penalties=st.builds(
        Penalties,
        some_tokens,
        some_tokens,
        repetition=array_of(np.float32, 2, st.sampled_from([1, 2, 0.5])),
        presence=array_of(np.float32, 2, halves),
        frequency=array_of(np.float32, 2, halves),
    ),
    top_k=st.integers(0, 11),
    top_p=st.sampled_from([1, 0.9, 0.3]),
    seed=st.integers(0, 2**31 - 1),
)
def test_any_lists(implementation, values, bias, penalties, top_k, top_p, seed):
    final = np.float32(oracle.final_logits(values, bias=bias, penalties=penalties))
    logits = Logits(values, bias=bias, penalties=penalties)
    assert_same(jax.jit(Logits.array)(logits), final)
    filters = {"top_k": np.int32(top_k), "top_p": np.float32(top_p)}
    got, wanted = (report(key(seed), x, filters, implementation) for x in (logits, final))
    jax.tree.map(assert_close, *jax.device_get((got, wanted)))


def test_a_history_of_131072_different_tokens(native):
    values, history = normal(2, 2**17 + 9), np.random.default_rng(0).permutation(2**17)
    logits = Logits(values, penalties=Penalties(history, repetition=2, presence=8, frequency=1))
    final = np.array(logits.array())
    assert_same(top_tokens(logits, 50, implementation=native), np.argsort(-final)[:, :50])
    got, wanted = (
        sample_with_logprobs(key(0), x, kind="tempered", implementation=native)
        for x in (logits, final)
    )
    jax.tree.map(assert_close, *jax.device_get((got, wanted)))


def test_edits_follow_a_soft_cap_and_ignore_padding(route):
    values = quarters(30, 9001, seed=0, dtype=jnp.bfloat16)
    fields = exact_edits(np.random.default_rng(0), values, 200)
    logits = Logits(values, soft_cap=20, vocab_size=8900, **fields)
    options = {"kind": "tempered", "top_n": 4, "top_k": 30, "implementation": route}
    got, wanted = (sample_with_logprobs(key(0), x, **options) for x in (logits, logits.array()))
    jax.tree.map(assert_close, *jax.device_get((got, wanted)))


@pytest.mark.parametrize("mode", ["low", "cdf"])
@pytest.mark.parametrize("filters", ["plain", "top_k_p"])
def test_verify_draft_on_long_edited_rows(route, filters, mode):
    rng, options = np.random.default_rng(0), {**support.MODES[filters], "mode": mode}
    target = quarters(24, 4, 9001, seed=0, dtype=jnp.bfloat16)
    drafter = target[:, :3] + quarters(24, 3, 9001, seed=1, dtype=jnp.bfloat16) / 8
    draft = support.categorical(key(1), drafter)
    raised = rng.integers(-1, 9001, (24, 4, 9), np.int32), np.full((24, 4, 9), 6, np.float32)
    history = Penalties(np.int32(drafter[:, :2].argmax(-1)), frequency=0.5)

    def verify(implementation, **fields):
        given = key(0), Logits(target, **fields), draft, drafter
        return jax.device_get(verify_draft(*given, **options, implementation=implementation))

    for fields in ({}, {"bias": raised, "penalties": history}):
        got = verify(route, **fields)
        assert_same(got, verify("xla", **fields))
        assert set(got.num_accepted) == {0, 1, 2, 3}


def test_a_servers_step_needs_little_scratch():
    values = jax.ShapeDtypeStruct((16, 151_936), jnp.bfloat16)
    history = jax.ShapeDtypeStruct((16, 1024), jnp.int32)

    def step(words, values, history):
        penalties = Penalties(history, history, repetition=1.1, presence=0.5)
        logits = Logits(values, bias=(history[:, :16], jnp.ones((16, 16))), penalties=penalties)
        return sample_with_logprobs(words, logits, kind="raw", top_n=5, top_p=0.9)

    assert support.scratch_bytes(step, key(0), values, history) < 2 * values.size / 3


def test_long_histories_take_little_scratch():
    vocab, shaped = 151_936, jax.ShapeDtypeStruct

    def penalised(logits, *lists):
        return Logits(logits, penalties=Penalties(*lists, repetition=1.1))

    def draw(words, *given):
        return jax_sample.sample(words, penalised(*given), implementation="fused")

    def verify(words, draft, *given):
        return jax_sample.verify_draft(words, penalised(*given), draft, implementation="fused")

    lists = [shaped((4, 100_000), jnp.int32)] * 2
    scratch = support.scratch_bytes(draw, key(0), shaped((4, vocab), jnp.bfloat16), *lists)
    assert scratch <= 9 * 4 * vocab
    given = shaped((4, 8), jnp.int32), shaped((4, 9, vocab), jnp.bfloat16), shaped((4, 30_000), "i")
    assert support.scratch_bytes(verify, key(0), *given) <= 2 * 4 * 9 * vocab
