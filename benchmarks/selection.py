"""Which of a suite's jobs to run. Compiling them is most of a run's time."""

import dataclasses
from typing import Any

# A contender is named `who` or `who/route`. These names stand for several.
GROUPS = {
    "peers": ("flashinfer", "vllm", "torch"),
    "slow-jax": (
        "jax/by_top_k",
        "jax/by_sort",
        "jax/by_bisection",
        "jax/by_running_sum",
        "jax-sliced",
    ),
}
LABELS = ("model", "dtype", "rows", "vocab", "mode", "by")


@dataclasses.dataclass
class Selection:
    without: list[str]  # contenders, or groups of them
    only: dict[str, list[str]]  # the values that a label may have

    def wants_any_route(self, who: str) -> bool:
        named = {by.partition("/")[0] for by in _members(self.only.get("by", [who]))}
        return who in named and who not in _members(self.without)

    def allows(self, labels: dict[str, Any]) -> bool:
        """Whether to make the inputs that these labels name. One that is absent bars nothing."""
        return all(
            str(labels[label]) in values
            for label, values in self.only.items()
            if label in labels and label != "by"
        )

    def wants(self, labels: dict[str, Any]) -> bool:
        names = {labels["by"], labels["by"].partition("/")[0]}
        is_named = "by" not in self.only or bool(names & _members(self.only["by"]))
        return is_named and not names & _members(self.without) and self.allows(labels)


def _members(names: list[str]) -> set[str]:
    return {member for name in names for member in GROUPS.get(name, (name,))}
