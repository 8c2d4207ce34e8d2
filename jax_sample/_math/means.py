"""The mean of a row's finite log-probabilities, which no back end gives."""

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only, without
from .._spec.request import Request, Solve
from .._spec.table import MEAN_RESULTS
from . import edits, elementwise, sums
from .columns import Columns, as_row, whole_vocab


def solve_with(solve: Solve, operands: Arrays, request: Request) -> Arrays:
    """`solve`, for a request that may have `MEAN_RESULTS`. Those take one more read."""
    rest = tuple(name for name in request.results if name not in MEAN_RESULTS)
    if rest == request.results:
        return solve(operands, request)
    if edits.are_in(operands):
        edited, of_edited = edits.applied(without(operands, "scored_tokens"), request)
        means = solve_with(solve, edited, of_edited.but(results=MEAN_RESULTS, top_n=0))
        return solve(operands, request.but(results=rest)) | only(means, *MEAN_RESULTS)
    wanted = dict.fromkeys((*elementwise.statistics_of(request), *rest))
    results = solve(operands, request.but(results=tuple(wanted)))
    own, of_own = as_row(operands, request, Columns.own(operands, request))
    # A sum of this share of each z cannot overflow.
    share = 2.0 ** -whole_vocab(operands, request).bit_length()

    def terms() -> list[jax.Array]:
        z = elementwise.z_of_row(own, of_own, results)
        return [jnp.where(z > -jnp.inf, z * share, 0), (z > -jnp.inf).astype(jnp.int32)]

    total, count = (x[..., 0] for x in sums.of_rows(terms, request))
    mean = total / (jnp.maximum(count, 1).astype(jnp.float32) * share) - results["log_total"]
    return results | {"mean_logprob": jnp.where(count > 0, mean, jnp.nan), "num_finite": count}
