"""The fastest ways that we know to sample and score in plain JAX."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Sampler = Callable[[jax.Array, jax.Array], jax.Array]
HAS_UNSTABLE_TOP_K = "is_stable" in inspect.signature(jax.lax.top_k).parameters
FASTEST_TOP_K = {"is_stable": False} if HAS_UNSTABLE_TOP_K else {}


def _nucleus(ranked: jax.Array, top_p: float) -> jax.Array:
    probabilities = jax.nn.softmax(ranked)
    return probabilities.cumsum(-1) - probabilities < top_p


def _first(
    logits: jax.Array, top_k: int, top_p: float = 1, temperature: float = 1, **options: bool
) -> tuple[Any, Any]:
    ranked, tokens = jax.lax.top_k(logits, top_k, **options)
    z = ranked.astype(jnp.float32) / temperature
    return jnp.where(_nucleus(z, top_p), z, -jnp.inf) if top_p < 1 else z, tokens


def by_top_k(key: jax.Array, logits: jax.Array, **settings: Any) -> jax.Array:
    z, tokens = _first(logits, **settings)
    return jnp.take_along_axis(tokens, jax.random.categorical(key, z)[..., None], -1)[..., 0]


def by_unstable_top_k(key: jax.Array, logits: jax.Array, **settings: Any) -> jax.Array:
    """Leaves the order of ties open, which lets a GPU select without a sort."""
    return by_top_k(key, logits, **settings, is_stable=False)


def by_sort(logits: jax.Array, top_p: float) -> jax.Array:
    ranked = jnp.sort(logits, descending=True, stable=False).astype(jnp.float32)
    least = jnp.where(_nucleus(ranked, top_p), ranked, jnp.inf).min(-1, keepdims=True)
    logits = logits.astype(jnp.float32)
    return jnp.where(logits >= least, logits, -jnp.inf)


def by_bisection(logits: jax.Array, top_p: float) -> jax.Array:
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
    return jnp.where(logits >= least, logits, -jnp.inf)


def by_mask(logits: jax.Array, min_p: float) -> jax.Array:
    logits = logits.astype(jnp.float32)
    least = logits.max(-1, keepdims=True) + jnp.log(min_p)
    return jnp.where(logits >= least, logits, -jnp.inf)


def unfiltered(logits: jax.Array) -> jax.Array:
    return logits.astype(jnp.float32)


def by_running_sum(key: jax.Array, logits: jax.Array) -> jax.Array:
    """One random number a row, as in `jax.random.choice`."""
    logits = logits.astype(jnp.float32)
    running = jnp.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
    point = jax.random.uniform(key, (*logits.shape[:-1], 1)) * running[..., -1:]
    return (running <= point).sum(-1)


def _filters_and_draws(settings: dict[str, Any]) -> dict[str, tuple[Any, Sampler]]:
    """Pairs of a way to make dropped logits -inf, in float32, and a way to draw from the result."""
    filters: list[Any] = [unfiltered]
    if "top_p" in settings:
        filters = [by_sort, by_bisection]
    elif "min_p" in settings:
        filters = [by_mask]
    ways: dict[str, tuple[Any, Sampler]] = {}
    for function in filters:
        keep = functools.partial(function, **settings)
        ways[function.__name__] = keep, jax.random.categorical
        if not settings:
            ways["by_running_sum"] = keep, by_running_sum
        elif jax.default_backend() == "cpu":
            # On a CPU, the hashing in `categorical` is most of the time, even after a filter.
            ways[f"{function.__name__}_and_running_sum"] = keep, by_running_sum
    return ways


def routes(settings: dict[str, Any]) -> dict[str, Sampler]:
    if "top_k" in settings:
        functions = [by_top_k, by_unstable_top_k] if HAS_UNSTABLE_TOP_K else [by_top_k]
        return {f.__name__: functools.partial(f, **settings) for f in functions}

    def sample(keep: Any, draw: Sampler, key: jax.Array, logits: jax.Array) -> jax.Array:
        return draw(key, keep(logits))

    return {n: functools.partial(sample, *way) for n, way in _filters_and_draws(settings).items()}


def categorical_routes(settings: dict[str, Any]) -> dict[str, Sampler]:
    """Those that end in `jax.random.categorical`, as the code that `sample` replaces does."""
    return {name: route for name, route in routes(settings).items() if "running_sum" not in name}


def rollout_routes(settings: dict[str, Any]) -> dict[str, Callable[[jax.Array, jax.Array], Any]]:
    """Each gives a token and its log-probability among those that are kept."""

    def rollout(keep: Any, draw: Sampler, key: jax.Array, logits: jax.Array) -> Any:
        kept = keep(logits)
        tokens = draw(key, kept)
        # Picking from the logits as they came saves a float32 copy of them.
        return tokens, _pick(logits, tokens) - jax.nn.logsumexp(kept, -1)

    ways = _filters_and_draws(settings)
    return {name: functools.partial(rollout, *way) for name, way in ways.items()}


def _pick(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0].astype(jnp.float32)


def score(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probability and the entropy, from two reads."""
    row_max = jax.lax.stop_gradient(logits.max(-1)).astype(jnp.float32)
    z = logits.astype(jnp.float32) - row_max[..., None]
    weights = jnp.exp(z)
    total = weights.sum(-1)
    log_total = jnp.log(total)
    return _pick(logits, tokens) - row_max - log_total, log_total - (weights * z).sum(-1) / total


