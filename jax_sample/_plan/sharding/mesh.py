"""Gives a call's body plain arrays: whole ones under automatic axes, or one device's shards."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ..._math import heads, threefry
from ..._math.axes import is_bound, mesh_of, names_in
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..._spec.table import INPUTS, PREFIXES
from .batch_specs import explicit_batch_spec, of_rows, with_likely_axes

Result = TypeVar("Result")
Body = Callable[[Arrays, Request], Result]


def run_on_mesh(body: Body[Result], operands: Arrays, request: Request) -> Result:
    """Runs `body`, in a `shard_map` if `vocab_axis` needs one, and with no explicit mesh axes.

    Under explicit axes, the results are sharded as the logits' batch is, or else another operand's.
    """
    # A tree's nodes are the last axis of its batch, and stay on one device.
    mesh, rank = mesh_of(*operands.values()), len(request.batch) - request.walks
    enters_vocab_axis = request.vocab_axis is not None and not is_bound(request.vocab_axis)
    with_batch = [x for name, x in operands.items() if INPUTS[name].vocab_at is None]
    batch_spec = device_spec = explicit_batch_spec([operands["logits"], *with_batch], rank)
    if request.vocab_axis is not None or (mesh.explicit_axes and not mesh.auto_axes):
        request = request.but(xla_may_split_rows=False)

    # XLA gathers an all-to-all's operand over every axis that is left to it, and in a loop over
    # slices it would exchange the head for each slice. So those calls choose their devices' rows.
    exchanges_rows = enters_vocab_axis and ("key" in operands or request.kind == "filtered")
    if request.in_slices or (exchanges_rows and not mesh.explicit_axes):
        rows = operands["logits"].shape[:rank]
        device_spec = with_likely_axes(batch_spec, rows, mesh, names_in(request.vocab_axis))

    def run(arrays: Arrays) -> Result:
        if enters_vocab_axis or (request.in_slices and any(device_spec)):
            return _run_on_shards(body, arrays, request, device_spec)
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

    vocabularies = heads.vocabulary_axes(operands, PREFIXES)

    def spec_of(name: str, operand: jax.Array) -> PartitionSpec:
        has_batch = INPUTS[name].vocab_at is None
        spec = [*of_rows(batch_spec, operand, request.batch)] if has_batch else []
        if name in vocabularies:
            spec += [None] * (vocabularies[name] - len(spec)) + [vocab_spec]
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
