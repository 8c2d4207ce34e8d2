"""Every result against the float64 oracle and `jax.random.categorical`."""

import itertools

import hypothesis
import hypothesis.extra.numpy
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import (
    DTYPES,
    KINDS,
    MODELS,
    MODES,
    assert_same,
    categorical,
    key,
    keys,
    normal,
    oracle,
)

from jax_sample import Logits, filter_logits, sample, score


def check_mixed_batch(
    seed,
    count,
    vocab,
    dtype,
    implementation,
    *,
    kind,
    masked=False,
    key_for_each_row=False,
    temperature_last=False,
    mode="low",
):
    rng = np.random.default_rng(seed)
    logits = support.hard_rows(rng, count, vocab, dtype)
    filters = support.mixed_filters(rng, count, vocab)
    filters["temperature"][0], filters["top_p"][1], filters["min_p"][2] = -1, np.nan, 1.5
    if masked:
        filters["bitmask"] = support.random_bitmask(rng, count, vocab)
    filters["temperature_last"] = temperature_last
    words = keys(seed, count) if key_for_each_row else key(seed)
    rows, counts = support.check_everything(logits, filters, implementation, words, mode, kind)
    tokens = rng.integers(-1, vocab + 1, (count, 3), np.int32)
    tokens[:, 0] = np.argsort(-np.float32(logits))[:, min(2, vocab - 1)]
    options = {**support.traced(filters), "implementation": implementation}
    support.check_scores(score(logits, tokens, kind=kind, **options), tokens, rows, counts, kind)
    filters = {name: filters[name] for name in ("temperature", "top_k", "top_p")}
    random_val = np.where(rng.random(count) < 0.2, rng.integers(2, size=count), rng.random(count))
    support.check_random_sample(logits, np.float32(random_val), filters, implementation)


VARIANTS = {
    "plain": {},
    "masked-high-noise": {"masked": True, "mode": "high"},
    "temperature-last": {"temperature_last": True},
    "masked-cdf": {"masked": True, "mode": "cdf"},
}
REPORTS = {
    "raw": {"kind": "raw"},
    "tempered-own-keys": {"kind": "tempered", "key_for_each_row": True},
    "filtered": {"kind": "filtered"},
}


@pytest.mark.parametrize(
    ("seed", "vocab", "dtype", "variant", "report"),
    [
        (0, 1, jnp.float32, "plain", "raw"),
        (1, 7, jnp.bfloat16, "masked-high-noise", "tempered-own-keys"),
        (2, 33, jnp.float16, "temperature-last", "filtered"),
        (3, 1000, jnp.float32, "masked-cdf", "raw"),
        (4, 5003, jnp.bfloat16, "plain", "tempered-own-keys"),
        (5, 5003, jnp.float16, "masked-high-noise", "filtered"),
        (6, 20011, jnp.float32, "temperature-last", "raw"),
    ],
)
def test_hard_rows_under_mixed_settings(route, seed, vocab, dtype, variant, report):
    count = 400 if vocab < 2000 else 150
    check_mixed_batch(seed, count, vocab, dtype, route, **VARIANTS[variant], **REPORTS[report])