def log_prob(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return _pick(logits, tokens) - jax.nn.logsumexp(logits.astype(jnp.float32), -1)


def kl_divergence(p_logits: jax.Array, q_logits: jax.Array) -> jax.Array:
    log_p, log_q = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (p_logits, q_logits))
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def many_draws(key: jax.Array, logits: jax.Array, draws: int, **settings: Any) -> jax.Array:
    """Filters each row once."""
    shape = (draws, *logits.shape[:-1])
    if "top_k" in settings:
        z, tokens = _first(logits, **settings, **FASTEST_TOP_K)
        positions = jax.random.categorical(key, z, shape=shape)
        return jnp.take_along_axis(tokens[None], positions[..., None], -1)[..., 0]
    keep = by_sort if "top_p" in settings else by_mask if settings else unfiltered
    return jax.random.categorical(key, keep(logits, **settings), shape=shape)


def top_tokens_routes(n: int) -> dict[str, Callable[[Any, jax.Array], jax.Array]]:
    routes = {"by_top_k": lambda _, logits: jax.lax.top_k(logits, n)[1]}
    if HAS_UNSTABLE_TOP_K:
        routes["by_unstable_top_k"] = lambda _, logits: jax.lax.top_k(logits, n, is_stable=False)[1]
    return routes


def filter_logits(logits: jax.Array, temperature: float, **settings: Any) -> jax.Array:
    """Under top-k. It keeps every token that ties with the last."""
    z, _ = _first(logits, temperature=temperature, **settings, **FASTEST_TOP_K)
    least = jnp.where(z > -jnp.inf, z, jnp.inf).min(-1, keepdims=True)
    scaled = logits.astype(jnp.float32) / temperature
    return jnp.where(scaled >= least, scaled - z[..., :1], -jnp.inf)


def verify_draft(
    key: jax.Array, target: jax.Array, draft: jax.Array, draft_logits: jax.Array, **settings: Any
) -> tuple[jax.Array, jax.Array]:
    """The token after the accepted ones, and their number. Only its row is made dense."""
    accept_key, draw_key = jax.random.split(key)
    row = jnp.arange(len(draft))
    if settings:
        z, tokens = _first(target, **settings, **FASTEST_TOP_K)
        p = jax.nn.softmax(z)
        p_of_draft = jnp.where(tokens[:, :-1] == draft[..., None], p[:, :-1], 0).sum(-1)
    else:
        log_total = jax.nn.logsumexp(target.astype(jnp.float32), -1)
        p_of_draft = jnp.exp(_pick(target[:, :-1], draft) - log_total[:, :-1])
    draft_log_total = jax.nn.logsumexp(draft_logits.astype(jnp.float32), -1)
    q_of_draft = jnp.exp(_pick(draft_logits, draft) - draft_log_total)
    accepted = jax.random.uniform(accept_key, draft.shape) * q_of_draft < p_of_draft
    stop = accepted.cumprod(-1).sum(-1)

    def at_stop(logits: jax.Array, log_total: jax.Array) -> jax.Array:
        return jnp.exp(logits[row, stop].astype(jnp.float32) - log_total[row, stop, None])

    q = jnp.where(stop[:, None] < draft.shape[1], at_stop(draft_logits, draft_log_total), 0)
    if settings:
        dense = jnp.zeros_like(q).at[row[:, None], tokens[row, stop]].set(p[row, stop])
    else:
        dense = at_stop(target, log_total)
    return jax.random.categorical(draw_key, jnp.log(jnp.maximum(dense - q, 0))), stop
