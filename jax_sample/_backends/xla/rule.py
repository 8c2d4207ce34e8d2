"""The rule without a sort. tests/oracle.py states the same rule in the plainest way.

Values of a whole row keep a last axis of 1 until the end.
"""

import jax
import jax.numpy as jnp

from ..._math import accurate, cdf, elementwise, ranking, threefry
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..._spec.table import TINY
from ..destination import Destination
from .search import row_sum
from .tokens import FirstTokens, Row, first_highest

Tokens = Row | FirstTokens


def solve(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    settings, logits = (
        elementwise.Settings.of(operands),
        elementwise.final_logits(operands, request),
    )
    stored_dtype = operands["logits"].dtype if request.soft_cap is None else logits.dtype
    row = Row(logits, stored_dtype, destination)
    vocab = logits.shape[-1]
    # Where top-k is known to be small, all that follows needs only the row's first tokens.
    candidates: Tokens = row.first(min(request.top_k_bound, vocab)) if request.top_k_bound else row
    row_max = row.maximum()

    kept = candidates.index == candidates.index_at(first_highest(candidates.logits))
    if not request.all_greedy:
        filtered = _filter(row, candidates, row_max, operands, request)
        kept = jnp.where(settings.greedy, kept, filtered)

    found = {"row_max": row_max, "num_kept": row_sum(kept.astype(jnp.int32))}
    if "key" in operands:
        z = elementwise.unclamped_z(candidates.logits, row_max, settings.draw_temperature)
        found["token"] = _draw(candidates, jnp.where(kept, z, -jnp.inf), vocab, operands, request)
    else:
        found |= _cut(row, candidates, kept, operands, request)
        found["token"] = found["cut_index"]
    if not found.keys() >= set(request.results):
        found |= _report(row, candidates, kept, found, operands, request)

    valid = settings.valid & (row_max > -jnp.inf)
    return elementwise.as_results(found, valid, row_max == -jnp.inf, request)


def _filter(
    row: Row, candidates: Tokens, row_max: jax.Array, operands: Arrays, request: Request
) -> jax.Array:
    """Which candidates are kept. With `random_val`, the last of them is InfiniCore's token.

    Each filter keeps a prefix of the ranking, so together they keep the shortest.
    """
    settings = elementwise.Settings.of(operands)
    temperature = settings.filter_temperature(request)

    def weigh(logits: jax.Array) -> jax.Array:
        return accurate.exp(elementwise.unclamped_z(logits, row_max, temperature))

    z = elementwise.unclamped_z(candidates.logits, row_max, temperature)
    kept = elementwise.is_possible(candidates.logits, row_max)
    if "top_k" in operands:
        count = jnp.where(settings.top_k > 0, settings.top_k, row.logits.shape[-1])
        kept &= candidates.among_first(count)
    total = row_sum(jnp.where(kept, accurate.exp(z), 0))
    if "random_val" in operands:
        limit = jnp.minimum(settings.top_p * row_sum(weigh(row.logits)), total)
        return kept & candidates.prefix(weigh, jnp.maximum(settings.random_val * limit, TINY))
    if "top_p" in operands:
        kept &= (settings.top_p >= 1) | candidates.prefix(weigh, settings.top_p * total)
    if "min_p" in operands:
        kept &= (settings.min_p < TINY) | (z >= accurate.log(settings.min_p))
    return kept


def _draw(
    candidates: Tokens, z: jax.Array, vocab: int, operands: Arrays, request: Request
) -> jax.Array:
    key, place = operands["key"], threefry.place(operands, request)
    if request.noise.mode != "cdf":
        # XLA would store the indices of a whole row if it had to convert them.
        index = (
            elementwise.token_indices(z, jnp.uint32)
            if isinstance(candidates, Row)
            else candidates.index
        )
        noise = threefry.gumbel(request.noise, key, place, index, vocab)
        return candidates.index_at(first_highest(z + noise))
    u = threefry.fraction(request.noise, key, place)
    if isinstance(candidates, Row):
        return cdf.search_once(accurate.exp(z), u)
    index, z = jax.lax.sort(jnp.broadcast_arrays(candidates.index, z), num_keys=1)
    return elementwise.take(index, cdf.search_once(accurate.exp(z), u))


def _cut(
    row: Row, candidates: Tokens, kept: jax.Array, operands: Arrays, request: Request
) -> Arrays:
    cut_logit = jnp.where(kept, candidates.logits, jnp.inf).min(-1, keepdims=True)
    is_last = kept & (candidates.logits == cut_logit)
    cut = {
        "cut_logit": cut_logit,
        "cut_index": jnp.where(is_last, candidates.index, 0).max(-1, keepdims=True),
    }
    if request.soft_cap is not None:
        stored, is_tied = elementwise.masked_logits(operands, request), row.logits == cut_logit
        least = jnp.where(is_tied, stored, jnp.inf).min(-1)
        cut["stored_cut"] = jnp.stack([least, jnp.where(is_tied, stored, -jnp.inf).max(-1)], -1)
    return cut


def _report(
    row: Row,
    candidates: Tokens,
    kept: jax.Array,
    found: Arrays,
    operands: Arrays,
    request: Request,
) -> Arrays:
    """Log-probabilities, and all else that follows from the distribution that `kind` names."""
    filtered = request.kind == "filtered"
    temperature = elementwise.Settings.of(operands).report_temperature(request)

    def z_of(logits: jax.Array) -> jax.Array:
        row_max = elementwise.max_beside(logits, found["row_max"], request)
        return elementwise.scaled(logits, row_max, temperature)

    z = jnp.where(kept, z_of(candidates.logits), -jnp.inf) if filtered else z_of(row.logits)
    total = row_sum(accurate.exp(z))
    log_total = accurate.log(total)
    mean_z = row_sum(accurate.exp(z) * jnp.where(z > -jnp.inf, z, 0)) / total
    report = {"log_total": log_total, "entropy": log_total - mean_z}

    def exists(tokens: jax.Array) -> jax.Array:
        return (tokens >= 0) & (tokens < row.logits.shape[-1])

    def logprobs_of(tokens: jax.Array, may_be_dropped: bool) -> jax.Array:
        masked = elementwise.masked_logits_at(operands, request, tokens)
        logprobs = z_of(elementwise.capped(masked, request)) - log_total
        if may_be_dropped:
            is_kept = elementwise.before_cut(masked, tokens, _cut_as_results(found))
            logprobs = jnp.where(is_kept, logprobs, -jnp.inf)
        return jnp.where(exists(tokens), logprobs, jnp.nan)

    report["logprob"] = logprobs_of(found["token"], may_be_dropped=False)
    if "scored_tokens" in operands:
        tokens = operands["scored_tokens"]
        before = ranking.count_before(
            row.logits, row.index, elementwise.take(row.logits, tokens), tokens
        )
        report["scored_logprobs"] = logprobs_of(tokens, filtered)
        report["scored_ranks"] = jnp.where(exists(tokens), before + 1, 0)
    if request.top_n:
        top = row.first(request.top_n)
        logprobs = z_of(top.logits) - log_total
        if filtered:
            is_kept = elementwise.token_indices(logprobs) < found["num_kept"]
            logprobs = jnp.where(is_kept, logprobs, -jnp.inf)
        report |= {"top_tokens": top.index, "top_logprobs": logprobs}
    return report


def _cut_as_results(found: Arrays) -> Arrays:
    cut = {name: found[name][..., 0] for name in ("cut_logit", "cut_index")}
    return cut | ({"stored_cut": found["stored_cut"]} if "stored_cut" in found else {})
