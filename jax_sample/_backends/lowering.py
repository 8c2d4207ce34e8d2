"""Lowers the primitive, by choosing a back end and tracing it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._arguments.table import RESULTS
from .._request import Request
from . import BACKENDS, choose
from .destination import Destination


def lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    names: tuple[str, ...],
    request: Request,
    platform: str | None,
) -> Any:
    destination = Destination.of(ctx.module_context, platform)
    if any(jax.export.is_symbolic_dim(size) for size in (*request.batch, request.num_scored)):
        # A sharding rule would have to state the sizes.
        destination = dataclasses.replace(destination, partitioned_devices=1)
    chosen = choose(request.implementation, destination)

    def solve(*arrays: jax.Array) -> list[jax.Array]:
        if 0 in request.batch:
            return [jnp.zeros(request.shape_of(n), RESULTS[n].dtype) for n in request.results]
        operands = dict(zip(names, arrays, strict=True))
        results = BACKENDS[chosen].solve(operands, request.but(implementation=chosen), destination)
        return [results[name] for name in request.results]

    return mlir.lower_fun(solve)(ctx, *values)
