"""Lowers the primitive, by choosing a back end and tracing it."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._arguments.table import RESULTS
from .._request import Implementation, Request
from . import BACKENDS
from .destination import Destination
from .ffi import modules


def lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    names: tuple[str, ...],
    request: Request,
    platform: str | None,
) -> Any:
    destination = Destination.of(ctx.module_context, platform)
    if any(jax.export.is_symbolic_dim(size) for size in request.batch):
        destination = Destination(platform)  # A sharding rule would have to state the sizes.
    chosen = _choose(request.implementation, destination)

    def solve(*arrays: jax.Array) -> list[jax.Array]:
        if 0 in request.batch:
            return [jnp.zeros(request.shape_of(n), RESULTS[n].dtype) for n in request.results]
        operands = dict(zip(names, arrays, strict=True))
        results = BACKENDS[chosen].solve(operands, request.but(implementation=chosen), destination)
        return [results[name] for name in request.results]

    return mlir.lower_fun(solve)(ctx, *values)


def _choose(asked: Implementation | None, destination: Destination) -> Implementation:
    available = [name for name, backend in BACKENDS.items() if backend.runs_on(destination)]
    lacks_module = destination.platform == "cuda" and not modules.BUILT["cuda"]
    if asked is None:
        if lacks_module:
            _warn_of_missing_cuda()
        return available[0]
    if asked in available:
        return asked
    if lacks_module:
        raise ValueError(
            f"implementation={asked!r} needs the CUDA module, which was not built. "
            + modules.HOW_TO_GET_CUDA
        )
    raise ValueError(
        f"implementation={asked!r} does not run on {destination.platform or 'this platform'}, "
        f"which has {available}. For an NVIDIA GPU, install jax[cuda13] and jax_sample's CUDA "
        "module."
    )


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        'jax_sample was built without CUDA, so this GPU runs the slower "xla" implementation. '
        + modules.HOW_TO_GET_CUDA,
        stacklevel=1,
    )
