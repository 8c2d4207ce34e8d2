"""Speculative decoding: distilgpt2 drafts, and GPT-2 checks each draft in one pass.

By token and by block, the text is distributed as GPT-2's own. By tree it is the very text that
GPT-2 writes alone from the same seed.
"""

import functools
import sys
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from generate import checked_settings, command_line, decode, load, positive

import jax_sample


class Model(NamedTuple):
    weights: gpt2.Weights
    cache: gpt2.Cache

    def read(self, tokens: jax.Array, position: Any) -> tuple[jax.Array, "Model"]:
        logits, cache = gpt2.forward(self.weights, self.cache, tokens, position)
        return logits, self._replace(cache=cache)


# Each step starts from the last `token`, which is at `position` and in no cache yet. `keys` has one
# for each position that follows. It returns the new tokens and then -1, and both models' caches.
Step = tuple[jax.Array, tuple[gpt2.Cache, gpt2.Cache]]


def alone(
    target: Model, drafter: Model, token: Any, position: Any, keys: Any, **settings: Any
) -> Step:
    logits, target = target.read(token[None], position)
    return jax_sample.sample(keys[0], logits[0], **settings)[None], (target.cache, drafter.cache)


def draft_chain(
    drafter: Model, token: Any, position: Any, keys: Any, **settings: Any
) -> tuple[jax.Array, jax.Array, gpt2.Cache]:
    """A token for each key, the logits that they were drawn from, and a cache that has them all."""

    def draw(carry: Any, inputs: Any) -> Any:
        (cache, token), (key, position) = carry, inputs
        logits, cache = gpt2.forward(drafter.weights, cache, token[None], position)
        # verify_draft needs the distribution that the token really comes from: the filtered one.
        filtered = jax_sample.filter_logits(logits[0], **settings)
        token = jax_sample.sample(key, filtered)
        return (cache, token), (token, filtered)

    inputs = keys, position + jnp.arange(len(keys))
    (cache, last), (tokens, logits) = jax.lax.scan(draw, (drafter.cache, token), inputs)
    return tokens, logits, gpt2.forward(drafter.weights, cache, last[None], position + len(keys))[1]


def by_chain(
    method: Any,
    target: Model,
    drafter: Model,
    token: Any,
    position: Any,
    keys: Any,
    **settings: Any,
) -> Step:
    verify_key, draft_key = jax.random.split(keys[0])
    draft_keys = jax.random.split(draft_key, len(keys) - 1)
    draft, draft_logits, cache = draft_chain(drafter, token, position, draft_keys, **settings)
    logits, target = target.read(jnp.append(token, draft), position)
    verified = jax_sample.verify_draft(
        verify_key, logits, draft, draft_logits, method=method, **settings
    )
    return verified.tokens, (target.cache, cache)


def by_tree(
    branches: int,
    target: Model,
    drafter: Model,
    token: Any,
    position: Any,
    keys: Any,
    **settings: Any,
) -> Step:
    """The root has several children, and each of those starts a chain.

    The draft uses the target's own keys. Both then add the same noise, and so agree more often.
    """
    logits, drafter = drafter.read(token[None], position)
    children = jax_sample.sample(keys[0], logits[0], shape=(branches,), replace=False, **settings)

    def branch(child: jax.Array) -> Any:
        rest, _, cache = draft_chain(drafter, child, position + 1, keys[1:-1], **settings)
        tokens = jnp.hstack([token, child, rest])
        logits, after = target.read(tokens, position)
        return tokens, logits, (after.cache, cache)

    # A server would read the whole tree under one attention mask. Here each branch is a sequence.
    tokens, logits, caches = jax.vmap(branch)(children)
    length = len(keys) - 1
    depths = np.append(0, np.tile(np.arange(1, length + 1), branches))
    branch_of = np.append(0, np.arange(branches).repeat(length))
    parents = np.where(depths > 1, np.arange(len(depths)) - 1, 0)
    verified = jax_sample.verify_tree(
        keys[depths], logits[branch_of, depths], tokens[branch_of, depths], parents, **settings
    )
    taken = jnp.asarray(branch_of)[verified.nodes[verified.num_accepted]]
    return verified.tokens, jax.tree.map(lambda x: x[taken], caches)


def main() -> None:
    parser = command_line(__doc__, "The lighthouse keeper opened the door and", tokens=64)
    parser.add_argument("--draft-model", default="distilbert/distilgpt2", help="as --model")
    parser.add_argument("--draft-length", type=positive, default=4, help="tokens in each draft")
    parser.add_argument("--branches", type=positive, default=3, help="drafts in each tree")
    args = parser.parse_args()
    settings, room = checked_settings(args), args.tokens + args.draft_length
    weights, tokenizer, prompt = load(args.model, args.prompt, room)
    both = weights, load(args.draft_model, args.prompt, room)[0]
    prompt_caches = [gpt2.prefill(model, prompt, room) for model in both]
    keys = jax.random.split(jax.random.key(args.seed), room)

    def write(step: Any) -> tuple[list[int], float]:
        """The text, and the mean number of drafted tokens that a step accepts."""
        step = jax.jit(functools.partial(step, **settings))
        caches, token, written, steps = prompt_caches, prompt[-1], [], 0
        while len(written) < args.tokens and gpt2.END_OF_TEXT not in written:
            own_keys = jax.lax.dynamic_slice_in_dim(keys, len(written), args.draft_length + 1)
            position = len(prompt) - 1 + len(written)
            tokens, caches = step(*map(Model, both, caches), token, position, own_keys)
            if tokens[0] < 0:
                sys.exit("error: a model's logits are NaN")
            written += [token for token in tokens.tolist() if token >= 0]
            token, steps = np.int32(written[-1]), steps + 1
        return written[: args.tokens], len(written) / steps - 1

    steps = {method: functools.partial(by_chain, method) for method in ("token", "block")}
    steps["tree"] = functools.partial(by_tree, args.branches)
    results = {method: write(step) for method, step in steps.items()}
    text, plain = (decode(tokenizer, tokens) for tokens, _ in (results["tree"], write(alone)))
    print(args.prompt + text, end="\n---\n")
    for method, (_, accepted) in results.items():
        print(f"by {method}: {accepted:.2f} of {args.draft_length} drafted tokens accepted a step")
    print(f"The tree's text {'equals' if text == plain else 'differs from'} plain decoding's.")


if __name__ == "__main__":
    main()
