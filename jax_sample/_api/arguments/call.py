"""A public call's checked arguments, and what Python can tell from their values."""

import math
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from ..._math import axes, heads
from ..._plan import sliced_heads
from ..._spec.request import Kind, Mode, Noise, Request, Shape
from ..._spec.table import INPUTS, SETTINGS, TOP_RESULTS
from ..._spec.tuning import Tuning
from . import checks
from .fields import unpack


class Call(NamedTuple):
    """Each method checks some more arguments, and returns a call that has them too.

    The inputs stay as they were given until `compiled` converts them, so that an eager call runs
    one program.
    """

    inputs: dict[str, Any]
    request: Request
    vocab: int  # The whole row's, if it is split.

    @classmethod
    def of(
        cls, logits: Any, implementation: Any, name: str = "logits", by_sequence: bool = False
    ) -> "Call":
        """With `by_sequence`, the logits' last batch axis holds positions that share settings."""
        inputs, options = unpack(name, logits, by_sequence)
        shape = inputs["logits"].shape
        if by_sequence and len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}; it must be [..., positions, V]")
        batch = checks.batch(shape[:-2] if by_sequence else shape[:-1])
        request = Request(batch, tuning=checks.implementation(implementation), **options)
        return cls(inputs, request, heads.width(inputs))

    def in_slices(self, where: Any = None) -> "Call":
        """For a function that never stores a head's logits. It comes before `split_over`."""
        call = (
            self
            if where is None
            else self.with_inputs(where=checks.where(where, self.request.batch))
        )
        has_head = any(INPUTS[name].vocab_at is not None for name in self.inputs)
        return call.with_options(
            in_slices=has_head and sliced_heads.pay(self.request.batch, self.request.tuning)
        )

    def split_over(self, vocab_axis: Any) -> "Call":
        """With None, the vocabulary is split over the explicit mesh axes that split its array."""
        array, at = heads.with_vocabulary(self.inputs)
        if vocab_axis is not None and axes.is_bound(vocab_axis):
            _check_is_shard(array, vocab_axis)
            vocab = self.vocab * jax.lax.axis_size(vocab_axis)
            checks.logits_type("logits", (vocab,), array.dtype)
            return Call(self.inputs, self.request.but(vocab_axis=vocab_axis), vocab)
        axis = axes.explicit_spec(array)[at] if vocab_axis is None else vocab_axis
        if vocab_axis is None and self.request.in_slices:
            # Where one axis splits both the rows and the head, as in FSDP, the head is gathered.
            of_rows = [axes.names_in(x) for x in axes.explicit_spec(self.inputs["logits"])[:-1]]
            axis = tuple(n for n in axes.names_in(axis) if not any(n in x for x in of_rows)) or None
        if axis is None:
            return self
        sizes = axes.mesh_of(array).shape
        if not all(name in sizes for name in axes.names_in(axis)):
            raise ValueError(
                f"vocab_axis is {checks.describe(axis)}; it must name an axis of an enclosing "
                f"shard_map, or of the mesh in force, which has {list(sizes)}"
            )
        shards = math.prod(sizes[name] for name in axes.names_in(axis))
        if self.vocab % shards:
            raise ValueError(
                f"vocab_axis is {axis!r}, whose size {shards} must divide V = {self.vocab}. Pad "
                "the logits, and give their true size as Logits(..., vocab_size=...)"
            )
        return self if vocab_axis is None and shards == 1 else self.with_options(vocab_axis=axis)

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
                if np.all(SETTINGS[name].filter.is_off(value, self.vocab)):
                    continue
                options |= _shortcuts(name, value, self.request.tuning)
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

    def repeated(self, name: str, shape: Shape, advice: str = "") -> "Call":
        """Widens the batch to `shape`, whose extra axes use each row again."""
        rows = self.request.batch
        if not checks.broadcasts(rows, shape[max(len(shape) - len(rows), 0) :]):
            raise ValueError(f"{name} is {shape}; it must end with the batch shape {rows}{advice}")
        return self.with_options(batch=checks.batch(shape))

    def with_report(self, kind: Any, top_n: Any) -> "Call":
        return self.with_options(
            kind=checks.choice("kind", kind, get_args(Kind)),
            top_n=checks.static_integer("top_n", top_n, 0, self.vocab),
        )

    def asking(self, *results: str) -> "Call":
        """The finished call. It also asks for the first tokens, if there is a `top_n`."""
        size = self.request.vocab_size
        if size is not None:
            checks.static_integer("vocab_size", size, 1, self.vocab)
        return self.with_options(
            results=results + (TOP_RESULTS if self.request.top_n else ()),
            vocab_size=None if size == self.vocab else size,
        )


def _check_is_shard(array: Any, vocab_axis: Any) -> None:
    for name in axes.names_in(vocab_axis):
        if jax.lax.axis_size(name) > 1 and axes.has_types(name) and name not in axes.varying(array):
            raise ValueError(
                f"vocab_axis is {vocab_axis!r}, but the logits are the same on every device along "
                f"{name!r}. Split their vocabulary in shard_map's in_specs, or leave vocab_axis out"
            )


def _shortcuts(name: str, value: np.ndarray, tuning: Tuning) -> dict[str, Any]:
    """The fields of the request that tell a back end what it may skip, given this setting."""
    if np.all(SETTINGS[name].filter.is_greedy(value)):
        return {"all_greedy": True}
    if name == "top_k" and value.min() > 0 and value.max() <= tuning.small_top_k:
        # A power of two, so that eager calls with many values of k share a few programs.
        return {"top_k_bound": 1 << int(value.max() - 1).bit_length()}
    return {}
