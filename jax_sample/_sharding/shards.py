"""What one shard of a split vocabulary exchanges with the others.

With no `vocab_axis` there is one shard, and nothing to exchange.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .. import _batch
from .._arguments.table import HEADS
from .._partials import Columns
from .._request import Arrays, Request
from .._source import only
from .mesh import Body

Tree = TypeVar("Tree")


def own_columns(width: int, request: Request) -> Columns:
    shard = 0 if request.vocab_axis is None else jax.lax.axis_index(request.vocab_axis)
    return Columns(shard * width, width)


def total(tree: Tree, request: Request) -> Tree:
    return tree if request.vocab_axis is None else jax.lax.psum(tree, request.vocab_axis)


def gather(tree: Tree, request: Request) -> Tree:
    """Every shard's float32 and int32 arrays, stacked along a new first axis. It has no gradient.

    They all travel as int32, so that XLA combines whichever of them are read into one collective.
    """

    def gather_bits(array: jax.Array) -> jax.Array:
        bits = _stack_over_shards(jax.lax.bitcast_convert_type(array, jnp.int32), 0, request)
        return jax.lax.bitcast_convert_type(bits, array.dtype)

    return jax.tree.map(gather_bits, tree)


def with_whole_rows(body: Body[Tree], operands: Arrays, request: Request) -> Tree:
    """Turns a split vocabulary into a split batch, runs `body` on that, and shares its results.

    Each shard sends a row's tokens to one other only, so it receives no more than it held.
    """
    axis: Any = request.vocab_axis
    dealt, of_group, restore = _batch.deal_rows(operands, request, jax.lax.axis_size(axis))
    own = _batch.one_group(dealt, jax.lax.axis_index(axis))
    for name in only(dealt, *HEADS):
        # The shards' pieces arrive stacked, in the place of the groups.
        pieces = jax.lax.all_to_all(dealt[name], axis, 1, 1)
        own[name] = jax.lax.collapse(jnp.moveaxis(pieces, 1, -2), -2)
    results = body(own, of_group.but(vocab_axis=None))
    return jax.tree.map(lambda result: restore(_stack_over_shards(result, 1, request)), results)


def _stack_over_shards(array: jax.Array, new_axis: int, request: Request) -> jax.Array:
    """An all-gather as a sum of disjoint parts. XLA combines sums on every platform."""
    axis = request.vocab_axis
    shape = [1] * (array.ndim + 1)
    shape[new_axis] = jax.lax.axis_size(axis)
    is_own = jax.lax.broadcasted_iota(jnp.int32, shape, new_axis) == jax.lax.axis_index(axis)
    return jax.lax.psum(jnp.where(is_own, jnp.expand_dims(array, new_axis), 0), axis)
