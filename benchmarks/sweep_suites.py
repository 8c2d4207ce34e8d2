"""Each public function beside the plain JAX that it replaces, over shapes of every proportion."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import plain_jax
from cell import Source, on_gpu, usual_dtype
from timing import Job
from workloads import MODES

import jax_sample

VOCABS = (2, 2**4, 2**8, 2**12, 2**16, 2**20)
ROWS = (1, 2**7, 2**14, 2**20)
MOST_LOGITS = {"gpu": 2**27, "cpu": 2**23}
# Rows and tokens: the actions of a policy, bytes, codebooks and small vocabularies.
SHORT_ROWS = ((2**20, 8), (2**16, 256), (2**14, 1024), (2**12, 4096), (2**17, 8192))
PENALTIES = {"repetition": 1.1, "presence": 0.5, "frequency": 0.1}


class Contest(NamedTuple):
    operands: tuple[str, ...]  # which each function takes after a key
    ours: Callable[..., Any]
    plain: dict[str, Callable[..., Any]]


def _keyless(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands, **options)


def _sample_with_logprobs(key: jax.Array, logits: jax.Array) -> Any:
    return jax_sample.sample_with_logprobs(key, logits, kind="raw")[:2]


def _score(_: jax.Array, logits: jax.Array, tokens: jax.Array) -> Any:
    scores = jax_sample.score(logits, tokens, kind="raw")
    return scores.logprob, scores.entropy


def contests(vocab: int) -> dict[str, Contest]:
    def alike(name: str, operands: tuple[str, ...], **options: Any) -> Contest:
        ours, plain = (_keyless(getattr(x, name), **options) for x in (jax_sample, plain_jax))
        return Contest(operands, ours, {name: plain})

    top_k, n = min(MODES["top_k_p"]["top_k"], vocab), min(8, vocab)
    modes = MODES | {"top_k_p": MODES["top_k_p"] | {"top_k": top_k}}
    logits, scored = ("logits",), ("logits", "tokens")
    found = {
        mode: Contest(
            logits,
            functools.partial(jax_sample.sample, **settings),
            plain_jax.categorical_routes(settings),
        )
        for mode, settings in modes.items()
    }
    return found | {
        "log_prob": Contest(
            scored,
            _keyless(jax_sample.log_prob, kind="raw"),
            {"log_prob": _keyless(plain_jax.log_prob)},
        ),
        "score": Contest(scored, _score, {"score": _keyless(plain_jax.score)}),
        "sample_with_logprobs": Contest(
            logits,
            _sample_with_logprobs,
            {"unfiltered": plain_jax.rollout_routes({})["unfiltered"]},
        ),
        "top_tokens": Contest(
            logits, _keyless(jax_sample.top_tokens, n=n), plain_jax.top_tokens_routes(n)
        ),
        "verify_draft": Contest(
            ("target", "drafted", "draft"),
            jax_sample.verify_draft,
            {"verify_draft": plain_jax.verify_draft},
        ),
        "filter_logits": alike("filter_logits", logits, **modes["top_k_p"]),
        "random_sample": Contest(
            logits,
            lambda _, logits: jax_sample.random_sample(logits, 0.6, 0.9, top_k),
            {"by_top_k": lambda _, logits: plain_jax.random_sample(logits, 0.6, 0.9, top_k)},
        ),
        "apply_penalties": alike("apply_penalties", ("logits", "counts"), **PENALTIES),
        "pack_bitmask": alike("pack_bitmask", ("allowed",)),
    }


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def operands(key: jax.Array, rows: int, vocab: int, names: frozenset[str]) -> dict[str, jax.Array]:
    """Normal logits of deviation 3, and what the functions take beside them."""
    noise, other = (jax.random.normal(own, (rows, vocab)) for own in jax.random.split(key))
    logits, tokens = (3 * noise).astype(usual_dtype()), jnp.arange(rows) % vocab
    made = {
        "logits": logits,
        "tokens": tokens,
        "target": jnp.stack([logits, (3 * other).astype(logits.dtype)], 1),
        "drafted": tokens[:, None],
        "draft": (3 * noise + 0.5 * other).astype(logits.dtype)[:, None],
        "counts": (other > 2).astype(jnp.int32),
        "allowed": other > 0,
    }
    return {name: made[name] for name in names}


def _calls_and_repeats(size: int, by: str) -> tuple[int, int]:
    if size >= (2**22 if on_gpu() else 2**14):
        # A chain adds up its results, which would cost as much as a call with a wide result.
        return 1, 8 if size <= 2**24 else 2
    return 2 if by == "jax/by_bisection" else 8, 16


def _jobs(source: Source, shapes: Iterable[tuple[int, int]], modes: Iterable[str]) -> Iterator[Job]:
    allows = source.selection.allows
    shapes = [(rows, vocab) for rows, vocab in shapes if allows({"rows": rows, "vocab": vocab})]
    modes = [mode for mode in modes if allows({"mode": mode})]
    names = frozenset(name for mode in modes for name in contests(2)[mode].operands)
    with concurrent.futures.ThreadPoolExecutor() as pool:  # Each shape is a compilation.
        made = list(pool.map(lambda shape: operands(jax.random.key(0), *shape, names), shapes))

    for mode, ((rows, vocab), arrays) in itertools.product(modes, zip(shapes, made, strict=True)):
        contest = contests(vocab)[mode]
        inputs = [[arrays[name] for name in contest.operands]]
        plain = {f"jax/{name}": route for name, route in contest.plain.items()}
        for by, function in ({"fused": contest.ours} | plain).items():
            yield Job(
                {"dtype": usual_dtype(), "rows": rows, "vocab": vocab, "mode": mode, "by": by},
                lambda key, given, function=function: function(key, *given),
                inputs,
                *_calls_and_repeats(rows * vocab, by),
            )


def sweep(source: Source) -> Iterator[Job]:
    most = MOST_LOGITS[jax.default_backend()]
    shapes = [(rows, vocab) for rows in ROWS for vocab in VOCABS if rows * vocab <= most]
    return _jobs(source, shapes, contests(2))


def short_rows(source: Source) -> Iterator[Job]:
    """A CPU takes about a million logits of each."""
    shapes = SHORT_ROWS if on_gpu() else [(2**20 // vocab, vocab) for _, vocab in SHORT_ROWS]
    return _jobs(source, shapes, [*MODES, "log_prob", "score"])
