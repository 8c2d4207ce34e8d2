"""What each named array is: its type, its width, its default and its range.

`OPERANDS` and `RESULTS` are the primitive's. xla_ffi/ has the same table, and a test compares them.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

INT32_MAX = 2**31 - 1
TINY = float(jnp.finfo(jnp.float32).tiny)


class Range(NamedTuple):
    words: str
    contains: Callable[[Any], Any]  # Takes NumPy or JAX arrays, and is false for NaN.


NOT_NEGATIVE = Range("0 or more", lambda x: x >= 0)
UNIT_INTERVAL = Range("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
FINITE = Range("finite in float32", lambda x: abs(x) < math.inf)
# XLA may take a subnormal number for zero.
POSITIVE = Range("finite and above 0 in float32", lambda x: (x >= TINY) & (x < math.inf))


class Filter(NamedTuple):
    """What the shortcuts may assume of a setting that drops tokens. By default, nothing."""

    # These two take a NumPy value, and say it of each row. The first also takes V.
    is_off: Callable[[Any, int], Any] = lambda value, vocab: False
    is_greedy: Callable[[Any], Any] = lambda value: False
    # Whether it keeps the same tokens when it sees only those that top-k keeps.
    follows_top_k: bool = False


@dataclasses.dataclass(frozen=True)
class Input:
    """An array with the batch's axes, each full or 1, and one more unless its width is 1."""

    dtype: Any  # None keeps the float type that logits are stored in.
    width: int | None = 1  # The number of values for each row. None is any number.
    default: float | None = None  # Only a setting has one. It stands in when the array is absent.
    range: Range | None = None
    by_position: bool = False  # Whether, in `verify_draft`, it has the logits' axis of positions.
    vocab_at: int | None = None  # A part of a head has no batch axes. This one is its vocabulary.
    filter: Filter = dataclasses.field(default_factory=Filter)  # It means something in a setting.

    def admits(self, values: Any) -> Any:
        return self.range.contains(values) if self.range else jnp.ones_like(values, bool)


@dataclasses.dataclass(frozen=True)
class Result:
    """An array with the batch's shape, and one more axis unless its width is 0."""

    dtype: Any
    in_invalid_row: float
    width: int | str = 0  # A string names the field of the request that holds it.


PENALTIES = {
    "repetition": Input(jnp.float32, default=1, range=POSITIVE),
    "presence": Input(jnp.float32, default=0, range=FINITE),
    "frequency": Input(jnp.float32, default=0, range=FINITE),
}
EDITS = PENALTIES | {
    "bias_tokens": Input(jnp.int32, width=None, by_position=True),
    "bias_values": Input(jnp.float32, width=None, by_position=True),
    "output_tokens": Input(jnp.int32, width=None),
    # More output tokens: the drafted ones before a position. The long list is then held only once.
    "earlier_tokens": Input(jnp.int32, width=None, by_position=True),
    "prompt_tokens": Input(jnp.int32, width=None),
}
# All that makes a row. In `verify_draft` the draft has these too, with "draft_" before each name.
ROW = EDITS | {
    "logits": Input(None, width=None),
    "bitmask": Input(jnp.int32, width=None, by_position=True),
}
NOISE = {
    "key": Input(jnp.uint32, width=2),
    # A row's number in the array of noise, and that array's count of rows.
    "noise_place": Input(jnp.uint32, width=2),
}
SETTINGS = {
    # At 0 it drops all tokens but the first.
    "temperature": Input(
        jnp.float32,
        default=1,
        range=NOT_NEGATIVE,
        filter=Filter(lambda t, _: t == 1, lambda t: t == 0, True),
    ),
    "top_k": Input(
        jnp.int32,
        default=0,
        filter=Filter(lambda k, vocab: (k <= 0) | (k >= vocab), lambda k: k == 1, True),
    ),
    "top_p": Input(
        jnp.float32,
        default=1,
        range=NOT_NEGATIVE,
        filter=Filter(lambda p, _: p >= 1, lambda p: p == 0, follows_top_k=True),
    ),
    "min_p": Input(
        jnp.float32,
        default=0,
        range=UNIT_INTERVAL,
        filter=Filter(lambda p, _: p == 0, follows_top_k=True),
    ),
    "random_val": Input(
        jnp.float32, default=1, range=UNIT_INTERVAL, filter=Filter(is_greedy=lambda u: u == 0)
    ),
}
# Speculation has these once for a sequence, and the rest of a row for each position.
PER_SEQUENCE = ("output_tokens", "prompt_tokens", *PENALTIES, *SETTINGS)
# The batch's last axis is then a tree's nodes, and these list all of them.
TREE = {"parents": Input(jnp.int32, width=None), "node_tokens": Input(jnp.int32, width=None)}
OPERANDS = {
    **ROW,
    **NOISE,
    **SETTINGS,
    "scored_tokens": Input(jnp.int32, width=None),
    "draft_tokens": Input(jnp.int32, width=None),
    # For each token of the target, its column in the draft's logits, or -1.
    "draft_columns": Input(jnp.int32, width=None),
    **TREE,
}

