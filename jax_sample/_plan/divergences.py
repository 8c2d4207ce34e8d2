"""KL and Jensen-Shannon divergences, from each side's softmax statistics and one more read of both.

Either is a weighted sum of KL(side, m), where m is q or the mixture. With dz a side's change in z,
that side adds `sum(p (log p - log m - KL) dz)` to the derivative. Where m is q, q adds
`sum((q - p) dz)`. A mixture adds nothing, since its own terms sum to 0.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._math import accurate, derivatives, edits, elementwise, sums
from .._math.columns import Columns, as_row
from .._math.derivatives import finite_or_zero
from .._spec.arrays import Arrays, only, parts_of_logits, prefixed
from .._spec.request import Request, Shape
from .._spec.table import TINY
from . import scoring, sliced_heads
from .sharding import shards

# Its exponential is 0 in float32.
_LEAST_GAP = -200.0


def solve(operands: Arrays, request: Request, of_q: Request, beta: float | None) -> jax.Array:
    """KL(p, q), or with a `beta` Jensen-Shannon. The parts of q have "q_" before their names."""

    def of_rows(operands: Arrays, batch: Shape) -> Arrays:
        return _of_stored(operands, request.but(batch=batch), of_q, beta)

    return sliced_heads.solve(of_rows, operands, {"": request, "q_": of_q})["divergence"]


def _of_stored(operands: Arrays, request: Request, of_q: Request, beta: float | None) -> Arrays:
    widths = [operands[name].shape[-1] for name in ("logits", "q_logits")]
    if request.vocab_axis is not None and widths[0] != widths[1]:
        # The two sides' shards hold different tokens.
        solve_whole = functools.partial(_of_stored, of_q=of_q, beta=beta)
        return shards.with_whole_rows(solve_whole, operands, request)

    # A temperature of 0 has no softmax, and a negative one makes the row invalid.
    settings = {n: jnp.where(x >= TINY, x, -1) for n, x in only(operands, "temperature").items()}
    arrays, requests = dict(settings), {}
    for prefix, own in (("", request), ("q_", of_q)):
        own = own.but(batch=request.batch, vocab_axis=request.vocab_axis, kind="tempered")
        parts, own = edits.applied(
            parts_of_logits(prefix, operands) | only(operands, "bitmask"), own
        )
        statistics = scoring.solve(parts | settings, own.but(results=("row_max", "log_total")))
        parts, requests[prefix] = as_row(parts, own, Columns.own(parts, own))
        arrays |= prefixed(prefix, parts | statistics)

    def side(prefix: str, arrays: Arrays, constants: Arrays) -> _Side:
        own, row_max = parts_of_logits(prefix, arrays), constants[f"{prefix}row_max"]
        own, of_own = own | only(arrays, "temperature"), requests[prefix]
        masked = elementwise.masked_logits(own, of_own)
        tokens = elementwise.token_indices(masked)
        z = elementwise.reported_z(masked, tokens, own, of_own, {"row_max": row_max})
        is_possible = elementwise.is_possible(masked, row_max[..., None])
        padding = [(0, 0)] * (z.ndim - 1) + [(0, max(widths) - z.shape[-1])]
        z, is_possible = (
            jnp.pad(z, padding, constant_values=-jnp.inf),
            jnp.pad(is_possible, padding),
        )
        return _Side.of(z, is_possible, constants[f"{prefix}log_total"][..., None])

    def sides(arrays: Arrays) -> tuple[_Side, _Side]:
        return side("", arrays, arrays), side("q_", arrays, arrays)

    def divergences(arrays: Arrays) -> Arrays:
        first, second = sums.of_rows(lambda: _terms(*sides(arrays), beta), request)
        if beta is None:
            total, each = jnp.where(second > 0, jnp.inf, first), {"kl": first}
        else:
            total, each = beta * first + (1 - beta) * second, {"kl": first, "q_kl": second}
        is_invalid = jnp.isnan(arrays["row_max"]) | jnp.isnan(arrays["q_row_max"])
        return each | {"divergence": jnp.where(is_invalid, jnp.nan, jnp.maximum(total[..., 0], 0))}

    def twin(arrays: Arrays, constants: Arrays) -> Arrays:
        z = [side(prefix, arrays, constants).z for prefix in requests]
        of_p, of_q = _slopes(*sides(constants), constants, beta)
        twins = {"divergence": (of_p * z[0] + of_q * z[1]).sum(-1)}
        # Only a second derivative moves the sides' own KLs, so their definition will do.
        for name, terms in zip(("kl", "q_kl"), _terms(*sides(arrays), beta), strict=True):
            twins[name] = terms.sum(-1, keepdims=True)
        return sums.over_shards(only(twins, *constants), request)

    return only(derivatives.with_twin(divergences, twin, arrays), "divergence")


class _Side(NamedTuple):
    is_possible: jax.Array
    z: jax.Array  # It is 0 where it would not be finite.
    probability: jax.Array
    log: jax.Array  # It is finite even for an impossible token, so that no product is NaN.

    @classmethod
    def of(cls, z: jax.Array, is_possible: jax.Array, log_total: jax.Array) -> "_Side":
        # XLA would store a mask of the possible tokens if the gradient needed it too.
        least = jnp.finfo(z.dtype).min
        log = jnp.where(z > least, z, least) - finite_or_zero(log_total)
        return cls(is_possible, jnp.where(z > -jnp.inf, z, 0), accurate.exp(log), log)


def _log_ratios(p: _Side, q: _Side, beta: float | None) -> tuple[jax.Array, jax.Array]:
    """log(p / m) and log(q / m). Equal sides give exactly 0."""
    if beta is None:
        return jnp.where(p.log > _LEAST_GAP, p.log - q.log, 0), jnp.zeros_like(q.log)
    p_leads = p.log >= q.log
    gap = jnp.maximum(jnp.where(p_leads, q.log - p.log, p.log - q.log), _LEAST_GAP)
    shares = jnp.float32(beta), jnp.float32(1 - beta)
    leading, other = jnp.where(p_leads, *shares), jnp.where(~p_leads, *shares)
    of_leader = accurate.log(leading + other) - accurate.log(leading + other * accurate.exp(gap))
    return of_leader + jnp.where(p_leads, 0, gap), of_leader + jnp.where(p_leads, gap, 0)


def _terms(p: _Side, q: _Side, beta: float | None) -> list[jax.Array]:
    """Those of the two sides' KLs. Where m is q, the second counts the tokens that only q lacks."""
    of_p, of_q = _log_ratios(p, q, beta)
    lacking = (p.is_possible & ~q.is_possible).astype(jnp.int32)
    return [p.probability * of_p, lacking if beta is None else q.probability * of_q]


def _slopes(p: _Side, q: _Side, kls: Arrays, beta: float | None) -> tuple[jax.Array, jax.Array]:
    """The divergence's derivatives in the two sides' z."""
    of_p, of_q = _log_ratios(p, q, beta)
    of_p = p.probability * (of_p - finite_or_zero(kls["kl"]))
    if beta is None:
        return of_p, q.probability - p.probability
    return beta * of_p, (1 - beta) * q.probability * (of_q - finite_or_zero(kls["q_kl"]))
