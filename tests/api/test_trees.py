"""`verify_tree`, against a plain loop of `sample`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same, key, keys, meshes, normal

import jax_sample
from jax_sample import Logits, Penalties, verify_draft_with_logprobs, verify_tree

TREES, NODES = 8, 21
AMOUNTS = {"repetition": 1.3, "frequency": 0.2}
SERVER = {
    "temperature": np.float32([0, 1, 0.7, 1, 1, 2, 1, 1]),
    "top_k": np.int32([0, 0, 5, 0, 0, 3, 0, 0]),
    "top_p": np.float32([1, 1, 0.9, 0.8, 1, 1, 1, 0.5]),
}


def forest(vocab, dtype=np.float32):
    """Rows with three likely tokens, and trees whose nodes try those, some of them twice."""
    rng = np.random.default_rng(0)
    logits = normal(TREES, NODES, vocab, scale=1)
    logits[..., [1, vocab // 2, vocab - 1]] += 14
    parents = np.maximum(np.arange(NODES) - rng.integers(1, 9, (TREES, NODES)), 0)
    parents[:, 11] = -1
    return logits.astype(dtype), rng.choice([1, vocab // 2, vocab - 1], (TREES, NODES)), parents


def by_a_loop(words, logits, tokens, parents, history, **options):
    """Each step draws at one node of every tree. A tree that has stopped draws in vain."""
    trees, node, is_live = np.arange(TREES), np.zeros(TREES, int), np.ones(TREES, bool)
    path, steps = np.full((TREES, NODES), -1), []
    for depth in range(NODES):
        rows = logits[trees, node]
        if history is not None:
            rows = Logits(rows, penalties=Penalties(np.concatenate([history, path], -1), **AMOUNTS))
        drawn = jax.device_get(jax_sample.sample_with_logprobs(words[trees, node], rows, **options))
        fields = drawn._asdict() | {"tokens": drawn.token, "nodes": node}
        steps.append(
            {n: np.where(is_live, x.T, -(x.dtype.kind == "i")).T for n, x in fields.items()}
        )
        is_child = (parents == node[:, None]) & (tokens == drawn.token[:, None])
        is_child[:, 0] = False
        is_live &= is_child.any(-1)
        node, path[:, depth] = is_child.argmax(-1), drawn.token
    return {name: np.stack([step[name] for step in steps], 1) for name in steps[0]}


@pytest.mark.parametrize(
    ("vocab", "dtype", "is_penalised", "options"),
    [
        (9, np.float32, True, {"kind": "raw", **SERVER}),
        (40_001, jnp.bfloat16, False, {"kind": "filtered", **SERVER}),
        (5000, jnp.bfloat16, True, {"kind": "tempered", "mode": "cdf", **SERVER}),
        (5000, np.float16, False, {"kind": "raw"}),
    ],
)
def test_against_a_loop_of_sample(route, vocab, dtype, is_penalised, options):
    (logits, tokens, parents), words = forest(vocab, dtype), keys(0, TREES, NODES)
    history = np.ones((TREES, 2), int) if is_penalised else None
    options = options | {"top_n": 2, "implementation": route}
    wanted = by_a_loop(words, logits, tokens, parents, history, **options)
    assert wanted["nodes"][:, 2].max() > 0

    # No result may depend on a row that the walk does not reach.
    is_reached = (wanted["nodes"][..., None] == np.arange(NODES)).any(1)
    target = np.where(is_reached[..., None], logits, dtype(np.nan))
    if is_penalised:
        target = Logits(target, penalties=Penalties(history, **AMOUNTS))
    got = verify_tree(words, target, tokens, parents, **options)
    assert_same(got.num_accepted, (wanted["tokens"] >= 0).sum(-1) - 1)
    for name in ("tokens", "nodes", "logprob", "top_tokens", "top_logprobs"):
        assert_close(getattr(got, name), wanted[name], err_msg=name)


def test_penalties_count_the_whole_of_a_long_path(implementation):
    nodes = np.arange(1000)
    logits = np.broadcast_to(-np.float32(nodes), (len(nodes), len(nodes)))
    target = Logits(logits, penalties=Penalties(np.int32([-1]), presence=2000))
    links = nodes - 1, nodes - 1
    got = verify_tree(key(0), target, *links, temperature=0, implementation=implementation)
    assert_same(got.tokens, nodes)


def test_one_key_is_taken_as_sample_takes_it(implementation):
    logits, tokens, parents = forest(30)
    got = jax.device_get(
        verify_tree(key(0), logits, tokens, parents[0], implementation=implementation)
    )
    everywhere = support.categorical(key(0), logits)
    assert_same(
        got.tokens, np.where(got.nodes >= 0, np.take_along_axis(everywhere, got.nodes, 1), -1)
    )


def test_a_seeded_text_is_the_same_with_any_draft_and_with_none():
    table, words, length = normal(6, 6, scale=1.5), keys(3, 40), 30

    def generate(parents, guess):
        depths, text, steps = [0], [0], 0
        for parent in parents[1:]:
            depths.append(depths[parent] + 1)
        while len(text) <= length:
            tokens = np.array([text[-1], *(guess(node) for node in range(1, len(parents)))])
            given = words[len(text) + np.array(depths)], table[tokens], tokens, parents
            found = verify_tree(*given, temperature=0.8, top_p=0.9)
            text, steps = text + found.tokens[: found.num_accepted + 1].tolist(), steps + 1
        return text[: length + 1], steps

    plain = [0]
    for at in range(1, length + 1):
        plain.append(
            int(jax_sample.sample(words[at], table[plain[-1]], temperature=0.8, top_p=0.9))
        )
    assert generate([-1], None) == (plain, length)
    assert generate([-1, 0, 1, 2], lambda node: node)[0] == plain
    assert generate((np.arange(43) - 1) // 6, lambda node: node % 6) == (plain, length // 3)


def test_bad_parents_and_rows_spoil_only_their_own_sequence(implementation):
    logits, tokens, parents = forest(30)
    verify = functools.partial(verify_tree, key(0), top_n=1, implementation=implementation)
    wanted = jax.device_get(verify(logits, tokens, parents))
    parents[0, 20], parents[1, 5], parents[2, 7], parents[3, 1] = 20, 2**40, -2, NODES
    parents[4:, 0], tokens[4:, 0] = 99, -7  # The root's are ignored.
    logits[4, wanted.nodes[4].max()] = np.nan
    got = jax.device_get(verify(logits, tokens, parents))
    assert_same(*jax.tree.map(lambda x: x[5:], (got, wanted)))
    for name, field in vars(got).items():
        assert_same(field[:5], np.nan if "logprob" in name else -1)


def test_the_gradient_reaches_only_the_path():
    (logits, tokens, parents), words = forest(30), key(0)

    def total(logits):
        found = verify_tree(words, logits, tokens, parents)
        return found.logprob.sum(), found

    gradient, found = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(logits))
    labels = np.full((TREES, NODES + 1), -1)
    labels[np.arange(TREES)[:, None], found.nodes] = found.tokens
    wanted = jax.grad(lambda x: jax_sample.score(x, labels[:, :-1], kind="raw").logprob.sum())
    assert_close(gradient, wanted(logits))


def both_steps(words, logits, tokens, parents, **options):
    target = Logits(logits, penalties=Penalties(tokens[:, :3], **AMOUNTS))
    options |= {"top_p": 0.9, "kind": "tempered", "top_n": 2}
    chain = {"method": "block", "draft_vocab": np.arange(31, -1, -2)}
    return (
        verify_tree(words, target, tokens, parents, **options),
        verify_draft_with_logprobs(
            words, target, tokens[:, 1:], logits[:, :-1, ::-2], **chain, **options
        ),
    )


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize(
    ("kind", "spec", "options"),
    [
        (AxisType.Auto, P("data"), {}),
        (AxisType.Explicit, P("data"), {"implementation": "xla"}),
        (AxisType.Auto, P("data", None, "model"), {"vocab_axis": "model"}),
    ],
)
def test_on_a_mesh(kind, spec, options):
    logits, *lists = forest(32)
    wanted, mesh = both_steps(key(0), logits, *lists), meshes.make_mesh(kind, data=2, model=2)
    given = (
        jax.device_put(logits, NamedSharding(mesh, spec)),
        *jax.device_put(lists, NamedSharding(mesh, P("data"))),
    )
    words = key(0)
    with jax.set_mesh(mesh):
        got, collectives = meshes.run(functools.partial(both_steps, words, **options), *given)
    meshes.assert_agree(got, wanted)
    assert bool(collectives) == ("vocab_axis" in options)


@pytest.mark.parametrize("nodes", ["_", "n + 2"])
def test_export(nodes):
    given = key(0), *(x if x.dtype == np.float32 else np.int32(x) for x in forest(32))
    specs = (None, f"b, {nodes}, _", f"b, {nodes}", f"b, {nodes}")
    shapes = jax.export.symbolic_args_specs(given, specs)
    exported = jax.export.export(jax.jit(both_steps), disabled_checks=jax_sample.export_checks())(
        *shapes
    )
    meshes.assert_agree(
        jax.export.deserialize(exported.serialize()).call(*given), both_steps(*given)
    )


def test_under_vmap(implementation):
    words, given = keys(0, TREES), forest(30)
    verify = functools.partial(verify_tree, top_k=4, implementation=implementation)
    each = [verify(*(x[at] for x in (words, *given))) for at in range(TREES)]
    meshes.assert_agree(
        jax.vmap(verify)(words, *given), jax.tree.map(lambda *x: np.stack(x), *each)
    )


@pytest.mark.parametrize(
    ("tokens", "parents", "message"),
    [([1, 2], [0, 0, 0], "draft_tokens has shape"), ([1, 2, 3], [0, 0], "have 3 nodes")],
)
def test_a_bad_shape_is_named(tokens, parents, message):
    with pytest.raises(ValueError, match=message):
        verify_tree(key(0), normal(3, 9), tokens, parents)
