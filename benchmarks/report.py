"""Turns the JSON of a run into Markdown tables and a plot: `python report.py results.json`."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from workloads import MODES

PEERS = ("flashinfer", "vllm", "jax")
# (model, dtype, rows) -> mode -> who -> microseconds by the fastest route
Times = dict[tuple[str, str, int], dict[str, dict[str, float]]]


def fastest_routes(records: list[dict[str, Any]]) -> Times:
    times: Times = defaultdict(lambda: defaultdict(dict))
    for record in records:
        if "microseconds" in record:
            cell = times[record["model"], record["dtype"], record["rows"]][record["mode"]]
            who = record["by"].split("/")[0]
            cell[who] = min(record["microseconds"], cell.get(who, float("inf")))
    return times


def figure(value: Any) -> str:
    return f"{value:.{0 if value >= 100 else 1}f}" if isinstance(value, float) else str(value)


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(figure, line)) + " |" for line in lines)


def times_table(times: Times) -> str:
    modes = list(dict.fromkeys(mode for cells in times.values() for mode in cells))
    who = {
        m: list(dict.fromkeys(by for cells in times.values() for by in cells.get(m, ())))
        for m in modes
    }
    rows = [
        [
            *shape,
            *(" / ".join(figure(cells.get(m, {}).get(by, "-")) for by in who[m]) for m in modes),
        ]
        for shape, cells in times.items()
    ]
    return table(["Model", "Type", "Rows", *(f"{m}: {' / '.join(who[m])}" for m in modes)], rows)


def leads_table(times: Times) -> str:
    rows = []
    for modes in [*([mode] for mode in MODES), list(MODES)[:-1]]:
        cells = [shape[mode] for shape in times.values() for mode in modes]
        leads = [
            min(cell[peer] for peer in PEERS if peer in cell) / cell["fused"] for cell in cells
        ]
        summary = statistics.geometric_mean(leads), min(leads), max(leads)
        ahead = f"{sum(lead > 1 for lead in leads)} of {len(leads)}"
        rows.append([", ".join(modes), *(f"{lead:.2f}" for lead in summary), ahead])
    return table(
        ["Lead over the fastest peer", "Geometric mean", "Least", "Most", "Cells ahead"], rows
    )


def plot(times: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(shape[:2] for shape in times if shape[1] == next(iter(times))[1]))
    canvas = Figure(figsize=(13, 2.9 * len(panels)), layout="constrained")
    axes = canvas.subplots(len(panels), len(MODES), sharex=True, sharey="row", squeeze=False)
    for panel, line in zip(panels, axes, strict=True):
        shapes = {shape[2]: cells for shape, cells in times.items() if shape[:2] == panel}
        line[0].set_ylabel(f"{', '.join(panel)}\nmicroseconds a call")
        for mode, axis in zip(MODES, line, strict=True):
            for by in next(iter(shapes.values()))[mode]:
                series = [cells[mode].get(by) for cells in shapes.values()]
                axis.loglog(
                    list(shapes), series, "o-", label=by, linewidth=3 if by == "fused" else 1
                )
            floor = [cells["read"]["floor"] for cells in shapes.values()]
            axis.loglog(list(shapes), floor, "k:", label="one read")
            axis.set_xticks(list(shapes), map(str, shapes))
            axis.set(title=mode, xlabel="rows" if panel == panels[-1] else None)
    canvas.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    canvas.suptitle(title)
    canvas.savefig(path, dpi=90)


def write(path: Path) -> str:
    results = json.loads(path.read_text())
    sections = [f"# {results['device']}, jax {results['jax']}"]
    for suite, records in results["suites"].items():
        sections.append(f"## {suite}")
        if "model" not in records[0]:
            sections.append(table(list(records[0]), [list(record.values()) for record in records]))
            continue
        times = fastest_routes(records)
        sections += ["Microseconds a call.", times_table(times)]
        if suite == "grid":
            sections.append(leads_table(times))
            plot(times, results["device"], path.with_suffix(".png"))
    text = "\n\n".join(sections) + "\n"
    path.with_suffix(".md").write_text(text)
    return text


if __name__ == "__main__":
    print(write(Path(sys.argv[1])))
