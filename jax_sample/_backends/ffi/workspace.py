"""The scratch that a CUDA call takes from XLA."""

import math
from typing import Any

import jax

from ..._request import Arrays, Request, Shape
from . import modules


def shapes(
    operands: Arrays, request: Request, attributes: dict[str, Any], partitioned_axes: int
) -> dict[str, Shape]:
    """The shape of each workspace, in bytes. The C++ dispatch knows which ones a call can use.

    Along axes whose size only the handler learns, each row gets a workspace of its own.
    """
    batch, (*logits_batch, vocab) = request.batch, operands["logits"].shape
    symbolic = any(jax.export.is_symbolic_dim(size) for size in batch)
    axes = len(batch) if symbolic else partitioned_axes

    def sizes(rows: int, logit_rows: int) -> dict[str, int]:
        names = list(operands), list(request.results)
        route = request.implementation
        return modules.cpu.workspaces(route, *names, rows, logit_rows, vocab, attributes)

    wanted = sizes(math.prod(batch[axes:]), math.prod(logits_batch[axes:]))
    if symbolic and tuple(logits_batch) != batch:
        # A batch of one hides that rows share their logits, which makes some workspaces needless.
        wanted = {name: wanted[name] for name in sizes(rows=2, logit_rows=1) if name in wanted}
    return {name: (*batch[:axes], size) for name, size in wanted.items()}
