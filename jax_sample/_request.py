"""What the primitive takes and gives: named arrays, and a static description of the call.

Every operand has the batch's rank, with axes that are full or 1. Those in `WIDE_OPERANDS` have one
more axis at the end.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]
Implementation = Literal["fused", "cub", "xla"]
Kind = Literal["raw", "tempered", "filtered"]
Mode = Literal["low", "high"]

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "random_val")
WIDE_OPERANDS = ("logits", "bitmask", "key", "noise_place")

RESULT_DTYPES = {
    "token": jnp.int32,
    "logprob": jnp.float32,
    "top_tokens": jnp.int32,
    "top_logprobs": jnp.float32,
    "num_kept": jnp.int32,
    "row_max": jnp.float32,  # NaN in an invalid row
    # Kept are the tokens above `cut_logit`, and those equal to it up to `cut_index`.
    "cut_logit": jnp.float32,
    "cut_index": jnp.int32,
}
CUT_RESULTS = ("row_max", "cut_logit", "cut_index")

# Optional FFI attributes that change the route and never the result. Tests and benchmarks set them.
TUNING: dict[str, int | str] = {}


@dataclasses.dataclass(frozen=True)
class Request:
    batch: tuple[Any, ...]  # sizes are symbolic under jax.export
    results: tuple[str, ...] = ()
    implementation: Implementation | None = None
    # Rows that differ along these axes take successive stretches of their key's stream.
    noise_axes: tuple[int, ...] = ()
    high_noise: bool = False
    temperature_last: bool = False
    kind: Kind = "filtered"
    top_n: int = 0
    # What Python knows of the settings: that every row is greedy, or has top-k on and this small.
    all_greedy: bool = False
    top_k_bound: int | None = None
    tuning: tuple[tuple[str, int | str], ...] = dataclasses.field(
        default_factory=lambda: tuple(TUNING.items())
    )

    def but(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    def shape_of(self, result: str) -> tuple[Any, ...]:
        return (*self.batch, self.top_n) if result.startswith("top_") else self.batch
