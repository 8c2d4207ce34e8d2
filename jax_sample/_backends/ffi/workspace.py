"""The scratch that a native call takes from XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._spec.arrays import Arrays
from ..._spec.request import Request, Shape
from ..._spec.table import EDITS, RESULTS
from . import modules


def shapes(
    operands: Arrays,
    request: Request,
    platform: str | None,
    attributes: dict[str, Any],
    partitioned_axes: int,
) -> dict[str, Shape]:
    """The shape of each workspace, in bytes. The C++ dispatch knows which ones a call can use.

    Along axes whose size only the handler learns, each row gets a workspace of its own.
    """
    batch, vocab = request.batch, operands["logits"].shape[-1]
    symbolic = any(jax.export.is_symbolic_dim(size) for size in batch)
    axes = len(batch) - request.walks if symbolic else partitioned_axes

    names = {"operands": " ".join(operands), "results": " ".join(request.results)}

    def describe(name: str, dtype: Any, shape: Shape, repeats: int) -> tuple[str, list[int]]:
        # Of the lists, only those of edits take scratch, and none takes more than one of V entries.
        unknown = vocab if name.removeprefix("draft_") in EDITS else 1
        sizes = (unknown if jax.export.is_symbolic_dim(size) else size for size in shape[axes:])
        return jnp.dtype(dtype).name, [repeats, *sizes]

    def sizes(repeats: int) -> dict[str, int]:
        """For `repeats` uses of the rows that are left without the first `axes`."""
        return modules.cpu.workspaces(
            platform,
            request.implementation,
            [describe(name, x.dtype, x.shape, 1) for name, x in operands.items()],
            [describe(n, RESULTS[n].dtype, request.shape_of(n), repeats) for n in request.results],
            attributes | names | {"noise_axes": attributes["noise_axes"] >> axes << 1},
        )

    wanted = sizes(repeats=1)
    if symbolic and operands["logits"].shape[: len(batch)] != batch:
        # A batch of one hides that rows share their logits, which makes some workspaces needless.
        wanted = {name: wanted[name] for name in sizes(repeats=2) if name in wanted}
    return {name: (*batch[:axes], size) for name, size in wanted.items()}
