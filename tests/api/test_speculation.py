"""`verify_draft`."""

import functools

import jax
import numpy as np
import pytest
import support
from support import assert_distributed, assert_same, key, keys, normal, oracle

import jax_sample
from jax_sample import Logits, Penalties, verify_draft, verify_draft_with_logprobs

FILTERS = {"temperature": 1.3, "top_k": 6, "top_p": 0.9}


def probabilities(logits, **filters):
    rows = oracle.rows(logits.reshape(-1, logits.shape[-1]), **filters)
    return np.exp([row.logprobs("filtered") for row in rows]).reshape(logits.shape)


def draw_from(q, rng):
    return np.int32((q.cumsum(-1) < rng.random((*q.shape[:-1], 1))).sum(-1))


def reference(words, p, draft, q, mode):
    """The contract's steps, for one key."""
    accept_key, draw_key = jax.random.split(support.threefry_key(words))
    u = np.array(jax.random.uniform(accept_key, draft.shape, np.float32))
    stops, weights = np.zeros(draft.shape[:-1], int), np.zeros(p.shape[:-2] + p.shape[-1:])
    for row in np.ndindex(draft.shape[:-1]):
        stops[row], weights[row] = draft.shape[-1], p[row][-1]
        for at, token in enumerate(draft[row]):
            exists = 0 <= token < p.shape[-1]
            if not (exists and u[row][at] < p[row][at, token] / q[row][at, token]):
                residual = np.maximum(p[row][at] - q[row][at], 0)
                stops[row], weights[row] = at, residual if exists and residual.any() else p[row][at]
                break
    with np.errstate(divide="ignore"):
        drawn = support.categorical(
            np.array(jax.random.key_data(draw_key)), np.log(weights), mode=mode
        )
    position, padded = np.arange(p.shape[-2]), np.concatenate([draft, drawn[..., None]], -1)
    tokens = np.where(position == stops[..., None], drawn[..., None], padded)
    return np.where(position > stops[..., None], -1, tokens), stops


