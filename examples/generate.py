"""Continues a prompt with GPT-2, and times jax_sample beside a sort-based sampler.

The model's generation_config.json replaces the defaults below, and a flag overrides both.
The sort-based sampler knows only the settings that have a flag.
"""

import argparse
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp

import jax_sample
from jax_sample.adapters.transformers import Sampler

Draw = Sampler | Callable[[jax.Array, jax.Array], jax.Array]

# The settings that have a flag, with the values that transformers gives them by default.
FILTERS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


@jax.jit(static_argnames=("sampler", "steps"))
def generate(
    weights: gpt2.Weights, keys: jax.Array, prompt: jax.Array, sampler: Draw, steps: int
) -> jax.Array:
    """Returns `tokens[len(keys), steps]`, drawn by a `Sampler` or by `sampler(key, logits[V])`."""
    prompt_cache = gpt2.prefill(weights, prompt, steps)

    def step(carry: Any, inputs: Any) -> Any:
        (cache, token, output), (key, written) = carry, inputs
        logits, cache = gpt2.forward(weights, cache, token[None], len(prompt) - 1 + written)
        history = (prompt, output) if isinstance(sampler, Sampler) else ()
        token = sampler(key, logits[0], *history)
        return (cache, token, output.at[written].set(token)), token

    def continuation(key: jax.Array) -> jax.Array:
        inputs = jax.random.split(key, steps), jnp.arange(steps)
        empty = jnp.full(steps, -1, jnp.int32)
        return jax.lax.scan(step, (prompt_cache, prompt[-1], empty), inputs)[1]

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
        ranked = jax.lax.top_k(logits, int(top_k))[0]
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
    settings = {name: getattr(args, name) for name in FILTERS}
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


def generation_config(model: str) -> dict[str, Any]:
    """The fields that the model's file sets, if it has one."""
    from huggingface_hub.errors import EntryNotFoundError  # As in gpt2.py, only loaders need it.

    try:
        fields = json.loads(Path(gpt2.model_file(model, "generation_config.json")).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return {}
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def flag_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """GPT-2's own file does not say whether to sample. Then the example's defaults fill it up."""
    own = {name: config[name] for name in FILTERS if name in config}
    if "do_sample" not in config:
        return own
    return FILTERS | own | ({} if config["do_sample"] else {"temperature": 0.0})


def main() -> None:
    parser = command_line(__doc__, "The lighthouse keeper opened the door and", tokens=32)
    parser.add_argument("--continuations", type=positive, default=4, help="drawn as one batch")
    args = parser.parse_args()
    checked_settings(args)
    weights, tokenizer, prompt = load(args.model, args.prompt, args.tokens)
    try:
        config = generation_config(args.model)
        parser.set_defaults(**flag_defaults(config))
        settings = checked_settings(parser.parse_args())
        sampler = Sampler(config, do_sample=True, **settings)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"error: cannot use the generation_config.json of {args.model}: {error}")
    keys = jax.random.split(jax.random.key(args.seed), args.continuations)

    def timed(draw: Draw) -> tuple[jax.Array, float]:
        arguments = weights, keys, prompt, draw, args.tokens
        generate(*arguments).block_until_ready()  # Compiles.
        start = time.perf_counter()
        tokens = generate(*arguments).block_until_ready()
        return tokens, tokens.size / (time.perf_counter() - start)

    tokens, rate = timed(sampler)
    for continuation in tokens.tolist():
        print(args.prompt + decode(tokenizer, continuation), end="\n---\n", flush=True)
    print(f"jax_sample: {rate:,.1f} tokens/s on {jax.devices()[0].device_kind}", flush=True)
    sorted_tokens, rate = timed(functools.partial(sort_sample, **settings))
    same = (tokens == sorted_tokens).all(axis=-1).sum()
    print(f"sort-based: {rate:,.1f} tokens/s, the same text in {same} of {len(tokens)}")


if __name__ == "__main__":
    main()
