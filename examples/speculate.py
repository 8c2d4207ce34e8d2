"""Speculative decoding: distilgpt2 drafts, and GPT-2 checks each draft in one pass.

The text is distributed as GPT-2's own, whatever the draft model proposes.
"""

import functools
import sys
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
from generate import checked_settings, command_line, decode, load, positive

import jax_sample

Pair = tuple[Any, Any]  # The target model's, then the draft model's.


def draft_and_verify(
    weights: Pair,
    caches: Pair,
    token: jax.Array,
    position: int,
    key: jax.Array,
    *,
    length: int,
    settings: dict[str, Any],
) -> tuple[Any, Pair]:
    """One round, from the last `token`, which is at `position` and in neither cache yet."""
    (target_weights, draft_weights), (target_cache, draft_cache) = weights, caches
    draft_key, verify_key = jax.random.split(key)

    def draft_step(carry: Any, inputs: Any) -> Any:
        (cache, token), (key, position) = carry, inputs
        logits, cache = gpt2.forward(draft_weights, cache, token[None], position)
        # verify_draft needs the distribution that the token really comes from: the filtered one.
        filtered = jax_sample.filter_logits(logits[0], **settings)
        token = jax_sample.sample(key, filtered)
        return (cache, token), (token, filtered)

    inputs = jax.random.split(draft_key, length), position + jnp.arange(length)
    (draft_cache, _), (draft, draft_logits) = jax.lax.scan(draft_step, (draft_cache, token), inputs)
    # If the whole draft is accepted, the next round attends to its last token too.
    _, draft_cache = gpt2.forward(draft_weights, draft_cache, draft[-1:], position + length)

    target_logits, target_cache = gpt2.forward(
        target_weights, target_cache, jnp.append(token, draft), position
    )
    verified = jax_sample.verify_draft(verify_key, target_logits, draft, draft_logits, **settings)
    return verified, (target_cache, draft_cache)


def main() -> None:
    parser = command_line(__doc__, "The lighthouse keeper opened the door and", tokens=64)
    parser.add_argument("--draft-model", default="distilbert/distilgpt2", help="as --model")
    parser.add_argument("--draft-length", type=positive, default=4, help="tokens in each draft")
    args = parser.parse_args()
    settings = checked_settings(args)
    room = args.tokens + args.draft_length
    target_weights, tokenizer, prompt = load(args.model, args.prompt, room)
    draft_weights, _, _ = load(args.draft_model, args.prompt, room)

    one_round = jax.jit(
        functools.partial(draft_and_verify, length=args.draft_length, settings=settings),
        donate_argnames="caches",
    )
    weights = target_weights, draft_weights
    caches = tuple(gpt2.prefill(model, prompt, room) for model in weights)
    key = jax.random.key(args.seed)
    token, written, rounds = prompt[-1], [], 0
    while len(written) < args.tokens and gpt2.END_OF_TEXT not in written:
        position = len(prompt) - 1 + len(written)
        verified, caches = one_round(
            weights, caches, token, position, jax.random.fold_in(key, rounds)
        )
        if verified.num_accepted < 0:
            sys.exit("error: a model's logits are NaN")
        written += verified.tokens.tolist()[: int(verified.num_accepted) + 1]
        token = verified.tokens[verified.num_accepted]
        rounds += 1

    print(args.prompt + decode(tokenizer, written[: args.tokens]), end="\n---\n")
    accepted, drafted = len(written) - rounds, rounds * args.draft_length
    print(f"accepted {accepted} of {drafted} draft tokens ({accepted / drafted:.0%})")
    print(f"{len(written) / rounds:.1f} tokens for each pass of {args.model}")


if __name__ == "__main__":
    main()
