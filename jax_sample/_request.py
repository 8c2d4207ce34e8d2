"""The static description of one call of the primitive."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax

from ._arguments.table import RESULTS
from ._noise import Noise

Arrays = dict[str, jax.Array]
Shape = tuple[Any, ...]  # Sizes may be symbolic under jax.export.
Implementation = Literal["fused", "cub", "xla"]
Kind = Literal["raw", "tempered", "filtered"]

# Optional FFI attributes that change the route and never the result. Tests and benchmarks set them.
TUNING: dict[str, int | str] = {}


class Request(NamedTuple):
    batch: Shape
    results: tuple[str, ...] = ()
    implementation: Implementation | None = None
    vocab_axis: Hashable | None = None
    xla_may_split_rows: bool = True  # False once it is known that no automatic mesh axis does.
    # The static fields of a `Logits`.
    head_dtype: Any = None
    soft_cap: float | None = None
    vocab_size: int | None = None
    noise: Noise = Noise()
    temperature_last: bool = False
    kind: Kind = "filtered"
    top_n: int = 0
    num_scored: Any = 0
    # `verify_draft`'s K + 1, and the `soft_cap` and `vocab_size` of its draft.
    num_positions: Any = 0
    draft_soft_cap: float | None = None
    draft_vocab_size: int | None = None
    # What Python knows of the settings: that every row is greedy, or has top-k on and this small.
    all_greedy: bool = False
    top_k_bound: int | None = None
    tuning: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def new(cls, batch: Shape, **fields: Any) -> "Request":
        """A public call's request, which takes the tuning that is now in force."""
        return cls(batch, tuning=tuple(TUNING.items()), **fields)

    @property
    def verifies(self) -> bool:
        return "num_accepted" in self.results

    def but(self, **changes: Any) -> "Request":
        return self._replace(**changes)

    def on_rows(self, batch: Shape, *results: str) -> "Request":
        """A request with the same logits and filters, which draws nothing."""
        return self.but(batch=batch, results=results, noise=Noise())

    def for_other_logits(self, batch: Shape, *results: str, **options: Any) -> "Request":
        """A request that runs on the same implementation, and shares nothing else."""
        return Request(batch, results, self.implementation, tuning=self.tuning, **options)

    def noise_place(self, operands: Arrays) -> jax.Array:
        """Rows that were taken out of a larger batch bring their places in its noise with them."""
        return (
            operands["noise_place"] if "noise_place" in operands else self.noise.place(self.batch)
        )

    def shape_of(self, result: str) -> Shape:
        width = RESULTS[result].width
        if width == 0:
            return self.batch
        return (*self.batch, getattr(self, width) if isinstance(width, str) else width)
