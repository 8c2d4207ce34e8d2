"""Scores tokens on `hidden @ head`, whose logits never exist whole in either pass.

It goes through slices of the vocabulary, so that each slice of the head's gradient is written once.
A cut needs a row whole and edits need it stored, so those go through slices of the rows instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..._backends import primitive
from ..._math import edits, heads, partials
from ..._math.axes import vary_alike
from ..._math.columns import Columns, whole_vocab
from ..._spec.arrays import Arrays, without
from ..._spec.request import Request
from .. import batches
from ..sharding import shards
from . import gradient, stored

State = TypeVar("State")

# A slice of the vocabulary is this share of it, unless that is narrower or wider than suits a
# matmul. Each slice adds to the hidden states' gradient, so fewer are faster but take more memory.
_SLICES = 12
_LEAST_WIDTH, _MOST_WIDTH = 128, 16384
_ROW_SLICES = 16
# A slice takes equally from up to this many stretches of the vocabulary. If XLA has split the head
# over a number of devices that divides it, every slice is then split over them too.
_MOST_RUNS = 64


def solve(operands: Arrays, request: Request) -> Arrays:
    if request.kind == "filtered" or edits.are_in(operands):
        return _solve_in_slices_of_rows(operands, request)
    others = without(operands, "logits", "head")
    # Under shard_map, the transpose of this sums each gradient over the devices that share it.
    hidden, head, *_ = vary_alike([operands["logits"], operands["head"], *others.values()])
    return _solve(request, hidden, head, others)


def _solve_in_slices_of_rows(operands: Arrays, request: Request) -> Arrays:
    of_rows = without(operands, "head")
    dealt, of_slice, restore = batches.deal_rows(of_rows, request, _ROW_SLICES)

    @jax.checkpoint
    def solve_slice(number: jax.Array) -> Arrays:
        own = batches.one_group(dealt, number) | {"head": operands["head"]}
        return stored.solve(heads.applied(own, request), of_slice)

    results = jax.lax.map(solve_slice, jnp.arange(_ROW_SLICES))
    return {name: restore(result.swapaxes(0, 1)) for name, result in results.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _solve(request: Request, hidden: jax.Array, head: jax.Array, others: Arrays) -> Arrays:
    def with_logits(weights: jax.Array) -> Arrays:
        return others | {"logits": heads.project(hidden, weights, request)}

    def partial_of_slice(weights: jax.Array, columns: Columns) -> Arrays:
        return partials.of_part(primitive.solve, with_logits(weights), request, columns)

    merge = functools.partial(partials.merged, operands=others, request=request)
    whole = merge(_map_slices(partial_of_slice, head, request))
    if request.vocab_axis is not None:
        whole = merge(shards.gather(whole, request))

    # Ranks take a second pass, since a token's logit is known only after its own slice.
    def count_in_slice(weights: jax.Array, columns: Columns) -> Arrays:
        given = whole["scored_logits"]
        return {
            "count": partials.count_before_scored(with_logits(weights), request, columns, given)
        }

    if "scored_ranks" in request.results:
        counts = _map_slices(count_in_slice, head, request)["count"]
        whole["count_before"] = shards.total(counts.sum(0, dtype=jnp.int32), request)
    return partials.as_results(whole, others, request, whole_vocab({"logits": head}, request))


def _forward(request: Request, *primals: Any) -> tuple[Arrays, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    results = _solve(request, *inputs)
    return results, (*inputs, results)


def _backward(request: Request, saved: Any, cotangents: Arrays) -> tuple[Any, ...]:
    hidden, head, others, results = saved
    common = jnp.promote_types(hidden.dtype, head.dtype)
    batch_axes = tuple(range(hidden.ndim - 1))
    cotangents = {name: x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}

    def add_slice(gradients: Any, weights: jax.Array, columns: Columns, start: Any) -> Any:
        def loss(logits: jax.Array) -> Any:
            terms = gradient.stand_ins(others | {"logits": logits}, request, columns, results)
            return sum(((terms[n] * cotangents[n]).sum() for n in terms if n in cotangents), 0.0)

        # Both matmuls take their operands in the type of the forward one.
        of_logits = jax.grad(loss)(heads.project(hidden, weights, request)).astype(common)
        of_logits = jax.lax.optimization_barrier(of_logits)
        of_weights = jnp.tensordot(hidden.astype(common), of_logits, (batch_axes, batch_axes))
        of_weights = of_weights.astype(head.dtype).reshape(len(head), columns.runs, columns.length)
        of_hidden = jnp.tensordot(
            of_logits, weights.astype(common), (-1, -1), preferred_element_type=jnp.float32
        )
        of_head = jax.lax.dynamic_update_slice_in_dim(gradients[1], of_weights, start, 2)
        return (gradients[0] + of_hidden, of_head), None

    zeros = jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(_in_runs(head, request))
    (of_hidden, of_head), _ = _scan_slices(add_slice, zeros, head, request)
    return of_hidden.astype(hidden.dtype), of_head.reshape(head.shape), None


_solve.defvjp(_forward, _backward, symbolic_zeros=True)


def _in_runs(head: jax.Array, request: Request) -> jax.Array:
    """The head as `[D, runs, V / runs]`. A slice is a range of the last axis."""
    features, vocab = head.shape
    runs = math.gcd(vocab, _MOST_RUNS) if request.xla_may_split_rows else 1
    return head.reshape(features, runs, vocab // runs)


def _scan_slices(
    step: Callable[[State, jax.Array, Columns, Any], tuple[State, Any]],
    state: State,
    head: jax.Array,
    request: Request,
) -> tuple[State, list[Any]]:
    """`lax.scan` of `step(state, weights[D, width], columns, start)`, with a narrower last slice.

    Returns the last state, and the stacked outputs of the full slices and of the narrower one.
    """
    in_runs, vocab = _in_runs(head, request), head.shape[1]
    _, runs, stride = in_runs.shape
    width = min(math.ceil(vocab / _SLICES / _LEAST_WIDTH) * _LEAST_WIDTH, _MOST_WIDTH)
    first_token = Columns.own(vocab, request).first

    def on_slice(length: int, state: State, start: jax.Array) -> tuple[State, Any]:
        weights = jax.lax.collapse(jax.lax.dynamic_slice_in_dim(in_runs, start, length, 2), 1)
        return step(state, weights, Columns(first_token + start, length, runs, stride), start)

    full = width // runs
    end_of_full, outputs = stride - stride % full, []
    for begin, end, length in ((0, end_of_full, full), (end_of_full, stride, stride % full)):
        if begin < end:
            starts = jnp.arange(begin, end, length, dtype=jnp.int32)
            state, output = jax.lax.scan(functools.partial(on_slice, length), state, starts)
            outputs.append(output)
    return state, outputs


def _map_slices(
    function: Callable[[jax.Array, Columns], Arrays], head: jax.Array, request: Request
) -> Arrays:
    """Every slice's arrays, stacked along a first axis."""

    def step(_: None, weights: jax.Array, columns: Columns, start: Any) -> tuple[None, Arrays]:
        return None, function(weights, columns)

    return partials.concatenated(_scan_slices(step, None, head, request)[1])
