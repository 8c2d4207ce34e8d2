"""The rule without a sort. tests/oracle.py states the same rule in the plainest way."""

import jax
import jax.numpy as jnp

from ... import _rows
from ..._arguments.table import RESULTS, TINY
from ..._request import Arrays, Request
from ..destination import Destination
from .tokens import BatchShardedTokens, Tokens


def solve(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    logits = _rows.allowed_logits(operands)
    row = (BatchShardedTokens if destination.may_be_partitioned else Tokens)(
        logits, _rows.token_indices(logits)
    )
    return solve_row(row, logits.shape[-1], operands, request)


def solve_row(row: Tokens, vocab: int, operands: Arrays, request: Request) -> Arrays:
    """Values of a whole row keep a last axis of 1 until the end."""
    settings = _rows.Settings.of(operands)
    # Where top-k is known to be small, all that follows needs only the row's first tokens.
    candidates = row.first(min(request.top_k_bound, vocab)) if request.top_k_bound else row
    first = row.best(row.logits)
    row_max = first.logits
    valid = settings.valid & (row_max > -jnp.inf)

    kept = candidates.index == first.index
    if not request.all_greedy:
        kept |= ~settings.greedy & _filter(row, candidates, row_max, vocab, operands, request)

    results = {"row_max": row_max, "num_kept": candidates.sum(kept.astype(jnp.int32))}
    if "key" in operands:
        z = _rows.kept_z(candidates.logits, kept, row_max, settings.draw_temperature)
        noise = request.noise.gumbel(
            operands["key"], request.noise_place(operands), candidates.index, vocab
        )
        results["token"] = candidates.best(z + noise).index
    else:
        cut_logit = jnp.where(kept, candidates.logits, jnp.inf).min(-1, keepdims=True)
        last = jnp.where(kept & (candidates.logits == cut_logit), candidates.index, 0).max(
            -1, keepdims=True
        )
        results |= {"cut_logit": cut_logit, "cut_index": last, "token": last}
    if "logprob" in request.results:
        results |= _logprobs(row, candidates, kept, vocab, results, operands, request)

    def finish(name: str) -> jax.Array:
        result = jnp.where(valid, results[name], RESULTS[name].in_invalid_row)
        result = result if RESULTS[name].width else result[..., 0]
        return jnp.broadcast_to(result, request.shape_of(name))

    return {name: finish(name) for name in request.results}


def _filter(
    row: Tokens,
    candidates: Tokens,
    row_max: jax.Array,
    vocab: int,
    operands: Arrays,
    request: Request,
) -> jax.Array:
    """Which of `candidates` are kept. With `random_val`, the last of them is InfiniCore's token."""
    settings = _rows.Settings.of(operands)
    temperature = jnp.float32(1) if request.temperature_last else settings.draw_temperature
    z = _rows.scaled(candidates.logits, row_max, temperature)
    kept, weights = z > -jnp.inf, jnp.exp(z)
    if "top_k" in operands:
        count = jnp.where(settings.top_k > 0, settings.top_k, vocab)
        kept = candidates.prefix(kept, kept.astype(jnp.int32), count)
    if "random_val" in operands:
        whole = row.sum(jnp.exp(_rows.scaled(row.logits, row_max, temperature)))
        limit = jnp.minimum(settings.top_p * whole, candidates.sum(jnp.where(kept, weights, 0)))
        return candidates.prefix(kept, weights, settings.random_val * limit)
    if "top_p" in operands:
        threshold = settings.top_p * candidates.sum(jnp.where(kept, weights, 0))
        kept = jnp.where(settings.top_p >= 1, kept, candidates.prefix(kept, weights, threshold))
    if "min_p" in operands:
        kept &= (settings.min_p < TINY) | (z >= jnp.log(settings.min_p))
    return kept


def _logprobs(
    row: Tokens,
    candidates: Tokens,
    kept: jax.Array,
    vocab: int,
    results: Arrays,
    operands: Arrays,
    request: Request,
) -> Arrays:
    filtered = request.kind == "filtered"
    temperature = _rows.Settings.of(operands).report_temperature(request)

    def z_of(logits: jax.Array) -> jax.Array:
        return _rows.scaled(logits, results["row_max"], temperature)

    if filtered:
        log_total = jnp.log(candidates.sum(jnp.where(kept, jnp.exp(z_of(candidates.logits)), 0)))
    else:
        log_total = jnp.log(row.sum(jnp.exp(z_of(row.logits))))

    token = operands["given_token"][..., None] if "given_token" in operands else results["token"]
    logit = row.logit_of(token)
    logprob = z_of(logit) - log_total
    if filtered and "given_token" in operands:
        cut = {name: results[name][..., 0] for name in ("cut_logit", "cut_index")}
        logprob = jnp.where(_rows.before_cut(logit, token, cut), logprob, -jnp.inf)
    found = {"logprob": jnp.where((token >= 0) & (token < vocab), logprob, jnp.nan)}

    if request.top_n:
        top = row.first(request.top_n)
        logprobs = z_of(top.logits) - log_total
        if filtered:
            logprobs = jnp.where(
                _rows.token_indices(logprobs) < results["num_kept"], logprobs, -jnp.inf
            )
        found |= {"top_tokens": top.index, "top_logprobs": logprobs}
    return found
