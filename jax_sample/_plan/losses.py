"""`sum_loss`. A scalar's cotangent only scales its gradient, so the forward pass can make that."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from .._math import axes, derivatives, heads, transposes
from .._spec.arrays import Arrays, only, without
from .._spec.request import Shape
from .._spec.tuning import Tuning
from . import sliced_heads
from .sharding import summed_rows
from .sharding.batch_specs import explicit_batch_spec
from .sliced_heads import SlicedHeads
from .slices import MOST_ROWS, Slices

# The function's result that is summed. Its others are `aux`.
LOSSES = "losses"


def solve(passes: SlicedHeads, arrays: Arrays) -> tuple[jax.Array, Arrays]:
    """The sum over all devices' rows, and `aux`."""
    if math.prod(passes.batch) == 0:
        types = axes.types_of(lambda x: passes.function(x, (1,)), _one_row(passes, arrays))
        aux = without(types, LOSSES)
        return jnp.float32(0), {n: axes.zeros(passes.batch, x) for n, x in aux.items()}
    mesh, vocab_axes = axes.mesh_of(*arrays.values()), None
    if mesh.auto_axes and sliced_heads.pay(passes.batch, Tuning()):
        # Nothing but the loss tells which automatic axis splits the vocabulary.
        traced = jax.make_jaxpr(passes.function, static_argnums=1)(_one_row(passes, arrays), (1,))
        vocab_axes = tuple(name for name in mesh.auto_axes if name in _summed_axes(traced.jaxpr))

    spec = explicit_batch_spec(without(arrays, *passes.whole).values(), len(passes.batch))
    row_axes = {name for names in spec for name in axes.names_in(names)}

    def on_device(own: Arrays, batch: Shape) -> tuple[jax.Array, Arrays]:
        return _solve(dataclasses.replace(passes, batch=batch), own, row_axes)

    vocabularies = heads.vocabulary_axes(arrays, passes.requests)
    return summed_rows.run(on_device, arrays, passes.batch, passes.whole, vocabularies, vocab_axes)


def _one_row(passes: SlicedHeads, arrays: Arrays) -> Arrays:
    rank = len(passes.batch)
    rows = without(arrays, *passes.whole)
    ones = {name: axes.zeros((1,) * rank, x, rank) for name, x in rows.items()}
    return dataclasses.replace(passes, batch=(1,) * rank).example(arrays | ones, 1)


def _solve(
    passes: SlicedHeads, arrays: Arrays, row_axes: set[Hashable]
) -> tuple[jax.Array, Arrays]:
    arrays = passes.vary_with_rows(arrays)
    slices = passes.slices(arrays, moving=arrays)
    passes, closure, untyped_axes = _with_explicit_closure(passes, arrays, slices)

    @jax.custom_jvp
    def run(arrays: Arrays) -> tuple[jax.Array, Arrays]:
        results = passes.forward(arrays, slices)
        return results.pop(LOSSES).sum(), transposes.mapped_like_tangents(results)

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def differentiate(primals: Any, tangents: Any) -> Any:
        (given,), changes = primals, derivatives.nonzero(*tangents)
        for array in only(changes, *closure).values():
            if any(row_axes.intersection(axes.names_in(x)) for x in axes.explicit_spec(array)):
                raise ValueError(
                    f"loss closes over {jax.typeof(array)}, which an axis of the rows splits. "
                    "Gather it with jax.reshard before sum_loss, so that no slice has to"
                )
        # JAX sums the gradient of what the loss closes over among the devices of a `shard_map`
        # that share it. Each one's total may yet get its own weight, so that waits for a later
        # pass.
        of_rows = axes.varying(*without(given, *passes.whole, MOST_ROWS).values())
        later = {n: x for n, x in only(changes, *closure).items() if of_rows - axes.varying(x)}
        now = without(changes, *later)
        ones = {LOSSES: jnp.ones((1,) * len(passes.batch), jnp.float32)}
        aux, gradients = passes.backward(given, slices, ones, list(now))
        losses = aux.pop(LOSSES)
        total = losses.sum()
        change = sum(_dot(gradients[name], x, total) for name, x in now.items())
        if later:
            exchanging = dataclasses.replace(passes, exchanges=True)
            change += exchanging.tangents(given, later, {LOSSES: losses}, slices)[LOSSES].sum()
        # Without types, the transpose of the loss's own sum counts each shard's loss once more.
        change = jax.lax.pmean(change, untyped_axes)
        floats = transposes.floats_of(aux := transposes.mapped_like_tangents(aux))
        refused = transposes.refusal(_NO_GRADIENT, change, floats) if floats else {}
        return (total, aux), (change, derivatives.or_zeros(refused, aux))

    return run(arrays | closure)


_NO_GRADIENT = (
    "sum_loss's aux is for logging, and has no derivative. Add that term to the losses, or pass it "
    "through jax.lax.stop_gradient"
)


def _dot(gradient: jax.Array, change: jax.Array, total: jax.Array) -> jax.Array:
    """One array's part of the total's tangent, summed over the shards that share the total."""
    part = (gradient.astype(jnp.float32) * change.astype(jnp.float32)).sum()
    part = axes.vary_over(axes.varying(total), part)
    return jax.lax.psum(part, tuple(sorted(axes.varying(part) - axes.varying(total), key=str)))


def _with_explicit_closure(
    passes: SlicedHeads, arrays: Arrays, slices: Slices
) -> tuple[SlicedHeads, Arrays, tuple[Hashable, ...]]:
    """Turns what the loss closes over into arrays of the passes, so that it can have a gradient.

    It also returns the axes with no types over which the loss sums.
    """
    traced = {}
    closure: Arrays = {}
    for length in slices.lengths(arrays.get("where")):
        function = functools.partial(lambda n, x: passes.function(x, (n,)), length)
        example = passes.example(arrays, length)
        program, results = jax.make_jaxpr(function, return_shape=True)(example)
        own = {f"closure {length} {at}": x for at, x in enumerate(program.consts)}
        traced[length] = program.jaxpr, list(own), sorted(example), sorted(results)
        closure |= own

    def evaluate(given: Arrays, batch: Shape) -> Arrays:
        jaxpr, constants, inputs, outputs = traced[batch[0]]
        found = jax.core.eval_jaxpr(
            jaxpr, [given[n] for n in constants], *(given[n] for n in inputs)
        )
        return dict(zip(outputs, found, strict=True))

    summed = dict.fromkeys(_summed_axes(program.jaxpr))
    untyped = tuple(name for name in summed if axes.is_bound(name) and not axes.has_types(name))
    explicit = dataclasses.replace(passes, function=evaluate, whole=passes.whole | set(closure))
    return explicit, closure, untyped


def _summed_axes(jaxpr: Any) -> list[Hashable]:
    """The named axes of the program's sums. In a loss, those are the axes of a split vocabulary."""
    names = []
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("psum"):
            names += [name for name in equation.params["axes"] if not isinstance(name, int)]
        for inner in jaxprs_in_params(equation.params):
            names += _summed_axes(inner)
    return names
