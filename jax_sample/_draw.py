"""Finds the way to a draw and its log-probabilities: usually one call of the primitive."""

import jax
import jax.numpy as jnp

from . import _bitmask, _cdf, _edits, _primitive, _rows, _scoring, _source
from ._arguments.table import TOP_RESULTS
from ._batch import Repeats
from ._request import Arrays, Request
from ._sharding import shards, split_draw
from ._uint64 import Uint64

# From this many draws a row, `mode="cdf"` sums the row once and searches the sums.
_MANY_DRAWS = 40
# From this many, a Gumbel draw selects the row's cut once. Fewer run side by side on a GPU anyway.
_MANY_GUMBEL_DRAWS = 1024
# Each of those draws then goes through the row's first k tokens, or else through the whole row.
# That is cheap only if they are few.
_MOST_CANDIDATES = 2048


def solve(operands: Arrays, request: Request) -> Arrays:
    """The request's results, of those that `sample_with_logprobs` has. None carries a gradient."""
    operands = _source.with_head_applied(jax.lax.stop_gradient(operands), request)
    if request.vocab_axis is not None and not split_draw.takes(operands, request):
        return shards.with_whole_rows(solve, operands, request)

    repeats = Repeats.of(operands, request)
    is_many = jax.export.is_symbolic_dim(repeats.count) or repeats.count >= _MANY_DRAWS
    searches = request.noise.mode == "cdf" and is_many
    if searches:
        draw = _search_running_sums
    elif _repeats_a_selection(operands, request, repeats):
        draw = _draw_among_first_tokens if request.top_k_bound else _draw_among_kept_tokens
    else:
        draw = _primitive.solve if request.vocab_axis is None else split_draw.solve

    if draw is _primitive.solve:
        edited, of_edited = _source.with_allowed_in_bitmask(operands, request), request
    else:
        edited, of_edited = _edits.applied(operands, request)
    sees_other_logits = request.kind == "raw" and ("allowed" in operands or _edits.are_in(operands))
    if "logprob" not in request.results or not (searches or sees_other_logits):
        return draw(edited, of_edited)
    drawn = draw(edited, of_edited.but(results=("token", "num_kept"), top_n=0))
    unkeyed = _source.without(operands, "key", "noise_place")
    scoring = request.but(results=("scored_logprobs", *(TOP_RESULTS if request.top_n else ())))
    scores = _scoring.of_repeated_rows(unkeyed, scoring, drawn["token"])
    return drawn | {"logprob": scores.pop("scored_logprobs")} | scores


def filtered(operands: Arrays, request: Request) -> jax.Array:
    """`filter_logits` of whole rows, to which any head has been applied."""
    operands, request = _edits.applied(_source.without(operands, "key", "noise_place"), request)
    of_cut = request.on_rows(request.batch, *_rows.cut_results(request)).but(top_n=0)
    return _rows.z_after_cut(operands, request, _primitive.solve(operands, of_cut))


def without_replacement(operands: Arrays, request: Request) -> jax.Array:
    """The `top_n` kept tokens with the highest z plus noise, along a last axis."""
    if not request.top_n:
        return jnp.zeros((*request.batch, 0), jnp.int32)
    operands = _source.with_head_applied(jax.lax.stop_gradient(operands), request)
    if request.vocab_axis is not None:
        return shards.with_whole_rows(without_replacement, operands, request)
    z, place = filtered(operands, request), request.noise_place(operands)
    scores = z + request.noise.gumbel(operands["key"], place, _rows.token_indices(z), z.shape[-1])
    ranking = request.for_other_logits(request.batch, "row_max", "top_tokens", top_n=request.top_n)
    tokens = _primitive.solve({"logits": scores}, ranking)["top_tokens"]
    return jnp.where(_rows.take(scores, tokens) > -jnp.inf, tokens, -1)


def _repeats_a_selection(operands: Arrays, request: Request, repeats: Repeats) -> bool:
    selects = not request.all_greedy and not operands.keys().isdisjoint({"top_k", "top_p"})
    is_many = not jax.export.is_symbolic_dim(repeats.count) and repeats.count >= _MANY_GUMBEL_DRAWS
    is_plain = request.results == ("token",) and request.vocab_axis is None
    candidates = request.top_k_bound or operands["logits"].shape[-1]
    return selects and is_many and is_plain and candidates <= _MOST_CANDIDATES


def _draw_among_first_tokens(operands: Arrays, request: Request) -> Arrays:
    """Every draw gives the row's kept tokens the noise that they have in the whole row."""
    rows = _source.without(operands, "key", "noise_place")
    results, vocab = ("row_max", "top_tokens", "num_kept"), operands["logits"].shape[-1]
    listing = request.on_rows(Repeats.of(operands, request).rows, *results)
    found = _primitive.solve(rows, listing.but(top_n=min(request.top_k_bound or vocab, vocab)))
    is_kept = _rows.token_indices(found["top_tokens"]) < found["num_kept"][..., None]
    # In order of index, so that the lower token wins a tie. An invalid row has only -1.
    tokens = jnp.sort(jnp.where(is_kept, found["top_tokens"], -1))
    logits = _rows.capped(_rows.masked_logits_at(rows, request, tokens), request)
    logits = jnp.where(tokens >= 0, logits, -jnp.inf)
    z = _rows.scaled(
        logits, logits.max(-1, keepdims=True), _rows.Settings.of(rows).draw_temperature
    )
    scores = z + request.noise.gumbel(operands["key"], request.noise_place(operands), tokens, vocab)
    winner = jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None]
    return {"token": jnp.broadcast_to(_rows.take(tokens, winner)[..., 0], request.batch)}


def _draw_among_kept_tokens(operands: Arrays, request: Request) -> Arrays:
    """The kept tokens become a bitmask, under which the draws need no filter."""
    rows = _source.without(operands, "key", "noise_place")
    of_rows = request.on_rows(Repeats.of(operands, request).rows, *_rows.cut_results(request))
    masked = _rows.masked_logits(rows, request)
    kept = _rows.before_cut(masked, _rows.token_indices(masked), _primitive.solve(rows, of_rows))
    unfiltered = _source.without(operands, "top_k", "top_p", "min_p")
    return _primitive.solve(
        unfiltered | {"bitmask": _bitmask.pack(kept)}, request.but(top_k_bound=None)
    )


def _search_running_sums(operands: Arrays, request: Request) -> Arrays:
    repeats = Repeats.of(operands, request)
    rows = _source.without(operands, "key", "noise_place")
    results = (*_rows.cut_results(request), "num_kept")
    cut = _primitive.solve(rows, request.on_rows(repeats.rows, *results))
    weights = jnp.exp(_rows.z_after_cut(rows, request, cut))

    u = request.noise.fraction(operands["key"], request.noise_place(operands))
    tokens = _cdf.search_many(weights, Uint64(*(repeats.to_last_axis(x[..., 0]) for x in u)))
    return {
        "token": jnp.where(jnp.isnan(cut["row_max"]), -1, repeats.from_last_axis(tokens)),
        "num_kept": jnp.broadcast_to(cut["num_kept"], request.batch),
    }
