"""The plot of the grid: time against rows, for each model and mode."""

from pathlib import Path

import tables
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
