"""The Markdown tables of a run's records."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from results import Record
from workloads import MODES

PEERS = ("flashinfer", "vllm", "torch", "jax")
# Contenders stand in this order, and others after them in the order in which they ran.
NAMES = {
    "fused": "ours",
    "cdf": 'ours, `mode="cdf"`',
    "high": 'ours, `mode="high"`',
    "flashinfer": "FlashInfer",
    "vllm": "vLLM",
    "torch": "`torch.compile`",
    "jax": "plain JAX",
    "jax-sliced": "plain JAX in 8 slices",
    "cub": '`"cub"`',
    "xla": '`"xla"`',
    "one shard": "one shard of 8",
}
Shape = tuple[str, str, int]  # model, dtype and rows
Times = dict[Shape, dict[str, dict[str, float]]]  # then by mode and by contender
Sweep = dict[str, dict[tuple[int, int], tuple[float, float]]]  # Ours and JAX's, by rows and tokens.
MOST_RATIO = 1.25  # Our time over plain JAX's, above which a cell counts as a loss.


def shape_of(record: Record) -> Shape:
    return record["model"], record["dtype"], record["rows"]


def contender(record: Record) -> str:
    return record["by"].partition("/")[0]


def fastest_routes(records: Iterable[Record]) -> Times:
    times: Times = defaultdict(dict)
    for record in records:
        if "microseconds" in record:
            cell, who = times[shape_of(record)].setdefault(record["mode"], {}), contender(record)
            cell[who] = min(record["microseconds"], cell.get(who, float("inf")))
    models = list(dict.fromkeys(shape[0] for shape in times))
    return dict(sorted(times.items(), key=lambda x: (models.index(x[0][0]), *x[0][1:])))


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 99.95 else 1}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(figure, line)) + " |" for line in lines)


def in_order(names: Iterable[str], order: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for name in dict.fromkeys([*order, *names]) if name in names]


def contenders(times: Times, mode: str) -> list[str]:
    return in_order((who for cells in times.values() for who in cells.get(mode, ())), NAMES)


def by_mode(times: Times) -> str:
    """A column for each mode, with every contender's time in a cell."""
    modes = in_order(
        (mode for cells in times.values() for mode in cells), ["read", "greedy", *MODES]
    )
    who = {mode: contenders(times, mode) for mode in modes}

    def cell(found: dict[str, float], mode: str) -> str:
        texts = {by: figure(found.get(by, "-")) for by in who[mode]}
        return " / ".join(f"**{x}**" if by == "fused" else x for by, x in texts.items())

    legends = defaultdict(list)
    for mode in modes:
        if mode != "read":
            legends[" / ".join(NAMES.get(by, by) for by in who[mode])].append(f"`{mode}`")
    legend = "".join(f"- {', '.join(modes)}: {names}\n" for names, modes in legends.items())
    header = ["Logits", "Type", "Rows", *("Floor" if mode == "read" else mode for mode in modes)]
    rows = [[*shape, *(cell(x.get(m, {}), m) for m in modes)] for shape, x in times.items()]
    return f"Microseconds a call. The cells hold:\n\n{legend}\n{table(header, rows)}"


def by_mode_in_groups(times: Times) -> str:
    """A table of its own for each set of modes."""
    groups: dict[frozenset[str], Times] = defaultdict(dict)
    for shape, cells in times.items():
        groups[frozenset(cells)][shape] = cells
    return "\n\n".join(map(by_mode, groups.values()))


def floor_of(cells: dict[str, dict[str, float]]) -> float | None:
    return next((cell["floor"] for cell in cells.values() if "floor" in cell), None)


def by_contender(times: Times) -> str:
    """A column for each contender, with its time as a multiple of the floor too."""
    found = (who for cells in times.values() for cell in cells.values() for who in cell)
    who = in_order((by for by in found if by != "floor"), NAMES)
    rows = []
    for shape, cells in times.items():
        floor = floor_of(cells)
        for mode, cell in cells.items():
            texts = {
                by: figure(time) + (f" ({time / floor:.2f})" if floor else "")
                for by, time in cell.items()
            }
            if "floor" not in cell:
                rows.append([*shape, mode, floor or "-", *(texts.get(by, "-") for by in who)])
    header = ["Logits", "Type", "Rows", "Step", "Floor", *(NAMES.get(by, by) for by in who)]
    return f"Microseconds a call, and in brackets multiples of the floor.\n\n{table(header, rows)}"


