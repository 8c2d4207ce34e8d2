"""`f(Logits(...))` is `f` of the final logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import KINDS, assert_close, assert_same, key, normal, oracle

from jax_sample import (
    Logits,
    export_checks,
    filter_logits,
    sample,
    sample_with_logprobs,
    score,
    verify_draft,
)
from jax_sample._spec.tuning import Tuning

ROWS, VOCAB = 12, 448  # A head this wide has three full slices and a narrower one.
RNG = np.random.default_rng(0)
FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}

# Multiples of 1/8, whose products sum exactly in any order.
HIDDEN = np.round(normal(ROWS, 8, scale=6)).astype(jnp.bfloat16) / 8
HEAD = np.round(normal(8, VOCAB, seed=1, scale=9)).astype(jnp.bfloat16) / 8
ALLOWED = RNG.integers(-20, VOCAB + 20, (ROWS, 40), np.int32)
ALLOWED[0], ALLOWED[1, 5:], ALLOWED[2] = -1, ALLOWED[1, 0], np.arange(100, 140)
TOKENS = np.concatenate([ALLOWED[:, :2], np.int32([[VOCAB - 1, 0]] * ROWS)], -1)

PADDED = normal(ROWS, VOCAB, scale=5, dtype=jnp.bfloat16)
PADDED[:, 400:], PADDED[3, ::2], PADDED[4, 9], PADDED[5, 7] = np.nan, -np.inf, np.inf, np.nan

FIELDS = {
    "capped-padded": {"values": PADDED, "soft_cap": 12, "vocab_size": 400},
    "allowed": {"values": PADDED[:, ::-1], "allowed": ALLOWED},
    "head": {"values": HIDDEN, "head": HEAD, "dtype": jnp.bfloat16},
    "everything": {
        "values": HIDDEN,
        "head": HEAD,
        "dtype": jnp.float32,
        "soft_cap": 12,
        "vocab_size": 400,
        "allowed": ALLOWED,
    },
}


def seen_by(kind, fields):
    return oracle.final_logits(**fields | ({"allowed": None} if kind == "raw" else {}))


def kept_counts(rows):
    return [row.num_kept() if row.valid else 0 for row in rows]


@pytest.mark.parametrize("case", FIELDS)
def test_array(case):
    array = Logits(**FIELDS[case]).array()
    assert array.dtype == jnp.float32
    assert_close(np.array(array), oracle.final_logits(**FIELDS[case]))


@pytest.mark.parametrize("case", ["capped-padded", "allowed", "everything"])
def test_sampling(route, case):
    logits, options = Logits(**FIELDS[case]), {**FILTERS, "implementation": route}
    rows = oracle.rows(oracle.final_logits(**FIELDS[case]), **FILTERS)
    counts = support.check_filtered(filter_logits(logits, **options), rows)
    result = sample_with_logprobs(key(0), logits, kind="filtered", top_n=VOCAB, **options)
    support.check_tokens(result.token, rows, counts, support.gumbel(key(0), (ROWS, VOCAB)))
    support.check_logprobs(result, rows, counts, "filtered")


@pytest.mark.parametrize("mode", ["low", "cdf"])
def test_long_rows_with_no_filter(route, mode):
    """A GPU takes these tile by tile, if nothing reads `num_kept`."""
    rng = np.random.default_rng(1)
    values = support.hard_rows(rng, 40, 9001, jnp.bfloat16).clip(-60, 60)
    values[:, 8001:] = np.nan
    fields = {"values": values, "soft_cap": 30, "vocab_size": 8001}
    filters = {"temperature": 0.9, "bitmask": support.random_bitmask(rng, 40, 9001)}
    options = {"kind": "tempered", **filters, "implementation": route}

    @jax.jit
    def draw_and_score(words, logits):
        token, logprob, *_ = sample_with_logprobs(words, logits, mode=mode, **options)
        tokens = jnp.stack([token, jnp.full_like(token, 8500)], -1)
        return tokens, logprob, score(logits, tokens, **options)

    tokens, logprob, scores = jax.device_get(draw_and_score(key(0), Logits(**fields)))
    rows, counts = oracle.rows(oracle.final_logits(**fields), **filters), [None] * 40
    if mode == "cdf":
        support.check_cdf_tokens(tokens[:, 0], rows, counts, support.cdf_uniform(key(0), (40,)))
    else:
        support.check_tokens(tokens[:, 0], rows, counts, support.gumbel(key(0), values.shape))
    support.check_scores(scores, tokens, rows, counts, "tempered")
    assert_close(logprob, np.where(tokens[:, 0] < 0, np.nan, scores.logprob[:, 0]))


def test_a_wide_head(implementation):
    """Its rows are long enough for a GPU's tiles."""
    head = np.round(normal(8, 70000, seed=1, scale=9)).astype(jnp.bfloat16) / 8
    fields, tokens = {"values": HIDDEN, "head": head, "dtype": jnp.bfloat16}, TOKENS * 150
    result = score(Logits(**fields), tokens, kind="raw", implementation=implementation)
    rows = oracle.rows(oracle.final_logits(**fields))
    support.check_scores(result, tokens, rows, [None] * ROWS, "raw")


