"""The Markdown tables of times."""

import statistics
from collections.abc import Iterable
from typing import Any

from harness.results import Record
from harness.selection import PEERS, family
from harness.workloads import MODES
from report.times import Cell, Times

NAMES = {
    "flashinfer": "FlashInfer",
    "vllm": "vLLM",
    "liger": "Liger",
    "levanter": "Levanter",
    "jax": "plain JAX",
}
HEADINGS = {"model": "Logits", "dtype": "Type", "rows": "Rows", "vocab": "Tokens", "mode": "Step"}


def name(by: str) -> str:
    own = NAMES.get(family(by), family(by)) + by.removeprefix(family(by))
    return own.replace("+", ", ").replace("/", " ")


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 99.95 else 1}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    """It is empty if it has no rows."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(figure, line))} |" for line in lines) if lines[2:] else ""


def contenders(times: Times, cells: Iterable[Cell]) -> list[str]:
    order = ["ours", "baseline", *PEERS]
    found = {who for cell in cells for who in times.cells[cell]}
    return sorted(found, key=lambda who: (order.index(family(who)), who))


def every_cell(times: Times, suite: str) -> str:
    """A line for each cell, and a column for each contender."""
    if not (cells := times.of(suite)):
        return ""
    who, in_milliseconds = ["floor", *contenders(times, cells)], suite == "losses"
    values = {label: {getattr(cell, label) for cell in cells} - {None} for label in HEADINGS}
    labels = [label for label in HEADINGS if len(values[label]) > 1 or label == "mode"]
    shared = [f"{HEADINGS[x]}: {figure(*values[x])}." for x in HEADINGS if len(values[x]) == 1]

    def text(record: Record | None) -> str:
        if not record:
            return "-"
        if in_milliseconds:
            return (
                f"{record['microseconds'] / 1e3:.1f} / {record.get('scratch_bytes', 0) / 1e9:.2f}"
            )
        return figure(record["microseconds"]) + (f" ({record['note']})" if "note" in record else "")

    rows = []
    for cell in cells:
        ours, peer = times.record(cell, "ours") or {}, times.record(cell, "peer")
        lead = f"{peer['microseconds'] / ours['microseconds']:.2f}" if ours and peer else "-"
        rows.append([
            *(getattr(cell, label) for label in labels),
            *(text(times.record(cell, by)) for by in who),
            ours["scratch_bytes"] / 1e6 if "scratch_bytes" in ours else "-",
            lead,
            name(peer["by"]) if peer else "-",
        ])  # fmt: skip
    header = [
        *map(HEADINGS.__getitem__, labels),
        *map(name, who),
        "Our scratch, MB",
        "Lead",
        "Over",
    ]
    unit = "Milliseconds / GB of scratch." if in_milliseconds else "Microseconds."
    return f"{' '.join([*shared, unit])}\n\n{table(header, rows)}"


def leads(times: Times, suite: str) -> str:
    """Our lead over the fastest peer of each cell, for each mode."""
    modes = dict.fromkeys(cell.mode for cell in times.of(suite))
    lines = {f"`{mode}`": ([mode], "ours") for mode in modes}
    if suite == "grid":
        lines['`plain` with `mode="cdf"`'] = ["plain"], "ours+cdf"
        lines["with any filter"] = [mode for mode, settings in MODES.items() if settings], "ours"
    rows = []
    for title, (own_modes, ours) in lines.items():
        pairs = times.pairs((x for x in times.of(suite) if x.mode in own_modes), "peer", ours)
        if ratios := [a / b for a, b in pairs.values()]:
            summary = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            ahead = f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}"
            rows.append([title, *(f"{ratio:.2f}" for ratio in summary), ahead])
    return table([f"`{suite}`", "Geometric mean", "Least", "Most", "Cells ahead"], rows)