def with_scratch(records: list[Record]) -> str:
    """A line for each job, for calls that are long enough to be timed alone."""
    times, rows = fastest_routes(records), []
    timed = {(shape_of(x), x["mode"], contender(x)): x for x in records if "microseconds" in x}
    for shape, cells in times.items():
        floor = floor_of(cells)
        for mode in sorted(cells, key=lambda mode: "floor" not in cells[mode]):
            for by in contenders({shape: cells}, mode):
                time, scratch = cells[mode][by], timed[shape, mode, by].get("scratch_bytes")
                multiple = f"{time / floor:.2f}" if floor else "-"
                megabytes = "-" if scratch is None else scratch / 1e6
                rows.append([*shape[1:], mode, NAMES.get(by, by), time, multiple, megabytes])
    header = ["Type", "Rows", "Step", "By", "Microseconds", "Times the floor", "Scratch, MB"]
    return table(header, rows)


def _comparisons(times: Times, modes: list[str], ours: str) -> list[tuple[Any, ...]]:
    """For each cell that has both: its shape and mode, our time, the fastest peer and its time."""
    found = []
    for shape, cells in times.items():
        for mode in modes:
            cell = cells.get(mode, {})
            if ours in cell and (peers := [peer for peer in PEERS if peer in cell]):
                peer = min(peers, key=cell.__getitem__)
                found.append((*shape, mode, cell[ours], NAMES[peer], cell[peer]))
    return found


def leads(times: Times) -> str | None:
    filtered = [mode for mode, settings in MODES.items() if settings]
    lines = {mode: ([mode], "fused") for mode in MODES}
    lines |= {'plain, `mode="cdf"`': (["plain"], "cdf"), ", ".join(filtered): (filtered, "fused")}
    rows = []
    for name, line in lines.items():
        if ratios := [theirs / ours for *_, ours, _, theirs in _comparisons(times, *line)]:
            summary = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            ahead = f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}"
            rows.append([name, *(f"{ratio:.2f}" for ratio in summary), ahead])
    peers = [NAMES[x] for x in PEERS if any(x in contenders(times, mode) for mode in MODES)]
    title = f"Lead over the fastest of {', '.join(peers)}"
    return table([title, "Geometric mean", "Least", "Most", "Cells ahead"], rows) if rows else None


def losses(times: Times) -> str | None:
    cdf = [(*x[:3], 'plain, `mode="cdf"`', *x[4:]) for x in _comparisons(times, ["plain"], "cdf")]
    if not (compared := [*_comparisons(times, list(MODES), "fused"), *cdf]):
        return None
    rows = [
        [*cell, ours, peer, theirs, f"{ours / theirs:.2f}"]
        for *cell, ours, peer, theirs in compared
        if ours > theirs
    ]
    header = ["Logits", "Type", "Rows", "Mode", "Ours, us", "Fastest peer", "Theirs, us", "Ratio"]
    return table(header, rows) if rows else "No peer is ahead in any cell."


def beside_peers(records: list[Record]) -> str:
    """A line for each step, with our lead over the fastest other contender and our scratch."""
    times, rows = fastest_routes(records), []
    found = (who for cells in times.values() for cell in cells.values() for who in cell)
    who = in_order((by for by in found if by != "floor"), NAMES)
    scratch = {
        (shape_of(x), x["mode"]): x["scratch_bytes"] / 1e6 for x in records if x["by"] == "fused"
    }
    for mode in dict.fromkeys(x["mode"] for x in records if x["by"] == "fused"):
        for shape, cells in times.items():
            if "fused" in (cell := cells.get(mode, {})):
                fastest = min((cell[peer] for peer in PEERS if peer in cell), default=None)
                lead = f"{fastest / cell['fused']:.2f}" if fastest else "-"
                figures = floor_of(cells) or "-", *(cell.get(by, "-") for by in who)
                rows.append([f"`{mode}`", shape[2], *figures, lead, scratch[shape, mode]])
    header = ["Step", "Rows", "Floor", *(NAMES.get(by, by) for by in who), "Lead", "Scratch, MB"]
    return f"Microseconds a call.\n\n{table(header, rows)}"


