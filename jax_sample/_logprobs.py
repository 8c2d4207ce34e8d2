"""`sample_with_logprobs` for servers and rollouts, and `log_prob` for trainers."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _primitive, _rows
from ._arguments import checks
from ._arguments.call import Call
from ._arguments.convert import compiled
from ._arguments.table import CUT_RESULTS, RESULTS, TOP_RESULTS
from ._noise import Mode
from ._request import Arrays, Implementation, Kind, Request
from ._sample import solve_anywhere


class SampleWithLogprobs(NamedTuple):
    token: jax.Array
    logprob: jax.Array
    top_tokens: jax.Array
    top_logprobs: jax.Array
    num_kept: jax.Array


jax.export.register_namedtuple_serialization(
    SampleWithLogprobs, serialized_name="jax_sample.SampleWithLogprobs"
)


def sample_with_logprobs(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    kind: Kind,
    top_n: int = 0,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    shape: Sequence[int] | None = None,
    mode: Mode | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> SampleWithLogprobs:
    """`sample`'s token, with log-probabilities that are within `1e-5 * max(1, |value|)`.

    Args:
        kind: the log-softmax of the masked logits ("raw"), of those over the temperature
            ("tempered"), or of `filter_logits` ("filtered").
        top_n: how many of the first tokens to list, kept or not. Static, from 0 to V.

    The other arguments are `sample`'s.

    Returns:
        `token`, its `logprob`, `top_tokens[..., top_n]`, their `top_logprobs`, and `num_kept`, the
        number of tokens that the filters keep. An invalid row gives -1, NaN and 0.
    """
    call = Call.of(logits, implementation, vocab_axis).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    call = call.with_draws(key, shape, mode).with_options(
        kind=checks.choice("kind", kind, get_args(Kind)),
        top_n=checks.static_integer("top_n", top_n, 0, call.vocab),
    )
    top = TOP_RESULTS if top_n else ()
    return _sample_with_logprobs(call.asking("token", "logprob", *top, "num_kept"))


@compiled
def _sample_with_logprobs(operands: Arrays, request: Request) -> SampleWithLogprobs:
    results = solve_anywhere(operands, request)
    for name in TOP_RESULTS:
        results.setdefault(name, results["token"][..., None][..., :0].astype(RESULTS[name].dtype))
    return SampleWithLogprobs(**results)


def log_prob(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    kind: Kind,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The float32 log-probability of `tokens`: `sample_with_logprobs`'s, bit for bit if native.

    `tokens` has the batch's shape, or more leading axes. A token outside `[0, V)` gives NaN, and
    under "filtered" one that was not kept gives -inf. The result is differentiable in `logits` with
    the kept set held constant; where it is not finite, its gradient is zero.
    """
    call = Call.of(logits, implementation).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    given = checks.integers("tokens", tokens)
    call = call.with_inputs(given_token=given).repeated("tokens' shape", given.shape)
    filtered = checks.choice("kind", kind, get_args(Kind)) == "filtered"
    return _log_prob(call.asking("logprob", *(CUT_RESULTS if filtered else ["row_max"]), kind=kind))


@compiled
def _log_prob(operands: Arrays, request: Request) -> jax.Array:
    results = _primitive.solve(operands, request)
    others = {name: operand for name, operand in operands.items() if name != "logits"}
    return _with_gradient(request, operands["logits"], others, results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradient(
    request: Request, logits: jax.Array, others: Arrays, results: Arrays
) -> jax.Array:
    return results["logprob"]


@_with_gradient.defjvp
def _differentiate(request: Request, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Checkpointed, so that the backward pass keeps the logits as they are and no float32 copy.
    @jax.checkpoint
    def in_plain_jax(logits: jax.Array, others: Arrays, results: Arrays) -> jax.Array:
        logits = _rows.allowed_logits(others | {"logits": logits})
        index, row_max = _rows.token_indices(logits), results["row_max"][..., None]
        finite = jnp.isfinite(results["logprob"])
        kept = finite[..., None] & jnp.where(
            row_max == jnp.inf, logits == jnp.inf, logits > -jnp.inf
        )
        if request.kind == "filtered":
            kept &= _rows.before_cut(logits, index, results)
        z = _rows.kept_z(
            logits, kept, row_max, _rows.Settings.of(others).report_temperature(request)
        )
        chosen = jnp.where(kept & (index == others["given_token"][..., None]), z, 0).sum(-1)
        return chosen - jnp.log(jnp.where(finite, jnp.exp(z).sum(-1), 1))

    logits, *constants = primals
    _, tangent = jax.jvp(lambda x: in_plain_jax(x, *constants), (logits,), (tangents[0],))
    return _with_gradient(request, *primals), tangent
