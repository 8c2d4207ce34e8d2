"""Runs a part of a page of docs/, so that a test can check the code that readers copy."""

import functools
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@functools.cache
def run(page, heading):
    """The names that are left by the page's first block, and then by the first under `heading`."""
    text, names = (DOCS / page).read_text(), {}
    for start in (0, text.index(f"# {heading}\n")):
        exec(BLOCK.search(text, start)[1], names)
    return names
