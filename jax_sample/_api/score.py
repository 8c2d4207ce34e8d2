"""`score` and `log_prob`: what a trainer or a server asks about given tokens."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._plan import scoring
from .._spec.arrays import Arrays
from .._spec.request import Kind, Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits
from .logprobs import top_results


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Score:
    """What `score` returns. It is not a tuple, so that it can gain fields."""

    logprob: jax.Array
    rank: jax.Array
    entropy: jax.Array
    top_tokens: jax.Array
    top_logprobs: jax.Array


jax.export.register_pytree_node_serialization(
    Score,
    serialized_name="jax_sample.Score",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def score(
    logits: ArrayLike | Logits,
    tokens: ArrayLike,
    *,
    kind: Kind,
    top_n: int = 0,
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

    Log-probabilities and entropy are within `1e-5 * max(1, |value|)`, and differentiable with the
    kept set held constant. Under `jit`, a field that nothing reads costs nothing. If `logits` has a
    head, the logits never exist whole, and only reverse mode works.

    Args:
        tokens: integers of the batch's shape, or `[..., K]` for K tokens a row. A negative one is
            padding, with log-probability 0, rank 0 and no gradient.

    The other arguments are `sample_with_logprobs`'s.

    Returns:
        `logprob` and `rank`, which is 1 for the row's first token, in the shape of `tokens`.
        `entropy`, in nats, in the batch's. `top_tokens[..., top_n]` and their `top_logprobs`.
        A token of V or more gives NaN and 0, and an invalid row gives NaN, 0 and -1.
    """
    call = Call.of(logits, implementation).split_over(vocab_axis)
    call = call.with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    given, batch = checks.integers("tokens", tokens), call.request.batch
    if batch not in (given.shape, given.shape[:-1]):
        raise ValueError(
            f"tokens has shape {given.shape}; it must be the batch's shape {batch}, or that and "
            "one more axis"
        )
    call = call.with_inputs(tokens=given).with_report(kind, top_n)
    return _score(call.asking("scored_logprobs", "scored_ranks", "entropy"))


@compiled
def _score(operands: Arrays, request: Request) -> Score:
    tokens = operands.pop("tokens")
    count = tokens.shape[-1] if tokens.ndim > len(request.batch) else 1
    # The primitive needs a token even where K is 0.
    listed = jnp.zeros((*request.batch, 1), jnp.int32) if count == 0 else tokens
    listed = listed if listed.ndim > len(request.batch) else listed[..., None]
    results = scoring.solve(operands | {"scored_tokens": listed}, request)

    def unless_padding(name: str) -> jax.Array:
        return jnp.where(tokens < 0, 0, results[name][..., :count].reshape(tokens.shape))

    top = jax.lax.stop_gradient(top_results(results, like=results["entropy"]))
    logprob, rank = unless_padding("scored_logprobs"), unless_padding("scored_ranks")
    return Score(logprob, rank, results["entropy"], **top)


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
    result is differentiable in `logits` with the kept set held constant; where it is not finite,
    its gradient is zero.
    """
    call = Call.of(logits, implementation).split_over(vocab_axis)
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