@pytest.mark.parametrize("mode", ["low", "high"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_token_for_token(implementation, deterministic, mode):
    rng = np.random.default_rng(0)
    target = normal(5, 20, 4, 50)
    draft_logits = target[..., :3, :] + normal(5, 20, 3, 50, seed=1, scale=1)
    draft = draw_from(probabilities(draft_logits), rng)
    q = np.eye(50)[draft] if deterministic else probabilities(draft_logits)
    draft[0, :5, 1], draft[1, :5, 0] = -1, 50
    bitmask = oracle.pack(rng.random((5, 20, 4, 50)) < 0.9)
    p = probabilities(target, **FILTERS, bitmask=bitmask.reshape(400, 2))

    def verify(words, rows):
        given = None if deterministic else draft_logits[rows]
        options = {"bitmask": bitmask[rows], "mode": mode, "implementation": implementation}
        return tuple(verify_draft(words, target[rows], draft[rows], given, **FILTERS, **options))

    assert_same(verify(key(0), ...), reference(key(0), p, draft, q, mode))
    words = keys(1, 20)
    each = [reference(words[at], p[0, at], draft[0, at], q[0, at], mode) for at in range(20)]
    assert_same(verify(words, 0), tuple(map(np.stack, zip(*each, strict=True))))


@pytest.mark.parametrize("drafter", ["other", "deterministic", "same"])
def test_each_position_is_distributed_as_the_target(implementation, drafter):
    count, target = 20000, normal(4, 12, scale=1)
    p = probabilities(target, **FILTERS)
    with np.errstate(divide="ignore"):
        draft_logits = (
            np.float32(np.log(p[:3]))
            if drafter == "same"
            else target[:3] + normal(3, 12, seed=1, scale=1)
        )
    draft = draw_from(
        np.broadcast_to(probabilities(draft_logits), (count, 3, 12)), np.random.default_rng(0)
    )
    if drafter == "deterministic":
        draft, draft_logits = np.tile(np.int32(p[:3].argmax(-1)), (count, 1)), None
    verify = functools.partial(verify_draft, **FILTERS, implementation=implementation)
    result = jax.jit(jax.vmap(verify, (0, None, 0, None)))(
        keys(0, count), target, draft, draft_logits
    )
    tokens, accepted = jax.device_get(result)
    for position in range(4):
        assert_distributed(tokens[accepted >= position, position], p[position])
        assert (tokens[accepted < position, position] == -1).all()
    assert (accepted.mean() > 2.999) == (drafter == "same")


def test_an_empty_residual_draws_from_the_target(implementation):
    target = np.tile(np.float32([0, 1, -np.inf]), (4000, 2, 1))
    forbidden = np.full((4000, 1), 2, np.int32)
    tokens, accepted = jax.device_get(
        verify_draft(key(0), target, forbidden, target[:, :1], implementation=implementation)
    )
    assert not accepted.any()
    assert_distributed(tokens[:, 0], np.exp(target[0, 0]))


@pytest.mark.parametrize("with_logits", [False, True])
def test_an_empty_draft(implementation, with_logits):
    target, draft = normal(30, 1, 50), np.zeros((30, 0), np.int32)
    got = verify_draft(
        key(0),
        target,
        draft,
        target[:, :0] if with_logits else None,
        **FILTERS,
        implementation=implementation,
    )
    assert_same(tuple(got), reference(key(0), probabilities(target, **FILTERS), draft, None, "low"))


def test_only_an_invalid_position_that_is_reached_counts(implementation):
    target = np.tile(np.float32([99, 0]), (6, 3, 1))
    draft_logits, draft = (
        target[:, :2].copy(),
        np.int32([[0, 0], [1, 0], [0, 0], [0, -1], [0, 0], [0, 0]]),
    )
    target[:2, 1] = draft_logits[2:4, 1] = np.nan
    temperature = jax.device_put(np.float32([1, 1, 1, 1, -1, 0]))
    got = verify_draft(
        key(0),
        target,
        draft,
        draft_logits,
        temperature=temperature,
        top_k=1,
        implementation=implementation,
    )
    assert_same(got.num_accepted, np.array([-1, 0, -1, 1, -1, 2]))
    assert_same(
        got.tokens, np.array([[-1] * 3, [0, -1, -1], [-1] * 3, [0, 0, -1], [-1] * 3, [0, 0, 0]])
    )


def test_a_token_that_the_draft_gave_no_weight_is_rejected(implementation):
    target = np.tile(np.log(np.float32([1, 1e-9])), (30, 2, 1))
    draft_logits, draft = np.tile(np.float32([0, -np.inf]), (30, 1, 1)), np.ones((30, 1), np.int32)
    got = verify_draft(key(0), target, draft, draft_logits, implementation=implementation)
    assert_same(got.num_accepted, 0)


def test_a_draft_with_a_smaller_vocabulary(implementation):
    target, narrow = normal(200, 3, 12, scale=1), normal(200, 2, 9, seed=1, scale=1)
    draft = np.random.default_rng(0).integers(-1, 12, (200, 2))
    padded = np.pad(narrow, [(0, 0), (0, 0), (0, 3)], constant_values=-np.inf)
    verify = functools.partial(verify_draft, key(0), target, draft, implementation=implementation)
    got = jax.device_get(verify(narrow))
    assert_same(got, verify(padded))
    assert set(got.num_accepted) == {0, 1, 2}
    assert not got.num_accepted[draft[:, 0] >= 9].any()


def block_reference(words, p, draft, q):
    """Algorithm 2 of Sun et al., with the uniform numbers and the last draw of the default."""
    accept_key, draw_key = jax.random.split(support.threefry_key(words))
    u = np.array(jax.random.uniform(accept_key, draft.shape, np.float32))
    stops, weights = np.zeros(len(draft), int), np.zeros((len(draft), p.shape[-1]))
    for row, tokens in enumerate(draft):
        tokens, survival = tokens[np.cumprod(tokens >= 0) > 0], 1
        for at in range(len(tokens) + 1):
            rest = (
                p[row, at]
                if at == len(tokens)
                else np.maximum(survival * p[row, at] - q[row, at], 0)
            )
            bound = survival if at == len(tokens) else rest.sum() / (rest.sum() + 1 - survival)
            if at == 0 or u[row, at - 1] < bound:
                stops[row], weights[row] = at, rest
            if at < len(tokens):
                survival = min(survival * p[row, at, tokens[at]] / q[row, at, tokens[at]], 1)
    with np.errstate(divide="ignore"):
        return stops, support.categorical(np.array(jax.random.key_data(draw_key)), np.log(weights))


@pytest.mark.parametrize(
    ("vocab", "length", "filters", "is_reduced"),
    [
        (50, 1, {}, False),
        (50, 35, FILTERS, True),
        (5000, 4, {}, False),
        (5003, 4, {"top_k": 900}, True),
    ],
)
def test_block_verification_token_for_token(route, vocab, length, filters, is_reduced):
    rng, target = np.random.default_rng(0), normal(60, length + 1, vocab, scale=2)
    near = target[:, :-1] + normal(60, length, vocab, seed=1, scale=0.7)
    draft_vocab = rng.permutation(vocab)[: vocab * 4 // 5] if is_reduced else np.arange(vocab)
    q = np.zeros_like(near, np.float64)
    q[..., draft_vocab] = probabilities(near[..., draft_vocab])
    draft = draw_from(q, rng)
    draft[:9, length // 2] = -1
    stops, drawn = block_reference(key(0), probabilities(target, **filters), draft, q)
    assert len(set(stops)) > min(length, 3)

    options = filters | {
        "draft_vocab": draft_vocab if is_reduced else None,
        "implementation": route,
    }
    got = verify_draft(key(0), target, draft, near[..., draft_vocab], method="block", **options)
    assert_same(got.num_accepted, stops)
    assert_same(np.array(got.tokens)[np.arange(60), stops], drawn)


def test_block_verification_never_looks_past_an_impossible_token(implementation):
    target, draft_logits = normal(2, 3, 9), normal(2, 2, 9, seed=1)
    target[0, 0, 4], target[1, 0, 4] = -np.inf, 99
    target[:, 1] = np.nan
    options = {"method": "block", "implementation": implementation}
    got = verify_draft(key(0), target, np.full((2, 2), 4), draft_logits, **options)
    assert_same(got.num_accepted, [0, -1])


@pytest.mark.parametrize("kind", support.KINDS)
def test_log_probabilities_count_the_drafted_tokens(implementation, kind):
    target, history = normal(40, 3, 12, scale=1), np.int32([[1, 1, 2]])
    draft = target[:, :2].argmax(-1)
    target[0, 0] = np.nan
    amounts = {"repetition": 1.5, "presence": 0.5, "frequency": 0.3}
    options = FILTERS | {"implementation": implementation}

    def verify(target, function=verify_draft_with_logprobs, **report):
        logits = Logits(target, penalties=Penalties(history, **amounts))
        return function(key(0), logits, draft, **report, **options)

    def score(target, tokens):
        earlier = np.where(np.tri(3, 2, -1, bool), draft[:, None], -1)
        output = np.concatenate([np.broadcast_to(history, (40, 3, 3)), earlier], -1)
        logits = Logits(target, penalties=Penalties(output, **amounts))
        return jax_sample.score(logits, tokens, kind=kind, top_n=2, where=tokens >= 0, **options)

    got = jax.device_get(verify(target, kind=kind, top_n=2))
    assert_same((got.tokens, got.num_accepted), tuple(verify(target, verify_draft)))
    assert set(got.num_accepted) == {-1, 0, 1, 2}
    wanted = score(target, got.tokens)
    assert_same(got.top_tokens, wanted.top_tokens)
    for name in ("logprob", "top_logprobs"):
        support.assert_close(getattr(got, name)[1:], getattr(wanted, name)[1:])
        assert np.isnan(getattr(got, name)[0]).all()
    if kind == "tempered":
        gradient = jax.grad(lambda x: verify(x, kind=kind).logprob[1:].sum())(target)
        support.assert_close(
            gradient, jax.grad(lambda x: score(x, got.tokens).logprob.sum())(target)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tree"}, "method is 'tree'"),
        ({"draft_vocab": [0, 1]}, "a token for each of the 3 columns"),
        ({"draft_vocab": [0, 1, 1]}, "distinct tokens from 0 to 8. EAGLE-3's d2t"),
        ({"draft_vocab": [0, 1, 9]}, "distinct tokens"),
    ],
)
def test_a_bad_method_or_draft_vocab_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        verify_draft(key(0), normal(2, 9), [1], normal(1, 3), **options)