def test_raw_log_probabilities_ignore_allowed_but_not_the_bitmask(implementation):
    values, bitmask = normal(ROWS, VOCAB), oracle.pack(np.arange(VOCAB - 40) % 3 > 0)
    logits = Logits(values, allowed=ALLOWED)
    options = {"bitmask": bitmask, "implementation": implementation}
    result = sample_with_logprobs(key(0), logits, kind="raw", top_n=3, **options)
    rows = oracle.rows(oracle.final_logits(values, allowed=ALLOWED), bitmask=bitmask)
    support.check_tokens(
        result.token, rows, kept_counts(rows), support.gumbel(key(0), values.shape)
    )
    support.check_logprobs(result, oracle.rows(values, bitmask=bitmask), kept_counts(rows), "raw")


@pytest.mark.parametrize("allowed", [np.zeros(0, np.int32), [7], np.int32([[7, 7]])], ids=str)
def test_one_list_for_all_rows(allowed):
    values = normal(ROWS, VOCAB)
    tokens = sample(key(0), Logits(values, allowed=allowed), temperature=0)
    assert_same(tokens, 7 if len(allowed) else values.argmax(-1))


def test_logits_that_a_cap_makes_equal_rank_by_index(implementation):
    logits = Logits(np.float32([0, 200, np.inf, 300, -np.inf]), soft_cap=2)
    filtered = filter_logits(logits, top_k=2, temperature=1e-9, implementation=implementation)
    assert_same(filtered, np.float32([-np.inf, 0, 0, -np.inf, -np.inf]))


def test_the_first_tokens_z_is_zero_under_a_cap(implementation):
    logits = Logits(normal(200, 9, scale=20), soft_cap=30)
    filtered = filter_logits(logits, temperature=1e-9, implementation=implementation)
    assert_same(np.array(filtered).max(-1), 0)


@pytest.mark.parametrize(
    ("case", "kind"),
    [("capped-padded", "filtered"), ("head", "tempered"), *(("everything", k) for k in KINDS)],
)
def test_scores_and_their_gradients(implementation, case, kind):
    fields, weights = FIELDS[case], (normal(*TOKENS.shape, scale=1), normal(ROWS, scale=1))
    arrays = {name: fields[name] for name in ("values", "head") if name in fields}
    in_slices = Tuning(implementation, least_slice_rows=4, most_slice_rows=4)
    options = {"kind": kind, "top_n": 140, **FILTERS, "implementation": in_slices}

    @functools.partial(jax.jit, static_argnums=0)
    def differentiate(is_stored, arrays):
        def scores(arrays):
            logits = Logits(
                **fields | arrays | ({"allowed": None} if is_stored and kind == "raw" else {})
            )
            result = score(logits.array() if is_stored else logits, TOKENS, **options)
            return (result.logprob, result.entropy), result

        _, backward, result = jax.vjp(scores, arrays, has_aux=True)
        return result, backward(weights)[0]

    result, gradients = jax.device_get(differentiate(False, arrays))
    rows = oracle.rows(seen_by(kind, fields), **FILTERS)
    support.check_scores(result, TOKENS, rows, kept_counts(rows), kind)
    for name, wanted in jax.device_get(differentiate(True, arrays))[1].items():
        assert gradients[name].dtype == jnp.bfloat16
        got, wanted = np.float32(gradients[name]), np.float32(wanted)
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, wanted, atol=0.01 * np.abs(wanted).max())


