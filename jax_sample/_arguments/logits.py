"""The fields of `Logits` and their checks. The public class is in _logits.py."""

import dataclasses
import numbers
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from . import checks


@dataclasses.dataclass(frozen=True, eq=False)
class LogitsFields:
    values: ArrayLike
    _: dataclasses.KW_ONLY
    head: ArrayLike | None = None
    dtype: DTypeLike | None = dataclasses.field(default=None, metadata={"static": True})
    vocab_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    allowed: ArrayLike | None = None

    def __post_init__(self) -> None:
        """Checks the static fields. The others wait for a call: JAX puts placeholders in them."""
        if self.dtype is not None:
            dtype = checks.dtype("dtype", self.dtype)
            if dtype not in checks.LOGIT_DTYPES:
                raise TypeError(
                    f"dtype is {dtype}; it must be float16, bfloat16, float32 or float64"
                )
            object.__setattr__(self, "dtype", dtype.name)
        if self.vocab_size is not None:
            size = checks.static_integer("vocab_size", self.vocab_size, 1, checks.INT32_MAX)
            object.__setattr__(self, "vocab_size", size)
        if self.soft_cap is not None:
            object.__setattr__(self, "soft_cap", _soft_cap(self.soft_cap))


def _soft_cap(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"soft_cap is {checks.describe(value)}; it must be a Python number or None")
    if not 1e-30 <= float(value) <= 1e30:
        raise ValueError(f"soft_cap is {value}; it must be from 1e-30 to 1e30, or None")
    return float(value)


def unpack(name: str, given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the request's fields for an array of logits, or for a `Logits`."""
    if not isinstance(given, LogitsFields):
        return {"logits": checks.logits(name, given)}, {}
    inputs = {"logits": checks.logits(f"{name}.values", given.values)}
    options: dict[str, Any] = {"soft_cap": given.soft_cap, "vocab_size": given.vocab_size}
    *batch, features = inputs["logits"].shape

    if given.head is not None:
        head = inputs["head"] = checks.logits(f"{name}.head", given.head)
        if head.shape[:-1] != (features,):
            raise ValueError(
                f"{name}.head has shape {head.shape}; it must be [D, V], with the hidden state's "
                f"D = {features}"
            )
        dtype = jnp.dtype(given.dtype or jnp.promote_types(inputs["logits"].dtype, head.dtype))
        options["head_dtype"] = jnp.dtype(jnp.float32) if dtype == jnp.float64 else dtype
    elif given.dtype is not None:
        raise ValueError(f"{name}.dtype is {given.dtype}; without a head it must be None")

    if given.allowed is not None:
        allowed = checks.integers(f"{name}.allowed", given.allowed)
        inputs["allowed"] = checks.lists(f"{name}.allowed", allowed, tuple(batch))
    return inputs, options
