"""Times jax_sample beside plain JAX, FlashInfer, vLLM and PyTorch on JAX's default device."""

import argparse
import concurrent.futures
import functools
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# Even one kernel should replay as a CUDA graph, and PyTorch needs some of the card's memory.
os.environ["XLA_FLAGS"] = f"--xla_gpu_graph_min_graph_size=1 {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import end_to_end
import floor
import jax
import make_logits
import one_shard
import peers
import report
import results
import rl_suites
import step_suites
import suites
import sweep_suites
import workloads
from cell import Source
from results import Record, recording_failure
from selection import GROUPS, LABELS, Selection
from timing import Job
from tqdm import tqdm

HERE, START = Path(__file__).parent, time.monotonic()
MOST_PEER_COMPILE_SECONDS = 600
SUITES_FOR_ANY_DEVICE = [
    suites.grid, step_suites.steps, step_suites.drafts, step_suites.top_tokens, rl_suites.rollouts,
    rl_suites.scoring, rl_suites.head, rl_suites.particles, rl_suites.many_draws,
    one_shard.one_shard, step_suites.xla, sweep_suites.short_rows, sweep_suites.sweep,
    suites.cliffs, end_to_end.decoding,
]  # fmt: skip
SUITES_FOR = {
    "gpu": [suites.per_row, suites.serving, suites.no_clusters, suites.operator],
    "cpu": [suites.scaling],
}
Add = Callable[[str, Record], None]  # to the named suite
Program = tuple[str, Job, concurrent.futures.Future[jax.stages.Compiled]]
progress = functools.partial(tqdm, disable=None)  # Only on a terminal.


def compile_all(jobs: dict[str, Iterable[Job]], add: Add, deadline: float) -> list[Program]:
    """Compiling takes longer than timing, so it runs in threads.

    It ends before any timing starts, since XLA tries its kernels on the device as it compiles.
    """

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("--compile-seconds ran out")

    def compile_in_time(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        check_time()
        return lowered.compile()

    started = []
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for suite, own_jobs in jobs.items():
            add_to_suite = functools.partial(add, suite)
            with recording_failure(add_to_suite, {"by": "the rest of the suite"}):
                check_time()
                for job in progress(own_jobs, f"{suite}: tracing"):
                    check_time()
                    with recording_failure(add_to_suite, job.labels):
                        started.append((suite, job, pool.submit(compile_in_time, job.lower())))
            say(f"{suite}: traced")
        for *_, program in progress(started, "compiling"):
            concurrent.futures.wait([program])
    return started


def time_all(programs: list[Program], add: Add) -> None:
    for suite, own in itertools.groupby(programs, key=lambda program: program[0]):
        for _, job, program in progress(list(own), f"{suite}: timing"):
            with recording_failure(functools.partial(add, suite), job.labels):
                add(suite, job.labels | job.figures(program.result()))
        say(f"{suite}: timed")


def say(event: str) -> None:
    print(f"{time.monotonic() - START:5.0f} s  {event}", flush=True)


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
    parser.add_argument(
        "--compile-seconds",
        type=float,
        default=math.inf,
        help="give up on the jobs that have not begun to compile by then, and time the others",
    )
    parser.add_argument("--json-only", action="store_true", help="write no tables and no plots")
    return parser


def main() -> int:
    device = jax.devices()[0]
    timed = {suite.__name__: suite for suite in SUITES_FOR_ANY_DEVICE + SUITES_FOR[device.platform]}
    parser = command_line(every := [*timed, "eager"])
    options = parser.parse_args()
    names = every if "all" in options.suites else options.suites
    selection = Selection(options.without, dict(options.only))
    floor.build()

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

    others = peers.start(logits, models, names, selection) if device.platform == "gpu" else []
    source, deadline = Source(models, selection), START + options.compile_seconds

    def selected_jobs(name: str) -> Iterable[Job]:
        yield from (job for job in timed[name](source) if selection.wants(job.labels))

    programs = compile_all({x: selected_jobs(x) for x in names if x in timed}, add, deadline)
    say(f"{len(programs)} programs compiled")
    for peer in others:
        left = min(deadline, START + MOST_PEER_COMPILE_SECONDS) - time.monotonic()
        peer.wait_until_compiled(max(left, 1))
        say(f"{peer.suite}: {peer.name} {'compiled' if peer.is_ready else 'did not compile'}")
    for peer in progress(others, "peers: timing"):
        with recording_failure(functools.partial(add, peer.suite), {"by": peer.name}):
            peer.measure(add)
        say(f"{peer.suite}: {peer.name} timed")
    time_all(programs, add)
    if "eager" in names:
        for record in end_to_end.eager():
            add("eager", record)

    if not run["suites"]:
        parser.error("--only and --without leave no job to run")
    if not options.json_only:
        print(report.write(options.output))
    print(f"Wrote {options.output}.")
    return int(any(map(report.is_our_failure, (x for xs in run["suites"].values() for x in xs))))


if __name__ == "__main__":
    sys.exit(main())
