"""What a lowering rule can learn about where its program will run."""

import dataclasses
from typing import Any

from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Destination:
    platform: str | None  # None is any platform but "cpu" and "cuda".
    # JAX's client, or None. JAX does not tell a lowering rule which of the client's devices the
    # program is for, and runs one lowered program on any of them.
    client: Any = None
    may_be_partitioned: bool = False  # Whether XLA may yet split the arrays among devices.

    @classmethod
    def of(cls, module: mlir.ModuleContext, platform: str | None) -> "Destination":
        return cls(platform, module.backend, _may_be_partitioned(module.axis_context))


def _may_be_partitioned(context: mlir.AxisContext) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(sizes[name] > 1 for name in sizes if name not in context.manual_axes)
    return context.num_devices > 1
