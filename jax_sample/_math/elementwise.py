"""Elementwise steps of the rule in plain JAX: the load of a logit, the settings, z and the cut.

Where a function takes `tokens`, they are the indices that `operands["logits"]` have in their whole
row. None means that the logits are the whole row.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.table import OPERANDS, RESULTS, TINY
from . import accurate, bitmasks

_LEAST_Z = float(jnp.finfo(jnp.float32).min)


class Settings(NamedTuple):
    """Each is a scalar, or `[*batch, 1]` with axes that are full or 1."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    random_val: jax.Array

    @classmethod
    def of(cls, operands: Arrays) -> "Settings":
        def given_or_default(name: str) -> jax.Array:
            if name in operands:
                return operands[name][..., None]
            return jnp.array(OPERANDS[name].default, OPERANDS[name].dtype)

        return cls(*map(given_or_default, cls._fields))

    @property
    def valid(self) -> jax.Array:
        valid = jnp.array(True)
        for name, value in self._asdict().items():
            valid &= OPERANDS[name].admits(value)
        return valid

    @property
    def greedy(self) -> jax.Array:
        return (self.temperature < TINY) | (self.top_p < TINY) | (self.random_val < TINY)

    @property
    def draw_temperature(self) -> jax.Array:
        return jnp.where(self.temperature >= TINY, self.temperature, 1)

    def filter_temperature(self, request: Request) -> jax.Array:
        return jnp.float32(1) if request.temperature_last else self.draw_temperature

    def report_temperature(self, request: Request) -> jax.Array:
        return jnp.float32(1) if request.kind == "raw" else self.draw_temperature


def token_indices(logits: jax.Array, dtype: Any = jnp.int32) -> jax.Array:
    shape = (1,) * (logits.ndim - 1) + logits.shape[-1:]
    return jax.lax.broadcasted_iota(dtype, shape, logits.ndim - 1)


def take(array: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, positions, axis=-1, mode="clip")


def in_rows(where: jax.Array, array: jax.Array, otherwise: Any = 0) -> jax.Array:
    """`array` where its leading axes are True, and elsewhere `otherwise`."""
    where = where.reshape(where.shape + (1,) * (array.ndim - where.ndim))
    return jnp.where(where, array, jnp.asarray(otherwise, array.dtype))


def is_allowed(
    operands: Arrays, request: Request, tokens: jax.Array | None = None
) -> jax.Array | None:
    """False for padding and for what the bitmask forbids. None if there is neither."""
    logits, allowed = operands["logits"], None
    if (bitmask := operands.get("bitmask")) is not None:
        vocab = logits.shape[-1]
        allowed = (
            bitmasks.unpack(bitmask, vocab) if tokens is None else bitmasks.allows(bitmask, tokens)
        )
    if request.vocab_size is None:
        return allowed
    exists = (token_indices(logits) if tokens is None else tokens) < request.vocab_size
    return exists if allowed is None else exists & allowed


def masked_logits(operands: Arrays, request: Request, tokens: jax.Array | None = None) -> jax.Array:
    """The stored logits in float32 or float64, with -inf for the tokens that are not allowed."""
    logits = operands["logits"]
    logits = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    allowed = is_allowed(operands, request, tokens)
    return logits if allowed is None else jnp.where(allowed, logits, -jnp.inf)


def masked_logits_at(operands: Arrays, request: Request, tokens: jax.Array) -> jax.Array:
    return masked_logits(operands | {"logits": take(operands["logits"], tokens)}, request, tokens)


def capped(logits: jax.Array, request: Request) -> jax.Array:
    if (cap := request.soft_cap) is None:
        return logits
    # A NaN stays out of tanh, whose derivative would turn a zero gradient into NaN.
    is_number = logits > -jnp.inf
    return jnp.where(is_number, cap * accurate.tanh(jnp.where(is_number, logits, 0) / cap), logits)


def final_logits(operands: Arrays, request: Request, tokens: jax.Array | None = None) -> jax.Array:
    """What the rule ranks and weighs."""
    return capped(masked_logits(operands, request, tokens), request)


def is_possible(logits: jax.Array, row_max: jax.Array) -> jax.Array:
    """False for -inf, and for every finite logit in a row that has a +inf."""
    return logits > jnp.where(row_max == jnp.inf, jnp.finfo(logits.dtype).max, -jnp.inf)


def unclamped_z(logits: jax.Array, row_max: jax.Array, temperature: jax.Array) -> jax.Array:
    """z, or -inf where it overflows. That is enough for a weight or a draw, and cheaper.

    A logit above `row_max`, which a second rounding can give, counts as equal.
    """
    # Above temperature 1, a quarter of the gap is divided by a quarter of the temperature. Then the
    # gap cannot overflow, nor can the reciprocal that XLA multiplies by underflow. Below it, a gap
    # that overflows belongs to a z that would overflow anyway.
    temperature = temperature.astype(logits.dtype)
    scale = jnp.where(temperature > 1, 0.25, jnp.ones_like(temperature))
    z = (logits * scale - row_max * scale) / (temperature * scale)
    # An infinite gap over an infinite temperature is NaN. XLA drops this step where it can.
    z = jnp.where((temperature == jnp.inf) & ~is_possible(logits, row_max), -jnp.inf, z)
    return jnp.where(logits >= row_max, 0, z).astype(jnp.float32)


