"""Continues a prompt with GPT-2, and times jax_sample beside a sort-based sampler."""

import argparse
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import gpt2
import jax
import jax.numpy as jnp

import jax_sample

Sampler = Callable[[jax.Array, jax.Array], jax.Array]


@jax.jit(static_argnames=("sampler", "steps"))
def generate(
    weights: gpt2.Weights, keys: jax.Array, prompt: jax.Array, sampler: Sampler, steps: int
) -> jax.Array:
    """Returns `tokens[len(keys), steps]`, each drawn by `sampler(key, logits[V])`."""
    prompt_cache = gpt2.prefill(weights, prompt, steps)

    def step(carry: Any, inputs: Any) -> Any:
        (cache, token), (key, position) = carry, inputs
        logits, cache = gpt2.forward(weights, cache, token[None], position)
        token = sampler(key, logits[0])
        return (cache, token), token

    def continuation(key: jax.Array) -> jax.Array:
        inputs = jax.random.split(key, steps), len(prompt) - 1 + jnp.arange(steps)
        return jax.lax.scan(step, (prompt_cache, prompt[-1]), inputs)[1]

    return jax.vmap(continuation)(keys)


def sort_sample(
    key: jax.Array,
    logits: jax.Array,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> jax.Array:
    """The usual hand-written sampler: rank the logits, find the last one kept, mask the rest."""
    if temperature == 0:
        return jnp.argmax(logits, axis=-1).astype(jnp.int32)
    logits = logits.astype(jnp.float32) / temperature
    cutoff = -jnp.inf
    if top_k is not None and 0 < top_k < logits.shape[-1]:
        ranked = jax.lax.top_k(logits, top_k)[0]
        cutoff = ranked[..., -1:]
    else:
        ranked = jnp.sort(logits, axis=-1)[..., ::-1]  # XLA drops this unless top-p reads it.
    if top_p is not None and top_p < 1:
        probabilities = jax.nn.softmax(ranked)
        before = jnp.cumsum(probabilities, axis=-1) - probabilities
        cutoff = jnp.where(before < top_p, ranked, ranked[..., :1]).min(axis=-1, keepdims=True)
    if min_p:
        cutoff = jnp.maximum(cutoff, logits.max(axis=-1, keepdims=True) + jnp.log(min_p))
    kept = jnp.where(logits >= cutoff, logits, -jnp.inf)
    return jax.random.categorical(key, kept).astype(jnp.int32)


# The command line, which the other examples share.


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 to 2^32 - 1")
    return int(text)


def command_line(description: str | None, prompt: str, tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default=prompt, help="the text to continue")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=positive, default=tokens, help="the most new tokens")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="0 is off")
    parser.add_argument("--top-p", type=float, default=0.95, help="1 is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="0 is off")
    parser.add_argument("--seed", type=seed, default=0, help="the same seed gives the same text")
    return parser


def checked_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The sampler's keywords. It checks them as it traces, so a mistake costs no download."""
    settings = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    row = jax.ShapeDtypeStruct((2,), jnp.float32)
    try:
        jax.eval_shape(functools.partial(jax_sample.filter_logits, **settings), row)
    except ValueError as error:
        sys.exit(f"error: {error}")
    return settings


def load_model(model: str) -> tuple[gpt2.Weights, Any]:
    try:
        return gpt2.load_weights(model), gpt2.load_tokenizer(model)
    except Exception as error:  # The Hub, safetensors and tokenizers share no narrower type.
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot load {model} as a GPT-2 folder or Hub name: {reason}")


def load(model: str, text: str, room: int) -> tuple[gpt2.Weights, Any, jax.Array]:
    """The weights, the tokenizer and the prompt's tokens, which `room` more must fit behind."""
    if not text:
        sys.exit("error: the prompt is empty")
    if text.encode(errors="replace").decode() != text:
        sys.exit("error: the prompt is not valid UTF-8")
    weights, tokenizer = load_model(model)
    prompt, context = tokenizer.encode(text).ids, len(weights["wpe.weight"])
    if len(prompt) + room > context:
        sys.exit(
            f"error: {len(prompt)} prompt tokens and {room} more exceed the context, {context}"
        )
    return weights, tokenizer, jnp.array(prompt, jnp.int32)


def decode(tokenizer: Any, tokens: Iterable[int]) -> str:
    return tokenizer.decode(list(itertools.takewhile(lambda t: t != gpt2.END_OF_TEXT, tokens)))


def main() -> None:
    parser = command_line(__doc__, "The lighthouse keeper opened the door and", tokens=32)
    parser.add_argument("--continuations", type=positive, default=4, help="drawn as one batch")
    args = parser.parse_args()
    settings = checked_settings(args)
    weights, tokenizer, prompt = load(args.model, args.prompt, args.tokens)
    keys = jax.random.split(jax.random.key(args.seed), args.continuations)

    def timed(sample: Callable[..., jax.Array]) -> tuple[jax.Array, float]:
        arguments = weights, keys, prompt, functools.partial(sample, **settings), args.tokens
        generate(*arguments).block_until_ready()  # Compiles.
        start = time.perf_counter()
        tokens = generate(*arguments).block_until_ready()
        return tokens, tokens.size / (time.perf_counter() - start)

    tokens, rate = timed(jax_sample.sample)
    for continuation in tokens.tolist():
        print(args.prompt + decode(tokenizer, continuation), end="\n---\n", flush=True)
    print(f"jax_sample: {rate:,.1f} tokens/s on {jax.devices()[0].device_kind}", flush=True)
    sorted_tokens, rate = timed(sort_sample)
    same = (tokens == sorted_tokens).all(axis=-1).sum()
    print(f"sort-based: {rate:,.1f} tokens/s, the same text in {same} of {len(tokens)}")


if __name__ == "__main__":
    main()
