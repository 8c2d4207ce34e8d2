"""Applies the request's part of a `Logits`: `allowed`, and then the edits, a bias and penalties.

`allowed` only joins the bitmask. "fused" takes the edits as they are. Everything else makes them
here, in a float32 copy. No floats are added by a scatter, whose order varies, so results repeat bit
for bit.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only, without
from .._spec.request import Request
from .._spec.table import EDITS, INPUTS, PENALTIES
from . import bitmasks, elementwise, partials
from .columns import Columns, whole_vocab


def are_in(operands: Arrays) -> bool:
    return not operands.keys().isdisjoint(EDITS)


def applied(operands: Arrays, request: Request) -> tuple[Arrays, Request]:
    """The same call with no `allowed` and no edits. Any head must have been applied."""
    if not are_in(operands):
        return with_allowed_in_bitmask(operands, request), request
    columns = Columns.own(operands["logits"].shape[-1], request)
    unedited = with_allowed_in_bitmask(only(operands, "logits", "allowed"), request)
    logits = elementwise.final_logits(*partials.as_row(unedited, request, columns))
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
    discouraged = jnp.where(logits > 0, logits / repetition, logits * repetition)
    amount = frequency * counts + jnp.where(counts > 0, presence, 0)
    return jnp.where(seen, discouraged, logits) - jnp.where(logits == -jnp.inf, 0, amount)


def are_valid(penalties: Arrays) -> jax.Array:
    return functools.reduce(jnp.logical_and, (INPUTS[n].admits(x) for n, x in penalties.items()))


def _biased(logits: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        """-inf wins over +inf, and NaN over both."""
        return jnp.where(jnp.minimum(a, b) == -jnp.inf, -jnp.inf, a + b)

    def add_repeats(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
        return [b[0], jnp.where(a[0] == b[0], add(a[1], b[1]), b[1])]

    ordered = jax.lax.sort(jnp.broadcast_arrays(positions, values), num_keys=1)
    positions, totals = jax.lax.associative_scan(add_repeats, list(ordered), axis=logits.ndim - 1)
    # A token's last entry holds its total.
    is_last = positions != jnp.concatenate([positions[..., 1:], ~positions[..., -1:]], -1)
    biased = jnp.where(
        totals == -jnp.inf, -jnp.inf, add(elementwise.take(logits, positions), totals)
    )
    return _scattered(logits, jnp.where(is_last, positions, -1), biased, "set")


def _penalised_in_lists(logits: jax.Array, columns: Columns, operands: Arrays) -> jax.Array:
    rows = logits.shape[:-1]
    lists = [operands[name] for name in ("output_tokens", "prompt_tokens") if name in operands]
    lists = [jnp.broadcast_to(columns.positions(x), (*rows, x.shape[-1])) for x in lists]
    counts = _scattered(jnp.zeros_like(logits, jnp.int32), lists[0], jnp.ones_like(lists[0]), "add")
    seen = jnp.concatenate(lists, -1)

    penalties = {name: operands[name][..., None] for name in PENALTIES}
    valid = are_valid(penalties)
    # An invalid penalty would turn its row's zero gradient into NaN.
    penalties = {name: jnp.where(valid, penalty, 1) for name, penalty in penalties.items()}
    counts = elementwise.take(counts, seen).astype(jnp.float32)
    # Every entry of a token gets the same value, so it does not matter which is written last.
    values = penalised(elementwise.take(logits, seen), counts, jnp.array(True), **penalties)
    return _scattered(jnp.where(valid, logits, jnp.nan), jnp.where(valid, seen, -1), values, "set")


def _scattered(
    rows: jax.Array, positions: jax.Array, values: jax.Array, how: Literal["set", "add"]
) -> jax.Array:
    """Updates each row at its own positions. Position -1 is none."""

    def update_row(row: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
        return getattr(row.at[positions], how)(values, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(update_row, signature="(v),(m),(m)->(v)")(rows, positions, values)
