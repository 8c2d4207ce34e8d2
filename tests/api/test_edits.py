"""`Logits` with a bias and `Penalties`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same, key, keys, normal, oracle
from support.meshes import assert_agree, make_mesh

from jax_sample import (
    Logits,
    Penalties,
    apply_penalties,
    filter_logits,
    sample,
    sample_with_logprobs,
    score,
    top_tokens,
    verify_draft,
)

ROWS, VOCAB = 40, 60
RNG = np.random.default_rng(0)
FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}


def lists(length):
    """With repeats and padding."""
    return RNG.integers(-5, VOCAB + 5, (ROWS, length), np.int32)


def pick(*values, shape=ROWS):
    return RNG.choice(np.float32(values), shape)


# Small multiples of 1/2, so that edits make ties, and float32 makes the same ones as float64.
VALUES = np.round(normal(ROWS, VOCAB)).astype(jnp.bfloat16)
BIAS = lists(30), pick(-np.inf, -1, -0.5, 0, 0.5, 1, 2, 20, shape=(ROWS, 30))
PENALTIES = Penalties(
    lists(50), lists(20), repetition=pick(1, 2, 0.5), presence=pick(0, -1), frequency=pick(0, 0.5)
)
# Bans of NaN and +inf, a ban beside +inf, a NaN beside a ban, and +inf on -inf.
VALUES[0, :2], BIAS[0][0, :2], BIAS[1][0, :2] = [np.nan, np.inf], [0, 1], -np.inf
BIAS[0][1:3, :2], BIAS[1][1:3, :2] = 7, [[np.inf, -np.inf], [np.nan, -np.inf]]
VALUES[3, 7], BIAS[0][3, 0], BIAS[1][3, 0] = -np.inf, 7, np.inf
PENALTIES.repetition[4], PENALTIES.presence[5] = 0, np.nan
FIELDS = {"values": VALUES, "vocab_size": 58, "allowed": lists(90), "bias": BIAS}

FINAL = oracle.final_logits(**FIELDS, penalties=PENALTIES)


def edited(**changes):
    return jax.device_put(Logits(**FIELDS | {"penalties": PENALTIES} | changes))


def test_array():
    assert_same(edited().array(), np.float32(FINAL))
    capped = oracle.final_logits(**FIELDS, soft_cap=4, penalties=PENALTIES)
    assert_close(np.array(edited(soft_cap=4).array()), capped)


def test_every_function_sees_the_edits(implementation):
    options, rows = {**FILTERS, "implementation": implementation}, oracle.rows(FINAL, **FILTERS)
    counts = support.check_filtered(filter_logits(edited(), **options), rows)
    result = sample_with_logprobs(key(0), edited(), kind="filtered", top_n=9, **options)
    support.check_tokens(result.token, rows, counts, support.gumbel(key(0), VALUES.shape))
    support.check_logprobs(result, rows, counts, "filtered")
    assert_same(top_tokens(edited(), 9, implementation=implementation), result.top_tokens)
    tokens = BIAS[0][:, :3]
    scores = score(edited(), tokens, kind="tempered", **options)
    support.check_scores(scores, tokens, rows, counts, "tempered")


def test_raw_log_probabilities_are_the_models_own(implementation):
    options = {"kind": "raw", "top_n": 3, **FILTERS, "implementation": implementation}
    result = jax.device_get(sample_with_logprobs(key(0), edited(), **options))
    wanted = sample_with_logprobs(key(0), np.float32(FINAL), **options)
    assert_same((result.token, result.num_kept), (wanted.token, wanted.num_kept))
    own = jax.device_get(score(Logits(VALUES, vocab_size=58), result.token, **options))
    assert_close(result.logprob, np.where(result.token < 0, np.nan, own.logprob))
    assert_same(result.top_tokens, own.top_tokens)
    assert_agree(score(edited(), result.token, **options), own)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"bias": ([], []), "penalties": Penalties([], [], presence=1)}, [2, -2, 4]),
        ({"penalties": Penalties([0, 1])}, [2, -2, 4]),
        ({"penalties": Penalties([1], frequency=1)}, [2, -3, 4]),
        ({"penalties": Penalties([], [0, 1], repetition=2, presence=9)}, [1, -4, 4]),
        ({"bias": ([0, 0], [1, 3]), "penalties": Penalties([0, 0], repetition=2)}, [3, -2, 4]),
    ],
)
def test_lists_that_rows_share_or_that_are_empty(fields, expected):
    assert_same(Logits(np.float32([[2, -2, 4]] * 2), **fields).array(), np.float32([expected] * 2))


def test_a_history_of_131072_different_tokens():
    values, history = normal(2**17 + 9), np.random.default_rng(0).permutation(2**17)
    amounts = {"repetition": 1.3, "presence": 0.5, "frequency": 0.1}
    got = Logits(values, penalties=Penalties(history, **amounts)).array()
    counts = np.bincount(history, minlength=len(values))
    assert_close(np.array(got), np.array(apply_penalties(values, counts, **amounts)))


@pytest.mark.parametrize("kind", ["tempered", "filtered"])
def test_gradients_through_a_head(implementation, kind):
    hidden, head = normal(ROWS, 8, scale=1), normal(8, VOCAB, seed=1, scale=1)
    history, raised = PENALTIES.output_tokens, BIAS[0][:, :1].clip(0, VOCAB - 1)
    counts = (history[..., None] == np.arange(VOCAB)).sum(1)
    options = {"kind": kind, "top_k": 50, "implementation": implementation}

    def ours(hidden, head):
        penalties = Penalties(history, repetition=1.5, frequency=0.1)
        return Logits(hidden, head=head, soft_cap=9, bias=(raised, [6]), penalties=penalties)

    def plain(hidden, head):
        logits = 9 * jnp.tanh(hidden @ head / 9) + np.float32(6 * (raised == np.arange(VOCAB)))
        return apply_penalties(logits, counts, repetition=1.5, frequency=0.1)

    def gradients(make_logits):
        def loss(*given):
            result = score(make_logits(*given), raised, **options)
            return jnp.exp(result.logprob).sum() + result.entropy.sum()

        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, head)

    assert_agree(gradients(ours), gradients(plain))


def test_invalid_rows_and_banned_tokens_have_no_gradient(implementation):
    def loss(values):
        logits = edited(values=values)
        return score(logits, BIAS[0][:, 0], kind="tempered", implementation=implementation).entropy

    gradient = np.float32(jax.jit(jax.grad(lambda x: loss(x).sum()))(VALUES))
    assert np.isfinite(gradient).all()
    assert gradient.any()
    assert not gradient[(-np.inf == FINAL) | np.isnan(FINAL).any(-1, keepdims=True)].any()


def test_verify_draft_penalises_each_drafted_token_in_turn(implementation):
    target, drafter = normal(200, 4, 6, scale=1), normal(200, 3, 6, seed=1, scale=1)
    draft, history = RNG.integers(0, 3, (200, 3), np.int32), RNG.integers(-1, 6, (200, 2), np.int32)
    amounts = {"repetition": 1.5, "frequency": pick(0.5, 1, shape=200)}
    generated = np.concatenate([history, draft], -1)[..., None] == np.arange(6)
    counts = generated.cumsum(1)[:, 1:]

    def by_counts(logits):
        per_position = amounts | {"frequency": amounts["frequency"][:, None]}
        return apply_penalties(logits, counts[:, : logits.shape[1]], **per_position)

    def by_lists(logits):
        return Logits(logits, penalties=Penalties(history, **amounts))

    def verify(edit):
        given = key(0), edit(target), draft, edit(drafter)
        return jax.device_get(verify_draft(*given, implementation=implementation))

    assert_same(verify(by_lists), verify(by_counts))
    assert (verify(by_lists).tokens != verify(np.asarray).tokens).any()


def test_under_vmap_and_export():
    draw, words = functools.partial(sample, top_p=0.9, implementation="xla"), keys(0, ROWS)
    expected = draw(words, edited())
    assert_same(jax.jit(jax.vmap(draw))(words, edited()), expected)
    shapes = jax.export.symbolic_args_specs((words, edited()), "rows, ...")
    stored = jax.export.export(jax.jit(draw))(*shapes).serialize()
    assert_same(jax.export.deserialize(stored).call(words, edited()), expected)


@pytest.mark.usefixtures("_on_the_cpu")
def test_on_a_split_vocabulary():
    def everything(words, logits):
        return [
            sample_with_logprobs(words, logits, kind="raw"),
            sample(words, logits, top_p=0.9),
            sample(words, logits, shape=(3, ROWS), replace=False),
            score(logits, BIAS[0][:, 0], kind="tempered"),
        ]

    words, mesh = key(0), make_mesh(AxisType.Explicit, model=4)
    expected = jax.jit(everything)(words, edited())
    with jax.set_mesh(mesh):
        split = Logits(
            **FIELDS | {"values": jax.device_put(VALUES, P(None, "model"))}, penalties=PENALTIES
        )
        assert_agree(jax.jit(everything)(words, split), expected)
