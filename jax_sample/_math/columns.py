"""Which tokens of a row one part of it holds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays
from .._spec.request import Request


@dataclasses.dataclass(frozen=True)
class Columns:
    """A part's tokens: `runs` runs of `length` tokens, `stride` apart, from `first` on."""

    first: Any
    length: int
    runs: int = 1
    stride: int = 0
    is_whole_row: bool = False

    @classmethod
    def whole_row(cls, vocab: int) -> "Columns":
        return cls(0, vocab, is_whole_row=True)

    @classmethod
    def own(cls, width: int, request: Request) -> "Columns":
        """This device's shard of the vocabulary, if that is split."""
        if request.vocab_axis is None:
            return cls.whole_row(width)
        return cls(jax.lax.axis_index(request.vocab_axis) * width, width)

    def tokens(self, positions: jax.Array) -> jax.Array:
        if self.runs == 1:
            return self.first + positions
        return self.first + positions // self.length * self.stride + positions % self.length

    def positions(self, tokens: jax.Array) -> jax.Array:
        """Where the tokens are in the part, and -1 for those that are not."""
        offset = tokens - self.first
        run, place = jnp.divmod(offset, self.stride) if self.runs > 1 else (0, offset)
        is_held = (offset >= 0) & (run < self.runs) & (place < self.length)
        return jnp.where(is_held, run * self.length + place, -1)


def whole_vocab(operands: Arrays, request: Request) -> int:
    own = operands.get("head", operands["logits"]).shape[-1]
    return own if request.vocab_axis is None else own * jax.lax.axis_size(request.vocab_axis)
