"""Times a function of a key and its other operands, leaving Python and the host out."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.clock import median_seconds
from harness.results import Record


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@dataclasses.dataclass
class Job:
    labels: dict[str, Any]
    function: Callable[[jax.Array, Any], Any]  # Every array that it returns counts as read.
    inputs: Sequence[Any]  # which the calls take in turn
    calls: int  # A single call suits one that takes long.
    repeats: int = 1  # of all the calls, in a loop on an accelerator
    key_shape: tuple[int, ...] = ()
    warm: bool = False
    whole_run: bool = False  # The time is that of all the calls, and not of one.
    describe: Callable[[Any], Record] | None = None  # more figures, from the calls' mean result

    def __post_init__(self) -> None:
        # XLA's CPU compiler looks through barriers. It would move the calls out of the loop, and
        # in jax 0.10 merge those that share an argument, so there each call gets its own.
        if on_cpu():
            self.repeats = 1
            self.inputs = [self.inputs[at % len(self.inputs)] for at in range(self.calls)]

    def arguments(self) -> tuple[Any, Any]:
        return _keys(self.calls, self.key_shape), self.inputs[: self.calls]

    def lower(self) -> jax.stages.Lowered:
        function = jax.jit(self.function)
        if self.calls == self.repeats == 1:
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

    def figures(self, program: jax.stages.Compiled) -> Record:
        run = functools.partial(program, *self.arguments())
        seconds = median_seconds(run, jax.block_until_ready, self.warm)
        figures = {"microseconds": 1e6 * seconds / self.repeats}
        if not self.whole_run:
            figures["microseconds"] /= self.calls
        # The calls of a chain run in turn, so they share their scratch.
        if memory := program.memory_analysis():
            figures["scratch_bytes"] = memory.temp_size_in_bytes
        if self.describe:
            figures |= self.describe(jax.tree.map(lambda x: np.asarray(x) / self.calls, run()))
        return figures


@functools.cache
def _keys(calls: int, shape: tuple[int, ...]) -> list[jax.Array]:
    words = np.random.default_rng(0).integers(2**32, size=(calls, *shape, 2), dtype=np.uint32)
    return jax.device_put(list(words))
