"""A native call, with plain JAX for the little that the handlers leave to their caller."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ..._math import edits, elementwise, partials, ranking
from ..._math.columns import Columns
from ..._spec.arrays import Arrays, only
from ..._spec.request import Request, Solve
from ..._spec.table import RESULTS, TOP_RESULTS
from ..destination import Destination
from . import layout


def solve(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    if request.verifies:
        return layout.call(operands, request, destination)
    call = functools.partial(_call, destination=destination)
    groups = math.gcd(operands["logits"].shape[-1], destination.partitioned_devices)
    if groups > 1 and request.xla_may_split_rows and _is_mergeable(operands, request):
        return _solve_in_groups(call, *edits.applied(operands, request), groups)
    return call(operands, request)


def _is_mergeable(operands: Arrays, request: Request) -> bool:
    return request.kind != "filtered" and "key" not in operands


def _solve_in_groups(call: Solve, operands: Arrays, request: Request, groups: int) -> Arrays:
    """Makes groups of tokens one more batch axis, so that XLA need not gather a split vocabulary.

    A lowering rule cannot see how the logits are sharded. But the number of shards of a vocabulary
    divides both its size and the number of devices, and so `groups`.
    """
    *rows, vocab = operands["logits"].shape
    rank, width = len(rows), vocab // groups
    grouped = {name: jnp.expand_dims(operand, rank) for name, operand in operands.items()}
    grouped["logits"] = operands["logits"].reshape(*rows, groups, width)
    group = jax.lax.broadcasted_iota(jnp.int32, (*[1] * rank, groups, 1), rank)
    of_groups = request.but(batch=(*request.batch, groups))
    parts = partials.of_part(call, grouped, of_groups, Columns(group * width, width))

    parts = {name: jnp.moveaxis(array, rank, 0) for name, array in parts.items()}
    return partials.combined(parts, operands, request)


def _call(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    count = request.num_scored
    sorts = not jax.export.is_symbolic_dim(count) and count > ranking.MOST_COMPARED
    of_handler = request.but(
        results=tuple(name for name in request.results if name != "scored_ranks" or not sorts),
        top_n=min(request.top_n, request.vocab_size or request.top_n),
    )
    tuning, on_cpu = request.tuning, destination.platform == "cpu"
    most_in_order = tuning.most_in_order_on_cpu if on_cpu else tuning.most_in_order_on_gpu
    is_long = request.implementation == "fused" and of_handler.top_n > most_in_order
    results = (_call_and_sort if is_long else layout.call)(operands, of_handler, destination)
    first = of_handler.results[0]
    valid = (results[first] >= 0 if first == "token" else ~jnp.isnan(results[first]))[..., None]
    if of_handler.results != request.results:
        results["scored_ranks"] = jnp.where(
            valid, _ranks_by_sorting(*edits.applied(operands, request)), 0
        )
    if request.vocab_size is not None:
        results |= _with_padding_tokens(results, valid, operands, request)
    return results


def _call_and_sort(operands: Arrays, request: Request, destination: Destination) -> Arrays:
    wanted = dict.fromkeys((*request.results, "top_tokens", "top_logits"))
    results = layout.call(operands, request.but(results=tuple(wanted)), destination)
    lists = [name for name in TOP_RESULTS if name in results]
    keys = ~ranking.ordered_keys(results.pop("top_logits"))
    _, *ordered = jax.lax.sort((keys, *(results[n] for n in lists)), num_keys=2, is_stable=False)
    return only(results | dict(zip(lists, ordered, strict=True)), *request.results)


def _ranks_by_sorting(operands: Arrays, request: Request) -> jax.Array:
    logits, tokens = elementwise.final_logits(operands, request), operands["scored_tokens"]
    index = elementwise.token_indices(logits)
    before = ranking.count_before(logits, index, elementwise.take(logits, tokens), tokens)
    return jnp.where((tokens >= 0) & (tokens < logits.shape[-1]), before + 1, 0)


def _with_padding_tokens(
    results: Arrays, valid: jax.Array, operands: Arrays, request: Request
) -> Arrays:
    """To the handlers, a row ends at `vocab_size`. Later tokens are -inf and rank by index."""
    size, vocab = request.vocab_size or 0, operands["logits"].shape[-1]
    changed = {}
    if "scored_tokens" in operands:
        tokens = operands["scored_tokens"]
        is_padding = valid & (tokens >= size) & (tokens < vocab)
        values: dict[str, Any] = {"scored_logprobs": -jnp.inf, "scored_ranks": tokens + 1}
        for name in only(results, *values):
            changed[name] = jnp.where(is_padding, values[name], results[name])
    if request.top_n > size:
        shape = (*request.batch, request.top_n - size)
        padding = size + jax.lax.broadcasted_iota(jnp.int32, shape, len(request.batch))
        values = {"top_tokens": padding, "top_logprobs": jnp.full(shape, -jnp.inf, jnp.float32)}
        for name in only(results, *values):
            rest = jnp.where(valid, values[name], RESULTS[name].in_invalid_row)
            changed[name] = jnp.concatenate([results[name], rest], -1)
    return changed
