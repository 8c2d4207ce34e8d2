"""Draws with no cut to select, which a GPU makes tile by tile.

The CPU has no such route, so the tests that draw skip without a GPU.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_same, key, keys, normal, oracle

from jax_sample import sample
from jax_sample._backends import destination
from jax_sample._backends.ffi import modules

needs_cuda_module = pytest.mark.skipif(modules.cuda is None, reason="no CUDA module")

VOCAB = 5123  # odd, so that rows start at every alignment
WAYS = {"plain": {}, "min_p": {"min_p": 0.05}, "greedy": {"temperature": 0}}


def check_hard_rows(implementation, seed, count, vocab, dtype, names):
    rng = np.random.default_rng(seed)
    logits = support.hard_rows(rng, count, vocab, dtype)
    filters = support.mixed_filters(rng, count, vocab)
    filters |= {"bitmask": support.random_bitmask(rng, count, vocab), "temperature_last": True}
    filters = {name: filters[name] for name in names}
    words = keys(seed, count) if seed % 2 else key(seed)
    tokens = sample(words, logits, **support.traced(filters), implementation=implementation)
    rows = oracle.rows(logits, **filters)
    counts = [row.num_kept() if row.valid else 0 for row in rows]
    support.check_tokens(tokens, rows, counts, support.gumbel(words, logits.shape))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "dtype", "names"),
    [
        (0, jnp.bfloat16, []),
        (1, jnp.float32, ["temperature", "bitmask"]),
        (2, jnp.float16, ["temperature", "min_p", "bitmask"]),
        (3, jnp.bfloat16, ["temperature", "min_p", "temperature_last"]),
    ],
)
def test_hard_rows(draw_route, seed, dtype, names):
    check_hard_rows(draw_route, seed, 200, VOCAB, dtype, names)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize(("count", "vocab"), [(1000, 4096), (100, 7161), (6, 300001)])
def test_many_hard_rows(native, count, vocab, dtype):
    for seed in range(0, 8, 2):
        check_hard_rows(native, seed, count, vocab, dtype, ["temperature", "min_p"])


@pytest.mark.gpu
def test_a_winner_at_the_edge_of_any_tile(draw_route):
    edges = np.add.outer(np.arange(0, VOCAB + 1024, 1024), np.arange(-9, 9)).clip(0, VOCAB - 1)
    winners = edges.ravel().repeat(8)
    logits = normal(len(winners), VOCAB, dtype=jnp.bfloat16)
    logits[np.arange(len(winners)), winners] = 50
    for way in WAYS.values():
        assert_same(sample(key(0), logits, **way, implementation=draw_route), winners)


@pytest.mark.gpu
def test_a_late_maximum_drops_the_leaders_before_it(draw_route):
    """Dropped tokens outweigh the kept ones, with which they share tiles."""
    logits = np.full((300, VOCAB), -3.1, np.float32)
    logits[:, ::700], logits[:, -1] = -2.9, 0
    tokens = sample(key(1), logits, min_p=0.05, implementation=draw_route)
    assert_same(tokens, support.categorical(key(1), np.where(logits > -3, logits, -np.inf)))


@pytest.mark.gpu
@pytest.mark.parametrize("invalid", [{"top_p": np.nan}, {"min_p": 2}, {"temperature": -1}], ids=str)
def test_greedy_rows_still_check_their_settings(implementation, invalid):
    ((name, value),) = invalid.items()
    logits, setting = normal(2, VOCAB), jnp.asarray(np.float32([value, 0.5]))
    tokens = sample(key(0), logits, top_k=1, **{name: setting}, implementation=implementation)
    assert_same(tokens, np.array([-1, logits[1].argmax()]))


@pytest.mark.gpu
def test_shapes_that_tiles_cannot_take(native):
    """Keys that some rows share and others do not."""
    words, logits = keys(0, 3), normal(3, 4, VOCAB)
    tokens = jax.vmap(functools.partial(sample, implementation=native))(words, logits)
    assert_same(tokens, support.categorical(words, logits))


@pytest.mark.gpu
def test_the_layout_for_several_devices(native, monkeypatch):
    """One GPU can run it too: each row has its own workspace and its place in the noise."""
    monkeypatch.setattr(destination, "_partitioned_devices", lambda *_: 2)
    logits = normal(2, 3, VOCAB + 1)
    lowered = jax.jit(functools.partial(sample, implementation=native)).lower(key(0), logits)
    assert "noise_place" in lowered.as_text()
    assert_same(lowered.compile()(key(0), logits), support.categorical(key(0), logits))


def scratch_on_cuda(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return max(map(int, re.findall(r"tensor<(\d+)xui8>", text)), default=0)


@needs_cuda_module
def test_scratch_is_a_small_share_of_the_logits():
    for vocab in (4096, 50257):
        logits = jax.ShapeDtypeStruct((128, vocab), jnp.bfloat16)
        for way in WAYS.values():
            scratch = scratch_on_cuda(functools.partial(sample, **way), key(0), logits)
            assert 0 < scratch < 0.01 * 2 * logits.size
    assert scratch_on_cuda(functools.partial(sample, top_p=0.9), key(0), logits) == 0
    assert scratch_on_cuda(functools.partial(sample, shape=(10**6, 128)), key(0), logits) == 0
