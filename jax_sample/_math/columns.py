"""Which tokens of a row one part of it holds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._spec.arrays import Arrays
from .._spec.request import Request
from . import bitmasks, elementwise, heads


@dataclasses.dataclass(frozen=True)
class Columns:
    """A part's tokens: `length` of them, from `first` on."""

    first: Any
    length: int
    is_whole_row: bool = False

    @classmethod
    def own(cls, operands: Arrays, request: Request) -> "Columns":
        """The tokens of the logits at hand: this device's shard, if the vocabulary is split."""
        width = operands["logits"].shape[-1]
        if request.vocab_axis is None:
            return cls(0, width, is_whole_row=True)
        return cls(jax.lax.axis_index(request.vocab_axis) * width, width)

    def tokens(self, positions: jax.Array) -> jax.Array:
        return self.first + positions

    def positions(self, tokens: jax.Array) -> jax.Array:
        """Where the tokens are in the part, and -1 for those that are not."""
        offset = tokens - self.first
        return jnp.where((offset >= 0) & (offset < self.length), offset, -1)


def whole_vocab(operands: Arrays, request: Request) -> int:
    own = heads.width(operands)
    return own if request.vocab_axis is None else own * jax.lax.axis_size(request.vocab_axis)


def as_row(operands: Arrays, request: Request, columns: Columns) -> tuple[Arrays, Request]:
    """The part as a row of its own, with a bitmask that counts from its first token."""
    if columns.is_whole_row:
        return operands, request
    tokens = columns.tokens(elementwise.token_indices(operands["logits"]))
    if (allowed := elementwise.is_allowed(operands, request, tokens)) is not None:
        operands = operands | {"bitmask": bitmasks.pack(allowed)}
    return operands, request.but(vocab_size=None)
