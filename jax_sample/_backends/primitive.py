"""The one primitive behind every public function."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from .._math import derivatives, edits, elementwise, score_twins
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
    return score(jax.lax.stop_gradient(operands), request)


def score(operands: Arrays, request: Request) -> Arrays:
    """The same with derivatives, for a request that draws nothing."""
    arrays = vary_alike(list(operands.values()))
    results = sample_p.bind(*arrays, names=tuple(operands), request=request)
    return dict(zip(request.results, results, strict=True))


def for_derivatives(operands: Arrays, request: Request) -> Request:
    """A request that also has the results which the derivatives of its own ones need."""
    needs = {"top_logprobs": "top_tokens", "mean_logprob": "num_finite"}
    needed = [needs[name] for name in request.results if name in needs]
    # The derivatives of edited logits come from a copy, which gets statistics of its own.
    statistics = ("row_max",) if edits.are_in(operands) else elementwise.statistics_of(request)
    results = (*statistics, *request.results, *needed)
    return request.but(results=tuple(dict.fromkeys(results)))


def _differentiate(primals: Any, tangents: Any, *, names: tuple[str, ...], request: Request) -> Any:
    operands = dict(zip(names, primals, strict=True))
    complete = for_derivatives(operands, request)
    changes = derivatives.nonzero(dict(zip(names, tangents, strict=True)))
    results = score(operands, complete)
    twin = functools.partial(score_twins.twin, score, complete)
    found = derivatives.of_twin(twin, operands, changes, results)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    return [results[n] for n in request.results], [(zeros | found)[n] for n in request.results]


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
    mapped = [name for name, at in zip(names, mapped_at, strict=True) if at is not None]
    if mapped == ["scored_tokens"] and axis.size != 0:
        return _batch_tokens(dict(zip(names, operands, strict=True)), mapped_at, request)
    operands = [
        operand[None] if at is None else jnp.moveaxis(operand, at, 0)
        for operand, at in zip(operands, mapped_at, strict=True)
    ]
    noise = request.noise.along(at + 1 for at in request.noise.axes)
    request = request.but(batch=(axis.size, *request.batch), noise=noise)
    return sample_p.bind(*operands, names=names, request=request), [0] * len(request.results)


def _batch_tokens(operands: Arrays, mapped_at: Any, request: Request) -> tuple[Any, Any]:
    """Makes all the tokens one list, so that neither pass goes over their row more than once."""
    rank = len(request.batch)
    tokens = jnp.moveaxis(operands["scored_tokens"], max(at or 0 for at in mapped_at), rank)
    listed = jax.lax.collapse(tokens, rank)
    results = score(operands | {"scored_tokens": listed}, request.but(num_scored=listed.shape[-1]))
    of_tokens = [name for name in results if RESULTS[name].width == "num_scored"]
    results |= {n: results[n].reshape(*request.batch, *tokens.shape[rank:]) for n in of_tokens}
    return list(results.values()), [rank if name in of_tokens else None for name in results]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the results that nothing reads, since a back end does less without each."""
    equation: JaxprEqn = rest[-1]  # jax 0.12 passes the live inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    names, request = equation.params["names"], equation.params["request"]
    read = {request.results[0], *itertools.compress(request.results, used)}
    read |= {"path"}  # It changes what the other results mean.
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
ad.primitive_jvps[sample_p] = _differentiate
batching.fancy_primitive_batchers[sample_p] = _batch
partial_eval.dce_rules[sample_p] = _drop_unused
mlir.register_lowering(sample_p, functools.partial(lower, platform=None))
for _platform in NATIVE_PLATFORMS:
    mlir.register_lowering(
        sample_p, functools.partial(lower, platform=_platform), platform=_platform
    )
