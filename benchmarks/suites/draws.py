"""The grid, and the suites that vary its draws."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jax_sample
from harness import floor, workloads
from harness.cell import Cell, Source, usual_dtype
from harness.timing import Job, on_cpu
from harness.workloads import GRID_DTYPES, GRID_ROWS, MODES
from peers import plain_jax

HOST_CALLS = 32
EXTREMES = {f"k={k}": {"top_k": k} for k in (1000, 20_000)} | {"p=0.999": {"top_p": 0.999}}
PARTICLES = 1_000_000


def _beside_jax(source: Source, cell: Cell, modes: dict[str, dict[str, Any]]) -> Iterator[Job]:
    for mode, settings in modes.items():
        yield cell.job(mode, "ours", source.ours(jax_sample.sample, **settings))
        yield from cell.jax_jobs(mode, plain_jax.routes(settings))


def grid(source: Source) -> Iterator[Job]:
    shapes = (("float32",), (1, 16)) if on_cpu() else (GRID_DTYPES, GRID_ROWS)
    for cell in source.cells(source.models, *shapes):
        yield from _beside_jax(source, cell, MODES)
        yield cell.job("plain", "ours+cdf", source.ours(jax_sample.sample, mode="cdf"))
        yield cell.job("greedy", "ours", source.ours(jax_sample.sample, temperature=0))
        yield cell.job("greedy", "jax/argmax", lambda _, logits: logits.argmax(-1))
        yield cell.floor()


def host(source: Source) -> Iterator[Job]:
    """No loop repeats the calls, so the host pays for each of them on every run."""
    model = min(source.models)
    functions = {
        ("plain", "ours"): source.ours(jax_sample.sample),
        ("top_k_p", "ours"): source.ours(jax_sample.sample, **MODES["top_k_p"]),
        ("read", "floor"): floor.read,
    }
    for cell in source.cells({model: source.models[model]}, [usual_dtype()], [1], batches=1):
        for (mode, by), function in functions.items():
            job = cell.job(mode, by, function)
            yield dataclasses.replace(job, calls=HOST_CALLS, repeats=1, warm=True, whole_run=True)


def cliffs(source: Source) -> Iterator[Job]:
    (real,) = source.qwen_sized.values()
    by_cdf = source.ours(jax_sample.sample, **MODES["top_p"], mode="cdf")
    for cell in source.step_cells(source.qwen_sized | workloads.awkward(real), rows=[16, 128]):
        is_real = cell.labels["model"] in source.qwen_sized
        yield from _beside_jax(source, cell, MODES | EXTREMES if is_real else MODES)
        yield cell.job("top_p", "ours+cdf", by_cdf)
        yield cell.floor()


def many_draws(source: Source) -> Iterator[Job]:
    """A group of rollouts from one prompt, a codebook, and a particle filter."""
    normal = np.random.default_rng(0).standard_normal
    cases = [(source.qwen_sized, 32 if on_cpu() else 256)]
    cases.append(({"codebook of 1000": 3 * normal((16, 1000))}, 16_384))
    for (models, draws), (mode, settings) in itertools.product(cases, MODES.items()):
        for cell in source.cells(models, [usual_dtype()], [1]):
            ours = source.ours(jax_sample.sample, shape=(draws, 1), **settings)
            plain = functools.partial(plain_jax.many_draws, draws=draws, **settings)
            yield cell.job(f"{mode} x {draws}", "ours", ours, slow=True)
            yield cell.job(f"{mode} x {draws}", "jax", plain, slow=True)

    def choice(key: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.random.choice(key, PARTICLES, (PARTICLES,), p=weights[0])

    particles = {"particles": normal((1, PARTICLES))}
    for cell in source.cells(particles, ["float32"], [1], batches=1):
        labels, calls = cell.labels | {"mode": f"cdf x {PARTICLES}"}, 1 if on_cpu() else 4
        ours = source.ours(jax_sample.sample, shape=(PARTICLES, 1), mode="cdf")
        yield Job(labels | {"by": "ours"}, ours, cell.inputs, calls)
        yield Job(labels | {"by": "jax/choice"}, choice, [jax.nn.softmax(cell.inputs[0])], calls)
