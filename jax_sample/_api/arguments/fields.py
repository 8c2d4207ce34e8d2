"""`Penalties`, the fields of `Logits`, and their checks. `Logits` itself is in _api/logits.py."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._math import heads
from ..._spec.request import Shape
from ..._spec.table import INT32_MAX, PENALTIES
from . import checks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Penalties:
    """`apply_penalties` for a `Logits`, from lists of tokens in place of a count for each token.

    Args:
        output_tokens: integers `[T]` or `[..., T]`: the tokens generated so far.
        prompt_tokens: `[P]` or `[..., P]`, which only `repetition` affects. In both lists, an entry
            outside `[0, V)` is padding.

    The penalties are `apply_penalties`'s, and None is off. In `verify_draft` all of this is per
    sequence, and each position also counts the drafted tokens before it.
    """

    output_tokens: ArrayLike
    prompt_tokens: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    repetition: ArrayLike | None = None
    presence: ArrayLike | None = None
    frequency: ArrayLike | None = None


jax.export.register_pytree_node_serialization(
    Penalties,
    serialized_name="jax_sample.Penalties",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


@dataclasses.dataclass(frozen=True, eq=False)
class LogitsFields:
    values: ArrayLike
    _: dataclasses.KW_ONLY
    head: ArrayLike | None = None
    dtype: DTypeLike | None = dataclasses.field(default=None, metadata={"static": True})
    vocab_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    allowed: ArrayLike | None = None
    bias: tuple[ArrayLike, ArrayLike] | None = None
    penalties: Penalties | None = None
    # Stored programs know the fields by position, so new ones go last.
    embedding: ArrayLike | None = None
    head_bias: ArrayLike | None = None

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
            size = checks.static_integer("vocab_size", self.vocab_size, 1, INT32_MAX)
            object.__setattr__(self, "vocab_size", size)
        if self.soft_cap is not None:
            object.__setattr__(self, "soft_cap", _soft_cap(self.soft_cap))


def _soft_cap(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"soft_cap is {checks.describe(value)}; it must be a Python number or None")
    if not 1e-30 <= float(value) <= 1e30:
        raise ValueError(f"soft_cap is {value}; it must be from 1e-30 to 1e30, or None")
    return float(value)


def unpack(name: str, given: Any, by_sequence: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the request's fields for an array of logits, or for a `Logits`."""
    if not isinstance(given, LogitsFields):
        return {"logits": checks.logits(name, given)}, {}
    inputs = {"logits": checks.logits(f"{name}.values", given.values)}
    options: dict[str, Any] = {"soft_cap": given.soft_cap, "vocab_size": given.vocab_size}
    rows, head = inputs["logits"].shape[:-1], _head(name, given)
    inputs |= head
    if head:
        product = jnp.promote_types(inputs["logits"].dtype, heads.with_vocabulary(head)[0].dtype)
        dtype = jnp.dtype(given.dtype or product)
        options["head_dtype"] = jnp.dtype(jnp.float32) if dtype == jnp.float64 else dtype
        options["head_precision"] = jax.config.values["jax_default_matmul_precision"]

    if given.allowed is not None:
        inputs["allowed"] = _allowed(f"{name}.allowed", given.allowed, rows, heads.width(inputs))
    if given.bias is not None:
        inputs |= _bias(f"{name}.bias", given.bias, rows)
    if given.penalties is not None:
        batch = rows[:-1] if by_sequence else rows
        inputs |= _penalties(f"{name}.penalties", given.penalties, batch, len(rows) + 1)
    return inputs, options


def _head(name: str, given: LogitsFields) -> dict[str, Any]:
    fields = {
        field: x for field in ("head", "embedding") if (x := getattr(given, field)) is not None
    }
    if len(fields) == 2:
        raise ValueError(f"{name}.head and {name}.embedding are both given; one must be None")
    if not fields:
        for field in ("dtype", "head_bias"):
            if (value := getattr(given, field)) is not None:
                raise ValueError(
                    f"{name}.{field} is {checks.describe(value)}; without a head or an embedding "
                    "it must be None"
                )
        return {}
    ((field, weights),) = fields.items()
    shape, features = checks.array(f"{name}.{field}", weights).shape, np.shape(given.values)[-1]
    as_head, layout = (shape, "[D, V]") if field == "head" else (shape[::-1], "[V, D]")
    if as_head[:-1] != (features,):
        raise ValueError(
            f"{name}.{field} has shape {shape}; it must be {layout}, with the hidden state's "
            f"D = {features}"
        )
    checks.logits_type(f"{name}.{field}", as_head, weights.dtype)
    if given.head_bias is not None:
        bias = fields["head_bias"] = checks.floats(f"{name}.head_bias", given.head_bias)
        if bias.shape not in (as_head[1:], (1, *as_head[1:])):
            raise ValueError(f"{name}.head_bias has shape {bias.shape}; it must be {as_head[1:]}")
        fields["head_bias"] = bias.reshape(as_head[1:])
    return fields


def _allowed(name: str, value: Any, rows: Shape, vocab: int) -> Any:
    given = checks.as_array(name, value)
    has_vocab = isinstance(given, np.ndarray) and given.shape[-1:] == (vocab,) and vocab > 2
    if given.dtype == bool or (has_vocab and given.size and np.isin(given, (0, 1)).all()):
        raise ValueError(
            f"{name} is {checks.describe(given)} and looks like a mask, but it must list token "
            "ids. Pass a mask as bitmask=, in booleans"
        )
    return _token_lists(name, given, rows)


def _token_lists(name: str, value: Any, batch: Shape) -> Any:
    return checks.lists(name, checks.integers(name, value), batch)


def _bias(name: str, bias: Any, rows: Shape) -> dict[str, Any]:
    if not isinstance(bias, tuple | list) or len(bias) != 2:
        raise TypeError(f"{name} is {checks.describe(bias)}; it must be a pair (tokens, values)")
    tokens = _token_lists(f"{name}[0]", bias[0], rows)
    values = checks.lists(f"{name}[1]", checks.floats(f"{name}[1]", bias[1]), rows)
    if tokens.shape[-1] != values.shape[-1] or jax.export.is_symbolic_dim(tokens.shape[-1]):
        raise ValueError(
            f"{name} has shapes {tokens.shape} and {values.shape}; their last axes must be equal, "
            "and not symbolic"
        )
    return {"bias_tokens": tokens, "bias_values": values} if tokens.shape[-1] else {}


def _penalties(name: str, given: Any, batch: Shape, logits_rank: int) -> dict[str, Any]:
    if not isinstance(given, Penalties):
        raise TypeError(f"{name} is {checks.describe(given)}; it must be a Penalties")
    amounts = {field: getattr(given, field) for field in PENALTIES}
    inputs = {"output_tokens": _token_lists(f"{name}.output_tokens", given.output_tokens, batch)}
    if given.prompt_tokens is not None:
        inputs["prompt_tokens"] = _token_lists(f"{name}.prompt_tokens", given.prompt_tokens, batch)
    if all(amount is None for amount in amounts.values()):
        return {}
    return inputs | checks.penalties(amounts, batch, logits_rank)
