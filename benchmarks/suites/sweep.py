"""The native functions beside the plain JAX that they replace, over shapes of every proportion."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_sample
from harness.cell import Source, usual_dtype
from harness.timing import Job, on_cpu
from harness.workloads import MODES
from peers import plain_jax
from suites.rollouts import logprob_and_entropy

VOCABS = (2, 2**4, 2**8, 2**12, 2**16, 2**20)
ROWS = (1, 2**7, 2**14, 2**20)


def contests(source: Source, vocab: int) -> dict[str, dict[str, Callable[..., Any]]]:
    """For each call, its contenders. Each takes a key and the `operands`."""

    def of_logits(ours: Any, routes: dict[str, Any]) -> dict[str, Any]:
        every = {"ours": ours} | {f"jax/{name}": route for name, route in routes.items()}
        return {by: lambda key, x, f=f: f(key, x["logits"]) for by, f in every.items()}

    def keyless(ours: Any, plain: Any, *names: str, **options: Any) -> dict[str, Any]:
        both = {"ours": source.ours(ours), "jax": plain}.items()
        return {by: lambda _, x, f=f: f(*map(x.get, names), **options) for by, f in both}

    n, first = min(8, vocab), source.ours(jax_sample.top_tokens)
    top_k_p = MODES["top_k_p"] | {"top_k": min(MODES["top_k_p"]["top_k"], vocab)}
    log_prob = functools.partial(jax_sample.log_prob, kind="raw")
    verify = source.ours(jax_sample.verify_draft)
    return {
        mode: of_logits(source.ours(jax_sample.sample, **own), plain_jax.categorical_routes(own))
        for mode, own in (MODES | {"top_k_p": top_k_p}).items()
    } | {
        "log_prob": keyless(log_prob, plain_jax.log_prob, "logits", "tokens"),
        "score": keyless(logprob_and_entropy, plain_jax.score, "logits", "tokens"),
        "top_tokens": of_logits(lambda _, x: first(x, n), plain_jax.top_tokens_routes(n)),
        "filter_logits": keyless(
            jax_sample.filter_logits, plain_jax.filter_logits, "logits", **top_k_p
        ),
        "verify_draft": {
            "ours": lambda key, x: verify(key, *x["draft"]),
            "jax": lambda key, x: plain_jax.verify_draft(key, *x["draft"]),
        },
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def operands(key: jax.Array, rows: int, vocab: int) -> dict[str, Any]:
    """Normal logits of deviation 3, and what the functions take beside them."""
    noise, other = (jax.random.normal(own, (rows, vocab)) for own in jax.random.split(key))
    logits, tokens = (3 * noise).astype(usual_dtype()), jnp.arange(rows) % vocab
    target = jnp.stack([logits, (3 * other).astype(logits.dtype)], 1)
    draft = (3 * noise + 0.5 * other).astype(logits.dtype)[:, None]
    return {"logits": logits, "tokens": tokens, "draft": (target, tokens[:, None], draft)}


def _calls_and_repeats(size: int, by: str) -> tuple[int, int]:
    if size >= (2**14 if on_cpu() else 2**22):
        # A chain adds up its results, which would cost as much as a call with a wide result.
        return 1, 8 if size <= 2**24 else 2
    return 2 if by == "jax/by_bisection" else 8, 16


def sweep(source: Source) -> Iterator[Job]:
    for rows, vocab in itertools.product(ROWS, VOCABS):
        labels = {"dtype": usual_dtype(), "rows": rows, "vocab": vocab}
        if rows * vocab <= (2**23 if on_cpu() else 2**27) and source.selection.allows(labels):
            inputs = [operands(jax.random.key(0), rows, vocab)]
            for mode, contenders in contests(source, vocab).items():
                for by, function in contenders.items():
                    own = labels | {"mode": mode, "by": by}
                    yield Job(own, function, inputs, *_calls_and_repeats(rows * vocab, by))
