"""Threads, streams and CUDA graphs."""

import concurrent.futures
import functools
import gc
import uuid

import jax
import numpy as np
import pytest
from support import assert_same, key, keys, normal

from jax_sample import random_sample, sample


def test_eight_threads_get_their_own_tokens(native):
    def work(seed):
        logits = normal(9, 30011, seed=seed)
        return [
            jax.device_get([
                sample(key(step), logits, top_p=0.9, implementation=native),
                random_sample(logits, step / 10, 0.9, 50, implementation=native),
            ])
            for step in range(10)
        ]  # fmt: skip

    alone = [work(seed) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(work, range(8), timeout=120)), alone)


def test_independent_calls_in_one_program(native):
    """XLA runs these at once on the pool that each of them also spreads its rows over."""
    batches, words = [normal(8, 30011, seed=seed) for seed in range(12)], key(0)
    draw = functools.partial(sample, words, top_k=50, implementation=native)
    assert_same(jax.jit(lambda xs: [draw(x) for x in xs])(batches), [draw(x) for x in batches])


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [50, 1])
def test_a_scan_with_and_without_command_buffers(native, top_k, tmp_path):
    def decode(logits, steps):
        def step(logits, words):
            token = sample(words, logits, top_k=top_k, top_p=0.9, implementation=native)
            return logits.at[np.arange(4), token].add(-3.0), token

        return jax.lax.scan(step, logits, steps)[1]

    # A program that JAX finds in its persistent cache is not compiled, and so leaves no dump.
    decode.__name__ += uuid.uuid4().hex

    def run(name, **options):
        options |= {"xla_dump_to": str(tmp_path / name)}
        program = jax.jit(decode, compiler_options=options)
        tokens = [
            np.array(program(normal(4, 50257, seed=seed), keys(0, 200))) for seed in (0, 1, 0)
        ]
        return tokens, max((tmp_path / name).glob("*thunk_sequence*")).read_text()  # the last dump

    captured, with_graph = run("on", xla_gpu_graph_min_graph_size=1)
    direct, without_graph = run("off", xla_gpu_enable_command_buffer="")
    assert_same(captured, direct)
    assert "kCommandBuffer" not in without_graph
    assert enclosing_thunk(with_graph, "kCustomCall").count("kCommandBuffer"), with_graph


def enclosing_thunk(dump, kind):
    """The nearest line above the first thunk of this kind that is indented less."""
    lines = dump.splitlines()
    at = next(at for at, line in enumerate(lines) if kind in line)
    depth = len(lines[at]) - len(lines[at].lstrip())
    return next(line for line in reversed(lines[:at]) if len(line) - len(line.lstrip()) < depth)


@pytest.mark.gpu
def test_device_memory_is_the_same_after_10000_calls(native):
    logits, words = jax.device_put(normal(4, 5003)), jax.device_put(key(0))
    draw = jax.jit(functools.partial(sample, top_k=50, implementation=native))

    def in_use_after(calls):
        jax.block_until_ready([draw(words, logits) for _ in range(calls)])
        gc.collect()
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    assert in_use_after(10) == in_use_after(10_000)
