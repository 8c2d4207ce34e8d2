"""What a call needs under `shard_map` and under explicit mesh axes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ._request import Arrays, Request

Result = TypeVar("Result")
Body = Callable[[Arrays, Request], Result]


def vary_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that any does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [
        array if axes == every else jax.lax.pcast(array, tuple(every - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]


def with_whole_rows(array: jax.Array) -> jax.Array:
    """Gathers the last axis, if an explicit mesh axis splits it."""
    sharding = jax.typeof(array).sharding
    if _spec(array)[-1] is None:
        return array
    return jax.reshard(array, sharding.update(spec=PartitionSpec(*_spec(array)[:-1])))


def run_on_mesh(body: Body[Result], operands: Arrays, request: Request) -> Result:
    """Runs `body`, which need know nothing of explicit mesh axes.

    Under those, the results are sharded as the logits' batch is, or else as another operand's.
    """
    meshes = (jax.typeof(operand).sharding.mesh for operand in operands.values())
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return body(operands, request)
    specs = (_spec(x)[: len(request.batch)] for x in (operands["logits"], *operands.values()))
    batch_spec = PartitionSpec(*next((spec for spec in specs if any(spec)), ()))
    if getattr(jax.config, "jax_partitioning", False):  # Then JAX allows no automatic axes.
        return _run_on_shards(body, operands, request, mesh, batch_spec)
    result: Result = jax.sharding.auto_axes(
        lambda arrays: body(arrays, request),
        axes=mesh.explicit_axes,
        out_sharding=NamedSharding(mesh, batch_spec),
    )(operands)
    return result


def _run_on_shards(
    body: Body[Result], operands: Arrays, request: Request, mesh: Any, batch_spec: PartitionSpec
) -> Result:
    if "key" in operands and any(batch_spec):
        operands = operands | {"noise_place": request.noise_place(operands)}

    def spec_of(operand: jax.Array) -> PartitionSpec:
        sizes = zip(batch_spec, operand.shape, request.batch, strict=False)
        return PartitionSpec(*(axes if size == full else None for axes, size, full in sizes))

    in_specs = {name: spec_of(operand) for name, operand in operands.items()}
    own_rows = request.but(batch=NamedSharding(mesh, batch_spec).shard_shape(request.batch))
    result: Result = jax.shard_map(
        lambda arrays: body(arrays, own_rows),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=batch_spec,
    )(jax.reshard(operands, {name: NamedSharding(mesh, spec) for name, spec in in_specs.items()}))
    return result


def _spec(array: jax.Array) -> tuple[Any, ...]:
    """The explicit mesh axes that split each of the array's axes."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))
