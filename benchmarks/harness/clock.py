"""The wall time of a run, for JAX and PyTorch alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

LEAST_SECONDS = 0.01
# Matmuls take a card to its power limit, and its clock then swings for a second or so. The host's
# own times vary as slowly. So a `warm` job is first run for a while, and then timed for longer.
WARM_SECONDS, LEAST_WARM_SECONDS = 0.5, 0.2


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
    runs = 1 + int((LEAST_WARM_SECONDS if warm else LEAST_SECONDS) / once)
    return statistics.median(timing(runs) for _ in range(5))
