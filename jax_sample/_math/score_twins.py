"""The derivatives of the scores, from the statistics that the forward pass saved.

With p the probabilities, H their entropy and dz the change in z:

    d log_total    = sum(p dz)
    d logprob[t]   = dz[t] - sum(p dz)
    d mean_logprob = mean(dz) - sum(p dz)
    d H            = -sum(p (log p + H) dz)

Each is a sum over the tokens. So it can be taken shard by shard, and its transpose is elementwise.
"""

import functools

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, only
from .._spec.request import Request, Solve
from . import accurate, bitmasks, edits, elementwise, ranking, sums
from .columns import Columns, as_row

# The probability is 0 in float32 well above this, and it keeps 0 * log p from being NaN.
_LEAST_LOGPROB = -200.0


def twin(solve: Solve, request: Request, operands: Arrays, constants: Arrays) -> Arrays:
    """A twin of the scores, as derivatives.py has it. `solve` gives differentiable ones."""
    of_tokens = (
        functools.partial(_of_edited_copy, solve) if edits.are_in(operands) else _of_stored_logits
    )
    twins = of_tokens(operands, request, constants)
    if "top_logprobs" in constants:
        # The first tokens are held constant, so they are scored like any others.
        listed = operands | {"scored_tokens": constants["top_tokens"]}
        twins["top_logprobs"] = of_tokens(listed, request, constants)["scored_logprobs"]
    return twins


def _of_edited_copy(solve: Solve, operands: Arrays, request: Request, constants: Arrays) -> Arrays:
    """The copy may round an edit otherwise than the handler did, so it needs a cut of its own."""
    edited, of_edited = edits.applied(operands, request)
    wanted = [*only(constants, "log_total", "entropy", "mean_logprob")]
    if "scored_tokens" in operands:
        wanted.append("scored_logprobs")
        of_edited = of_edited.but(num_scored=operands["scored_tokens"].shape[-1])
    return only(solve(edited, of_edited.but(results=("row_max", *wanted), top_n=0)), *wanted)


def _of_stored_logits(operands: Arrays, request: Request, constants: Arrays) -> Arrays:
    columns = Columns.own(operands, request)
    own, of_own = as_row(operands, request, columns)
    valid = ~jnp.isnan(constants["row_max"])[..., None]

    def saved(name: str, if_invalid: int = 0) -> jax.Array:
        return jnp.where(valid, constants[name][..., None], if_invalid)

    def z_of(masked: jax.Array, positions: jax.Array) -> jax.Array:
        # A call that has a cut always has whole rows.
        return elementwise.reported_z(masked, positions, own, of_own, constants)

    def sums_over(z: jax.Array) -> Arrays:
        # On a GPU, arithmetic limits the backward pass, and `maximum` has a costlier derivative.
        logprobs = z - saved("log_total")
        logprobs = jnp.where(logprobs > _LEAST_LOGPROB, logprobs, _LEAST_LOGPROB)
        p = accurate.exp(logprobs)
        terms = {"log_total": p}
        if "entropy" in constants:
            terms["entropy"] = -p * (logprobs + (saved("entropy") - 1))
        if "mean_logprob" in constants:
            count = saved("num_finite", 1).astype(jnp.float32)
            terms["mean_logprob"] = jnp.where(z > -jnp.inf, z, 0) / count
        return {name: x.sum(-1) for name, x in terms.items()}

    row = elementwise.masked_logits(own, of_own)
    everywhere = elementwise.token_indices(row)
    z = z_of(row, everywhere)
    if "scored_tokens" not in operands:
        twins = sums_over(z)
    elif (positions := columns.positions(operands["scored_tokens"])).shape[-1] == 1:
        scored = jnp.where(everywhere == positions, z, 0).sum(-1, keepdims=True)
        twins = sums_over(z) | {"scored_logprobs": scored}
    else:
        # Comparing every token with all K would be slow, so the scored tokens leave the row for a
        # list. A token's gradient is summed in float32 in one or the other, and rounded once.
        listed, is_first = bitmasks.distinct(positions, columns.length)
        is_listed = bitmasks.of_tokens(listed, is_first, columns.length)
        rest_z = _unless(bitmasks.unpack(is_listed, columns.length), z)
        listed_z = _unless(
            ~is_first, z_of(elementwise.masked_logits_at(own, of_own, listed), listed)
        )
        twins = jax.tree.map(jnp.add, sums_over(listed_z), sums_over(rest_z))
        in_list = jnp.argsort(jnp.argsort(positions, dtype=jnp.int32), dtype=jnp.int32)
        first = elementwise.take(ranking.first_of_runs(listed), in_list)
        twins["scored_logprobs"] = jnp.where(positions >= 0, elementwise.take(listed_z, first), 0)

    twins = sums.over_shards(twins, request)
    if "mean_logprob" in twins:
        twins["mean_logprob"] -= twins["log_total"]
    if "scored_logprobs" in twins:
        twins["scored_logprobs"] -= twins["log_total"][..., None]
    return twins


def _unless(is_left_out: jax.Array, z: jax.Array) -> jax.Array:
    return jnp.where(is_left_out, -jnp.inf, z)
