"""Reads OpenAI-style completion requests from a file, for serve.py."""

import difflib
import json
import math
import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import gpt2

VOCAB = gpt2.END_OF_TEXT + 1


class Request(NamedTuple):
    id: Any
    prompt: str
    stop: list[str]
    logit_bias: dict[int, float]
    seed: int
    logprobs: int | None = None  # How many of the likeliest tokens to list beside each drawn one.
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


# Each number's type, and the least and the greatest value that this server takes.
NUMBERS = {
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, 20),
    "max_tokens": (int, 1, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 2),
    "top_k": (int, -1, 2**31 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
}
# These fields of the API do not change the text.
IGNORED = ("model", "user", "stream", "stream_options")
# These would, and are taken only with the value that turns them off.
OFF = {"n": 1, "best_of": 1, "echo": False, "suffix": ""}


def read(path: Path) -> list[Request]:
    """Takes one object a line, objects over several lines, an array, or a Batch API input file.

    Raises ValueError, with the line and the cause, if a request cannot be served as it is written.
    """
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data))  # Windows tools write a BOM, or UTF-16.
    requests, between = [], re.compile(r"[\s,\[\]]*")
    start = between.match(text).end()
    while start < len(text):
        fields, end = json.JSONDecoder().raw_decode(text, start)
        line = text.count("\n", 0, start) + 1
        try:
            requests.append(parse(fields, default_id=f"line {line}"))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        start = between.match(text, end).end()
    if not requests:
        raise ValueError("it holds no request")
    return requests


def parse(given: Any, default_id: str) -> Request:
    if not isinstance(given, dict):
        raise wrong("a request", given, 'an object, such as {"prompt": "Hello"}')
    if isinstance(given.get("body"), dict):
        given = given["body"] | {"custom_id": given.get("custom_id")}
    fields = {name: x for name, x in given.items() if x is not None and name not in IGNORED}
    if "messages" in fields:
        raise ValueError('GPT-2 is no chat model: give a "prompt" in place of "messages"')
    for name, off in OFF.items():
        if fields.pop(name, off) != off:
            raise wrong(name, given[name], f"{json.dumps(off)} in this example")

    # The chat API spells these two differently.
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("logprobs") is True:
        fields["logprobs"] = fields.pop("top_logprobs", 0)
    elif "top_logprobs" in fields:
        raise ValueError('top_logprobs needs "logprobs": true')
    elif fields.get("logprobs") is False:
        del fields["logprobs"]

    fields.setdefault("seed", secrets.randbits(32))
    request = Request(
        id=fields.pop("custom_id", fields.pop("id", default_id)),
        prompt=string("prompt", fields.pop("prompt", None)),
        stop=stop_strings(fields.pop("stop", [])),
        logit_bias=logit_bias(fields.pop("logit_bias", {})),
        **{
            name: number(name, fields.pop(name), *NUMBERS[name]) for name in fields & NUMBERS.keys()
        },
    )
    for name in fields:
        hints = [f'; did you mean "{x}"?' for x in difflib.get_close_matches(name, Request._fields)]
        raise ValueError(
            f"{json.dumps(name)} is no field that this example knows{''.join(hints[:1])}"
        )
    if request.min_tokens > request.max_tokens:
        raise wrong("min_tokens", request.min_tokens, f"at most max_tokens, {request.max_tokens}")
    return request


def wrong(name: str, value: Any, wanted: str) -> ValueError:
    shown = "missing" if value is None else json.dumps(value)
    return ValueError(f"{name} is {shown}; it must be {wanted}")


def number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    in_range = type(value) in (int, float) and least <= value <= most
    if not in_range or (kind is int and value % 1 != 0):
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise wrong(name, value, f"a {'whole ' if kind is int else ''}number {limits}")
    return kind(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value or value.encode(errors="replace").decode() != value:
        raise wrong(name, value, "one string of valid Unicode that is not empty")
    return value


def stop_strings(value: Any) -> list[str]:
    return [string("stop", x) for x in (value if isinstance(value, list) else [value])]


def logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise wrong("logit_bias", value, 'an object, such as {"50256": -100}')
    for token in value:
        if not token.strip().isdecimal() or int(token) >= VOCAB:
            raise wrong("a key of logit_bias", token, f"a token's number, from 0 to {VOCAB - 1}")
    return {int(t): number(f"logit_bias[{t}]", x, float, -100, 100) for t, x in value.items()}
