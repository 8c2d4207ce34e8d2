"""Logits of one shape on the device, and the jobs that time a function on them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import floor
import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import workloads
from timing import Job

import jax_sample

Models = dict[str, np.ndarray]


class Cell:
    """One shape of input, on the device."""

    def __init__(
        self, model: str, real: np.ndarray, dtype: str, rows: int, batches: int | None = None
    ) -> None:
        self.labels = {"model": model, "dtype": dtype, "rows": rows}
        self.rows, self.vocab = rows, real.shape[1]
        on_device = jax.device_put(real.astype(jnp.dtype(dtype)))
        rotation = workloads.rotation(len(real), rows)[:batches]
        self.inputs = [_take(on_device, chosen) for chosen in rotation]

    def job(self, mode: str, by: str, function: Callable[..., Any], slow: bool = False) -> Job:
        labels = self.labels | {"mode": mode, "by": by}
        if jax.default_backend() != "gpu":
            return Job(
                labels, function, self.inputs, calls=2 if by.startswith(("jax", "xla")) else 16
            )
        if slow or self.rows > 128:
            return Job(labels, function, self.inputs, calls=8, repeats=8 if self.rows <= 16 else 2)
        return Job(labels, function, self.inputs, calls=32, repeats=8)

    def ours(self, mode: str, settings: dict[str, Any], by: str = "fused") -> Job:
        draw = functools.partial(jax_sample.sample, **settings, implementation=by)
        return self.job(mode, by, draw, slow=by != "fused")

    def ours_and_jax(self, mode: str, settings: dict[str, Any]) -> Iterator[Job]:
        yield self.ours(mode, settings)
        yield from self.jax_jobs(mode, plain_jax.routes(settings))

    def jax_jobs(self, mode: str, routes: dict[str, Any]) -> Iterator[Job]:
        for name, route in routes.items():
            yield self.job(mode, f"jax/{name}", route, slow=name not in ("by_mask", "unfiltered"))

    def floors(self) -> Iterator[Job]:
        yield self.job("read", "floor", floor.read)
        yield self.job("greedy", "jax/argmax", lambda _, logits: logits.argmax(-1))
        yield self.ours("greedy", {"temperature": 0})


_take = jax.jit(lambda real, chosen: real[chosen])


def cells(models: Models, dtypes: tuple[str, ...], rows: tuple[int, ...]) -> Iterator[Cell]:
    for model, real in models.items():
        yield from (Cell(model, real, dtype, count) for dtype in dtypes for count in rows)
