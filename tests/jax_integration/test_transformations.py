"""`jit`, `vmap`, control flow and differentiation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_same, custom_calls, key, keys, normal

from jax_sample import filter_logits, log_prob, random_sample, sample, sample_with_logprobs
from jax_sample._api import sample as unguarded
from jax_sample._backends.ffi import modules


def arguments(*axes):
    """Every array argument, with `axes` in front of a batch of 2."""
    rng, shape = np.random.default_rng(0), (*axes, 2)
    return {
        "key": keys(0, *axes) if axes else key(0),
        "logits": normal(*shape, 70, scale=1),
        "temperature": np.float32(rng.uniform(0.3, 2, shape)),
        "top_k": np.int32(rng.integers(2, 40, axes)),
        "top_p": np.float32(rng.uniform(0.5, 1, shape)),
        "min_p": np.float32(rng.uniform(0, 0.2, axes)),
        "bitmask": np.int32(rng.integers(-(2**31), 2**31, (*axes, 3))),
    }


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"key"}, {"logits"}),
        ({"temperature"}, {"top_k"}),
        ({"top_p"}, {"bitmask"}),
        ({"min_p"}, {"key"}),
        (set(arguments()), {"logits", "top_k"}),
    ],
)
def test_nested_vmap_equals_the_loop(implementation, outer, inner):
    draw = jax.jit(lambda given: sample(**given, shape=(5, 2), implementation=implementation))
    given = {
        name: arguments(*[3] * (name in outer), *[4] * (name in inner))[name]
        for name in arguments()
    }

    def axes(names):
        return ({name: 0 if name in names else None for name in given},)

    def at(given, names, index):
        return {name: x[index] if name in names else x for name, x in given.items()}

    mapped = jax.vmap(jax.vmap(draw, axes(inner)), axes(outer))
    loop = [[np.array(draw(at(at(given, outer, i), inner, j))) for j in range(4)] for i in range(3)]
    assert_same(jax.jit(mapped)(given), np.array(loop))
    assert len(custom_calls(mapped, given)) == (implementation != "xla")


def test_vmap_of_the_other_functions_over_a_later_axis(implementation):
    options, words = {"top_p": 0.8, "implementation": implementation}, key(0)

    @jax.jit
    def everything(logits, random_val):
        report = sample_with_logprobs(words, logits, kind="raw", top_n=3, **options)
        picked = random_sample(logits, random_val, **options)
        scores = log_prob(logits, picked, kind="filtered", **options)
        return report, picked, scores, filter_logits(logits, **options)

    logits, random_val = normal(2, 70, 3), np.float32([0.1, 0.5, 0.9])
    loop = [jax.device_get(everything(logits[..., at], random_val[at])) for at in range(3)]
    mapped = jax.device_get(jax.jit(jax.vmap(everything, (2, 0)))(logits, random_val))
    jax.tree.map(lambda got, *wanted: support.assert_close(got, np.stack(wanted)), mapped, *loop)


def test_many_draws_do_not_copy_the_row():
    draw = jax.vmap(functools.partial(sample, top_k=5, implementation="fused"), (0, None))
    compiled = jax.jit(draw).lower(keys(0, 1000), normal(50000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50000


def test_control_flow(implementation):
    logits, steps = normal(3, 200), keys(0, 6)
    draw = functools.partial(sample, logits=logits, top_k=9, implementation=implementation)
    eager = np.stack([np.array(draw(words)) for words in steps])

    def body(state):
        at, tokens = state
        return at + 1, tokens.at[at].set(draw(jnp.asarray(steps)[at]))

    def loop():
        return jax.lax.while_loop(lambda s: s[0] < 6, body, (0, jnp.zeros((6, 3), jnp.int32)))[1]

    def branch(flag):
        return jax.lax.cond(flag, lambda: draw(steps[0]), lambda: draw(steps[1]))

    assert_same(
        jax.jit(lambda: jax.lax.scan(lambda _, k: (None, draw(k)), None, steps)[1])(), eager
    )
    assert_same(jax.jit(loop)(), eager)
    assert_same(jax.jit(branch)(False), eager[1])
    assert_same(jax.jit(jax.vmap(branch))(np.array([True, False])), eager[:2])
    with jax.disable_jit():
        assert_same(draw(steps[2]), eager[2])


def test_inside_a_differentiated_function(implementation):
    logits, words = normal(200), key(0)

    def loss(logits, temperature):
        options = {"temperature": temperature, "implementation": implementation}
        report = sample_with_logprobs(words, logits, kind="raw", **options)
        return logits[sample(words, logits, **options)] + report.logprob

    gradient, of_temperature = jax.jit(jax.grad(loss, (0, 1)))(logits, np.float32(1))
    is_drawn = np.float32(np.arange(200) == support.categorical(words, logits))
    support.assert_close(gradient, 2 * is_drawn - jax.nn.softmax(logits))
    assert_same(of_temperature, 0)


def test_new_settings_compile_nothing(implementation, caplog):
    logits = normal(3, 203)
    draw = functools.partial(sample, key(0), logits, implementation=implementation)
    with jax.log_compiles():
        draw(temperature=0.5, top_k=40, top_p=0.5)
        assert "Compiling" in caplog.text
        caplog.clear()
        tokens = draw(temperature=1e-9, top_k=50, top_p=0.7)
    assert "Compiling" not in caplog.text
    assert_same(tokens, logits.argmax(-1))


@pytest.mark.skipif(modules.cuda is None, reason="the CUDA module was not built")
@pytest.mark.parametrize(("asked", "target"), [(None, "fused"), ("fused", "fused"), ("cub", "cub")])
def test_the_cuda_lowering_is_one_call(asked, target):
    draw = jax.vmap(functools.partial(sample, top_k=5, implementation=asked))
    assert custom_calls(draw, keys(0, 3), normal(3, 9), platform="cuda") == [
        f"jax_sample_{target}_v2"
    ]


def test_no_hidden_transfers(implementation):
    given = jax.device_put(arguments())
    constant = jax.jit(functools.partial(sample, top_k=5, top_p=0.9, implementation=implementation))
    expected = (
        sample(**given, implementation=implementation),
        constant(given["key"], given["logits"]),
    )
    with jax.transfer_guard("disallow"):
        got = (
            sample(**given, implementation=implementation),
            constant(given["key"], given["logits"]),
        )
        eager = constant.__wrapped__(given["key"], given["logits"])
    assert_same(got, expected)
    assert_same(eager, expected[1])


def test_a_transfer_guard_still_stops_logits_on_the_host():
    words, logits = jax.device_put(key(0)), normal(2, 70)
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="host-to-device"):
        unguarded.sample(words, logits, top_k=5)
