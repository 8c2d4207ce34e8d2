"""Checks of single arguments. Each returns its argument in the form that the primitive takes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from ..._spec.request import Shape
from ..._spec.table import INPUTS, INT32_MAX, Range
from ..._spec.tuning import Implementation, Tuning

LOGIT_DTYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def describe(value: Any) -> str:
    if isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and value.ndim):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in allowed:
        raise ValueError(f"{name} is {describe(value)}; it must be one of {list(allowed)}")
    return value


def implementation(value: Any) -> Tuning:
    if isinstance(value, Tuning):
        return value
    return Tuning(choice("implementation", value, (None, *get_args(Implementation))))


def array(name: str, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} is {describe(value)}; it must be a JAX or NumPy array")
    return value


def logits_type(name: str, shape: Shape, dtype: Any) -> None:
    if dtype not in LOGIT_DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}; it must be float16, bfloat16, float32 or float64"
        )
    if shape and jax.export.is_symbolic_dim(shape[-1]):
        raise ValueError(f"{name} has shape {shape}; its last axis must not be symbolic")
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


def dtype(name: str, value: Any) -> np.dtype:
    try:
        return jnp.dtype(value)
    except TypeError:
        raise TypeError(f"{name} is {describe(value)}; it must be a data type") from None


def lists(name: str, value: Any, batch: Shape) -> Any:
    """One list for all rows, or one for each."""
    if value.ndim != 1 and not (value.ndim and broadcasts(value.shape[:-1], batch)):
        raise ValueError(
            f"{name} has shape {value.shape}; it must have one axis, or one after the axes of the "
            f"batch {batch}, each full or 1"
        )
    return value


def setting(name: str, value: Any, batch: Shape, logits_rank: int) -> Any:
    """A JAX array as it is, or anything else as a NumPy array of the table's type.

    A JAX array counts as traced, because looking at its values would stall the device.
    """
    if INPUTS[name].dtype == jnp.int32:
        numbers = integers(name, value, or_whole_floats=True)
    else:
        numbers = floats(name, value, INPUTS[name].range)
    return per_row(name, numbers, batch, logits_rank)


def per_row(name: str, numbers: Any, batch: Shape, logits_rank: int) -> Any:
    shape = numbers.shape
    if len(batch) < len(shape) <= logits_rank and set(shape[len(batch) :]) == {1}:
        numbers = numbers.reshape(shape[: len(batch)])  # It was made to broadcast with the logits.
    if numbers.shape and not broadcasts(numbers.shape, batch):
        raise ValueError(
            f"{name} has shape {shape}; it must be a scalar, or have the rank of the batch "
            f"{batch} with every axis full or 1"
        )
    return numbers


def penalties(given: dict[str, Any], batch: Shape, logits_rank: int) -> dict[str, Any]:
    """All three, with the default for one that is None."""
    return {
        name: setting(name, INPUTS[name].default if value is None else value, batch, logits_rank)
        for name, value in given.items()
    }


def as_array(name: str, value: Any) -> Any:
    """A JAX array if `value` is or holds one, and otherwise a NumPy array."""
    if isinstance(value, jax.Array):
        return value
    is_list = isinstance(value, list | tuple)
    try:
        if is_list and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            with jax.transfer_guard_host_to_device("allow"):  # The other entries are constants.
                return jnp.asarray(value)
        return np.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} is {describe(value)}; it must be numbers in the shape of an array"
        ) from None


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def floats(name: str, value: Any, allowed: Range | None = None) -> Any:
    numbers = as_array(name, value)
    if not (_is_float(numbers.dtype) or jnp.issubdtype(numbers.dtype, jnp.integer)):
        raise TypeError(
            f"{name} is {describe(value)}; it must be a real number or an array of them"
        )
    if isinstance(numbers, jax.Array):
        return numbers
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    if allowed:
        # Rounding can carry a number into its range, as -1e-60, or out of it, as 1e40.
        fine = allowed.contains(numbers.astype(np.float64)) & allowed.contains(rounded)
        if not fine.all():
            raise ValueError(f"{name} is {numbers[~fine][0]}; it must be {allowed.words}")
    return rounded


def integers(name: str, value: Any, or_whole_floats: bool = False) -> Any:
    """Python and NumPy integers of any size saturate to int32, so that none wraps into range."""
    numbers = as_array(name, value)
    if isinstance(numbers, jax.Array):
        if jnp.issubdtype(numbers.dtype, jnp.integer):
            return numbers
    elif numbers.dtype.kind in "iu" or all(type(number) is int for number in numbers.flat):
        if numbers.dtype.itemsize < 4:
            return numbers.astype(np.int32)
        least = 0 if numbers.dtype.kind == "u" else -INT32_MAX
        return np.asarray(np.clip(numbers, least, INT32_MAX), np.int32)
    elif or_whole_floats and _is_float(numbers.dtype):
        numbers = numbers.astype(np.float64)
        if (np.isfinite(numbers) & (numbers == np.floor(numbers))).all():
            return np.asarray(np.clip(numbers, -1, INT32_MAX), np.int32)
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


def key(value: Any, batch: Shape) -> tuple[Any, Shape]:
    """The key, and its batch shape. A raw key gets the default PRNG's type, unless threefry's."""
    if jnp.issubdtype(array("key", value).dtype, jax.dtypes.prng_key):
        shape = value.shape
    else:
        prng = jax.config.jax_default_prng_impl  # type: ignore
        words = _words_in_key(prng)
        # Threefry's two words and rbg's four are understood under any default.
        if value.dtype != np.uint32 or value.shape[-1:] not in ((2,), (4,), (words,)):
            raise TypeError(f"key is {describe(value)}; it must be a JAX key, typed or uint32[2]")
        shape = value.shape[:-1]
        if prng != "threefry2x32" and value.shape[-1] == words:
            value = jax.random.wrap_key_data(value, impl=prng)
    if shape and not broadcasts(shape, batch):
        raise ValueError(
            f"key has shape {shape}; it must be one key, or have the rank of the batch {batch} "
            "with every axis full or 1"
        )
    return value, tuple(shape)


@functools.cache
def _words_in_key(prng: str) -> int:
    return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=prng))).size


def bitmask(value: Any, logits_batch: Shape, vocab: int) -> Any:
    shape, dtype = array("bitmask", value).shape, value.dtype
    if dtype not in (np.int32, np.uint32, bool):
        raise TypeError(
            f"bitmask has dtype {dtype}; it must be int32 or uint32 with 32 tokens a word, or bool "
            "with one entry a token. pack_bitmask turns the second into the first"
        )
    lists("bitmask", value, logits_batch)
    if dtype == np.bool_ and shape[-1] != vocab:
        raise ValueError(f"bitmask is {describe(value)}; booleans must number V = {vocab} a row")
    if dtype != np.bool_ and shape[-1] == vocab > 1:
        raise ValueError(
            f"bitmask is {describe(value)}, with an entry for each token, but integers must hold "
            "32 tokens a word. Pass booleans, or pack_bitmask(mask != 0)"
        )
    return value


def where(value: Any, batch: Shape) -> Any:
    mask = as_array("where", value)
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError(
            f"where is {describe(value)}; it cannot weigh rows, and must be booleans, such as "
            "mask != 0"
        )
    return per_row("where", mask != 0 if mask.dtype != bool else mask, batch, len(batch) + 1)
