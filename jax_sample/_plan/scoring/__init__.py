"""Finds the way to the scores of given tokens, with their gradients.

stored.py     logits that exist in memory, whole or as one shard of a split vocabulary
head.py       logits that are made from a head, one slice at a time
gradient.py   the derivatives, which both of those use
"""

import jax
import jax.numpy as jnp

from ..._math import edits, elementwise
from ..._spec.arrays import Arrays, only, without
from ..._spec.request import Request
from ..._spec.table import EDITS, SETTINGS
from ..batches import Repeats
from . import head, stored


def solve(operands: Arrays, request: Request) -> Arrays:
    """The request's results. `scored_logprobs` and `entropy` are differentiable."""
    if request.kind == "raw":
        operands = without(operands, "allowed", *EDITS)
    has_edits = edits.are_in(operands)
    if not has_edits:  # Edits wait for logits that are stored, and `allowed` comes before them.
        operands = edits.with_allowed_in_bitmask(operands, request)
    if request.kind != "filtered":
        operands = _without_filters(operands, request)
        request = request.but(all_greedy=False, top_k_bound=None)
    # The backward pass needs these results, and what nothing reads is dropped later.
    statistics = stored.statistics(edits.after_edits(request) if has_edits else request)
    needed = (*statistics, "scored_logprobs")
    everything = request.but(
        results=tuple(dict.fromkeys((*needed, *request.results))),
        num_scored=operands["scored_tokens"].shape[-1],
    )
    results = (head if "head" in operands else stored).solve(operands, everything)
    return only(results, *request.results)


def of_repeated_rows(operands: Arrays, request: Request, tokens: jax.Array) -> Arrays:
    """The same for one token at each place of the batch. A row's repeats become its K tokens."""
    repeats = Repeats.of(operands, request)
    if repeats.count == 0:
        listed = jnp.zeros((*repeats.rows, 1), jnp.int32)
    else:
        listed = repeats.to_last_axis(tokens)
    results = solve(
        operands | {"scored_tokens": listed}, request.on_rows(repeats.rows, *request.results)
    )
    logprobs = repeats.from_last_axis(results.pop("scored_logprobs")[..., : repeats.count])
    others = {name: jnp.broadcast_to(x, request.shape_of(name)) for name, x in results.items()}
    return others | {"scored_logprobs": logprobs}


def _without_filters(operands: Arrays, request: Request) -> Arrays:
    """Leaves a temperature at most, which opens the fastest routes.

    The other settings only decide whether the row is valid, and a negative temperature says that.
    """
    rest = without(operands, *SETTINGS)
    if not any(SETTINGS[name].range for name in only(operands, *SETTINGS)):
        return rest
    settings = elementwise.Settings.of(operands)
    temperature = jnp.where(settings.valid, settings.report_temperature(request), -1)
    return rest | {"temperature": temperature[..., 0]}
