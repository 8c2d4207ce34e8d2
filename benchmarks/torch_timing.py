"""Times a function of PyTorch's tensors, leaving Python and the host out."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

CALLS = 16


def on_gpu(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(array.copy()).cuda().to(getattr(torch, dtype))


def median_microseconds(run: Callable[[], Any]) -> float:
    """Of five runs, which follow one more so that the device is never idle."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))


def as_a_graph(step: Callable[[Any], Any], inputs: list[Any]) -> dict[str, float]:
    """The step must have been called once, since a capture cannot compile or fill a cache."""
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for logits in itertools.islice(itertools.cycle(inputs), CALLS):
            step(logits)
    return {"microseconds": median_microseconds(graph.replay) / CALLS}


def with_scratch(step: Callable[[Any], Any], inputs: list[Any]) -> dict[str, float]:
    """For a step of milliseconds. As in XLA's count, its operands and results are not scratch."""
    result_bytes = sum(result.nbytes for result in step(inputs[0]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    microseconds = median_microseconds(lambda: step(inputs[0]))
    scratch = torch.cuda.max_memory_allocated() - before - result_bytes
    return {"microseconds": microseconds, "scratch_bytes": scratch}
