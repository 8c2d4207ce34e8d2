"""Elementwise steps of the rule in plain JAX: the bitmask, the settings, z and a cut's mask."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ._arguments.table import OPERANDS, TINY
from ._request import Arrays, Request

_FLOAT32 = jnp.finfo(jnp.float32)


class Settings(NamedTuple):
    """Each is a scalar, or `[*batch, 1]` with axes that are full or 1."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    random_val: jax.Array

    @classmethod
    def of(cls, operands: Arrays) -> "Settings":
        def given_or_default(name: str) -> jax.Array:
            if name in operands:
                return operands[name][..., None]
            return jnp.array(OPERANDS[name].default, OPERANDS[name].dtype)

        return cls(*map(given_or_default, cls._fields))

    @property
    def valid(self) -> jax.Array:
        valid = jnp.array(True)
        for name, value in self._asdict().items():
            valid &= OPERANDS[name].admits(value)
        return valid

    @property
    def greedy(self) -> jax.Array:
        return (self.temperature < TINY) | (self.top_p < TINY) | (self.random_val < TINY)

    @property
    def draw_temperature(self) -> jax.Array:
        return jnp.where(self.temperature >= TINY, self.temperature, 1)

    def report_temperature(self, request: Request) -> jax.Array:
        return jnp.float32(1) if request.kind == "raw" else self.draw_temperature


def token_indices(logits: jax.Array) -> jax.Array:
    shape = (1,) * (logits.ndim - 1) + logits.shape[-1:]
    return jax.lax.broadcasted_iota(jnp.int32, shape, logits.ndim - 1)


def allowed_logits(operands: Arrays, first_token: Any = 0) -> jax.Array:
    """The logits in float32 or float64, with -inf for what the bitmask forbids."""
    logits = operands["logits"]
    logits = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    if "bitmask" not in operands:
        return logits
    token = jnp.arange(logits.shape[-1], dtype=jnp.int32) + first_token
    # One word of zeros stands for all those past the end.
    words = jnp.pad(operands["bitmask"], [(0, 0)] * (logits.ndim - 1) + [(0, 1)])
    word = jnp.take(words, token // 32, axis=-1, mode="clip")
    allowed = word >> jnp.broadcast_to(token % 32, word.shape) & 1
    return jnp.where(allowed == 1, logits, -jnp.inf)


def scaled(logits: jax.Array, row_max: jax.Array, temperature: jax.Array) -> jax.Array:
    """z, in float32."""
    # Above temperature 1, a quarter of the gap is divided by a quarter of the temperature. Then the
    # gap cannot overflow, nor can the reciprocal that XLA multiplies by underflow. Below it, a gap
    # that overflows belongs to a z that is clamped anyway.
    temperature = temperature.astype(logits.dtype)
    scale = jnp.where(temperature > 1, 0.25, jnp.ones_like(temperature))
    z = (logits * scale - row_max * scale) / (temperature * scale)
    z = jnp.maximum(z, float(_FLOAT32.min))
    z = jnp.where((logits == -jnp.inf) | (row_max == jnp.inf), -jnp.inf, z)
    return jnp.where(logits == row_max, 0, z).astype(jnp.float32)


def before_cut(logits: jax.Array, token: jax.Array, results: Arrays) -> jax.Array:
    """Whether the cut in `results` keeps each token."""
    cut_logit, cut_index = results["cut_logit"][..., None], results["cut_index"][..., None]
    return (logits > cut_logit) | ((logits == cut_logit) & (token <= cut_index))


@jax.custom_jvp
def kept_z(
    logits: jax.Array, kept: jax.Array, row_max: jax.Array, temperature: jax.Array
) -> jax.Array:
    """z where a token is kept, else -inf. Only `logits` carries a gradient, and only there."""
    return jnp.where(kept, scaled(logits, row_max, temperature), -jnp.inf)


@kept_z.defjvp
def _kept_z_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, kept, _, temperature = primals
    return kept_z(*primals), jnp.where(kept, tangents[0] / temperature, 0)
