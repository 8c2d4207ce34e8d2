"""Finds the way to the scores of given tokens, with their derivatives."""

import functools

import jax
import jax.numpy as jnp

from .._backends import primitive
from .._math import derivatives, edits, elementwise, means, partials, score_twins, transposes
from .._math.columns import Columns
from .._spec.arrays import Arrays, only, without
from .._spec.request import Request, Shape
from .._spec.table import EDITS, SETTINGS
from . import sliced_heads
from .batches import Repeats
from .sharding import shards


def solve(operands: Arrays, request: Request) -> Arrays:
    """The request's results. With a head, they mean nothing in a row that `where` skips."""
    if request.kind == "raw":
        operands = without(operands, "allowed", *EDITS)
    if request.kind != "filtered":
        operands = _without_filters(operands, request)
        request = request.but(all_greedy=False, top_k_bound=None)
    if "scored_tokens" in operands:
        request = request.but(num_scored=operands["scored_tokens"].shape[-1])

    def of_rows(operands: Arrays, batch: Shape) -> Arrays:
        first = tuple(dict.fromkeys(("row_max", *request.results)))
        return only(_of_stored(operands, request.but(batch=batch, results=first)), *request.results)

    return sliced_heads.solve(of_rows, operands, {"": request})


def _of_stored(operands: Arrays, request: Request) -> Arrays:
    if request.vocab_axis is None:
        return primitive.score(edits.with_allowed_in_bitmask(operands, request), request)
    if request.kind == "filtered":
        return shards.with_whole_rows(_of_stored, operands, request)

    def combine_shards(operands: Arrays, request: Request) -> Arrays:
        own = partials.of_part(primitive.solve, operands, request, Columns.own(operands, request))
        return partials.combined(shards.gather(own, request), operands, request)

    operands, request = edits.applied(operands, request)
    request = primitive.for_derivatives(operands, request)
    return derivatives.with_twin(
        lambda x: transposes.mapped_like_tangents(means.solve_with(combine_shards, x, request)),
        functools.partial(score_twins.twin, _of_stored, request),
        operands,
    )


def of_repeated_rows(operands: Arrays, request: Request, tokens: jax.Array) -> Arrays:
    """The same for one token at each place of the batch. A row's repeats become its K tokens."""
    repeats = Repeats.of(operands, request)
    if repeats.count == 0:  # The primitive needs a token.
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
