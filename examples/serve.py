"""Serves a file of OpenAI-style requests with GPT-2, as a continuous batch in one compiled step.

Each request has its own settings, and prints one line of JSON when it ends.
"""

import argparse
import collections
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpt2
import jax
import numpy as np
import request_file
from generate import load_model, positive
from request_file import Request

import jax_sample

Batch = dict[str, Any]  # Each array has a row for each slot.


@dataclasses.dataclass
class Sequence:
    request: Request
    prompt: list[int]
    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    position: int = 0  # Of the token that the model reads next.


@jax.jit(static_argnames="top_n", donate_argnames="caches")
def step(weights: gpt2.Weights, caches: gpt2.Cache, batch: Batch, top_n: int) -> Any:
    """Reads one token in each slot, and draws the next under that slot's own settings."""
    logits, caches = jax.vmap(gpt2.forward, (None, 0, 0, 0))(
        weights, caches, batch["token"][:, None], batch["position"]
    )
    # A key depends on nothing but the request's seed and how far the request has come.
    seeds = jax.random.wrap_key_data(batch["seed"], impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, batch["position"])
    penalties = jax_sample.Penalties(batch["output"], batch["prompt"], **batch["penalties"])
    edited = jax_sample.Logits(logits[:, 0], bias=batch["bias"], penalties=penalties)
    # "raw" reports the model's own log-probabilities, though the draw obeys every setting.
    drawn = jax_sample.sample_with_logprobs(
        keys, edited, kind="raw", top_n=top_n, **batch["filters"]
    )
    return (drawn.token, drawn.logprob, drawn.top_tokens, drawn.top_logprobs), caches


def row_of(sequence: Sequence, context: int, bias_length: int) -> Batch:
    """One slot's part of the batch. Lists are padded with -1, so that no shape ever changes."""

    def padded(values: Any, length: int, dtype: type = np.int32) -> np.ndarray:
        return np.array([*values, *[-1] * (length - len(values))], dtype)

    request, bias = sequence.request, sequence.request.logit_bias
    if len(sequence.output) < request.min_tokens:
        # Unlike -inf, this lets the text end if a grammar should allow nothing else, as vLLM does.
        bias = bias | {gpt2.END_OF_TEXT: -1e30}
    return {
        "token": np.int32((sequence.prompt + sequence.output)[sequence.position]),
        "position": np.int32(sequence.position),
        "seed": np.uint32(divmod(request.seed % 2**64, 2**32)),
        "prompt": padded(sequence.prompt, context),
        "output": padded(sequence.output, context),
        "bias": (padded(bias, bias_length), padded(bias.values(), bias_length, np.float32)),
        "penalties": {
            "repetition": np.float32(request.repetition_penalty),
            "presence": np.float32(request.presence_penalty),
            "frequency": np.float32(request.frequency_penalty),
        },
        "filters": {
            "temperature": np.float32(request.temperature),
            "top_k": np.int32(request.top_k),
            "top_p": np.float32(request.top_p),
            "min_p": np.float32(request.min_p),
        },
    }


def advance(
    sequence: Sequence, tokenizer: Any, token: int, logprob: float, *top: list[Any]
) -> dict[str, Any] | None:
    """Takes one slot's results of a step. Returns the response if the request has now ended."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"id": token, "token": tokenizer.decode([token]), "logprob": round(logprob, 4)}

    def response(text: str, reason: str) -> dict[str, Any]:
        fields = {"id": request.id, "text": text, "finish_reason": reason, "seed": request.seed}
        return fields if request.logprobs is None else fields | {"logprobs": sequence.logprobs}

    request = sequence.request
    sequence.position += 1
    # The prompt goes in a token a step too, and what is drawn meanwhile is dropped.
    if sequence.position < len(sequence.prompt):
        return None
    earlier = tokenizer.decode(sequence.output)
    if token < 0:  # The row had a NaN. The other rows are not affected.
        return response(earlier, "error")
    if token == gpt2.END_OF_TEXT:
        return response(earlier, "stop")
    sequence.output.append(token)
    likeliest = list(map(entry, *top))[: request.logprobs or 0]
    sequence.logprobs.append(entry(token, logprob) | {"top_logprobs": likeliest})

    text = tokenizer.decode(sequence.output)
    # A stop string counts only if this token completes it, and min_tokens have come before.
    complete = len(earlier.rstrip("\N{REPLACEMENT CHARACTER}"))
    stops = {text.find(stop, max(complete - len(stop) + 1, 0)) for stop in request.stop} - {-1}
    if stops and len(sequence.output) > request.min_tokens:
        return response(text[: min(stops)], "stop")
    return response(text, "length") if len(sequence.output) == request.max_tokens else None


def serve(
    weights: gpt2.Weights, tokenizer: Any, sequences: list[Sequence], size: int, context: int
) -> Iterator[dict[str, Any]]:
    """Yields each response as it ends. A waiting request takes the slot at the next step."""
    top_n = max(s.request.logprobs or 0 for s in sequences)
    bias_length = 1 + max(len(s.request.logit_bias) for s in sequences)  # 1 is for min_tokens.
    # An empty slot still takes part, because the model's rounding may depend on the batch's shape.
    idle = Sequence(Request(prompt="idle", temperature=0), [gpt2.END_OF_TEXT])
    caches = jax.vmap(lambda: gpt2.empty_cache(weights, context), axis_size=size)()
    waiting, slots = collections.deque(sequences), [idle] * size
    while waiting or any(s is not idle for s in slots):
        slots = [waiting.popleft() if s is idle and waiting else s for s in slots]
        rows = [row_of(s, context, bias_length) for s in slots]
        results, caches = step(weights, caches, jax.tree.map(lambda *x: np.stack(x), *rows), top_n)
        for slot, row in enumerate(zip(*(x.tolist() for x in results), strict=True)):
            if slots[slot] is not idle and (response := advance(slots[slot], tokenizer, *row)):
                slots[slot] = idle
                yield response


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    sample_file = Path(__file__).with_name("requests.jsonl")
    parser.add_argument("requests", nargs="?", type=Path, default=sample_file, help="JSON Lines")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--slots", type=positive, default=4, help="requests that run at once")
    parser.add_argument("--context", type=positive, default=128, help="tokens that a slot holds")
    args = parser.parse_args()
    try:
        requests = request_file.read(args.requests)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot use {args.requests}: {error}")
    weights, tokenizer = load_model(args.model)
    if args.context > (longest := len(weights["wpe.weight"])):
        sys.exit(f"error: --context is {args.context}; this model takes at most {longest}")
    sequences = [Sequence(request, tokenizer.encode(request.prompt).ids) for request in requests]
    for s in sequences:
        if len(s.prompt) + s.request.max_tokens > args.context:
            sys.exit(
                f"error: {s.request.id}: {len(s.prompt)} prompt tokens and max_tokens "
                f"{s.request.max_tokens} exceed --context, {args.context}"
            )
    for response in serve(weights, tokenizer, sequences, args.slots, args.context):
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
