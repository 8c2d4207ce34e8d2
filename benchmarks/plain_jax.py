"""The fastest ways that we know to sample in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Sampler = Callable[[jax.Array, jax.Array], jax.Array]


def _nucleus(ranked: jax.Array, top_p: float) -> jax.Array:
    probabilities = jax.nn.softmax(ranked)
    return probabilities.cumsum(-1) - probabilities < top_p


def _first(logits: jax.Array, top_k: int, top_p: float, temperature: float) -> tuple[Any, Any]:
    ranked, tokens = jax.lax.top_k(logits, top_k)
    z = ranked.astype(jnp.float32) / temperature
    return jnp.where(_nucleus(z, top_p), z, -jnp.inf) if top_p < 1 else z, tokens


def by_top_k(
    key: jax.Array, logits: jax.Array, top_k: int, top_p: float = 1, temperature: float = 1
) -> jax.Array:
    z, tokens = _first(logits, top_k, top_p, temperature)
    return jnp.take_along_axis(tokens, jax.random.categorical(key, z)[..., None], -1)[..., 0]


def by_sort(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
    ranked = jnp.sort(logits, descending=True, stable=False).astype(jnp.float32)
    least = jnp.where(_nucleus(ranked, top_p), ranked, jnp.inf).min(-1, keepdims=True)
    logits = logits.astype(jnp.float32)
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))


def by_bisection(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
    logits = logits.astype(jnp.float32)
    probabilities = jax.nn.softmax(logits)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.where(logits >= middle, probabilities, 0).sum(-1, keepdims=True) >= top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    bounds = logits.min(-1, keepdims=True), logits.max(-1, keepdims=True)
    # A GPU pays for every turn of a loop, and a CPU for every line that it compiles.
    least, _ = jax.lax.fori_loop(0, 30, halve, bounds, unroll=jax.default_backend() != "cpu")
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))


def by_mask(key: jax.Array, logits: jax.Array, min_p: float) -> jax.Array:
    logits = logits.astype(jnp.float32)
    least = logits.max(-1, keepdims=True) + jnp.log(min_p)
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))


def unfiltered(key: jax.Array, logits: jax.Array) -> jax.Array:
    return jax.random.categorical(key, logits.astype(jnp.float32))


def routes(settings: dict[str, Any]) -> dict[str, Sampler]:
    functions: list[Any] = [unfiltered]
    if "top_k" in settings:
        functions = [by_top_k]
    elif "top_p" in settings:
        functions = [by_sort, by_bisection]
    elif "min_p" in settings:
        functions = [by_mask]
    return {f.__name__: functools.partial(f, **settings) for f in functions}


def verify_draft(
    key: jax.Array, target: jax.Array, draft: jax.Array, draft_logits: jax.Array, **settings: Any
) -> jax.Array:
    """The token that replaces the first rejected one. Only its row of the target is made dense."""
    accept_key, draw_key = jax.random.split(key)
    z, tokens = _first(target, **settings)
    p, q = jax.nn.softmax(z), jax.nn.softmax(draft_logits.astype(jnp.float32))
    p_of_draft = jnp.where(tokens[:, :-1] == draft[..., None], p[:, :-1], 0).sum(-1)
    q_of_draft = jnp.take_along_axis(q, draft[..., None], -1)[..., 0]
    accepted = jax.random.uniform(accept_key, draft.shape) * q_of_draft < p_of_draft
    row, stop = jnp.arange(len(draft)), accepted.cumprod(-1).sum(-1)
    dense = jnp.zeros_like(q[:, 0]).at[row[:, None], tokens[row, stop]].set(p[row, stop])
    residual = jnp.maximum(dense - q.at[row, stop].get(mode="fill", fill_value=0), 0)
    return jax.random.categorical(draw_key, jnp.log(residual))
