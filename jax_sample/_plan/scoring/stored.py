"""Scores tokens on logits that exist in memory."""

import functools
from typing import Any

import jax

from ..._backends import primitive
from ..._math import edits, elementwise, partials
from ..._math.columns import Columns, whole_vocab
from ..._spec.arrays import Arrays, without
from ..._spec.request import Request
from ..sharding import shards
from . import gradient


def statistics(request: Request) -> tuple[str, ...]:
    """The results from which the backward pass recomputes each token's probability."""
    cut = elementwise.cut_results(request) if request.kind == "filtered" else ("row_max",)
    return (*cut, "log_total")


def solve(operands: Arrays, request: Request) -> Arrays:
    if request.vocab_axis is not None and request.kind == "filtered":
        return shards.with_whole_rows(solve, operands, request)
    if request.vocab_axis is not None:
        operands, request = edits.applied(operands, request)
    operands = edits.with_allowed_in_bitmask(operands, request)
    return _solve(request, operands["logits"], without(operands, "logits"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(request: Request, logits: jax.Array, others: Arrays) -> Arrays:
    operands = others | {"logits": logits}
    if request.vocab_axis is None:
        return primitive.solve(operands, request)
    columns = Columns.own(logits.shape[-1], request)
    partial = partials.of_part(primitive.solve, operands, request, columns)
    whole = partials.merged(shards.gather(partial, request), operands, request)
    if "scored_ranks" in request.results:
        before = partials.count_before_scored(operands, request, columns, whole["scored_logits"])
        whole["count_before"] = shards.total(before, request)
    return partials.as_results(whole, operands, request, whole_vocab(operands, request))


@_solve.defjvp
def _differentiate(request: Request, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    logits, others = primals
    results = _solve(request, logits, others)

    # Checkpointed, so that the backward pass keeps the logits as they are and no float32 copy.
    @jax.checkpoint
    def stand_ins(logits: jax.Array, others: Arrays, results: Arrays) -> Arrays:
        columns = Columns.own(logits.shape[-1], request)
        operands = others | {"logits": logits}
        if not edits.are_in(others):
            return gradient.stand_ins(operands, request, columns, results)
        # The copy may round an edit otherwise than the handler did, so it needs a cut of its own.
        edited, of_edited = edits.applied(operands, request)
        own = primitive.solve(edited, of_edited)
        return gradient.stand_ins(edited, of_edited, columns, own)

    # The results that have no stand-in are constants here, and so get zeros of the right type.
    _, changes = jax.jvp(
        lambda x: results | stand_ins(x, others, results), (logits,), (tangents[0],)
    )
    return results, changes
