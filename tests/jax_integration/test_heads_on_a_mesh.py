"""Losses from a sharded head: the same gradients, for about three heads' worth of exchange."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import meshes, normal

import jax_sample
from jax_sample import Logits, score, sum_loss

pytestmark = pytest.mark.usefixtures("_on_the_cpu")

BATCH, FEATURES, VOCAB = (4, 1200), 8, 2048
# The specs of the rows and of the table.
LAYOUTS = {
    "batch": (P(("data", "model")), P()),
    "vocabulary": (P("data"), P("model")),
    "fsdp on features": (P("data"), P("model", "data")),
    "an unused axis": (P("data"), P()),
    "fsdp on tokens": (P(("data", "model")), P(("data", "model"))),
}


@functools.cache
def inputs():
    rng = np.random.default_rng(0)
    where = rng.random(BATCH) < 0.7
    where[:2] = False  # Some devices have no row that counts.
    hidden = np.where(where[..., None], normal(*BATCH, FEATURES, scale=1), np.nan)
    table, weight = normal(VOCAB, FEATURES, scale=0.3), np.float32([0.7, 0.1])
    return hidden, table, weight, rng.integers(0, VOCAB, BATCH), where


def by_sum_loss(hidden, table, weight, tokens, where, **options):
    def loss(logits, tokens):
        found = score(logits, tokens, kind="raw", **options)
        return (weight[0] * found.entropy - found.logprob), found.rank

    return sum_loss(loss, Logits(hidden, embedding=table), tokens, where=where, has_aux=True)


def by_score(hidden, table, weight, tokens, where, **options):
    logits, options = Logits(hidden, embedding=table), {"kind": "tempered"} | options
    found = score(logits, tokens, where=where, temperature=weight[0], **options)
    return (found.logsumexp - found.logprob - found.mean_logprob).sum(), found.rank


def by_divergence(hidden, table, weight, tokens, where, **options):
    hidden = jnp.where(where[..., None], hidden, 0)
    sides = Logits(hidden, embedding=table), Logits(weight[0] * hidden, head=table.T)
    return jax_sample.kl_divergence(*sides, **options).sum(), tokens


def step(loss, **options):
    return jax.value_and_grad(functools.partial(loss, **options), (0, 1, 2), has_aux=True)


@functools.cache
def on_one_device(loss):
    return jax.device_get(jax.jit(step(loss))(*inputs()))


def check(loss, got):
    for a, b in zip(*map(jax.tree.leaves, (jax.device_get(got), on_one_device(loss))), strict=True):
        tolerance = 2e-5 * np.abs(b).max() if b.dtype.kind == "f" else 1
        np.testing.assert_allclose(a, b, atol=tolerance)


def placed(mesh, layout):
    rows, table = (NamedSharding(mesh, spec) for spec in LAYOUTS[layout])
    return jax.device_put(inputs(), (rows, table, NamedSharding(mesh, P()), rows, rows))


def large_collectives(compiled):
    """The kind and shape of those of at least a quarter of a head, and whether it is in a loop."""
    found = []
    for line in compiled.as_text().splitlines():
        if match := meshes.COLLECTIVE.search(line):
            shapes = [[*map(int, x.split(","))] for x in re.findall(r"\[([\d,]+)\]", match[1])]
            found += [(match[2], shape, "while/body" in line) for shape in shapes]
    return [x for x in found if np.prod(x[1]) >= VOCAB * FEATURES / 4]


@pytest.mark.parametrize(
    ("loss", "kind", "layout", "options"),
    [
        *((by_sum_loss, "Explicit", layout, {}) for layout in LAYOUTS),
        (by_sum_loss, "Auto", "fsdp on tokens", {}),
        (by_sum_loss, "Auto", "vocabulary", {}),
        (by_sum_loss, "Auto", "fsdp on features", {"vocab_axis": "model"}),
        (by_score, "Explicit", "fsdp on features", {}),
        (by_score, "Explicit", "an unused axis", {}),
        (by_score, "Explicit", "fsdp on tokens", {"kind": "filtered"}),
        (by_score, "Auto", "fsdp on features", {"kind": "filtered"}),
        (by_score, "Auto", "vocabulary", {"vocab_axis": "model"}),
        (by_divergence, "Explicit", "vocabulary", {}),
        (by_divergence, "Auto", "batch", {}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_step(loss, kind, layout, options):
    mesh = meshes.make_mesh(getattr(AxisType, kind), data=2, model=2)
    given = placed(mesh, layout)
    with jax.set_mesh(mesh) if "features" in layout or options else contextlib.nullcontext():
        compiled = jax.jit(step(loss, **options)).lower(*given).compile()
    check(loss, compiled(*given))

    collectives = large_collectives(compiled)
    assert not any(in_loop for *_, in_loop in collectives)
    heads = sum(np.prod(shape) for _, shape, _ in collectives if BATCH[1] not in shape)
    assert heads <= 3 * VOCAB * FEATURES * (2 if loss is by_divergence else 1)
    # Devices that share rows add up their gradient, and nothing else about the rows travels.
    shares_rows = LAYOUTS[layout][0] == P("data") and any(LAYOUTS[layout][1])
    of_rows = [shape for _, shape, _ in collectives if BATCH[1] in shape]
    assert all(shares_rows and shape[0] == BATCH[0] // 2 for shape in of_rows)
    if options.get("vocab_axis") or (kind == "Explicit" and shares_rows):
        assert not any(VOCAB in shape for _, shape, _ in collectives)


@pytest.mark.parametrize("loss", [by_sum_loss, by_score, by_divergence])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(loss, check_vma):
    def on_shards(*arguments):
        total, aux = loss(*arguments, vocab_axis="model")
        # Each device's total has a weight of its own.
        weight = jnp.where(arguments[-1].any(), 1.0, 0.0 if loss is by_sum_loss else 1.0)
        return jax.lax.psum(weight * total, "data"), aux

    mesh, rows = meshes.make_mesh(data=2, model=2), P("data")
    specs = {"in_specs": (rows, P("model"), P(), rows, rows), "out_specs": (P(), rows)}
    whole = jax.shard_map(on_shards, mesh=mesh, **specs, check_vma=check_vma)
    check(loss, jax.jit(step(whole))(*inputs()))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_loss_may_close_over_a_sharded_array(kind):
    def total(hidden, table, weight, tokens, where, gathers=False):
        weight = jax.reshard(weight, P()) if gathers else weight

        def loss(logits):
            return jnp.tanh(logits.array()[:, 0] * weight.sum())

        return sum_loss(loss, Logits(hidden, embedding=table), where=where), tokens

    mesh = meshes.make_mesh(getattr(AxisType, kind), data=2, model=2)
    given = list(placed(mesh, "batch"))
    given[2] = jax.device_put(given[2], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        got = jax.jit(step(total, gathers=kind == "Explicit"))(*given)
        if kind == "Explicit":
            with pytest.raises(ValueError, match=r"closes over float32\[2@data\].*jax.reshard"):
                jax.jit(step(total))(*given)
    check(total, got)


def test_whole_logits_are_not_taken_for_a_shard():
    of_shard = functools.partial(score, kind="raw", vocab_axis="model")
    whole = jax.shard_map(of_shard, mesh=meshes.make_mesh(model=2), in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="vocab_axis is 'model', but the logits are the same"):
        jax.jit(whole)(normal(2, 8))


def test_the_gradient_of_several_tokens_a_row_on_two_automatic_axes():
    def total(logits, **options):
        return score(logits, np.int32([[1, 1], [7, 3]] * 2), kind="raw", **options).logprob.sum()

    mesh, logits = meshes.make_mesh(data=2, model=2), normal(4, 8)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(logits, P("data", "model"))
        got = jax.jit(jax.grad(functools.partial(total, vocab_axis="model")))(sharded)
    meshes.assert_agree(got, jax.grad(total)(logits))
