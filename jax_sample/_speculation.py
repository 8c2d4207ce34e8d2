"""Speculative decoding's accept-or-replace step."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _edits, _noise, _primitive, _rows, _source
from ._arguments import checks
from ._arguments.call import Call
from ._arguments.convert import compiled
from ._arguments.table import LOGITS_PARTS, PENALTIES, SETTINGS
from ._logits import Logits
from ._noise import Mode
from ._request import Arrays, Implementation, Request
from ._sharding import shards


class VerifiedDraft(NamedTuple):
    tokens: jax.Array
    num_accepted: jax.Array


jax.export.register_namedtuple_serialization(
    VerifiedDraft, serialized_name="jax_sample.VerifiedDraft"
)


def verify_draft(
    key: ArrayLike,
    target_logits: ArrayLike | Logits,
    draft_tokens: ArrayLike,
    draft_logits: ArrayLike | Logits | None = None,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    mode: Mode | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> VerifiedDraft:
    """Accepts a prefix of a draft and draws one more token, all distributed as `sample`'s are.

    Args:
        key: one key, or one for each sequence, independent of the draft's.
        target_logits: `[..., K + 1, V]`. The filters apply to these.
        draft_tokens: `[..., K]`. A token outside `[0, V)`, such as -1, ends a short draft.
        draft_logits: `[..., K, V]`, the distribution that the draft was really drawn from, its own
            filters included. Its vocabulary may be smaller. None is a deterministic draft.

    Settings are per sequence, and so are `Penalties`. `bitmask`, `allowed` and `bias` are per
    position. Otherwise they are `sample`'s. `mode` matters only to the last draw.

    Returns:
        `tokens[..., K + 1]`, which is -1 after the drawn one, and `num_accepted`. Both are all -1
        for a sequence that reaches an invalid position.
    """
    call = Call.of(target_logits, implementation, name="target_logits", by_sequence=True)
    call = call.split_over(vocab_axis).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    *batch, positions, _ = call.inputs["logits"].shape
    if positions == 0:
        raise ValueError("target_logits has no positions; it must be [..., K + 1, V]")
    shape = (*batch, positions - 1)
    tokens = checks.integers("draft_tokens", draft_tokens)
    if tokens.shape != shape:
        raise ValueError(f"draft_tokens has shape {tokens.shape}; these target_logits need {shape}")
    call = call.with_inputs(draft_tokens=tokens).with_draws(key, None, mode).asking("token")
    if draft_logits is None:
        return _verify_draft(call, None)

    draft = Call.of(draft_logits, implementation, name="draft_logits", by_sequence=True)
    draft = draft.split_over(call.request.vocab_axis).asking()
    rows = draft.inputs["logits"].shape[:-1]
    if rows != shape or draft.vocab > call.vocab:
        raise ValueError(
            f"draft_logits has shape {(*rows, draft.vocab)}; these target_logits "
            f"need {(*shape, call.vocab)}, or fewer tokens"
        )
    inputs = {f"draft_{name}": value for name, value in draft.inputs.items()}
    of_draft = draft.request.but(vocab_axis=call.request.vocab_axis)
    return _verify_draft(call.with_inputs(**inputs), of_draft)


@compiled
def _verify_draft(operands: Arrays, request: Request, of_draft: Request | None) -> VerifiedDraft:
    """`of_draft` describes the draft's logits, if there are any."""
    operands = jax.lax.stop_gradient(operands)
    tokens, draft = operands["draft_tokens"], _draft_operands(operands)
    operands = _source.without(operands, *(f"draft_{name}" for name in draft))
    operands, request = _for_each_position(operands, request, tokens)
    if of_draft is not None:
        draft, of_draft = _for_each_position(draft, of_draft, tokens)
        operands |= {f"draft_{name}": array for name, array in draft.items()}
    verify = functools.partial(_verify_whole_rows, of_draft=of_draft)
    if request.vocab_axis is None:
        return verify(operands, request)
    return shards.with_whole_rows(verify, operands, request)


def _for_each_position(
    operands: Arrays, request: Request, draft_tokens: jax.Array
) -> tuple[Arrays, Request]:
    """Applies the parts of a `Logits`. A position counts the drafted tokens before it too."""
    operands = _source.with_head_applied(operands, request)
    if "output_tokens" in operands:
        sequence_axes, rows = draft_tokens.ndim - 1, operands["logits"].shape[:-1]
        of_sequence = _source.only(operands, "output_tokens", "prompt_tokens", *PENALTIES)
        operands = operands | {n: jnp.expand_dims(x, sequence_axes) for n, x in of_sequence.items()}
        shape = (*rows, draft_tokens.shape[-1])
        position, drafted_at = (
            jax.lax.broadcasted_iota(jnp.int32, shape, len(rows) + at) for at in (-1, 0)
        )
        earlier = jnp.where(drafted_at < position, draft_tokens[..., None, :], -1)
        output = operands["output_tokens"]
        output = jnp.broadcast_to(output, (*rows, output.shape[-1]))
        operands["output_tokens"] = jnp.concatenate([output, earlier], -1)
    return _edits.applied(operands, request)


