"""The process that times one suite on one PyTorch peer. PyTorch and JAX never share a process."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from harness import workloads
from harness.task import Prepared, Task, failed, serve
from peers import torch_suites


def _jobs(task: Task) -> Iterator[Prepared]:
    try:
        models = workloads.load(Path(task.logits))
        for job in getattr(torch_suites, task.suite)(task.by, models, task.selection):
            if task.selection.wants(job.labels):
                # This call compiles the kernels. If it fails, so will the timing, which says why.
                with contextlib.suppress(Exception):
                    job.step(job.inputs[0])
                yield job.labels, functools.partial(job.timer, job.step, job.inputs)
    except Exception as error:
        yield failed({"mode": "the rest of the suite", "by": task.by}, error)


def prepare(task: Task) -> list[Prepared]:
    prepared = list(_jobs(task))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return prepared


if __name__ == "__main__":
    serve(prepare)
