"""Inputs on which public samplers have gone wrong."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_distributed, assert_same, key, keys, normal, oracle

from jax_sample import filter_logits, random_sample, sample, sample_with_logprobs
from jax_sample._spec.tuning import Tuning

INF, NAN = np.inf, np.nan
Q = np.log(np.float32([0.45, 0.25, 0.2, 0.1]))
ONLY_77 = np.where(np.arange(5003) == 77, 0, -INF).astype(np.float32)

# Logits, settings, and the probability of each token.
CASES = {
    "k = 2^31 - 1": (ONLY_77, {"top_k": 2**31 - 1}, ONLY_77 == 0),
    "k = 2^32 + 1": (Q, {"top_k": 2**32 + 1}, np.exp(Q)),
    "k = 2^70": (ONLY_77, {"top_k": 2**70}, ONLY_77 == 0),
    "k = 1 - 2^32": (Q, {"top_k": 1 - 2**32}, np.exp(Q)),
    "+inf under top-k": ([2, INF, 5], {"top_k": 2}, [0, 1, 0]),
    "+inf twice": ([INF, 9, INF], {"temperature": INF}, [1, 0, 1]),
    "infinite temperature": ([-INF, 3, -1e9, 5], {"temperature": INF}, [0, 1, 1, 1]),
    **{
        f"T = {t}": (np.float16([7, 12, 9, 1]), {"temperature": t}, [0, 1, 0, 0])
        for t in (1e-4, 2e-38, 1e-40)
    },
    **{
        f"p = {p}": (np.array([1, 3, 2], jnp.bfloat16), {"top_p": p}, [0, 1, 0])
        for p in (0, 1e-9, 1e-3)
    },
    "p = 1": (Q, {"top_p": 1}, np.exp(Q)),
    "weight exactly p": ([0, 0, 0, 0], {"top_p": 0.5}, [1, 1, 0, 0]),
    "top-k before top-p": (Q, {"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    "temperature before top-p": (Q, {"temperature": 0.5, "top_p": 0.6}, [1, 0, 0, 0]),
    "temperature last": (
        Q,
        {"temperature": 0.5, "top_p": 0.6, "temperature_last": True},
        [0.45**2, 0.25**2, 0, 0],
    ),
    "top-p before min-p": (Q, {"top_p": 0.6, "min_p": 0.5}, [0.45, 0.25, 0, 0]),
    "min-p of 1": ([3, 1, 3], {"min_p": 1}, [1, 0, 1]),
    **{f"k = {k}": ([0, np.log(3)], {"top_k": k}, [1, 3]) for k in (0, -1, 9)},
    "ties at k = 1": ([3, 7, 7, 7], {"top_k": 1}, [0, 1, 0, 0]),
    "ties at k = 2": ([3, 7, 7, 7], {"top_k": 2}, [0, 1, 1, 0]),
    "-0 ties with 0": ([-1, -0.0, 0, -0.0], {"top_k": 1}, [0, 1, 0, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_distribution(implementation, case):
    logits, settings, probabilities = CASES[case]
    logits = np.float32(logits) if isinstance(logits, list) else logits
    rows = np.broadcast_to(logits, (2000, len(logits)))  # Under `shape`, plain JAX would draw.
    tokens = sample(key(0), rows, **settings, implementation=implementation)
    assert_distributed(tokens, probabilities)


@pytest.mark.parametrize("top_k", [2**32 + 1, 2**31, 2**63 + 1])
def test_a_wide_traced_top_k_does_not_wrap(implementation, top_k):
    with jax.enable_x64():
        filtered = filter_logits(
            Q, top_k=jax.device_put(np.uint64(top_k)), implementation=implementation
        )
    assert np.isfinite(np.array(filtered)).all()


def test_heavy_tokens_in_a_large_vocabulary(implementation):
    logits, heavy = normal(8000, scale=1) - 12, [0, 31, 32, 2047, 2048, 7999]
    logits[heavy] = [1, 0.5, 0, 0, -0.5, -1]
    tokens = sample(key(1), logits, top_p=0.9, shape=(2000,), implementation=implementation)
    assert_distributed(tokens, np.exp(oracle.Row(logits, top_p=0.9).filtered()))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.5}])
@pytest.mark.parametrize("dtype", support.DTYPES)
def test_invalid_rows_give_minus_one_alone(implementation, dtype, settings):
    logits = np.array([[NAN] * 3, [-INF, 0, -INF], [0, 1, -NAN], [-INF] * 3, [INF, NAN, 0]], dtype)
    assert_same(
        sample(key(0), logits, **settings, implementation=implementation),
        np.array([-1, 1, -1, -1, -1]),
    )


def test_a_forbidden_nan_does_no_harm(implementation):
    tokens = sample(
        key(0), np.float32([NAN, 1]), bitmask=np.int32([2]), implementation=implementation
    )
    assert_same(tokens, 1)


def test_greedy_and_random_rows_mix(implementation):
    logits, temperature = np.float32([[-INF, 1, 4]] * 2), np.float32([0, 1])
    tokens = np.array(
        sample(
            key(0), logits, temperature=temperature, shape=(999, 2), implementation=implementation
        )
    )
    assert_distributed(tokens[:, 0], [0, 0, 1])
    assert_distributed(tokens[:, 1], np.exp(logits[1]))


def test_min_p_applies_to_weights(implementation):
    logits = support.real_logits("gpt2")
    support.check_filtered(
        filter_logits(logits, min_p=0.1, implementation=implementation),
        oracle.rows(logits, min_p=0.1),
    )


@pytest.mark.parametrize("random_val", [0, 1])
def test_a_masked_token_is_never_picked(implementation, random_val):
    assert_same(
        random_sample(np.float32([-INF, 0, -INF]), random_val, implementation=implementation), 1
    )


@pytest.mark.parametrize("top_k", [1, 10])
def test_mostly_minus_infinity(implementation, top_k):
    logits = np.full(70001, -INF, np.float32)
    logits[[5, 40000, 70000]] = 0
    tokens = sample(key(0), logits, top_k=top_k, shape=(40,), implementation=implementation)
    assert set(np.array(tokens)) == set([5, 40000, 70000][:top_k])


def test_10000_calls_on_valid_and_invalid_rows(native):
    logits = normal(4, 4099)
    logits[1, 7], logits[3] = NAN, -INF

    def step(_, words):
        return None, sample(words, logits, top_k=5, top_p=0.9, implementation=native)

    tokens = np.array(jax.jit(lambda steps: jax.lax.scan(step, None, steps)[1])(keys(0, 10000)))
    assert (tokens[:, 1::2] == -1).all()
    assert set(tokens[:, 0]) <= set(np.argsort(logits[0])[-5:])


def test_results_repeat_bit_for_bit(native):
    logits = jax.device_put(normal(64, 131072))

    def run():
        return sample_with_logprobs(
            key(0), logits, kind="filtered", top_p=0.9, implementation=native
        )

    first = run()
    for _ in range(100 if jax.default_backend() == "gpu" else 5):
        assert_same(run(), first)


def test_a_row_does_not_depend_on_its_batch(native):
    rng = np.random.default_rng(0)
    logits, words = support.hard_rows(rng, 300, 20011, jnp.bfloat16), keys(0, 300)
    filters = support.mixed_filters(rng, 300, 20011)

    def run(chosen):
        of_chosen = {name: value[chosen] for name, value in filters.items()}
        options = {**support.traced(of_chosen), "implementation": native}
        report = sample_with_logprobs(
            words[chosen], logits[chosen], kind="tempered", top_n=2, **options
        )
        return jax.device_get([sample(words[chosen], logits[chosen], **options), report])

    whole = run(np.arange(300))
    assert_same(whole[0], whole[1].token)
    for chosen in (rng.permutation(300), np.arange(7, 20), *np.arange(30)[:, None]):
        assert_same(run(chosen), jax.tree.map(lambda x, chosen=chosen: x[chosen], whole))


def test_rows_do_not_share_their_noise(implementation):
    tokens = sample(key(0), np.zeros((64, 1000), np.float32), implementation=implementation)
    assert len(set(np.array(tokens))) >= 58


def test_a_slice_of_wider_rows(implementation):
    wide = normal(5, 1024)
    wide[:, 1001:] = 99
    tokens = jax.jit(lambda x: sample(key_words, x[:, :1001], implementation=implementation))
    key_words = key(0)
    assert_same(tokens(wide), support.categorical(key_words, wide[:, :1001]))


@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize("vocab", [1, 7, 33, 50257])
def test_unaligned_rows_have_their_ends(implementation, vocab, dtype):
    logits, peaks = normal(18, vocab, dtype=dtype), np.repeat([vocab - 1, 0], 9)
    logits[np.arange(18), peaks] = 99
    assert_same(sample(key(0), logits, top_p=0.9, implementation=implementation), peaks)


@pytest.mark.parametrize("batch", [(0,), (3, 0)])
def test_an_empty_batch(implementation, batch):
    logits, options = (
        np.zeros((*batch, 150001), np.float32),
        {"top_k": 5, "implementation": implementation},
    )
    assert sample(key(0), logits, **options).shape == batch
    assert filter_logits(logits, **options).shape == logits.shape
    assert random_sample(logits, 0.5, **options).shape == batch
    assert sample_with_logprobs(
        key(0), logits, kind="raw", top_n=2, **options
    ).top_tokens.shape == (*batch, 2)


def test_flat_bfloat16_is_uniform(implementation):
    logits = np.zeros((500, 32000), jnp.bfloat16)
    assert_distributed(
        np.array(sample(key(0), logits, implementation=implementation)) // 2000, np.ones(16)
    )
    spread = (np.arange(500, dtype=np.float32) + 0.51) / 500
    assert_same(
        random_sample(logits, spread, implementation=implementation), np.arange(500) * 64 + 32
    )


@pytest.mark.slow
def test_offsets_past_32_bits(native):
    """4.3 GB of logits, and noise counters past 2^31."""

    @jax.jit
    def run(words):
        row, token = (jax.lax.broadcasted_iota(jnp.int32, (8200, 262144), axis) for axis in (0, 1))
        logits = jnp.where(row == token, 99, 0).astype(jnp.bfloat16)
        return sample(words, logits, top_k=50, implementation=native)

    assert_same(run(key(0)), np.arange(8200))


def test_noise_counters_past_32_bits():
    """Two independent codes must agree, since `categorical` would need 17 GB of noise here."""
    logits = np.full(2**20 + 3, -INF, np.float32)
    logits[::9973] = 0
    draw = functools.partial(sample, key(0), logits, top_k=128, shape=(4200,), mode="high")
    # By default the handler would only select the cut, and plain JAX would make all the noise.
    in_handler = functools.partial(draw, implementation=Tuning("fused", many_gumbel_draws=10**9))
    assert re.search('operands = "[^"]*key', jax.jit(in_handler).lower().as_text())
    assert_same(in_handler(), draw(implementation="xla"))


@pytest.mark.slow
def test_a_row_of_16_million_tokens(native):
    logits = np.stack([normal(2**24), np.round(normal(2**24))])
    support.check_everything(
        logits, {"top_k": np.int32([0, 10**7]), "top_p": np.float32(0.9)}, native, key(0)
    )
