"""Times jax_sample beside plain JAX, FlashInfer, vLLM and PyTorch on JAX's default device."""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# Even one kernel should replay as a CUDA graph, and PyTorch needs some of the card's memory.
os.environ["XLA_FLAGS"] = f"--xla_gpu_graph_min_graph_size=1 {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import end_to_end
import jax
import make_logits
import report
import results
import rl_suites
import suites
import torch_peers
import workloads
from results import Record, recording_failure
from selection import GROUPS, LABELS, Selection
from timing import Job
from tqdm import tqdm

HERE = Path(__file__).parent
RL_SUITES = [rl_suites.rollouts, rl_suites.scoring, rl_suites.head, rl_suites.particles]
SUITES = {
    "gpu": [suites.grid, suites.no_clusters, suites.per_row, suites.cliffs, suites.serving,
            suites.operator, *RL_SUITES],
    "cpu": [suites.grid, suites.cliffs, suites.scaling, *RL_SUITES],
}  # fmt: skip
progress = functools.partial(tqdm, disable=None)  # Only on a terminal.


def measure(name: str, jobs: Iterable[Job], add: Callable[[Record], None]) -> None:
    # Compiling takes longer than timing, so it runs in threads, and ends before any timing starts.
    started = []
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        with recording_failure(add, {"by": "the rest of the suite"}):
            for job in progress(jobs, f"{name}: tracing"):
                with recording_failure(add, job.labels):
                    started.append((job, pool.submit(job.lower().compile)))
        for _, program in progress(started, f"{name}: compiling"):
            concurrent.futures.wait([program])
    for job, program in progress(started, f"{name}: timing"):
        with recording_failure(add, job.labels):
            add(job.labels | job.figures(program.result()))


def measure_peers(
    logits: Path, names: list[str], selection: Selection, add: Callable[[str, Record], None]
) -> None:
    request = {"logits": str(logits), "suites": names, "selection": dataclasses.asdict(selection)}
    command = [sys.executable, torch_peers.__file__, json.dumps(request)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in progress(process.stdout, "peers"):
            if line.startswith('{"suite"'):
                add(**json.loads(line))
    if process.returncode:
        print("The PyTorch peers failed, so some of their times are missing.", file=sys.stderr)


def label_values(text: str) -> tuple[str, list[str]]:
    label, _, values = text.partition("=")
    if label not in LABELS or not values:
        raise argparse.ArgumentTypeError(f"{text} is not LABEL=VALUE,... with a label of {LABELS}")
    return label, values.split(",")


def command_line(names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", type=Path, help="a folder of [rows, V] .npy files, one a model")
    parser.add_argument("--output", type=Path, default=HERE / "output" / "results.json")
    parser.add_argument("--suites", nargs="+", choices=[*names, "all"], default=["grid"])
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="CONTENDER",
        help=f"such as cub, jax or jax/by_sort, or a group: {', '.join(GROUPS)}",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        type=label_values,
        metavar="LABEL=VALUES",
        help=f"such as rows=128,1024 or by=fused,floor. The labels are {', '.join(LABELS)}",
    )
    return parser


def main() -> int:
    device = jax.devices()[0]
    timed = {suite.__name__: suite for suite in SUITES[device.platform]}
    parser = command_line(every := [*timed, "decoding", "eager"])
    options = parser.parse_args()
    names = every if "all" in options.suites else options.suites
    selection = Selection(options.without, dict(options.only))

    logits = options.logits or HERE / "logits"
    if not options.logits and len(workloads.load(logits)) < len(make_logits.MODELS):
        make_logits.save_all(logits)
    if not (models := workloads.load(logits)):
        parser.error(f"{logits} has no .npy file")

    run = {"platform": device.platform, "device": device.device_kind, "jax": jax.__version__}
    run["suites"] = {}
    options.output.parent.mkdir(parents=True, exist_ok=True)

    def add(suite: str, record: Record) -> None:
        run["suites"].setdefault(suite, []).append(record)
        results.save(run, options.output)

    # The peers go first, because JAX never gives back the memory that it has taken.
    start = time.monotonic()
    if device.platform == "gpu" and torch_peers.plan(names, selection):
        measure_peers(logits, names, selection, add)
        print(f"peers: done at {time.monotonic() - start:.0f} s", flush=True)
    loops = {"decoding": end_to_end.decoding(models[min(models)]), "eager": end_to_end.eager()}
    for name in names:
        add_to_suite = functools.partial(add, name)
        if name in timed:
            jobs = (job for job in timed[name](models) if selection.wants(job.labels))
            measure(name, jobs, add_to_suite)
        else:
            with recording_failure(add_to_suite, {"by": "the rest of the suite"}):
                for record in progress(loops[name], name):
                    add_to_suite(record)
        print(f"{name}: done at {time.monotonic() - start:.0f} s", flush=True)

    if not run["suites"]:
        parser.error("--only and --without leave no job to run")
    print(report.write(options.output))
    print(f"Wrote {options.output}, and its tables beside it.")
    return int(any(map(report.is_our_failure, (x for xs in run["suites"].values() for x in xs))))


if __name__ == "__main__":
    sys.exit(main())
