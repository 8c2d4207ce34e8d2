"""Speculative decoding's accept-or-replace step."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backends import primitive
from .._math import edits, heads
from .._plan.sharding import shards
from .._spec.arrays import Arrays, only, parts_of_logits, without
from .._spec.request import Mode, Request
from .._spec.table import PENALTIES, SETTINGS
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits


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
    call = call.with_inputs(draft_tokens=tokens).with_draws(key, None, mode)
    call = call.asking("num_accepted", "verified_tokens")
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
    tokens, draft = operands["draft_tokens"], parts_of_logits("draft_", operands)
    target = without(operands, *(f"draft_{name}" for name in draft))
    operands = _for_each_position(target, request, tokens)
    if of_draft is not None and tokens.shape[-1] != 0:
        draft = _for_each_position(draft, of_draft, tokens)
        operands |= {f"draft_{name}": array for name, array in draft.items()}
        request = request.but(
            draft_soft_cap=of_draft.soft_cap, draft_vocab_size=of_draft.vocab_size
        )
    request = request.but(num_positions=tokens.shape[-1] + 1)
    if request.vocab_axis is None:
        results = primitive.solve(operands, request)
    else:
        results = shards.with_whole_rows(primitive.solve, operands, request)
    return VerifiedDraft(results["verified_tokens"], results["num_accepted"])


def _for_each_position(operands: Arrays, request: Request, draft_tokens: jax.Array) -> Arrays:
    """Gives rows and settings an axis of positions. Each counts the drafted tokens before it."""
    operands = heads.applied(operands, request)
    operands = edits.with_allowed_in_bitmask(operands, request)
    sequence_axes, rows = draft_tokens.ndim - 1, operands["logits"].shape[:-1]
    of_sequence = only(operands, "output_tokens", "prompt_tokens", *PENALTIES, *SETTINGS)
    operands = operands | {n: jnp.expand_dims(x, sequence_axes) for n, x in of_sequence.items()}
    if "output_tokens" in operands:
        shape = (*rows, draft_tokens.shape[-1])
        position, drafted_at = (
            jax.lax.broadcasted_iota(jnp.int32, shape, len(rows) + at) for at in (-1, 0)
        )
        earlier = jnp.where(drafted_at < position, draft_tokens[..., None, :], -1)
        output = operands["output_tokens"]
        output = jnp.broadcast_to(output, (*rows, output.shape[-1]))
        operands["output_tokens"] = jnp.concatenate([output, earlier], -1)
    return operands
