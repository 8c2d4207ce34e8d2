"""The whole steps of a server, at the vocabulary of Qwen's models. A CPU runs them on 16 rows."""

import functools
from collections.abc import Iterator
from typing import Any

import floor
import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import workloads
from cell import Source, on_gpu, take_rows, usual_dtype
from timing import Job
from workloads import DRAFTED, MODES

import jax_sample

SOFT_CAP = 30.0  # Gemma 2's


def serve(key: jax.Array, given: Any, **options: Any) -> jax.Array:
    logits, settings = given
    return jax_sample.sample(key, logits, **settings, **options)


def serve_all(key: jax.Array, given: Any) -> Any:
    """All that the OpenAI API promises: a bias, penalties, and the model's log-probabilities."""
    logits, (settings, bias, penalties) = given
    edited = jax_sample.Logits(logits, bias=bias, penalties=jax_sample.Penalties(**penalties))
    drawn = jax_sample.sample_with_logprobs(
        key, edited, kind="raw", top_n=workloads.TOP_LOGPROBS, **settings
    )
    return drawn.token, drawn.logprob, drawn.top_tokens, drawn.top_logprobs


def steps(source: Source) -> Iterator[Job]:
    """A mixed batch, bare and with everything, and `top_k_p` on a `Logits`."""

    def top_k_p(key: jax.Array, logits: jax.Array, **fields: Any) -> jax.Array:
        return jax_sample.sample(key, jax_sample.Logits(logits, **fields), **MODES["top_k_p"])

    fields = {"soft_cap": SOFT_CAP, "vocab_size": workloads.QWEN_VOCAB_WITHOUT_PADDING}
    for cell in source.step_cells():
        settings = workloads.mixed_settings(cell.rows)
        everything = settings, workloads.biases(cell.rows), workloads.penalties(cell.rows)
        yield cell.served("serve", "fused", serve, settings)
        yield cell.served("serve_all", "fused", serve_all, everything)
        yield cell.ours("top_k_p", MODES["top_k_p"])
        for name, value in fields.items():
            yield cell.job(f"top_k_p+{name}", "fused", functools.partial(top_k_p, **{name: value}))
        yield cell.floor()


def drafts(source: Source) -> Iterator[Job]:
    """`verify_draft` on four drafted tokens a sequence. A row is one drafted token."""
    ((model, real),) = source.qwen_sized.items()
    target, tokens, draft = workloads.drafts(real)
    dtype = jnp.dtype(usual_dtype())
    sequences = jax.device_put((target.astype(dtype), tokens, draft.astype(dtype)))

    def read_both(key: jax.Array, given: Any) -> Any:
        return floor.read(key, given[0]), floor.read(key, given[2])

    def verify(key: jax.Array, given: Any, function: Any, **settings: Any) -> Any:
        return tuple(function(key, *given, **settings))

    for rows in workloads.STEP_ROWS if on_gpu() else (16,):
        labels = {"model": model, "dtype": dtype.name, "rows": rows}
        if not source.selection.allows(labels):
            continue
        inputs = [[take_rows(x, np.arange(rows // DRAFTED) % len(real)) for x in sequences]]
        calls, repeats = (16, 4) if on_gpu() and rows <= 128 else (4, 1)
        for mode, settings in workloads.DRAFTS.items():
            for by, function in {"fused": jax_sample, "jax": plain_jax}.items():
                step = functools.partial(verify, function=function.verify_draft, **settings)
                chained = calls if by == "fused" else calls // 4
                yield Job(labels | {"mode": mode, "by": by}, step, inputs, chained, repeats)
        yield Job(labels | {"mode": "read", "by": "floor"}, read_both, inputs, calls, repeats)


def top_tokens(source: Source) -> Iterator[Job]:
    """The first tokens of each row, for a beam search and for replaying a kept set."""
    for cell in source.step_cells(gpu_rows=[128]):
        for n in (8, 64, 2048):
            yield cell.job(f"n={n}", "fused", lambda _, x, n=n: jax_sample.top_tokens(x, n))
            for name, route in plain_jax.top_tokens_routes(n).items():
                yield cell.job(f"n={n}", f"jax/{name}", route, slow=name == "by_top_k" or n > 64)
        yield cell.floor()


def xla(source: Source) -> Iterator[Job]:
    """The "xla" implementation beside those of plain JAX's routes that a TPU has too."""
    for cell in source.step_cells(gpu_rows=[128]):
        jobs = []
        for mode, settings in MODES.items():
            routes = plain_jax.categorical_routes(settings)
            routes.pop("by_unstable_top_k", None)
            jobs += [cell.ours(mode, settings, "xla"), *cell.jax_jobs(mode, routes)]
        mixed = functools.partial(serve, implementation="xla")
        jobs.append(cell.served("mixed", "xla", mixed, workloads.mixed_settings(cell.rows)))
        for job in jobs:
            yield Job(job.labels, job.function, job.inputs, calls=1, key_shape=job.key_shape)
