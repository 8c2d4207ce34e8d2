"""`mode="cdf"`. test_contract.py also holds it against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_close, assert_distributed, assert_same, key, keys, normal, oracle

from jax_sample import log_prob, sample, sample_with_logprobs, verify_draft

draw = functools.partial(sample, mode="cdf")


@pytest.mark.parametrize(
    "filters", [{}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 40, "min_p": 0.01}], ids=str
)
def test_hard_rows_with_their_own_keys(route, filters):
    logits, words = support.hard_rows(np.random.default_rng(0), 60, 5003, jnp.bfloat16), keys(0, 60)
    report = functools.partial(
        sample_with_logprobs, kind="tempered", mode="cdf", **filters, implementation=route
    )
    result = report(words, logits)
    if route != "xla":  # Without num_kept, a GPU may take another route.
        assert_same(jax.jit(lambda *given: report(*given)[:2])(words, logits), result[:2])
    rows, counts = oracle.rows(logits, **filters), np.array(result.num_kept)
    support.check_logprobs(result, rows, counts, "tempered")
    tokens = draw(words, logits, **filters, implementation=route)
    for got in (result.token, tokens):
        support.check_cdf_tokens(got, rows, counts, support.cdf_uniform(words, (60,)))


@pytest.mark.parametrize("mode", ["cdf", "low"])
def test_of_thousands_that_tie_at_the_cut_only_the_first_are_drawn(route, mode):
    """The ties hold most of the weight, and top-p keeps about half of them."""
    rng, draws = np.random.default_rng(0), 39
    row = rng.choice(np.array([-100, -104, -130], jnp.bfloat16), 140_001, p=[1e-4, 0.05, 0.9499])
    logits, words = np.broadcast_to(row, (draws, len(row))), keys(0, draws)
    result = sample_with_logprobs(
        words, logits, top_p=0.55, kind="filtered", mode=mode, implementation=route
    )
    rows = oracle.rows(row[None], top_p=0.55) * draws
    counts = [rows[0].num_kept()] * draws
    support.check_logprobs(result, rows, counts, "filtered")
    if mode == "cdf":
        support.check_cdf_tokens(result.token, rows, counts, support.cdf_uniform(words, (draws,)))
    else:
        support.check_tokens(result.token, rows, counts, support.gumbel(words, logits.shape))


@pytest.mark.parametrize("own_keys", [False, True])
@pytest.mark.parametrize("draws", [5, 200])
def test_few_and_many_draws_from_each_row(implementation, draws, own_keys):
    logits, words = normal(3, 700), keys(0, 3) if own_keys else key(0)
    logits[2, 5] = np.nan
    options = {"top_p": 0.9, "kind": "filtered", "implementation": implementation}
    result = sample_with_logprobs(words, logits, shape=(draws, 3), top_n=2, mode="cdf", **options)
    u = (
        support.cdf_uniform(words, (3, draws)).T
        if own_keys
        else support.cdf_uniform(words, (draws, 3))
    )
    rows, result = oracle.rows(logits, top_p=0.9), jax.device_get(result)
    counts = [rows[0].num_kept(), rows[1].num_kept(), 0]
    for at in range(draws):
        support.check_cdf_tokens(result.token[at], rows, counts, u[at])
        support.check_logprobs(
            jax.tree.map(lambda x, at=at: x[at], result), rows, counts, "filtered"
        )
    assert_close(np.array(log_prob(logits, result.token, **options)), result.logprob)


def test_rare_tokens_are_drawn_as_often_as_they_should_be(implementation):
    """Tokens of share 1e-8 lie on both sides of a heavy one, where float32 sums would lose them."""
    logits = np.full(100_001, np.log(1e-8), np.float32)
    logits[50_000] = 0
    tokens = np.array(draw(key(0), logits, shape=(10**6,), implementation=implementation))
    assert_distributed(np.sign(tokens - 50_000) + 1, [5e-4, 1, 5e-4])
    weights = np.exp(np.float64(logits))
    exact = np.searchsorted(weights.cumsum(), support.cdf_uniform(key(0), (10**6,)) * weights.sum())
    assert np.abs(tokens - exact).max() <= 1


def test_a_single_draw_reaches_the_tail_that_low_noise_cannot(route):
    """A token 21 below the maximum never wins under "low" noise, whose range is 20.4."""
    logits = np.full(2**17, -21, np.float32)
    logits[0] = 0
    weights, words = np.exp(np.float64(logits)), keys(0, 200_000)
    u = support.cdf_uniform(words, (200_000,))
    lucky = u * weights.sum() > 1
    assert lucky.sum() > 10
    pick = jax.vmap(functools.partial(draw, logits=logits, implementation=route))
    exact = np.searchsorted(weights.cumsum(), u[lucky] * weights.sum())
    tokens = np.array(pick(words[lucky]))
    assert (tokens > 0).all()
    assert np.abs(tokens - exact).max() * weights[1] < oracle.TOLERANCE


def test_many_draws_take_no_row_each(implementation):
    many = functools.partial(draw, shape=(2**14,), top_p=0.9, implementation=implementation)
    assert support.scratch_bytes(many, key(0), normal(2**14)) < 200 * 2**14


def test_only_the_last_draw_of_verify_draft_changes(implementation):
    target = np.tile(np.log(np.float32([0.2, 0.5, 0.3])), (300, 2, 1))
    verify = functools.partial(
        verify_draft, key(0), target, np.ones((300, 1), np.int32), implementation=implementation
    )
    tokens, accepted = jax.device_get(verify(mode="cdf"))
    assert_same(accepted, verify().num_accepted)
    draw_key = jax.random.split(support.threefry_key(key(0)))[1]
    u = support.cdf_uniform(np.array(jax.random.key_data(draw_key)), (300,))
    expected = np.where(accepted, np.searchsorted([0.2, 0.7], u), np.where(u < 0.4, 0, 2))
    assert_same(tokens[np.arange(300), accepted], expected)
