"""A sampler for `keras_hub`, on Keras's JAX back end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import keras
import keras_hub

from .. import sample
from ._common import check_settings, valid_tokens

__all__ = ["Sampler"]


@dataclasses.dataclass(frozen=True)
class _Unnormalised:
    """Logits, in a type that nothing can mistake for the probabilities that they stand in for."""

    logits: jax.Array


@keras.saving.register_keras_serializable(package="jax_sample")
class Sampler(keras_hub.samplers.Sampler):
    """For `causal_lm.compile(sampler=...)`. The settings are `jax_sample.sample`'s.

    `seed` is as in keras_hub's own samplers: each call of `generate` draws further on from it.
    A row with a NaN, or with no logit above -inf, gives token 0.
    """

    def __init__(
        self,
        temperature: float | None = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise RuntimeError(
                f"Keras runs on {backend}, and this sampler needs JAX. "
                "Set KERAS_BACKEND=jax before keras is imported."
            )
        check_settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        super().__init__(temperature=temperature)
        self.top_k, self.top_p, self.min_p, self.seed = top_k, top_p, min_p, seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def compute_probabilities(self, logits: jax.Array) -> _Unnormalised:
        """Skips the softmax. The loop hands this result straight to `get_next_token`."""
        return _Unnormalised(logits)

    def get_next_token(self, probabilities: _Unnormalised | jax.Array) -> jax.Array:
        """Also takes real probabilities, which by Keras's convention have had their temperature."""
        if isinstance(probabilities, _Unnormalised):
            logits, temperature = probabilities.logits, self.temperature
        else:
            logits, temperature = jnp.log(probabilities), 0 if self.temperature == 0 else 1
        # Keras's seeds have two words, whatever JAX's default kind of key is.
        key = jax.random.wrap_key_data(self.seed_generator.next(), impl="threefry2x32")
        filters: dict[str, Any] = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        return valid_tokens(sample(key, logits, temperature=temperature, **filters))

    def get_config(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p", "seed")
        return {name: getattr(self, name) for name in names}
