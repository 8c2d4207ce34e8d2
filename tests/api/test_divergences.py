"""`kl_divergence` and `js_divergence`. test_derivatives.py has their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_close, assert_same, normal, oracle

from jax_sample import Logits, js_divergence, kl_divergence


def exact(p_logits, q_logits, beta=None, **settings):
    def logprobs(logits):
        rows = oracle.rows(logits, **settings)
        found = [r.logprobs("tempered", 0) if r.valid else np.nan * r.logits for r in rows]
        missing = max(p_logits.shape[-1], q_logits.shape[-1]) - logits.shape[-1]
        return np.pad(found, ((0, 0), (0, missing)), constant_values=-np.inf)

    def kl(a, b):
        terms = np.where(b == -np.inf, np.inf, np.exp(a) * (a - b))
        return np.where(a == -np.inf, 0, terms).sum(-1)

    p, q = logprobs(p_logits), logprobs(q_logits)
    with np.errstate(invalid="ignore"):
        m = q if beta is None else np.logaddexp(p + np.log(beta), q + np.log1p(-beta))
        value = kl(p, m) if beta is None else beta * kl(p, m) + (1 - beta) * kl(q, m)
    return np.where(np.isnan(p + q).any(-1), np.nan, value)


@pytest.mark.parametrize("beta", [None, 0.5, 1e-6])
@pytest.mark.parametrize(
    ("dtype", "widths"), [(jnp.bfloat16, (5000, 5000)), (np.float32, (77, 90))]
)
def test_against_float64(implementation, beta, dtype, widths):
    rng = np.random.default_rng(0)
    p, q = (support.hard_rows(rng, 60, vocab, dtype) for vocab in widths)
    # Beyond this size, a probability that float32 rounds to 0 may carry a term that counts.
    p, q = (np.where(np.isfinite(x), np.clip(x, -1e9, 1e9), x).astype(dtype) for x in (p, q))
    settings = {
        "temperature": rng.choice(np.float32([1, 0.3, 4]), 60),
        "bitmask": support.random_bitmask(rng, 60, max(widths)),
    }
    ours = kl_divergence if beta is None else functools.partial(js_divergence, beta=beta)
    wanted = exact(p, q, beta, **settings)
    assert np.isfinite(wanted).sum() > 15
    assert_close(ours(p, q, **settings, implementation=implementation), wanted)


@pytest.mark.parametrize("model", support.MODELS)
def test_on_real_logits(model):
    p = support.real_logits(model, jnp.bfloat16)
    q = np.roll(p, 1, 0)
    assert_close(kl_divergence(p, q), exact(p, q))
    assert_close(js_divergence(p, q), exact(p, q, 0.5))


@pytest.mark.parametrize("divergence", [kl_divergence, functools.partial(js_divergence, beta=0.3)])
def test_equal_rows_give_zero(divergence):
    logits = normal(4, 5000, dtype=jnp.bfloat16)
    logits[0, ::2] = -np.inf
    assert_same(divergence(logits, np.float32(logits), temperature=0.7), 0)


def test_what_is_not_finite_has_no_gradient():
    p, q = (
        np.float32([[0, 1, 2]] * 4),
        np.float32([[0, 1, -np.inf], [np.nan] * 3, *[[1, 1, 2]] * 2]),
    )

    def divergence(p, q, temperature):
        return kl_divergence(p, q, temperature=temperature)

    values, pull = jax.vjp(divergence, p, q, jnp.float32([1, 1, 0, 1]))
    assert_close(values, [np.inf, np.nan, np.nan, exact(p[3:], q[3:])[0]])
    for gradient in pull(np.ones(4, np.float32)):
        assert_same(gradient[:3], 0)
        assert gradient[3].all()


def test_a_padded_head_against_stored_logits():
    hidden, table, other = normal(300, 8, scale=1), normal(64, 8, scale=0.5), normal(300, 60)
    with jax.default_matmul_precision("highest"):
        got = kl_divergence(other, Logits(hidden, embedding=table, vocab_size=60))
    assert_close(got, exact(other, hidden @ table[:60].T))


@pytest.mark.parametrize("divergence", [kl_divergence, js_divergence])
def test_there_is_no_float32_copy(divergence):
    logits = jax.ShapeDtypeStruct((64, 50257), jnp.bfloat16)
    assert support.scratch_bytes(divergence, logits, logits) < 64 * 50257


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0}, "beta is 0"),
        ({"beta": 1.0}, "beta is 1.0"),
        ({"beta": None}, "beta is None"),
        ({"temperature": 0}, "temperature is 0"),
        ({"q_logits": normal(3, 9)}, "q_logits has the batch shape"),
        ({"p_logits": [1, 2]}, "p_logits is"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js_divergence(**{"p_logits": normal(2, 9), "q_logits": normal(2, 9)} | options)
