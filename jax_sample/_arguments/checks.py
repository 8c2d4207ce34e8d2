"""Checks of single arguments. Each returns its argument in the form that the primitive takes."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._request import Shape
from .table import INPUTS

LOGIT_DTYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INT32_MAX = 2**31 - 1


def describe(value: Any) -> str:
    if isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and value.ndim):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in allowed:
        raise ValueError(f"{name} is {describe(value)}; it must be one of {list(allowed)}")
    return value


def array(name: str, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} is {describe(value)}; it must be a JAX or NumPy array")
    return value


def logits_type(name: str, shape: Shape, dtype: Any) -> None:
    if dtype not in LOGIT_DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}; it must be float16, bfloat16, float32 or float64"
        )
    if not shape or not 1 <= shape[-1] <= INT32_MAX:
        raise ValueError(f"{name} has shape {shape}; it must be [..., V] with 1 <= V < 2^31")


def logits(name: str, value: Any) -> Any:
    logits_type(name, array(name, value).shape, value.dtype)
    return value


def broadcasts(shape: Shape, to: Shape) -> bool:
    """Whether the ranks are equal and every axis is full or 1."""
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def batch(shape: Shape) -> Shape:
    rows = math.prod(shape)
    if not jax.export.is_symbolic_dim(rows) and rows > INT32_MAX:
        raise ValueError(f"the batch's shape is {shape}; it must have under 2^31 rows")
    return shape


def shard_count(vocab_axis: Hashable | None) -> int:
    try:
        return 1 if vocab_axis is None else jax.lax.axis_size(vocab_axis)
    except (NameError, TypeError):
        raise ValueError(
            f"vocab_axis is {vocab_axis!r}; it must name a mesh axis of an enclosing shard_map"
        ) from None


def setting(name: str, value: Any, batch: Shape) -> Any:
    """A JAX array as it is, or anything else as a NumPy array of the table's type."""
    value = (integers if INPUTS[name].dtype == jnp.int32 else _floats)(name, value)
    if value.shape and not broadcasts(value.shape, batch):
        raise ValueError(
            f"{name} has shape {value.shape}; it must be a scalar, or have the rank of the batch "
            f"{batch} with every axis full or 1"
        )
    return value


def _floats(name: str, value: Any) -> Any:
    """A JAX array counts as traced: looking at its values would stall the device."""
    numbers = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (numbers.dtype.kind in "fiu" or jnp.issubdtype(numbers.dtype, jnp.floating)):
        raise TypeError(
            f"{name} is {describe(value)}; it must be a real number or an array of them"
        )
    if isinstance(numbers, jax.Array):
        return numbers
    allowed = INPUTS[name].range
    if allowed and not (fine := allowed.contains(numbers.astype(np.float64))).all():
        raise ValueError(f"{name} is {numbers[~fine][0]}; it must be {allowed.words}")
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def integers(name: str, value: Any) -> Any:
    """Python and NumPy integers of any size saturate to int32, so that none wraps into range."""
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jnp.integer):
            return value
    else:
        numbers = np.asarray(value)
        if numbers.dtype.kind in "iu" or all(type(number) is int for number in numbers.flat):
            if numbers.dtype.itemsize < 4:
                return numbers.astype(np.int32)
            least = 0 if numbers.dtype.kind == "u" else -1
            return np.asarray(np.clip(numbers, least, INT32_MAX), np.int32)
    raise TypeError(f"{name} is {describe(value)}; it must be an integer or an array of them")


def static_integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {describe(value)}; it must be a Python integer")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")
    return int(value)


def sizes(name: str, value: Any) -> Shape:
    try:
        shape = tuple(n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in value)
    except TypeError:
        raise TypeError(f"{name} is {describe(value)}; it must be a sequence of integers") from None
    if any(size < 0 for size in shape):
        raise ValueError(f"{name} is {shape}; its sizes must be 0 or more")
    return shape


def key_shape(key: Any, batch: Shape) -> Shape:
    if jnp.issubdtype(array("key", key).dtype, jax.dtypes.prng_key):
        shape = key.shape
    elif key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):  # rbg's have four words
        shape = key.shape[:-1]
    else:
        raise TypeError(f"key is {describe(key)}; it must be a JAX key, typed or uint32[2]")
    if shape not in ((), batch):
        raise ValueError(f"key has shape {shape}; it must be one key, or one for each row: {batch}")
    return tuple(shape)


def bitmask(value: Any, batch: Shape) -> Any:
    if array("bitmask", value).dtype != np.int32:
        raise TypeError(f"bitmask has dtype {value.dtype}; it must be int32, with 32 tokens a word")
    if value.ndim != 1 and not (value.ndim and broadcasts(value.shape[:-1], batch)):
        raise ValueError(
            f"bitmask has shape {value.shape}; it must be [W], or [..., W] with the rank of the "
            f"batch {batch} and every batch axis full or 1"
        )
    return value
