"""A replacement for MaxText's `inference_utils.sampling`, with its signature.

Put it in place before the engine first runs:

    from jax_sample.adapters import maxtext as adapter
    from maxtext.inference import inference_utils

    inference_utils.sampling = adapter.sampling
"""

from typing import Any

import jax

from .. import sample
from ._common import valid_tokens

__all__ = ["sampling"]

# MaxText passes every setting to every algorithm, with placeholders such as -1 in the unused ones.
_FILTERS = {
    "greedy": (),
    "weighted": (),
    "nucleus": ("top_p",),
    "topk": ("top_k",),
    "composite": ("top_k", "top_p"),
}


def sampling(
    logits: jax.Array,
    rng: jax.Array,
    algorithm: str,
    topk: int = 0,
    nucleus_topp: float = 0,
    temperature: float | jax.Array = 1.0,
) -> jax.Array:
    """Draws from `[..., V]` in MaxText's order: top-k, top-p, and then the temperature.

    A row with a NaN, or with no logit above -inf, gives token 0.
    """
    if algorithm not in _FILTERS:
        raise ValueError(f"algorithm is {algorithm!r}; it must be one of {list(_FILTERS)}")
    given = {"top_k": topk, "top_p": nucleus_topp}
    filters: dict[str, Any] = {name: given[name] for name in _FILTERS[algorithm]}
    # These are MaxText's defaults and its errors. To `sample`, they would mean off and greedy.
    if "top_k" in filters and topk <= 0:
        raise ValueError(f"topk is {topk}; {algorithm!r} needs one above 0")
    if algorithm == "composite" and nucleus_topp <= 0:
        raise ValueError(f"nucleus_topp is {nucleus_topp}; 'composite' needs one above 0")
    if algorithm == "greedy":
        rng, temperature = jax.random.key(0), 0  # Its callers need not have a key.
    tokens = sample(rng, logits, temperature=temperature, temperature_last=True, **filters)
    return valid_tokens(tokens)
