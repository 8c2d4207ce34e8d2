"""Runs the Python in the README and the docs: each page's blocks in order, in one namespace."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    """In a process of their own, with JAX's defaults, as a reader would run them."""
    environment = {n: x for n, x in os.environ.items() if not n.startswith("JAX_")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-c", "\n".join(snippets(page))]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    folders = ("jax_sample", "xla_ffi", "tests", "benchmarks", "examples")
    sources = [path.relative_to(ROOT) for name in folders for path in (ROOT / name).rglob("*.*")]
    # That section names other projects' files.
    own = prose(page).partition("## Sources")[0]
    for name in re.findall(r"`([\w/*]+\.(?:py|h|cc|cu|cuh))`", own):
        assert any(path.match(name) for path in sources), f"there is no {name}"
