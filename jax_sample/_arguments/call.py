<<<<<<< Updated upstream
"""From a public function's arguments to the primitive's operands and request."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks, _noise
from ._checks import Shape
from ._mesh import with_automatic_axes
from ._request import SETTINGS, WIDE_OPERANDS, Request

Result = TypeVar("Result")
=======
"""A public call's checked arguments, and what Python can tell from their values."""

import dataclasses
from collections.abc import Hashable
from typing import Any, get_args

import jax
import numpy as np

from .._noise import Mode, Noise
from .._request import Implementation, Request, Shape
from . import checks
>>>>>>> Stashed changes

# Up to this top-k, plain JAX does best to take the first tokens and work on those alone.
_SMALL_TOP_K = 1024


<<<<<<< Updated upstream
class Call:
    """Collects checked arguments. Conversions wait for `compiled`: one program a call."""

    def __init__(self, logits: Any, implementation: Any, name: str = "logits") -> None:
        self.operands: dict[str, Any] = {"logits": _checks.logits(name, logits)}
        self.rows: Shape = logits.shape[:-1]
        self.vocab: int = logits.shape[-1]
        _checks.choice("implementation", implementation, (None, "fused", "cub", "xla"))
        self.options: dict[str, Any] = {"batch": self.rows, "implementation": implementation}

    def split_over(self, vocab_axis: Hashable | None) -> None:
        if vocab_axis is None:
            return
        try:
            self.vocab *= jax.lax.axis_size(vocab_axis)
        except (NameError, TypeError):
            raise ValueError(
                f"vocab_axis is {vocab_axis!r}; it must name a mesh axis of an enclosing shard_map"
            ) from None
        _checks.logits_type("logits", (self.vocab,), self.operands["logits"].dtype)

    def filters(
        self,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        min_p: Any = None,
        bitmask: Any = None,
        temperature_last: Any = False,
    ) -> None:
        self.float_setting("temperature", temperature, is_off=lambda t: t == 1)
        if top_k is not None:
            self._top_k(_checks.per_row("top_k", _checks.integers("top_k", top_k), self.rows))
        if top_p is not None:
            self.float_setting("top_p", top_p, is_off=lambda p: p >= 1)
        if min_p is not None:
            self.float_setting("min_p", min_p, is_off=lambda p: p == 0)
        if bitmask is not None:
            self.operands["bitmask"] = _checks.bitmask(bitmask, self.operands["logits"].shape[:-1])
        _checks.choice("temperature_last", temperature_last, (False, True))
        self.options["temperature_last"] = bool(temperature_last)

    def float_setting(self, name: str, value: Any, is_off: Callable[[Any], Any]) -> None:
        value = _checks.per_row(name, _checks.floats(name, value), self.rows)
        if isinstance(value, np.ndarray):
            if is_off(value).all():
                return
            if name != "min_p" and not value.any():
                self.options["all_greedy"] = True
        self.operands[name] = value

    def _top_k(self, top_k: Any) -> None:
        if isinstance(top_k, np.ndarray):
            if ((top_k <= 0) | (top_k >= self.vocab)).all():
                return
            if (top_k == 1).all():
                self.options["all_greedy"] = True
            elif top_k.min() > 0 and top_k.max() <= _SMALL_TOP_K:
                # A power of two, so that eager calls with many values of k share a few programs.
                self.options["top_k_bound"] = 1 << int(top_k.max() - 1).bit_length()
        self.operands["top_k"] = top_k

    def draws(self, key: Any, shape: Any, mode: Any) -> None:
        per_row = _checks.key_shape(key, self.rows)
        if shape is not None:
            self.repeat("shape", _checks.sizes("shape", shape))
        batch = self.options["batch"]
        keys = (1,) * (len(batch) - len(per_row)) + per_row
        self.operands["key"] = key
        self.options["noise_axes"] = tuple(axis for axis, size in enumerate(keys) if size == 1)
        if _checks.choice("mode", mode, (None, "low", "high")) is None:
            self.options["high_noise"] = jax.config.jax_high_dynamic_range_gumbel  # type: ignore
        else:
            self.options["high_noise"] = mode == "high"

    def repeat(self, name: str, shape: Shape) -> None:
        """Widens the batch to `shape`, whose extra axes use each row again."""
        if not _checks.broadcasts(self.rows, shape[max(len(shape) - len(self.rows), 0) :]):
            raise ValueError(f"{name} is {shape}; it must end with the batch shape {self.rows}")
        self.options["batch"] = shape

    def request(self, *results: str, **options: Any) -> Request:
        rows = math.prod(self.options["batch"])
        if not jax.export.is_symbolic_dim(rows) and rows > _checks.INT32_MAX:
            raise ValueError(
                f"the batch's shape is {self.options['batch']}; it must have under 2^31 rows"
            )
        return Request(results=results, **self.options, **options)


def compiled(body: Callable[..., Result]) -> Callable[..., Result]:
    """Jits `body(operands, request, static)`, whose results all start with the batch's axes."""

    @functools.wraps(body)
    def convert_and_run(arguments: dict[str, Any], request: Request, *static: Any) -> Result:
        rank = len(request.batch)
        keep_float64 = "random_val" in arguments
        operands = {name: _convert(name, x, keep_float64) for name, x in arguments.items()}
        operands = {
            name: jax.lax.broadcast_to_rank(x, max(rank + (name in WIDE_OPERANDS), x.ndim))
            for name, x in operands.items()
        }
        return with_automatic_axes(lambda arrays: body(arrays, request, *static), operands, rank)

    jitted = jax.jit(convert_and_run, static_argnums=range(1, body.__code__.co_argcount))

    def run(arguments: dict[str, Any], *static: Any) -> Result:
        with sending_settings(x for name, x in arguments.items() if name not in SETTINGS):
            return jitted(arguments, *static)

    return run


