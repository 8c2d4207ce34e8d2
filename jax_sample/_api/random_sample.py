"""InfiniCore's random-sample operator, and the size of its workspace."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._backends import primitive
from .._backends.ffi import modules
from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled


def random_sample(
    logits: ArrayLike,
    random_val: ArrayLike,
    top_p: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = 0,
    temperature: ArrayLike | None = 1.0,
    *,
    index_dtype: DTypeLike = jnp.int32,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Picks a token from each row with the caller's uniform number, as InfiniCore's operator does.

    With `c` the running sum of the weights in rank order, the result is the first token whose `c`
    is at least `random_val * min(top_p * c[V - 1], c[top_k - 1])`. That is not `sample`'s
    distribution: `top_p` is a share of the whole row, and the last token keeps part of its weight.

    Args:
        logits: `[..., V]`. float64 is ranked as float64.
        random_val: from 0 to 1, a scalar or per row, as the settings are.
        index_dtype: any integer type that can hold V. An invalid row gives -1 cast to it.

    The other arguments are `sample`'s.
    """
    call = Call.of(checks.logits("logits", logits), implementation).with_filters(
        random_val=random_val, temperature=temperature, top_k=top_k, top_p=top_p
    )
    return _random_sample(call.asking("token"), _index_dtype(index_dtype, call.vocab))


@compiled
def _random_sample(operands: Arrays, request: Request, index_dtype: np.dtype) -> jax.Array:
    return primitive.solve(operands, request)["token"].astype(index_dtype)


def _index_dtype(value: DTypeLike, vocab: int) -> np.dtype:
    dtype = checks.dtype("index_dtype", value)
    if dtype.kind not in "iu":
        raise TypeError(
            f"index_dtype is {dtype}; it must be int8, int16, int32, int64, uint8, uint16, uint32 "
            "or uint64"
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"index_dtype is {dtype}; 64-bit types need jax_enable_x64")
    if vocab > np.iinfo(dtype).max:
        raise ValueError(
            f"index_dtype is {dtype}, whose largest value is {np.iinfo(dtype).max}; it must hold "
            f"V = {vocab}"
        )
    return dtype


def workspace_size(
    shape: Sequence[int], dtype: DTypeLike, *, implementation: Implementation | None = "cub"
) -> int:
    """The bytes of scratch that `random_sample` takes from XLA for logits of this shape and type.

    It needs no GPU. "cub" takes as much in any call. "fused" takes none here, and "xla" has only
    what XLA plans for itself, so both give 0. The value may change between releases.
    """
    shape = checks.sizes("shape", shape)
    checks.logits_type("logits", shape, checks.dtype("dtype", dtype))
    if checks.implementation(implementation).implementation != "cub":
        return 0
    if modules.cpu is None:
        raise ValueError(f"implementation='cub' cannot run. {modules.WHY_MISSING['cpu']}")
    return int(modules.cpu.sort_workspace_size(math.prod(shape[:-1]), shape[-1]))
