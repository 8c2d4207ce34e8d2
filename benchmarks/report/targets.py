"""What the project aims for on a Hopper card, and whether a run gets there."""

import statistics
from collections.abc import Iterator

from report.tables import table
from report.times import Times

# What is measured, its figure in each cell, whether the bound is the most allowed, and the bound.
Target = tuple[str, list[float], bool, float]
AT_MOST, AT_LEAST = True, False
MOST_LISTED = 3


def _targets(times: Times) -> Iterator[Target]:
    def over(suite: str, mode: str, a: str, b: str, b_mode: str | None = None) -> list[float]:
        cells = (cell for cell in times.of(suite, mode) if cell.model != "normal")
        return [x / y for x, y in times.pairs(cells, a, b, b_mode).values()]

    def loss(mode: str, other: str, ours: str = "ours", like: str | None = None) -> list[float]:
        return over("losses", mode, ours, other, like)

    def gigabytes(mode: str) -> list[float]:
        found = (times.record(cell, "ours") for cell in times.of("losses", mode))
        return [x["scratch_bytes"] / 1e9 for x in found if x and "scratch_bytes" in x]

    def mean(ratios: list[float]) -> list[float]:
        return ratios and [statistics.geometric_mean(ratios)]

    yield "cross-entropy, time over Levanter's", loss("cross_entropy", "levanter"), AT_MOST, 1
    yield "cross-entropy, time over Liger's", loss("cross_entropy", "liger"), AT_MOST, 1.03
    yield "cross-entropy, GB of scratch", gigabytes("cross_entropy"), AT_MOST, 1.5
    yield "GRPO, time over cross-entropy", loss("grpo", "ours", like="cross_entropy"), AT_MOST, 1.04
    yield "half padding, time over stored logits", loss("half_padding", "jax"), AT_MOST, 0.62
    yield "the same by `score`", loss("half_padding", "jax", "ours+score"), AT_MOST, 0.85
    yield "a frozen head, time over stored logits", loss("frozen_head", "jax"), AT_MOST, 0.95
    yield "a teacher's KL, time over stored logits", loss("teacher_kl", "jax"), AT_MOST, 1
    yield "a teacher's KL, GB of scratch", gigabytes("teacher_kl"), AT_MOST, 2.8

    for mode, bound in {"draft": 1, "draft_k_p": 3, "draft_block": 1}.items():
        yield f"`{mode}`, lead over vLLM", over("drafts", mode, "vllm", "ours"), AT_LEAST, bound
    by_block = over("drafts", "draft_block", "ours", "ours", "draft")
    yield "`draft_block`, time over `draft`", by_block, AT_MOST, 2
    tree = over("trees", "tree", "ours", "ours", "every_node")
    yield "a tree, time over sampling every node", tree, AT_MOST, 0.6
    yield "32 draws, time over 32 bare calls", over("host", "plain", "ours", "floor"), AT_MOST, 1.5

    top_p, top_k_p = (over("grid", mode, "peer", "ours") for mode in ("top_p", "top_k_p"))
    yield "`top_p`, mean lead over the fastest peer", mean(top_p), AT_LEAST, 3
    yield "`top_p`, lead in each cell", top_p, AT_LEAST, 1.5
    yield "`top_k_p`, mean lead over the fastest peer", mean(top_k_p), AT_LEAST, 4.3
    by_cdf = over("rollouts", "rollout_p", "vllm", "ours+cdf")
    yield '`rollout_p` with `mode="cdf"`, lead over vLLM', by_cdf, AT_LEAST, 15
    yield "`serve_all`, lead over vLLM", over("steps", "serve_all", "vllm", "ours"), AT_LEAST, 18


def verdicts(times: Times) -> str:
    rows = []
    for title, figures, at_most, bound in _targets(times):
        if figures:
            worst = max(figures) if at_most else min(figures)
            listed = " / ".join(f"{x:.2f}" for x in figures)
            rows.append([
                title,
                listed if len(figures) <= MOST_LISTED else f"{worst:.2f} at worst",
                f"at {'most' if at_most else 'least'} {bound:g}",
                "yes" if (worst <= bound if at_most else worst >= bound) else "**no**",
            ])  # fmt: skip
    return table(["What", "Measured", "Target", "Met"], rows)
