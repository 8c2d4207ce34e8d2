"""The derivatives of the scores, from the statistics that the forward pass saved.

With p the probabilities, H their entropy and dz the change in z:

    d log_total  = sum(p dz)
    d logprob[t] = dz[t] - sum(p dz)
    d H          = -sum(p (log p + H) dz)

Each is a sum over the tokens. So it can be taken part by part, and its transpose is elementwise.
"""

import jax
import jax.numpy as jnp

from ..._math import bitmasks, elementwise
from ..._math.columns import Columns
from ..._math.partials import as_row
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..sharding import shards

# The probability is 0 in float32 well above this, and it keeps 0 * log p from being NaN.
_LEAST_LOGPROB = -200.0


def stand_ins(operands: Arrays, request: Request, columns: Columns, results: Arrays) -> Arrays:
    """Arrays that mean nothing in themselves, but whose derivatives are this part's terms above.

    JAX can then derive either mode of differentiation from them, with `results` held constant.
    """
    positions = columns.positions(operands["scored_tokens"])
    operands, request = as_row(operands, request, columns)
    stored, everywhere = operands["logits"], elementwise.token_indices(operands["logits"])
    valid = ~jnp.isnan(results["row_max"])[..., None]

    def saved(name: str, if_invalid: float = 0) -> jax.Array:
        return jnp.where(valid, results[name][..., None], if_invalid)

    def z_of(masked: jax.Array, positions: jax.Array, kept: jax.Array) -> jax.Array:
        if request.kind == "filtered":  # Then the part is always a whole row.
            kept &= elementwise.before_cut(masked, positions, results)
        logits = elementwise.capped(masked, request)
        row_max = elementwise.max_beside(logits, saved("row_max"), request)
        temperature = elementwise.Settings.of(operands).report_temperature(request)
        return elementwise.kept_z(elementwise.unclamped_z, logits, kept, row_max, temperature)

    def sums_over(z: jax.Array) -> Arrays:
        # On a GPU, arithmetic limits the backward pass, and `maximum` has a costlier derivative.
        # An infinite total leaves an invalid row no probability, at no cost for each token.
        logprobs = z - saved("log_total", if_invalid=jnp.inf)
        logprobs = jnp.where(logprobs > _LEAST_LOGPROB, logprobs, _LEAST_LOGPROB)
        p = jnp.exp(logprobs)
        sums = {"log_total": p.sum(-1)}
        if "entropy" in results:
            sums["entropy"] = -(p * (logprobs + (saved("entropy") - 1))).sum(-1)
        return sums

    row, width = elementwise.masked_logits(operands, request), stored.shape[-1]
    if request.num_scored == 1:
        z = z_of(row, everywhere, jnp.array(True))
        sums = sums_over(z)
        sums["scored_z"] = jnp.where(everywhere == positions, z, 0).sum(-1, keepdims=True)
    else:
        # Comparing every token with all K would be slow, so the scored tokens leave the row for a
        # list. A token's gradient is summed in float32 in one or the other, and rounded once.
        listed, is_first = bitmasks.distinct(positions, width)
        is_listed = bitmasks.unpack(bitmasks.of_tokens(listed, is_first, width), width)
        listed_z = z_of(elementwise.masked_logits_at(operands, request, listed), listed, is_first)
        rest_z = z_of(row, everywhere, ~is_listed)
        sums = jax.tree.map(jnp.add, sums_over(listed_z), sums_over(rest_z))
        first = jnp.vectorize(jnp.searchsorted, signature="(k),(k)->(k)")(listed, positions)
        sums["scored_z"] = jnp.where(positions >= 0, elementwise.take(listed_z, first), 0)

    sums = shards.total(sums, request)
    logprobs = sums.pop("scored_z") - sums["log_total"][..., None]
    is_finite = jnp.isfinite(results["scored_logprobs"])
    return sums | {"scored_logprobs": jnp.where(is_finite, logprobs, 0)}
