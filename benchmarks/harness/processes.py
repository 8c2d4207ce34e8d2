"""Runs tasks, each in a process of its own, so that one that hangs or dies loses only its times.

They compile side by side, a wave at a time. Compilers try kernels on the device, so only when a
whole wave has compiled do its processes take turns to time their jobs.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness.results import Record
from harness.selection import PEERS
from harness.task import READY, RECORD, Task

START = time.monotonic()


def say(event: str) -> None:
    print(f"{time.monotonic() - START:5.0f} s  {event}", flush=True)


def command(task: Task) -> list[str]:
    # Without -P, a checkout in the working directory would hide the task's copy of jax_sample.
    module = "peers.torch_worker" if task.by in PEERS else "harness.jax_worker"
    return [sys.executable, "-P", "-m", module, json.dumps(dataclasses.asdict(task))]


class Worker:
    def __init__(self, task: Task) -> None:
        self.task, self.is_ready = task, False
        path = task.folder, str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            # Even one kernel should replay as a CUDA graph, and the processes share the memory.
            "XLA_FLAGS": f"--xla_gpu_graph_min_graph_size=1 {os.environ.get('XLA_FLAGS', '')}",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command(task), stdin=pipe, stdout=pipe, text=True, env=environment
        )

    def _line(self, seconds: float) -> str:
        """It is empty if the process has ended, or was killed for saying nothing in that time."""
        assert self.process.stdout
        timer = threading.Timer(seconds, self.process.kill)
        timer.start()
        try:
            return self.process.stdout.readline()
        finally:
            timer.cancel()

    def wait_until_compiled(self, deadline: float) -> None:
        self.is_ready = READY in iter(lambda: self._line(max(deadline - time.monotonic(), 1)), "")

    def records(self, seconds_a_job: float) -> Iterator[Record]:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as turn:
            turn.write("\n" if self.is_ready else "")
        with self.process:
            while line := self._line(seconds_a_job):
                if line.startswith(RECORD):
                    yield json.loads(line.removeprefix(RECORD))
        if code := self.process.returncode:
            stage = "timing" if self.is_ready else "compiling"
            yield {"by": self.task.by, "error": f"A process ended with {code} in {stage}"}


def waves(tasks: Iterable[Task], most: int) -> list[list[Task]]:
    """The tasks of a suite stay together where they fit, so that its times are taken in a row."""
    found: list[list[Task]] = []
    for _, group in itertools.groupby(tasks, lambda task: task.suite):
        own = list(group)
        if found and len(found[-1]) + len(own) <= most:
            found[-1] += own
        else:
            found += [own[at : at + most] for at in range(0, len(own), most)]
    return found


def run_wave(tasks: list[Task], add: Callable[[Record], None], seconds_a_job: float) -> None:
    start, workers = time.monotonic(), [Worker(task) for task in tasks]
    try:
        for worker in workers:
            # What has begun to compile when the time runs out gets as long again.
            worker.wait_until_compiled(start + 2 * worker.task.compile_seconds)
            say(f"{worker.task}: {'compiled' if worker.is_ready else 'did not compile'}")
        for worker in workers:
            for record in worker.records(seconds_a_job):
                add({"suite": worker.task.suite} | record)
            say(f"{worker.task}: done")
    finally:
        for worker in workers:
            worker.process.kill()
