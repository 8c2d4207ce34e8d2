<<<<<<< Updated upstream
"""Lowers the primitive: chooses the implementation, and lays out a native call's operands."""
=======
"""Lowers the primitive, by choosing a back end and tracing it."""
>>>>>>> Stashed changes

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

<<<<<<< Updated upstream
from . import _native, _noise
from ._custom_call import custom_call
from ._request import RESULT_DTYPES, Arrays, Request
from ._xla import rule
=======
from .._arguments.table import RESULTS
from .._request import Implementation, Request
from . import BACKENDS
from .destination import Destination
from .ffi import modules
>>>>>>> Stashed changes


def lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    names: tuple[str, ...],
    request: Request,
    platform: str | None,
) -> Any:
<<<<<<< Updated upstream
    request = request.but(implementation=_choose_implementation(request.implementation, platform))

    def solve(*arrays: jax.Array) -> list[jax.Array]:
        operands = dict(zip(names, arrays, strict=True))
        if 0 in request.batch:
            return [jnp.zeros(request.shape_of(n), RESULT_DTYPES[n]) for n in request.results]
        if request.implementation == "xla":
            results = rule.solve(operands, request, _may_be_partitioned(ctx, request))
            return [results[name] for name in request.results]
        if _may_be_partitioned(ctx, request):
            return _call_row_by_row(operands, request, platform)
        return custom_call(operands, request, platform, partitioned_axes=0)
=======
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
>>>>>>> Stashed changes

    return mlir.lower_fun(solve)(ctx, *values)


<<<<<<< Updated upstream
def _choose_implementation(asked: str | None, platform: str | None) -> str:
    built = _native.BUILT.get(platform or "", ())
    if asked is None:
        if platform == "cuda" and not built:
            _warn_of_missing_cuda()
        return "fused" if built else "xla"
    if asked == "xla" or asked in built:
        return asked
    if platform == "cuda":
        raise ValueError(
            f"implementation={asked!r} needs the CUDA module, which was not built. "
            + _native.HOW_TO_GET_CUDA
        )
    raise ValueError(
        f"implementation={asked!r} does not run on {platform or 'this platform'}, which has "
        f"{[*built, 'xla']}. For an NVIDIA GPU, install jax[cuda13] and jax_sample's CUDA module."
=======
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
>>>>>>> Stashed changes
    )


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        'jax_sample was built without CUDA, so this GPU runs the slower "xla" implementation. '
<<<<<<< Updated upstream
        + _native.HOW_TO_GET_CUDA,
        stacklevel=1,
    )


def _may_be_partitioned(ctx: mlir.LoweringRuleContext, request: Request) -> bool:
    if any(jax.export.is_symbolic_dim(size) for size in request.batch):
        return False  # a sharding rule states its sizes
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(sizes[name] > 1 for name in sizes if name not in context.manual_axes)
    return context.num_devices > 1


def _call_row_by_row(operands: Arrays, request: Request, platform: str | None) -> list[jax.Array]:
    """A call that XLA's partitioner can slice: it cuts every operand alike along the leading axes.

    So each row gets its own copy of what was shared, and is told its place in the noise. Axes that
    only repeat the draw go last, where nothing is cut or copied. On one device all this is left
    out, because it costs a kernel.
    """
    rank = len(request.batch)
    cut = [at for at in range(rank) if any(x.shape[at] != 1 for x in operands.values())]
    order = cut + [at for at in range(rank) if at not in cut]
    if "key" in operands:
        row, rows = _noise.noise_rows(request)
        operands = operands | {"noise_place": jnp.stack([row, jnp.full_like(row, rows)], -1)}

    def spread(operand: jax.Array) -> jax.Array:
        shape = [request.batch[at] if at in cut else size for at, size in enumerate(operand.shape)]
        return jnp.moveaxis(jnp.broadcast_to(operand, shape), order, range(rank))

    results = custom_call(
        {name: spread(operand) for name, operand in operands.items()},
        request.but(batch=tuple(request.batch[at] for at in order), noise_axes=()),
        platform,
        partitioned_axes=len(cut),
    )
    return [jnp.moveaxis(result, range(rank), order) for result in results]
=======
        + modules.HOW_TO_GET_CUDA,
        stacklevel=1,
    )
>>>>>>> Stashed changes
