"""`score` and `log_prob`: what a trainer or a server asks about given tokens."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._math import derivatives, elementwise
from .._math.derivatives import finite_or_zero
from .._plan import scoring
from .._spec.arrays import Arrays, only
from .._spec.request import Kind, Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits
from .results import WithLists, lists_or_none, registered


@registered
@dataclasses.dataclass(frozen=True, eq=False)
class Score(WithLists):
    """What `score` returns. With no tokens, `logprob` and `rank` are None."""

    _shaped_like = "entropy"

    logprob: jax.Array
    rank: jax.Array
    entropy: jax.Array
    top_tokens: jax.Array
    top_logprobs: jax.Array
    logsumexp: jax.Array
    mean_logprob: jax.Array


def score(
    logits: ArrayLike | Logits,
    tokens: ArrayLike | None = None,
    *,
    kind: Kind,
    top_n: int = 0,
    where: ArrayLike | None = None,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Score:
    """The log-probability and rank of given tokens and the row's entropy, from one read of the row.

    The floats are within `1e-5 * max(1, |value|)`, and differentiable with the kept set held
    constant. Under `jit`, a field that nothing reads costs nothing. If `logits` has a head, the
    logits never exist whole. For a loss that is a sum over rows, `sum_loss` is then faster.

    Args:
        tokens: integers of the batch's shape, or `[..., K]` for K tokens a row. A negative one is
            padding, with log-probability 0, rank 0 and no gradient.
        where: booleans of the batch's shape. A row that is False may hold anything, and costs no
            matmul. Its floats and ranks are 0, its top tokens -1, and it has no gradient.

    The other arguments are `sample_with_logprobs`'s.

    Returns:
        `logprob` and `rank`, which is 1 for the row's first token, in the shape of `tokens`.
        `top_tokens[..., top_n]` and their `top_logprobs`. In the batch's shape, `entropy` in nats,
        the `logsumexp` of the logits that `kind` names, and the mean of the finite
        log-probabilities, `mean_logprob`, which takes a second read.
        A token of V or more gives NaN and 0, and an invalid row gives NaN, 0 and -1.
    """
    call = Call.of(logits, implementation).in_slices(where).split_over(vocab_axis)
    call = call.with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    call = call.with_report(kind, top_n)
    of_rows = ("row_max", "log_total", "entropy", "mean_logprob")
    if tokens is None:
        return _score(call.asking(*of_rows))
    given, batch = checks.integers("tokens", tokens), call.request.batch
    if batch not in (given.shape, given.shape[:-1]):
        raise ValueError(
            f"tokens has shape {given.shape}; it must be the batch's shape {batch}, or that and "
            "one more axis"
        )
    return _score(
        call.with_inputs(tokens=given).asking(*of_rows, "scored_logprobs", "scored_ranks")
    )


@compiled
def _score(operands: Arrays, request: Request) -> Score:
    tokens, rank = operands.pop("tokens", None), len(request.batch)
    if tokens is not None:
        listed = tokens if tokens.ndim > rank else tokens[..., None]
        # The primitive needs a token even where K is 0.
        is_empty = listed.shape[-1] == 0
        operands["scored_tokens"] = (
            jnp.zeros((*request.batch, 1), jnp.int32) if is_empty else listed
        )
    results = scoring.solve(operands, request)

    temperature = elementwise.Settings.of(operands).report_temperature(request)
    row_max = jax.lax.stop_gradient(results["row_max"])[..., None]
    peak = jnp.where(jnp.isfinite(row_max), finite_or_zero(row_max) / temperature, row_max)
    results["logsumexp"] = derivatives.where_finite(peak[..., 0] + results["log_total"])
    if "where" in operands:
        skipped = {"top_tokens": -1}
        results = {
            n: elementwise.in_rows(operands["where"], x, skipped.get(n, 0))
            for n, x in results.items()
        }

    def of_tokens(name: str) -> Any:
        if tokens is None:
            return None
        return jnp.where(
            tokens < 0, 0, results[name][..., : listed.shape[-1]].reshape(tokens.shape)
        )

    return Score(
        logprob=of_tokens("scored_logprobs"),
        rank=of_tokens("scored_ranks"),
        **only(results, "entropy", "logsumexp", "mean_logprob"),
        **lists_or_none(results),
    )


def log_prob(
    logits: ArrayLike | Logits,
    tokens: ArrayLike,
    *,
    kind: Kind,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The float32 log-probability of `tokens`: `sample_with_logprobs`'s, bit for bit if native.

    `tokens` has the batch's shape, or more *leading* axes, as `sample(shape=...)` gives them. For K
    tokens a row along a *last* axis, use `score`.

    A token outside `[0, V)` gives NaN, and under "filtered" one that was not kept gives -inf. The
    result is differentiable with the kept set held constant; where it is not finite,
    its gradient is zero.
    """
    call = Call.of(logits, implementation).in_slices().split_over(vocab_axis)
    call = call.with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    given = checks.integers("tokens", tokens)
    advice = ". For K tokens a row along a last axis, use score"
    call = call.with_inputs(tokens=given).repeated("tokens' shape", given.shape, advice)
    return _log_prob(call.with_report(kind, top_n=0).asking("scored_logprobs"))


@compiled
def _log_prob(operands: Arrays, request: Request) -> jax.Array:
    tokens = operands.pop("tokens")
    return scoring.of_repeated_rows(operands, request, tokens)["scored_logprobs"]
