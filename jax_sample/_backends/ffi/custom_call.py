"""Emits the FFI call. It is a primitive of its own because `ffi_call` takes no sharding rule."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
<<<<<<< Updated upstream
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import _native, _workspace
from ._request import RESULT_DTYPES, WIDE_OPERANDS, Arrays, Request
=======
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from ..._arguments.table import OPERANDS, RESULTS
from ..._request import Arrays, Request
from . import modules, workspace
>>>>>>> Stashed changes

_call_p = Primitive("jax_sample_call")
_call_p.multiple_results = True


def custom_call(
    operands: Arrays, request: Request, platform: str | None, partitioned_axes: int
<<<<<<< Updated upstream
) -> list[jax.Array]:
    """Runs `request.implementation`. XLA may split the first `partitioned_axes` among devices."""
    results = {name: (request.shape_of(name), RESULT_DTYPES[name]) for name in request.results}
    if platform == "cuda" and (shape := _workspace.shape(operands, request, partitioned_axes)):
        # An extra result, so that XLA plans it and a CUDA graph can replay its address.
        results["workspace"] = (shape, jnp.uint8)
    arrays = _call_p.bind(
        # XLA's partitioner takes an operand with only batch axes for a replicated one, and may then
        # gather the others.
        *(x if name in WIDE_OPERANDS else x[..., None] for name, x in operands.items()),
        names=tuple(operands),
        results=tuple(results.items()),
        request=request,
        partitioned_axes=partitioned_axes,
    )
    return list(arrays[: len(request.results)])


def _abstract_eval(*_: Any, results: Any, **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(shape, dtype) for _, (shape, dtype) in results]


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], shared: int) -> Any:
    """Shardy's rule: the first `shared` axes of all arrays go together, and the rest stay whole."""
    sizes = list(results[0].shape[:shared])

    def name(factor: int) -> str:
        return "ijklmnopqrstuvwxyz"[factor] if factor < 18 else f"z_{factor - 17}"

    def factors(array: Any) -> str:
        own = range(len(sizes), len(sizes) + array.ndim - shared)
        sizes.extend(array.shape[shared:])
        return f"[{', '.join(map(name, [*range(shared), *own]))}]"

    mapping = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    listed = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{listed}}}, custom>")
=======
) -> Arrays:
    """Runs `request.implementation`. XLA may split the first `partitioned_axes` among devices."""
    results = {name: (request.shape_of(name), RESULTS[name].dtype) for name in request.results}
    if platform == "cuda" and (shape := workspace.shape(operands, request, partitioned_axes)):
        # An extra result, so that XLA plans it and a CUDA graph can replay its address.
        results["workspace"] = (shape, jnp.uint8)
    names = {"operands": " ".join(operands), "results": " ".join(results)}
    arrays = _call_p.bind(
        # XLA's partitioner takes an operand with only batch axes for a replicated one, and may then
        # gather the others. So every operand gets a last axis.
        *(x[..., None] if OPERANDS[name].width == 1 else x for name, x in operands.items()),
        target=modules.TARGETS[str(request.implementation)],
        attributes=tuple((names | _attributes(request)).items()),
        results=tuple(results.values()),
        partitioned_axes=partitioned_axes,
    )
    return dict(zip(request.results, arrays, strict=False))


def _attributes(request: Request) -> dict[str, Any]:
    return {
        "noise_axes": sum(1 << axis for axis in request.noise.axes),
        "high_noise": request.noise.mode == "high",
        "temperature_last": request.temperature_last,
        "all_greedy": request.all_greedy,
        "kind": request.kind,
        **dict(request.tuning),
    }


def _abstract_eval(*_: Any, results: Any, **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], shared: int) -> Any:
    """Shardy's rule: the first `shared` axes of all arrays go together, and no others do."""
    factor_sizes = list(results[0].shape[:shared])

    def mapping(array: Any) -> Any:
        own = range(len(factor_sizes), len(factor_sizes) + array.ndim - shared)
        factor_sizes.extend(array.shape[shared:])
        axes = [sdy.DimMappingAttr.get([factor]) for factor in (*range(shared), *own)]
        return sdy.TensorMappingAttr.get(axes)

    of_operands, of_results = [*map(mapping, operands)], [*map(mapping, results)]
    return sdy.OpShardingRuleAttr.get(factor_sizes, of_operands, of_results, is_custom=True)
>>>>>>> Stashed changes


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
<<<<<<< Updated upstream
    names: tuple[str, ...],
    results: Any,
    request: Request,
    partitioned_axes: int,
) -> Any:
    batch_axes = {"num_batch_dims": str(partitioned_axes)}
    attributes = {"mhlo.frontend_attributes": mlir.ir_attribute(batch_axes)}
    if partitioned_axes:
        attributes["sdy.sharding_rule"] = _sharding_rule(
            ctx.avals_in, ctx.avals_out, partitioned_axes
        )
    target = _native.TARGETS[str(request.implementation)]
    return jax.ffi.ffi_lowering(target, extra_attributes=attributes)(
        ctx,
        *values,
        operands=" ".join(names),
        results=" ".join(name for name, _ in results),
        noise_axes=np.int64(sum(1 << axis for axis in request.noise_axes)),
        high_noise=request.high_noise,
        temperature_last=request.temperature_last,
        all_greedy=request.all_greedy,
        kind=request.kind,
        **dict(request.tuning),
    )
=======
    target: str,
    attributes: tuple[tuple[str, Any], ...],
    results: Any,
    partitioned_axes: int,
) -> Any:
    batch_axes = {"num_batch_dims": str(partitioned_axes)}
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute(batch_axes)}
    if partitioned_axes:
        extra["sdy.sharding_rule"] = _sharding_rule(ctx.avals_in, ctx.avals_out, partitioned_axes)
    return jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *values, **dict(attributes))
>>>>>>> Stashed changes


_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call_p, _lower)
