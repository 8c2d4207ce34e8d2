"""Finds a model's head in the program that its call traces to.

tunix's models keep their heads under several names, cast them in several ways, and may have had
LoRA or quantization put into their call alone. Only the program says what the logits really are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from ... import Logits


def with_unstored_logits(call: Callable[[], tuple[jax.Array, Any]]) -> tuple[Logits, Any] | None:
    """The call's two results, if the first is `hidden[B, T, D] @ head`, cast or capped at most."""
    program, (_, rest) = jax.make_jaxpr(call, return_shape=True)()
    makers = {id(result): step for step in program.jaxpr.eqns for result in step.outvars}

    def inputs(value: Any, primitive: str) -> list[Any]:
        step = makers.get(id(value))
        return step.invars if step and step.primitive.name == primitive else []

    def before_casts(value: Any) -> Any:
        while value.aval.dtype == jnp.float32 and (cast := inputs(value, "convert_element_type")):
            (value,) = cast
        return value

    logits, cap = before_casts(program.jaxpr.outvars[0]), None
    match inputs(logits, "mul"):
        case [capped, Literal(val=factor)] if factor > 0 and (tanh := inputs(capped, "tanh")):
            match inputs(tanh[0], "div"):
                case [uncapped, Literal(val=divisor)] if divisor == factor:
                    logits, cap = before_casts(uncapped), float(factor)
    if not inputs(logits, "dot_general") or not _is_plain_matmul(makers[id(logits)]):
        return None
    hidden, head = inputs(logits, "dot_general")
    name, weights = "head", head
    if (table := inputs(head, "transpose")) and makers[id(head)].params["permutation"] == (1, 0):
        name, (weights,) = "embedding", table
    # Nothing then reads the product, so it is never compiled.
    shortened = program.jaxpr.replace(outvars=[hidden, weights, *program.jaxpr.outvars[1:]])
    hidden, weights, *leaves = jax.core.eval_jaxpr(shortened, program.consts)
    unstored = Logits(hidden, **{name: weights}, dtype=logits.aval.dtype, soft_cap=cap)
    return unstored, jax.tree.unflatten(jax.tree.structure(rest), leaves)


def _is_plain_matmul(step: Any) -> bool:
    plain = jax.make_jaxpr(lambda: jnp.ones((2, 2, 2)) @ jnp.ones((2, 2)))().eqns[-1]
    same = all(step.params[x] == plain.params[x] for x in ("dimension_numbers", "precision"))
    return same and [x.aval.ndim for x in step.invars] == [3, 2]
