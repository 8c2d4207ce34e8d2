"""A public call's checked arguments, and what Python can tell from their values."""

import dataclasses
from collections.abc import Hashable
from typing import Any, get_args

import numpy as np

from .._noise import Mode, Noise
from .._request import Implementation, Request, Shape
from . import checks

# Up to this top-k, plain JAX does best to take the first tokens and work on those alone.
_SMALL_TOP_K = 1024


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
        shape = self.inputs["logits"].shape
        inputs, options = {}, {"temperature_last": bool(temperature_last)}
        for name, given in settings.items():
            if given is None and name != "random_val":
                continue
            value = checks.setting(name, given, self.request.batch, len(shape))
            if isinstance(value, np.ndarray):
                if _is_off(name, value, self.vocab):
                    continue
                options |= _shortcuts(name, value)
            inputs[name] = value
        if bitmask is not None:
            inputs["bitmask"] = checks.bitmask(bitmask, shape[:-1], self.vocab)
        return self.with_inputs(**inputs).with_options(**options)

    def with_draws(self, key: Any, shape: Any, mode: Any) -> "Call":
        key, keys = checks.key(key, self.request.batch)
        call = self if shape is None else self.repeated("shape", checks.sizes("shape", shape))
        keys = (1,) * (len(call.request.batch) - len(keys)) + keys
        noise = Noise.as_jax_is_set(checks.choice("mode", mode, (None, *get_args(Mode))))
        noise = noise.along(axis for axis, size in enumerate(keys) if size == 1)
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
