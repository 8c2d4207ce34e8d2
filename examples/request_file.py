"""Reads OpenAI-style completion requests from a file of JSON Lines, for serve.py."""

import codecs
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gpt2
from pydantic import BaseModel, Field, ValidationError, model_validator

Text = Annotated[str, Field(min_length=1)]
Token = Annotated[int, Field(ge=0, le=gpt2.END_OF_TEXT)]

# These fields of the API do not change the text.
IGNORED = ("model", "user", "stream", "stream_options")


class Request(BaseModel, extra="forbid", allow_inf_nan=False):
    id: Any = None
    prompt: Text
    stop: list[Text] = Field(default_factory=list)
    logit_bias: dict[Token, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: int = Field(default_factory=lambda: secrets.randbits(32), ge=-(2**63), lt=2**64)
    logprobs: int | None = Field(None, ge=0, le=20)  # How many of the likeliest tokens to list.
    max_tokens: int = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    # These would change the text, and are taken only with the value that turns them off.
    n: Literal[1] = 1
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @model_validator(mode="before")
    @classmethod
    def from_other_spellings(cls, given: Any) -> Any:
        """Takes nulls, the lines of the Batch API, and the chat API's names."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("body"), dict):
            given = given["body"] | {"custom_id": given.get("custom_id")}
        fields = {name: x for name, x in given.items() if x is not None and name not in IGNORED}
        for theirs, ours in (("custom_id", "id"), ("max_completion_tokens", "max_tokens")):
            if theirs in fields:
                fields[ours] = fields.pop(theirs)
        if isinstance(fields.get("logprobs"), bool):
            fields["logprobs"] = fields.pop("top_logprobs", 0) if fields["logprobs"] else None
        if "top_logprobs" in fields:
            raise ValueError('top_logprobs needs "logprobs": true')
        for name, value in fields.items():
            if isinstance(value, bool) and name != "echo":  # pydantic would read it as 0 or 1.
                raise ValueError(f"{name} must not be true or false")
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        return fields

    @model_validator(mode="after")
    def check_lengths(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens, {self.max_tokens}")
        return self


def read(path: Path) -> list[Request]:
    """Raises ValueError, with the line and the field, if a request cannot be served as written."""
    requests = []
    for number, line in enumerate(path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            request = Request.model_validate_json(line)
        except ValidationError as error:
            raise ValueError(f"line {number}: {'; '.join(map(describe, error.errors()))}") from None
        request.id = f"line {number}" if request.id is None else request.id
        requests.append(request)
    if not requests:
        raise ValueError("it holds no request")
    return requests


def describe(error: Any) -> str:
    # pydantic sees one line at a time, so to it every line is the first.
    message = error["msg"].removeprefix("Value error, ").replace(" at line 1 column", " at column")
    if error["type"] in ("json_invalid", "model_type"):
        return f"{message}. The file must be JSON Lines in UTF-8: one whole object on each line"
    return f"{'.'.join(map(str, error['loc']))}: {message}" if error["loc"] else message
