"""A split vocabulary gives the unsplit row's results in few collectives. Runs on CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_same, key, keys, meshes, normal, oracle
from support.meshes import assert_agree, make_mesh, run

from jax_sample import Logits, sample, sample_with_logprobs, score, verify_draft

pytestmark = meshes.ON_THE_CPU


def split_over_model(function, shards=4):
    """`function(words, logits, filters)`, inside a shard_map."""
    return jax.shard_map(
        lambda words, logits, filters: function(words, logits, **filters, vocab_axis="model"),
        mesh=make_mesh(model=shards),
        in_specs=(P(), P(None, "model"), P()),
        out_specs=P(),
    )


def hard_batch(rng, count):
    """Rows of 1000 in which one shard of four is often all -inf. The last holds only padding."""
    logits = support.hard_rows(rng, count, 1000, jnp.bfloat16)
    logits[::3, :250], logits[:, 740:] = -np.inf, np.nan
    filters = support.mixed_filters(rng, count, 740)
    filters["temperature"][0], filters["min_p"][1] = -1, 2
    return logits, filters | {"bitmask": support.random_bitmask(rng, count, 700)}


# The settings that are traced, and the constant arguments.
WAYS = {
    "no cut": (["temperature", "bitmask"], {"kind": "raw"}),
    "min-p": (["temperature", "min_p"], {"kind": "filtered", "mode": "high"}),
    "greedy": (["top_p"], {"kind": "filtered", "top_k": 1}),
    "small k": (["temperature", "top_p", "min_p", "bitmask"], {"kind": "filtered", "top_k": 20}),
    "small k, tempered": (["temperature"], {"kind": "tempered", "top_k": 9}),
    "any settings": (["temperature", "top_k", "top_p", "min_p", "bitmask"], {"kind": "filtered"}),
}


@pytest.mark.parametrize("way", WAYS)
def test_hard_rows(implementation, way):
    traced, constants = WAYS[way]
    logits, filters = hard_batch(np.random.default_rng(0), 121)
    filters = {name: filters[name] for name in traced}

    def report(words, logits, **options):
        options |= {"top_n": 260, **constants, "implementation": implementation}
        return sample_with_logprobs(words, Logits(logits, vocab_size=740), **options)

    result, collectives = run(split_over_model(report), key(0), logits, filters)
    final = oracle.final_logits(logits, vocab_size=740)
    rows, counts = (
        oracle.rows(final, **{"top_k": constants.get("top_k", 0)} | filters),
        np.array(result.num_kept),
    )
    for at, (row, count) in enumerate(zip(rows, counts, strict=True)):
        assert row.allows_keeping(count) if row.valid else count == 0, at
    noise = support.gumbel(key(0), logits.shape, constants.get("mode"))
    support.check_tokens(result.token, rows, counts, noise)
    support.check_logprobs(result, rows, counts, constants["kind"])
    assert len(collectives) <= 3


@pytest.mark.parametrize(
    ("rows", "options", "most", "only_summaries"),
    [
        (8, {}, 1, True),
        (1, {"min_p": 0.05}, 2, True),
        (8, {"top_k": 50, "top_p": 0.9}, 1, True),
        (16, {"top_p": 0.9}, 2, False),
        (1, {"mode": "cdf"}, 2, False),
    ],
    ids=str,
)
def test_what_sample_exchanges(implementation, rows, options, most, only_summaries):
    logits = normal(rows, 2**15)
    draw = functools.partial(sample, **options, implementation=implementation)
    tokens, collectives = run(split_over_model(draw, 8), key(0), logits, {})
    assert_same(tokens, draw(key(0), logits))
    assert len(collectives) <= most
    received = sum(collective.elements for collective in collectives)
    assert received < (0.05 * logits.size if only_summaries else 1.01 * max(rows // 8, 1) * 2**15)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.9}], ids=str)
def test_many_draws_under_vmap_beside_a_sharded_batch(implementation, options):
    words, logits = keys(0, 6), normal(6, 304)
    draw = functools.partial(sample, **options, implementation=implementation)
    mapped = jax.shard_map(
        jax.vmap(functools.partial(draw, vocab_axis="model", shape=(5,))),
        mesh=make_mesh(data=2, model=4),
        in_specs=(P("data"), P("data", "model")),
        out_specs=P("data"),
    )
    assert_same(jax.jit(mapped)(words, logits), np.array(draw(words, logits, shape=(5, 6))).T)


@pytest.mark.parametrize(("kind", "rows"), [(AxisType.Auto, 8), (AxisType.Explicit, 6)])
def test_drawing_without_shard_map(implementation, kind, rows):
    target, drafter = normal(rows, 3, 304), normal(rows, 2, 296, seed=1)
    draft, allowed = np.int32(target[:, :2].argmax(-1)), np.int32([[[3, 100, 200, 300]]])

    def draws(words, target, drafter, **options):
        options |= {"implementation": implementation}
        logits = Logits(target, soft_cap=9, allowed=allowed)
        return (
            sample_with_logprobs(words, logits, kind="raw", **options),
            sample(words, target, top_p=0.9, **options),
            verify_draft(words, target, draft, drafter, top_k=9, **options),
        )

    expected = jax.jit(draws)(key(0), target, drafter)
    named = functools.partial(draws, vocab_axis="model" if kind == AxisType.Auto else None)
    words = key(0)
    with jax.set_mesh(make_mesh(kind, data=2, model=4)):
        sharded = jax.device_put((target, drafter), P("data", None, "model"))
        results, collectives = run(named, words, *sharded)
    assert_agree(results, expected)
    assert max(collective.elements for collective in collectives) <= 1.5 * target.size / 8


def test_verify_draft_takes_three_collectives(implementation):
    target, drafter = normal(5, 3, 304), normal(5, 2, 304, seed=1)
    verify = functools.partial(verify_draft, top_p=0.9, implementation=implementation)
    given = key(0), target, np.int32(target[:, :2].argmax(-1)), drafter
    split = jax.shard_map(
        functools.partial(verify, vocab_axis="model"),
        mesh=make_mesh(model=4),
        in_specs=(P(), P(None, None, "model"), P(), P(None, None, "model")),
        out_specs=P(),
    )
    result, collectives = run(split, *given)
    assert_same(result, verify(*given))
    assert len(collectives) <= 3


def test_a_vocabulary_that_the_axis_does_not_divide(implementation):
    words, logits = key(0), normal(3, 301)
    with jax.set_mesh(make_mesh(model=4)), pytest.raises(ValueError, match="must divide V = 301"):
        sample(words, logits, vocab_axis="model", implementation=implementation)


@pytest.mark.parametrize("kind", ["tempered", "filtered"])
def test_scores_of_hard_rows(implementation, kind):
    rng = np.random.default_rng(1)
    logits, filters = hard_batch(rng, 61)
    tokens = rng.integers(-20, 1020, (61, 20), np.int32)
    filters |= {"top_p": np.ones(61, np.float32), "min_p": np.zeros(61, np.float32)}

    def scores(tokens, logits, **options):
        options |= {"kind": kind, "top_n": 5, "implementation": implementation}
        return score(Logits(logits, vocab_size=740), tokens, **options)

    result = jax.jit(split_over_model(scores))(tokens, logits, filters)
    rows = oracle.rows(oracle.final_logits(logits, vocab_size=740), **filters)
    support.check_scores(result, tokens, rows, [None] * 61, kind)


def training_step(arrays, tokens, bitmask, **options):
    def loss(arrays):
        logits = Logits(**arrays, vocab_size=1000)
        result = score(logits, tokens, temperature=0.7, top_k=600, bitmask=bitmask, **options)
        finite = jnp.where(result.logprob > -jnp.inf, result.logprob, 0)
        return finite.sum() + 0.5 * result.entropy.sum(), result.rank

    return jax.value_and_grad(loss, has_aux=True)(arrays)


@pytest.mark.parametrize(
    ("axes", "vocab_axis", "kind"),
    [
        (AxisType.Auto, None, "tempered"),
        (AxisType.Auto, "model", "raw"),
        (AxisType.Explicit, None, "tempered"),
        (AxisType.Explicit, None, "filtered"),
    ],
)
@pytest.mark.parametrize("with_head", [False, True])
def test_a_training_step_keeps_the_vocabulary_split(
    implementation, with_head, axes, vocab_axis, kind
):
    # Multiples of 1/8, whose products sum exactly in any order.
    hidden, head = np.round(normal(128, 8)) / 8, np.round(normal(8, 1024, seed=1, scale=9)) / 8
    arrays = {"values": hidden, "head": head} if with_head else {"values": hidden @ head}
    specs = (
        {"values": P("data"), "head": P(None, "model")}
        if with_head
        else {"values": P("data", "model")}
    )
    rng = np.random.default_rng(0)
    tokens, bitmask = rng.integers(-9, 999, 128, np.int32), oracle.pack(rng.random(1024) < 0.9)
    step = functools.partial(training_step, kind=kind, implementation=implementation)
    expected = jax.device_get(jax.jit(step)(arrays, tokens, bitmask))

    with jax.set_mesh(make_mesh(axes, data=2, model=4)):
        given = jax.device_put((arrays, tokens, bitmask), (specs, P("data"), P()))
        results, collectives = run(functools.partial(step, vocab_axis=vocab_axis), *given)
    for name, gradient in results[1].items():
        assert gradient.sharding.is_equivalent_to(given[0][name].sharding, 2)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(close, jax.device_get(results), expected)
    if kind != "filtered":
        assert {collective.kind for collective in collectives} == {"all-reduce"}
        assert max(collective.elements for collective in collectives) < 128 * 1024 / 16


@pytest.mark.parametrize("check_vma", [False, True])
def test_a_heads_gradients_inside_shard_map(implementation, check_vma):
    hidden, head, tokens = (
        normal(6, 8, scale=1),
        normal(8, 64, seed=1, scale=1),
        np.arange(0, 60, 10),
    )

    def logprobs(hidden, head, vocab_axis=None):
        options = {"kind": "raw", "vocab_axis": vocab_axis, "implementation": implementation}
        return score(Logits(hidden, head=head), tokens, **options).logprob

    split = jax.shard_map(
        functools.partial(logprobs, vocab_axis="model"),
        mesh=make_mesh(model=4),
        in_specs=(P(), P(None, "model")),
        out_specs=P(),
        check_vma=check_vma,
    )
    gradients = [jax.grad(lambda *x, f=f: f(*x).sum(), (0, 1)) for f in (split, logprobs)]
    assert_agree(*(jax.jit(gradient)(hidden, head) for gradient in gradients))