def sending_settings(others: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets settings past a transfer guard: to the caller they are constants, and only we make them
    operands, to spare compiles. If one of the `others` is on the host too, the guard stands."""
    if any(isinstance(other, np.ndarray) for other in others):
        return contextlib.nullcontext()
    return jax.transfer_guard_host_to_device("allow")


def _convert(name: str, value: Any, keep_float64: bool) -> jax.Array:
    if name == "key":
        return _noise.threefry_words(value)
    value = jnp.asarray(value)
    if name.endswith("logits"):
        return (
            value.astype(jnp.float32) if value.dtype == jnp.float64 and not keep_float64 else value
        )
    if name not in ("top_k", "bitmask", "given_token", "draft_tokens"):
        return jax.lax.stop_gradient(value.astype(jnp.float32))
    if jnp.iinfo(value.dtype).max > _checks.INT32_MAX:
        value = jnp.clip(value, max(jnp.iinfo(value.dtype).min, -1), _checks.INT32_MAX)
    return value.astype(jnp.int32)
=======
@dataclasses.dataclass(frozen=True)
class Call:
    """Each method checks some more arguments, and returns a call that has them too.

    The inputs stay as they were given until `compiled` converts them, so that an eager call runs
    one program.
    """

    inputs: dict[str, Any]
    request: Request
    vocab: int  # The whole row's, if it is split.

    @classmethod
    def of(
        cls,
        logits: Any,
        implementation: Any,
        vocab_axis: Hashable | None = None,
        *,
        name: str = "logits",
        by_sequence: bool = False,
    ) -> "Call":
        """With `by_sequence`, the logits' last batch axis holds positions that share settings."""
        shape = checks.logits(name, logits).shape
        if by_sequence and (len(shape) < 2 or shape[-2] == 0):
            raise ValueError(f"{name} has shape {shape}; it must be [..., K + 1, V]")
        checks.choice("implementation", implementation, (None, *get_args(Implementation)))
        vocab = shape[-1] * checks.shard_count(vocab_axis)
        checks.logits_type(name, (vocab,), logits.dtype)
        batch = checks.batch(shape[:-2] if by_sequence else shape[:-1])
        request = Request(batch, implementation=implementation, vocab_axis=vocab_axis)
        return cls({"logits": logits}, request, vocab)

    def with_inputs(self, **inputs: Any) -> "Call":
        return Call(self.inputs | inputs, self.request, self.vocab)

    def with_options(self, **options: Any) -> "Call":
        return Call(self.inputs, self.request.but(**options), self.vocab)

    def with_filters(
        self, *, bitmask: Any = None, temperature_last: Any = False, **settings: Any
    ) -> "Call":
        """A setting that Python can see is off in every row does not become an operand."""
        checks.choice("temperature_last", temperature_last, (False, True))
        inputs, options = {}, {"temperature_last": bool(temperature_last)}
        for name, given in settings.items():
            if given is None and name not in ("temperature", "random_val"):
                continue
            value = checks.setting(name, given, self.request.batch)
            if isinstance(value, np.ndarray):
                if _is_off(name, value, self.vocab):
                    continue
                options |= _shortcuts(name, value)
            inputs[name] = value
        if bitmask is not None:
            inputs["bitmask"] = checks.bitmask(bitmask, self.inputs["logits"].shape[:-1])
        return self.with_inputs(**inputs).with_options(**options)

    def with_draws(self, key: Any, shape: Any, mode: Any) -> "Call":
        keys = checks.key_shape(key, self.request.batch)
        call = self if shape is None else self.repeated("shape", checks.sizes("shape", shape))
        keys = (1,) * (len(call.request.batch) - len(keys)) + keys
        if checks.choice("mode", mode, (None, *get_args(Mode))) is None:
            mode = "high" if jax.config.values["jax_high_dynamic_range_gumbel"] else "low"
        noise = Noise(mode).along(axis for axis, size in enumerate(keys) if size == 1)
        return call.with_inputs(key=key).with_options(noise=noise)

    def repeated(self, name: str, shape: Shape) -> "Call":
        """Widens the batch to `shape`, whose extra axes use each row again."""
        rows = self.request.batch
        if not checks.broadcasts(rows, shape[max(len(shape) - len(rows), 0) :]):
            raise ValueError(f"{name} is {shape}; it must end with the batch shape {rows}")
        return self.with_options(batch=checks.batch(shape))

    def asking(self, *results: str, **options: Any) -> "Call":
        return self.with_options(results=results, **options)


def _is_off(name: str, value: np.ndarray, vocab: int) -> bool:
    match name:
        case "temperature":
            return bool((value == 1).all())
        case "top_k":
            return bool(((value <= 0) | (value >= vocab)).all())
        case "top_p":
            return bool((value >= 1).all())
        case "min_p":
            return not value.any()
    return False


def _shortcuts(name: str, value: np.ndarray) -> dict[str, Any]:
    """The fields of the request that tell a back end what it may skip, given this setting."""
    if name != "top_k":
        return {"all_greedy": True} if name != "min_p" and not value.any() else {}
    if (value == 1).all():
        return {"all_greedy": True}
    if value.min() > 0 and value.max() <= _SMALL_TOP_K:
        # A power of two, so that eager calls with many values of k share a few programs.
        return {"top_k_bound": 1 << int(value.max() - 1).bit_length()}
    return {}
>>>>>>> Stashed changes
