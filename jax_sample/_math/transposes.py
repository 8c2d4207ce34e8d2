"""Tangents whose transpose is not the one that JAX would derive.

`jax.custom_vjp` has no forward mode, and `linear_call` does not work under `vmap`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from .._spec.arrays import Arrays

Push = Callable[[Any, Arrays], Arrays]

_linear_p = Primitive("jax_sample_linear")
_linear_p.multiple_results = True


def linear(push: Push, pull: Push, constants: Any, tangents: Arrays, like: Arrays) -> Arrays:
    """`push(constants, tangents)`, a linear map whose transpose is `pull(constants, cotangents)`.

    The results have the types of `like`. `pull` gets only the cotangents that are not zero. Neither
    function may close over a traced array, and each is traced only if it is needed.
    """
    leaves, tree = jax.tree.flatten(constants)

    def flat_push(leaves: Any, given: Any) -> list[jax.Array]:
        pushed = push(jax.tree.unflatten(tree, leaves), dict(zip(tangents, given, strict=True)))
        return [pushed[name] for name in like]

    def flat_pull(leaves: Any, given: Any) -> list[jax.Array]:
        cotangents = {name: x for name, x in zip(like, given, strict=True) if x is not None}
        pulled = pull(jax.tree.unflatten(tree, leaves), cotangents)
        return [pulled[name] for name in tangents]

    types = tuple(jax.typeof(array) for array in like.values())
    results = _linear_p.bind(
        *leaves, *tangents.values(), push=flat_push, pull=flat_pull, split=len(leaves), types=types
    )
    return dict(zip(like, results, strict=True))


def mapped_like_tangents(results: Arrays) -> Arrays:
    """The same results. Under `vmap` the floats all have its axis, as those of `linear` do.

    A `custom_jvp` fails if `vmap` gives its axis to a tangent and not to the result.
    """

    def same(_: Any, arrays: Arrays) -> Arrays:
        return arrays

    # They go one by one, so that each can still be dropped if nothing reads it.
    own = ({name: x} for name, x in floats_of(results).items())
    return results | {n: x for one in own for n, x in linear(same, same, (), one, one).items()}


def floats_of(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def refusal(message: str, tangent: jax.Array, like: Arrays) -> Arrays:
    """Tangents that raise an error if they are used. They depend on `tangent`, to be reached."""

    def refuse(*_: Any) -> Arrays:
        raise TypeError(message)

    return linear(refuse, refuse, (), {"source": tangent}, like)


def _push(*arrays: Any, push: Any, split: int, **_: Any) -> list[jax.Array]:
    return push(arrays[:split], arrays[split:])


def _differentiate(primals: Any, tangents: Any, **parameters: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_push, **parameters), tuple(primals), tangents)


def _transpose(cotangents: Any, *arrays: Any, pull: Any, split: int, **_: Any) -> list[Any]:
    given = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    if all(x is None for x in given):
        return [None] * len(arrays)
    pulled = zip(arrays[split:], pull(arrays[:split], given), strict=True)
    return [None] * split + [x if ad.is_undefined_primal(array) else None for array, x in pulled]


def _batch(
    axis: Any, arrays: Any, mapped_at: Any, *, push: Any, pull: Any, split: int, types: Any
) -> Any:
    def mapped(function: Any) -> Any:
        in_axes = (tuple(mapped_at[:split]), 0)
        inner = jax.vmap(function, in_axes, axis_name=axis.name, axis_size=axis.size)
        return lambda constants, given: inner(tuple(constants), given)

    tangents = [
        jax.lax.broadcast(x, (axis.size,)) if at is None else jnp.moveaxis(x, at, 0)
        for x, at in zip(arrays[split:], mapped_at[split:], strict=True)
    ]
    types = tuple(_with_first_axis(axis.size, x) for x in types)
    results = _linear_p.bind(
        *arrays[:split], *tangents, push=mapped(push), pull=mapped(pull), split=split, types=types
    )
    return results, [0] * len(results)


def _with_first_axis(size: Any, of: Any) -> Any:
    sharding = of.sharding.update(spec=PartitionSpec(None, *of.sharding.spec))
    return of.update(shape=(size, *of.shape), sharding=sharding)


_linear_p.def_abstract_eval(lambda *_, types, **__: types)
_linear_p.def_impl(_push)
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_push))
