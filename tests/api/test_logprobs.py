"""`sample_with_logprobs`, `log_prob` and the gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import KINDS, assert_close, assert_same, key, normal, oracle

from jax_sample import filter_logits, log_prob, sample_with_logprobs

FILTERS = {"temperature": 0.7, "top_k": 30, "top_p": 0.9}


@pytest.mark.parametrize("top_n", [0, 20, 2100, 5003])
def test_any_top_n(route, top_n):
    rng = np.random.default_rng(top_n)
    logits = support.hard_rows(rng, 30, 5003, jnp.bfloat16)
    filters = {
        "top_k": rng.choice([0, 5, 50], 30),
        "bitmask": support.random_bitmask(rng, 30, 5003),
    }
    result = sample_with_logprobs(
        key(0), logits, kind="raw", top_n=top_n, **filters, implementation=route
    )
    rows = oracle.rows(logits, **filters)
    support.check_logprobs(
        result, rows, [row.num_kept() if row.valid else 0 for row in rows], "raw"
    )
    assert result.top_tokens.shape == (30, top_n)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_recomputes_the_rollouts_value(implementation, kind):
    rng = np.random.default_rng(0)
    logits = support.hard_rows(rng, 60, 3001, jnp.bfloat16).reshape(6, 10, -1)
    filters = {n: x.reshape(6, 10) for n, x in support.mixed_filters(rng, 60, 3001).items()}
    options = {**filters, "kind": kind, "implementation": implementation}
    rollout = sample_with_logprobs(key(0), logits, shape=(2, 6, 10), top_n=2, **options)
    assert {field.shape[:3] for field in rollout} == {(2, 6, 10)}
    compare = assert_close if implementation == "xla" else assert_same
    compare(np.array(log_prob(logits, rollout.token, **options)), np.array(rollout.logprob))


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_of_a_row(implementation, kind):
    logits, tokens = np.round(normal(100)), np.arange(-2, 102)
    logits[7] = -np.inf
    got = log_prob(logits, tokens, kind=kind, **FILTERS, implementation=implementation)
    assert_close(
        np.array(got),
        np.pad(oracle.Row(logits, **FILTERS).logprobs(kind), 2, constant_values=np.nan),
    )


def test_one_custom_call(native):
    report = functools.partial(
        sample_with_logprobs, kind="raw", top_n=5, **FILTERS, implementation=native
    )
    assert len(support.custom_calls(report, key(0), normal(3, 99))) == 1


@pytest.mark.parametrize(("kind", "temperature"), [("raw", 1), ("raw", 0.8), ("filtered", 0.8)])
def test_an_unused_num_kept_is_not_computed(route, kind, temperature):
    logits = np.round(normal(200, 3001, scale=2))  # ties, so that top-p often doubts its winner
    logits[:50] = support.hard_rows(np.random.default_rng(0), 50, 3001)
    options = {"top_p": 0.7, "temperature": temperature, "implementation": route}
    report = functools.partial(sample_with_logprobs, kind=kind, top_n=3, **options)
    without = jax.jit(lambda *given: report(*given)[:-1])
    tolerance = 1e-5 if route == "xla" else 0  # XLA may round two programs differently
    for got, expected in zip(without(key(0), logits), report(key(0), logits)[:-1], strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    assert "num_kept" not in without.lower(key(0), logits).as_text()


def plain_log_prob(logits, tokens, kind, kept):
    z = logits.astype(jnp.float32) / (1 if kind == "raw" else FILTERS["temperature"])
    logprobs = jax.nn.log_softmax(jnp.where(kept, z, -jnp.inf) if kind == "filtered" else z)
    return jnp.take_along_axis(logprobs, tokens[..., None], -1)[..., 0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_are_plain_jaxs(implementation, kind, dtype):
    logits, direction = (
        normal(2, 3, 200, scale=1, dtype=dtype),
        normal(2, 3, 200, seed=1, dtype=dtype),
    )
    rows = oracle.rows(logits.reshape(6, 200), **FILTERS)
    kept = np.isfinite([row.filtered() for row in rows]).reshape(2, 3, 200)
    tokens = np.int32([row.order[at] for at, row in enumerate(rows)]).reshape(2, 3)

    def derivatives(function):
        gradient = jax.grad(lambda x: (function(x) ** 2).sum())
        return jax.jvp(function, (logits,), (direction,)), jax.jvp(
            gradient, (logits,), (direction,)
        )

    ours = functools.partial(
        log_prob, tokens=tokens, kind=kind, **FILTERS, implementation=implementation
    )
    plain = functools.partial(plain_log_prob, tokens=tokens, kind=kind, kept=kept)
    got, wanted = jax.device_get(jax.jit(lambda: (derivatives(ours), derivatives(plain)))())
    tolerance = 1e-4 if dtype == jnp.float32 else 1e-2
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_does_not_poison_a_masked_loss(implementation, kind):
    logits = normal(7, 200)
    tokens = np.int32([logits[0].argsort()[-2], -1, 200, 0, 0, 0, 0])
    logits[3, 5], logits[4], logits[5, 0], logits[0, logits[0].argmin()] = (
        np.nan,
        -np.inf,
        -np.inf,
        -np.inf,
    )
    temperature = np.float32([2] * 6 + [np.nan])

    def scores(logits, temperature):
        return log_prob(
            logits,
            tokens,
            kind=kind,
            temperature=temperature,
            top_k=9,
            implementation=implementation,
        )

    def loss(*given):
        return jnp.where(np.arange(7) == 0, jnp.exp(scores(*given)), 0).sum()

    gradient, of_temperature = jax.device_get(jax.jit(jax.grad(loss, (0, 1)))(logits, temperature))
    assert np.isfinite(gradient).all()
    assert gradient[0, tokens[0]] > 0
    assert not gradient[1:].any()
    assert bool(of_temperature[0]) == (kind != "raw")
    assert not of_temperature[1:].any()
    tangent = jax.jit(lambda x, t: jax.jvp(lambda x: scores(x, t), (x,), (x,))[1])(
        logits, temperature
    )
    assert not np.array(tangent)[1:].any()


def test_the_gradient_of_filter_logits(implementation):
    logits = normal(3, 200)
    logits[1, 0], logits[2, :2] = np.nan, np.inf
    filtered = functools.partial(filter_logits, **FILTERS, implementation=implementation)
    gradient = jax.jit(jax.grad(lambda x: filtered(x).sum()))(logits)
    assert_close(np.array(gradient), np.isfinite(np.array(filtered(logits))) / 0.7)


def test_the_forward_pass_keeps_no_float32_copy():
    logits, tokens = jax.ShapeDtypeStruct((4, 16, 32000), jnp.bfloat16), np.zeros((4, 16), np.int32)
    scores = functools.partial(
        log_prob, tokens=tokens, kind="filtered", **FILTERS, implementation="fused"
    )
    for function in (scores, lambda x: jax.vjp(scores, x)):
        memory = jax.jit(function).lower(logits).compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2.1 * logits.size
