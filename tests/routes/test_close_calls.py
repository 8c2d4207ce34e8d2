"""Draws built around their noise, so that bounds and estimates have no room to be wrong."""

import jax
import numpy as np
import pytest
import support
from support import assert_same, key

from jax_sample import sample, sample_with_logprobs

VOCAB = 9001
# Each takes another way to the draw, and none drops a token that these tests need.
WAYS = [{}, {"min_p": 1e-30}, {"top_k": VOCAB - 1}]


@pytest.mark.parametrize("mode", ["low", "high"])
@pytest.mark.parametrize("filters", WAYS, ids=str)
def test_the_better_of_two_close_scores_wins(draw_route, filters, mode):
    """The rival is a neighbour, whom the same thread weighs, or is anywhere."""
    rng, row = np.random.default_rng(0), np.arange(600)
    noise = support.gumbel(key(0), (len(row), VOCAB), mode)
    winner = np.where(row % 3, rng.integers(VOCAB - 1, size=len(row)), noise[:, :-1].argmax(-1))
    rival = np.where(
        row % 2, winner ^ 1, (winner + rng.integers(1, 99, len(row)) * 90) % (VOCAB - 1)
    )
    scores = -rng.uniform(0.5, rng.choice([1, 40], (len(row), 1)), noise.shape)
    scores[row, winner], scores[row, rival] = 0, -(10 ** rng.uniform(-4.7, -2, len(row)))
    scores[:, -1] = -99
    logits = np.float32(scores - noise)
    assert_same(sample(key(0), logits, **filters, mode=mode, implementation=draw_route), winner)


@pytest.mark.parametrize("filters", WAYS, ids=str)
def test_scores_that_all_but_tie_have_one_winner_in_any_batch(native, filters):
    words = support.keys(1, 300)
    logits = -support.gumbel(words, (300, VOCAB))
    options = {**filters, "implementation": native}
    whole = np.array(sample(words, logits, **options))
    assert_same(sample_with_logprobs(words, logits, kind="raw", **options).token, whole)
    for first in range(0, 30, 3):
        some = slice(first, first + 3)
        assert_same(sample(words[some], logits[some], **options), whole[some])


@pytest.mark.parametrize("filters", WAYS, ids=str)
@pytest.mark.parametrize(("seed", "token", "uniform"), [(70, 5865, 0), (3615, 8776, 1 - 2**-23)])
def test_the_least_and_the_most_noise(draw_route, filters, seed, token, uniform):
    """The token wins in the first row and loses in the second, by 0.001."""
    words = np.uint32([0, seed])
    uniforms = jax.random.uniform(support.threefry_key(words), (VOCAB,), np.float32)
    assert np.array(uniforms)[token] == uniform
    noise = support.gumbel(words, (VOCAB,))
    logits = np.full((2, VOCAB), -50, np.float32)
    logits[:, 3], logits[:, token] = -noise[3], np.float32([1e-3, -1e-3]) - noise[token]
    tokens = sample(np.stack([words, words]), logits, **filters, implementation=draw_route)
    assert_same(tokens, np.array([token, 3]))


@pytest.mark.parametrize(("offset", "temperature"), [(1e3, 1), (-1e5, 1), (-100, 0.01), (0, 1e25)])
def test_logits_far_from_zero(draw_route, offset, temperature):
    logits = np.float32(support.normal(200, VOCAB, scale=2 * temperature) + offset)
    z = (logits - logits.max(-1, keepdims=True)) / np.float32(temperature)
    tokens = sample(key(2), logits, temperature=temperature, implementation=draw_route)
    assert_same(tokens, support.categorical(key(2), z))
