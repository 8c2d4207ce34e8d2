"""`kl_divergence` and `js_divergence`, for distillation and for keeping a policy near another."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._plan import divergences
from .._spec.arrays import Arrays, prefixed
from .._spec.request import Request
from .._spec.table import TINY
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits


def kl_divergence(
    p_logits: ArrayLike | Logits,
    q_logits: ArrayLike | Logits,
    *,
    temperature: ArrayLike | None = 1.0,
    bitmask: ArrayLike | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`sum(p * (log p - log q))` for each row, in float32 nats, within `1e-5 * max(1, value)`.

    p and q are the softmaxes of the two logits over `temperature`, after `bitmask`. The logits have
    one batch shape, and a token that the narrower lacks counts as -inf there. With a head, they
    never exist whole. The other arguments are `sample`'s, but the temperature must be above 0.

    A token with p = 0 adds nothing, and one with only q = 0 makes the row +inf. A row that is
    invalid on either side gives NaN. The result is differentiable in both logits.
    """
    call, of_q = _call(p_logits, q_logits, temperature, bitmask, vocab_axis, implementation)
    return _divergence(call, of_q, None)


def js_divergence(
    p_logits: ArrayLike | Logits,
    q_logits: ArrayLike | Logits,
    *,
    beta: float = 0.5,
    temperature: ArrayLike | None = 1.0,
    bitmask: ArrayLike | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`beta * KL(p, m) + (1 - beta) * KL(q, m)`, with `m = beta * p + (1 - beta) * q`.

    `beta` is a Python number strictly between 0 and 1. The rest is as in `kl_divergence`.
    """
    if isinstance(beta, bool) or not isinstance(beta, numbers.Real):
        raise TypeError(f"beta is {checks.describe(beta)}; it must be a Python number")
    if not TINY <= float(beta) < 1:
        raise ValueError(
            f"beta is {beta}; it must be strictly between 0 and 1. For either end, use "
            "kl_divergence"
        )
    call, of_q = _call(p_logits, q_logits, temperature, bitmask, vocab_axis, implementation)
    return _divergence(call, of_q, float(beta))


def _call(
    p_logits: Any,
    q_logits: Any,
    temperature: Any,
    bitmask: Any,
    vocab_axis: Any,
    implementation: Any,
) -> tuple[Call, Request]:
    """The call with both sides' inputs, and the request that describes q."""
    p, q = (
        Call.of(p_logits, implementation, "p_logits"),
        Call.of(q_logits, implementation, "q_logits"),
    )
    if p.request.batch != q.request.batch:
        raise ValueError(
            f"q_logits has the batch shape {q.request.batch}; it must have that of p_logits, "
            f"{p.request.batch}"
        )
    of_q = prefixed("q_", q.inputs)
    in_slices = p.with_inputs(**of_q).in_slices().request.in_slices
    p, q = p.with_options(in_slices=in_slices), q.with_options(in_slices=in_slices)
    axis = (
        p.split_over(vocab_axis).request.vocab_axis or q.split_over(vocab_axis).request.vocab_axis
    )
    p, q = p.split_over(axis).asking(), q.split_over(axis).asking()
    call = p._replace(vocab=max(p.vocab, q.vocab)).with_inputs(**of_q)
    call = call.with_filters(temperature=temperature, bitmask=bitmask)
    if isinstance(given := call.inputs.get("temperature"), np.ndarray) and (given < TINY).any():
        raise ValueError("temperature is 0; a divergence needs one above 0")
    return call.with_options(kind="tempered"), q.request


@compiled
def _divergence(operands: Arrays, request: Request, of_q: Request, beta: float | None) -> jax.Array:
    return divergences.solve(operands, request, of_q, beta)
