"""Several devices give one device's tokens, and never gather the logits. Runs on CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import support
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, key, keys, normal

import jax_sample

pytestmark = pytest.mark.parametrize("implementation", ["fused", "xla"])

COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_mesh(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def run(function, *arguments):
    """The results, and the type of each collective's."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled(*arguments), COLLECTIVE.findall(compiled.as_text())


def assert_agree(got, wanted):
    jax.tree.map(support.assert_close, jax.device_get(got), jax.device_get(wanted))


def every_function(implementation, words, logits, top_p):
    options = {"top_k": 40, "top_p": top_p, "implementation": implementation}
    bitmask = np.full(9, -3, np.int32)
    report = jax_sample.sample_with_logprobs(
        words, logits, kind="raw", top_n=3, bitmask=bitmask, **options
    )
    pair = jnp.stack([logits, -logits], 1)
    score = functools.partial(jax_sample.log_prob, tokens=report.token, kind="filtered", **options)
    return [
        report,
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


def split_over_model(function, mesh, rows=None):
    specs = P(), P(rows, "model"), P(rows)
    return jax.shard_map(
        lambda words, logits, filters: function(words, logits, **filters, vocab_axis="model"),
        mesh=mesh,
        in_specs=specs,
        out_specs=P(rows),
    )


@pytest.mark.parametrize(
    ("kind", "constants"),
    [("raw", {}), ("filtered", {"top_k": 50}), ("tempered", {"top_k": 900, "mode": "high"})],
)
def test_vocab_axis_on_hard_rows(implementation, kind, constants):
    rng = np.random.default_rng(0)
    logits, filters = (
        support.hard_rows(rng, 120, 1000, jnp.bfloat16),
        support.mixed_filters(rng, 120, 1000),
    )
    filters = {n: x for n, x in filters.items() if n not in constants}
    filters["bitmask"] = support.random_bitmask(rng, 120, 990)
    report = functools.partial(
        jax_sample.sample_with_logprobs,
        kind=kind,
        top_n=300,
        **constants,
        implementation=implementation,
    )
    result = jax.device_get(
        jax.jit(split_over_model(report, make_mesh(model=4)))(key(0), logits, filters)
    )
    rows = oracle.rows(logits, **{"top_k": constants.get("top_k")} | filters)
    assert all(
        row.allows_keeping(count)
        for row, count in zip(rows, result.num_kept, strict=True)
        if row.valid
    )
    support.check_tokens(
        result.token,
        rows,
        result.num_kept,
        support.gumbel(key(0), logits.shape, constants.get("mode")),
    )
    support.check_logprobs(result, rows, result.num_kept, kind)


@pytest.mark.parametrize("key_words", [2, 4])
def test_vocab_axis_beside_a_sharded_batch(implementation, key_words):
    words, logits = np.arange(6 * key_words, dtype=np.uint32).reshape(6, -1), normal(6, 304)
    draw = functools.partial(jax_sample.sample, top_p=0.9, implementation=implementation)
    mapped = jax.shard_map(
        jax.vmap(functools.partial(draw, vocab_axis="model", shape=(5,))),
        mesh=make_mesh(data=2, model=4),
        in_specs=(P("data"), P("data", "model")),
        out_specs=P("data"),
    )
    assert_same(jax.jit(mapped)(words, logits), np.array(draw(words, logits, shape=(5, 6))).T)


@pytest.mark.parametrize(("top_k", "most"), [(None, 8), (50, 2), (20000, 13)])
def test_what_shards_exchange_does_not_grow_with_the_vocabulary(implementation, top_k, most):
    draw = functools.partial(
        jax_sample.sample, top_k=top_k, top_p=0.9, implementation=implementation
    )
    mapped = split_over_model(draw, make_mesh(model=8))
    small, large = (run(mapped, key(0), normal(1, vocab), {}) for vocab in (32768, 262144))
    assert small[1] == large[1]
    assert 0 < len(large[1]) <= most
    assert_same(large[0], draw(key(0), normal(1, 262144)))
