"""`Logits`: logits that are never stored in their final form."""

import dataclasses
import itertools
import json
from typing import Any

import jax

from .._math import derivatives, edits, elementwise, heads
from .._spec.arrays import Arrays
from .._spec.request import Request
from .arguments.call import Call
from .arguments.convert import compiled
from .arguments.fields import LogitsFields


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Logits(LogitsFields):
    """A pytree that describes logits, for any function that takes them to compute as it goes.

    `f(logits)` is `f(logits.array())` within the tolerance, and "fused" draws and scores without
    that float32 copy. `kind="raw"` alone differs: its log-probabilities, ranks, entropy and top
    tokens see the model's part, and ignore `allowed`, `bias` and `penalties`.
    The steps are taken in the order below, and gradients flow to every float array.

    Args:
        values: the logits `[..., V]` or, with a head, the hidden state `[..., D]`.
        head: `[D, V]`. The logits are `values @ head`, summed in float32.
        embedding: `[V, D]`, in place of `head=embedding.T`, with no transposed copy.
        head_bias: `[V]`, added to that product in float32.
        dtype: what the product is rounded to. None is the type that `@` gives.
        soft_cap: a positive Python number c. A logit x becomes `c * tanh(x / c)`; -inf stays.
        vocab_size: a Python integer. Tokens from there on are padding, and count as -inf.
        allowed: integers `[S]` or `[..., S]`. All other tokens become -inf. An entry outside
            `[0, V)` is padding, and a row that lists no token is not restricted.
        bias: `(tokens, values)`, each `[M]` or `[..., M]`. Each value is added to its token's
            logit. Repeats add up, and -inf bans a token whatever its logit.
        penalties: a `Penalties`.
    """

    def array(self) -> jax.Array:
        """The logits in their final form, as float32 `[..., V]`."""
        return _array(Call.of(self, implementation=None).asking())


@compiled
def _array(operands: Arrays, request: Request) -> jax.Array:
    stored = edits.applied(heads.applied(operands, request), request)
    return derivatives.where_finite(elementwise.final_logits(*stored))


def _from_stored(aux_data: Any, children: Any) -> Logits:
    """A stored program has no children for the fields that came after it."""
    fields = {field.name: field.metadata.get("static") for field in dataclasses.fields(Logits)}
    given = itertools.zip_longest([name for name in fields if not fields[name]], children)
    return Logits(**dict(given), **dict(zip(filter(fields.get, fields), aux_data, strict=True)))


jax.export.register_pytree_node_serialization(
    Logits,
    serialized_name="jax_sample.Logits",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    from_children=_from_stored,
)
