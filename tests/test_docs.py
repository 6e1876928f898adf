"""The manual's code runs, its links lead somewhere, and it describes the code as it is."""

import re
from pathlib import Path

import pytest

import botorch_bfap

HOME = Path(__file__).parents[1]
PAGES = [HOME / "README.md", *sorted(HOME.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "manual"})
    links = re.findall(r"\]\((?!http)([^)#\s]+\.\w+|[^)#\s]+/)[#)]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_is_in_the_reference():
    text = (HOME / "docs/reference.md").read_text()
    assert [name for name in botorch_bfap.__all__ if f"`{name}" not in text] == []


def test_imports_follow_the_map_of_the_code():
    layers = re.findall(r"^\| `(\w+)` \|", (HOME / "docs/code.md").read_text(), re.MULTILINE)
    for depth, layer in enumerate(layers):
        for path in HOME.glob(f"botorch_bfap/{layer}/*.py"):
            used = set(re.findall(r"from botorch_bfap\.(\w+)", path.read_text()))
            assert used <= set(layers[: depth + 1]), path