@pytest.mark.slow
@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("count", "vocab"), [(5000, 37), (3000, 701), (500, 6007), (40, 70001)])
def test_sweep(native, count, vocab, variant, report):
    """102,480 rows for each native implementation. Each case has a row length of its own."""
    case = list(itertools.product(VARIANTS, REPORTS)).index((variant, report))
    vocab, dtype = vocab + case, DTYPES[case // len(VARIANTS)]
    check_mixed_batch(vocab, count, vocab, dtype, native, **VARIANTS[variant], **REPORTS[report])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("model", MODELS)
def test_real_rows_in_a_scan(route, model, dtype):
    logits, steps = support.real_logits(model, dtype), keys(1, 3)

    @jax.jit
    def decode(logits):
        def step(_, words):
            return None, {
                n: sample(words, logits, **m, implementation=route) for n, m in MODES.items()
            }

        return jax.lax.scan(step, None, steps)[1]

    for name, tokens in decode(logits).items():
        filtered = np.array(filter_logits(logits, **MODES[name], implementation=route))
        support.check_filtered(filtered, oracle.rows(logits, **MODES[name]))
        assert_same(tokens, np.stack([categorical(words, filtered) for words in steps]))


@pytest.mark.parametrize("mode", ["low", "high"])
@pytest.mark.parametrize("top_p", [None, 0.3, 0.95])
def test_many_draws_from_long_tailed_rows(route, mode, top_p):
    """Many keys, because the shortcuts of the draw go wrong only when a light token wins."""
    logits = np.stack(
        [normal(9001, scale=2), np.round(normal(9001, scale=2.5)), normal(9001, scale=1)]
    )
    logits[2, 17] = 12
    options = {"top_p": top_p, "implementation": route}
    tokens = sample(key(2), logits, shape=(300, 3), mode=mode, **options)
    filtered = np.array(filter_logits(logits, **options))
    assert_same(tokens, categorical(key(2), filtered, shape=(300, 3), mode=mode))


@pytest.mark.parametrize("temperature_last", [False, True])
@pytest.mark.parametrize("soft_cap", [None, 4.0])
@pytest.mark.parametrize("top_k", ["traced", 5, 70])
def test_draws_that_share_one_selection(implementation, soft_cap, temperature_last, top_k):
    """From 1,024 draws of a short row or under a small k, the filters are applied only once."""
    rng, shape = np.random.default_rng(0), (1024, 12)
    logits = Logits(support.hard_rows(rng, 12, 75), soft_cap=soft_cap, bias=([3], [2.0]))
    options = support.mixed_filters(rng, 12, 75) | {"bitmask": support.random_bitmask(rng, 12, 75)}
    options["top_p"][1] = np.nan
    options = support.traced(options) | {
        "temperature_last": temperature_last,
        "implementation": implementation,
    }
    if top_k != "traced":
        options["top_k"] = top_k
    filtered = np.array(filter_logits(logits, **options))
    is_valid = ~np.isnan(filtered).any(-1)
    expected = np.where(is_valid, categorical(key(2), filtered, shape=shape), -1)
    assert 0 < is_valid.sum() < 12
    assert_same(sample(key(2), logits, shape=shape, **options), expected)


@pytest.mark.parametrize("top_k", [2, 50, 1024, 1025, 4000])
def test_constant_top_k(route, top_k):
    logits = support.hard_rows(np.random.default_rng(top_k), 40, 5003)
    filters = {"top_k": top_k, "top_p": 0.9}
    rows = oracle.rows(logits, **filters)
    counts = support.check_filtered(filter_logits(logits, **filters, implementation=route), rows)
    tokens = sample(key(0), logits, **filters, implementation=route)
    support.check_tokens(tokens, rows, counts, support.gumbel(key(0), logits.shape))


def test_a_nucleus_of_100000_tokens(implementation):
    logits = np.stack([normal(150001, scale=0.5), np.zeros(150001, np.float32)])
    counts = support.check_filtered(
        filter_logits(logits, top_p=0.9, implementation=implementation),
        oracle.rows(logits, top_p=0.9),
    )
    assert min(counts) > 100_000


def floats(*bounds):
    return st.floats(*bounds, width=32, allow_subnormal=False)


# Differences of logits under 1e-30 are subnormal, which the contract lets count as zero.
any_logit = floats().filter(lambda x: not 0 < abs(x) < 1e-30)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    logits=hypothesis.extra.numpy.arrays(
        np.float32, (2, 19), elements=floats(-8, 8).map(round) | any_logit
    ),
    temperature=floats(0, 4) | floats(0),
    top_k=st.integers(-1, 20),
    top_p=floats(0, 1),
    min_p=st.just(0) | floats(0, 1),
    seed=st.integers(0, 2**31 - 1),
)
def test_any_floats(implementation, logits, temperature, top_k, top_p, min_p, seed):
    filters = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    filters = {name: np.float32(value) for name, value in filters.items()} | {
        "top_k": np.int32(top_k)
    }
    support.check_everything(logits, filters, implementation, key(seed), kind=KINDS[seed % 3])


