"""Finds the way to a draw and its log-probabilities: usually one call of the primitive."""

import jax
import jax.numpy as jnp

from .._backends import primitive
from .._math import accurate, cdf, derivatives, edits, elementwise, heads, threefry, trees
from .._math.uint64 import Uint64
from .._spec.arrays import Arrays, only, without
from .._spec.request import Request
from .._spec.table import NOISE, TOP_RESULTS, TREE
from . import scoring
from .batches import Repeats
from .sharding import shards, split_draw


def solve(operands: Arrays, request: Request) -> Arrays:
    """The request's results, of those that `sample_with_logprobs` has."""
    operands = heads.applied(operands, request)
    if "logprob" not in request.results:
        return _solve(jax.lax.stop_gradient(operands), request)
    return derivatives.with_twin(
        lambda operands: _solve(operands, request),
        lambda operands, constants: scores_of(
            constants["token"], operands, request, "top_logprobs"
        ),
        operands,
    )


def scores_of(tokens: jax.Array, operands: Arrays, request: Request, *lists: str) -> Arrays:
    """The `logprob` of a token at each place of the batch, and these lists of first tokens."""
    of_scores = request.but(results=("scored_logprobs", *(lists if request.top_n else ())))
    scores = scoring.of_repeated_rows(without(operands, *NOISE, *TREE), of_scores, tokens)
    return {"logprob": scores.pop("scored_logprobs")} | scores


def _solve(operands: Arrays, request: Request) -> Arrays:
    if request.walks and request.vocab_axis is not None:
        return trees.solve_at_every_node(_solve, operands, request)
    if request.vocab_axis is not None and not split_draw.takes(operands, request):
        return shards.with_whole_rows(_solve, operands, request)

    repeats = Repeats.of(operands, request)
    is_many = (
        jax.export.is_symbolic_dim(repeats.count) or repeats.count >= request.tuning.many_cdf_draws
    )
    searches = request.noise.mode == "cdf" and is_many
    if searches:
        draw = _search_running_sums
    elif _repeats_a_selection(request, repeats):
        draw = _draw_among_first_tokens
    else:
        draw = primitive.solve if request.vocab_axis is None else split_draw.solve

    if draw is primitive.solve:
        edited, of_edited = edits.with_allowed_in_bitmask(operands, request), request
    else:
        edited, of_edited = edits.applied(operands, request)
    sees_other_logits = request.kind == "raw" and ("allowed" in operands or edits.are_in(operands))
    if "logprob" not in request.results or not (searches or sees_other_logits):
        return draw(edited, of_edited)
    unscored = tuple(name for name in request.results if name not in ("logprob", *TOP_RESULTS))
    drawn = draw(edited, of_edited.but(results=unscored, top_n=0))
    return drawn | scores_of(drawn["token"], operands, request, *TOP_RESULTS)


def filtered(operands: Arrays, request: Request) -> jax.Array:
    """`filter_logits` of whole rows, to which any head has been applied."""
    operands, request = edits.applied(without(operands, *NOISE), request)
    of_cut = request.on_rows(request.batch, *elementwise.cut_results(request)).but(top_n=0)
    return elementwise.z_after_cut(operands, request, primitive.solve(operands, of_cut))


def without_replacement(operands: Arrays, request: Request) -> jax.Array:
    """The `top_n` kept tokens with the highest z plus noise, along a last axis."""
    if not request.top_n:
        return jnp.zeros((*request.batch, 0), jnp.int32)
    operands = heads.applied(jax.lax.stop_gradient(operands), request)
    if request.vocab_axis is not None:
        return shards.with_whole_rows(without_replacement, operands, request)
    z, place = filtered(operands, request), threefry.place(operands, request)
    scores = z + threefry.gumbel(
        request.noise, operands["key"], place, elementwise.token_indices(z), z.shape[-1]
    )
    ranking = request.for_other_logits(request.batch, "row_max", "top_tokens", top_n=request.top_n)
    tokens = primitive.solve({"logits": scores}, ranking)["top_tokens"]
    return jnp.where(elementwise.take(scores, tokens) > -jnp.inf, tokens, -1)


def _repeats_a_selection(request: Request, repeats: Repeats) -> bool:
    tuning, count = request.tuning, repeats.count
    is_short = request.top_k_bound is not None and request.top_k_bound <= tuning.most_candidates
    is_many = not jax.export.is_symbolic_dim(count) and count >= tuning.many_gumbel_draws
    is_plain = request.results == ("token",) and request.vocab_axis is None
    return is_short and is_many and is_plain and not request.all_greedy


def _draw_among_first_tokens(operands: Arrays, request: Request) -> Arrays:
    """Every draw gives the row's kept tokens the noise that they have in the whole row."""
    rows = without(operands, *NOISE)
    results, vocab = ("row_max", "top_tokens", "num_kept"), operands["logits"].shape[-1]
    listing = request.on_rows(Repeats.of(operands, request).rows, *results)
    found = primitive.solve(rows, listing.but(top_n=min(request.top_k_bound or vocab, vocab)))
    is_kept = elementwise.token_indices(found["top_tokens"]) < found["num_kept"][..., None]
    # In order of index, so that the lower token wins a tie. An invalid row has only -1.
    tokens = jnp.sort(jnp.where(is_kept, found["top_tokens"], -1))
    logits = elementwise.capped(elementwise.masked_logits_at(rows, request, tokens), request)
    logits = jnp.where(tokens >= 0, logits, -jnp.inf)
    z = elementwise.scaled(
        logits, logits.max(-1, keepdims=True), elementwise.Settings.of(rows).draw_temperature
    )
    scores = z + threefry.gumbel(
        request.noise, operands["key"], threefry.place(operands, request), tokens, vocab
    )
    winner = jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None]
    return {"token": jnp.broadcast_to(elementwise.take(tokens, winner)[..., 0], request.batch)}


def _search_running_sums(operands: Arrays, request: Request) -> Arrays:
    repeats = Repeats.of(operands, request)
    rows = without(operands, *NOISE)
    results = (*elementwise.cut_results(request), "num_kept")
    cut = primitive.solve(rows, request.on_rows(repeats.rows, *results))
    weights = accurate.exp(elementwise.z_after_cut(rows, request, cut))

    u = threefry.fraction(request.noise, operands["key"], threefry.place(operands, request))
    tokens = cdf.search_many(weights, Uint64(*(repeats.to_last_axis(x[..., 0]) for x in u)))
    found = {
        "token": jnp.where(jnp.isnan(cut["row_max"]), -1, repeats.from_last_axis(tokens)),
        "num_kept": jnp.broadcast_to(cut["num_kept"], request.batch),
    }
    return only(found, *request.results)
