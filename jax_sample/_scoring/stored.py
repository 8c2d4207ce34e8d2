"""Scores tokens on logits that exist in memory."""

import functools
from typing import Any

import jax

from .. import _edits, _partials, _primitive, _rows, _source
from .._request import Arrays, Request
from .._sharding import shards
from . import gradient


def statistics(request: Request) -> tuple[str, ...]:
    """The results from which the backward pass recomputes each token's probability."""
    cut = _rows.cut_results(request) if request.kind == "filtered" else ("row_max",)
    return (*cut, "log_total")


def solve(operands: Arrays, request: Request) -> Arrays:
    if request.vocab_axis is not None and request.kind == "filtered":
        return shards.with_whole_rows(solve, operands, request)
    if request.vocab_axis is not None:
        operands, request = _edits.applied(operands, request)
    operands = _source.with_allowed_in_bitmask(operands, request)
    return _solve(request, operands["logits"], _source.without(operands, "logits"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(request: Request, logits: jax.Array, others: Arrays) -> Arrays:
    operands = others | {"logits": logits}
    if request.vocab_axis is None:
        return _primitive.solve(operands, request)
    columns = shards.own_columns(logits.shape[-1], request)
    partial = _partials.of_part(_primitive.solve, operands, request, columns)
    whole = _partials.merged(shards.gather(partial, request), operands, request)
    if "scored_ranks" in request.results:
        before = _partials.count_before_scored(operands, request, columns, whole["scored_logits"])
        whole["count_before"] = shards.total(before, request)
    return _partials.as_results(whole, operands, request, _source.whole_vocab(operands, request))


@_solve.defjvp
def _differentiate(request: Request, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    logits, others = primals
    results = _solve(request, logits, others)

    # Checkpointed, so that the backward pass keeps the logits as they are and no float32 copy.
    @jax.checkpoint
    def stand_ins(logits: jax.Array, others: Arrays, results: Arrays) -> Arrays:
        columns = shards.own_columns(logits.shape[-1], request)
        operands = others | {"logits": logits}
        if not _edits.are_in(others):
            return gradient.stand_ins(operands, request, columns, results)
        # The copy may round an edit otherwise than the handler did, so it needs a cut of its own.
        edited, of_edited = _edits.applied(operands, request)
        own = _primitive.solve(edited, of_edited)
        return gradient.stand_ins(edited, of_edited, columns, own)

    # The results that have no stand-in are constants here, and so get zeros of the right type.
    _, changes = jax.jvp(
        lambda x: results | stand_ins(x, others, results), (logits,), (tangents[0],)
    )
    return results, changes
