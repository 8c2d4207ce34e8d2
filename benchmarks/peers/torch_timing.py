"""Times a function of PyTorch's tensors."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.clock import median_seconds
from harness.results import Record

Step = Callable[[Any], Any]
MOST_CALLS, MOST_GRAPH_MICROSECONDS = 16, 20_000


def on_gpu(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(array.copy()).cuda().to(getattr(torch, dtype))


def _median_microseconds(run: Callable[[], Any], runs: int) -> float:
    """The runs follow one more, so that the device is never idle."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))


def as_a_graph(step: Step, inputs: list[Any]) -> Record:
    """Leaves Python and the host out. The first calls fill the caches that a capture cannot."""
    once = _median_microseconds(lambda: step(inputs[0]), runs=1)
    calls = min(MOST_CALLS, 1 + int(MOST_GRAPH_MICROSECONDS / once))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for logits in itertools.islice(itertools.cycle(inputs), calls):
            step(logits)
    return {"microseconds": _median_microseconds(graph.replay, runs=5) / calls}


def with_scratch(step: Step, inputs: list[Any]) -> Record:
    """For a step of milliseconds. As in XLA's count, its operands and results are not scratch."""
    seconds = median_seconds(lambda: step(inputs[0]), lambda _: torch.cuda.synchronize(), warm=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = sum(result.nbytes for result in step(inputs[0]))
    scratch = torch.cuda.max_memory_allocated() - before - result_bytes
    return {"microseconds": 1e6 * seconds, "scratch_bytes": scratch}
