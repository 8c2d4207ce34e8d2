"""The suite of what one of eight shards of a vocabulary runs, beside the unsplit call.

It needs one device. Each collective is replaced by a barrier, so the times hold every kernel and
no communication.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import workloads
from cell import Source
from step_suites import serve
from timing import Job

SHARDS = 8


def _without_other_shards() -> Any:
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


def _on_one_shard(key: jax.Array, given: Any, **constants: Any) -> jax.Array:
    with _without_other_shards():
        return serve(key, given, **constants, vocab_axis="model")


@jax.jit
def _as_shard(logits: jax.Array) -> jax.Array:
    """Row i comes from shard i % 8, so that the all-to-all puts real rows together."""
    return logits[: len(logits) // SHARDS].reshape(len(logits), -1)


def one_shard(source: Source) -> Iterator[Job]:
    for cell in source.step_cells(gpu_rows=[128]):
        shards = [_as_shard(logits) for logits in cell.inputs]
        for mode in (*workloads.MODES, "serve"):
            constants = workloads.MODES.get(mode, {})
            traced = workloads.mixed_settings(cell.rows) if mode == "serve" else {}
            whole = cell.served(mode, "fused", functools.partial(serve, **constants), traced)
            whole.key_shape, whole.calls = (cell.rows,) if traced else (), 16
            yield whole
            yield dataclasses.replace(
                whole,
                labels=whole.labels | {"by": "one shard"},
                function=functools.partial(_on_one_shard, **constants),
                inputs=[(shard, whole.inputs[0][1]) for shard in shards],
            )
