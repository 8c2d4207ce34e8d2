"""Has tunix's trainers score from hidden states. tunix still prepares the call and pads the result.

Its functions get a stand-in for the model, whose logits are described and not stored. Where that
cannot be, or would not save memory, they get the model itself.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.rl import common

from ... import Logits
from .._common import library_function
from ._find_head import with_unstored_logits
from ._scores import finite_scores, vocab_axis

_own_per_token = library_function(common, "compute_per_token_logps")
_own_chunked = library_function(common, "compute_chunked_logps")
_own_for_dpo = library_function(common, "get_per_token_logps")

# The head's float32 gradient and a slice of the logits cost as much as the stored logits of a
# number of rows that grows with the model's width. Few rows are not sliced at all.
_LEAST_ROWS_A_FEATURE = 2
_LEAST_ROWS_A_FEATURE_IF_SPLIT = 3
_LEAST_ROWS = 1024


class _KeepStoredLogitsError(Exception):
    """Leaves tunix's function, while it is traced."""


class _StandIn(nnx.Module):
    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def transformer(self) -> Any:
        """tunix looks here for the keywords that the model takes."""
        return getattr(self.model, "transformer", self.model)

    def __call__(self, tokens: jax.Array, skip_lm_head: bool = False, **keywords: Any) -> Any:
        graph, state = nnx.split(self.model)

        def call() -> Any:
            model = nnx.merge(graph, state, copy=True)
            return model(tokens, **keywords)[0], nnx.state(model, nnx.Not(nnx.Param))

        if (found := with_unstored_logits(call)) is None:
            raise _KeepStoredLogitsError
        nnx.update(self.model, found[1])  # Dropout has moved its keys on.
        return _AllPositions(found[0]), None

    def compute_final_logits(self, logits: Logits) -> jax.Array:
        """tunix takes its way through chunks only for a model that has this."""
        return logits.array()


@dataclasses.dataclass
class _AllPositions:
    """Logits from which tunix can take the positions that it scores."""

    logits: Logits

    def __getitem__(self, index: Any) -> Logits:
        hidden = jnp.asarray(self.logits.values)[index]
        logits = dataclasses.replace(self.logits, values=hidden)
        *batch, features = hidden.shape
        sizes, split = jax.typeof(hidden).sharding.mesh.shape, vocab_axis(logits)
        rows = math.prod(batch) / math.prod(n for name, n in sizes.items() if name != split)
        a_feature = _LEAST_ROWS_A_FEATURE_IF_SPLIT if split else _LEAST_ROWS_A_FEATURE
        if rows < max(_LEAST_ROWS, a_feature * features):
            raise _KeepStoredLogitsError
        return logits


@jax.jit(
    static_argnames=(
        "pad_id",
        "eos_id",
        "stop_gradient",
        "return_entropy",
        "temperature",
        "chunk_size",
    )
)
@functools.wraps(_own_per_token, updated=())
def compute_per_token_logps(*arguments: Any, **keywords: Any) -> Any:
    given = inspect.signature(_own_per_token).bind(*arguments, **keywords).arguments
    if not given.get("chunk_size"):  # Chunks that the user chose may be smaller than our slices.
        graph, state = nnx.split(_StandIn(nnx.merge(given["graphdef"], given["state"])))
        with contextlib.suppress(_KeepStoredLogitsError):
            return _own_per_token(**given | {"graphdef": graph, "state": state, "chunk_size": 1})
    return _own_per_token(**given)


def compute_chunked_logps(
    model: Any,
    hidden_states: jax.Array | Logits,
    target_ids: jax.Array,
    temperature: float,
    chunk_size: int,
    return_entropy: bool,
) -> Any:
    if not isinstance(hidden_states, Logits):
        return _own_chunked(
            model, hidden_states, target_ids, temperature, chunk_size, return_entropy
        )
    axis = vocab_axis(hidden_states)
    scores = finite_scores(hidden_states, target_ids, temperature=temperature or 1, vocab_axis=axis)
    return scores if return_entropy else scores[0]


@nnx.jit(static_argnames="logits_to_keep")  # type: ignore[untyped-decorator]
def get_per_token_logps(
    model: Any,
    input_tokens: jax.Array,
    positions: jax.Array,
    attn_mask: jax.Array,
    logits_to_keep: int,
    images: jax.Array | None = None,
) -> Any:
    others = input_tokens, positions, attn_mask, logits_to_keep, images
    with contextlib.suppress(_KeepStoredLogitsError):
        return _own_for_dpo(_StandIn(model), *others)
    return _own_for_dpo(model, *others)
