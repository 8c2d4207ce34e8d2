"""Applies the request's part of a `Logits`: `allowed`, and then the edits, a bias and penalties.

`allowed` only joins the bitmask. Edits change the order of the logits, so they are made in a
float32 copy. They touch the listed tokens alone, and each once, so that results repeat bit for bit.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from . import _partials, _rows, _source
from ._arguments.table import EDITS, INPUTS, PENALTIES
from ._request import Arrays, Request
from ._sharding import shards


def are_in(operands: Arrays) -> bool:
    return not operands.keys().isdisjoint(EDITS)


def applied(operands: Arrays, request: Request) -> tuple[Arrays, Request]:
    """What the primitive takes. Any head must have been applied."""
    if not are_in(operands):
        return _source.with_allowed_in_bitmask(operands, request), request
    columns = shards.own_columns(operands["logits"].shape[-1], request)
    unedited = _source.with_allowed_in_bitmask(_source.only(operands, "logits", "allowed"), request)
    logits = _rows.final_logits(*_partials.as_row(unedited, request, columns))
    if "bias_tokens" in operands:
        logits = _biased(
            logits, columns.positions(operands["bias_tokens"]), operands["bias_values"]
        )
    if "output_tokens" in operands:
        logits = _penalised_in_lists(logits, columns, operands)
    rest = _source.without(operands, "allowed", *EDITS)
    return rest | {"logits": logits}, after_edits(request)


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
    return _with_edited(
        logits, positions, lambda x: jnp.where(totals == -jnp.inf, -jnp.inf, add(x, totals))
    )


def _penalised_in_lists(
    logits: jax.Array, columns: _partials.Columns, operands: Arrays
) -> jax.Array:
    rows = logits.shape[:-1]
    lists = [operands[name] for name in ("output_tokens", "prompt_tokens") if name in operands]
    tokens = jnp.concatenate([jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in lists], -1)
    is_output = (_rows.token_indices(tokens) < lists[0].shape[-1]).astype(jnp.int32)
    positions, is_output = jax.lax.sort(
        jnp.broadcast_arrays(columns.positions(tokens), is_output), num_keys=1, is_stable=False
    )
    # At a token's last entry, its count is the running count less that before its first entry.
    running = jnp.cumsum(is_output, -1, dtype=jnp.int32)
    is_first = positions != jnp.roll(positions, 1, -1)
    counts = running - jax.lax.cummax(jnp.where(is_first, running - is_output, 0), len(rows))

    penalties = {name: operands[name][..., None] for name in PENALTIES}
    valid = are_valid(penalties)
    # An invalid penalty would turn its row's zero gradient into NaN.
    penalties = {name: jnp.where(valid, penalty, 1) for name, penalty in penalties.items()}
    edit = functools.partial(
        penalised, counts=counts.astype(jnp.float32), seen=jnp.array(True), **penalties
    )
    return jnp.where(valid, _with_edited(logits, positions, edit), jnp.nan)


def _with_edited(
    logits: jax.Array, positions: jax.Array, edit: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Edits the logits at ascending `positions`. Of equal ones the last counts, and -1 is none."""
    count = positions.shape[-1]
    if count == 0:
        return logits
    entry = _rows.token_indices(positions)
    is_last = (positions != jnp.roll(positions, -1, -1)) | (entry == count - 1)
    # The other entries go to distinct places past the row's end, which drops them.
    targets = jnp.where(is_last & (positions >= 0), positions, logits.shape[-1] + entry)

    def set_in_row(row: jax.Array, targets: jax.Array, values: jax.Array) -> jax.Array:
        return row.at[targets].set(values, mode="drop", unique_indices=True)

    edited = edit(_rows.take(logits, positions))
    return jnp.vectorize(set_in_row, signature="(v),(m),(m)->(v)")(logits, targets, edited)
