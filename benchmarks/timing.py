"""Times a function of a key and its other operands, leaving Python and the host out."""

import dataclasses
import functools
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass
class Job:
    labels: dict[str, Any]
    function: Callable[[jax.Array, Any], Any]  # Every array that it returns counts as read.
    inputs: Sequence[Any]  # which the calls take in turn
    calls: int  # A single call suits one that takes long, and also gives XLA's count of bytes.
    repeats: int = 1  # of all the calls, in a loop on a GPU
    key_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # XLA's CPU compiler looks through barriers. It would move the calls out of the loop, and
        # in jax 0.10 merge those that share an argument, so there each call gets its own.
        if jax.default_backend() != "gpu":
            self.repeats = 1
            self.inputs = [self.inputs[at % len(self.inputs)] for at in range(self.calls)]

    @property
    def is_single(self) -> bool:
        return self.calls == self.repeats == 1

    def arguments(self) -> tuple[Any, Any]:
        return _keys(self.calls, self.key_shape), self.inputs[: self.calls]

    def lower(self) -> jax.stages.Lowered:
        function = jax.jit(self.function)
        if self.is_single:
            once = jax.jit(lambda keys, inputs: function(keys[0], inputs[0]))
            return once.lower(*self.arguments())

        def chain(keys: list[jax.Array], inputs: list[Any], last: Any) -> Any:
            # As in a decoding loop, each call waits for the last. Otherwise XLA overlaps them.
            # The barrier also keeps it from sharing work between calls with the same operand.
            results = [last]
            for at, key in enumerate(keys):
                given = key, inputs[at % len(inputs)], results[-1]
                key, operands, results[-1] = jax.lax.optimization_barrier(given)
                results.append(function(key, operands))
            return jax.tree.map(lambda *each: functools.reduce(operator.add, each), *results[1:])

        def repeat(keys: list[jax.Array], inputs: list[Any]) -> Any:
            # A loop replays one CUDA graph. A new run has new buffers, and the host must patch it.
            start = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, keys[0], inputs[0]))
            return jax.lax.fori_loop(0, self.repeats, lambda _, x: chain(keys, inputs, x), start)

        return jax.jit(repeat).lower(*self.arguments())

    def figures(self, program: jax.stages.Compiled) -> dict[str, float]:
        arguments = self.arguments()
        seconds = median_seconds(lambda: program(*arguments)) / (self.calls * self.repeats)
        # The calls of a chain run in turn, so they share their scratch.
        scratch = program.memory_analysis().temp_size_in_bytes
        figures = {"microseconds": 1e6 * seconds, "scratch_bytes": scratch}
        if self.is_single:
            figures["bytes_accessed"] = program.cost_analysis().get("bytes accessed", 0.0)
        return figures


@functools.cache
def _keys(calls: int, shape: tuple[int, ...]) -> list[jax.Array]:
    words = np.random.default_rng(0).integers(2**32, size=(calls, *shape, 2), dtype=np.uint32)
    return jax.device_put(list(words))


def median_seconds(run: Callable[[], Any], least_seconds: float = 0.01) -> float:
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
