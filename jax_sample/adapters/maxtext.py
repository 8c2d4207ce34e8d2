"""Replacements for MaxText's sampling functions, with their signatures. Call `install()`."""

from typing import Any

import jax

from .. import log_prob, sample
from ._common import replace_functions, valid_tokens

__all__ = ["install", "log_prob_of_chosen_token", "sampling"]

# MaxText passes every setting to every algorithm, with placeholders such as -1 in the unused ones.
_FILTERS = {
    "greedy": (),
    "weighted": (),
    "nucleus": ("top_p",),
    "topk": ("top_k",),
    "composite": ("top_k", "top_p"),
}


def install() -> None:
    """Replaces the functions that every prefill and decoding step of `MaxEngine` calls."""
    from maxtext.inference import inference_utils

    functions = {"sampling": sampling, "log_prob_of_chosen_token": log_prob_of_chosen_token}
    replace_functions({inference_utils: functions})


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


def log_prob_of_chosen_token(logits: jax.Array, chosen_index: jax.Array) -> jax.Array:
    """The `"raw"` log-probability, in the logits' type as MaxText's is. A bad row gives NaN."""
    return log_prob(logits, chosen_index, kind="raw").astype(logits.dtype)
