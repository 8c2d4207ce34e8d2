"""The rule, step by step. This is the readable specification that the native code follows."""

import jax
import jax.numpy as jnp

from .. import _noise, _rows
from .._request import Arrays, Request
from .tokens import BatchShardedTokens, Tokens


def solve(operands: Arrays, request: Request, batch_may_be_sharded: bool) -> Arrays:
    logits = _rows.allowed_logits(operands)
    row = (BatchShardedTokens if batch_may_be_sharded else Tokens)(
        logits, _rows.token_indices(logits)
    )
    return solve_row(row, logits.shape[-1], operands, request)


def solve_row(row: Tokens, vocab: int, operands: Arrays, request: Request) -> Arrays:
    """Values of a whole row keep a last axis of 1 until the end."""
    settings = _rows.Settings.of(operands)
    # Where top-k is known to be small, all that follows needs only the row's first tokens.
    head = row.first(min(request.top_k_bound, vocab)) if request.top_k_bound else row
    first = row.best(row.logits)
    row_max = first.logits
    valid = settings.valid & (row_max > -jnp.inf)

    kept = head.index == first.index
    if not request.all_greedy:
        kept |= ~settings.greedy & _filter(row, head, row_max, vocab, operands, request)

    results = {"row_max": row_max, "num_kept": head.sum(kept.astype(jnp.int32))}
    if "key" in operands:
        z = _rows.kept_z(head.logits, kept, row_max, settings.draw_temperature)
        results["token"] = head.best(
            z + _noise.gumbel(operands["key"], head.index, vocab, request)
        ).index
    else:
        cut_logit = jnp.where(kept, head.logits, jnp.inf).min(-1, keepdims=True)
        last = jnp.where(kept & (head.logits == cut_logit), head.index, 0).max(-1, keepdims=True)
        results |= {"cut_logit": cut_logit, "cut_index": last, "token": last}
    if "logprob" in request.results:
        results |= _logprobs(row, head, kept, vocab, results, operands, request)

    def finish(name: str) -> jax.Array:
        invalid = 0 if name == "num_kept" else -1 if results[name].dtype == jnp.int32 else jnp.nan
        result = jnp.where(valid, results[name], invalid)
        result = result if name.startswith("top_") else result[..., 0]
        return jnp.broadcast_to(result, request.shape_of(name))

    return {name: finish(name) for name in request.results}


def _filter(
    row: Tokens, head: Tokens, row_max: jax.Array, vocab: int, operands: Arrays, request: Request
) -> jax.Array:
    """Which of `head` are kept. With `random_val`, the last of them is InfiniCore's token."""
    settings = _rows.Settings.of(operands)
    temperature = jnp.float32(1) if request.temperature_last else settings.draw_temperature
    z = _rows.scaled(head.logits, row_max, temperature)
    kept, weights = z > -jnp.inf, jnp.exp(z)
    if "top_k" in operands:
        count = jnp.where(settings.top_k > 0, settings.top_k, vocab)
        kept = head.prefix(kept, kept.astype(jnp.int32), count)
    if "random_val" in operands:
        whole = row.sum(jnp.exp(_rows.scaled(row.logits, row_max, temperature)))
        limit = jnp.minimum(settings.top_p * whole, head.sum(jnp.where(kept, weights, 0)))
        return head.prefix(kept, weights, settings.random_val * limit)
    if "top_p" in operands:
        bar = settings.top_p * head.sum(jnp.where(kept, weights, 0))
        kept = jnp.where(settings.top_p >= 1, kept, head.prefix(kept, weights, bar))
    if "min_p" in operands:
        kept &= (settings.min_p < _rows.TINY) | (z >= jnp.log(settings.min_p))
    return kept


def _logprobs(
    row: Tokens,
    head: Tokens,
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
        log_total = jnp.log(head.sum(jnp.where(kept, jnp.exp(z_of(head.logits)), 0)))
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
