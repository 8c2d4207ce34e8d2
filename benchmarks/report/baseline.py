"""Our times beside those of another copy of jax_sample in the same run."""

import statistics

from harness.selection import family
from report.tables import contenders, table
from report.times import Times
from suites import SUITES

# A cell counts as slower if it loses both this share and these microseconds.
MARGINS = ((0.05, 0.5), (0.1, 1.0))
WORST = 3


def _pairs(times: Times, suite: str) -> dict[str, tuple[float, float]]:
    cells, found = times.of(suite), {}
    for theirs in (by for by in contenders(times, cells) if family(by) == "baseline"):
        variant = theirs.removeprefix("baseline")
        for cell, pair in times.pairs(cells, f"ours{variant}", theirs).items():
            found[f"{cell}{variant.replace('+', ', ')}"] = pair
    return found


def comparison(times: Times) -> str:
    """The mean of each suite, and its worst cells by share and by microseconds."""
    means, worst = [], []
    for suite in SUITES:
        if not (pairs := _pairs(times, suite)):
            continue
        shares = {cell: ours / theirs - 1 for cell, (ours, theirs) in pairs.items()}
        gaps = {cell: ours - theirs for cell, (ours, theirs) in pairs.items()}
        mean = statistics.geometric_mean(1 + share for share in shares.values())
        slower = [sum(shares[x] > share and gaps[x] > gap for x in pairs) for share, gap in MARGINS]
        means.append([f"`{suite}`", len(pairs), f"{mean:.3f}", *slower])
        ranked = (sorted(pairs, key=x.__getitem__, reverse=True)[:WORST] for x in (shares, gaps))
        for cell in dict.fromkeys(cell for cells in ranked for cell in cells if gaps[cell] > 0):
            changes = f"{shares[cell]:+.1%}", f"{gaps[cell]:+.1f}"
            worst.append([f"`{suite}`", cell, *pairs[cell], *changes])
    counts = [f"Slower by {share:.0%} and {gap:g} us" for share, gap in MARGINS]
    tables = (
        table(["Suite", "Cells", "Our time over the baseline's, geometric mean", *counts], means),
        table(["Suite", "Worst cells", "Ours, us", "Baseline, us", "Change", "Change, us"], worst),
    )
    return "\n\n".join(filter(None, tables))
