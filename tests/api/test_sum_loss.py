"""`sum_loss`, and `score` from a head. test_derivatives.py has their second derivatives."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_close, assert_same, normal

import jax_sample
from jax_sample import Logits, Penalties, score, sum_loss

FEATURES, VOCAB = 8, 50
TABLE = normal(VOCAB, FEATURES, scale=0.5, seed=1)


def batch_of(*shape, share=0.6):
    rng = np.random.default_rng(0)
    where = rng.random(shape) < share
    hidden = np.where(where[..., None], normal(*shape, FEATURES, scale=1), np.nan)
    old = np.where(where, -4 + rng.random(shape), np.nan).astype(np.float32)
    return hidden, rng.integers(0, VOCAB, shape), old, where


def grpo(logits, tokens, old, advantage, bonus=0.01):
    scores = score(logits, tokens, kind="tempered", temperature=0.8)
    ratio = jnp.exp(scores.logprob - old)
    clipped = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    return -clipped - bonus * scores.entropy


def cross_entropy(logits, tokens):
    return -score(logits, tokens, kind="raw").logprob


def agree(got, wanted):
    def close(a, b):
        np.testing.assert_allclose(a, b, atol=2e-5 * max(1, np.abs(b).max(initial=0)))

    jax.tree.map(close, *jax.device_get((got, wanted)))


@functools.cache
def programs():
    def ours(hidden, table, bias, old, advantage, bonus, tokens, where):
        loss = functools.partial(grpo, bonus=bonus)
        logits = Logits(hidden, embedding=table, head_bias=bias)
        return sum_loss(loss, logits, tokens, old, advantage[:, None], where=where)

    def stored(hidden, table, bias, old, advantage, bonus, tokens, where):
        logits = jnp.where(where[..., None], hidden, 0) @ table.T + bias[None, None]
        losses = grpo(logits, tokens, jnp.where(where, old, 0), advantage[:, None], bonus)
        return jnp.where(where, losses, 0).sum()

    return [jax.jit(jax.value_and_grad(f, range(6))) for f in (ours, stored)]


@pytest.mark.parametrize("share", [0, 0.002, 0.1, 0.3, 0.37, 0.66, 0.99, 1])
def test_it_is_the_sum_over_the_rows_that_count(share):
    hidden, tokens, old, where = batch_of(3, 233, share=share)
    given = hidden, TABLE, normal(VOCAB), old, normal(3), np.float32(0.1), tokens, where
    with jax.default_matmul_precision("highest"):
        agree(*(program(*given) for program in programs()))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 0), (257,), (2, 3, 100)], ids=str)
def test_any_number_of_rows(shape):
    hidden, tokens = normal(*shape, FEATURES, scale=1), np.full(shape, 3)

    def ours(hidden, table):
        return sum_loss(cross_entropy, Logits(hidden, head=table.T), tokens)

    def stored(hidden, table):
        return cross_entropy(hidden @ table.T, tokens).sum()

    with jax.default_matmul_precision("highest"):
        agree(*(jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, TABLE) for f in (ours, stored)))


def test_the_loss_gets_each_argument_for_its_rows():
    hidden, tokens, _, where = batch_of(2, 150)
    penalties = Penalties(tokens[:, :1, None], frequency=[[0.5], [1.5]])
    fields = {"soft_cap": 2.0, "vocab_size": 45, "bias": ([1], [3.0]), "penalties": penalties}
    logits, other = Logits(hidden, embedding=TABLE, **fields), normal(2, 1, VOCAB)
    keys = jax.random.split(jax.random.key(0), (2, 150))

    def loss(logits, extras, nothing, other, scale):
        assert nothing is None
        assert logits.embedding is None
        first = logits.array()[..., 1] + other.array()[..., 0] + extras["pair"][..., 1]
        aux = {"top": jax_sample.top_tokens(logits, 2), "bits": jax.random.key_data(extras["key"])}
        return scale * first, aux | {"first": first}

    extras = {"pair": normal(1, 150, 2), "key": keys}
    arguments = logits, extras, None, Logits(other), 2.0
    with jax.default_matmul_precision("highest"):
        total, aux = sum_loss(loss, *arguments, where=where.astype(np.int32), has_aux=True)
        stored = Logits(hidden @ TABLE.T, **fields)
        losses, wanted = loss(stored, *arguments[1:])
    agree(total, losses[where].sum())
    for name, got in aux.items():
        agree(got[where], wanted[name][where])
        assert not got[~where].any()


def test_stored_logits_with_garbage_in_the_skipped_rows():
    hidden, *_, where = batch_of(300)
    logits = hidden @ TABLE.T
    got = jax.grad(lambda x: sum_loss(lambda x: jax.nn.logsumexp(x, -1), x, where=where))(logits)
    agree(got, np.where(where[:, None], jax.nn.softmax(logits), 0))


def test_aux_has_no_gradient():
    hidden, tokens, *_ = batch_of(5, share=1)

    def both(table):
        def loss(logits, tokens):
            return (losses := cross_entropy(logits, tokens)), losses

        return sum_loss(loss, Logits(hidden, embedding=table), tokens, has_aux=True)

    for run in (lambda f: f, jax.jit):
        (total, aux), _ = run(jax.value_and_grad(both, has_aux=True))(TABLE)
        assert_close(aux.sum(), total)
        with pytest.raises(TypeError, match="aux is for logging"):
            run(jax.grad(lambda table: both(table)[1].sum()))(TABLE)


@pytest.mark.parametrize(("moving", "matmuls"), [((), 2), ((0,), 3), ((0, 1), 4)], ids=str)
def test_the_number_of_matmuls_with_a_teacher(moving, matmuls):
    def loss(hidden, table, teacher):
        student = Logits(hidden, embedding=table)
        return sum_loss(jax_sample.kl_divergence, Logits(teacher, head=TABLE.T), student)

    step = jax.value_and_grad(loss, moving) if moving else loss
    hidden = normal(512, FEATURES)
    assert jax.jit(step).lower(hidden, TABLE, hidden).as_text().count("dot_general") == matmuls


def test_under_vmap_scan_checkpoint_and_export():
    hidden, tokens, _, where = batch_of(2, 300)

    def one(table, hidden, tokens, where):
        return sum_loss(cross_entropy, Logits(hidden, embedding=table), tokens, where=where)

    def mapped(table, *rows):
        return jax.vmap(functools.partial(one, table))(*rows).sum()

    def scanned(table, *rows):
        return jax.lax.map(jax.checkpoint(lambda own: one(table, *own)), rows).sum()

    def by_score(table, hidden, tokens, where):
        def of_sequence(hidden, tokens, where):
            return score(Logits(hidden, embedding=table), tokens, kind="raw", where=where).logprob

        return -jax.vmap(of_sequence)(hidden, tokens, where).sum()

    given = TABLE, hidden, np.int32(tokens), where
    whole, *others = (
        jax.jit(jax.value_and_grad(f, (0, 1))) for f in (one, mapped, scanned, by_score)
    )
    shapes = jax.export.symbolic_args_specs(given, (None, "b, t, _", "b, t", "b, t"))
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(whole, disabled_checks=jax_sample.export_checks())(*shapes)
        for other in (*others, jax.export.deserialize(exported.serialize()).call):
            agree(other(*given), whole(*given))


@pytest.mark.parametrize("name", ["sum_loss", "score", "kl_divergence"])
def test_the_logits_never_exist_whole(name):
    def loss(hidden, table, tokens):
        logits = Logits(hidden, embedding=table)
        if name == "kl_divergence":
            return jax_sample.kl_divergence(Logits(2 * hidden, embedding=table), logits).sum()
        if name == "score":
            return cross_entropy(logits, tokens).sum()
        return sum_loss(cross_entropy, logits, tokens)

    rows, vocab, shaped = 32_768, 151_936, jax.ShapeDtypeStruct
    given = (
        shaped((rows, 256), "float32"),
        shaped((vocab, 256), "float32"),
        shaped((rows,), "int32"),
    )
    assert support.scratch_bytes(jax.value_and_grad(loss, (0, 1)), *given) < 3e9


def test_only_a_loop_that_may_skip_slices_branches():
    """At a branch, a GPU waits for the host."""

    def loss(hidden, tokens, where):
        return sum_loss(cross_entropy, Logits(hidden, embedding=TABLE), tokens, where=where)

    def program(where):
        given = normal(1000, FEATURES), np.zeros(1000, np.int32), where
        return jax.jit(jax.grad(loss)).lower(*given).compile().as_text()

    assert " conditional(" not in program(None)
    assert " conditional(" in program(np.ones(1000, bool))


def test_score_skips_rows():
    hidden, tokens, _, where = batch_of(2, 150)
    options = {"kind": "tempered", "top_n": 2, "temperature": 0.7}
    with jax.default_matmul_precision("highest"):
        wanted = score(hidden @ TABLE.T, tokens, **options)
        for logits in (Logits(hidden, embedding=TABLE), hidden @ TABLE.T):
            got = score(logits, tokens, where=where, **options)
            agree(*jax.tree.map(lambda x: x[where], (got, wanted)))
            for name, field in vars(got).items():
                assert_same(field[~where], -1 if name == "top_tokens" else 0)


BAD = {
    r"loss returned float32\[\] for 6 rows": (
        lambda x, y: cross_entropy(x, y).sum(),
        [np.arange(6)],
    ),
    r"loss returned float32\[6, 1\]": (lambda x, y: cross_entropy(x, y[:, None]), [np.arange(6)]),
    r"loss returned int32\[6\]": (lambda x, y: y, [np.arange(6, dtype=np.int32)]),
    "pass has_aux=True": (lambda x: (x.array()[:, 0], None), []),
    r"arguments\[1\] is int32\[5\]": (cross_entropy, [np.arange(5, dtype=np.int32)]),
    r"arguments\[1\]\['a'\] is 'text'": (cross_entropy, [{"a": "text"}]),
    r"arguments\[1\] has the batch shape \(4,\)": (cross_entropy, [Logits(normal(4, 9))]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_loss_or_argument_is_named(message):
    loss, others = BAD[message]
    with pytest.raises(ValueError, match=message):
        sum_loss(loss, Logits(normal(6, FEATURES), embedding=TABLE), *others)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"where": np.ones(6)}, {}, "where is float64[6]; it cannot weigh rows"),
        ({"where": np.ones(5, bool)}, {}, "where has shape (5,)"),
        ({"has_aux": True}, {}, "has_aux needs (losses, aux)"),
        ({}, {"head": TABLE.T}, ".head and arguments[0].embedding are both given"),
        ({}, {"embedding": TABLE.T}, "embedding has shape (8, 50); it must be [V, D]"),
        ({}, {"head_bias": np.ones(49)}, "head_bias has shape (49,)"),
        ({}, {"embedding": None, "head_bias": np.ones(8)}, "without a head or an embedding"),
    ],
)
def test_a_bad_option_or_head_is_named(options, fields, message):
    logits = Logits(normal(6, FEATURES), **{"embedding": TABLE} | fields)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        sum_loss(cross_entropy, logits, np.arange(6), **options)


def test_penalties_in_python_numbers_pass_a_transfer_guard():
    logits, tokens = jax.device_put((normal(6, 50), np.arange(6, dtype=np.int32)))
    given = Logits(logits, penalties=Penalties(output_tokens=tokens[:, None], presence=0.5))
    log_prob = functools.partial(jax_sample.log_prob, kind="tempered")
    with jax.transfer_guard("disallow"):
        total = sum_loss(log_prob, given, tokens)
    assert_close(total, log_prob(given, tokens).sum())
