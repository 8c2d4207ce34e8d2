"""The whole steps of a server, at the vocabulary of Qwen's models."""

from collections.abc import Iterator
from typing import Any

import jax

import jax_sample
from harness import workloads
from harness.cell import Source
from harness.timing import Job
from harness.workloads import MODES

SOFT_CAP = 30.0  # Gemma 2's


def serve(key: jax.Array, given: Any, **options: Any) -> jax.Array:
    logits, settings = given
    return jax_sample.sample(key, logits, **settings, **options)


def serve_all(key: jax.Array, given: Any, **options: Any) -> Any:
    """All that the OpenAI API promises: a bias, penalties, and the model's log-probabilities."""
    logits, (settings, bias, penalties) = given
    edited = jax_sample.Logits(logits, bias=bias, penalties=jax_sample.Penalties(**penalties))
    drawn = jax_sample.sample_with_logprobs(
        key, edited, kind="raw", top_n=workloads.TOP_LOGPROBS, **settings, **options
    )
    return drawn.token, drawn.logprob, drawn.top_tokens, drawn.top_logprobs


def steps(source: Source) -> Iterator[Job]:
    top_k_p = source.ours(jax_sample.sample, **MODES["top_k_p"])
    unpadded = workloads.QWEN_VOCAB_WITHOUT_PADDING
    draws = {
        "top_k_p": top_k_p,
        "top_k_p+soft_cap": lambda key, x: top_k_p(key, jax_sample.Logits(x, soft_cap=SOFT_CAP)),
        "top_k_p+vocab_size": lambda key, x: top_k_p(
            key, jax_sample.Logits(x, vocab_size=unpadded)
        ),
        "top_k_p+astype": lambda key, x: top_k_p(key, x.astype("float32")),
        "top_p": source.ours(jax_sample.sample, **MODES["top_p"]),
    }
    for cell in source.step_cells():
        settings = workloads.mixed_settings(cell.rows)
        everything = settings, workloads.biases(cell.rows), workloads.penalties(cell.rows)
        yield cell.served("serve", source.ours(serve), settings)
        yield cell.served("serve_all", source.ours(serve_all), everything)
        yield from (cell.job(mode, "ours", draw) for mode, draw in draws.items())
        yield cell.floor()
