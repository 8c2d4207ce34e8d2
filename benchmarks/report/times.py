"""A run's times, arranged by cell, with the fastest route of each contender."""

from collections.abc import Iterable
from typing import NamedTuple

from harness.results import Record
from harness.selection import PEERS, contender, family


class Cell(NamedTuple):
    suite: str
    model: str | None
    dtype: str
    rows: int
    vocab: int | None
    mode: str

    @property
    def shape(self) -> "Cell":
        return self._replace(mode="")

    def __str__(self) -> str:
        size = " x ".join(f"{x:,}" for x in (self.rows, self.vocab) if x)
        return ", ".join(filter(None, [f"`{self.mode}`", self.model, self.dtype, size]))


class Times:
    def __init__(self, records: Iterable[Record]) -> None:
        self.cells: dict[Cell, dict[str, Record]] = {}
        self.floors: dict[Cell, Record] = {}
        for record in records:
            if "error" in record:
                continue
            cell, who = Cell._make(map(record.get, Cell._fields)), contender(record["by"])
            if who == "floor":
                self.floors[cell.shape] = record
            else:
                found = self.cells.setdefault(cell, {})
                found[who] = min(record, found.get(who, record), key=microseconds)

    def of(self, suite: str, mode: str | None = None) -> list[Cell]:
        return [cell for cell in self.cells if cell.suite == suite and mode in (None, cell.mode)]

    def record(self, cell: Cell, who: str) -> Record | None:
        """`who` is a contender, "floor", or "peer" for the fastest of them."""
        found = self.cells.get(cell, {})
        if who == "peer":
            peers = (record for by, record in found.items() if family(by) in PEERS)
            return min(peers, key=microseconds, default=None)
        return self.floors.get(cell.shape) if who == "floor" else found.get(who)

    def pairs(
        self, cells: Iterable[Cell], first: str, second: str, second_mode: str | None = None
    ) -> dict[Cell, tuple[float, float]]:
        """The times of two contenders, in those of the cells that have both."""
        found = {}
        for cell in cells:
            a = self.record(cell, first)
            b = self.record(cell._replace(mode=second_mode or cell.mode), second)
            if a and b:
                found[cell] = microseconds(a), microseconds(b)
        return found


def microseconds(record: Record) -> float:
    return record["microseconds"]
