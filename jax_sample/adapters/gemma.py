"""A sampling method for the `gemma` library."""

import dataclasses

import jax
from gemma import gm

from .. import sample
from ._common import check_settings, valid_tokens

__all__ = ["Sampling"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(gm.text.SamplingMethod):
    """For the `sampling` argument of `gm.text.Sampler` and `gm.text.ChatSampler`.

    The settings are `jax_sample.sample`'s, as Python numbers: gemma compiles its loop for each
    distinct method. A row with a NaN, or with every token forbidden, gives 0, the padding token.
    """

    temperature: float | None = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        check_settings(**dataclasses.asdict(self))

    def get_next_tokens(self, logits: jax.Array, rng: jax.Array) -> jax.Array:
        return valid_tokens(sample(rng, logits, **dataclasses.asdict(self)))
