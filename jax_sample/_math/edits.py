"""Applies the request's part of a `Logits`: `allowed`, and then the edits, a bias and penalties.

`allowed` only joins the bitmask. "fused" takes the edits as they are. Everything else makes them
here, in a float32 copy. A scatter's order varies, so it adds no floats but zeros, and results
repeat bit for bit.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only, without
from .._spec.request import Request
from .._spec.table import EDITS, INPUTS, PENALTIES
from . import bitmasks, elementwise, ranking
from .columns import Columns, as_row, whole_vocab
from .derivatives import finite_or_zero
from .uint64 import Uint64


def are_in(operands: Arrays) -> bool:
    return not operands.keys().isdisjoint(EDITS)


def applied(operands: Arrays, request: Request) -> tuple[Arrays, Request]:
    """The same call with no `allowed` and no edits. Any head must have been applied."""
    if not are_in(operands):
        return with_allowed_in_bitmask(operands, request), request
    columns = Columns.own(operands, request)
    unedited = with_allowed_in_bitmask(only(operands, "logits", "allowed"), request)
    logits = elementwise.final_logits(*as_row(unedited, request, columns))
    # Under vmap, rows that share their logits may differ in their edits.
    rows = (x.shape[: logits.ndim - 1] for x in (logits, *only(operands, *EDITS).values()))
    logits = jnp.broadcast_to(logits, (*jnp.broadcast_shapes(*rows), logits.shape[-1]))
    if "bias_tokens" in operands:
        tokens, values = operands["bias_tokens"], operands["bias_values"]
        exists = (tokens >= 0) & (tokens < whole_vocab(operands, request))
        logits = _biased(logits, columns.positions(tokens), values)
        # The whole row is NaN, so that no bitmask can hide it.
        logits = jnp.where((exists & jnp.isnan(values)).any(-1, keepdims=True), jnp.nan, logits)
    if "output_tokens" in operands:
        logits = _penalised_in_lists(logits, columns, operands)
    rest = without(operands, "allowed", *EDITS)
    return rest | {"logits": logits}, after_edits(request)


def with_allowed_in_bitmask(operands: Arrays, request: Request) -> Arrays:
    if "allowed" not in operands:
        return operands
    vocab = whole_vocab(operands, request)
    tokens, is_first = bitmasks.distinct(operands["allowed"], vocab)
    listed = bitmasks.of_tokens(tokens, is_first, vocab)
    bitmask = jnp.where(is_first.any(-1, keepdims=True), listed, -1)
    if tokens.shape[-1] == vocab > 2:
        # V zeros and ones are a mask that was taken for a list. Such a row is invalid.
        bitmask = jnp.where((tokens[..., :1] >= 0) & (tokens[..., -1:] <= 1), 0, bitmask)
    if "bitmask" in operands:
        words = min(bitmask.shape[-1], operands["bitmask"].shape[-1])
        bitmask = bitmask[..., :words] & operands["bitmask"][..., :words]
    return without(operands, "allowed") | {"bitmask": bitmask}


def after_edits(request: Request) -> Request:
    """The copy is already capped, and has -inf for padding."""
    return request.but(soft_cap=None, vocab_size=None)


def penalised(
    logits: jax.Array,
    counts: jax.Array,
    seen: jax.Array,
    repetition: jax.Array,
    presence: jax.Array,
    frequency: jax.Array,
) -> jax.Array:
    # What is not finite stays as it is, and stays out of the penalties' gradients.
    finite = finite_or_zero(logits)
    discouraged = jnp.where(finite > 0, finite / repetition, finite * repetition)
    amount = frequency * counts + jnp.where(counts > 0, presence, 0)
    result = jnp.where(seen, discouraged, finite) - amount
    return jnp.where(jnp.isfinite(logits), result, jax.lax.stop_gradient(logits))


def are_valid(penalties: Arrays) -> jax.Array:
    return functools.reduce(jnp.logical_and, (INPUTS[n].admits(x) for n, x in penalties.items()))


def _biased(logits: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
    positions, values = jnp.broadcast_arrays(positions, values)
    # Each token's entries stand together, the largest first. -inf outranks even +inf.
    magnitude = jnp.where(values == -jnp.inf, values, jnp.abs(values)).view(jnp.uint32)
    positions, _, values = jax.lax.sort((positions, ~magnitude, values), num_keys=2)
    first = ranking.first_of_runs(positions)
    totals = _running_totals(jax.lax.stop_gradient(values), first)
    # Integers have no derivative, so the totals take theirs from a sum of zeros.
    zeros = finite_or_zero(values) - jax.lax.stop_gradient(finite_or_zero(values))
    totals += elementwise.take(scattered(jnp.zeros_like(zeros), first, zeros, "add"), first)

    own = elementwise.take(logits, positions)
    is_banned = (totals == -jnp.inf) | (own == -jnp.inf)
    biased = jnp.where(is_banned, -jnp.inf, own + totals)
    is_last = positions != jnp.concatenate([positions[..., 1:], ~positions[..., -1:]], -1)
    return scattered(logits, jnp.where(is_last, positions, -1), biased, "set")


def _running_totals(values: jax.Array, first: jax.Array) -> jax.Array:
    """The sums from each entry's `first` through itself, as xla_ffi/core/make_edits.h makes them.

    They are exact in a fixed point that leaves room for the whole list, and gives the first entry,
    which is the largest, all the other bits.
    """
    largest = elementwise.take(values, first)
    exponent = (largest.view(jnp.int32) >> 23 & 0xFF) - 127
    shift = 61 - 32 - values.shape[-1].bit_length() - exponent

    def times_power_of_two(x: jax.Array, power: jax.Array) -> jax.Array:
        halves = [(half + 127 << 23).view(jnp.float32) for half in (power >> 1, power + 1 >> 1)]
        return x * halves[0] * halves[1]

    terms = Uint64.of_float(times_power_of_two(jnp.abs(finite_or_zero(values)), shift))
    terms = terms.negated_where(values < 0)
    running = terms.running_sums()
    before = running.plus(terms.negated_where(True)).take(first)
    total = running.plus(before.negated_where(True))
    is_negative = total.high >> 31 == 1
    size = times_power_of_two(total.negated_where(is_negative).as_float(), -shift)
    return jnp.where(jnp.isfinite(largest), jnp.where(is_negative, -size, size), largest)


def _penalised_in_lists(logits: jax.Array, columns: Columns, operands: Arrays) -> jax.Array:
    rows = logits.shape[:-1]
    lists = {
        name: jnp.broadcast_to(columns.positions(x), (*rows, x.shape[-1]))
        for name, x in only(operands, "output_tokens", "earlier_tokens", "prompt_tokens").items()
    }
    output = jnp.concatenate([*without(lists, "prompt_tokens").values()], -1)
    counts = scattered(jnp.zeros_like(logits, jnp.int32), output, jnp.ones_like(output), "add")
    seen = jnp.concatenate([*lists.values()], -1)

    penalties = {name: operands[name][..., None] for name in PENALTIES}
    valid = are_valid(penalties)
    # An invalid penalty would turn its row's zero gradient into NaN.
    penalties = {name: jnp.where(valid, penalty, 1) for name, penalty in penalties.items()}
    counts = elementwise.take(counts, seen).astype(jnp.float32)
    # Every entry of a token gets the same value, so it does not matter which is written last.
    values = penalised(elementwise.take(logits, seen), counts, jnp.array(True), **penalties)
    return scattered(jnp.where(valid, logits, jnp.nan), jnp.where(valid, seen, -1), values, "set")


def scattered(
    rows: jax.Array, positions: jax.Array, values: jax.Array, how: Literal["set", "add"]
) -> jax.Array:
    """Updates each row at its own positions. Position -1 is none."""

    def update_row(row: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
        return getattr(row.at[positions], how)(values, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(update_row, signature="(v),(m),(m)->(v)")(rows, positions, values)
