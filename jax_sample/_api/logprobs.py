"""`sample_with_logprobs`, for servers and rollouts."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from .._plan import drawing
from .._spec.arrays import Arrays
from .._spec.request import Kind, Mode, Request
from .._spec.tuning import Implementation
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits
from .results import empty_lists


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
    logits: ArrayLike | Logits,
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
        number of tokens that the filters keep. An invalid row gives -1, NaN and 0. The
        log-probabilities are differentiable, with the tokens and the kept set held constant.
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
    call = call.with_draws(key, shape, mode).with_report(kind, top_n)
    return _sample_with_logprobs(call.asking("token", "logprob", "num_kept"))


@compiled
def _sample_with_logprobs(operands: Arrays, request: Request) -> SampleWithLogprobs:
    results = drawing.solve(operands, request)
    return SampleWithLogprobs(**empty_lists(results["token"]) | results)
