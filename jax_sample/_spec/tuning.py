"""The numbers that choose a route. None of them changes a result beyond the tolerance."""

from typing import Literal, NamedTuple

Implementation = Literal["fused", "cub", "xla"]


class Tuning(NamedTuple):
    """Tests and benchmarks pass one as `implementation`, to reach a route that is not the default.

    The GPU's numbers were measured on Hopper. xla_ffi/cuda/tuning.h has those of the kernels.
    """

    implementation: Implementation | None = None

    # The handlers get these as attributes, and choose for themselves where one is left empty.
    instruction_set: str = ""
    block_threads: int = 0
    cluster_blocks: int = 0
    block_tiles: int = 0

    # Up to this top-k, plain JAX does best to take the first tokens and work on those alone.
    small_top_k: int = 1024
    # From this many draws a row, `mode="cdf"` sums the row once and searches the sums.
    many_cdf_draws: int = 40
    # From this many, a Gumbel draw under top-k selects its cut once. Fewer run side by side anyway.
    many_gumbel_draws: int = 4096
    # Each of those draws goes through the row's first k tokens, so k may be only this large.
    most_candidates: int = 2048
    # The handlers list first tokens in rank order a few at a time, and go over the row for each
    # few. A longer list than this they only select, and XLA sorts it.
    most_in_order_on_cpu: int = 2048
    most_in_order_on_gpu: int = 256
    # A head is applied to between this few and this many rows at a time. Each slice reads the head
    # and adds to its gradient, which the matmuls of a longer slice hide better.
    least_slice_rows: int = 256
    most_slice_rows: int = 2048

    @property
    def attributes(self) -> dict[str, int | str]:
        names = ("instruction_set", "block_threads", "cluster_blocks", "block_tiles")
        return {name: getattr(self, name) for name in names if getattr(self, name)}
