"""The joint law of whole texts from speculation, against the target's, on a small Markov chain."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from support import assert_distributed, keys, normal, oracle

from jax_sample import Logits, Penalties, sample, verify_draft, verify_tree

VOCAB, LENGTH, DRAFTED, TEXTS = 4, 4, 3, 20_000
# A row for each last token.
TARGET = normal(VOCAB, VOCAB, scale=0.5)
DRAFT = TARGET + normal(VOCAB, VOCAB, scale=0.8, seed=3)
FILTERS, AMOUNTS = {"temperature": 1.2, "top_k": 3}, {"repetition": 1.2, "frequency": 0.3}
REDUCED = np.int32([3, 0, 2])


def chances(text):
    """Those of each token of a text, under the target and under the draft."""
    for at, token in enumerate(text):
        last = (0, *text)[at]
        row = np.float64(TARGET[last])
        oracle.penalise(row, np.int32(text[:at]), [], presence=0, **AMOUNTS)
        logprobs = oracle.Row(row, **FILTERS).logprobs("filtered"), log_softmax(DRAFT[last])
        yield np.exp(logprobs)[:, token]


@functools.cache
def law():
    texts = itertools.product(range(VOCAB), repeat=LENGTH)
    return [math.prod(p for p, _ in chances(text)) for text in texts]


def mean_length(method):
    """Of the first round, from the chance that each draft is accepted whole."""
    mean = 1
    for length in range(1, DRAFTED + 1):
        for text in itertools.product(range(VOCAB), repeat=length):
            drafted, accepted = (9 - length) / 8, 1
            for p, q in chances(text):
                drafted *= q
                accepted = (
                    min(1, accepted * p / q) if method == "block" else accepted * min(1, p / q)
                )
            mean += drafted * accepted
    return mean


def step(words, last, history, method, implementation, draft_vocab=None, spoils=False):
    """One round for all the texts. Some drafts are short."""
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    *of_drafts, of_length, own, other = jax.random.split(key, DRAFTED + 3)
    listed = np.arange(VOCAB) if draft_vocab is None else REDUCED
    chain, rows = [last], []
    for of_draft in of_drafts:
        rows.append(jnp.array(DRAFT[:, listed])[chain[-1]])
        tokens = listed if draft_vocab is None else draft_vocab
        chain.append(jnp.array(tokens, jnp.int32)[jax.random.categorical(of_draft, rows[-1])])
    chain, draft_logits = jnp.stack(chain, 1), jnp.stack(rows, 1)
    is_drafted = np.arange(DRAFTED)[None] < jax.random.randint(of_length, (TEXTS, 1), 1, 9)
    draft = jnp.where(is_drafted, chain[:, 1:], -1)
    target = Logits(jnp.array(TARGET)[chain], penalties=Penalties(history, **AMOUNTS))
    options = FILTERS | {"implementation": implementation}
    if method == "tree":
        return verify_tree(own, target, chain, np.arange(-1, DRAFTED), **options).tokens
    given = None if method == "deterministic" else draft_logits
    options |= {"method": "token" if given is None else method, "draft_vocab": draft_vocab}
    tokens, accepted = verify_draft(own, target, draft, given, **options)
    if spoils:
        # A first token that is rejected is replaced from p itself, and not from the residual.
        first = Logits(target.values[:, 0], penalties=target.penalties)
        tokens = tokens.at[:, 0].set(
            jnp.where(accepted == 0, sample(other, first, **FILTERS), tokens[:, 0])
        )
    return tokens


def generate(**options):
    """The texts as numbers, and the mean length of the first round's."""
    run = jax.jit(functools.partial(step, **options))
    texts, lengths, rows = (
        np.full((TEXTS, LENGTH * (DRAFTED + 2)), -1, np.int32),
        0,
        np.arange(TEXTS),
    )
    means = []
    for words in keys(0, LENGTH):
        last = np.maximum(texts[rows, lengths - 1], 0)
        tokens = np.array(run(words[:2], last, texts))
        texts[rows[:, None], np.add.outer(lengths, np.arange(DRAFTED + 1))] = tokens
        lengths += (tokens >= 0).sum(-1)
        means.append(lengths.mean())
    return np.ravel_multi_index(texts[:, :LENGTH].T, [VOCAB] * LENGTH), means[0]


@pytest.mark.parametrize("method", ["token", "block", "deterministic", "tree"])
def test_each_method_gives_the_targets_texts(implementation, method):
    texts, length = generate(method=method, implementation=implementation)
    assert_distributed(texts, law())
    if method in ("token", "block"):
        assert mean_length("block") > mean_length("token") + 0.07
        assert length == pytest.approx(mean_length(method), abs=0.03)


@pytest.mark.parametrize(
    ("method", "draft_vocab"),
    [("token", REDUCED), ("block", REDUCED), ("block", [3, 9, 2]), ("token", [3, 0, 3])],
    ids=["token", "block", "an entry out of range", "a repeated entry"],
)
def test_a_reduced_vocabulary(implementation, method, draft_vocab):
    traced = jax.device_put(np.int32(draft_vocab))
    texts, _ = generate(method=method, implementation=implementation, draft_vocab=traced)
    assert_distributed(texts, law())


def test_it_would_catch_a_wrong_residual():
    texts, _ = generate(method="token", implementation=None, spoils=True)
    with pytest.raises(AssertionError):
        assert_distributed(texts, law())
