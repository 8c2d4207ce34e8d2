"""Liger's fused linear cross-entropy, with the table's gradient summed in float32."""

import inspect
from typing import Any

import torch
from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as Function

IGNORED = -100
# Its default makes slices of 256 rows at the benchmark's shape. This makes 2,048, which is faster.
OPTIONS = {"ignore_index": IGNORED, "accum_dtype": torch.float32, "chunk_mem_const": 8}
# `apply` takes no keywords. The options follow the context and the three tensors.
_POSITIONAL = [
    OPTIONS.get(name, parameter.default)
    for name, parameter in list(inspect.signature(Function.forward).parameters.items())[4:]
]


def gradients(given: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> Any:
    """Of the mean loss, in those of the hidden states and the table that require one."""
    loss = Function.apply(*given, *_POSITIONAL)[0]
    return torch.autograd.grad(loss, [x for x in given if x.requires_grad])
