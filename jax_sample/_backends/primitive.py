"""The one primitive behind every public function."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from .._math.axes import vary_alike
from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.table import RESULTS, TOP_RESULTS
from .choice import NATIVE_PLATFORMS
from .lowering import lower

sample_p = Primitive("jax_sample")
sample_p.multiple_results = True


def solve(operands: Arrays, request: Request) -> Arrays:
    """Returns the results that `request` names. None of them carries a gradient.

    The first must be `token`, `row_max` or `num_accepted`, which give the batch's shape and show
    invalid rows.
    """
    arrays = vary_alike(jax.lax.stop_gradient(list(operands.values())))
    results = sample_p.bind(*arrays, names=tuple(operands), request=request)
    return dict(zip(request.results, results, strict=True))


def _abstract_eval(*operands: Any, names: tuple[str, ...], request: Request) -> list[Any]:
    logits = operands[names.index("logits")]
    sharding = logits.sharding.update(spec=PartitionSpec())
    return [
        logits.update(
            shape=request.shape_of(name),
            dtype=jnp.dtype(RESULTS[name].dtype),
            weak_type=False,
            sharding=sharding,
        )
        for name in request.results
    ]


_compiled_bind = jax.jit(sample_p.bind, static_argnames=("names", "request"))


def _evaluate(*operands: jax.Array, **parameters: Any) -> Any:
    # Each of these options can make `jit` run the primitive eagerly, which would call this again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled_bind(*operands, **parameters)


def _batch(
    axis: Any,
    operands: Sequence[jax.Array],
    mapped_at: Sequence[int | None],
    *,
    names: tuple[str, ...],
    request: Request,
) -> tuple[Any, list[int | None]]:
    """Adds a batch axis. An unmapped operand gets size 1 there, and is not copied."""
    if all(at is None for at in mapped_at):
        return sample_p.bind(*operands, names=names, request=request), [None] * len(request.results)
    operands = [
        operand[None] if at is None else jnp.moveaxis(operand, at, 0)
        for operand, at in zip(operands, mapped_at, strict=True)
    ]
    noise = request.noise.along(at + 1 for at in request.noise.axes)
    request = request.but(batch=(axis.size, *request.batch), noise=noise)
    return sample_p.bind(*operands, names=names, request=request), [0] * len(request.results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the results that nothing reads, since a back end does less without each."""
    equation: JaxprEqn = rest[-1]  # jax 0.12 passes the live inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    names, request = equation.params["names"], equation.params["request"]
    read = {request.results[0], *itertools.compress(request.results, used)}
    scores = bool(read & {"scored_logprobs", "scored_ranks"})
    needed = [scores or name != "scored_tokens" for name in names]
    stays = [name in read for name in request.results]
    smaller = request.but(
        results=tuple(itertools.compress(request.results, stays)),
        top_n=request.top_n if read.intersection(TOP_RESULTS) else 0,
    )
    return needed, equation.replace(
        invars=list(itertools.compress(equation.invars, needed)),
        outvars=list(itertools.compress(equation.outvars, stays)),
        params={"names": tuple(itertools.compress(names, needed)), "request": smaller},
    )


sample_p.def_abstract_eval(_abstract_eval)
sample_p.def_impl(_evaluate)
batching.fancy_primitive_batchers[sample_p] = _batch
partial_eval.dce_rules[sample_p] = _drop_unused
mlir.register_lowering(sample_p, functools.partial(lower, platform=None))
for _platform in NATIVE_PLATFORMS:
    mlir.register_lowering(
        sample_p, functools.partial(lower, platform=_platform), platform=_platform
    )
