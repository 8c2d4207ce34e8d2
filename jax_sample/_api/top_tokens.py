"""`top_tokens`, for beam search and distillation."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backends import primitive
from .._math import edits, heads
from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.tuning import Implementation
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import compiled
from .logits import Logits


def top_tokens(
    logits: ArrayLike | Logits,
    n: int,
    *,
    bitmask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The first `n` tokens of each row, by logit and then by lower index, as int32 `[..., n]`.

    `n` is static, from 0 to V. The other arguments are `sample`'s. An invalid row is all -1.
    """
    call = Call.of(logits, implementation).with_filters(bitmask=bitmask)
    call = call.with_options(top_n=checks.static_integer("n", n, 0, call.vocab))
    return _top_tokens(call.asking())


@compiled
def _top_tokens(operands: Arrays, request: Request) -> jax.Array:
    if not request.top_n:
        return jnp.zeros((*request.batch, 0), jnp.int32)
    operands = heads.applied(operands, request)
    operands = edits.with_allowed_in_bitmask(operands, request)
    return primitive.solve(operands, request.but(results=("row_max", "top_tokens")))["top_tokens"]
