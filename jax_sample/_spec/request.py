"""The static description of one call of the primitive."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax

from .arrays import Arrays
from .table import RESULTS
from .tuning import Implementation, Tuning

Shape = tuple[Any, ...]  # Sizes may be symbolic under jax.export.
Kind = Literal["raw", "tempered", "filtered"]
Mode = Literal["low", "high", "cdf"]

# jax 0.12.2 has the option. A later jax that lacks it will have dropped the legacy numbers.
_LEGACY_WITHOUT_OPTION = jax.__version_info__ < (0, 12, 2)


class Noise(NamedTuple):
    """Which random numbers a call draws with, and where each of its rows finds them."""

    mode: Mode = "low"
    # Rows that differ along these batch axes take successive rows of their key's stream.
    axes: tuple[int, ...] = ()
    # The random bits in a uniform number: 23, or 24 under `jax_legacy_random_uniform=False`.
    uniform_bits: int = 23

    @classmethod
    def as_jax_is_set(cls, mode: Mode | None) -> "Noise":
        """The noise that `jax.random.categorical` would use now."""
        if mode is None:
            mode = "high" if jax.config.jax_high_dynamic_range_gumbel else "low"  # type: ignore
        is_legacy = getattr(jax.config, "jax_legacy_random_uniform", _LEGACY_WITHOUT_OPTION)
        return cls(mode, uniform_bits=23 if is_legacy else 24)

    def along(self, axes: Any) -> "Noise":
        return self._replace(axes=tuple(axes))


class Request(NamedTuple):
    batch: Shape
    results: tuple[str, ...] = ()
    vocab_axis: Hashable | None = None
    xla_may_split_rows: bool = True  # False once it is known that no automatic mesh axis does.
    # The static fields of a `Logits`.
    head_dtype: Any = None
    # JAX's matmul precision at the call. A derivative is traced later, when another may be set.
    head_precision: str | None = None
    in_slices: bool = False  # Whether the head is applied to a slice of the rows at a time.
    soft_cap: float | None = None
    vocab_size: int | None = None
    noise: Noise = Noise()
    temperature_last: bool = False
    kind: Kind = "filtered"
    top_n: int = 0
    num_scored: Any = 0
    # A draft's K + 1 or a tree's N, the method, and the draft's own `soft_cap` and `vocab_size`.
    num_positions: Any = 0
    by_block: bool = False
    draft_soft_cap: float | None = None
    draft_vocab_size: int | None = None
    # What Python knows of the settings: that every row is greedy, or has top-k on and this small.
    all_greedy: bool = False
    top_k_bound: int | None = None
    tuning: Tuning = Tuning()

    @property
    def implementation(self) -> Implementation | None:
        return self.tuning.implementation

    @property
    def verifies(self) -> bool:
        return "num_accepted" in self.results

    @property
    def walks(self) -> bool:
        return "path" in self.results

    def but(self, **changes: Any) -> "Request":
        return self._replace(**changes)

    def on_rows(self, batch: Shape, *results: str) -> "Request":
        """A request with the same logits and filters, which draws nothing."""
        return self.but(batch=batch, results=results, noise=Noise())

    def for_other_logits(self, batch: Shape, *results: str, **options: Any) -> "Request":
        """A request that runs on the same implementation, and shares nothing else."""
        return Request(batch, results, tuning=self.tuning, **options)

    def shape_of(self, result: str) -> Shape:
        width = RESULTS[result].width
        if width == 0:
            return self.batch
        return (*self.batch, getattr(self, width) if isinstance(width, str) else width)


Solve = Callable[[Arrays, Request], Arrays]
