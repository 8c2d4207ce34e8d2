"""Gradients that could go wrong in silence: padding, precision, narrow types and memory."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import KINDS, assert_close, assert_same, normal

import jax_sample
from jax_sample import Logits, Penalties, log_prob, score
from jax_sample._spec.tuning import Tuning

HIDDEN, HEAD, LABELS = normal(6, 10, scale=1), normal(10, 300, scale=0.3, seed=1), np.arange(6) * 41
IN_SLICES = Tuning(least_slice_rows=2, most_slice_rows=4)


def by_score(hidden, head, labels, implementation=None, kind="raw", **fields):
    logits = Logits(hidden, head=head, **fields)
    return -score(logits, labels, kind=kind, implementation=implementation).logprob.sum()


def by_sum_loss(hidden, head, labels, **fields):
    def loss(logits, labels):
        return -score(logits, labels, kind="raw").logprob

    return jax_sample.sum_loss(loss, Logits(hidden, head=head, **fields), labels)


def by_array(hidden, head, labels, **fields):
    return -score(Logits(hidden, head=head, **fields).array(), labels, kind="raw").logprob.sum()


LOSSES = {
    "one product": by_score,
    "slices": functools.partial(by_score, implementation=IN_SLICES),
    "filtered slices": functools.partial(by_score, implementation=IN_SLICES, kind="filtered"),
    "sum_loss": by_sum_loss,
    "array": by_array,
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.mark.parametrize(
    "edit", [{"bias": ([1], [0.0])}, {"penalties": Penalties([1], presence=0.0)}], ids=str
)
def test_a_second_derivative_with_edits(edit, implementation):
    def scores(x):
        found = score(Logits(x, **edit), 0, kind="tempered", implementation=implementation)
        return found.logprob, found.entropy

    for hessian in jax.jit(jax.hessian(scores))(np.zeros(3, np.float32)):
        assert_close(hessian, 1 / 9 - np.eye(3) / 3)


@each_loss
def test_padded_rows_and_columns_reach_no_gradient(loss):
    labels, hidden, head = LABELS.copy(), HIDDEN.copy(), HEAD.copy()
    labels[[2, 4]] = -100
    gradient = jax.jit(jax.value_and_grad(functools.partial(loss, vocab_size=280), (0, 1)))
    wanted = gradient(hidden, head, labels)
    hidden[2], hidden[4, 3], head[:, 280:290], head[:, 290:] = np.nan, np.inf, np.nan, -np.inf
    assert_same(gradient(hidden, head, labels), wanted)
    assert np.array(wanted[1][1][:, :280]).all()


@each_loss
def test_both_passes_have_the_precision_of_the_call(loss):
    def precisely(*arguments):
        with jax.default_matmul_precision("highest"):
            return loss(*arguments)

    text = jax.jit(jax.grad(precisely, (0, 1))).lower(HIDDEN, HEAD, LABELS).as_text()
    matmuls = re.findall(r"stablehlo.dot_general.*", text)
    assert len(matmuls) >= 3
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in matmuls)


@pytest.mark.parametrize("name", ["one product", "slices", "sum_loss"])
def test_small_float16_gradients_do_not_underflow(name):
    hidden, head = np.float16(normal(64, 10, scale=20)), np.float16(normal(10, 4000, scale=0.001))

    def gradient(loss):
        def scaled(head):
            return loss(hidden, head, np.arange(64), dtype="float32") * 2.0**-16

        return np.float32(jax.jit(jax.grad(scaled))(head))[:, 64:]

    wanted = gradient(by_array)
    assert (wanted != 0).mean() > 0.5
    np.testing.assert_allclose(gradient(LOSSES[name]), wanted, atol=2.0**-24)


@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize("name", ["filtered slices", "sum_loss"])
def test_a_heads_gradient_is_as_near_float64_as_a_stored_matmuls(name, dtype):
    hidden, head = normal(1024, 16, scale=1).astype(dtype), normal(16, 300, scale=0.3).astype(dtype)
    labels = np.arange(1024) % 300

    def stored(hidden, head, labels):
        logprobs = jax.nn.log_softmax((hidden @ head).astype(jnp.float32))
        return -jnp.take_along_axis(logprobs, labels[:, None], -1).sum()

    logits = np.float64(hidden) @ np.float64(head)
    slopes = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True) - np.eye(300)[labels]
    slopes *= 0.3
    exact = slopes @ np.float64(head).T, np.float64(hidden).T @ slopes

    def errors(loss):
        found = jax.jit(jax.grad(lambda *x: 0.3 * loss(*x), (0, 1)))(hidden, head, labels)
        return np.array(
            [np.linalg.norm(np.float64(a) - b) for a, b in zip(found, exact, strict=True)]
        )

    floor = [3e-7 * np.linalg.norm(x) for x in exact]
    assert (errors(LOSSES[name]) <= 1.1 * errors(stored) + floor).all()


@pytest.mark.parametrize("kind", KINDS)
def test_many_tokens_of_one_row_under_vmap_take_about_a_row(kind):
    def total(row, tokens):
        return jax.vmap(lambda token: log_prob(row, token, kind=kind))(tokens).sum()

    row, tokens = normal(50_000), np.arange(10_000) * 7 % 1000
    assert support.scratch_bytes(jax.grad(total), row, tokens) < 20 * row.nbytes
    wanted = np.float32(np.bincount(tokens, minlength=50_000)) - 10_000 * jax.nn.softmax(row)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(row, tokens), wanted, atol=0.02)


def test_the_gradient_exports_with_a_symbolic_number_of_tokens():
    gradient = jax.jit(jax.grad(lambda x, tokens: score(x, tokens, kind="raw").logprob.sum()))
    given = normal(3, 50), np.int32([[1, 1, 7], [-1, 2, 49], [9, 8, 9]])
    shapes = jax.export.symbolic_args_specs(given, ("rows, _", "rows, k"))
    exported = jax.export.export(gradient, disabled_checks=jax_sample.export_checks())(*shapes)
    assert_close(exported.call(*given), gradient(*given))


def test_a_whole_score_comes_out_of_lax_map():
    whole = functools.partial(score, kind="raw")
    given = HIDDEN @ HEAD, LABELS
    mapped = jax.lax.map(lambda row: whole(*row), given, batch_size=3)
    jax.tree.map(assert_close, mapped, whole(*given))
    assert (mapped.top_tokens.shape, mapped.top_tokens.dtype) == ((6, 0), jnp.int32)


@pytest.mark.parametrize("name", ["one product", "slices", "sum_loss"])
def test_vmap_as_the_vocabularys_axis(name):
    def of_shard(hidden, head):
        tuning = IN_SLICES if name == "slices" else None

        def loss(logits, labels):
            return -score(logits, labels, kind="raw", vocab_axis="v", implementation=tuning).logprob

        arguments = Logits(hidden, head=head), LABELS
        return (
            jax_sample.sum_loss(loss, *arguments) if name == "sum_loss" else loss(*arguments).sum()
        )

    def split(hidden, head):
        return jax.vmap(of_shard, (None, 1), axis_name="v")(hidden, head.reshape(10, 3, 100))[0]

    with jax.default_matmul_precision("highest"):
        got = jax.jit(jax.grad(split, (0, 1)))(HIDDEN, HEAD)
        jax.tree.map(assert_close, got, jax.grad(by_array, (0, 1))(HIDDEN, HEAD, LABELS))


def test_the_gradients_of_apply_penalties_ignore_what_is_not_finite():
    logits, counts = np.float32([[2, -3, -np.inf, 1], [np.nan, 1, 1, 1]]), np.int32([[1, 2, 1, 0]])

    def total(repetition):
        found = jax_sample.apply_penalties(logits, counts, repetition=repetition)
        return jnp.where(jnp.isfinite(found), found, 0).sum()

    assert_close(jax.grad(total)(np.float32([2, np.nan])), [-2 / 2**2 - 3, 0])


@pytest.mark.parametrize(
    "values",
    [[3e8, 1, -3e8], [1, 3e8, -3e8], [1e-3, -1e10, 2.5, 1e10], [3e38, 3e38, -3e38], [1e-30]],
)
def test_repeated_biases_add_up_alike_everywhere(values, implementation):
    logits = Logits(np.zeros(3, np.float32), bias=([0] * len(values), values))
    assert_close(logits.array(), [sum(map(np.longdouble, np.float32(values))), 0, 0])
    options = {"kind": "tempered", "implementation": implementation}
    jax.tree.map(assert_close, score(logits, 1, **options), score(logits.array(), 1, **options))


def test_a_mask_is_not_taken_for_a_list():
    logits, mask = normal(2, 50), np.arange(50) % 3 == 0
    for given in (mask, mask.astype(int), mask.tolist(), jnp.array(mask), np.int8([mask, mask])):
        with pytest.raises(ValueError, match=r"allowed .* looks like a mask.*bitmask"):
            jax_sample.top_tokens(Logits(logits, allowed=given), 1)
    # Python cannot look at a traced one, so its row is invalid.
    traced = jnp.array([mask, np.arange(50)], jnp.int32)
    assert_same(
        jax_sample.top_tokens(Logits(logits, allowed=traced), 1)[:, 0], [-1, logits[1].argmax()]
    )
