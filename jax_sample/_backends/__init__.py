"""The table of back ends, which users know as implementations."""

from collections.abc import Callable
from typing import NamedTuple

from .._request import Arrays, Implementation, Request
from .destination import Destination
from .ffi import lowering, modules
from .xla import rule


class Backend(NamedTuple):
    solve: Callable[[Arrays, Request, Destination], Arrays]
    platforms: tuple[str, ...] | None  # None is all of them.

    def runs_on(self, destination: Destination) -> bool:
        platform = destination.platform
        return self.platforms is None or (platform in self.platforms and modules.BUILT[platform])


# With `implementation=None`, a program gets the first of these that runs where it is to run.
BACKENDS: dict[Implementation, Backend] = {
    "fused": Backend(lowering.solve, ("cpu", "cuda")),
    "cub": Backend(lowering.solve, ("cuda",)),
    "xla": Backend(rule.solve, None),
}
