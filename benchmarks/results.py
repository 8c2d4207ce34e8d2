"""The JSON of a run: where it ran, and for each suite a list of records.

A record has a job's labels, and either its figures or an `error`.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from selection import LABELS

Record = dict[str, Any]
Results = dict[str, Any]


@contextlib.contextmanager
def recording_failure(add: Callable[[Record], None], labels: Record) -> Iterator[None]:
    """Turns an exception into a record, so that one job that fails does not end the run."""
    try:
        yield
    except Exception as error:
        add(labels | {"error": f"{type(error).__name__}: {error}"[:500]})


def save(results: Results, path: Path) -> None:
    """Leaves a whole file even if the run is killed."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results))
    partial.replace(path)


def merge(paths: Iterable[Path]) -> dict[str, Results]:
    """The results of each platform. A job that several files have counts as in the last."""
    merged: dict[str, Results] = {}
    for path in paths:
        run = json.loads(path.read_text())
        whole = merged.setdefault(run.get("platform", "gpu"), run | {"suites": {}})
        if (run["device"], run["jax"]) != (whole["device"], whole["jax"]):
            raise ValueError(
                f"{path} is from {run['device']} with jax {run['jax']}, and an earlier file from "
                f"{whole['device']} with jax {whole['jax']}. Their times do not compare."
            )
        for suite, records in run["suites"].items():
            every = [*whole["suites"].get(suite, []), *records]
            whole["suites"][suite] = [*{tuple(map(x.get, LABELS)): x for x in every}.values()]
    return merged
