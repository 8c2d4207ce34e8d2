"""The step that verifies a draft: a chain of tokens, or a tree."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sample
from harness import floor, workloads
from harness.cell import Source, take_rows, usual_dtype
from harness.results import Record
from harness.timing import Job, on_cpu
from harness.workloads import DRAFTED, MODES
from peers import plain_jax

# The few rows that a walk reads would stay in the cache if the calls shared their trees.
TREE_BATCHES = 8


def _reached(mean: Any) -> Record:
    return {"note": f"{1 + mean[1].mean():.2f} nodes reached"}


def drafts(source: Source) -> Iterator[Job]:
    ((model, real),) = source.qwen_sized.items()
    target, tokens, draft = workloads.drafts(real)
    dtype = jnp.dtype(usual_dtype())
    sequences = jax.device_put((target.astype(dtype), tokens, draft.astype(dtype)))

    def read_both(key: jax.Array, given: Any) -> Any:
        return floor.read(key, given[0]), floor.read(key, given[2])

    def verify(key: jax.Array, given: Any, function: Any, **settings: Any) -> Any:
        return tuple(function(key, *given, **settings))

    for rows in [16] if on_cpu() else workloads.STEP_ROWS:
        labels = {"model": model, "dtype": dtype.name, "rows": rows}
        if not source.selection.allows(labels):
            continue
        inputs = [[take_rows(x, np.arange(rows // DRAFTED) % len(real)) for x in sequences]]
        calls, repeats = (4, 1) if on_cpu() or rows > 128 else (16, 4)
        for mode, settings in workloads.DRAFTS.items():
            ours = source.ours(verify, function=jax_sample.verify_draft, **settings)
            own = labels | {"mode": mode}
            yield Job(own | {"by": "ours"}, ours, inputs, calls, repeats)
            if "method" not in settings:
                plain = functools.partial(verify, function=plain_jax.verify_draft, **settings)
                yield Job(own | {"by": "jax"}, plain, inputs, calls // 4, repeats)
        yield Job(labels | {"mode": "read", "by": "floor"}, read_both, inputs, calls, repeats)


def trees(source: Source) -> Iterator[Job]:
    ((model, real),) = source.qwen_sized.items()
    count, batches, calls = (2, 2, 2) if on_cpu() else (workloads.TREES, TREE_BATCHES, 16)
    labels = {"model": model, "dtype": usual_dtype(), "rows": count}
    if not source.selection.allows(labels):
        return
    on_device = jax.device_put(real.astype(jnp.dtype(usual_dtype())))
    parts = (np.split(x, batches) for x in workloads.trees(real, batches * count))
    inputs = [
        (take_rows(on_device, rows), *jax.device_put(links))
        for rows, *links in zip(*parts, strict=True)
    ]

    def walk(key: jax.Array, given: Any, logprobs: bool = False) -> Any:
        found = source.ours(jax_sample.verify_tree, **MODES["top_k_p"])(key, *given)
        return found.tokens, found.num_accepted, found.nodes, found.logprob if logprobs else None

    def every_node(key: jax.Array, given: Any) -> jax.Array:
        return source.ours(jax_sample.sample, **MODES["top_k_p"])(key, given[0])

    def job(mode: str, by: str, function: Any, **options: Any) -> Job:
        return Job(labels | {"mode": mode, "by": by}, function, inputs, calls, 2, **options)

    yield job("tree", "ours", walk, describe=_reached)
    yield job("tree+logprob", "ours", functools.partial(walk, logprobs=True))
    yield job("every_node", "ours", every_node)
    yield job("read", "floor", lambda key, given: floor.read(key, given[0]))
