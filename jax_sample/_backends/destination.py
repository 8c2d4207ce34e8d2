"""What a lowering rule can learn about where its program will run."""

import dataclasses
import math
from typing import Any

from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Destination:
    platform: str | None  # None is any platform that has no native back end.
    # JAX's client, or None. JAX does not tell a lowering rule which of the client's devices the
    # program is for, and runs one lowered program on any of them.
    client: Any = None
    partitioned_devices: int = 1  # The number of devices among which XLA may yet split the arrays.

    @classmethod
    def of(cls, module: mlir.ModuleContext, platform: str | None) -> "Destination":
        return cls(platform, module.backend, _partitioned_devices(module.axis_context))


def _partitioned_devices(context: mlir.AxisContext) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices
