"""Distils GPT-2 into distilgpt2 on text that GPT-2 writes, and prints the KL as it falls."""

import argparse
import functools
import math
import sys
from typing import Any

import generate
import gpt2
import grpo
import jax
import jax.numpy as jnp
import optax

import jax_sample


def mean_kl(
    teacher: gpt2.Weights, student: gpt2.Weights, prompt: jax.Array, tokens: jax.Array
) -> jax.Array:
    """KL(teacher, student) over the whole vocabulary, in nats for each of `tokens[texts, T]`."""
    ends = tokens == gpt2.END_OF_TEXT
    in_text = jnp.cumsum(ends, axis=1) - ends == 0
    logits = [gpt2.unstored_logits(model, prompt, tokens) for model in (teacher, student)]
    return jax_sample.sum_loss(jax_sample.kl_divergence, *logits, where=in_text) / in_text.sum()


def parse_arguments() -> argparse.Namespace:
    parser = generate.command_line(__doc__, "The city council said on Monday that", tokens=24)
    parser.set_defaults(model="distilbert/distilgpt2", temperature=1.0)
    parser.add_argument(
        "--teacher", default="openai-community/gpt2", help="as --model, its student"
    )
    parser.add_argument("--steps", type=generate.positive, default=20, help="updates")
    parser.add_argument("--texts", type=generate.positive, default=16, help="for each update")
    parser.add_argument("--learning-rate", type=grpo.learning_rate, default=1e-4, help="for Adam")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    sampler = functools.partial(jax_sample.sample, **generate.checked_settings(args))
    teacher, tokenizer, prompt = generate.load(args.teacher, args.prompt, args.tokens)
    student, own_tokenizer, _ = generate.load(args.model, args.prompt, args.tokens)
    if own_tokenizer.get_vocab() != tokenizer.get_vocab():
        sys.exit(f"error: {args.model} and {args.teacher} have different vocabularies")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
    state = optimizer.init(student)

    def write(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, args.texts)
        return generate.generate(teacher, keys, prompt, sampler, args.tokens)

    @jax.jit(donate_argnames=("student", "state"))
    def update(teacher: Any, student: Any, state: Any, tokens: jax.Array) -> Any:
        kl, gradients = jax.value_and_grad(mean_kl, 1)(teacher, student, prompt, tokens)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(student, changes), state, kl

    # Each step measures the KL on fresh text, before the student has learnt from it.
    for step, key in enumerate(jax.random.split(jax.random.key(args.seed), args.steps), 1):
        student, state, kl = update(teacher, student, state, write(key))
        if not math.isfinite(kl):
            sys.exit(f"error: the KL has become {kl}. Try a lower --learning-rate.")
        print(f"step {step:3}  KL {kl:.3f}", flush=True)


if __name__ == "__main__":
    main()
