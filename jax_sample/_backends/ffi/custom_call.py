"""Emits the FFI call. It is a primitive of its own because `ffi_call` takes no sharding rule."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..._spec.table import INPUTS, RESULTS
from . import modules, workspace

_call_p = Primitive("jax_sample_call")
_call_p.multiple_results = True


def custom_call(
    operands: Arrays, request: Request, platform: str | None, partitioned_axes: int
) -> Arrays:
    """Runs `request.implementation`. XLA may split the first `partitioned_axes` among devices."""
    results = {name: (request.shape_of(name), RESULTS[name].dtype) for name in request.results}
    attributes = _attributes(request)
    # XLA's partitioner takes an operand with only batch axes for a replicated one, and may then
    # gather the others. So every operand gets a last axis.
    operands = {n: x[..., None] if INPUTS[n].width == 1 else x for n, x in operands.items()}
    # Extra results, so that XLA plans them and a CUDA graph can replay their addresses.
    scratch = workspace.shapes(operands, request, platform, attributes, partitioned_axes)
    results |= {name: (shape, jnp.uint8) for name, shape in scratch.items()}
    names = {"operands": " ".join(operands), "results": " ".join(results)}
    arrays = _call_p.bind(
        *operands.values(),
        target=modules.TARGETS[str(request.implementation)],
        attributes=tuple((names | attributes).items()),
        results=tuple(results.values()),
        partitioned_axes=partitioned_axes,
    )
    return dict(zip(request.results, arrays, strict=False))


def _attributes(request: Request) -> dict[str, Any]:
    optional = ("soft_cap", "vocab_size", "draft_soft_cap", "draft_vocab_size")
    return {
        "noise_axes": sum(1 << axis for axis in request.noise.axes),
        "high_noise": request.noise.mode == "high",
        "cdf": request.noise.mode == "cdf",
        "uniform_bits": request.noise.uniform_bits,
        "temperature_last": request.temperature_last,
        "all_greedy": request.all_greedy,
        "kind": request.kind,
        **{name: value for name in optional if (value := getattr(request, name)) is not None},
        **({"by_block": True} if request.by_block else {}),
        **request.tuning.attributes,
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


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    target: str,
    attributes: tuple[tuple[str, Any], ...],
    results: Any,
    partitioned_axes: int,
) -> Any:
    batch_axes = {"num_batch_dims": str(partitioned_axes)}
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute(batch_axes)}
    if partitioned_axes:
        extra["sdy.sharding_rule"] = _sharding_rule(ctx.avals_in, ctx.avals_out, partitioned_axes)
    # A Python float would become a float64 attribute.
    typed = {name: np.float32(x) if isinstance(x, float) else x for name, x in attributes}
    return jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *values, **typed)


_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call_p, _lower)
