"""`verify_draft` in steps, for the back ends that do not have it as one call.

xla_ffi/core/residual.h and block_rule.h have the same rules.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._math import accurate, edits, elementwise, threefry
from .._spec.arrays import Arrays, only, parts_of_logits
from .._spec.request import Request, Solve
from .._spec.table import SETTINGS, TINY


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
    is_padding = draft >= (request.vocab_size or vocab)
    judging = request.on_rows(draft.shape, *elementwise.cut_results(request), "scored_logprobs")
    judged = {"scored_tokens": jnp.where(drafted & ~is_padding, draft, 0)[..., None]}
    target = solve(rows | of_positions | judged, judging.but(num_scored=1))
    columns = operands.get("draft_columns")
    in_draft = draft if columns is None else elementwise.take(columns, draft)
    log_q = _extend(_draft_logprobs(solve, drafter, of_draft, in_draft[..., :-1]), 0)
    invalid = jnp.isnan(target["row_max"]) | (drafted & jnp.isnan(log_q))

    accept_key, draw_key = (threefry.fold_in(operands["key"], half) for half in (0, 1))
    position, row = elementwise.token_indices(draft), threefry.place(operands, request)[..., :1]
    u = threefry.uniform(request.noise, accept_key, row, position, length)
    has_weight = drafted & ~is_padding & ~invalid & (log_q > -jnp.inf)
    ratio = jnp.where(has_weight, accurate.exp(target["scored_logprobs"][..., 0] - log_q), 0)

    def p_and_residual(at: Callable[[jax.Array], jax.Array], share: Any) -> tuple[Any, Any]:
        """p and max(share * p - q, 0), at the positions that `at` takes from an array."""
        own, cut = jax.tree.map(at, (rows | of_positions, target))
        p = _softmax(elementwise.z_after_cut(own, request, cut))
        if drafter:
            logits = elementwise.final_logits(jax.tree.map(at, drafter), of_draft)
            q = _draft_distribution(logits, at(drafted), columns, vocab)
        else:
            q = (elementwise.token_indices(p) == at(draft)[..., None]).astype(jnp.float32)
        # Equal distributions leave nothing, even where XLA rounds the two differently.
        return p, jnp.where(share * p - q > 1e-6 * share * p, share * p - q, 0)

    if request.by_block:
        survival = _survival(ratio)
        # The first and the last positions need no total, so the draft's rows are enough.
        totals = p_and_residual(
            lambda x: _first(x, length, draft.ndim - 1), survival[..., :-1, None]
        )
        rest = _extend(totals[1].sum(-1), 0)
        bound = jnp.where(survival == 1, 1, rest / jnp.maximum(rest + (1 - survival), TINY))
        bound = jnp.where(drafted & ~invalid, bound, survival)
        is_accepted = (jnp.roll(u, 1, -1) < bound) & (survival > 0)
        # On a CPU, LLVM can take many minutes to compile a `max` that has the hashes in it.
        stop = jax.lax.argmax(jnp.where(is_accepted, position, 0), draft.ndim - 1, jnp.int32)
    else:
        survival = jnp.ones_like(ratio)
        stop = jax.lax.argmin(u < ratio, draft.ndim - 1, jnp.int32)

    def at_stop(array: jax.Array) -> jax.Array:
        index = stop.reshape(stop.shape + (1,) * (array.ndim - stop.ndim))
        return jnp.take_along_axis(array, index, stop.ndim, mode="clip").squeeze(stop.ndim)

    p, residual = p_and_residual(at_stop, at_stop(survival)[..., None])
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


def _draft_distribution(
    logits: jax.Array, drafted: jax.Array, columns: jax.Array | None, vocab: int
) -> jax.Array:
    """The softmax, over the target's vocabulary. A row that drafted nothing may hold anything."""
    logits = jnp.where(drafted[..., None], logits, 0)
    q = _softmax(elementwise.scaled(logits, logits.max(-1, keepdims=True), jnp.float32(1)))
    if columns is None:
        return _extend(q, 0, vocab - q.shape[-1])
    columns = jnp.expand_dims(columns, range(columns.ndim - 1, q.ndim - 1))
    return jnp.where(columns >= 0, elementwise.take(q, columns), 0)


def _softmax(z: jax.Array) -> jax.Array:
    weights = accurate.exp(z)
    return weights / weights.sum(-1, keepdims=True)


def _survival(ratios: jax.Array) -> jax.Array:
    """For each position, the probability that block verification lets the tokens before it stay."""

    def step(survival: jax.Array, ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(survival > 0, jnp.minimum(survival * ratio, 1), 0), survival

    by_position = jnp.moveaxis(ratios, -1, 0)
    return jnp.moveaxis(jax.lax.scan(step, jnp.ones_like(by_position[0]), by_position)[1], 0, -1)


def _first(array: jax.Array, count: Any, axis: int) -> jax.Array:
    return array if array.shape[axis] == 1 else jax.lax.slice_in_dim(array, 0, count, axis=axis)


def _extend(array: jax.Array, value: int, count: int = 1) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)], constant_values=value)