def test_a_heads_gradients_against_float64(implementation):
    hidden, head, tokens = np.float32(HIDDEN), np.float32(HEAD), TOKENS[:, 3] + np.arange(ROWS) * 30

    def loss(hidden, head):
        logits = Logits(hidden, head=head, soft_cap=12)
        result = score(logits, tokens, kind="raw", implementation=implementation)
        return result.logprob.sum() + result.entropy.sum()

    capped = oracle.final_logits(hidden, head, soft_cap=12)
    logprobs = np.array([oracle.log_softmax(row) for row in capped])
    p = np.exp(logprobs)
    entropy = -(p * logprobs).sum(-1, keepdims=True)
    of_logits = (np.eye(VOCAB)[tokens] - p - p * (logprobs + entropy)) * (1 - (capped / 12) ** 2)
    with jax.default_matmul_precision("highest"):
        got = jax.device_get(jax.jit(jax.grad(loss, (0, 1)))(hidden, head))
    jax.tree.map(assert_close, got, (of_logits @ head.T, hidden.T @ of_logits))


def head_loss(kind, hidden, head, tokens):
    options = {"kind": kind, "top_p": 0.9, "implementation": "fused"}
    return score(Logits(hidden, head=head), tokens, **options).logprob.sum()


@pytest.mark.parametrize("kind", ["tempered", "filtered"])
def test_a_heads_logits_never_exist_whole(kind):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8192, 16), (16, 32000))]
    step = jax.value_and_grad(functools.partial(head_loss, kind), (0, 1))
    assert support.scratch_bytes(step, *shapes, np.zeros(8192, np.int32)) < 0.3 * 4 * 8192 * 32000


def test_a_head_takes_four_matmuls_in_its_own_type():
    step = jax.value_and_grad(functools.partial(head_loss, "raw"), (0, 1))
    text = jax.jit(step).lower(HIDDEN.repeat(99, 0), HEAD, TOKENS[:, 0].repeat(99)).as_text()
    matmuls = [line.split(" : ")[-1] for line in text.splitlines() if "dot_general" in line]
    assert [types.split("->")[0].count("bf16") for types in matmuls] == [2] * 4


def test_a_head_under_vmap_and_export():
    loss = jax.grad(functools.partial(head_loss, "tempered"), (0, 1))
    given = np.float32(HIDDEN), np.float32(HEAD[:, :200]), TOKENS[:, 3]
    with jax.default_matmul_precision("highest"):
        of_hidden, of_head = jax.device_get(jax.jit(loss)(*given))
        each = jax.device_get(jax.jit(jax.vmap(loss, (0, None, 0)))(*given))
    jax.tree.map(assert_close, (each[0], each[1].sum(0)), (of_hidden, of_head))

    shapes = jax.export.symbolic_args_specs(given, ("rows, _", None, "rows"))
    checks = export_checks()
    for kind in ("tempered", "filtered"):
        value = jax.jit(functools.partial(head_loss, kind))
        exported = jax.export.export(value, disabled_checks=checks)(*shapes)
        assert_close(np.array(exported.call(*given)), np.array(value(*given)))


def test_a_cap_and_a_list_take_no_copy_of_the_row():
    def draw(words, values, allowed):
        logits = Logits(values, soft_cap=30, vocab_size=31999, allowed=allowed)
        return sample(words, logits, top_p=0.9, implementation="fused")

    values = jax.ShapeDtypeStruct((ROWS, 32000), jnp.bfloat16)
    assert support.scratch_bytes(draw, key(0), values, ALLOWED) < 0.5 * values.size


def test_verify_draft(implementation):
    hidden, allowed = HIDDEN.reshape(4, 3, 8), ALLOWED.reshape(4, 3, -1)
    target = Logits(hidden, head=HEAD, soft_cap=12, vocab_size=400, allowed=allowed)
    drafter = Logits(hidden[:, :2], head=HEAD[:, :420], soft_cap=9, allowed=allowed[:, :2])
    draft = np.array(sample(key(1), drafter, implementation=implementation))
    draft[0, 0] = 410

    def verify(target, drafter):
        def with_key(words):
            return verify_draft(
                words, target, draft, drafter, top_p=0.95, implementation=implementation
            )

        return jax.device_get(jax.jit(jax.vmap(with_key))(support.keys(0, 30)))

    got = verify(target, drafter)
    assert_same(got, verify(target.array(), drafter.array()))
    assert set(got.num_accepted.ravel()) >= {0, 2}
