"""The table of back ends, which users know as implementations, and the choice among them."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

from .._spec.arrays import Arrays
from .._spec.request import Request
from .._spec.tuning import Implementation
from .destination import Destination
from .ffi import availability, native
from .xla import rule


class Backend(NamedTuple):
    solve: Callable[[Arrays, Request, Destination], Arrays]
    platforms: tuple[str, ...] | None = None  # None is all of them.
    # What keeps it from running on one of its own platforms, and what to do about that, or "".
    obstacle: Callable[[Destination], str] = lambda _: ""
    # Whether it takes a bias and penalties, and a draft's verification or a tree's walk as one
    # call.
    takes_whole_steps: bool = False

    def is_for(self, destination: Destination) -> bool:
        return self.platforms is None or destination.platform in self.platforms


# In order of preference.
BACKENDS: dict[Implementation, Backend] = {
    "fused": Backend(native.solve, ("cpu", "cuda"), availability.obstacle, takes_whole_steps=True),
    "cub": Backend(native.solve, ("cuda",), availability.obstacle),
    "xla": Backend(rule.solve),
}
NATIVE_PLATFORMS = sorted({name for b in BACKENDS.values() for name in b.platforms or ()})


def why_unavailable(name: Implementation, destination: Destination) -> str:
    """Whole sentences, or "" if the back end runs there."""
    backend = BACKENDS[name]
    if backend.is_for(destination):
        return backend.obstacle(destination)
    return f"It is only for {' and '.join(backend.platforms or ())}."


def choose(asked: Implementation | None, destination: Destination) -> Implementation:
    """The back end that was asked for, or else the best one that runs there."""
    if asked is not None:
        if reason := why_unavailable(asked, destination):
            where = destination.platform or "this platform"
            raise ValueError(f"implementation={asked!r} cannot run on {where}. {reason}")
        return asked
    candidates = [name for name, backend in BACKENDS.items() if backend.is_for(destination)]
    chosen = next(name for name in candidates if not BACKENDS[name].obstacle(destination))
    if chosen != candidates[0]:
        reason = BACKENDS[candidates[0]].obstacle(destination)
        _warn_once(f'jax_sample runs its slower "{chosen}" implementation. {reason}')
    return chosen


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