@pytest.mark.parametrize("mode", ["low", "high"])
@pytest.mark.parametrize(
    ("batch", "shape"),
    [((), None), ((), (5,)), ((2, 3), None), ((2, 3), (4, 2, 3)), ((1, 3), (2, 5, 3))],
)
def test_shape_is_categoricals(implementation, batch, shape, mode):
    logits = normal(*batch, 301, scale=1)
    tokens = sample(key(3), logits, shape=shape, mode=mode, implementation=implementation)
    assert tokens.dtype == jnp.int32
    assert_same(tokens, categorical(key(3), logits, shape=shape, mode=mode))


@pytest.mark.parametrize("mode", ["low", "high"])
def test_shape_with_a_key_for_each_row(implementation, mode):
    logits, words = normal(3, 301, scale=1), keys(4, 3)
    tokens = sample(words, logits, shape=(7, 3), mode=mode, implementation=implementation)
    assert_same(tokens, categorical(words, logits, shape=(7,), mode=mode).T)


def test_mode_follows_the_setting(implementation):
    logits = normal(64, 301, scale=1)
    jax.config.update("jax_high_dynamic_range_gumbel", True)
    try:
        tokens = sample(key(5), logits, implementation=implementation)
    finally:
        jax.config.update("jax_high_dynamic_range_gumbel", False)
    assert_same(tokens, categorical(key(5), logits, mode="high"))
    assert (np.array(tokens) != categorical(key(5), logits, mode="low")).any()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys(implementation, impl):
    logits = normal(16, 301, scale=1)
    for typed in (jax.random.key(6, impl=impl), jax.random.split(jax.random.key(6, impl=impl), 16)):
        words = np.array(jax.random.key_data(typed))
        assert_same(
            sample(typed, logits, implementation=implementation), categorical(words, logits)
        )


def test_the_stream_is_always_the_partitionable_one(implementation):
    logits, words = normal(16, 301, scale=1), key(7)
    with jax.threefry_partitionable(False):
        tokens = sample(words, logits, implementation=implementation)
    assert_same(tokens, categorical(words, logits))


def test_float64_counts_as_float32(implementation):
    logits = np.array([[1, 1 + 1e-12, 0], [1e300, 0, 1e301]])
    with jax.enable_x64():
        assert_same(
            sample(key(0), logits, top_k=1, implementation=implementation), np.array([0, 0])
        )
        assert filter_logits(logits, implementation=implementation).dtype == jnp.float32


@pytest.mark.parametrize("words", [0, 1, 3, 4, 9])
def test_tokens_past_a_short_bitmask_are_forbidden(route, words):
    logits, bitmask = normal(5, 101), np.full(words, -1, np.int32)
    filtered = filter_logits(logits, bitmask=bitmask, implementation=route)
    counts = support.check_filtered(filtered, oracle.rows(logits, bitmask=bitmask))
    assert counts == [min(32 * words, 101)] * 5


def test_settings_broadcast_along_any_axes(implementation):
    logits = normal(2, 3, 4, 50)
    small = {
        "temperature": np.float32([0.5, 2]).reshape(2, 1, 1),
        "top_k": np.arange(2, 10).reshape(2, 1, 4),
        "top_p": np.float32([0.5, 0.9, 1]).reshape(1, 3, 1),
        "bitmask": support.random_bitmask(np.random.default_rng(1), 4, 50).reshape(1, 1, 4, 2),
    }
    full = {
        n: np.broadcast_to(x, (2, 3, 4, *x.shape[3:])).reshape(24, *x.shape[3:])
        for n, x in small.items()
    }
    filtered = np.array(filter_logits(logits, **small, implementation=implementation))
    support.check_filtered(filtered.reshape(24, 50), oracle.rows(logits.reshape(24, 50), **full))
