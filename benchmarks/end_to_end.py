"""What a program feels: tokens a second of a decoding loop, and the cost of an eager call."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cell import Source, on_gpu, usual_dtype
from timing import Job, median_seconds
from workloads import MODES

import jax_sample

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import generate
import gpt2


def decoding(source: Source) -> Iterator[Job]:
    """GPT-2's shape with random weights. The sampler gets real rows, picked by its output."""
    real, steps = source.models[min(source.models)], 128 if on_gpu() else 16
    weights = jax.jit(
        lambda key: jax.tree.map(lambda x: x.astype(usual_dtype()), gpt2.random_weights(key))
    )(jax.random.key(0))
    prompt = np.arange(8, dtype=np.int32)

    def loop(keys: jax.Array, weights: gpt2.Weights, sampler: Any, **settings: Any) -> jax.Array:
        def on_real_rows(key: jax.Array, logits: jax.Array) -> jax.Array:
            row = jnp.asarray(real)[jnp.abs(logits[0] * 1e4).astype(jnp.int32) % len(real)]
            return sampler(key, row + 1e-6 * logits[: len(row)].astype(jnp.float32), **settings)

        return generate.generate(weights, keys, prompt, on_real_rows, steps)

    for rows in (1, 128) if on_gpu() else (4,):
        for mode in ("top_k_p", "top_p"):
            for by, sampler in {"fused": jax_sample.sample, "sort": generate.sort_sample}.items():
                labels = {"rows": rows, "mode": mode, "by": by, "tokens": rows * steps}
                function = functools.partial(loop, sampler=sampler, **MODES[mode])
                yield Job(labels, function, [weights], calls=1, key_shape=(rows,))


def eager() -> Iterator[dict[str, Any]]:
    key, logits = jax.random.key(0), jnp.arange(8.0)
    calls = {
        "fused": lambda: jax_sample.sample(key, logits),
        "fused, top_k_p": lambda: jax_sample.sample(
            key, logits, temperature=0.8, top_k=5, top_p=0.9
        ),
        "jax/categorical": lambda: jax.random.categorical(key, logits),
    }
    for by, call in calls.items():
        yield {"by": by, "microseconds": 1e6 * median_seconds(call, least_seconds=0.2)}