def scaled(logits: jax.Array, row_max: jax.Array, temperature: jax.Array) -> jax.Array:
    """z, in float32. It is finite for every token that is possible."""
    z = unclamped_z(logits, row_max, temperature)
    return jnp.where(is_possible(logits, row_max), jnp.maximum(z, _LEAST_Z), z)


def max_beside(logits: jax.Array, row_max: jax.Array, request: Request) -> jax.Array:
    """The primitive's `row_max`, made fit to subtract from logits that plain JAX has capped.

    The native tanh differs from XLA's in the last bits. A logit that close to the maximum is its
    own maximum, so that the first token's z is 0 at any temperature.
    """
    if request.soft_cap is None:
        return row_max
    is_close = logits >= row_max - 2**-21 * jnp.abs(row_max)
    return jnp.where(is_close, jax.lax.stop_gradient(logits), row_max)


def cut_results(request: Request) -> tuple[str, ...]:
    """What `before_cut` needs. No two tanhs agree, so under a cap it compares stored logits."""
    return ("row_max", "cut_logit" if request.soft_cap is None else "stored_cut", "cut_index")


def before_cut(masked: jax.Array, tokens: jax.Array, cut: Arrays) -> jax.Array:
    """Whether the cut keeps each token, given its `masked_logits`."""
    ties = cut["stored_cut"] if "stored_cut" in cut else cut["cut_logit"][..., None]
    least, greatest = ties[..., :1], ties[..., -1:]
    return (masked > greatest) | ((masked >= least) & (tokens <= cut["cut_index"][..., None]))


def z_after_cut(operands: Arrays, request: Request, cut: Arrays) -> jax.Array:
    """`filter_logits`, given the primitive's `cut_results`."""
    z = z_of_row(operands, request.but(kind="filtered"), cut)
    return jnp.where(jnp.isnan(cut["row_max"][..., None]), jnp.nan, z)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def kept_z(
    z_of: Any, logits: jax.Array, kept: jax.Array, row_max: jax.Array, temperature: jax.Array
) -> jax.Array:
    """z where a token is kept, else -inf. The maximum is held constant.

    `z_of` is `scaled` or `unclamped_z`.
    """
    return jnp.where(kept, z_of(logits, row_max, temperature), -jnp.inf)


@functools.partial(kept_z.defjvp, symbolic_zeros=True)
def _kept_z_jvp(z_of: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (_, kept, _, temperature), z = primals, kept_z(z_of, *primals)
    of_logits, *_, of_temperature = tangents
    change = 0.0 if isinstance(of_logits, SymbolicZero) else of_logits
    if not isinstance(of_temperature, SymbolicZero):
        change -= jnp.where(z > _LEAST_Z, z, 0) * of_temperature
    return z, jnp.where(kept, change / temperature, jnp.zeros_like(z))


def reported_z(
    masked: jax.Array, positions: jax.Array, operands: Arrays, request: Request, statistics: Arrays
) -> jax.Array:
    """The `unclamped_z` of these `masked_logits` in the distribution that `kind` names.

    It is -inf for a token outside that distribution, and may be NaN in an invalid row. The caller
    keeps those out of its derivative. On a GPU, a further mask here would cost a tenth more time.
    """
    return _z(
        unclamped_z, jnp.ones_like(masked, bool), masked, positions, operands, request, statistics
    )


def z_of_row(operands: Arrays, request: Request, statistics: Arrays) -> jax.Array:
    """The z of each token in that distribution. Any other has -inf, and no derivative."""
    masked, row_max = masked_logits(operands, request), statistics["row_max"][..., None]
    kept = is_possible(masked, row_max) & ~jnp.isnan(row_max)
    return _z(scaled, kept, masked, token_indices(masked), operands, request, statistics)


def _z(
    z_of: Any,
    kept: jax.Array,
    masked: jax.Array,
    positions: jax.Array,
    operands: Arrays,
    request: Request,
    statistics: Arrays,
) -> jax.Array:
    logits, row_max = capped(masked, request), statistics["row_max"][..., None]
    if request.kind == "filtered":
        kept &= before_cut(masked, positions, statistics)
    temperature = Settings.of(operands).report_temperature(request)
    return kept_z(z_of, logits, kept, max_beside(logits, row_max, request), temperature)


def statistics_of(request: Request) -> tuple[str, ...]:
    """The results from which `reported_z`, and with it each token's probability, follows."""
    return (*(cut_results(request) if request.kind == "filtered" else ("row_max",)), "log_total")


def as_results(found: Arrays, valid: jax.Array, is_empty: jax.Array, request: Request) -> Arrays:
    """The request's results in their final shapes, with the table's values in invalid rows.

    All the arrays here have a last axis, of size 1 for a value of the whole row. A row `is_empty`
    if all its logits are -inf.
    """
    results = {}
    for name in request.results:
        result = jnp.where(valid, found[name], RESULTS[name].in_invalid_row)
        if name == "log_total":
            result = jnp.where(is_empty, -jnp.inf, result)
        result = result if RESULTS[name].width else result[..., 0]
        results[name] = jnp.broadcast_to(result, request.shape_of(name))
    return results
