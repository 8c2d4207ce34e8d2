"""What a program feels: tokens a second of a decoding loop, and the cost of an eager call."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds
from workloads import MODES

import jax_sample

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import generate
import gpt2


def decoding(real: np.ndarray) -> Iterator[dict[str, Any]]:
    """GPT-2's shape with random weights. The sampler gets real rows, picked by its output."""
    on_gpu = jax.default_backend() == "gpu"
    dtype, steps = (jnp.bfloat16, 128) if on_gpu else (jnp.float32, 16)
    weights = jax.jit(
        lambda key: jax.tree.map(lambda x: x.astype(dtype), gpt2.random_weights(key))
    )(jax.random.key(0))
    prompt = np.arange(8, dtype=np.int32)

    def on_real_rows(key: jax.Array, logits: jax.Array, sampler: Any) -> jax.Array:
        row = jnp.asarray(real)[jnp.abs(logits[0] * 1e4).astype(jnp.int32) % len(real)]
        return sampler(key, row + 1e-6 * logits[: len(row)].astype(jnp.float32))

    for rows in (1, 128) if on_gpu else (4,):
        keys = jax.random.split(jax.random.key(1), rows)
        for mode in ("top_k_p", "top_p"):
            for by, function in {"fused": jax_sample.sample, "sort": generate.sort_sample}.items():
                sampler = functools.partial(
                    on_real_rows, sampler=functools.partial(function, **MODES[mode])
                )
                loop = functools.partial(generate.generate, weights, keys, prompt, sampler, steps)
                speed = rows * steps / median_seconds(loop)
                yield {"rows": rows, "mode": mode, "by": by, "tokens_per_second": speed}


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
