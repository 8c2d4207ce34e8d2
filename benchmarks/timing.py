"""Times a function of a key and logits, leaving Python and the host out."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass
class Job:
    labels: dict[str, Any]
    function: Callable[[jax.Array, Any], jax.Array]
    inputs: Sequence[Any]  # which the calls take in turn
    calls: int
    key_shape: tuple[int, ...] = ()

    def arguments(self) -> tuple[Any, Any]:
        return _keys(self.calls, self.key_shape), self.inputs[: self.calls]

    def lower(self) -> jax.stages.Lowered:
        function = jax.jit(self.function)

        def chain(keys: list[jax.Array], inputs: list[Any]) -> jax.Array:
            # As in a decoding loop, each call waits for the last. Otherwise XLA overlaps them.
            results: list[jax.Array] = []
            for at, key in enumerate(keys):
                given = key, inputs[at % len(inputs)], results[-1:]
                key, logits, results[-1:] = jax.lax.optimization_barrier(given)
                results.append(function(key, logits))
            return jnp.stack(results)

        return jax.jit(chain).lower(*self.arguments())

    def microseconds(self, program: jax.stages.Compiled) -> float:
        arguments = self.arguments()
        return median_seconds(lambda: program(*arguments)) * 1e6 / self.calls


@functools.cache
def _keys(calls: int, shape: tuple[int, ...]) -> list[jax.Array]:
    return list(jax.random.split(jax.random.PRNGKey(0), (calls, *shape)))


def median_seconds(run: Callable[[], Any], least_seconds: float = 0.005) -> float:
    """The median of five timings. Each queues enough runs to hide the wait for the last."""

    def timing(runs: int) -> float:
        start = time.perf_counter()
        results = [run() for _ in range(runs)]
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / runs

    timing(1)
    runs = 1 + int(least_seconds / timing(1))
    return statistics.median(timing(runs) for _ in range(5))
