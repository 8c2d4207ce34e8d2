"""Turns the JSON of runs into Markdown tables and plots, or fills a page's tables from it.

A page asks for a table with a pair of lines, `<!-- table gpu.grid -->` and `<!-- end -->`. The
names are the headings of the report. What stands between the two lines is replaced.
"""

import argparse
import re
import sys
from pathlib import Path

import results
import tables
from results import Record, Results
from selection import GROUPS, LABELS

MARKED = re.compile(r"^(<!-- table (\S+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)
# These suites vary a call of the grid, so their tables repeat its time.
BESIDE_THE_GRID = ("no_clusters", "per_row", "serving")
OF_RECORDS = {
    "steps": tables.beside_peers,
    "drafts": tables.beside_peers,
    "top_tokens": tables.beside_peers,
    "many_draws": tables.beside_peers,
    "xla": tables.xla_beside_jax,
    "scoring": tables.with_scratch,
    "head": tables.with_scratch,
    "decoding": tables.tokens_a_second,
    "eager": tables.as_recorded,
}


def is_our_failure(record: Record) -> bool:
    return "error" in record and tables.contender(record) not in GROUPS["peers"]


def suite_tables(suite: str, run: Results) -> dict[str, str | None]:
    if not (records := [x for x in run["suites"][suite] if "error" not in x]):
        return {}
    if suite in OF_RECORDS:
        return {suite: OF_RECORDS[suite](records)}
    if suite == "short_rows":
        return {suite: tables.by_function(tables.sweep_times(records))}
    if suite == "sweep":
        sweep = tables.sweep_times(records)
        return {suite: tables.sweep_summary(sweep), "sweep_losses": tables.sweep_losses(sweep)}
    if suite in BESIDE_THE_GRID:
        cells = {(tables.shape_of(x), x["mode"]) for x in records}
        ours = [x for x in run["suites"].get("grid", []) if x["by"] == "fused"]
        records += [x for x in ours if (tables.shape_of(x), x["mode"]) in cells]
    times = tables.fastest_routes(records)
    if suite == "grid":
        return {
            suite: tables.by_mode(times),
            "leads": tables.leads(times),
            "losses": tables.losses(times),
        }
    layouts = {"rollouts": tables.by_contender, "cliffs": tables.by_mode_in_groups}
    return {suite: layouts.get(suite, tables.by_mode)(times)}


def all_tables(runs: dict[str, Results]) -> dict[str, str]:
    found = {}
    for platform, run in runs.items():
        found[f"{platform}.setup"] = f"{run['device']}, with jax {run['jax']}."
        for suite in run["suites"]:
            found |= {f"{platform}.{n}": x for n, x in suite_tables(suite, run).items() if x}
    return found


def doubts(run: Results) -> list[str]:
    """Jobs that failed, and times that are too good to be true."""
    found = []
    for suite, records in run["suites"].items():
        times = tables.fastest_routes(x for x in records if "model" in x)
        failures: dict[tuple[str, str], list[str]] = {}
        for record in records:
            job = ", ".join(str(record[label]) for label in LABELS if label in record)
            if "error" in record:
                cause = record["error"].partition("\n")[0]
                failures.setdefault((record["by"], cause), []).append(job)
            # On a CPU the floor is only XLA's own read, which others can beat.
            elif "model" in record and run["device"] != "cpu":
                floor = tables.floor_of(times[tables.shape_of(record)])
                if floor and record["microseconds"] < 0.9 * floor:
                    found.append(f"{suite}: {job} is under the floor. Was work dropped?")
        for (_, cause), jobs in failures.items():
            others = f" and {len(jobs) - 1} more" if jobs[1:] else ""
            found.append(f"{suite}: {jobs[0]}{others} failed. {cause}")
    return found


def markdown(runs: dict[str, Results]) -> str:
    sections = [f"## {name}\n\n{text}\n" for name, text in all_tables(runs).items()]
    if lines := [f"- {line}\n" for run in runs.values() for line in doubts(run)]:
        sections.append("## Doubts\n\n" + "".join(lines))
    return "\n".join(sections)


def save_plot(runs: dict[str, Results], path: Path) -> None:
    """Plots the grid: the GPU's, if there are two."""
    import plot

    run = runs.get("gpu") or runs["cpu"]
    if times := tables.fastest_routes(run["suites"].get("grid", [])):
        plot.save(times, run["device"], path)


def save_heat_map(runs: dict[str, Results], path: Path) -> None:
    """Plots the sweep: the GPU's, if there are two."""
    import plot

    run = runs.get("gpu") or runs["cpu"]
    if times := tables.sweep_times(run["suites"].get("sweep", [])):
        plot.save_heat_map(times, run["device"], path)


def write(*paths: Path) -> str:
    """Writes the report and the plots beside the last file."""
    runs = results.merge(paths)
    paths[-1].with_suffix(".md").write_text(text := markdown(runs))
    save_plot(runs, paths[-1].with_suffix(".png"))
    save_heat_map(runs, paths[-1].with_suffix(".sweep.png"))
    return text


def fill(page: Path, runs: dict[str, Results]) -> None:
    found, text = all_tables(runs), page.read_text()
    page.write_text(
        MARKED.sub(lambda m: f"{m[1]}\n{found[m[2]]}\n\n{m[3]}" if m[2] in found else m[0], text)
    )
    asked = {match[2] for match in MARKED.finditer(text)}
    outcomes = {
        "Filled": asked & found.keys(),
        "Not in these results, and left as they were": asked - found.keys(),
        "Not asked for by the page": found.keys() - asked,
    }
    for outcome, names in outcomes.items():
        print(f"{outcome}: {', '.join(sorted(names)) or 'none'}")
    for run in runs.values():
        print(*doubts(run), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="later files override earlier ones")
    parser.add_argument("--page", type=Path, help="a Markdown file whose tables to fill")
    parser.add_argument("--plot", type=Path, help="where to save the plot of the grid")
    parser.add_argument("--heat-map", type=Path, help="where to save the plot of the sweep")
    options = parser.parse_args()
    try:
        runs = results.merge(options.results)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if options.page:
        fill(options.page, runs)
    else:
        print(markdown(runs))
    if options.plot:
        save_plot(runs, options.plot)
    if options.heat_map:
        save_heat_map(runs, options.heat_map)


if __name__ == "__main__":
    main()
