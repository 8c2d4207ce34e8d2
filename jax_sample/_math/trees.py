"""Trees of drafted tokens, in plain JAX. The last axis of each array is the nodes."""

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays, without
from .._spec.request import Request, Solve
from .._spec.table import TREE
from . import elementwise


def lineage(parents: jax.Array) -> jax.Array:
    """`[..., i, j]`: whether node j is node i or an ancestor of it, and is not the root."""
    count, nodes = parents.shape[-1], elementwise.token_indices(parents)
    jump = jnp.where((parents >= 0) & (parents < nodes), parents, 0)
    is_own = (nodes[..., None] == nodes[..., None, :]) & (nodes[..., None, :] > 0)
    found = jnp.broadcast_to(is_own, (*parents.shape, count))
    # Each round doubles the number of generations that are known.
    for _ in range(31 if jax.export.is_symbolic_dim(count) else (count - 1).bit_length()):
        found |= jnp.take_along_axis(found, jump[..., None], -2, mode="clip")
        jump = elementwise.take(jump, jump)
    return found


def solve_at_every_node(solve: Solve, operands: Arrays, request: Request) -> Arrays:
    """The results of a walk, for a route that cannot leave out the nodes that it does not reach."""
    others = tuple(name for name in request.results if name != "path")
    results = solve(without(operands, *TREE), request.but(results=others))
    parents, tokens = (jnp.broadcast_to(operands[n][..., 0, :], request.batch) for n in TREE)
    nodes, count = elementwise.token_indices(parents), request.batch[-1]

    drawn = elementwise.take(results["token"], parents)
    matches = (parents >= 0) & (parents < nodes) & (tokens == drawn) & (drawn >= 0)
    is_elder = (parents[..., None] == parents[..., None, :]) & (
        nodes[..., None] > nodes[..., None, :]
    )
    is_followed = matches & ~(is_elder & matches[..., None, :]).any(-1)
    is_reached = (is_followed[..., None, :] | ~lineage(parents)).all(-1)
    path = jnp.sort(jnp.where(is_reached, nodes, count))
    return results | {"path": jnp.where(path < count, path, -1)}