def xla_beside_jax(records: list[Record]) -> str:
    """A mixed batch is compared with plain JAX's top-p, the slowest of its modes."""
    rows = []
    for ours in (x for x in records if x["by"] == "xla"):
        mode = "top_p" if ours["mode"] == "mixed" else ours["mode"]
        if routes := [x for x in records if contender(x) == "jax" and x["mode"] == mode]:
            plain = min(routes, key=lambda x: x["microseconds"])
            times = ours["microseconds"], plain["microseconds"]
            megabytes = (x["bytes_accessed"] / 1e6 for x in (ours, plain))
            route = plain["by"].partition("/")[2]
            rows.append([ours["mode"], *times, f"{times[0] / times[1]:.2f}", route, *megabytes])
    header = ["Mode", '`"xla"`, us', "Plain JAX, us", "Ratio", "Its route"]
    return table([*header, '`"xla"`, MB', "Plain JAX, MB"], rows)


def sweep_times(records: Iterable[Record]) -> Sweep:
    """The cells that have both times."""
    found: dict[tuple[str, int, int], dict[str, float]] = defaultdict(dict)
    for x in records:
        if "microseconds" in x:
            cell, who = found[x["mode"], x["rows"], x["vocab"]], contender(x)
            cell[who] = min(x["microseconds"], cell.get(who, float("inf")))
    times: Sweep = defaultdict(dict)
    for (mode, rows, vocab), cell in found.items():
        if len(cell) == 2:
            times[mode][rows, vocab] = cell["fused"], cell["jax"]
    return times


def by_function(times: Sweep) -> str:
    def cell(found: tuple[float, float] | None) -> str:
        return f"**{figure(found[0])}** / {figure(found[1])}" if found else "-"

    rows = [
        [f"{shape[0]:,} x {shape[1]:,}", *(cell(cells.get(shape)) for cells in times.values())]
        for shape in dict.fromkeys(shape for cells in times.values() for shape in cells)
    ]
    header = ["Rows x tokens", *(f"`{mode}`" for mode in times)]
    return f"Microseconds a call, **ours** / plain JAX.\n\n{table(header, rows)}"


def sweep_summary(times: Sweep) -> str:
    rows = []
    for mode, cells in times.items():
        ratios = {shape: ours / plain for shape, (ours, plain) in cells.items()}
        worst = max(ratios, key=ratios.__getitem__)
        summary = statistics.geometric_mean(ratios.values()), min(ratios.values()), ratios[worst]
        over = f"{sum(ratio > MOST_RATIO for ratio in ratios.values())} of {len(ratios)}"
        where = f"{worst[0]:,} x {worst[1]:,}"
        rows.append([f"`{mode}`", *(f"{ratio:.2f}" for ratio in summary), where, over])
    header = ["Our time over plain JAX's", "Geometric mean", "Least", "Most", "At rows x tokens"]
    return table([*header, f"Cells over {MOST_RATIO}"], rows)


def sweep_losses(times: Sweep) -> str:
    rows = [
        [f"`{mode}`", *shape, ours, plain, f"{ours / plain:.2f}"]
        for mode, cells in times.items()
        for shape, (ours, plain) in cells.items()
        if ours > MOST_RATIO * plain
    ]
    header = ["Call", "Rows", "Tokens", "Ours, us", "Plain JAX, us", "Ratio"]
    return table(header, rows) if rows else f"No cell takes over {MOST_RATIO} times plain JAX."


def tokens_a_second(records: list[Record]) -> str:
    rows = [
        [x["rows"], x["mode"], NAMES.get(x["by"], x["by"]), 1e6 * x["tokens"] / x["microseconds"]]
        for x in records
    ]
    return table(["Rows", "Mode", "Sampler", "Tokens a second"], rows)


def as_recorded(records: list[Record]) -> str:
    header = [name.replace("_", " ").capitalize() for name in records[0]]
    return table(header, (record.values() for record in records))
