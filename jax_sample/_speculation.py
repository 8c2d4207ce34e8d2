"""Speculative decoding's accept-or-replace step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _noise, _primitive, _rows
from ._arguments import checks
from ._arguments.call import Call
from ._arguments.convert import compiled
from ._arguments.table import CUT_RESULTS, SETTINGS
from ._noise import Mode
from ._request import Arrays, Implementation, Request
from ._sample import apply_cut


class VerifiedDraft(NamedTuple):
    tokens: jax.Array
    num_accepted: jax.Array


jax.export.register_namedtuple_serialization(
    VerifiedDraft, serialized_name="jax_sample.VerifiedDraft"
)


def verify_draft(
    key: ArrayLike,
    target_logits: ArrayLike,
    draft_tokens: ArrayLike,
    draft_logits: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
) -> VerifiedDraft:
    """Accepts a prefix of a draft and draws one more token, all distributed as `sample`'s are.

    Args:
        key: one key, or one for each sequence, independent of the draft's.
        target_logits: `[..., K + 1, V]`. The filters apply to these.
        draft_tokens: `[..., K]`. A token outside `[0, V)`, such as -1, ends a short draft.
        draft_logits: `[..., K, V]`, the distribution that the draft was really drawn from, its own
            filters included. None is a deterministic draft.

    Settings are per sequence and `bitmask` is per position; otherwise they are `sample`'s.

    Returns:
        `tokens[..., K + 1]`, which is -1 after the drawn one, and `num_accepted`. Both are all -1
        for a sequence that reaches an invalid position.
    """
    call = Call.of(target_logits, implementation, name="target_logits", by_sequence=True)
    call = call.with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    *batch, positions, _ = call.inputs["logits"].shape
    draft_shape = (*batch, positions - 1)
    draft = {"draft_tokens": checks.integers("draft_tokens", draft_tokens)}
    if draft_logits is not None:
        draft["draft_logits"] = checks.logits("draft_logits", draft_logits)
    for (name, array), shape in zip(
        draft.items(), (draft_shape, (*draft_shape, call.vocab)), strict=False
    ):
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}; these target_logits need {shape}")
    return _verify_draft(call.with_inputs(**draft).with_draws(key, None, mode).asking("token"))


@compiled
def _verify_draft(operands: Arrays, request: Request) -> VerifiedDraft:
    draft, logits = operands["draft_tokens"], operands["logits"]
    length, vocab = draft.shape[-1], logits.shape[-1]
    if "bitmask" in operands:
        operands["bitmask"] = jax.lax.broadcast_to_rank(operands["bitmask"], logits.ndim)
    # The last position is a draft token that is never accepted.
    draft = _extend(draft, -1)
    drafted = (draft >= 0) & (draft < vocab)

    rows = {name: operands[name] for name in ("logits", "bitmask") if name in operands}
    settings = {name: operands[name] for name in SETTINGS if name in operands}
    target = _primitive.solve(
        rows | {name: x[..., None] for name, x in settings.items()} | {"given_token": draft},
        request.but(
            batch=draft.shape, results=("logprob", *CUT_RESULTS), noise=request.noise.along(())
        ),
    )
    log_ratio, invalid = target["logprob"], jnp.isnan(target["row_max"])
    if "draft_logits" in operands:
        log_q = _primitive.solve(
            {"logits": operands["draft_logits"], "given_token": operands["draft_tokens"]},
            request.for_other_logits(operands["draft_tokens"].shape, "logprob"),
        )["logprob"]
        log_ratio -= _extend(log_q, 0)
        invalid |= drafted & jnp.isnan(_extend(log_q, 0))

    accept_key, draw_key = (_noise.fold_in(operands["key"], half) for half in (0, 1))
    position = _rows.token_indices(draft)
    u = request.noise.uniform(accept_key, request.noise_place(operands)[..., :1], position, length)
    stop = jax.lax.argmin(u < jnp.exp(log_ratio), draft.ndim - 1, jnp.int32)

    def at_stop(array: jax.Array) -> jax.Array:
        index = stop.reshape(stop.shape + (1,) * (array.ndim - stop.ndim))
        return jnp.take_along_axis(array, index, stop.ndim, mode="clip").squeeze(stop.ndim)

    p = jax.nn.softmax(
        apply_cut(jax.tree.map(at_stop, rows) | settings, jax.tree.map(at_stop, target))
    )
    if "draft_logits" in operands and length:
        q = jax.nn.softmax(_unfiltered_z(at_stop(operands["draft_logits"])))
    else:
        q = (_rows.token_indices(p) == at_stop(draft)[..., None]).astype(jnp.float32)
    # Equal distributions leave nothing, even where XLA rounds the two differently.
    residual = jnp.where(p - q > 1e-6 * p, p - q, 0)
    use_residual = at_stop(drafted) & (residual.max(-1) > 0)
    drawn = _primitive.solve(
        {"logits": jnp.log(jnp.where(use_residual[..., None], residual, p)), "key": draw_key},
        request.but(all_greedy=False, top_k_bound=None),
    )["token"]

    stop, failed = stop[..., None], at_stop(invalid)[..., None]
    tokens = jnp.where(position < stop, draft, jnp.where(position == stop, drawn[..., None], -1))
    return VerifiedDraft(jnp.where(failed, -1, tokens), jnp.where(failed, -1, stop)[..., 0])


def _extend(array: jax.Array, value: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)], constant_values=value)


def _unfiltered_z(logits: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return _rows.scaled(logits, logits.max(-1, keepdims=True), jnp.float32(1))
