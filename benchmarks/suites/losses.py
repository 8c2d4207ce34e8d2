"""A trainer's last step: a mean loss and its gradients, from hidden states and a tied table."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sample
from harness import workloads
from harness.cell import Source, usual_dtype
from harness.timing import Job, on_cpu
from peers import levanter_loss, plain_jax
from suites.rollouts import ENTROPY_BONUS, logprob_and_entropy


class Batch(NamedTuple):
    tokens: jax.Array
    mask: jax.Array | None
    old_logprobs: jax.Array
    advantages: jax.Array
    teacher: tuple[jax.Array, jax.Array]  # its hidden states and its table


Loss = Callable[[jax.Array, jax.Array, Batch], jax.Array]  # a sum, of hidden states and a table


def _grpo(score: Any, logits: Any, tokens: Any, old: jax.Array, advantages: jax.Array) -> Any:
    logprobs, entropies = score(logits, tokens)
    ratios = jnp.exp(logprobs - old)
    gains = jnp.minimum(ratios * advantages, jnp.clip(ratios, 0.8, 1.2) * advantages)
    return -gains - ENTROPY_BONUS * entropies


def _cross_entropies(source: Source) -> dict[str, Loss]:
    log_prob = source.ours(jax_sample.log_prob, kind="raw")

    def by_sum_loss(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        logits = jax_sample.Logits(hidden, embedding=table)
        return -jax_sample.sum_loss(log_prob, logits, batch.tokens, where=batch.mask)

    def by_score(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        logits, score = jax_sample.Logits(hidden, embedding=table), source.ours(jax_sample.score)
        return -score(logits, batch.tokens, kind="raw", where=batch.mask).logprob.sum()

    def stored(log_prob: Any, hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        return -log_prob(hidden @ table.T, batch.tokens).sum(where=batch.mask)

    return {
        "ours": by_sum_loss,
        "ours+score": by_score,
        "jax/logsumexp": functools.partial(stored, plain_jax.log_prob),
        "jax/two_reads": functools.partial(stored, lambda *given: plain_jax.score(*given)[0]),
    }


def _grpos(source: Source) -> dict[str, Loss]:
    def ours(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        loss = functools.partial(_grpo, source.ours(logprob_and_entropy))
        logits = jax_sample.Logits(hidden, embedding=table)
        return jax_sample.sum_loss(loss, logits, batch.tokens, batch.old_logprobs, batch.advantages)

    def stored(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        others = batch.tokens, batch.old_logprobs, batch.advantages
        return _grpo(plain_jax.score, hidden @ table.T, *others).sum()

    return {"ours": ours, "jax": stored}


def _distillations(source: Source) -> dict[str, Loss]:
    def ours(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        both = (jax_sample.Logits(x, embedding=w) for x, w in (batch.teacher, (hidden, table)))
        return jax_sample.sum_loss(source.ours(jax_sample.kl_divergence), *both)

    def stored(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        both = (x @ w.T for x, w in (batch.teacher, (hidden, table)))
        return plain_jax.kl_divergence(*both).sum()

    return {"ours": ours, "jax": stored}


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _factors(key: jax.Array, rows: int, width: int, vocab: int) -> tuple[jax.Array, jax.Array]:
    """Their logits have a deviation of 3."""
    keys = jax.random.split(key)
    hidden = jax.random.normal(keys[0], (rows, width))
    table = 3 / width**0.5 * jax.random.normal(keys[1], (vocab, width))
    return hidden.astype(usual_dtype()), table.astype(usual_dtype())


def _step(loss: Loss, trained: tuple[int, ...], _: jax.Array, given: Any) -> Any:
    def mean(hidden: jax.Array, table: jax.Array, batch: Batch) -> jax.Array:
        count = len(hidden) if batch.mask is None else batch.mask.sum(dtype=jnp.float32)
        return loss(hidden, table, batch) / count

    return jax.value_and_grad(mean, trained)(*given)


def losses(source: Source) -> Iterator[Job]:
    rows, width, vocab = shape = workloads.CPU_LOSS_SHAPE if on_cpu() else workloads.LOSS_SHAPE
    labels = {"model": f"width {width}", "dtype": usual_dtype(), "rows": rows, "vocab": vocab}
    if not source.selection.allows(labels):
        return
    (hidden, table), teacher = (_factors(jax.random.key(seed), *shape) for seed in (1, 2))
    old_logprobs, advantages = np.random.default_rng(0).standard_normal((2, rows), np.float32)
    # The old policy is as far from these random tokens as the new one, so only some ratios clip.
    old_logprobs -= np.log(vocab) + 4.5
    tokens = jnp.asarray(workloads.text_tokens(rows, vocab))
    whole = Batch(tokens, None, jnp.asarray(old_logprobs), jnp.asarray(advantages), teacher)
    padded = whole._replace(mask=jax.device_put(workloads.half_padded(rows)))

    cross_entropies = _cross_entropies(source)
    head = None
    if importlib.util.find_spec("levanter") and source.selection.wants_family("levanter"):
        head = table.T  # Levanter takes it as [D, V], so that copy is made before the timing.
        for name, route in levanter_loss.ROUTES.items():
            cross_entropies[f"levanter/{name}"] = route
    cases = {
        "cross_entropy": (cross_entropies, whole, (0, 1)),
        "grpo": (_grpos(source), whole, (0, 1)),
        "half_padding": (cross_entropies, padded, (0, 1)),
        "frozen_head": (cross_entropies, whole, (0,)),
        "teacher_kl": (_distillations(source), whole, (0, 1)),
    }

    def job(mode: str, by: str, step: Callable[..., Any], given: Any) -> Job:
        return Job(labels | {"mode": mode, "by": by}, step, [given], calls=1, warm=True)

    for mode, (contenders, batch, trained) in cases.items():
        for by, loss in contenders.items():
            given = hidden, head if by.startswith("levanter") else table, batch
            yield job(mode, by, functools.partial(_step, loss, trained), given)
    yield job("one matmul", "floor", lambda _, given: given[0] @ given[1].T, (hidden, table))
