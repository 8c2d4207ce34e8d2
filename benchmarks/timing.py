"""Times a function of a key and logits, leaving Python and the host out."""

import dataclasses
import functools
import operator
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
    repeats: int = 1  # of all the calls, in a loop on the device
    key_shape: tuple[int, ...] = ()

    def arguments(self) -> tuple[Any, Any]:
        return _keys(self.calls, self.key_shape), self.inputs[: self.calls]

    def lower(self) -> jax.stages.Lowered:
        function = jax.jit(self.function)

        def chain(keys: list[jax.Array], inputs: list[Any], last: jax.Array) -> jax.Array:
            # As in a decoding loop, each call waits for the last. Otherwise XLA overlaps them.
            results = [last]
            for at, key in enumerate(keys):
                given = key, inputs[at % len(inputs)], results[-1]
                key, logits, results[-1] = jax.lax.optimization_barrier(given)
                results.append(function(key, logits))
            return functools.reduce(operator.add, results[1:])

        def repeat(keys: list[jax.Array], inputs: list[Any]) -> jax.Array:
            # A loop replays one CUDA graph. A new run has new buffers, and the host must patch it.
            start = jnp.zeros_like(jax.eval_shape(function, keys[0], inputs[0]))
            return jax.lax.fori_loop(0, self.repeats, lambda _, x: chain(keys, inputs, x), start)

        return jax.jit(repeat).lower(*self.arguments())

    def microseconds(self, program: jax.stages.Compiled) -> float:
        arguments = self.arguments()
        return median_seconds(lambda: program(*arguments)) * 1e6 / (self.calls * self.repeats)


@functools.cache
def _keys(calls: int, shape: tuple[int, ...]) -> list[jax.Array]:
    return list(jax.random.split(jax.random.PRNGKey(0), (calls, *shape)))


def median_seconds(run: Callable[[], Any], least_seconds: float = 0.02) -> float:
    """The median of five timings. Each queues enough runs to hide the wait for the last."""

    def timing(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / runs

    timing(1)
    runs = 1 + int(least_seconds / timing(1))
    return statistics.median(timing(runs) for _ in range(5))
