"""Times jax_sample beside plain JAX and the peers that are installed, on JAX's default device."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import floor, make_logits, processes, results
from harness.results import Record
from harness.selection import LABELS, Selection, family
from harness.task import Task
from report import page
from suites import SUITES

HERE = Path(__file__).parent
PACKAGES = ("jax", "torch", "triton", "flashinfer-python", "liger-kernel", "marin-levanter")
MODULES = {"flashinfer": "flashinfer", "vllm": "vllm", "liger": "liger_kernel"}
PROBE = (
    "import jax, json; d = jax.devices()[0]; "
    "print(json.dumps({'platform': d.platform, 'device': d.device_kind}))"
)


def label_values(text: str) -> tuple[str, list[str]]:
    label, _, values = text.partition("=")
    if label not in LABELS or not values:
        raise argparse.ArgumentTypeError(f"{text} is not LABEL=VALUE,... with a label of {LABELS}")
    return label, values.split(",")


def tuning(text: str) -> tuple[str, dict[str, Any]]:
    fields = (field.split("=") for field in text.split(","))
    return f"ours+{text}", {name: int(x) if x.isdigit() else x for name, x in fields}


def copy_of(package: str, text: str) -> str:
    if not (Path(text) / package).is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no folder {package}")
    return str(Path(text).resolve())


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, several = (
        parser.add_argument,
        functools.partial(parser.add_argument, nargs="+", default=[]),
    )
    several("--suites", choices=[*SUITES, "all"], default=["grid"])
    several(
        "--only",
        action="extend",
        type=label_values,
        metavar="LABEL=VALUES",
        help=f"such as rows=128,1024 or by=ours,floor. The labels are {', '.join(LABELS)}",
    )
    several("--without", metavar="BY", help="such as vllm, ours+high or jax/by_sort")
    several(
        "--tuning",
        type=tuning,
        metavar="FIELD=VALUE,...",
        help="also time each of these Tunings, such as implementation=xla or cluster_blocks=1",
    )
    add(
        "--baseline",
        type=functools.partial(copy_of, "jax_sample"),
        metavar="FOLDER",
        help="also time the jax_sample that pip install --target FOLDER has put there",
    )
    add(
        "--other-vllm",
        type=functools.partial(copy_of, "vllm"),
        metavar="FOLDER",
        help="the same for a second version of vLLM. The faster counts in each cell",
    )
    add("--logits", type=Path, help="a folder of [rows, V] .npy files, one a model")
    add(
        "--output",
        type=Path,
        default=HERE / "output" / "results",
        help="what the .jsonl, the .md and the .png are called",
    )
    add(
        "--processes",
        type=int,
        default=os.cpu_count(),
        help="how many compile at once. Each holds its inputs on the device",
    )
    add(
        "--compile-seconds",
        type=float,
        default=3600,
        help="after this long, a process times only what it has compiled",
    )
    several(
        "--report",
        type=Path,
        metavar="JSONL",
        help="time nothing, and write the .md and the .png of these runs",
    )
    return parser  # fmt: skip


def probe() -> Record:
    """This process leaves the device alone, since a TPU admits only one at a time."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    printed = subprocess.check_output([sys.executable, "-c", PROBE], env=environment, text=True)
    setup = json.loads(printed.splitlines()[-1])
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setup[package] = importlib.metadata.version(package)
    return setup


def tasks(options: argparse.Namespace, platform: str, models: list[str]) -> Iterator[Task]:
    whole = Selection(options.without, dict(options.only))
    # The grid has the most programs, so each of its models gets processes of its own.
    by_model = [
        dataclasses.replace(whole, only=whole.only | {"model": [model]})
        for model in models
        if whole.allows({"model": model})
    ]
    for suite in SUITES if "all" in options.suites else options.suites:
        for part in by_model if suite == "grid" else [whole]:
            task = functools.partial(
                Task, suite, logits=str(options.logits), selection=part,
                compile_seconds=options.compile_seconds,
            )  # fmt: skip
            if any(map(part.wants_family, ("ours", "floor", "jax", "levanter"))):
                yield task("ours")
            yield from (task(by, tuning=fields) for by, fields in options.tuning)
            if options.baseline and part.wants_family("baseline"):
                yield task("baseline", folder=options.baseline)
            for peer in filter(part.wants_family, SUITES[suite].torch_peers):
                if platform == "gpu" and importlib.util.find_spec(MODULES[peer]):
                    yield task(peer)
                if platform == "gpu" and peer == "vllm" and options.other_vllm:
                    yield task(peer, folder=options.other_vllm)


def time_all(options: argparse.Namespace, path: Path) -> None:
    if not options.logits:
        options.logits = HERE / "logits"
        if len([*options.logits.glob("*.npy")]) < len(make_logits.MODELS):
            make_logits.save_all(options.logits)
    if not (models := sorted(file.stem for file in options.logits.glob("*.npy"))):
        raise ValueError(f"{options.logits} has no .npy file")
    platform = (setup := probe())["platform"]
    if platform == "gpu":
        floor.build()
    path.write_text(json.dumps(setup) + "\n")
    most = options.processes if platform in ("cpu", "gpu") else 1
    for wave in processes.waves(tasks(options, platform, models), most):
        add = functools.partial(results.append, path)
        processes.run_wave(wave, add, seconds_a_job=30 if platform == "gpu" else 600)


def main() -> int:
    options = (parser := command_line()).parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        if not options.report:
            time_all(options, path := options.output.with_suffix(".jsonl"))
        run = results.read(options.report or [path])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not run.records:
        parser.error("--only and --without leave no job to run")
    print(page.write(run, options.output))
    return int(any("error" in x and family(x["by"]) == "ours" for x in run.records))


if __name__ == "__main__":
    sys.exit(main())
