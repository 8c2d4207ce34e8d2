"""The wall time of a run, for JAX and PyTorch alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

LEAST_SECONDS = 0.01
# Matmuls slow down once a card reaches its power limit. Whoever came first would otherwise gain.
WARM_SECONDS = 0.3


def median_seconds(run: Callable[[], Any], wait: Callable[[Any], Any], warm: bool = False) -> float:
    """The median of five timings. Each queues enough runs to hide the wait for the last."""

    def timing(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            result = run()
        wait(result)
        return (time.perf_counter() - start) / runs

    timing(1)
    once = timing(1)
    if warm and once < WARM_SECONDS:
        timing(int(WARM_SECONDS / once))
    return statistics.median(timing(1 + int(LEAST_SECONDS / once)) for _ in range(5))
