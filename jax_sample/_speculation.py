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
    temperature: ArrayLike | None = 1.0,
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
            filters included. Its vocabulary may be smaller. None is a deterministic draft.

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
    shape = (*batch, positions - 1)
    tokens = checks.integers("draft_tokens", draft_tokens)
    if tokens.shape != shape:
        raise ValueError(f"draft_tokens has shape {tokens.shape}; these target_logits need {shape}")
    call = call.with_inputs(draft_tokens=tokens)
    if draft_logits is not None:
        logits = checks.logits("draft_logits", draft_logits)
        if logits.shape[:-1] != shape or logits.shape[-1] > call.vocab:
            raise ValueError(
                f"draft_logits has shape {logits.shape}; these target_logits need "
                f"{(*shape, call.vocab)}, or fewer tokens"
            )
        call = call.with_inputs(draft_logits=logits)
    return _verify_draft(call.with_draws(key, None, mode).asking("token"))


@compiled
def _verify_draft(operands: Arrays, request: Request) -> VerifiedDraft:
    length, vocab = operands["draft_tokens"].shape[-1], operands["logits"].shape[-1]
    # The last position counts as one more draft token, which is never accepted.
    draft = _extend(operands["draft_tokens"], -1)
    drafted = (draft >= 0) & (draft < vocab)

    rows = {name: operands[name] for name in ("logits", "bitmask") if name in operands}
    settings = {name: operands[name] for name in SETTINGS if name in operands}
    of_positions = {name: x[..., None] for name, x in settings.items()}
    target = _primitive.solve(
        rows | of_positions | {"given_token": jnp.where(drafted, draft, 0)},
        request.but(
            batch=draft.shape, results=("logprob", *CUT_RESULTS), noise=request.noise.along(())
        ),
    )
    log_q = _extend(_draft_logprobs(operands, request), 0)
    invalid = jnp.isnan(target["row_max"]) | (drafted & jnp.isnan(log_q))

    accept_key, draw_key = (_noise.fold_in(operands["key"], half) for half in (0, 1))
    position = _rows.token_indices(draft)
    u = request.noise.uniform(accept_key, request.noise_place(operands)[..., :1], position, length)
    has_weight = drafted & (log_q > -jnp.inf)
    ratio = jnp.exp(target["logprob"] - jnp.where(has_weight, log_q, 0))
    stop = jax.lax.argmin(has_weight & (u < ratio), draft.ndim - 1, jnp.int32)

    def at_stop(array: jax.Array) -> jax.Array:
        index = stop.reshape(stop.shape + (1,) * (array.ndim - stop.ndim))
        return jnp.take_along_axis(array, index, stop.ndim, mode="clip").squeeze(stop.ndim)

    p = jax.nn.softmax(
        apply_cut(jax.tree.map(at_stop, rows) | settings, jax.tree.map(at_stop, target))
    )
    if "draft_logits" in operands and length != 0:
        q = _draft_distribution(at_stop(operands["draft_logits"]), at_stop(drafted), vocab)
    else:
        q = (_rows.token_indices(p) == at_stop(draft)[..., None]).astype(jnp.float32)
    # Equal distributions leave nothing, even where XLA rounds the two differently.
    residual = jnp.where(p - q > 1e-6 * p, p - q, 0)
    use_residual = at_stop(drafted) & (residual.max(-1) > 0)
    last_draw = {
        "logits": jnp.log(jnp.where(use_residual[..., None], residual, p)),
        "key": draw_key,
    }
    if "noise_place" in operands:
        last_draw["noise_place"] = operands["noise_place"]
    drawn = _primitive.solve(last_draw, request.but(all_greedy=False, top_k_bound=None))["token"]

    stop, failed = stop[..., None], at_stop(invalid)[..., None]
    tokens = jnp.where(position < stop, draft, jnp.where(position == stop, drawn[..., None], -1))
    return VerifiedDraft(jnp.where(failed, -1, tokens), jnp.where(failed, -1, stop)[..., 0])


def _draft_logprobs(operands: Arrays, request: Request) -> jax.Array:
    """Each draft token's log-probability under the draft. It is NaN only in an invalid row."""
    tokens = operands["draft_tokens"]
    if "draft_logits" not in operands:
        return jnp.zeros_like(tokens, jnp.float32)
    logits = operands["draft_logits"]
    exists = (tokens >= 0) & (tokens < logits.shape[-1])
    logprobs = _primitive.solve(
        {"logits": logits, "given_token": jnp.where(exists, tokens, 0)},
        request.for_other_logits(tokens.shape, "logprob"),
    )["logprob"]
    return jnp.where(exists | jnp.isnan(logprobs), logprobs, -jnp.inf)


def _draft_distribution(logits: jax.Array, drafted: jax.Array, vocab: int) -> jax.Array:
    """The softmax, over the target's vocabulary. A row that drafted nothing may hold anything."""
    logits = jnp.where(drafted[..., None], logits.astype(jnp.float32), 0)
    q = jax.nn.softmax(_rows.scaled(logits, logits.max(-1, keepdims=True), jnp.float32(1)))
    return _extend(q, 0, vocab - q.shape[-1])


def _extend(array: jax.Array, value: int, count: int = 1) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)], constant_values=value)
