"""Draws from a split vocabulary when no logits need travel: with no cut to select, or a small k."""

import jax
import jax.numpy as jnp

from ..._backends import primitive
from ..._math import accurate, elementwise, partials, threefry
from ..._math.columns import Columns, whole_vocab
from ..._spec.arrays import Arrays, has_only, only
from ..._spec.request import Request
from ..._spec.table import SETTINGS, TINY, settings_with
from . import shards


def takes(operands: Arrays, request: Request) -> bool:
    if request.noise.mode == "cdf":
        return False
    # A candidate travels as 8 bytes to every shard, where a logit travels as 2 or 4 to one.
    candidates = (request.top_k_bound or 0) * jax.lax.axis_size(request.vocab_axis)
    are_few = 0 < 2 * candidates <= operands["logits"].shape[-1]
    suffice = has_only(only(operands, *SETTINGS), *settings_with("follows_top_k"))
    return _selects_no_cut(operands, request) or (are_few and suffice)


def solve(operands: Arrays, request: Request) -> Arrays:
    operands = jax.lax.stop_gradient(operands)
    if "min_p" in operands and request.results == ("token",) and _selects_no_cut(operands, request):
        # A shard's total then serves only to show a NaN, and that of all its tokens is cheaper.
        request = request.but(kind="tempered")
    draw = _draw_from_winners if _selects_no_cut(operands, request) else _draw_from_candidates
    return partials.as_results(draw(operands, request), operands, request)


def _selects_no_cut(operands: Arrays, request: Request) -> bool:
    """`_draw_from_winners` has a step for each of these settings, and knows no other."""
    return request.all_greedy or has_only(only(operands, *SETTINGS), "temperature", "min_p")


def _draw_from_winners(operands: Arrays, request: Request) -> Arrays:
    """Each shard draws from its own tokens, and the best score among those draws is the row's."""
    axis, settings = request.vocab_axis, elementwise.Settings.of(operands)
    columns = Columns.own(operands, request)
    # With n shards, a row of the noise is n rows of a shard's width.
    count, shard = jax.lax.axis_size(axis), jax.lax.axis_index(axis).astype(jnp.uint32)
    row, rows = jnp.unstack(threefry.place(operands, request), axis=-1)
    place = jnp.stack(jnp.broadcast_arrays(row * count + shard, rows * count), -1)
    own, keeps_any = operands | {"noise_place": place}, jnp.array(True)
    if "min_p" in operands and not request.all_greedy:
        own["min_p"], keeps_any = _own_min_p(operands, request, columns)

    partial = partials.of_part(primitive.solve, own, request, columns)
    logit = partials.logits_at(operands, request, columns, partial["token"])
    partial["token"] = columns.tokens(partial["token"])
    partial["token_logit"] = jnp.where(keeps_any, logit, -jnp.inf)
    if "num_kept" in partial:
        partial["num_kept"] = jnp.where(keeps_any, partial["num_kept"], 0)
    if request.kind == "filtered":
        partial["log_total"] += jnp.where(keeps_any, 0, jnp.float32(-jnp.inf))

    parts = shards.gather(partial, request)
    whole = partials.merged(parts, operands, request)
    logits, tokens = (partials.side_by_side(parts[name]) for name in ("token_logit", "token"))
    greedy = settings.greedy | request.all_greedy
    z = elementwise.scaled(logits, logits.max(-1, keepdims=True), settings.draw_temperature)
    whole |= _best(jnp.where(greedy, logits, z + _noise(operands, request, tokens)), logits, tokens)
    # Of what the shards kept, only the winner stays in a greedy row, and only +inf beside +inf.
    if "num_kept" in parts:
        counts = partials.side_by_side(parts["num_kept"])
        num_kept = counts.sum(-1, keepdims=True, dtype=jnp.int32, where=z > -jnp.inf)
        whole["num_kept"] = jnp.where(greedy, 1, num_kept)
    if request.kind == "filtered":
        is_valid = whole["log_total"] > -jnp.inf
        whole["log_total"] = jnp.where(greedy & is_valid, 0, whole["log_total"])
    return whole


def _own_min_p(operands: Arrays, request: Request, columns: Columns) -> tuple[jax.Array, jax.Array]:
    """min-p as a share of this shard's greatest weight, and whether the shard keeps any token."""
    settings = elementwise.Settings.of(operands)
    unfiltered = only(operands, "logits", "bitmask")
    of_maximum = request.on_rows(operands["logits"].shape[:-1]).but(kind="raw", top_n=0)
    own_max = partials.of_part(primitive.solve, unfiltered, of_maximum, columns)["row_max"]
    row_max = jax.lax.pmax(own_max, request.vocab_axis)
    z = elementwise.scaled(own_max, row_max, settings.filter_temperature(request))
    is_off = settings.min_p < TINY
    log_min_p = accurate.log(jnp.where(is_off, 1, settings.min_p)) - z
    min_p = jnp.where(is_off, 0, jnp.clip(accurate.exp(log_min_p), settings.min_p, 1))
    return min_p[..., 0], is_off | (log_min_p <= 0)


def _draw_from_candidates(operands: Arrays, request: Request) -> Arrays:
    """Each shard sends its first k tokens, and every shard applies the filters to all of those."""
    columns = Columns.own(operands, request)
    rows = operands["logits"].shape[:-1]
    top_n = max(request.top_n, request.top_k_bound or 0)
    listing = request.on_rows(rows).but(top_n=top_n, top_k_bound=None)
    unfiltered = only(operands, "logits", "bitmask", "temperature")
    if request.kind == "filtered":
        # A shard's total then serves only to show a NaN, and a greedy row's needs no sum.
        unfiltered["temperature"] = jnp.zeros((1,) * len(rows), jnp.float32)
        listing = listing.but(all_greedy=True)
    partial = partials.of_part(primitive.solve, unfiltered, listing, columns)
    parts = shards.gather(partial, request, optional=())
    whole = partials.merged(parts, operands, request)

    # Tokens that tie stand in order of index here too, so the rule ranks them as in the whole row.
    logits, tokens = (partials.side_by_side(parts[name]) for name in ("top_logits", "top_tokens"))
    candidates = only(operands, *SETTINGS) | {"logits": logits}
    filtering = request.for_other_logits(rows, temperature_last=request.temperature_last)
    results = (*elementwise.cut_results(filtering), "num_kept", "log_total")
    cut = primitive.solve(candidates, filtering.but(results=results))
    z = elementwise.z_after_cut(candidates, filtering, cut)
    whole |= _best(z + _noise(operands, request, tokens), logits, tokens)
    whole["num_kept"] = cut["num_kept"][..., None]
    if request.kind == "filtered" and "logprob" in request.results:
        is_valid = whole["log_total"] > -jnp.inf
        whole["log_total"] = jnp.where(is_valid, cut["log_total"][..., None], jnp.nan)
    return whole


def _noise(operands: Arrays, request: Request, tokens: jax.Array) -> jax.Array:
    vocab = whole_vocab(operands, request)
    return threefry.gumbel(
        request.noise, operands["key"], threefry.place(operands, request), tokens, vocab
    )


def _best(scores: jax.Array, logits: jax.Array, tokens: jax.Array) -> Arrays:
    position = jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)[..., None]
    return {
        "token": elementwise.take(tokens, position),
        "token_logit": elementwise.take(logits, position),
    }
