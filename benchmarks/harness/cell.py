"""Logits of one shape on the device, and the jobs that time a function on them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness import floor, workloads
from harness.selection import Selection
from harness.timing import Job, on_cpu
from harness.workloads import Models


def usual_dtype() -> str:
    return "float32" if on_cpu() else "bfloat16"


@jax.jit
def take_rows(rows: jax.Array, chosen: jax.Array) -> jax.Array:
    return rows[chosen]


class Cell:
    """One shape of input, on the device."""

    def __init__(
        self, model: str, real: np.ndarray, dtype: str, rows: int, batches: int | None = None
    ) -> None:
        self.labels = {"model": model, "dtype": dtype, "rows": rows}
        self.rows, self.vocab = rows, real.shape[1]
        on_device = jax.device_put(real.astype(jnp.dtype(dtype)))
        rotation = workloads.rotation(len(real), rows)[:batches]
        self.inputs = [take_rows(on_device, chosen) for chosen in rotation]

    def job(self, mode: str, by: str, function: Callable[..., Any], slow: bool = False) -> Job:
        """A `slow` function needs fewer calls in its chain, and each takes long to compile."""
        if on_cpu():
            calls, repeats = 2 if by.startswith("jax") else 16, 1
        elif slow:
            calls, repeats = (8, 4) if self.rows <= 16 else (2, 2 if self.rows <= 128 else 1)
        else:
            calls, repeats = (32, 8) if self.rows <= 128 else (8, 2)
        return Job(self.labels | {"mode": mode, "by": by}, function, self.inputs, calls, repeats)

    def served(self, mode: str, function: Callable[..., Any], others: Any) -> Job:
        """A job with a key for each row, whose function takes the pair `(logits, others)`."""
        others = jax.device_put(others)
        return dataclasses.replace(
            self.job(mode, "ours", function),
            inputs=[(logits, others) for logits in self.inputs],
            key_shape=(self.rows,),
        )

    def jax_jobs(self, mode: str, routes: dict[str, Any]) -> Iterator[Job]:
        for name, route in routes.items():
            slow = name not in ("by_mask", "unfiltered", "by_unstable_top_k")
            yield self.job(mode, f"jax/{name}", route, slow)

    def floor(self) -> Job:
        return self.job("read", "floor", floor.read)


class Source:
    """What a suite is given: real logits, and the cells that are made of them."""

    def __init__(self, models: Models, selection: Selection, implementation: Any) -> None:
        self.models, self.selection, self.implementation = models, selection, implementation

    def ours(self, function: Callable[..., Any], /, **options: Any) -> Callable[..., Any]:
        """One of jax_sample's functions, on the implementation that is being timed."""
        return functools.partial(function, **options, implementation=self.implementation)

    @functools.cached_property
    def qwen_sized(self) -> Models:
        return workloads.qwen_sized(self.models)

    def cells(
        self, models: Models, dtypes: Sequence[str], rows: Sequence[int], batches: int | None = None
    ) -> Iterator[Cell]:
        """Those that were selected."""
        for (model, real), dtype, count in itertools.product(models.items(), dtypes, rows):
            if self.selection.allows({"model": model, "dtype": dtype, "rows": count}):
                yield Cell(model, real, dtype, count, batches)

    def step_cells(
        self, models: Models | None = None, rows: Sequence[int] = workloads.STEP_ROWS
    ) -> Iterator[Cell]:
        shapes = [usual_dtype()], [16] if on_cpu() else rows, workloads.STEP_BATCHES
        return self.cells(models or self.qwen_sized, *shapes)
