"""Softmax statistics of a part of each row, which can be merged with those of the other parts.

A part is a device's shard of the vocabulary, or a group that a shard may hold. Its partial is a
dict of arrays that all have a last axis, of size 1 for a value of the whole part:

    row_max                  the greatest logit, or -inf if the part is invalid
    log_total                log(sum(exp(z))) with z from that maximum; NaN if the part has a NaN
    entropy                  of the part as a distribution of its own
    scored_logits            the logits of `scored_tokens`, and -inf for those in other parts
    top_logits, top_tokens   the part's first tokens
"""

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only
from .._spec.request import Request, Solve
from .._spec.table import SETTINGS
from . import accurate, elementwise, ranking, sums
from .columns import Columns, as_row, whole_vocab


def logits_at(
    operands: Arrays, request: Request, columns: Columns, positions: jax.Array
) -> jax.Array:
    """The final logits at these positions of the part, and -inf at position -1."""
    chosen = operands | {"logits": elementwise.take(operands["logits"], positions)}
    logits = elementwise.final_logits(chosen, request, columns.tokens(positions))
    return jnp.where(positions >= 0, logits, -jnp.inf)


def of_part(solve: Solve, operands: Arrays, request: Request, columns: Columns) -> Arrays:
    """The partial that the request needs. `logits` are the part's, and `bitmask` the whole row's.

    If it asks for `token` or `num_kept`, those are added as if the part were the whole row.
    """
    own, of_own = as_row(operands, request, columns)
    own = only(own, "logits", "bitmask", "key", "noise_place", *SETTINGS)
    top_n = min(request.top_n, own["logits"].shape[-1])
    extras = [name for name in ("token", "num_kept", "entropy") if name in request.results]
    results = ("row_max", "log_total", *extras, *(["top_tokens"] if top_n else []))
    found = solve(own, of_own.but(results=results, top_n=top_n, vocab_axis=None))

    partial = {name: found[name][..., None] for name in ("row_max", "log_total", *extras)}
    partial["row_max"] = jnp.where(jnp.isnan(partial["row_max"]), -jnp.inf, partial["row_max"])
    if "scored_tokens" in operands:
        positions = columns.positions(operands["scored_tokens"])
        partial["scored_logits"] = logits_at(operands, request, columns, positions)
    if top_n:
        # A part with nothing above -inf lists no token. Its tokens rank by index.
        positions = found["top_tokens"]
        positions = jnp.where(positions < 0, elementwise.token_indices(positions), positions)
        partial["top_logits"] = logits_at(operands, request, columns, positions)
        partial["top_tokens"] = columns.tokens(positions)
    return partial


def merged(parts: Arrays, operands: Arrays, request: Request) -> Arrays:
    """One partial from several, which are stacked along a first axis."""
    row_max = parts["row_max"].max(0)
    temperature = elementwise.Settings.of(operands).report_temperature(request)
    z = jax.vmap(elementwise.scaled, (0, None, None))(parts["row_max"], row_max, temperature)
    log_weights = z + parts["log_total"]
    partial = {"row_max": row_max, "log_total": accurate.log(accurate.exp(log_weights).sum(0))}
    if "entropy" in parts:
        # The entropy of choosing a part, plus the mean entropy of choosing within it.
        log_shares = log_weights - partial["log_total"][None]
        shares = accurate.exp(log_shares)
        terms = jnp.where(shares > 0, parts["entropy"] - log_shares, 0)
        partial["entropy"] = (shares * terms).sum(0, where=shares > 0)
    if "scored_logits" in parts:
        partial["scored_logits"] = parts["scored_logits"].max(0)
    if request.top_n:
        top = ranking.in_rank_order(*map(side_by_side, (parts["top_logits"], parts["top_tokens"])))
        partial["top_logits"], partial["top_tokens"] = (x[..., : request.top_n] for x in top)
    return partial


def side_by_side(parts: jax.Array) -> jax.Array:
    """Joins stacked parts along their last axis."""
    return jax.lax.collapse(jnp.moveaxis(parts, 0, -2), -2)


def combined(parts: Arrays, operands: Arrays, request: Request) -> Arrays:
    """The scores of whole rows, from their parts' partials. Ranks take one more read."""
    whole, columns = merged(parts, operands, request), Columns.own(operands, request)
    if "scored_ranks" in request.results:
        tokens = columns.tokens(elementwise.token_indices(operands["logits"]))
        logits = elementwise.final_logits(*as_row(operands, request, columns))
        given = whole["scored_logits"], operands["scored_tokens"]
        whole["count_before"] = sums.over_shards(
            ranking.count_before(logits, tokens, *given), request
        )
    return as_results(whole, operands, request)


def as_results(whole: Arrays, operands: Arrays, request: Request) -> Arrays:
    """The primitive's results, from the partial of the whole row.

    Beside that, `whole` has `count_before` for ranks, and `token_logit` for a drawn token.
    """
    settings, vocab = elementwise.Settings.of(operands), whole_vocab(operands, request)

    def logprobs_of(logits: jax.Array) -> jax.Array:
        row_max = elementwise.max_beside(logits, whole["row_max"], request)
        z = elementwise.scaled(logits, row_max, settings.report_temperature(request))
        return z - whole["log_total"]

    found = dict(whole)
    if "logprob" in request.results:
        found["logprob"] = logprobs_of(whole["token_logit"])
    if "scored_tokens" in operands:
        exists = (operands["scored_tokens"] >= 0) & (operands["scored_tokens"] < vocab)
        found["scored_logprobs"] = jnp.where(exists, logprobs_of(whole["scored_logits"]), jnp.nan)
        if "scored_ranks" in request.results:
            found["scored_ranks"] = jnp.where(exists, whole["count_before"] + 1, 0)
    if request.top_n:
        found["top_logprobs"] = logprobs_of(whole["top_logits"])
        if request.kind == "filtered":
            is_kept = elementwise.token_indices(whole["top_logits"]) < whole["num_kept"]
            found["top_logprobs"] = jnp.where(is_kept, found["top_logprobs"], -jnp.inf)
    valid = settings.valid & (whole["log_total"] > -jnp.inf)
    return elementwise.as_results(found, valid, whole["log_total"] == -jnp.inf, request)
