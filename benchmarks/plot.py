"""The plots: of the grid, time against rows, and of the sweep, a heat map."""

import math
from pathlib import Path

import numpy as np
import tables
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from workloads import MODES


def save(times: tables.Times, title: str, path: Path) -> None:
    first_dtype = next(iter(times))[1]
    panels = list(dict.fromkeys(shape[:2] for shape in times if shape[1] == first_dtype))
    canvas = Figure(figsize=(13, 2.9 * len(panels)), layout="constrained")
    axes = canvas.subplots(len(panels), len(MODES), sharex=True, sharey="row", squeeze=False)
    legend = {}
    for panel, line in zip(panels, axes, strict=True):
        shapes = {shape[2]: cells for shape, cells in times.items() if shape[:2] == panel}
        line[0].set_ylabel(f"{', '.join(panel)}\nmicroseconds a call")
        for mode, axis in zip(MODES, line, strict=True):
            for by in tables.contenders(times, mode):
                series = [cells.get(mode, {}).get(by) for cells in shapes.values()]
                style = {
                    "color": f"C{list(tables.NAMES).index(by)}",
                    "linewidth": 3 if by in ("fused", "cdf") else 1,
                }
                name = tables.NAMES[by].replace("`", "")
                (legend[name],) = axis.loglog(list(shapes), series, "o-", **style)
            if all(floors := [tables.floor_of(cells) for cells in shapes.values()]):
                (legend["one read"],) = axis.loglog(list(shapes), floors, "k:")
            axis.set_xticks(list(shapes), map(str, shapes))
            axis.set(title=mode, xlabel="rows" if panel == panels[-1] else None)
    canvas.legend(legend.values(), legend, loc="outside lower center", ncols=8)
    canvas.suptitle(title)
    canvas.savefig(path, dpi=90)


def save_heat_map(times: tables.Sweep, title: str, path: Path) -> None:
    """A panel for each function, of our time over plain JAX's."""
    shapes = {shape for cells in times.values() for shape in cells}
    rows, vocabs = (sorted(set(sizes)) for sizes in zip(*shapes, strict=True))
    columns = min(len(times), 4)
    lines = math.ceil(len(times) / columns)
    canvas = Figure(figsize=(3.2 * columns + 1, 2.3 * lines + 0.5), layout="constrained")
    for number, (mode, cells) in enumerate(times.items(), 1):
        axis = canvas.add_subplot(lines, columns, number)
        ratios = np.full((len(rows), len(vocabs)), np.nan)
        for (count, vocab), (ours, plain) in cells.items():
            y, x, ratio = rows.index(count), vocabs.index(vocab), ours / plain
            ratios[y, x] = ratio
            style = {
                "color": "black" if 1 / 4 < ratio < 4 else "white",
                "weight": "bold" if ratio > tables.MOST_RATIO else "normal",
            }
            text = f"{ratio:.{2 if ratio < 10 else 0}f}"
            axis.text(x, y, text, ha="center", va="center", size=8, **style)
        image = axis.imshow(ratios, cmap="RdBu_r", norm=LogNorm(1 / 10, 10), origin="lower")
        axis.set_xticks(range(len(vocabs)), map(_as_power_of_two, vocabs))
        axis.set_yticks(range(len(rows)), map(_as_power_of_two, rows))
        axis.set_title(f"sample, {mode}" if mode in MODES else mode)
    canvas.colorbar(image, ax=canvas.axes, shrink=0.5, format="%g", extend="both")
    canvas.supxlabel("tokens in a row")
    canvas.supylabel("rows")
    canvas.suptitle(f"Our time over plain JAX's, on {title}. Bold is over {tables.MOST_RATIO}.")
    canvas.savefig(path, dpi=90)


def _as_power_of_two(size: int) -> str:
    return str(size) if size < 1000 else f"$2^{{{math.log2(size):g}}}$"
