"""What one shard of a split vocabulary exchanges with the others."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ..._spec.arrays import Arrays, only, without
from ..._spec.request import Request
from ..._spec.table import LOGITS
from .. import batches
from .mesh import Body

Tree = TypeVar("Tree")

_OPTIONAL = ("num_kept", "entropy", "top_logits", "top_tokens")


def gather(partial: Arrays, request: Request, optional: Iterable[str] = _OPTIONAL) -> Arrays:
    """Every shard's partial, stacked along a new first axis. It has no gradient.

    The fields travel as one array of int32. The `optional` ones go apart, so that they can be
    dropped if nothing reads them. XLA combines those that remain into the same collective.
    """
    apart = only(partial, *optional)
    gathered = {}
    for group in (without(partial, *apart), *({name: apart[name]} for name in apart)):
        bits = [jax.lax.bitcast_convert_type(array, jnp.int32) for array in group.values()]
        stacked = _stack_over_shards(jnp.concatenate(bits, -1), 0, request)
        fields = jax.lax.split(stacked, [array.shape[-1] for array in bits], stacked.ndim - 1)
        for name, field in zip(group, fields, strict=True):
            gathered[name] = jax.lax.bitcast_convert_type(field, group[name].dtype)
    return gathered


def with_whole_rows(body: Body[Tree], operands: Arrays, request: Request) -> Tree:
    """Turns a split vocabulary into a split batch, runs `body` on that, and shares its results.

    Each shard sends a row's tokens to one other only, so it receives no more than it held.
    """
    axis: Any = request.vocab_axis
    dealt, of_group, restore = batches.deal_rows(operands, request, jax.lax.axis_size(axis))
    own = batches.one_group(dealt, jax.lax.axis_index(axis))
    for name in only(dealt, *LOGITS):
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
