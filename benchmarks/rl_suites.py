"""The suites of reinforcement learning. A CPU runs them on fewer rows."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import workloads
from cell import Source, on_gpu, usual_dtype
from timing import Job

import jax_sample

PARTICLES = 1_000_000
ENTROPY_BONUS = 0.01


def rollouts(source: Source) -> Iterator[Job]:
    """A token and its filtered log-probability, with each kind of noise."""

    def rollout(key: jax.Array, logits: jax.Array, **settings: Any) -> Any:
        drawn = jax_sample.sample_with_logprobs(key, logits, kind="filtered", **settings)
        return drawn.token, drawn.logprob

    models, rows = workloads.rollout_logits(source.models), workloads.STEP_ROWS
    shapes = [usual_dtype()], rows if on_gpu() else (16,), workloads.STEP_BATCHES
    for cell in source.cells(models, *shapes):
        yield cell.floor()
        for step, settings in workloads.ROLLOUTS.items():
            for by, mode in {"fused": "low", "cdf": "cdf", "high": "high"}.items():
                yield cell.job(step, by, functools.partial(rollout, **settings, mode=mode))
            yield from cell.jax_jobs(step, plain_jax.rollout_routes(settings))


def _score(logits: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores = jax_sample.score(logits, tokens, kind="tempered")
    return scores.logprob, scores.entropy


def _with_gradients(score: Callable[..., Any], entropy: bool) -> Callable[..., Any]:
    """A policy-gradient step on `(arrays, tokens, advantages)`: the scores, and every gradient."""

    def loss(arrays: Any, tokens: jax.Array, advantages: jax.Array) -> Any:
        logprobs, entropies = score(*arrays, tokens)
        if not entropy:
            return (advantages * logprobs).sum(), logprobs
        return (advantages * logprobs + ENTROPY_BONUS * entropies).sum(), (logprobs, entropies)

    return lambda _, given: jax.grad(loss, has_aux=True)(*given)


def _tokens_and_advantages(rows: int) -> tuple[jax.Array, jax.Array]:
    advantages = np.random.default_rng(0).standard_normal(rows, np.float32)
    return jax.device_put((workloads.text_tokens(rows), advantages))


def scoring(source: Source) -> Iterator[Job]:
    """The log-probability and the entropy of stored logits, without and with the gradient."""
    rows = 8192 if on_gpu() else 16
    for cell in source.cells(source.qwen_sized, [usual_dtype()], [rows], batches=1):
        yield cell.floor()
        inputs = [(cell.inputs, *_tokens_and_advantages(rows))]
        for by, score in {"fused": _score, "jax": plain_jax.score}.items():
            steps = {
                "score": lambda _, given, score=score: score(*given[0], given[1]),
                "score and gradient": _with_gradients(score, entropy=True),
            }
            for mode, step in steps.items():
                yield Job(cell.labels | {"mode": mode, "by": by}, step, inputs, calls=1)


def head(source: Source) -> Iterator[Job]:
    """Scores from hidden states, with the gradients of those and of the head."""
    rows, width = workloads.GPU_HIDDEN_SHAPE if on_gpu() else (256, 64)

    @jax.jit
    def factors(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key)
        hidden = jax.random.normal(keys[0], (rows, width))
        weights = 3 / width**0.5 * jax.random.normal(keys[1], (width, workloads.QWEN_VOCAB))
        return hidden.astype(usual_dtype()), weights.astype(usual_dtype())

    inputs = [(factors(jax.random.key(1)), *_tokens_and_advantages(rows))]

    def job(mode: str, by: str, step: Callable[..., Any]) -> Job:
        labels = {"model": "random", "dtype": usual_dtype(), "rows": rows, "mode": mode, "by": by}
        return Job(labels, step, inputs, calls=1)

    scorers = {
        "fused": lambda x, weights, tokens: _score(jax_sample.Logits(x, head=weights), tokens),
        "jax": lambda x, weights, tokens: plain_jax.score(x @ weights, tokens),
        "jax-sliced": plain_jax.score_in_slices,
    }
    yield job("one matmul", "floor", lambda _, given: jnp.matmul(*given[0]))
    for mode, entropy in {"logprob": False, "logprob and entropy": True}.items():
        for by, score in scorers.items():
            yield job(mode, by, _with_gradients(score, entropy))


def particles(source: Source) -> Iterator[Job]:
    """A million draws from one row of a million, as a particle filter makes."""
    logits = np.random.default_rng(0).standard_normal(PARTICLES, np.float32)
    logits, probabilities = jax.device_put((logits, np.exp(logits) / np.exp(logits).sum()))
    labels = {"model": "normal", "dtype": "float32", "rows": 1, "mode": "a million draws"}

    def ours(key: jax.Array, logits: jax.Array) -> jax.Array:
        return jax_sample.sample(key, logits, shape=(PARTICLES,), mode="cdf")

    def choice(key: jax.Array, probabilities: jax.Array) -> jax.Array:
        return jax.random.choice(key, PARTICLES, (PARTICLES,), p=probabilities)

    calls = 4 if on_gpu() else 1
    yield Job(labels | {"by": "cdf"}, ours, [logits], calls)
    yield Job(labels | {"by": "jax/choice"}, choice, [probabilities], calls)


def many_draws(source: Source) -> Iterator[Job]:
    """`shape=` on one row, as for a group of rollouts from one prompt."""

    def ours(key: jax.Array, logits: jax.Array, draws: int, **settings: Any) -> jax.Array:
        return jax_sample.sample(key, logits, shape=(draws, 1), **settings)

    codebook = {"normal x 1,000": 3 * np.random.default_rng(0).standard_normal((16, 1000))}
    long_draws = 256 if on_gpu() else 32
    for models, counts in ((source.qwen_sized, (1, long_draws)), (codebook, (16_384,))):
        for cell in source.cells(models, [usual_dtype()], [1]):
            for draws, (mode, settings) in itertools.product(counts, workloads.MODES.items()):
                step = f"{mode} x {draws}"
                draw = functools.partial(ours, draws=draws, **settings)
                yield cell.job(step, "fused", draw, slow=draws > 1)
                if draws > 1:
                    draw = functools.partial(plain_jax.many_draws, draws=draws, **settings)
                    yield cell.job(step, "jax", draw, slow=True)