# With a head, `logits` holds hidden states. Plain JAX applies it, and `allowed`, before the
# primitive.
HEAD = {
    "head": Input(None, vocab_at=1),
    "embedding": Input(None, vocab_at=0),
    "head_bias": Input(jnp.float32, vocab_at=0),
}
LOGITS_PARTS = {**ROW, **HEAD, "allowed": Input(jnp.int32, width=None, by_position=True)}
# The parts of a call's logits have one of these before their names. A divergence's second has "q_".
PREFIXES = ("", "draft_", "q_")
INPUTS = {
    **OPERANDS,
    **{prefix + name: part for prefix in PREFIXES for name, part in LOGITS_PARTS.items()},
    "tokens": Input(jnp.int32),
    "where": Input(jnp.bool_),
    "draft_vocab": Input(jnp.int32, width=None),
}
LOGITS = tuple(f"{prefix}logits" for prefix in PREFIXES)

RESULTS = {
    "token": Result(jnp.int32, -1),
    "logprob": Result(jnp.float32, math.nan),
    "top_tokens": Result(jnp.int32, -1, width="top_n"),
    "top_logprobs": Result(jnp.float32, math.nan, width="top_n"),
    # Only the handlers have this. With it, they may give the three lists in any order.
    "top_logits": Result(jnp.float32, math.nan, width="top_n"),
    "num_kept": Result(jnp.int32, 0),
    "row_max": Result(jnp.float32, math.nan),
    # Kept are the tokens above `cut_logit`, and those equal to it up to `cut_index`.
    "cut_logit": Result(jnp.float32, math.nan),
    "cut_index": Result(jnp.int32, -1),
    # The least and the greatest stored logit that a soft cap turns into `cut_logit`.
    "stored_cut": Result(jnp.float32, math.nan, width=2),
    "scored_logprobs": Result(jnp.float32, math.nan, width="num_scored"),
    "scored_ranks": Result(jnp.int32, 0, width="num_scored"),
    "entropy": Result(jnp.float32, math.nan),
    # log(sum(exp(z))) over the distribution that `kind` names. It is -inf if all logits are.
    "log_total": Result(jnp.float32, math.nan),
    # Plain JAX adds these two to what a back end gives: the mean and the number of the finite ones.
    "mean_logprob": Result(jnp.float32, math.nan),
    "num_finite": Result(jnp.int32, 0),
    # The nodes that a walk down a tree reaches, and then -1. At the others, results are garbage.
    "path": Result(jnp.int32, -1),
    # `verify_draft`'s. Its batch is the sequences, and its rows and settings have one more axis.
    "num_accepted": Result(jnp.int32, -1),
    "verified_tokens": Result(jnp.int32, -1, width="num_positions"),
}
TOP_RESULTS = ("top_tokens", "top_logprobs")
MEAN_RESULTS = ("mean_logprob", "num_finite")


def settings_with(trait: str) -> list[str]:
    """The settings for which this field of `Filter` is true."""
    return [name for name, setting in SETTINGS.items() if getattr(setting.filter, trait)]
