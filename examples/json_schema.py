"""Lets GPT-2 write only JSON that fits a schema, with llguidance's token bitmask."""

import json
import sys
from pathlib import Path
from typing import Any

import gpt2
import jax
import llguidance
import llguidance.numpy
from generate import checked_settings, command_line, decode, load

import jax_sample

# Every value is bounded: GPT-2 is in no hurry to close a string or a list.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,11} [A-Z][a-z]{2,11}$"},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "job": {"enum": ["baker", "doctor", "pilot", "teacher"]},
        "married": {"type": "boolean"},
    },
    "required": ["name", "age", "job", "married"],
    "additionalProperties": False,
}


def read_grammar(path: Path | None) -> str:
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        schema = json.loads(path.read_text()) if path else SCHEMA
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=spacing)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read the schema {path}: {error}")
    if error := llguidance.LLMatcher.validate_grammar(grammar):
        sys.exit(f"error: cannot use the schema {path}: {error}")
    return grammar


def main() -> None:
    parser = command_line(__doc__, "Here is one of our customers, in JSON:\n", tokens=100)
    parser.add_argument("--schema", type=Path, help="a JSON Schema file, in place of the built-in")
    args = parser.parse_args()
    settings = checked_settings(args)
    grammar = read_grammar(args.schema)
    weights, tokenizer, prompt = load(args.model, args.prompt, args.tokens)
    vocabulary = llguidance.LLTokenizer(
        gpt2.model_file(args.model, "tokenizer.json"), eos_token=gpt2.END_OF_TEXT
    )
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    bitmask = llguidance.numpy.allocate_token_bitmask(1, vocabulary.vocab_size)

    @jax.jit(donate_argnames="cache")
    def step(
        weights: gpt2.Weights,
        cache: gpt2.Cache,
        token: jax.Array,
        position: int,
        key: jax.Array,
        bitmask: jax.Array,
    ) -> Any:
        logits, cache = gpt2.forward(weights, cache, token[None], position)
        return jax_sample.sample(key, logits[0], bitmask=bitmask, **settings), cache

    # The matcher runs on the host and needs each token, so this loop is Python's.
    cache = gpt2.prefill(weights, prompt, args.tokens)
    token, written = prompt[-1], []
    for key in jax.random.split(jax.random.key(args.seed), args.tokens):
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmask)
        position = len(prompt) - 1 + len(written)
        token, cache = step(weights, cache, token, position, key, bitmask[0])
        written.append(int(token))
        if not matcher.consume_token(written[-1]):
            sys.exit(f"error: llguidance stopped: {matcher.get_error()}")
        if matcher.is_stopped():
            print(decode(tokenizer, written))
            return
    sys.exit(f"error: unfinished after --tokens {args.tokens}: {decode(tokenizer, written)}")


if __name__ == "__main__":
    main()