def _draft_operands(operands: Arrays) -> Arrays:
    names = (*LOGITS_PARTS, "bitmask")
    return {name: operands[f"draft_{name}"] for name in names if f"draft_{name}" in operands}


def _verify_whole_rows(
    operands: Arrays, request: Request, of_draft: Request | None
) -> VerifiedDraft:
    length, vocab = operands["draft_tokens"].shape[-1], operands["logits"].shape[-1]
    # The last position counts as one more draft token, which is never accepted.
    draft = _extend(operands["draft_tokens"], -1)
    drafted = (draft >= 0) & (draft < vocab)

    rows, settings = _source.only(operands, "logits", "bitmask"), _source.only(operands, *SETTINGS)
    of_positions = {name: x[..., None] for name, x in settings.items()}
    is_padding = draft >= (request.vocab_size or vocab)
    target = _primitive.solve(
        rows | of_positions | {"given_token": jnp.where(drafted & ~is_padding, draft, 0)},
        request.on_rows(draft.shape, *_rows.cut_results(request), "logprob"),
    )
    log_q = _extend(_draft_logprobs(operands, of_draft), 0)
    invalid = jnp.isnan(target["row_max"]) | (drafted & jnp.isnan(log_q))

    accept_key, draw_key = (_noise.fold_in(operands["key"], half) for half in (0, 1))
    position = _rows.token_indices(draft)
    u = request.noise.uniform(accept_key, request.noise_place(operands)[..., :1], position, length)
    has_weight = drafted & ~is_padding & (log_q > -jnp.inf)
    ratio = jnp.exp(target["logprob"] - jnp.where(has_weight, log_q, 0))
    stop = jax.lax.argmin(has_weight & (u < ratio), draft.ndim - 1, jnp.int32)

    def at_stop(array: jax.Array) -> jax.Array:
        index = stop.reshape(stop.shape + (1,) * (array.ndim - stop.ndim))
        return jnp.take_along_axis(array, index, stop.ndim, mode="clip").squeeze(stop.ndim)

    p = jax.nn.softmax(
        _rows.z_after_cut(
            jax.tree.map(at_stop, rows) | settings, request, jax.tree.map(at_stop, target)
        )
    )
    if of_draft is not None and length != 0:
        logits = _rows.final_logits(jax.tree.map(at_stop, _draft_operands(operands)), of_draft)
        q = _draft_distribution(logits, at_stop(drafted), vocab)
    else:
        q = (_rows.token_indices(p) == at_stop(draft)[..., None]).astype(jnp.float32)
    # Equal distributions leave nothing, even where XLA rounds the two differently.
    residual = jnp.where(p - q > 1e-6 * p, p - q, 0)
    use_residual = at_stop(drafted) & (residual.max(-1) > 0)
    last_draw = {
        "logits": jnp.log(jnp.where(use_residual[..., None], residual, p)),
        "key": draw_key,
    }
    drawn = _primitive.solve(
        last_draw | _source.only(operands, "noise_place"),
        request.for_other_logits(request.batch, "token", noise=request.noise),
    )["token"]

    stop, failed = stop[..., None], at_stop(invalid)[..., None]
    tokens = jnp.where(position < stop, draft, jnp.where(position == stop, drawn[..., None], -1))
    return VerifiedDraft(jnp.where(failed, -1, tokens), jnp.where(failed, -1, stop)[..., 0])


def _draft_logprobs(operands: Arrays, of_draft: Request | None) -> jax.Array:
    """Each draft token's log-probability under the draft. It is NaN only in an invalid row."""
    tokens = operands["draft_tokens"]
    if of_draft is None:
        return jnp.zeros_like(tokens, jnp.float32)
    exists = (tokens >= 0) & (tokens < (of_draft.vocab_size or operands["draft_logits"].shape[-1]))
    logprobs = _primitive.solve(
        _draft_operands(operands) | {"given_token": jnp.where(exists, tokens, 0)},
        of_draft.on_rows(tokens.shape, "row_max", "logprob"),
    )["logprob"]
    return jnp.where(exists | jnp.isnan(logprobs), logprobs, -jnp.inf)


def _draft_distribution(logits: jax.Array, drafted: jax.Array, vocab: int) -> jax.Array:
    """The softmax, over the target's vocabulary. A row that drafted nothing may hold anything."""
    logits = jnp.where(drafted[..., None], logits, 0)
    q = jax.nn.softmax(_rows.scaled(logits, logits.max(-1, keepdims=True), jnp.float32(1)))
    return _extend(q, 0, vocab - q.shape[-1])


def _extend(array: jax.Array, value: int, count: int = 1) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)], constant_values=value)
