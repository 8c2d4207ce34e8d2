"""Refuses an old jaxlib before anything is registered with it.

A handler built on newer FFI headers than the runtime's stops all of JAX's backend from starting.
"""

import re

import jaxlib.version

# pyproject.toml builds against this version's headers.
OLDEST = "0.10.2"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


if _release(jaxlib.version.__version__) < _release(OLDEST):
    raise ImportError(
        f"jax_sample needs jaxlib {OLDEST} or later, and found {jaxlib.version.__version__}. "
        f'Upgrade with: pip install -U "jax>={OLDEST}"'
    )
