"""The JSON Lines of a run: where it ran, and then a record for each job.

A record has a job's labels, and either its figures or an `error`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harness.selection import LABELS

Record = dict[str, Any]


class Results(NamedTuple):
    setup: Record
    records: list[Record]


def failure(error: Exception) -> Record:
    return {"error": f"{type(error).__name__}: {error}"[:500]}


def append(path: Path, record: Record) -> None:
    """A run that is killed keeps every record that came before."""
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def read(paths: Iterable[Path]) -> Results:
    """A job that several files have counts as in the last."""
    setup: Record = {}
    records: dict[tuple[Any, ...], Record] = {}
    for path in paths:
        own, *lines = map(json.loads, path.read_text().splitlines())
        if setup and (own["device"], own["jax"]) != (setup["device"], setup["jax"]):
            raise ValueError(
                f"{path} is from {own['device']} with jax {own['jax']}, and an earlier file from "
                f"{setup['device']} with jax {setup['jax']}. Their times do not compare."
            )
        setup |= own
        records |= {tuple(map(x.get, ("suite", *LABELS))): x for x in lines}
    return Results(setup, list(records.values()))
