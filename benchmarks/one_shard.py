"""Times what one of eight shards of a vocabulary runs, beside the unsplit call, on one device.

    python benchmarks/one_shard.py FOLDER_OF_LOGITS

Each collective is replaced by a barrier, so the times hold every kernel and no communication.
"""

import functools
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from timing import Job

import jax_sample

SHARDS, ROWS = 8, 128


def without_other_shards() -> Any:
    barrier = jax.lax.optimization_barrier

    def all_to_all(array: jax.Array, _: str, split_axis: int, __: int) -> jax.Array:
        # XLA makes the pieces contiguous before it sends them.
        return jnp.moveaxis(barrier(jnp.moveaxis(array, split_axis, 0)), 0, split_axis)

    return mock.patch.multiple(
        jax.lax,
        axis_size=lambda _: SHARDS,
        axis_index=lambda _: barrier(jnp.int32(0)),
        psum=lambda array, _: barrier(array),
        pmax=lambda array, _: barrier(array),
        all_to_all=all_to_all,
    )


def served() -> dict[str, jax.Array]:
    """Traced settings for each row: greedy, and then each of the modes in turn."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    turns = [off | mode for mode in ({"temperature": 0.0}, *workloads.MODES.values())]
    return {name: jnp.array([turns[row % len(turns)][name] for row in range(ROWS)]) for name in off}


def draw(key: jax.Array, operands: Any, **constants: Any) -> jax.Array:
    logits, traced = operands
    return jax_sample.sample(key, logits, **traced, **constants)


def main(folder: Path) -> None:
    real = next(iter(workloads.rl_logits(workloads.load(folder)).values()))
    batches = [real[rows] for rows in workloads.rotation(len(real), ROWS)]
    calls, repeats = (16, 10) if jax.default_backend() == "gpu" else (2, 1)
    print(f"{ROWS} rows of {workloads.RL_VOCAB} bfloat16 logits, in microseconds")
    for name in (*workloads.MODES, "serve"):
        constants = workloads.MODES.get(name, {})
        traced, key_shape = (served(), (ROWS,)) if name == "serve" else ({}, ())
        times = []
        for vocab_axis in (None, "model"):
            logits = batches
            if vocab_axis:
                # Row i comes from shard i % 8, so that the all-to-all puts real rows together.
                logits = [np.reshape(x[: ROWS // SHARDS], (ROWS, -1)) for x in batches]
            inputs = [(jnp.asarray(x, jnp.bfloat16), traced) for x in logits]
            function = functools.partial(draw, **constants, vocab_axis=vocab_axis)
            job = Job({}, function, inputs, calls, repeats, key_shape)
            with without_other_shards():
                program = job.lower().compile()
            times.append(job.figures(program)["microseconds"])
        print(f"{name:8} whole {times[0]:8.1f}   one shard {times[1]:8.1f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
