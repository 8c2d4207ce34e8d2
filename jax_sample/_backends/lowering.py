"""Lowers the primitive, by choosing a back end and tracing it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._math import edits, means, trees
from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.table import RESULTS
from . import verification
from .choice import BACKENDS, Backend, choose
from .destination import Destination


def lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    names: tuple[str, ...],
    request: Request,
    platform: str | None,
) -> Any:
    destination = Destination.of(ctx.module_context, platform)
    sizes = (*request.batch, request.num_scored, request.num_positions)
    if any(jax.export.is_symbolic_dim(size) for size in sizes):
        # A sharding rule would have to state the sizes.
        destination = dataclasses.replace(destination, partitioned_devices=1)
    chosen = choose(request.implementation, destination)

    def solve(*arrays: jax.Array) -> list[jax.Array]:
        if 0 in request.batch:
            return [jnp.zeros(request.shape_of(n), RESULTS[n].dtype) for n in request.results]
        operands = dict(zip(names, arrays, strict=True))
        tuning = request.tuning._replace(implementation=chosen)
        results = _solve(BACKENDS[chosen], operands, request.but(tuning=tuning), destination)
        return [results[name] for name in request.results]

    return mlir.lower_fun(solve)(ctx, *values)


def _solve(
    backend: Backend, operands: Arrays, request: Request, destination: Destination
) -> Arrays:
    # The size of a handler's workspace follows from the number of positions.
    as_it_is = backend.takes_whole_steps and not jax.export.is_symbolic_dim(request.num_positions)

    def solve(operands: Arrays, request: Request) -> Arrays:
        return backend.solve(operands, request, destination)

    if as_it_is:
        return means.solve_with(solve, operands, request)
    if request.verifies:
        return verification.in_steps(solve, operands, request)
    if request.walks:
        return trees.solve_at_every_node(solve, *edits.applied(operands, request))
    return means.solve_with(solve, *edits.applied(operands, request))
