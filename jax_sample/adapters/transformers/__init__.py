"""Samples as a model's `generation_config.json` says, without importing transformers or torch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ... import Logits, Penalties, filter_logits, sample
from . import _config, _entropy_filters, _history
from ._config import Settings

__all__ = ["Sampler"]


@dataclasses.dataclass(frozen=True, init=False)
class Sampler:
    """Draws the next token as transformers' `generate` would, but for ties and the tolerance.

    Samplers with equal settings are equal, so one can be a static argument of `jax.jit`.

    Args:
        config: the dict in a `generation_config.json`, or a `GenerationConfig`. A field that is
            missing or null has transformers' default: greedy, and `top_k` 50 under `do_sample`.
        **overrides: fields that replace the config's. Here None is off, as in `generate`.

    Raises:
        ValueError: if a field is invalid, or would change the draw and is not honoured.
    """

    _settings: Settings

    def __init__(self, config: Any = None, **overrides: Any) -> None:
        object.__setattr__(self, "_settings", _config.read(config, overrides))

    def __call__(
        self,
        key: ArrayLike,
        logits: ArrayLike | Logits,
        prompt_tokens: ArrayLike | None,
        output_tokens: ArrayLike | None,
    ) -> jax.Array:
        """An int32 token for each row of `logits[..., V]`, or -1 if the row is invalid.

        Each list of tokens has the batch's axes and one more, or is shared by all rows. -1
        anywhere in it is skipped, so a buffer of fixed length serves a whole generation.
        """
        return _sample(self._settings, key, *_checked(logits, prompt_tokens, output_tokens))

    def filter_logits(
        self,
        logits: ArrayLike | Logits,
        prompt_tokens: ArrayLike | None,
        output_tokens: ArrayLike | None,
    ) -> jax.Array:
        """The float32 logits that the call draws from. A greedy sampler keeps only one token."""
        return _filter_logits(self._settings, *_checked(logits, prompt_tokens, output_tokens))


def _checked(logits: Any, prompt: Any, output: Any) -> tuple[Logits, jax.Array, jax.Array]:
    logits = logits if isinstance(logits, Logits) else Logits(logits)
    if not getattr(logits.values, "shape", ()):
        raise TypeError("logits must be a JAX or NumPy array of shape [..., V], or a Logits")
    batch = jnp.shape(logits.values)[:-1]
    return (
        logits,
        _history.checked("prompt_tokens", prompt, batch),
        _history.checked("output_tokens", output, batch),
    )


@jax.jit(static_argnums=0)
def _sample(settings: Settings, key: ArrayLike, logits: Logits, *history: jax.Array) -> jax.Array:
    edited = _edited(settings, logits, *history)
    return sample(key, edited, **_filters(settings, edited))


@jax.jit(static_argnums=0)
def _filter_logits(settings: Settings, logits: Logits, *history: jax.Array) -> jax.Array:
    edited = _edited(settings, logits, *history)
    return filter_logits(edited, **_filters(settings, edited))


def _edited(settings: Settings, logits: Logits, *history: jax.Array) -> Logits:
    """transformers bans tokens after its penalty, but no penalty moves -inf, so one bias serves."""
    prompt, output = _history.for_each_row(history, jnp.asarray(logits.values))
    edits: dict[str, Any] = {}
    if bias := _history.bias(settings, prompt, output):
        edits["bias"] = bias
    if settings.repetition_penalty != 1:
        edits["penalties"] = Penalties(output, prompt, repetition=settings.repetition_penalty)
    if edits and (logits.bias is not None or logits.penalties is not None):
        logits = Logits(logits.array())  # The caller's own edits come first.
    return dataclasses.replace(logits, **edits)


def _filters(settings: Settings, logits: Logits) -> dict[str, Any]:
    """The keywords under which `sample` keeps the tokens that transformers does."""
    names = ("temperature", "top_k", "top_p", "min_p")
    filters = {name: getattr(settings, name) for name in names}
    if settings.top_h is not None:
        filters["top_k"] = _entropy_filters.top_h_count(settings, logits)
    if settings.typical_p < 1 or settings.epsilon_cutoff or settings.eta_cutoff:
        kept = _entropy_filters.bitmask(settings, logits, filters)
        return {"temperature": settings.temperature, "bitmask": kept}
    return filters
