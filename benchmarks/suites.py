"""The suites of decoding and serving. Each yields jobs."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import workloads
from cell import Cell, Models, cells
from timing import Job
from workloads import GPU_DTYPES, GPU_ROWS, MODES

import jax_sample
from jax_sample import _request


def first_and_last(models: Models) -> Models:
    return {name: models[name] for name in (min(models), max(models))}


def grid(models: Models) -> Iterator[Job]:
    on_gpu = jax.default_backend() == "gpu"
    for cell in cells(models, *((GPU_DTYPES, GPU_ROWS) if on_gpu else (("float32",), (1, 16)))):
        yield from cell.floors()
        for mode, settings in MODES.items():
            yield from cell.ours_and_jax(mode, settings)
            yield cell.ours(mode, settings, "cub" if on_gpu else "xla")
        yield cell.job("plain", "cdf", functools.partial(jax_sample.sample, mode="cdf"))


def no_clusters(models: Models) -> Iterator[Job]:
    """The path of cards before Hopper, forced."""

    def draw(key: jax.Array, logits: jax.Array, **settings: Any) -> jax.Array:
        _request.TUNING["cluster_blocks"] = 1
        try:
            return jax_sample.sample(key, logits, **settings)
        finally:
            _request.TUNING.clear()

    for cell in cells(first_and_last(models), ("bfloat16",), GPU_ROWS):
        for mode, settings in MODES.items():
            yield cell.job(mode, "no clusters", functools.partial(draw, **settings))


def per_row(models: Models) -> Iterator[Job]:
    """A key for each row, and traced settings: a mode's own, or all four, as in a server."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    for cell in cells(first_and_last(models), ("bfloat16",), GPU_ROWS):
        rows = {(mode, "per row"): [settings] * cell.rows for mode, settings in MODES.items()}
        rows |= {(mode, "all traced"): [off | own] * cell.rows for mode, own in MODES.items()}
        modes = np.random.default_rng(0).permutation(cell.rows) % len(MODES)
        rows["mixed", "all traced"] = [off | [*MODES.values()][mode] for mode in modes]
        for (mode, by), each in rows.items():
            traced = {name: jnp.asarray(np.array([row[name] for row in each])) for name in each[0]}
            job = cell.job(mode, by, lambda key, x: jax_sample.sample(key, x[0], **x[1]))
            inputs = [(logits, traced) for logits in cell.inputs]
            yield dataclasses.replace(job, inputs=inputs, key_shape=(cell.rows,))


def cliffs(models: Models) -> Iterator[Job]:
    """Large k and p, and rows that defeat pruning."""
    on_gpu = jax.default_backend() == "gpu"
    shapes = (("bfloat16",), (1, 128)) if on_gpu else (("float32",), (16,))
    model = min(models)
    extremes = {"k=1000": {"top_k": 1000}, "k=20000": {"top_k": 20000}, "p=0.999": {"top_p": 0.999}}
    for cell in cells({model: models[model]}, *shapes):
        for mode, settings in extremes.items():
            yield from cell.ours_and_jax(mode, settings)
    kinds = ("flat", "ascending", "tied") + (() if on_gpu else ("descending",))
    awkward = {kind: workloads.awkward(kind, models[model].shape[1]) for kind in kinds}
    if on_gpu:  # whose tiled draw gains from frequent tokens that come first
        awkward["shuffled"] = np.random.default_rng(0).permutation(models[model], axis=1)
    for cell in cells(awkward, *shapes):
        for mode, settings in MODES.items():
            yield from cell.ours_and_jax(mode, settings)


def serving(models: Models) -> Iterator[Job]:
    """Log-probabilities, a bitmask and speculation."""

    def report(key: jax.Array, logits: jax.Array, fields: int = 5, **settings: Any) -> Any:
        return jax_sample.sample_with_logprobs(key, logits, kind="raw", top_n=5, **settings)[
            :fields
        ]

    def masked(key: jax.Array, given: Any, **settings: Any) -> jax.Array:
        return jax_sample.sample(key, given[0], bitmask=given[1], **settings)

    for cell in cells(first_and_last(models), ("bfloat16",), (128, 1024)):
        # Seven tokens in eight are allowed, so that the rows keep their character.
        words = np.random.default_rng(0).integers(
            -(2**31), 2**31, (3, cell.rows, cell.vocab // 32 + 1)
        )
        bitmask = jnp.asarray(np.bitwise_or.reduce(words.astype(np.int32)))
        for mode, settings in MODES.items():
            yield cell.job(mode, "logprobs", functools.partial(report, **settings))
            job = cell.job(mode, "bitmask", functools.partial(masked, **settings))
            yield dataclasses.replace(job, inputs=[(logits, bitmask) for logits in cell.inputs])
        yield cell.job(
            "top_p", "no num_kept", functools.partial(report, fields=4, **MODES["top_p"])
        )
        yield from _speculation(cell)


def _speculation(cell: Cell) -> Iterator[Job]:
    @jax.jit
    def prepare(logits: jax.Array) -> tuple[jax.Array, ...]:
        target = jnp.stack([jnp.roll(logits, shift, 0) for shift in range(5)], 1)
        draft_logits = 0.8 * target[:, :4]
        return target, jax_sample.sample(jax.random.key(1), draft_logits), draft_logits

    settings, given = MODES["top_k_p"], [prepare(cell.inputs[0])]
    verifiers = {
        "fused": lambda key, x: jax_sample.verify_draft(key, *x, **settings).tokens,
        "jax/verify_draft": lambda key, x: plain_jax.verify_draft(key, *x, **settings),
    }
    if plain_jax.HAS_UNSTABLE_TOP_K:
        unstable = functools.partial(plain_jax.verify_draft, **settings, is_stable=False)
        verifiers["jax/verify_draft_unstable"] = lambda key, x: unstable(key, *x)
    for by, verify in verifiers.items():
        job = cell.job("verify K=4", by, verify)
        yield dataclasses.replace(job, inputs=given, calls=8 if by == "fused" else 2, repeats=1)


def operator(models: Models) -> Iterator[Job]:
    """`random_sample` with k = 50 and p = 0.9."""

    def pick(_: jax.Array, logits: jax.Array, by: Any) -> jax.Array:
        return jax_sample.random_sample(logits, 0.6, 0.9, 50, implementation=by)

    for cell in cells(models, GPU_DTYPES, (1, 128)):
        for by in ("fused", "cub"):
            yield cell.job("random_sample", by, functools.partial(pick, by=by), slow=by == "cub")


def scaling(models: Models) -> Iterator[Job]:
    """16-bit logits, ten times the vocabulary and ten times the batch."""
    model = min(models)
    variants = [
        Cell(model, models[model], dtype, 16) for dtype in ("float32", "bfloat16", "float16")
    ]
    variants.append(Cell(f"{model} x 10", np.tile(models[model], 10), "float32", 16))
    variants.append(Cell(model, models[model], "float32", 160))
    for cell in variants:
        yield from (cell.ours(mode, settings) for mode, settings in MODES.items())
