"""Gives a call's body plain arrays: whole ones under automatic axes, or one device's shards."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ..._math import threefry
from ..._math.axes import explicit_spec, is_bound, mesh_of, names_in
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..._spec.table import HEADS

Result = TypeVar("Result")
Body = Callable[[Arrays, Request], Result]


def run_on_mesh(body: Body[Result], operands: Arrays, request: Request) -> Result:
    """Runs `body`, in a `shard_map` if `vocab_axis` needs one, and with no explicit mesh axes.

    Under explicit axes, the results are sharded as the logits' batch is, or else another operand's.
    """
    mesh = mesh_of(*operands.values())
    enters_vocab_axis = request.vocab_axis is not None and not is_bound(request.vocab_axis)
    with_batch = [x for name, x in operands.items() if name not in HEADS.values()]
    specs = (explicit_spec(x)[: len(request.batch)] for x in (operands["logits"], *with_batch))
    batch_spec = PartitionSpec(*next((spec for spec in specs if any(spec)), ()))
    if request.vocab_axis is not None or (mesh.explicit_axes and not mesh.auto_axes):
        request = request.but(xla_may_split_rows=False)

    if enters_vocab_axis and not mesh.explicit_axes:
        batch_spec = _likely_batch_spec(operands, request, mesh)

    def run(arrays: Arrays) -> Result:
        if enters_vocab_axis:
            return _run_on_shards(body, arrays, request, batch_spec)
        return body(arrays, request)

    if not mesh.explicit_axes:
        return run(operands)
    if getattr(jax.config, "jax_partitioning", False):  # Then JAX allows no automatic axes.
        return _run_on_shards(body, operands, request, batch_spec)
    sharding = NamedSharding(mesh, batch_spec)
    result: Result = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=sharding)(
        operands
    )
    return result


def _likely_batch_spec(operands: Arrays, request: Request, mesh: Any) -> PartitionSpec:
    """Splits the first axis of the logits over the other automatic axes, if rows may be exchanged.

    XLA gathers an all-to-all's operand over every axis that is left to it. Decoders split their
    batch this way or not at all, and a wrong guess costs only a move of the logits.
    """
    others = tuple(name for name in mesh.auto_axes if name not in names_in(request.vocab_axis))
    devices = math.prod(mesh.shape[name] for name in others)
    sizes = operands["logits"].shape[: len(request.batch)]
    axis = next((at for at, size in enumerate(sizes) if size != 1), None)
    may_exchange_rows = "key" in operands or request.kind == "filtered"
    if not (others and may_exchange_rows) or axis is None or sizes[axis] % devices != 0:
        return PartitionSpec()
    return PartitionSpec(*[None] * axis, others)


def _run_on_shards(
    body: Body[Result], operands: Arrays, request: Request, batch_spec: PartitionSpec
) -> Result:
    mesh = mesh_of(*operands.values())
    vocab_axes = set(names_in(request.vocab_axis)) - set(mesh.manual_axes)
    vocab_spec = request.vocab_axis if vocab_axes else None
    # Hidden states may have their batch split over the axis that splits the head.
    batch_axes = [tuple(n for n in names_in(axes) if n not in vocab_axes) for axes in batch_spec]
    batch_spec = PartitionSpec(*(axes or None for axes in batch_axes))
    if "key" in operands and any(batch_spec):
        operands = operands | {"noise_place": threefry.place(operands, request)}

    def spec_of(name: str, operand: jax.Array) -> PartitionSpec:
        if name in HEADS.values():
            return PartitionSpec(None, vocab_spec)
        sizes = zip(batch_spec, operand.shape, request.batch, strict=False)
        spec = [axes if size == full else None for axes, size, full in sizes]
        if name in HEADS and HEADS[name] not in operands:
            spec += [None] * (operand.ndim - 1 - len(spec)) + [vocab_spec]
        return PartitionSpec(*spec)

    in_specs = {name: spec_of(name, operand) for name, operand in operands.items()}
    manual_axes = vocab_axes.union(*batch_axes)
    if mesh.explicit_axes:
        manual_axes = set()  # This stands for all of them.
        shardings = {name: NamedSharding(mesh, spec) for name, spec in in_specs.items()}
        operands = jax.reshard(operands, shardings)
    own_rows = request.but(batch=NamedSharding(mesh, batch_spec).shard_shape(request.batch))
    result: Result = jax.shard_map(
        lambda arrays: body(arrays, own_rows),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=batch_spec,
        axis_names=manual_axes,
    )(operands)
    return result
