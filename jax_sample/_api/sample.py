"""`sample` and `filter_logits`."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._math import heads
from .._plan import drawing
from .._spec.arrays import Arrays
from .._spec.request import Mode, Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits


def sample(
    key: ArrayLike,
    logits: ArrayLike | Logits,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    shape: Sequence[int] | None = None,
    replace: bool = True,
    mode: Mode | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Draws a token from each row: `jax.random.categorical(key, filter_logits(logits, ...))`.

    A setting is a scalar, or an array of the batch's rank whose every axis is full or 1, and may be
    traced. None is off. The token differs from exact arithmetic's only where that is within 1e-5
    of a tie.

    Args:
        key: one key, or an array of the batch's rank. Rows share a key along its axes of size 1.
        logits: `[..., V]` in float16, bfloat16, float32 or float64, taken as float32; or `Logits`.
        temperature: divides the logits. 0 is greedy.
        top_k: keeps the first k tokens, the lower index first among ties. Off if <= 0 or >= V.
        top_p: keeps tokens until they hold this share of the weight that top-k kept.
        min_p: keeps tokens with at least this share of the first token's probability.
        bitmask: int32 `[W]` or `[..., W]`. Bit `i % 32` of word `i // 32` allows token i.
            Or booleans, one for each token.
        temperature_last: top-p and min-p weigh at temperature 1.
        shape: `(n, *batch)` draws n times from each row.
        replace: if False, those n tokens are distinct. Where fewer are kept, the rest are -1.
        mode: "low" or "high", the noise's range, as in `jax.random.categorical`. "cdf" draws from
            the same distribution with one 64-bit number a row. It is faster and has an exact tail,
            but its token is not `categorical`'s.
        vocab_axis: the mesh axis over which the vocabulary is split. Explicit axes need none.
        implementation: "fused", "cub" or "xla". None is "fused" where that can run.

    Returns:
        int32 tokens of the batch's shape, or of `shape`. A row with a NaN, with no allowed logit
        above -inf, or with an invalid traced setting gives -1.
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
    if checks.choice("replace", replace, (False, True)):
        return _sample(call.with_draws(key, shape, mode).asking("token"))
    return _sample_without_replacement(call.with_draws(key, None, mode), shape)


@compiled
def _sample(operands: Arrays, request: Request) -> jax.Array:
    return drawing.solve(operands, request)["token"]


def _sample_without_replacement(call: Call, shape: Sequence[int] | None) -> jax.Array:
    if call.request.noise.mode == "cdf":
        raise ValueError('mode is "cdf"; with replace=False it must be "low" or "high"')
    batch = call.request.batch
    shape = batch if shape is None else checks.sizes("shape", shape)
    draws = shape[: max(len(shape) - len(batch), 0)]
    count = math.prod(draws)
    if (*draws, *batch) != shape or jax.export.is_symbolic_dim(count) or count > call.vocab:
        raise ValueError(
            f"shape is {shape}; with replace=False it must be a fixed number of draws, at most "
            f"V = {call.vocab}, and then the batch shape {batch}"
        )
    tokens = _distinct_tokens(call.with_options(top_n=count).asking())
    return jnp.moveaxis(tokens, -1, 0).reshape(shape)


@compiled
def _distinct_tokens(operands: Arrays, request: Request) -> jax.Array:
    return drawing.without_replacement(operands, request)


def filter_logits(
    logits: ArrayLike | Logits,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns float32 `(logits - max) / temperature` for the tokens that `sample` keeps, else -inf.

    The arguments are `sample`'s. An invalid row is all NaN. The result is differentiable, with
    the kept set and the maximum held constant.
    """
    call = Call.of(logits, implementation).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    return _filter_logits(call.asking())


@compiled
def _filter_logits(operands: Arrays, request: Request) -> jax.Array:
    return drawing.filtered(heads.applied(operands, request), request)
