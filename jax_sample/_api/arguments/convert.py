"""Runs a call as one program, which first gives its inputs the table's types and ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._math import bitmasks, threefry
from ..._plan.sharding.mesh import run_on_mesh
from ..._spec.arrays import Arrays
from ..._spec.request import Request
from ..._spec.table import INPUTS, INT32_MAX, LOGITS
from .call import Call

Result = TypeVar("Result")


def compiled(body: Callable[..., Result]) -> Callable[..., Result]:
    """Turns `body(operands, request, *static)` into a jitted function of `(call, *static)`.

    All of the body's results must start with the batch's axes.
    """

    @functools.wraps(body)
    def convert_and_run(inputs: dict[str, Any], request: Request, *static: Any) -> Result:
        operands = to_operands(inputs, len(request.batch))
        return run_on_mesh(lambda *own: body(*own, *static), operands, request)

    jitted = jax.jit(convert_and_run, static_argnums=range(1, body.__code__.co_argcount))

    def run(call: Call, *static: Any) -> Result:
        with sending_settings_of(call):
            return jitted(call.inputs, call.request, *static)

    return run


def sending_settings(others: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets settings past a transfer guard, unless one of the `others` is on the host too.

    To the caller, settings are constants. Only we make them operands, to spare compiles.
    """
    if any(isinstance(other, np.ndarray) for other in others):
        return contextlib.nullcontext()
    return jax.transfer_guard_host_to_device("allow")


def sending_settings_of(call: Call) -> contextlib.AbstractContextManager[Any]:
    return sending_settings(x for name, x in call.inputs.items() if INPUTS[name].default is None)


def to_operands(inputs: dict[str, Any], batch_rank: int) -> Arrays:
    keep_float64 = "random_val" in inputs
    operands = {}
    for name, value in inputs.items():
        array = _cast(name, value, keep_float64)
        if INPUTS[name].vocab_at is not None:
            rank = 0
        elif INPUTS[name].by_position:
            rank = max(batch_rank + 1, inputs["logits"].ndim)
        else:
            rank = batch_rank + (INPUTS[name].width != 1)
        operands[name] = jax.lax.broadcast_to_rank(array, max(rank, array.ndim))
    return operands


def _cast(name: str, value: Any, keep_float64: bool) -> jax.Array:
    if name == "key":
        return threefry.threefry_words(value)
    array, dtype = jnp.asarray(value), INPUTS[name].dtype
    if name == "bitmask":
        return bitmasks.pack(array) if array.dtype == bool else array.view(jnp.int32)
    if name in LOGITS and array.dtype.itemsize == 2:
        # If these were rounded from float32, XLA may skip the rounding for the readers that convert
        # them back. Those would then disagree with a cut that was found among the rounded ones.
        return jax.lax.optimization_barrier(array)
    if dtype is None:
        narrows = array.dtype == jnp.float64 and not keep_float64
        return array.astype(jnp.float32) if narrows else array
    if dtype == jnp.int32 and jnp.iinfo(array.dtype).max > INT32_MAX:
        # A wider integer saturates, so that it cannot wrap into range.
        array = jnp.clip(array, max(jnp.iinfo(array.dtype).min, -INT32_MAX), INT32_MAX)
    return array.astype(dtype)
