"""What one process of a run is to time, and how it takes its turn on the device."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from harness.results import Record, failure
from harness.selection import Selection

READY, RECORD = "compiled\n", "record "
# A job's labels, and what times it. That raises the error of a job that could not be compiled.
Prepared = tuple[Record, Callable[[], Record]]


@dataclasses.dataclass
class Task:
    suite: str
    by: str  # The process of "ours" also times the floor and the peers that are written in JAX.
    logits: str
    selection: Selection
    compile_seconds: float
    folder: str | None = None  # which goes first on the path, for another copy of a package
    tuning: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        models = self.selection.only.get("model", []) if self.suite == "grid" else []
        return ", ".join([self.suite, *models, self.by])


def failed(labels: Record, error: Exception) -> Prepared:
    return labels, lambda: failure(error)


def serve(prepare: Callable[[Task], Iterable[Prepared]]) -> None:
    """Compiles every job, waits for a line that says the device is idle, and times them."""
    fields = json.loads(sys.argv[1])
    task = Task(**fields | {"selection": Selection(**fields["selection"])})
    prepared = list(prepare(task))
    print(f"\n{READY}", end="", flush=True)
    if sys.stdin.readline():
        for labels, measure in prepared:
            try:
                figures = measure()
            except Exception as error:
                figures = failure(error)
            print(f"\n{RECORD}{json.dumps(labels | figures)}", flush=True)
    # The next process waits for this one, and freeing hundreds of programs takes seconds.
    os._exit(0)
