"""Refuses an old jaxlib, before the rest of the package fails on it in some obscure way."""

import re

import jaxlib.version

OLDEST = "0.10.2"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


if _release(jaxlib.version.__version__) < _release(OLDEST):
    raise ImportError(
        f"jax_sample needs jaxlib {OLDEST} or later, and found {jaxlib.version.__version__}. "
        f'Upgrade with: pip install -U "jax>={OLDEST}"'
    )
