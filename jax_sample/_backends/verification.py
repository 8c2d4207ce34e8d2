"""`verify_draft` in steps, for the back ends that do not have it as one call.

xla_ffi/core/residual.h has the same rule.
"""

import jax
import jax.numpy as jnp

from .._math import accurate, edits, elementwise, threefry
from .._spec.arrays import Arrays, only, parts_of_logits
from .._spec.request import Request, Solve
from .._spec.table import SETTINGS


def in_steps(solve: Solve, operands: Arrays, request: Request) -> Arrays:
    drafter, of_draft = edits.applied(
        parts_of_logits("draft_", operands),
        request.for_other_logits(
            request.batch, soft_cap=request.draft_soft_cap, vocab_size=request.draft_vocab_size
        ),
    )
    request = request.but(draft_soft_cap=None, draft_vocab_size=None)
    operands, request = edits.applied(operands, request)
    length, vocab = operands["draft_tokens"].shape[-1], operands["logits"].shape[-1]
    # The last position counts as one more draft token, which is never accepted.
    draft = jnp.broadcast_to(_extend(operands["draft_tokens"], -1), (*request.batch, length + 1))
    drafted = (draft >= 0) & (draft < vocab)

    rows = only(operands, "logits", "bitmask")
    of_positions = only(operands, *SETTINGS)
    settings = {name: x[..., 0] for name, x in of_positions.items()}
    is_padding = draft >= (request.vocab_size or vocab)
    judging = request.on_rows(draft.shape, *elementwise.cut_results(request), "scored_logprobs")
    judged = {"scored_tokens": jnp.where(drafted & ~is_padding, draft, 0)[..., None]}
    target = solve(rows | of_positions | judged, judging.but(num_scored=1))
    log_q = _extend(_draft_logprobs(solve, drafter, of_draft, draft[..., :-1]), 0)
    invalid = jnp.isnan(target["row_max"]) | (drafted & jnp.isnan(log_q))

    accept_key, draw_key = (threefry.fold_in(operands["key"], half) for half in (0, 1))
    position = elementwise.token_indices(draft)
    u = threefry.uniform(
        request.noise, accept_key, threefry.place(operands, request)[..., :1], position, length
    )
    has_weight = drafted & ~is_padding & (log_q > -jnp.inf)
    ratio = accurate.exp(target["scored_logprobs"][..., 0] - jnp.where(has_weight, log_q, 0))
    stop = jax.lax.argmin(has_weight & (u < ratio), draft.ndim - 1, jnp.int32)

    def at_stop(array: jax.Array) -> jax.Array:
        index = stop.reshape(stop.shape + (1,) * (array.ndim - stop.ndim))
        return jnp.take_along_axis(array, index, stop.ndim, mode="clip").squeeze(stop.ndim)

    p = jax.nn.softmax(
        elementwise.z_after_cut(
            jax.tree.map(at_stop, rows) | settings, request, jax.tree.map(at_stop, target)
        )
    )
    if drafter:
        logits = elementwise.final_logits(jax.tree.map(at_stop, drafter), of_draft)
        q = _draft_distribution(logits, at_stop(drafted), vocab)
    else:
        q = (elementwise.token_indices(p) == at_stop(draft)[..., None]).astype(jnp.float32)
    # Equal distributions leave nothing, even where XLA rounds the two differently.
    residual = jnp.where(p - q > 1e-6 * p, p - q, 0)
    use_residual = at_stop(drafted) & (residual.max(-1) > 0)
    last_draw = {
        "logits": accurate.log(jnp.where(use_residual[..., None], residual, p)),
        "key": draw_key,
    }
    drawn = solve(
        last_draw | only(operands, "noise_place"),
        request.for_other_logits(request.batch, "token", noise=request.noise),
    )["token"]

    stop, failed = stop[..., None], at_stop(invalid)[..., None]
    tokens = jnp.where(position < stop, draft, jnp.where(position == stop, drawn[..., None], -1))
    return {
        "num_accepted": jnp.where(failed, -1, stop)[..., 0],
        "verified_tokens": jnp.where(failed, -1, tokens),
    }


def _draft_logprobs(
    solve: Solve, drafter: Arrays, of_draft: Request, tokens: jax.Array
) -> jax.Array:
    """Each draft token's log-probability under the draft. It is NaN only in an invalid row."""
    if not drafter:
        return jnp.zeros_like(tokens, jnp.float32)
    exists = (tokens >= 0) & (tokens < (of_draft.vocab_size or drafter["logits"].shape[-1]))
    logprobs = solve(
        drafter | {"scored_tokens": jnp.where(exists, tokens, 0)[..., None]},
        of_draft.on_rows(tokens.shape, "row_max", "scored_logprobs").but(num_scored=1),
    )["scored_logprobs"][..., 0]
    return jnp.where(exists | jnp.isnan(logprobs), logprobs, -jnp.inf)


def _draft_distribution(logits: jax.Array, drafted: jax.Array, vocab: int) -> jax.Array:
    """The softmax, over the target's vocabulary. A row that drafted nothing may hold anything."""
    logits = jnp.where(drafted[..., None], logits, 0)
    q = jax.nn.softmax(elementwise.scaled(logits, logits.max(-1, keepdims=True), jnp.float32(1)))
    return _extend(q, 0, vocab - q.shape[-1])


def _extend(array: jax.Array, value: int, count: int = 1) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)], constant_values=value)
