"""The plot of the grid: time against rows, for each model and mode."""

from pathlib import Path

from matplotlib.figure import Figure

from harness.workloads import MODES
from report.tables import name
from report.times import Times, microseconds

STYLES = {
    "ours": "C0o-",
    "ours+cdf": "C9o-",
    "flashinfer": "C1o-",
    "vllm": "C2o-",
    "jax": "C3o-",
    "floor": "k:",
}


def save(times: Times, title: str, path: Path) -> None:
    dtype = min(cell.dtype for cell in times.of("grid"))
    models = list(dict.fromkeys(cell.model for cell in times.of("grid")))
    canvas = Figure(figsize=(13, 0.6 + 2.7 * len(models)), layout="constrained")
    axes = canvas.subplots(len(models), len(MODES), sharex=True, sharey="row", squeeze=False)
    legend = {}
    for model, line in zip(models, axes, strict=True):
        line[0].set_ylabel(f"{model}, {dtype}\nmicroseconds a call")
        for mode, axis in zip(MODES, line, strict=True):
            cells = sorted(
                x for x in times.of("grid", mode) if (x.model, x.dtype) == (model, dtype)
            )
            for by, style in STYLES.items():
                found = {x.rows: microseconds(y) for x in cells if (y := times.record(x, by))}
                if found:
                    width = 3 if by.startswith("ours") else 1
                    (legend[name(by)],) = axis.loglog(
                        *zip(*found.items(), strict=True), style, linewidth=width
                    )
            if cells:
                axis.set_xticks([x.rows for x in cells], [str(x.rows) for x in cells])
            axis.set(title=mode, xlabel="rows" if model == models[-1] else None)
    canvas.legend(legend.values(), legend, loc="outside lower center", ncols=len(STYLES))
    canvas.suptitle(title)
    canvas.savefig(path, dpi=90)
