"""Runs the snippets of docs/adapters.md, each in the environment that has its library."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "adapters.md"


def run_snippet(heading, **names):
    """Returns the names that the snippet under `heading` leaves."""
    pattern = rf"^## {heading}\n.*?^```py\n(.*?)^```"
    exec(re.search(pattern, PAGE.read_text(), re.DOTALL | re.MULTILINE)[1], names)
    return names
