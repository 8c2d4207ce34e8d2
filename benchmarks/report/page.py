"""The one page that holds a run's results."""

from pathlib import Path

from harness.results import Record, Results
from harness.selection import LABELS, contender
from report import baseline, tables, targets
from report.times import Times
from suites import SUITES

ABOUT = (
    "A lead of 2 means half the time of the fastest peer in that cell, on its fastest route. The "
    "floor only reads the logits. `benchmarks/run.py` wrote this page."
)


def failures(records: list[Record]) -> list[str]:
    causes: dict[tuple[str, str, str], list[str]] = {}
    for x in (record for record in records if "error" in record):
        job = ", ".join(str(x[label]) for label in LABELS if label in x)
        cause = x["suite"], contender(x["by"]), x["error"].partition("\n")[0]
        causes.setdefault(cause, []).append(job)
    return [
        f"- `{suite}`: {jobs[0]}{f' and {len(jobs) - 1} more' if jobs[1:] else ''}. {error}"
        for (suite, _, error), jobs in causes.items()
    ]


def under_the_floor(times: Times) -> list[str]:
    """A tree's walk skips most rows, so it alone may beat a read of them all."""
    return [
        f"- `{cell.suite}`: {cell}, by {tables.name(who)}"
        for cell, found in times.cells.items()
        for who in found
        for time, floor in times.pairs([cell], who, "floor").values()
        if time < 0.9 * floor and not cell.mode.startswith("tree")
    ]


def sections(texts: dict[str, str]) -> str:
    return "".join(f"\n## {title}\n\n{text}\n" for title, text in texts.items() if text)


def write(run: Results, output: Path) -> str:
    """Writes the page and the plot, and returns the part of the page that sums it up."""
    times, on_gpu = Times(run.records), run.setup["platform"] == "gpu"
    versions = [f"{n} {x}" for n, x in run.setup.items() if n not in ("platform", "device")]
    leads = filter(None, (tables.leads(times, suite) for suite in ("grid", "sweep")))
    summary = f"# Results on {run.setup['device']}\n\nWith {', '.join(versions)}. {ABOUT}\n"
    summary += sections({
        "Targets": targets.verdicts(times) if on_gpu else "",
        "Leads": "\n\n".join(leads),
        "Beside the baseline": baseline.comparison(times),
        "Not timed": "\n".join(failures(run.records)),
        # Elsewhere the floor is only XLA's own read, which others can beat.
        "Under the floor: was work dropped?": "\n".join(under_the_floor(times) if on_gpu else []),
    })  # fmt: skip
    cells = {name: tables.every_cell(times, name) for name in SUITES}
    cells = {f"`{name}`": f"{SUITES[name].about} {text}" for name, text in cells.items() if text}
    output.with_suffix(".md").write_text(summary + sections(cells))
    if times.of("grid"):
        from report import plot  # Matplotlib is slow to import.

        plot.save(times, run.setup["device"], output.with_suffix(".png"))
    return summary
