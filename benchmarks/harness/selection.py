"""Which of a suite's jobs to run. Compiling them is most of a run's time.

A job's `by` is `family`, `family+variant` or either with `/route`. A variant has a column of its
own in the tables, and of several routes only the fastest counts.
"""

import dataclasses
from typing import Any

LABELS = ("model", "dtype", "rows", "vocab", "mode", "by")
PEERS = ("flashinfer", "vllm", "liger", "levanter", "jax")


def contender(by: str) -> str:
    return by.partition("/")[0]


def family(by: str) -> str:
    return contender(by).partition("+")[0]


@dataclasses.dataclass
class Selection:
    without: list[str]  # families, contenders or routes
    only: dict[str, list[str]]  # the values that a label may have

    def wants_family(self, name: str) -> bool:
        return name in map(family, self.only.get("by", [name])) and name not in self.without

    def allows(self, labels: dict[str, Any]) -> bool:
        """Whether to make the inputs that these labels name. One that is absent bars nothing."""
        return all(
            str(labels[label]) in values
            for label, values in self.only.items()
            if label in labels and label != "by"
        )

    def wants(self, labels: dict[str, Any]) -> bool:
        names = {labels["by"], contender(labels["by"]), family(labels["by"])}
        is_named = "by" not in self.only or not names.isdisjoint(self.only["by"])
        return is_named and names.isdisjoint(self.without) and self.allows(labels)
