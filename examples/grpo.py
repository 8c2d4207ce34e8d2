"""Teaches GPT-2 to alliterate by GRPO: it draws under top-p, and trains on the same kept sets."""

import argparse
import functools
import re
import string
import sys
from typing import Any, NamedTuple

import generate
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_sample

MINIBATCHES = 2  # Updates for each group of rollouts.
CLIP = 0.2
ENTROPY_BONUS = 0.01
KL_PENALTY = 0.02


class Rollouts(NamedTuple):
    tokens: jax.Array  # [rollouts, T], and -1 after the end of the text
    logprobs: jax.Array  # [rollouts, T], under the distribution that each token was drawn from
    kept: jax.Array  # [rollouts, T, V / 32], the bitmask of the tokens that could have been drawn


def reward(text: str, letter: str, tokens: int) -> float:
    """Different words that start with the letter, for each token that the model could write."""
    return len(set(re.findall(rf"\b{letter}[a-z]{{2,}}", text.lower()))) / tokens


def roll_out(
    weights: gpt2.Weights, keys: jax.Array, prompt: jax.Array, steps: int, settings: dict[str, Any]
) -> Rollouts:
    prompt_cache = gpt2.prefill(weights, prompt, steps)

    def step(carry: Any, inputs: Any) -> Any:
        (cache, token, ended), (key, position) = carry, inputs
        (logits,), cache = gpt2.forward(weights, cache, token[None], position)
        # "cdf" draws rare tokens as often as it should, which the default noise does not.
        drawn = jax_sample.sample_with_logprobs(
            key, logits, kind="filtered", mode="cdf", **settings
        )
        kept = jax_sample.pack_bitmask(jnp.isfinite(jax_sample.filter_logits(logits, **settings)))
        written = Rollouts(jnp.where(ended, -1, drawn.token), drawn.logprob, kept)
        return (cache, drawn.token, ended | (drawn.token == gpt2.END_OF_TEXT)), written

    def one_rollout(key: jax.Array) -> Rollouts:
        inputs = jax.random.split(key, steps), len(prompt) - 1 + jnp.arange(steps)
        return jax.lax.scan(step, (prompt_cache, prompt[-1], False), inputs)[1]

    return jax.vmap(one_rollout)(keys)


def grpo_loss(
    logits: jax_sample.Logits,
    reference: jax_sample.Logits,
    rollouts: Rollouts,
    advantages: jax.Array,
    temperature: float,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The loss of each of some tokens, and figures to log. `sum_loss` chooses the tokens."""
    score = functools.partial(jax_sample.score, kind="tempered", temperature=temperature)
    # The policy is scored among the tokens that the rollout kept. The reference is scored among
    # all, or the KL term would not see the kept set itself drift.
    scores = score(logits, rollouts.tokens, bitmask=rollouts.kept)
    gap = score(reference, rollouts.tokens).logprob - scores.logprob
    kl = jnp.expm1(gap) - gap  # An estimate of the KL divergence that is never negative.
    log_ratio = scores.logprob - rollouts.logprobs
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    losses = KL_PENALTY * kl - ENTROPY_BONUS * scores.entropy - gain
    return losses, {"entropy": scores.entropy, "KL": kl, "mismatch": jnp.abs(log_ratio)}


def learning_rate(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = generate.command_line(__doc__, "For dinner we had", tokens=8)
    parser.set_defaults(model="distilbert/distilgpt2", temperature=1.0, top_p=0.9)
    letters = {"type": str.lower, "choices": list(string.ascii_lowercase), "metavar": "LETTER"}
    parser.add_argument("--letter", default="s", help="that words should start with", **letters)
    parser.add_argument("--steps", type=generate.positive, default=25, help="groups of rollouts")
    parser.add_argument("--rollouts", type=generate.positive, default=32, help="in a group")
    parser.add_argument("--learning-rate", type=learning_rate, default=1e-4, help="for Adam")
    args = parser.parse_args()
    if args.rollouts % MINIBATCHES:
        parser.error(f"--rollouts is {args.rollouts}; it must be a multiple of {MINIBATCHES}")
    return args


def main() -> None:
    args = parse_arguments()
    settings = generate.checked_settings(args)
    reference, tokenizer, prompt = generate.load(args.model, args.prompt, args.tokens)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
    # The embeddings stay as they are, which halves the work.
    trained = {name: x for name, x in reference.items() if name.startswith(("h.", "ln_f"))}
    state = optimizer.init(trained)
    draw = jax.jit(functools.partial(roll_out, prompt=prompt, steps=args.tokens, settings=settings))

    @jax.jit(donate_argnames="state")
    def update(trained: Any, state: Any, reference: Any, rollouts: Any, advantages: Any) -> Any:
        written = rollouts.tokens >= 0

        def mean_loss(trained: gpt2.Weights) -> Any:
            total, figures = jax_sample.sum_loss(
                functools.partial(grpo_loss, temperature=args.temperature),
                gpt2.unstored_logits(reference | trained, prompt, rollouts.tokens),
                gpt2.unstored_logits(reference, prompt, rollouts.tokens),
                rollouts,
                advantages[:, None],
                where=written,
                has_aux=True,
            )
            return total / written.sum(), figures

        gradients, of_tokens = jax.grad(mean_loss, has_aux=True)(trained)
        figures = {name: x.mean(where=written) for name, x in of_tokens.items()}
        figures["mismatch"] = of_tokens["mismatch"].max()
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, changes), state, figures

    for step, keys in enumerate(jax.random.split(jax.random.key(args.seed), args.steps), 1):
        rollouts = jax.device_get(draw(reference | trained, jax.random.split(keys, args.rollouts)))
        if np.isnan(rollouts.logprobs).any():
            sys.exit("error: the model's logits have become NaN. Try a lower --learning-rate.")
        texts = [generate.decode(tokenizer, tokens) for tokens in rollouts.tokens.tolist()]
        rewards = np.float32([reward(text, args.letter, args.tokens) for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        reports = []
        for rows in np.split(np.arange(args.rollouts), MINIBATCHES):
            minibatch = Rollouts(*(x[rows] for x in rollouts))
            trained, state, figures = update(trained, state, reference, minibatch, advantages[rows])
            reports.append(figures)
        # The weights that drew the first minibatch also score it, so its mismatch is only rounding.
        print(
            "step {:3}  reward {:.3f}  entropy {entropy:.2f}  KL {KL:.3f}  mismatch {mismatch:.0e}"
            "  {!r}".format(step, rewards.mean(), texts[rewards.argmax()], **reports[0]),
            flush=True,
        )


if __name__ == "__main__":
    main()
