"""The grid, and the suites that vary its calls. Each yields jobs."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import workloads
from cell import Source, on_gpu
from step_suites import serve
from timing import Job
from workloads import GPU_DTYPES, GPU_ROWS, MODES, Models

import jax_sample
from jax_sample._spec.tuning import Tuning


def first_and_last(models: Models) -> Models:
    return {name: models[name] for name in (min(models), max(models))}


def grid(source: Source) -> Iterator[Job]:
    shapes = (GPU_DTYPES, GPU_ROWS) if on_gpu() else (("float32",), (1, 16))
    cells = list(source.cells(source.models, *shapes))
    for cell in cells:
        for mode, settings in MODES.items():
            yield from cell.ours_and_jax(mode, settings)
            yield cell.ours(mode, settings, "cub" if on_gpu() else "xla")
        yield cell.job("plain", "cdf", functools.partial(jax_sample.sample, mode="cdf"))
    for cell in cells:
        yield cell.floor()
        yield cell.ours("greedy", {"temperature": 0})
        yield cell.job("greedy", "jax/argmax", lambda _, logits: logits.argmax(-1))


def no_clusters(source: Source) -> Iterator[Job]:
    """The path of cards before Hopper, forced."""

    draw = functools.partial(jax_sample.sample, implementation=Tuning(cluster_blocks=1))
    for cell in source.cells(first_and_last(source.models), ("bfloat16",), GPU_ROWS):
        for mode, settings in MODES.items():
            yield cell.job(mode, "no clusters", functools.partial(draw, **settings))


def per_row(source: Source) -> Iterator[Job]:
    """A key for each row, and traced settings: a mode's own, or all four, as in a server."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    for cell in source.cells(first_and_last(source.models), ("bfloat16",), GPU_ROWS):
        rows = {(mode, "per row"): [settings] * cell.rows for mode, settings in MODES.items()}
        rows |= {(mode, "all traced"): [off | own] * cell.rows for mode, own in MODES.items()}
        modes = np.random.default_rng(0).permutation(cell.rows) % len(MODES)
        rows["mixed", "all traced"] = [off | [*MODES.values()][mode] for mode in modes]
        for (mode, by), each in rows.items():
            traced = {name: np.array([row[name] for row in each]) for name in each[0]}
            yield cell.served(mode, by, serve, traced)


def cliffs(source: Source) -> Iterator[Job]:
    """Large k and p, and rows that defeat pruning."""
    shapes = (("bfloat16",), (1, 128)) if on_gpu() else (("float32",), (16,))
    model = min(models := source.models)
    extremes = {"k=1000": {"top_k": 1000}, "k=20000": {"top_k": 20000}, "p=0.999": {"top_p": 0.999}}
    for cell in source.cells({model: models[model]}, *shapes):
        for mode, settings in extremes.items():
            yield from cell.ours_and_jax(mode, settings)
    kinds = ("flat", "ascending", "tied") + (() if on_gpu() else ("descending",))
    awkward = {kind: workloads.awkward(kind, models[model].shape[1]) for kind in kinds}
    if on_gpu():  # whose tiled draw gains from frequent tokens that come first
        awkward["shuffled"] = np.random.default_rng(0).permutation(models[model], axis=1)
    for cell in source.cells(awkward, *shapes):
        for mode, settings in MODES.items():
            yield from cell.ours_and_jax(mode, settings)


def serving(source: Source) -> Iterator[Job]:
    """Log-probabilities and a bitmask."""

    def report(key: jax.Array, logits: jax.Array, fields: int = 5, **settings: Any) -> Any:
        return jax_sample.sample_with_logprobs(key, logits, kind="raw", top_n=5, **settings)[
            :fields
        ]

    def masked(key: jax.Array, given: Any, **settings: Any) -> jax.Array:
        return jax_sample.sample(key, given[0], bitmask=given[1], **settings)

    for cell in source.cells(first_and_last(source.models), ("bfloat16",), (128, 1024)):
        # Seven tokens in eight are allowed, so that the rows keep their character.
        words = np.random.default_rng(0).integers(
            -(2**31), 2**31, (3, cell.rows, cell.vocab // 32 + 1)
        )
        bitmask = jax.device_put(np.bitwise_or.reduce(words.astype(np.int32)))
        for mode, settings in MODES.items():
            yield cell.job(mode, "logprobs", functools.partial(report, **settings))
            job = cell.job(mode, "bitmask", functools.partial(masked, **settings))
            yield dataclasses.replace(job, inputs=[(logits, bitmask) for logits in cell.inputs])
        yield cell.job(
            "top_p", "no num_kept", functools.partial(report, fields=4, **MODES["top_p"])
        )


def operator(source: Source) -> Iterator[Job]:
    """`random_sample` with k = 50 and p = 0.9."""

    def pick(_: jax.Array, logits: jax.Array, by: Any) -> jax.Array:
        return jax_sample.random_sample(logits, 0.6, 0.9, 50, implementation=by)

    for cell in source.cells(source.models, GPU_DTYPES, (1, 128)):
        for by in ("fused", "cub"):
            yield cell.job("random_sample", by, functools.partial(pick, by=by), slow=by == "cub")


def scaling(source: Source) -> Iterator[Job]:
    """16-bit logits, ten times the vocabulary and ten times the batch."""
    real = source.models[model := min(source.models)]
    variants = [
        *source.cells({model: real}, ("float32", "bfloat16", "float16"), [16]),
        *source.cells({f"{model} x 10": np.tile(real, 10)}, ["float32"], [16]),
        *source.cells({model: real}, ["float32"], [160]),
    ]
    for cell in variants:
        yield from (cell.ours(mode, settings) for mode, settings in MODES.items())
