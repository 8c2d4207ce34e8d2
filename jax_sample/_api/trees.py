"""`verify_tree`: speculation that leaves a seeded request's text as it is."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
from jax.typing import ArrayLike

from .._plan import speculation
from .._spec.arrays import Arrays, only
from .._spec.request import Kind, Mode, Request
from .._spec.table import INPUTS, PER_SEQUENCE
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits
from .results import WithLists, lists_or_none, registered


@registered
@dataclasses.dataclass(frozen=True, eq=False)
class VerifiedTree(WithLists):
    _shaped_like = "tokens"

    tokens: jax.Array
    num_accepted: jax.Array
    nodes: jax.Array
    logprob: jax.Array
    top_tokens: jax.Array
    top_logprobs: jax.Array


def verify_tree(
    key: ArrayLike,
    target_logits: ArrayLike | Logits,
    draft_tokens: ArrayLike,
    parents: ArrayLike,
    *,
    kind: Kind = "raw",
    top_n: int = 0,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    temperature_last: bool = False,
    mode: Mode | None = None,
    vocab_axis: Hashable | None = None,
    implementation: Implementation | None = None,
) -> VerifiedTree:
    """Draws `sample`'s token at the root, goes to the first child that has it, and so on.

    If each node's key is that of its position in the text, the text is the same with any draft and
    with none. A node's penalties count the drafted tokens of the path to it.

    Args:
        key: as `sample` takes it for these logits, and so per node, like `bitmask`, `allowed` and
            `bias`. Settings and `Penalties` are per sequence.
        target_logits: `[..., N, V]`: at each node, those of the token that follows it.
        draft_tokens: `[..., N]`. Node 0 is the root, whose token and parent are ignored.
        parents: `[N]` or `[..., N]`. Each is below its node's own number, or -1 in an unused node.

    The other arguments are `sample_with_logprobs`'s.

    Returns:
        `tokens[..., N]`, the drawn ones and then -1, and `num_accepted`, one fewer than their
        count. `nodes[..., N]`, where each was drawn. Log-probabilities as in
        `verify_draft_with_logprobs`. A sequence that reaches an invalid row, or has a parent out of
        order, gets -1 in the first three.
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
    *sequences, count = batch = call.inputs["logits"].shape[:-1]
    if count == 0:
        raise ValueError("target_logits has no nodes; it must be [..., N, V], with the root first")
    tokens = checks.integers("draft_tokens", draft_tokens)
    if tokens.shape != batch:
        raise ValueError(f"draft_tokens has shape {tokens.shape}; these target_logits need {batch}")
    links = checks.lists("parents", checks.integers("parents", parents), tuple(sequences))
    if links.shape[-1] != count:
        raise ValueError(f"parents has shape {links.shape}; these target_logits have {count} nodes")

    def for_all_nodes(name: str, x: Any) -> Any:
        has_width = INPUTS[name].width != 1
        return x if x.ndim == has_width else x[..., None, :] if has_width else x[..., None]

    once = only(call.inputs, *PER_SEQUENCE) | {"parents": links, "node_tokens": tokens}
    call = call.with_inputs(**{name: for_all_nodes(name, x) for name, x in once.items()})
    call = call.with_options(batch=checks.batch(batch), num_positions=count).with_draws(
        key, None, mode
    )
    return _verify_tree(call.with_report(kind, top_n).asking("token", "path", "logprob"))


@compiled
def _verify_tree(operands: Arrays, request: Request) -> VerifiedTree:
    results = speculation.verify_tree(operands, request)
    return VerifiedTree(**results | lists_or_none(results))
