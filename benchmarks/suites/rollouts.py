"""Reinforcement learning on stored logits: drawing a rollout, and scoring it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jax_sample
from harness import workloads
from harness.cell import Source, usual_dtype
from harness.timing import Job, on_cpu
from peers import plain_jax

ENTROPY_BONUS = 0.01


def rollouts(source: Source) -> Iterator[Job]:
    def rollout(key: jax.Array, logits: jax.Array, **settings: Any) -> Any:
        drawn = jax_sample.sample_with_logprobs(key, logits, kind="filtered", **settings)
        return drawn.token, drawn.logprob

    for cell in source.step_cells(workloads.rollout_logits(source.models)):
        for step, settings in workloads.ROLLOUTS.items():
            for by, mode in {"ours": "low", "ours+cdf": "cdf", "ours+high": "high"}.items():
                yield cell.job(step, by, source.ours(rollout, **settings, mode=mode))
            yield from cell.jax_jobs(step, plain_jax.rollout_routes(settings))
        yield cell.floor()


def logprob_and_entropy(logits: Any, tokens: jax.Array, **options: Any) -> Any:
    scores = jax_sample.score(logits, tokens, kind="tempered", **options)
    return scores.logprob, scores.entropy


def _forward(score: Callable[..., Any], _: jax.Array, given: Any) -> Any:
    return score(*given[:2])


def _with_gradient(score: Callable[..., Any], _: jax.Array, given: Any) -> Any:
    def loss(logits: jax.Array, tokens: jax.Array, advantages: jax.Array) -> Any:
        logprobs, entropies = score(logits, tokens)
        return (advantages * logprobs + ENTROPY_BONUS * entropies).sum(), (logprobs, entropies)

    return jax.grad(loss, has_aux=True)(*given)


def scoring(source: Source) -> Iterator[Job]:
    rows = 16 if on_cpu() else workloads.SCORED_ROWS
    scorers = {
        "ours": (source.ours(jax_sample.log_prob, kind="raw"), source.ours(logprob_and_entropy)),
        "jax": (plain_jax.log_prob, plain_jax.score),
    }
    for cell in source.cells(source.qwen_sized, [usual_dtype()], [rows], batches=1):
        advantages = np.random.default_rng(0).standard_normal(rows, np.float32)
        others = jax.device_put((workloads.text_tokens(rows, cell.vocab), advantages))
        inputs = [(cell.inputs[0], *others)]
        for by, (log_prob, score) in scorers.items():
            steps = {
                "log_prob": functools.partial(_forward, log_prob),
                "score": functools.partial(_forward, score),
                "score+gradient": functools.partial(_with_gradient, score),
            }
            for mode, step in steps.items():
                yield Job(cell.labels | {"mode": mode, "by": by}, step, inputs, calls=1)
        yield cell.floor()
