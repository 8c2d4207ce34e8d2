"""The scratch that a CUDA call takes from XLA."""

import math
from typing import Any

import jax

from ..._request import Arrays, Request
from . import modules

# A shorter row would not fill one block of the tiled kernels.
_LEAST_TILED_VOCAB = 4096


def shape(operands: Arrays, request: Request, partitioned_axes: int) -> tuple[Any, ...] | None:
    """Along axes whose size only the handler learns, each row gets a workspace of its own."""
    if request.implementation == "cub":
        size_of = modules.cpu.sort_workspace_size
    elif _gains_from_tiles(operands, request):
        size_of = modules.cpu.tile_workspace_size
    else:
        return None
    batch = request.batch
    symbolic = any(jax.export.is_symbolic_dim(size) for size in batch)
    axes = len(batch) if symbolic else partitioned_axes
    return (*batch[:axes], size_of(math.prod(batch[axes:]), operands["logits"].shape[-1]))


def _gains_from_tiles(operands: Arrays, request: Request) -> bool:
    """Rows that are drawn from many times take no scratch, which could dwarf them."""
    logits = operands["logits"]
    selects = "top_k" in operands or "top_p" in operands
    return (
        request.results == ("token",)
        and "key" in operands
        and (request.all_greedy or not (selects or request.noise.mode == "high"))
        and logits.shape[:-1] == request.batch
        and logits.shape[-1] >= _LEAST_TILED_VOCAB
    )
