"""The process that compiles and times one suite's JAX programs."""

import concurrent.futures
import functools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

import jax_sample
import suites
from harness import workloads
from harness.cell import Source
from harness.results import Record
from harness.selection import PEERS, family
from harness.task import Prepared, Task, failed, serve
from harness.timing import Job


def implementation(tuning: dict[str, Any]) -> Any:
    """A missing module must be an error, and not the times of the fallback."""
    name = "fused" if jax.default_backend() in ("cpu", "gpu") else None
    if not tuning:
        return name
    from jax_sample._spec.tuning import Tuning  # A baseline may lack it.

    return Tuning(name)._replace(**tuning)  # type: ignore[arg-type]


def selected_jobs(task: Task) -> Iterator[Job]:
    """Under another name than "ours", a task has only our own jobs, and they take that name."""
    if task.folder and not Path(jax_sample.__file__).is_relative_to(task.folder):
        raise ImportError(f"{jax_sample.__file__} hides the copy in {task.folder}")
    source = Source(workloads.load(Path(task.logits)), task.selection, implementation(task.tuning))
    for job in suites.load(task.suite)(source):
        by = job.labels["by"]
        if family(by) == "ours":
            job.labels["by"] = task.by + by.removeprefix("ours")
        if (family(by) == "ours" or task.by == "ours") and task.selection.wants(job.labels):
            yield job


def compile_all(jobs: Iterable[Job], by: str, seconds: float) -> list[Prepared]:
    """Compiling takes longer than timing, so it runs in threads. If time is short, peers lose."""
    deadline = time.monotonic() + seconds

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("--compile-seconds ran out")

    def compile_in_time(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        check_time()
        return lowered.compile()

    def measure(job: Job, program: concurrent.futures.Future[jax.stages.Compiled]) -> Record:
        return job.figures(program.result())

    made, prepared = [], []
    try:
        for job in jobs:
            made.append(job)
    except Exception as error:
        prepared.append(failed({"mode": "the rest of the suite", "by": by}, error))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in sorted(made, key=lambda job: family(job.labels["by"]) in PEERS):
            try:
                check_time()
                program = pool.submit(compile_in_time, job.lower())
                prepared.append((job.labels, functools.partial(measure, job, program)))
            except Exception as error:
                prepared.append(failed(job.labels, error))
    jax.block_until_ready([job.inputs for job in made])
    return prepared


if __name__ == "__main__":
    serve(lambda task: compile_all(selected_jobs(task), task.by, task.compile_seconds))
