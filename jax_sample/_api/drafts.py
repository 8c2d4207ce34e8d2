"""Speculative decoding's accept-or-replace step, for a chain of drafted tokens."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from .._plan import speculation
from .._spec.arrays import Arrays, prefixed
from .._spec.request import Kind, Mode, Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits
from .results import WithLists, lists_or_none, registered

Method = Literal["token", "block"]


class VerifiedDraft(NamedTuple):
    tokens: jax.Array
    num_accepted: jax.Array


jax.export.register_namedtuple_serialization(
    VerifiedDraft, serialized_name="jax_sample.VerifiedDraft"
)


@registered
@dataclasses.dataclass(frozen=True, eq=False)
class VerifiedDraftWithLogprobs(WithLists):
    _shaped_like = "tokens"

    tokens: jax.Array
    num_accepted: jax.Array
    logprob: jax.Array
    top_tokens: jax.Array
    top_logprobs: jax.Array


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
    method: Method = "token",
    draft_vocab: ArrayLike | None = None,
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
            filters included. None is a deterministic draft. Fewer columns are the first tokens.
        method: "block" judges the draft as a whole, and on average accepts at least as many tokens.
        draft_vocab: distinct integers: the target's token for each column of `draft_logits`.

    Settings are per sequence, and so are `Penalties`. `bitmask`, `allowed` and `bias` are per
    position. Otherwise they are `sample`'s. `mode` matters only to the last draw.

    Returns:
        `tokens[..., K + 1]`, which is -1 after the drawn one, and `num_accepted`. Both are all -1
        for a sequence that reaches an invalid position.
    """
    call = Call.of(target_logits, implementation, "target_logits", by_sequence=True)
    call = call.split_over(vocab_axis).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    call = call.with_draws(key, None, mode).asking()
    return VerifiedDraft(
        **_verify(*_with_draft(call, draft_tokens, draft_logits, method, draft_vocab))
    )


def verify_draft_with_logprobs(
    key: ArrayLike,
    target_logits: ArrayLike | Logits,
    draft_tokens: ArrayLike,
    draft_logits: ArrayLike | Logits | None = None,
    *,
    kind: Kind,
    top_n: int = 0,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    method: Method = "token",
    draft_vocab: ArrayLike | None = None,
    mode: Mode | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> VerifiedDraftWithLogprobs:
    """`verify_draft`'s results, with what `score` gives each token under the target.

    A position's penalties count the drafted tokens before it. `kind` and `top_n` are
    `sample_with_logprobs`'s.

    Returns:
        `tokens`, `num_accepted`, `logprob[..., K + 1]`, and `top_tokens` and `top_logprobs`, both
        `[..., K + 1, top_n]`. After the drawn token they are 0 and -1, and in a sequence that
        failed, NaN and -1.
    """
    call = Call.of(target_logits, implementation, "target_logits", by_sequence=True)
    call = call.split_over(vocab_axis).with_filters(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bitmask=bitmask,
        temperature_last=temperature_last,
    )
    call = call.with_draws(key, None, mode).with_report(kind, top_n).asking("logprob")
    results = _verify(*_with_draft(call, draft_tokens, draft_logits, method, draft_vocab))
    return VerifiedDraftWithLogprobs(**results | lists_or_none(results))


def _with_draft(
    call: Call, draft_tokens: Any, draft_logits: Any, method: Any, draft_vocab: Any
) -> tuple[Call, Request | None]:
    """The finished call, and the request that describes the draft's logits."""
    *batch, positions, _ = call.inputs["logits"].shape
    if positions == 0:
        raise ValueError("target_logits has no positions; it must be [..., K + 1, V]")
    shape = (*batch, positions - 1)
    tokens = checks.integers("draft_tokens", draft_tokens)
    if tokens.shape != shape:
        raise ValueError(f"draft_tokens has shape {tokens.shape}; these target_logits need {shape}")
    by_block = checks.choice("method", method, get_args(Method)) == "block"
    call = call.with_inputs(draft_tokens=tokens).with_options(by_block=by_block)
    if draft_logits is None:
        return call, None

    draft = Call.of(draft_logits, call.request.tuning, "draft_logits", by_sequence=True)
    draft = draft.split_over(call.request.vocab_axis).asking()
    rows = draft.inputs["logits"].shape[:-1]
    if rows != shape or (draft.vocab > call.vocab and draft_vocab is None):
        raise ValueError(
            f"draft_logits has shape {(*rows, draft.vocab)}; these target_logits "
            f"need {(*shape, call.vocab)}, or fewer tokens"
        )
    if draft_vocab is not None:
        call = call.with_inputs(draft_vocab=_draft_vocab(draft_vocab, draft, call.vocab))
    of_draft = draft.request.but(vocab_axis=call.request.vocab_axis)
    return call.with_inputs(**prefixed("draft_", draft.inputs)), of_draft


def _draft_vocab(value: Any, draft: Call, vocab: int) -> Any:
    tokens = checks.integers("draft_vocab", value)
    if tokens.shape != (draft.vocab,):
        raise ValueError(
            f"draft_vocab has shape {tokens.shape}; it must have a token for each of the "
            f"{draft.vocab} columns of draft_logits"
        )
    if isinstance(tokens, np.ndarray):
        used = tokens[: draft.request.vocab_size]
        if used.min() < 0 or used.max() >= vocab or len(np.unique(used)) < len(used):
            raise ValueError(
                f"draft_vocab must hold distinct tokens from 0 to {vocab - 1}. EAGLE-3's d2t holds "
                "offsets: pass d2t + arange(len(d2t))"
            )
    return tokens


@compiled
def _verify(operands: Arrays, request: Request, of_draft: Request | None) -> Arrays:
    return speculation.verify_chain(operands, request, of_draft)
