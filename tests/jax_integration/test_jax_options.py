"""JAX's options for debugging and for random numbers mean what they do to `jax.random`."""

import contextlib
import functools

import jax
import numpy as np
import pytest
import support
from jax.experimental import checkify
from support import assert_same, key, keys, normal

import jax_sample

LOGITS = normal(3, 50)
TARGET, DRAFT = normal(3, 3, 50), np.int32([[1, 2], [3, -1], [50, 0]])

DRAWS = {
    "sample": lambda key: jax_sample.sample(key, LOGITS),
    "sample_with_logprobs": lambda key: jax_sample.sample_with_logprobs(key, LOGITS, kind="raw"),
    "verify_draft": lambda key: jax_sample.verify_draft(key, TARGET, DRAFT),
}


@contextlib.contextmanager
def option(name, value):
    if name not in jax.config.values:
        pytest.skip(f"this jax has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize(
    ("debug", "logits"), [(jax.debug_nans, [np.nan, 0, 1]), (jax.debug_infs, [0, 1, 2])]
)
def test_a_debugging_option_raises_its_own_error(implementation, debug, logits):
    logits, token = jax.device_put((np.float32(logits), np.int32(0)))
    # With its check of keys on too, JAX recurses without end on any NaN.
    with debug(True), jax.debug_key_reuse(False), pytest.raises(FloatingPointError):
        jax_sample.log_prob(logits, token, kind="filtered", top_k=2, implementation=implementation)


def test_finite_logits_make_no_nans(implementation):
    options = {"top_k": 5, "temperature": 2, "implementation": implementation}

    def everything(words):
        draft_logits = jax_sample.filter_logits(TARGET[:, :2], **options)
        score = functools.partial(jax_sample.log_prob, tokens=DRAFT[0, :1].repeat(3), **options)
        return [
            jax_sample.sample_with_logprobs(words, LOGITS, kind="filtered", top_n=9, **options),
            jax_sample.verify_draft(words, TARGET, DRAFT, **options),
            jax_sample.verify_draft(words, TARGET, DRAFT, draft_logits, **options),
            jax.grad(lambda x: score(x, kind="filtered").sum())(LOGITS),
        ]

    error, _ = jax.jit(checkify.checkify(everything, checkify.nan_checks))(key(0))
    assert error.get() is None


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("function", DRAWS)
def test_a_key_that_is_used_twice(function, shape):
    draw = DRAWS[function]
    with jax.debug_key_reuse(True):
        eager, traced = (jax.random.split(jax.random.key(seed), shape) for seed in (0, 1))
        draw(eager)
        with pytest.raises(jax.errors.KeyReuseError):
            draw(eager)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: (draw(key), draw(key)))(traced)


@pytest.mark.parametrize("prng", ["rbg", "philox4x32", "philox2x32", "threefry4x32"])
def test_a_raw_key_is_the_default_prngs(prng):
    try:
        typed = jax.random.key(5, impl=prng)
    except ValueError:
        pytest.skip(f"this jax has no {prng}")
    logits = normal(16, 50, scale=1)
    with jax.default_prng_impl(prng):
        tokens = jax_sample.sample(jax.random.PRNGKey(5), logits)
    assert_same(tokens, jax_sample.sample(typed, logits))


@pytest.mark.parametrize("mode", ["low", "high"])
def test_the_newer_uniform(draw_route, mode):
    """Each row's luckiest token and token 0 are made to tie under the legacy numbers."""
    words, rows = keys(0, 64), np.arange(64)
    with option("jax_legacy_random_uniform", True):
        noise = support.gumbel(words, (64, 9001), mode)
    logits = np.full_like(noise, -50)
    for token in (0, noise.argmax(-1)):
        logits[rows, token] = -noise[rows, token]
    with option("jax_legacy_random_uniform", False):
        change = support.gumbel(words, (64, 9001), mode) - noise
        logits[:, 0] += change[rows, noise.argmax(-1)] / 2
        tokens = np.array(jax_sample.sample(words, logits, mode=mode, implementation=draw_route))
        expected = support.categorical(words, logits, mode=mode)
    clear = np.abs(change[rows, noise.argmax(-1)]) > 1e-4
    assert clear.sum() > 15
    assert_same(tokens[clear], expected[clear])


def test_partitioning_by_jax(implementation):
    devices, explicit = jax.devices("cpu")[:4], (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((4,), ("data",), explicit, devices=devices)
    words, logits = key(0), normal(8, 50)
    draw = functools.partial(jax_sample.sample, top_k=5, implementation=implementation)
    if implementation == "cub":
        pytest.skip("the mesh is of CPU devices")
    expected = draw(words, logits)
    with option("jax_partitioning", True), jax.set_mesh(mesh):
        assert_same(draw(words, jax.device_put(logits, jax.P("data"))), expected)
