"""A sharded batch gives one device's results, with no collective. Runs on CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, key, keys, meshes, normal
from support.meshes import assert_agree, make_mesh, run

import jax_sample

pytestmark = meshes.ON_THE_CPU


def every_function(implementation, words, logits, top_p):
    options = {"top_k": 40, "top_p": top_p, "implementation": implementation}
    bitmask = np.full(9, -3, np.int32)
    report = jax_sample.sample_with_logprobs(
        words, logits, kind="raw", top_n=3, bitmask=bitmask, **options
    )
    pair = jnp.stack([logits, -logits], 1)
    score = functools.partial(jax_sample.log_prob, tokens=report.token, kind="filtered", **options)
    restricted = jax_sample.Logits(logits, soft_cap=9, vocab_size=300, allowed=report.top_tokens)
    penalties = jax_sample.Penalties(report.top_tokens, [5, 6], presence=top_p, repetition=1.5)
    edited = jax_sample.Logits(logits, bias=(report.top_tokens, [1, 2, 3]), penalties=penalties)
    scores = functools.partial(
        jax_sample.score, tokens=report.top_tokens, kind="tempered", top_n=2, **options
    )
    return [
        report,
        scores(restricted),
        jax_sample.top_tokens(edited, 3, implementation=implementation),
        jax_sample.sample(words, logits, shape=(3, len(logits)), replace=False, **options).T,
        jax.grad(lambda x: scores(x).logprob.sum() + scores(x).entropy.sum())(logits),
        jax_sample.sample(words, restricted, shape=(64, len(logits)), mode="cdf", **options).T,
        jax_sample.sample(words, logits, shape=(3, len(logits)), mode="high", **options).T,
        jax_sample.filter_logits(logits, **options),
        jax_sample.random_sample(logits, 0.7, **options),
        jax.grad(lambda x: score(x).sum())(logits),
        jax_sample.apply_penalties(logits, (logits > 1).astype(jnp.int32), presence=top_p),
        jax_sample.verify_draft(words, pair, report.token[:, None], pair[:, 1:], **options),
    ]


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_moves_nothing(implementation, kind, per_row):
    mesh, function = make_mesh(kind, data=4), functools.partial(every_function, implementation)
    given = (
        keys(0, 8) if per_row else key(0),
        normal(8, 301),
        np.linspace(0.5, 1, 8, dtype=np.float32),
    )
    specs = P("data") if per_row else P(), P("data"), P("data")
    sharded = [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(given, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        results, collectives = run(function, *sharded)
    assert_agree(results, jax.jit(function)(*given))
    assert collectives == []
    assert all(x.sharding.spec[0] == "data" for x in jax.tree.leaves(results))


def test_a_batch_under_shard_map(implementation):
    mesh, function = make_mesh(data=4), functools.partial(every_function, implementation)
    given = keys(0, 8), normal(8, 301), np.float32(0.9)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=(P("data"), P("data"), P()), out_specs=P("data")
    )
    results, collectives = run(mapped, *given)
    assert_agree(results, jax.jit(function)(*given))
    assert collectives == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_a_batch_sharded_two_ways(implementation, kind):
    mesh = make_mesh(kind, a=2, b=4)
    draw = jax.vmap(functools.partial(jax_sample.sample, top_p=0.9, implementation=implementation))
    words, logits = keys(0, 4), normal(4, 8, 301)
    sharded = jax.device_put(
        (words, logits), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P("a", "b")))
    )
    with jax.set_mesh(mesh):
        tokens, collectives = run(draw, *sharded)
    assert_same(tokens, jax.jit(draw)(words, logits))
    assert collectives == []


def test_an_uneven_split(implementation):
    sharding, logits = NamedSharding(make_mesh(data=4), P("data")), normal(7, 301)
    draw = functools.partial(jax_sample.sample, key(0), top_p=0.9, implementation=implementation)
    assert_same(
        jax.jit(lambda x: draw(jax.lax.with_sharding_constraint(x, sharding)))(logits), draw(logits)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_vocabulary_under_plain_jit(implementation, kind):
    logits, options = normal(4, 304), {"top_p": 0.9, "implementation": implementation}
    mesh = make_mesh(kind, data=2, model=4)
    words = jax.device_put(key(0), NamedSharding(mesh, P()))
    sharded = jax.device_put(logits, NamedSharding(mesh, P("data", "model")))
    assert_same(
        jax_sample.sample(words, sharded, **options), jax_sample.sample(key(0), logits, **options)
    )
    assert_agree(*(jax_sample.filter_logits(x, **options) for x in (sharded, logits)))
